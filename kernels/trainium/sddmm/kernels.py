"""The NKI kernel for sampled products, on the 128×128 blocks that `bsr.layout` lays out."""

import nki
import nki.isa as nisa

from ..bsr.layout import BLOCK, Group, Structure
from ..hardware import BANK_COLUMNS
from ..tiles import Tensor, load, psum, sbuf, shared, this_core

_BLOCKS_PER_BANK = BANK_COLUMNS // BLOCK


@nki.jit
def sample_blocks(left: Tensor, right: Tensor, key: str, revision: str) -> Tensor:
    """`left.T @ right` at the blocks of the structure that `key` names, which has at least one.

    Shapes
        left (k, 128 * block rows) and right (k, 128 * block columns), of one type. The result is
        (128, 128 * stored blocks).
    Layout
        The result is laid out as `bsr_product` takes its blocks: transposed and side by side.
        A group's tiles of `left` stay in SBUF, and a tile of `right` serves a whole block column.
        Four blocks share a bank of PSUM, and leave it in one copy and one transfer.
    Limits
        `bsr.layout.LAUNCH_BUDGET` blocks and block rows, and k up to 256, since all is unrolled.
    Precision
        Sums and the result are float32.
    """
    structure = Structure.find(key)
    core, cores = this_core()
    out = shared(BLOCK, len(list(structure.stored())) * BLOCK)
    for share in structure.shares[core::cores]:
        for group in share.groups:
            _sample_group(out, left, right, group)
    return out


def _sample_group(out: Tensor, left: Tensor, right: Tensor, group: Group) -> None:
    left_sbuf = {row: _load_tiles(left, row) for row in sorted({row for _, row in group.blocks})}
    loaded_column = None
    for first in range(0, len(group.blocks), _BLOCKS_PER_BANK):
        strip = group.blocks[first : first + _BLOCKS_PER_BANK]
        length = len(strip) * BLOCK
        strip_psum = psum(length)
        for at, (column, row) in enumerate(strip):
            if column != loaded_column:
                loaded_column, right_sbuf = column, _load_tiles(right, column)
            block_psum = strip_psum[:, at * BLOCK : (at + 1) * BLOCK]
            for step, tile_sbuf in enumerate(left_sbuf[row]):
                nisa.nc_matmul(
                    dst=block_psum,
                    stationary=right_sbuf[step],
                    moving=tile_sbuf,
                    accumulate=step > 0,
                )
        strip_sbuf, start = sbuf(length), (group.first_block + first) * BLOCK
        nisa.tensor_copy(dst=strip_sbuf, src=strip_psum)
        nisa.dma_copy(dst=out[:, start : start + length], src=strip_sbuf)


def _load_tiles(factor: Tensor, block: int) -> list[Tensor]:
    """A block's 128 columns of `factor`, in tiles of up to 128 of its k rows."""
    k, columns = factor.shape[0], slice(block * BLOCK, (block + 1) * BLOCK)
    sources = (factor[top : min(top + BLOCK, k), columns] for top in range(0, k, BLOCK))
    return [load(each, BLOCK, dtype=factor.dtype, partitions=each.shape[0]) for each in sources]
