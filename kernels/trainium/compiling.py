"""Puts kernels through AWS's compiler on a machine with no chip.

The SDK has no public call for that, so this is the one module that uses its internal ones, as
NKI 0.7 has them.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .. import get_backend
from .backend import NeuronBackend
from .discovery import sdk_kernels
from .simulated import SimulatedCore

_REMEDY = "It needs nki and neuronx-cc from Neuron SDK 2.33 or later, but no chip"


@contextmanager
def compile_only(device: str | None) -> Iterator[NeuronBackend]:
    """The emulator's back end, whose every new launch is first compiled for `device`.

    A kernel that does not compile raises the compiler's error from its launch.
    """
    if str(device).partition(":")[0] != "neuron":
        raise ValueError(
            f"--compile-only is given for the device {device}; expected --device neuron"
        )
    backend = get_backend("neuron-emu")
    assert isinstance(backend, NeuronBackend)
    core = backend.core
    assert isinstance(core, SimulatedCore)
    core.before_launch = _compiler(core.lnc)
    try:
        yield backend
    finally:
        core.before_launch = None


def _compiler(lnc: int) -> Callable[[Any, list[Any]], None]:
    """A function that compiles the SDK's twin of an emulated kernel, once for each signature."""
    try:
        from nki.compiler.driver import _compile_bir_to_neff, compile_to_bir
        from nki.compiler.frontend import FrontendKind, TracerFrontend, source_to_mlir
        from nki.compiler.ncc_driver import CompileOptions
    except ImportError as error:
        raise RuntimeError(f"cannot reach NKI's compiler ({error}). {_REMEDY}") from error
    if which("neuronx-cc") is None:
        raise RuntimeError(f"neuronx-cc is not on the PATH. {_REMEDY}")
    sdk_kernels()
    target = {"target": os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2"), "lnc": lnc}
    compiled: set[object] = set()

    def compile_once(emulated: Any, args: list[Any]) -> None:
        given = ((arg.shape, arg.dtype) if isinstance(arg, np.ndarray) else arg for arg in args)
        if (signature := (emulated.func, *given)) in compiled:
            return
        kernel = getattr(import_module(emulated.__module__), emulated.__name__)
        # The verifier, which AWS's simulator skips, and then the back end, which finds more.
        source_to_mlir(kernel, *args, frontend=FrontendKind.TRACER, **target).verify()
        inputs = dict(zip(inspect.signature(kernel.func).parameters, args, strict=True))
        with TemporaryDirectory() as folder:
            output = str(Path(folder, "kernel.neff"))
            options = CompileOptions(artifacts_dir=folder, output_path=output, **target)
            lowered = compile_to_bir(
                kernel.func,
                frontend=TracerFrontend(),
                inputs=inputs,
                compile_opts=options,
                enable_cache=False,
            )
            _compile_bir_to_neff(lowered, options, inputs)
        compiled.add(signature)

    return compile_once
