"""A logical core without a chip: NumPy arrays that count what torch would launch for them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from ..optional import Result
from .device import LogicalCore, tracer_lock
from .emulator._profiling import HostCall, launching_on, profile, record
from .hardware import CORES_PER_CHIP


class SimulatedArray(np.ndarray[Any, np.dtype]):
    """A NumPy array that stands for one in a core's HBM, and passes on which core that is."""

    device: Any = "cpu"

    def __array_finalize__(self, source: object) -> None:
        self.device = getattr(source, "device", "cpu")
        if self.device != "cpu" and self.size and not np.may_share_memory(self, source):
            _count_operation(self.device, "copy", self, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        out = options.get("out")
        if out:
            options["out"] = tuple(map(_plain, out))
        result = np.asarray(getattr(ufunc, method)(*map(_plain, inputs), **options))
        _count_operation(self.device, f"{ufunc.__name__}.{method}", *inputs, result)
        return out[0] if out else _resident(result, self.device)

    def __setitem__(self, key: object, value: object) -> None:
        np.asarray(self)[_plain(key)] = _plain(value)
        _count_operation(self.device, "assign", np.asarray(self)[_plain(key)], value)


class SimulatedCore(LogicalCore):
    """A core whose launches go to `nki.simulate`, be that the emulator's or AWS's."""

    before_launch: Callable[[Any, list[Any]], None] | None = None
    """Is shown each kernel and its arguments."""

    def how_many(self) -> int:
        return CORES_PER_CHIP // self.lnc

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        """The emulator's estimate for the chip."""
        with profile() as counts:
            return launch(), lambda: counts.estimated_seconds

    def download(self, array: Array) -> np.ndarray:
        if self.holds(array):
            record(HostCall("read", array.nbytes, self.name))
        return super().download(array)

    def _upload(self, array: np.ndarray) -> Array:
        record(HostCall("upload", array.nbytes, self.name))
        return _resident(np.array(array, order="C"), self.name)

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        zeros = np.zeros(shape, dtype)
        _count_operation(self.name, "zeros", zeros)
        return _resident(zeros, self.name)

    def _launch(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        plain = [self._contiguous(arg) if self.holds(arg) else arg for arg in args]
        with tracer_lock, launching_on(self.name):
            if self.before_launch:
                self.before_launch(kernel, plain)
            results = self.kernels.csr.nki.simulate(kernel[self.lnc])(*plain)
        if isinstance(results, np.ndarray):
            return _resident(results, self.name)
        return tuple(_resident(result, self.name) for result in results)

    def _contiguous(self, array: np.ndarray) -> np.ndarray:
        """Torch has to copy a view, unless it is contiguous from the start of its storage."""
        storage = array
        while isinstance(storage.base, np.ndarray):
            storage = storage.base
        if not array.flags.c_contiguous or array.ctypes.data != storage.ctypes.data:
            _count_operation(self.name, "copy", array, array)
        return np.ascontiguousarray(array)


def _resident(array: np.ndarray, device: str) -> np.ndarray:
    resident = array.view(SimulatedArray)
    resident.device = device
    return resident


def _plain(value: object) -> Any:
    return np.asarray(value) if isinstance(value, SimulatedArray) else value


def _count_operation(device: str, name: str, *operands: object) -> None:
    arrays = [each for each in operands if isinstance(each, np.ndarray)]
    signature = name, *((array.shape, array.dtype) for array in arrays)
    record(HostCall("torch", sum(array.nbytes for array in arrays), device, signature))
