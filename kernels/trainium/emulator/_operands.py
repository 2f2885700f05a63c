"""The rules that many instructions share: for tiles, for operators, and for their constants."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...interchange import BFLOAT16
from ..hardware import MAX_TENSOR_BYTES, PARTITIONS
from ._errors import RuleError, require
from ._tensor import MemoryRegion, NkiTensor, Storage, check_tensors, merged

FLOATS = (np.dtype(np.float32), np.dtype(np.float16), BFLOAT16)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4))

_USUAL_FREE_AXES = 3
_FREE_AXES = {
    "affine_select": 2,
    "scalar_tensor_tensor": 2,
    "iota": 4,
    "memset": 4,
    "tensor_reduce": 4,
}
_MAX_ELEMENTS = {MemoryRegion.sbuf: 2**16, MemoryRegion.psum: 2**12}


@dataclass(frozen=True)
class Operator:
    """A binary operator of the Vector engine, such as `nl.add`."""

    name: str
    ufunc: np.ufunc
    reduces: bool = False


@dataclass(frozen=True)
class Activation:
    """A function of the Scalar engine, which is wrong outside `domain` if it has one."""

    name: str
    function: Callable[[np.ndarray], np.ndarray]
    domain: tuple[float, float] | None = None


def check_allocation(storage: Storage) -> None:
    require(storage.dtype in FLOATS + INTEGERS, f"the chip has no type for {storage}")
    require(storage.shape and min(storage.shape) > 0, f"{storage} is empty")
    require(
        storage.size * storage.dtype.itemsize <= MAX_TENSOR_BYTES, f"{storage} takes 4 GiB or more"
    )
    if storage.on_chip:
        require(len(storage.shape) >= 2, f"{storage} needs a partition axis and a free axis")
        require(storage.shape[0] <= PARTITIONS, f"{storage} has over {PARTITIONS} partitions")


def free_size(tile: NkiTensor) -> int:
    """Elements in each partition."""
    return tile.size // tile.shape[0]


def check_tiles(instruction: str, **tiles: NkiTensor) -> None:
    """What every compute engine asks of every operand."""
    check_tensors(instruction, **tiles)
    for role, tile in tiles.items():
        subject = f"{role} of {instruction}"
        require(tile.storage.on_chip, f"{subject} is in HBM, which only DMA can reach")

        first, partitions = tile.offset // tile.storage.row_size, tile.shape[0]
        alignment = next(size for size in (32, 64, 128) if partitions <= size)
        require(
            first % alignment == 0,
            f"{subject} starts at partition {first}; {partitions} partitions must start at a "
            f"multiple of {alignment}",
        )
        most = _FREE_AXES.get(instruction, _USUAL_FREE_AXES)
        require(tile.ndim - 1 <= most, f"{subject} has over {most} free axes")
        require(
            all(axis.length < 2**16 and axis.stride < 2**15 for axis in merged(tile.axes[1:])),
            f"{subject} has a count or a stride that does not fit 16 bits",
        )
        limit = _MAX_ELEMENTS[tile.buffer]
        require(free_size(tile) <= limit, f"{subject} has over {limit} elements in a partition")


def check_elementwise(instruction: str, **tiles: NkiTensor) -> None:
    check_tiles(instruction, **tiles)
    if len({(tile.shape[0], tile.size) for tile in tiles.values()}) > 1:
        shapes = ", ".join(f"{role} is {tile.shape}" for role, tile in tiles.items())
        raise RuleError(f"{instruction} needs equal partitions and elements, but {shapes}")


def check_column(instruction: str, role: str, tile: NkiTensor, data: NkiTensor) -> None:
    """`tile` has one element for each partition of `data`."""
    check_tiles(instruction, **{role: tile})
    require(
        tile.shape[0] == tile.size == data.shape[0],
        f"{role} of {instruction} is {tile.shape}; expected ({data.shape[0]}, 1)",
    )


def check_coefficient(instruction: str, role: str, operand: object, data: NkiTensor) -> None:
    """`operand` is a number, or a `check_column` of float32. Only a bias may have another type."""
    subject = f"{role} of {instruction}"
    if isinstance(operand, NkiTensor):
        check_column(instruction, role, operand, data)
        is_allowed = operand.dtype == np.float32 or role == "bias"
        require(is_allowed, f"{subject} is {operand.dtype}, not float32")
    else:
        require(isinstance(operand, int | float), f"{subject} must be a number or a tile")


def check_constant(instruction: str, value: object, dtype: np.dtype) -> None:
    """`value` is known while tracing, and a tile of `dtype` can hold it."""
    if dtype in FLOATS:
        fits = isinstance(value, int | float)
    else:
        fits = isinstance(value, int) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    shown = value if isinstance(value, int | float) else f"a {type(value).__name__}"
    require(fits, f"{instruction} cannot put {shown} into a tile of {dtype}")


def check_in(buffer: MemoryRegion, instruction: str, **tiles: NkiTensor) -> None:
    for role, tile in tiles.items():
        require(tile.buffer is buffer, f"{role} of {instruction} must be in {buffer.name.upper()}")


def check_one_psum_input(instruction: str, first: NkiTensor, second: NkiTensor) -> None:
    require(
        MemoryRegion.sbuf in (first.buffer, second.buffer),
        f"the two input tiles of {instruction} cannot both be in PSUM",
    )


def arithmetic(instruction: str, op: object, reverse: bool = False) -> Callable[..., np.ndarray]:
    """`op` as a float32 function of two arrays."""
    if not isinstance(op, Operator):
        name = getattr(op, "name", op)
        raise RuleError(f"{instruction} has no operator {name}; to divide, use nisa.reciprocal")

    def apply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = single(left), single(right)
        return single(op.ufunc(right, left) if reverse else op.ufunc(left, right))

    return apply


def single(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False)


def flat(values: np.ndarray) -> np.ndarray:
    """A tile's values as (partitions, elements)."""
    return values.reshape(len(values), -1)
