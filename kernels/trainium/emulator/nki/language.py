"""The emulator's `nki.language`: types, buffers, operators, allocation and loops."""

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from ....interchange import BFLOAT16
from ... import hardware
from .._errors import missing_name, refuse_options, require
from .._operands import Activation, Operator, check_allocation
from .._program import Loop, current
from .._scalar import NkiScalar
from .._tensor import DynamicSlice, MemoryRegion, NkiTensor, Storage
from .isa import memset

float32, float16, bfloat16 = np.dtype(np.float32), np.dtype(np.float16), BFLOAT16
int8, int16, int32 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32)
uint8, uint16, uint32 = np.dtype(np.uint8), np.dtype(np.uint16), np.dtype(np.uint32)

sbuf = MemoryRegion.sbuf
psum = MemoryRegion.psum
shared_hbm = MemoryRegion.shared_hbm
hbm = private_hbm = MemoryRegion.private_hbm

tile_size = SimpleNamespace(
    pmax=hardware.PARTITIONS,
    gemm_stationary_fmax=hardware.PARTITIONS,
    gemm_moving_fmax=hardware.BANK_COLUMNS,
    psum_bank_fmax=hardware.BANK_COLUMNS,
    psum_num_banks=hardware.PSUM_BANKS,
    sbuf_fmax_bytes=hardware.SBUF_BYTES,
)

add = Operator("add", np.add, reduces=True)
subtract = Operator("subtract", np.subtract, reduces=True)
multiply = Operator("multiply", np.multiply, reduces=True)
maximum = Operator("maximum", np.maximum, reduces=True)
minimum = Operator("minimum", np.minimum, reduces=True)
equal = Operator("equal", np.equal)
not_equal = Operator("not_equal", np.not_equal)
less = Operator("less", np.less)
less_equal = Operator("less_equal", np.less_equal)
greater = Operator("greater", np.greater)
greater_equal = Operator("greater_equal", np.greater_equal)
divide = SimpleNamespace(name="divide")  # NKI has the name, but no instruction accepts it.

copy = Activation("copy", np.positive)
abs = Activation("abs", np.abs)
square = Activation("square", np.square)
exp = Activation("exp", np.exp)
log = Activation("log", np.log, domain=(2.0**-64, 2.0**64))
rsqrt = Activation("rsqrt", lambda x: 1 / np.sqrt(x), domain=(2.0**-87, 2.0**97))
sqrt = Activation("sqrt", np.sqrt, domain=(2.0**-116, 2.0**118))


def ndarray(
    shape: Sequence[int],
    dtype: DTypeLike,
    buffer: MemoryRegion = sbuf,
    name: str = "",
    address: object = None,
) -> NkiTensor:
    """A tensor that must be written before it is read."""
    refuse_options("ndarray", address=address is not None)
    require(isinstance(buffer, MemoryRegion), f"buffer is {buffer!r}; expected one like nl.sbuf")
    storage = Storage(tuple(map(operator.index, shape)), np.dtype(dtype), buffer)
    check_allocation(storage)
    current().declare(storage)
    return NkiTensor.of(storage)


def zeros(
    shape: Sequence[int], dtype: DTypeLike, buffer: MemoryRegion = sbuf, name: str = ""
) -> NkiTensor:
    """A tile of zeros."""
    tile = ndarray(shape, dtype, buffer, name)
    memset(dst=tile, value=0)
    return tile


def ds(start: int | NkiScalar | NkiTensor, size: int) -> DynamicSlice:
    """The slice `start : start + size`, whose start may be known only at run time."""
    return DynamicSlice(start, operator.index(size))


def fori_loop(
    lower: int | NkiScalar,
    upper: int | NkiScalar,
    body_fun: Callable[[NkiScalar], object],
    step: int = 1,
) -> None:
    """A loop on the device. Its body is traced once, and is given the counter as a scalar."""
    require(
        isinstance(lower, int | NkiScalar) and isinstance(upper, int | NkiScalar),
        "the bounds of fori_loop must be ints or device scalars",
    )
    require(isinstance(step, int) and step > 0, "the step of fori_loop must be a positive int")
    loop = Loop(lower, upper, step)
    with current().inside(loop):
        require(body_fun(loop.counter) is None, "the body of fori_loop must return nothing")


def affine_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Python's `range`: the loop is unrolled."""
    return range(0, start, step) if stop is None else range(start, stop, step)


sequential_range = static_range = affine_range


def program_id(axis: int = 0) -> int:
    """Which physical core is being traced."""
    require(axis == 0, f"the launch grid has no axis {axis}")
    return current().core


def num_programs(axes: int = 0) -> int:
    """How many physical cores run the kernel."""
    require(axes == 0, f"the launch grid has no axis {axes}")
    return current().cores


def program_ndim() -> int:
    """1 on two physical cores. On one there is no grid, and it is 0."""
    return int(current().cores > 1)


def __getattr__(name: str) -> NoReturn:
    raise missing_name("nki.language", name)
