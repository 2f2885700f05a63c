"""From a call with arrays to traced programs, their run, and the arrays that come back."""

import inspect
import os
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial, update_wrapper
from threading import RLock
from typing import Any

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
_traces: dict[Hashable, list[Program]] = {}
_lock = RLock()
_signature = lru_cache(maxsize=256)(inspect.signature)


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
        arrays = {name: to_numpy(value) for name, value in given.items() if _is_tensor(value)}
        constants = {name: value for name, value in given.items() if name not in arrays}
        signature = (
            (self.func, lnc),
            *((name, array.shape, array.dtype) for name, array in arrays.items()),
            *((name, _spelling(name, value)) for name, value in constants.items()),
        )
        programs = _cached(signature, partial(_trace, self.func, lnc, arrays, constants))

        profiles = active_profiles.get()
        usages = [Usage(code_size=program.code_size) for program in programs] if profiles else None
        written = run(programs, list(arrays.values()), usages)
        for each in profiles:
            name = self.func.__name__
            each.records.append(Launch(name, tuple(usages or ()), active_device.get(), signature))

        def result(tensor: NkiTensor) -> np.ndarray | Any:
            require(tensor.storage in written, f"the output {tensor.storage} has unwritten parts")
            array = written[tensor.storage].reshape(tensor.shape)
            wants_torch = any(not isinstance(given[name], np.ndarray) for name in arrays)
            return to_torch(array) if wants_torch else array

        returned = programs[0].returned
        return result(returned) if isinstance(returned, NkiTensor) else tuple(map(result, returned))


def _cached(signature: Hashable, trace: Callable[[], list[Program]]) -> list[Program]:
    """Keep the traces last used. Like the SDK, this sees arguments and not closures or globals."""
    with _lock:
        known = _traces.pop(signature, None)
        programs = _traces[signature] = known or trace()
        while not known and (len(_traces) > _KEPT_TRACES or _code_size() > _KEPT_INSTRUCTIONS):
            del _traces[next(iter(_traces))]
        return programs


def _code_size() -> int:
    return sum(program.code_size for programs in _traces.values() for program in programs)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _spelling(name: str, value: object) -> str:
    """A constant as text, which tells apart 1, 1.0 and True, though they are equal."""
    if isinstance(value, tuple):
        return f"({','.join(_spelling(name, item) for item in value)})"
    require(
        value is None or isinstance(value, int | float | str),
        f"argument {name} holds {type(value).__name__}; expected a tensor, or None, numbers, "
        "strings and tuples of them",
    )
    return repr(value)


def _trace(
    func: Callable[..., Any], lnc: int, arrays: dict[str, np.ndarray], constants: dict[str, Any]
) -> list[Program]:
    storages = {
        name: Storage(array.shape, array.dtype, MemoryRegion.shared_hbm, argument=name)
        for name, array in arrays.items()
    }
    for storage in storages.values():
        check_allocation(storage)
    arguments = constants | {name: NkiTensor.of(storage) for name, storage in storages.items()}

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
