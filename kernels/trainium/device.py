"""A logical NeuronCore, real or emulated: where arrays live and how a kernel is launched.

Nothing else in the back end knows which of the two it runs on.
"""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from math import prod
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..interchange import FLOAT32, to_numpy, to_torch
from ..optional import Result
from .hardware import MAX_TENSOR_BYTES


class Kernels(NamedTuple):
    """Each folder's `kernels`, bound to AWS's `nki` or to the emulator's."""

    attention: ModuleType
    bsr: ModuleType
    csr: ModuleType
    dia: ModuleType
    krylov: ModuleType
    sddmm: ModuleType
    vector: ModuleType


KERNEL_MODULES = [f"{__package__}.{name}.kernels" for name in Kernels._fields]
_SUBROUTINES = (
    "tiles",
    "lnc",
    "attention.strips",
    "krylov.operators",
    "krylov.space",
    "krylov.methods",
)
DEVICE_MODULES = KERNEL_MODULES + [f"{__package__}.{name}" for name in _SUBROUTINES]
"""All that import `nki`, or each other."""

# The SDK's tracer is not safe on two threads, and any launch may be the one that traces.
tracer_lock = RLock()


class LogicalCore(ABC):
    """`lnc` physical cores, one or two, and the HBM that they share."""

    collectives: str | None = None
    tensor_device = "cpu"

    def __init__(self, name: str, kernels: Kernels, lnc: int) -> None:
        self.name, self.kernels, self.lnc = name, kernels, lnc
        # Now, and not at the first launch: by then the files may differ from what was imported.
        self._revision = source_digest()
        self.constant = lru_cache(maxsize=256)(self._constant)

    def holds(self, array: object) -> bool:
        return str(getattr(array, "device", None)) == self.name

    def upload(self, array: np.ndarray) -> Array:
        """A copy of a host array, on this core."""
        self.check_size(array.shape, array.dtype)
        return self._upload(array)

    def download(self, array: Array) -> np.ndarray:
        """An array of this core on the host, which waits for it."""
        return to_numpy(array)

    def zeros(self, *shape: int, dtype: np.dtype = FLOAT32) -> Array:
        self.check_size(shape, dtype)
        return self._zeros(shape, dtype)

    def count(self, count: int) -> Array:
        """A loop bound that a kernel reads at run time."""
        return self.constant(count, 1, "int32")

    def launch(self, kernel: Any, *args: Any) -> Any:
        """Start `kernel` on this core, which must hold every array among `args`."""
        for arg in args:
            if hasattr(arg, "device") and not self.holds(arg):
                raise ValueError(
                    f"an operand is on {arg.device} and the kernel runs on {self.name}; all "
                    "operands must be on one core. Copy it through the host"
                )
        return self._launch(kernel, (*args, self._revision))

    def check_size(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if (size := prod(shape) * dtype.itemsize) > MAX_TENSOR_BYTES:
            raise ValueError(
                f"this needs a {dtype} array of shape {shape} on {self.name}, which takes "
                f"{size / 2**30:.1f} GiB; the chip addresses less than 4 GiB in one array. "
                "Split the matrix, or use fewer columns at a time"
            )

    def _constant(self, value: float, k: int, dtype: str) -> Array:
        """A (1, k) array of `value`. Passed as a number, each new value would be a new compile."""
        return self.upload(np.full((1, k), value, dtype))

    @abstractmethod
    def how_many(self) -> int:
        """How many logical cores this process sees."""

    @abstractmethod
    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        """As `ShardBackend.timed`."""

    @abstractmethod
    def _upload(self, array: np.ndarray) -> Array: ...

    @abstractmethod
    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array: ...

    @abstractmethod
    def _launch(self, kernel: Any, args: tuple[Any, ...]) -> Any: ...


class TorchCore(LogicalCore):
    """A core whose arrays are torch tensors.

    `wrap` is TorchNeuron's `wrap_nki`, whose handles launch sooner than the kernels themselves.
    """

    collectives = "neuron"

    def __init__(
        self, device: Any, kernels: Kernels, lnc: int, wrap: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(str(device), kernels, lnc)
        self._torch = import_module("torch")
        self._device, self.tensor_device = device, str(device)
        self._wrap = wrap or (lambda kernel: kernel)
        # By id, since the SDK does not promise that a kernel can be hashed. Kernels never die.
        self._handles: dict[int, Any] = {}

    def holds(self, array: object) -> bool:
        return isinstance(array, self._torch.Tensor) and array.device == self._device

    def how_many(self) -> int:
        return int(import_module("torch_neuronx").device_count())

    def timed(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], float]]:
        """By the host's clock, from the launch to the first wait for it."""

        @cache
        def seconds() -> float:
            self._torch.neuron.synchronize(self._device.index)
            return time.perf_counter() - start

        start = time.perf_counter()
        return launch(), seconds

    def _upload(self, array: np.ndarray) -> Array:
        return to_torch(array).to(self._device, copy=True)

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self._torch.zeros(shape, dtype=getattr(self._torch, dtype.name), device=self._device)

    def _launch(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        with tracer_lock:
            if id(kernel) not in self._handles:
                # Left to itself, a handle may assume one physical core where the compiler assumes
                # two. It ignores a count that was set on the kernel.
                self._handles[id(kernel)] = self._wrap(kernel)[self.lnc]
            return self._handles[id(kernel)](*map(self._plain, args))

    def _plain(self, arg: Any) -> Any:
        """A kernel sees a tensor as contiguous from the start of its storage."""
        if self.holds(arg) and (arg.storage_offset() or not arg.is_contiguous()):
            return arg.clone(memory_format=self._torch.contiguous_format)
        return arg


@cache
def source_digest(folder: Path = Path(__file__).parent.parent) -> str:
    """A digest of all the source that can go into a trace; see `tiles`.

    That is every file of this back end, and the modules that the back ends share. A test holds the
    kernels' imports to those.
    """
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted([*folder.glob("*.py"), *folder.glob("trainium/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
