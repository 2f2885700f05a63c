"""Opens a logical core, or says what is missing and how to get it."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from .device import DEVICE_MODULES, KERNEL_MODULES, Kernels, LogicalCore, TorchCore
from .emulator import nki as emulated_nki
from .emulator._importing import private_copies
from .simulated import SimulatedCore

_REMEDY = (
    "It needs a Trn2 or Trn3 instance with Neuron SDK 2.33 or later, set up as in "
    "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/torch/get-started/index.html. "
    "device='neuron-emu' runs the same kernels on an emulator"
)


def open_emulated_core(index: int) -> LogicalCore:
    return SimulatedCore(f"neuron-emu:{index}", emulated_kernels(), _physical_cores())


def open_neuron_core(index: int) -> LogicalCore:
    torch_neuronx = _import("torch_neuronx")
    if not hasattr(torch_neuronx, "nki_op"):
        if find_spec("torch_xla") is None:
            raise _unavailable("the installed torch_neuronx is not AWS's native TorchNeuron")
        raise _unavailable("torch_neuronx is the PyTorch/XLA line (Trn1), which is not supported")
    kernels = sdk_kernels()
    count = torch_neuronx.device_count()
    if count == 0:
        raise _unavailable("TorchNeuron finds no NeuronCore")
    if index >= count:
        raise ValueError(
            f"device='neuron:{index}' does not exist; the logical cores are 'neuron:0' to "
            f"'neuron:{count - 1}'. NEURON_RT_VISIBLE_CORES sets which are seen"
        )
    device = import_module("torch").device("neuron", index)
    return TorchCore(device, kernels, _physical_cores(), getattr(torch_neuronx, "wrap_nki", None))


@cache
def emulated_kernels() -> Kernels:
    return Kernels(*map(private_copies(DEVICE_MODULES).__getitem__, KERNEL_MODULES))


def sdk_kernels() -> Kernels:
    """The kernels under AWS's `nki`. A module of that name alone proves nothing."""
    if _import("nki") is emulated_nki:
        raise _unavailable("`nki` is sparsekit's emulator inside emulator.installed()")
    if not hasattr(_import("nki.isa"), "scalar_load"):
        raise _unavailable("the installed nki is older than 0.7")
    if os.environ.get("NKI_COMPILER_FRONTEND") == "custom":
        raise RuntimeError(
            "device='neuron' is not available: NKI_COMPILER_FRONTEND is 'custom', whose parser "
            "cannot take sparsekit's kernels; expected the tracer. Unset the variable"
        )
    for name in DEVICE_MODULES:
        # One that was imported inside emulator.installed() would go on launching the emulator.
        if getattr(sys.modules.get(name), "nisa", None) is emulated_nki.isa:
            del sys.modules[name]
    return Kernels(*map(import_module, KERNEL_MODULES))


def _physical_cores() -> int:
    """How many make a logical core, as the compiler and the runtime decide it on Trn2 and Trn3."""
    lnc = os.environ.get("NEURON_LOGICAL_NC_CONFIG", "2")
    if lnc not in ("1", "2"):
        raise ValueError(f"NEURON_LOGICAL_NC_CONFIG is {lnc!r}; expected 1 or 2, or leave it unset")
    return int(lnc)


def _import(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise _unavailable(f"importing {name} failed ({error})") from error


def _unavailable(reason: str) -> RuntimeError:
    return RuntimeError(f"device='neuron' is not available: {reason}. {_REMEDY}")
