"""Starting a kernel on the current stream, in less time than a small product runs."""

import copy
import inspect
import threading
from collections.abc import Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .interpreter import INTERPRETED

Described: TypeAlias = tuple[Tensor, tuple[int, ...], tuple[int, ...], list[int]]
"""A tensor for the copy engine, with the shape, the strides and the box of its descriptor."""

_MOST_LAUNCHES: Final = 4096
_MOST_ENCODINGS: Final = 4096
_TRITON: Final = tuple(map(int, triton.__version__.split(".")[:2]))
# The way past Triton's dispatch is not a public one, so it is taken only where it has been tried.
_KNOWS_TRITON: Final = (3, 6) <= _TRITON <= (3, 9)
_launches: dict[tuple[Any, ...], "Launch"] = {}
# A descriptor says only where data lie, and torch gives each step of a loop the same addresses.
_encodings: dict[tuple[Any, ...], list[Any]] = {}
_this_thread = threading.local()
_settings = triton.knobs.runtime


class Launch:
    """A kernel on a grid of one axis, since only the first can be long. A call queues it.

    Its parameters are the call's `pointers`, then its `arrays`, which it gets as `arithmetic` wants
    them, then `constants`. Triton's own dispatch takes longer to find the compiled variant than
    many products run, so it is asked once: every call must bring tensors of the same types, boxes
    and 16-byte alignment as the first. `options` are Triton's. A parameter annotated `int` has 32
    bits there, so sizes and strides that may be larger are `tl.int64`.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        device: torch.device,
        constants: tuple[Any, ...],
        **options: Any,
    ) -> None:
        self._kernel, self._programs, self._index = kernel, programs, device.index
        # Triton 3.9 warns unless fusion is asked for, since later versions do without it.
        self._constants, self._options = constants, {"enable_fp_fusion": True, **options}
        self._compiled: tuple[Any, ...] | None = None
        self._formats: dict[int, Any] = {}

    def __call__(
        self, pointers: Sequence[Tensor | Described | None], arrays: Sequence[Tensor | None] = ()
    ) -> None:
        if not self._programs:
            return
        is_profiled = getattr(hook := _settings.launch_enter_hook, "calls", hook)
        if self._compiled is None or is_profiled or self._index != torch.cuda.current_device():
            self._dispatch(*map(_as_argument, pointers), *map(_parts, arrays), *self._constants)
            return
        addresses: list[Any] = []
        pointer: Any
        for at, pointer in enumerate(pointers):
            if type(pointer) is tuple:
                key = self, at, pointer[0].data_ptr(), pointer[1], pointer[2]
                addresses += _encodings.get(key) or _encode(key, pointer, self._formats.get(at))
            else:
                addresses.append(None if pointer is None else pointer.data_ptr())
        for array in arrays:
            if array is None:
                addresses.append(None)
            elif array.is_complex():
                addresses.append((real := array.data_ptr(), real + array.element_size() // 2))
            else:
                addresses.append((array.data_ptr(),))
        run, current_stream, handles = self._compiled
        stream = current_stream(self._index)
        run(self._programs, 1, 1, stream, *handles, *addresses, *self._constants)

    def _dispatch(self, *arguments: Any) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self._kernel[self._programs,](*arguments)
            return
        with torch.cuda.device(self._index):
            compiled = self._kernel[self._programs,](*arguments, **self._options)
        if not _KNOWS_TRITON:
            return
        run = compiled.run
        if described := [at for at, x in enumerate(arguments) if type(x) is TensorDescriptor]:
            # Triton wraps its launcher in a function that would encode them at every call.
            run = copy.copy(run)
            run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
            formats = getattr(compiled.metadata, "tensordesc_meta", None) or ()
            self._formats = dict(zip(described, formats, strict=False))  # None before Hopper.
        # The three left out are a profiler's: what to tell it, and its two hooks.
        handles = compiled.function, compiled.packed_metadata, None, None, None
        self._compiled = run, triton.runtime.driver.active.get_current_stream, handles


def stream_state(device: torch.device) -> tuple[int, int, bool]:
    """The current GPU and stream, and whether a graph is being recorded. A `Stream` is slow."""
    stream = triton.runtime.driver.active.get_current_stream(device.index)
    is_recording = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return torch.cuda.current_device(), stream, is_recording


def launch(
    kernel: Any,
    programs: int,
    device: torch.device,
    pointers: Sequence[Tensor | None],
    arrays: Sequence[Tensor | None],
    constants: tuple[Any, ...],
    warps: int = 4,
    stages: int = 3,
    registers: int | None = None,
    all_at_once: bool = False,
) -> None:
    """Call the `Launch` that suits these arguments.

    With `all_at_once`, the programs may wait for each other: all run together, or it is an error.
    """
    key: list[Any] = [id(kernel), programs, device, constants, warps, stages, registers]
    for given in *pointers, *arrays:
        if given is None:
            key.append(None)
        else:
            key += given.dtype, given.data_ptr() & 15
    if (found := _launches.get(known := tuple(key))) is None:
        if len(_launches) >= _MOST_LAUNCHES:
            _launches.clear()
        found = _launches[known] = Launch(
            kernel,
            programs,
            device,
            constants,
            num_warps=warps,
            num_stages=stages,
            maxnreg=registers,
            launch_cooperative_grid=all_at_once,
        )
    found(pointers, arrays)


def publish(device: torch.device) -> None:
    """Wait for the work that built something lasting, since any stream may use it next."""
    if not INTERPRETED:
        torch.cuda.current_stream(device).synchronize()


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return dtype if dtype.itemsize > 2 else torch.float32


def scaling(alpha: complex, beta: complex, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """`alpha` and `beta` for `arithmetic.blend`, each None where it has no effect.

    They travel in device memory, because Triton rounds a Python float to single precision.
    """
    return (
        None if alpha == 1 else out.new_full((1,), alpha, dtype=sum_dtype(out.dtype)),
        None if beta == 0 else out.new_full((1,), beta, dtype=sum_dtype(out.dtype)),
    )


def ceil_div(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return -(-size // step)


def power_of_two(size: int, least: int, most: int) -> int:
    """The smallest power of two that holds `size`, kept between `least` and `most`."""
    return max(least, min(1 << (size - 1).bit_length(), most))


def _as_argument(pointer: Tensor | Described | None) -> Any:
    if not isinstance(pointer, tuple):
        return pointer
    # Triton encodes descriptors before it gives a new thread a context. Any torch kernel gives one.
    if not hasattr(_this_thread, "has_context"):
        pointer[0].new_zeros(1)
        _this_thread.has_context = True
    return TensorDescriptor(*pointer)


def _encode(key: tuple[Any, ...], described: Described, layout: Any) -> list[Any]:
    """What the launcher takes for a descriptor. It is kept, so it must not hold the tensor."""
    tensor, unused = described[0], (None,) * (_TRITON >= (3, 8))
    parts = driver.make_tensordesc_arg(_as_argument(described), layout, *unused)
    if len(_encodings) >= _MOST_ENCODINGS:
        _encodings.clear()
    _encodings[key] = encoded = [tensor.data_ptr() if part is tensor else part for part in parts]
    return encoded


def _parts(array: Tensor | None) -> tuple[Tensor, ...] | None:
    if array is None:
        return None
    return (array.real, array.imag) if array.is_complex() else (array,)
