"""From a call with arrays to traced programs, their run, and the arrays that come back."""

import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from threading import RLock
from typing import Any, TypeAlias

import numpy as np

from ...interchange import to_numpy, to_torch
from ._errors import require
from ._machine import run
from ._operands import check_allocation
from ._profiling import Launch, Usage, active_device, active_profiles
from ._program import Program, loop_nest
from ._tensor import MemoryRegion, NkiTensor, Storage

# A traced instruction takes over 2 kB. The largest launches have half as many as are kept.
_KEPT_INSTRUCTIONS = 100_000
_KEPT_TRACES = 256


class Kernel:
    """A function under `nki.jit`. `kernel[2]` is the same on two physical cores."""

    def __init__(self, func: Callable[..., Any], lnc: int | None = None) -> None:
        update_wrapper(self, func)
        self.func = func
        self._lnc = lnc

    def __getitem__(self, lnc: int) -> "Kernel":
        return Kernel(self.func, lnc)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lnc = self._lnc
        if lnc is None:
            lnc = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", "1"))
        require(lnc in (1, 2), f"a logical core has 1 or 2 physical cores, not {lnc}")

        given = _signature(self.func).bind(*args, **kwargs).arguments
        tensors = [name for name, value in given.items() if _is_tensor(value)]
        arrays = {name: to_numpy(given[name]) for name in tensors}
        key = tuple(
            (name, _Input(arrays[name].shape, arrays[name].dtype))
            if name in arrays
            else (name, _Constant(value, _spelling(name, value)))
            for name, value in given.items()
        )
        programs = _traces.get(self.func, lnc, key)

        profiles = active_profiles.get()
        usages = [Usage(code_size=program.code_size) for program in programs] if profiles else None
        written = run(programs, list(arrays.values()), usages)
        for each in profiles:
            name, signature = self.func.__name__, (self.func, lnc, key)
            each.records.append(Launch(name, tuple(usages or ()), active_device.get(), signature))

        def result(tensor: NkiTensor) -> np.ndarray | Any:
            require(tensor.storage in written, f"the output {tensor.storage} has unwritten parts")
            array = written[tensor.storage].reshape(tensor.shape)
            wants_torch = any(not isinstance(given[name], np.ndarray) for name in tensors)
            return to_torch(array) if wants_torch else array

        returned = programs[0].returned
        return result(returned) if isinstance(returned, NkiTensor) else tuple(map(result, returned))


@dataclass(frozen=True)
class _Input:
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class _Constant:
    value: Any
    spelling: str  # Tells apart 1, 1.0 and True, which are equal.


_Key: TypeAlias = tuple[tuple[str, _Input | _Constant], ...]


class _TraceCache:
    """The traces last used. Like the SDK's cache, it sees arguments and not closures or globals."""

    def __init__(self) -> None:
        self._programs: OrderedDict[object, list[Program]] = OrderedDict()
        self._instructions = 0
        self._lock = RLock()

    def get(self, func: Callable[..., Any], lnc: int, key: _Key) -> list[Program]:
        with self._lock:
            if programs := self._programs.get((func, lnc, key)):
                self._programs.move_to_end((func, lnc, key))
                return programs
            programs = self._programs[func, lnc, key] = _trace(func, lnc, key)
            self._instructions += sum(program.code_size for program in programs)
            while self._instructions > _KEPT_INSTRUCTIONS or len(self._programs) > _KEPT_TRACES:
                _, oldest = self._programs.popitem(last=False)
                self._instructions -= sum(program.code_size for program in oldest)
            return programs


_traces = _TraceCache()
_signature = lru_cache(maxsize=256)(inspect.signature)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _spelling(name: str, value: object) -> str:
    if isinstance(value, tuple):
        return f"({','.join(_spelling(name, item) for item in value)})"
    require(
        value is None or isinstance(value, int | float | str),
        f"argument {name} holds {type(value).__name__}; expected a tensor, or None, numbers, "
        "strings and tuples of them",
    )
    return repr(value)


def _trace(func: Callable[..., Any], lnc: int, key: _Key) -> list[Program]:
    storages = {
        name: Storage(given.shape, given.dtype, MemoryRegion.shared_hbm, argument=name)
        for name, given in key
        if isinstance(given, _Input)
    }
    for storage in storages.values():
        check_allocation(storage)
    arguments = {name: given.value for name, given in key if isinstance(given, _Constant)}
    arguments |= {name: NkiTensor.of(storage) for name, storage in storages.items()}

    programs = [Program(core, lnc, list(storages.values())) for core in range(lnc)]
    for program in programs:
        with program.tracing():
            program.returned = func(**arguments)
    require(
        len({_shared_layout(program) for program in programs}) == 1,
        "both physical cores must allocate and return the same shared_hbm tensors, in one order",
    )
    require(
        len({loop_nest(program.steps) for program in programs}) == 1,
        "both physical cores must hold the same device loops, even those that never run",
    )
    return programs


def _shared_layout(program: Program) -> tuple[object, ...]:
    returned = program.returned
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    for output in outputs:
        require(
            isinstance(output, NkiTensor) and output.storage in program.shared and output.is_whole,
            "a kernel returns whole tensors that it allocated with buffer=nl.shared_hbm",
        )
    return (
        tuple((storage.shape, storage.dtype) for storage in program.shared),
        tuple(program.shared.index(output.storage) for output in outputs),
    )
