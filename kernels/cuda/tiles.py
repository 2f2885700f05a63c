"""Tile sizes by shape class. They were measured on Hopper, so that no first call has to search."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton.language as tl

from .csr.layout import HEIGHT
from .interpreter import INTERPRETED
from .launching import power_of_two


@dataclass(frozen=True)
class LaneTile:
    """A program's share of a sliced matrix."""

    lanes: int
    panel: int
    ahead: int
    split: int = 1
    warps: int = 4


@dataclass(frozen=True)
class BlockTile:
    """A program's share of a block product: `rows` by `panel`, taken `depth` at a step."""

    rows: int
    depth: int
    panel: int
    warps: int = 4
    stages: int = 3
    flip: bool = False
    bulk: bool = False
    """Whether to fetch through the copy engine, where the operands allow it."""


@dataclass(frozen=True)
class AttentionTile:
    """A program's share of attention: `own` tokens, which meet the others `step` at a time."""

    own: int
    step: int
    warps: int = 4
    stages: int = 2
    registers: int = 255
    """A limit for each thread, which lets more programs share a multiprocessor."""

    held: int = 0
    """How many of the program's own operands stay in registers, which frees shared memory."""


# For types of more than 16 bits: the largest rows, depth and panel, and for products the stages.
_WIDE_PRODUCTS = {
    torch.float32: (64, 32, 128, 2),
    torch.float64: (64, 16, 64, 3),
    torch.complex64: (32, 16, 64, 2),
    torch.complex128: (32, 16, 64, 2),
}
_WIDE_SAMPLES = {
    torch.float32: (64, 16, 128),
    torch.float64: (64, 16, 64),
    torch.complex64: (32, 16, 32),
    torch.complex128: (32, 16, 32),
}


def lane_tile(k: int, itemsize: int, split: int, is_skewed: bool) -> LaneTile:
    """For a product with `k` columns, where `split` threads should share a lane."""
    if k == 1:
        split = max(split, 2) if is_skewed else split
        return LaneTile(HEIGHT // split, 1, 8, split)
    # With a narrower panel, more of the operand's rows that a graph's hubs need stay in L2.
    panel = power_of_two(k, 2, (128 if is_skewed else 512) // itemsize)
    if panel * itemsize >= 128:
        return LaneTile(1024 // (panel * itemsize), panel, 2, warps=1)
    return LaneTile(64 // split, panel, 4, split)


def folding_tile(k: int) -> LaneTile:
    """For adding up the pieces of cut rows. The longest row sets the time, so it is tall."""
    panel = power_of_two(k, 1, 8)
    return LaneTile(256, 1, 1, warps=1) if k == 1 else LaneTile(512 // panel, panel, 1, warps=2)


@cache
def sampling_lane_tile(k: int, itemsize: int) -> LaneTile:
    """For a sampled product of rows of length `k`."""
    # Summing across threads takes twice the shuffles in double precision, so fewer share a row.
    row_bytes, tile_bytes = (128, 512) if itemsize >= 8 else (256, 1024)
    panel = power_of_two(k, 1, row_bytes // itemsize)
    return LaneTile(min(tile_bytes // (panel * itemsize), 32), panel, 4, warps=1)


def block_tile(height: int, width: int, k: int, dtype: torch.dtype, is_hopper: bool) -> BlockTile:
    """For blocks of `height` by `width`, and `k` columns of `dtype`."""
    if dtype.itemsize > 2:
        rows, depth, panel, stages = _WIDE_PRODUCTS[dtype]
        if is_hopper and dtype is torch.float32 and precision(dtype) == "tf32":
            rows, stages = 128, 3
        rows = power_of_two(height, 16, rows)
        if dtype is torch.float64 and rows < 64:
            panel *= 2
        depth, panel = power_of_two(width, 16, depth), power_of_two(k, 16, panel)
        return BlockTile(rows, depth, panel, 8 if rows * panel > 8192 else 4, stages)
    rows, depth = power_of_two(height, 16, 128), power_of_two(width, 16, 64)
    if not is_hopper:  # Within the 99 KiB of shared memory that the smaller GPUs have.
        return BlockTile(rows, min(depth, 32), power_of_two(k, 16, 128))
    panel = power_of_two(k, 16, 256)
    if rows < 64:
        return BlockTile(rows, depth, panel, flip=panel >= 64, bulk=rows == 32)
    if rows == 64:
        return BlockTile(rows, min(depth, 32), panel, stages=5, bulk=True)
    warps, stages = 8 if panel == 256 else 4, 8 if depth == 16 else 4
    return BlockTile(rows, depth, panel, warps, stages, bulk=True)


def most_vectors(itemsize: int) -> int:
    """Up to how many columns blocks multiply faster one column at a time."""
    return 1 if itemsize <= 2 else 3


def strip_tile(height: int, length: int, itemsize: int, is_transposed: bool) -> BlockTile:
    """For blocks times a vector, where the rows have about `length` entries."""
    is_long = length >= 2048
    if is_transposed:  # Then it is the rows that adjoin in memory.
        rows = power_of_two(height, 8, 16 if is_long else 32)
        return BlockTile(rows, 128, 1) if is_long else BlockTile(rows, 32, 1, rows // 8)
    depth = 128 if is_long else 64 if itemsize < 8 else 32
    return BlockTile(8, depth, 1, max(depth * itemsize // 1024, 1))


def sampling_block_tile(height: int, width: int, k: int, dtype: torch.dtype) -> BlockTile:
    """For a sampled product of rows of length `k`, into blocks of `height` by `width`."""
    rows, depth, panel = _WIDE_SAMPLES.get(dtype, (128, 64, 128))
    rows, panel = power_of_two(height, 16, rows), power_of_two(width, 16, panel)
    return BlockTile(rows, power_of_two(k, 16, depth), panel, 8 if rows * panel > 8192 else 4)


@cache
def attention_tiles(
    block: int, dim: int, value_dim: int, itemsize: int, is_hopper: bool
) -> tuple[AttentionTile, ...]:
    """For the forward pass, for the queries' gradients, and for those of the keys and values."""
    narrower, width = sorted(power_of_two(each, 16, 256) for each in (dim, value_dim))
    # With one stage, keys and values share a buffer, which ptxas 12.8 gets wrong if they differ.
    is_fragile = (block, itemsize, width) == (128, 2, 128) and narrower < width
    width = max(width, 64)
    if is_hopper and (block, itemsize, width) in _HOPPER_ATTENTION and not is_fragile:
        chosen = _HOPPER_ATTENTION[block, itemsize, width]
    elif itemsize > 2:
        chosen = [_SMALL_FLOAT32[width]] * 3
    else:  # Within the 99 KiB of shared memory that the smaller GPUs have.
        chosen = [(64, 64, 4, 2) if width < 256 else (32, 32, 4, 2)] * 3
    return tuple(
        AttentionTile(min(own, block), min(step, block), *others) for own, step, *others in chosen
    )


PLAIN_ATTENTION = (AttentionTile(16, 16, stages=1),) * 3
"""Too small for Hopper's asynchronous tensor-core instructions."""

_SMALL_FLOAT32 = {64: (64, 32, 4, 1), 128: (16, 32, 4, 1), 256: (16, 16, 8, 1)}
# By block, item size and width.
_HOPPER_ATTENTION: dict[tuple[int, int, int], list[tuple[int, ...]]] = {
    # Programs that share a multiprocessor hide each other's softmax and loads better than stages.
    (128, 2, 64): [(64, 128, 4, 2, 168), (64, 64, 4, 3, 168), (64, 64, 4, 3)],
    (128, 2, 128): [(64, 128, 4, 1, 168), (64, 64, 4, 3, 255, 1), (64, 64, 4, 2)],
    (128, 2, 256): [(128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)],
    (128, 4, 64): [(128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 2)],
    (128, 4, 128): [(128, 32, 8, 1), *[_SMALL_FLOAT32[128]] * 2],
    # A small tile has work for few warps, so it gets the fewest whose registers hold its sums.
    (32, 2, 64): [(32, 32, 1, 2), (32, 32, 1, 2), (32, 32, 2, 2)],
    (32, 2, 128): [(32, 32, 1, 3), (32, 32, 2, 3), (32, 32, 2, 2)],
    (32, 2, 256): [(32, 32, 2, 2), (32, 32, 2, 2), (32, 32, 4, 2)],
    (32, 4, 64): [(32, 32, 2, 2), (32, 16, 2, 2), _SMALL_FLOAT32[64]],
    (32, 4, 128): [(32, 16, 2, 2), *[_SMALL_FLOAT32[128]] * 2],
    (16, 2, 64): [(16, 16, 1, 2)] * 3,
    (16, 2, 128): [(16, 16, 1, 2), (16, 16, 1, 3), (16, 16, 1, 2)],
    (16, 2, 256): [(16, 16, 1, 2), (16, 16, 1, 2), (16, 16, 2, 2)],
    (16, 4, 64): [(16, 16, 1, 2), (16, 16, 1, 2), (16, 16, 2, 2)],
    (16, 4, 128): [(16, 16, 1, 2), *[_SMALL_FLOAT32[128]] * 2],
}


def chunk(n: int) -> int:
    """How many elements of a vector of length `n` one program takes."""
    return 1024 if n > 1 << 18 else 256


def accumulation_tile(n: int) -> tuple[int, int]:
    """The chunk and the warps for a sum over a basis, which has several members in flight."""
    return chunk(n), 16 if n > 1 << 18 else 4


def projection_tile(size: int, count: int, itemsize: int) -> tuple[int, int, int]:
    """The chunk, the warps and the share of the `count` basis vectors that one program takes."""
    # Short vectors have too few chunks to fill the GPU, unless the basis is shared out as well.
    if size <= 1 << 18:
        return min(8192 // itemsize, 1024), 2, 2
    return min(16384 // itemsize, 2048), 4, count


def precision(dtype: torch.dtype) -> str:
    """How the tensor cores multiply operands of `dtype`. TF32 follows torch's own switch."""
    is_single = dtype is torch.float32 or dtype is torch.complex64
    return "tf32" if is_single and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def dot_options(dtype: torch.dtype) -> tuple[Any, str]:
    """`FACTORS` and `PRECISION` for operands of `dtype`."""
    return _FACTORS[dtype.to_real()], precision(dtype)


_FACTORS = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    # The interpreter multiplies the bit patterns of bfloat16 as if they were integers.
    torch.bfloat16: tl.float32 if INTERPRETED else tl.bfloat16,
}
