"""The NKI kernel for BSR products, on the 128×128 blocks that `bsr.layout` lays out."""

import nki
import nki.isa as nisa
import nki.language as nl

from ..hardware import BANK_COLUMNS
from ..tiles import Index, Tensor, filled, in_groups, load, shared, this_core
from .layout import BLOCK, BLOCKS_PER_DMA, Group, Structure


@nki.jit
def bsr_product(blocks: Tensor, x: Tensor, key: str, dtype: str, revision: str) -> Tensor:
    """`A @ x`, where `key` names the structure of `A`.

    Shapes
        blocks (128, 128 * stored blocks); x (n, columns), where n need not divide by 128.
        The result is (128 * block rows, columns).
    Layout
        Blocks are transposed and side by side, so a plain DMA yields stationary operands. The
        structure is unrolled. It deals the block rows to the cores, in groups that fill PSUM.
        `x` is taken in panels of 512 columns, and each block is read once for each panel.
    Limits
        `bsr.layout.LAUNCH_BUDGET` blocks and block rows.
    Precision
        Two bfloat16 operands are multiplied as they are, and any other pair as float32. Sums are
        float32, and are rounded once to `dtype`.
    """
    structure = Structure.find(key)
    out = shared(structure.block_rows * BLOCK, x.shape[1], dtype=getattr(nl, dtype))
    multiply_blocks(structure, blocks, out, x)
    return out


def multiply_blocks(structure: Structure, blocks: Tensor, out: Tensor, x: Tensor) -> None:
    """`bsr_product` for other kernels."""
    core, cores = this_core()

    def multiply_panel(first_column: Index, width: int) -> None:
        panel = nl.ds(start=first_column, size=width)
        for share in structure.shares[core::cores]:
            for group in share.groups:
                _multiply_group(out, blocks, x, group, panel, width)
            if share.empty_rows:
                zeros_sbuf = filled(0.0, width, dtype=out.dtype)
            for row in share.empty_rows:
                nisa.dma_copy(dst=out[row * BLOCK : (row + 1) * BLOCK, panel], src=zeros_sbuf)

    in_groups(x.shape[1], BANK_COLUMNS, multiply_panel)


def _multiply_group(
    out: Tensor, blocks: Tensor, x: Tensor, group: Group, panel: object, width: int
) -> None:
    dtype = x.dtype if x.dtype == blocks.dtype else nl.float32
    # A block is twice as quick as the moving operand, so a lone vector is made the stationary one.
    # The sums then come out as a row, which the DMA stores as the column that is wanted.
    is_vector = width == 1
    sums_shape = (1, BLOCK) if is_vector else (BLOCK, width)
    sums_psum: dict[int, Tensor] = {}
    loaded_column = None

    for at, (column, row) in enumerate(group.blocks):
        if at % BLOCKS_PER_DMA == 0:
            start = (group.first_block + at) * BLOCK
            length = min(BLOCKS_PER_DMA, len(group.blocks) - at) * BLOCK
            strip_sbuf = load(blocks[:, start : start + length], length, dtype=dtype)
        if column != loaded_column:
            loaded_column, height = column, min(BLOCK, x.shape[0] - column * BLOCK)
            rows = slice(column * BLOCK, column * BLOCK + height)
            x_sbuf = load(x[rows, panel], width, dtype=dtype, partitions=height)

        is_open = row in sums_psum
        if not is_open:
            sums_psum[row] = nl.ndarray(shape=sums_shape, dtype=nl.float32, buffer=nl.psum)
        block_sbuf = strip_sbuf[0:height, nl.ds(start=at % BLOCKS_PER_DMA * BLOCK, size=BLOCK)]
        stationary, moving = (x_sbuf, block_sbuf) if is_vector else (block_sbuf, x_sbuf)
        nisa.nc_matmul(dst=sums_psum[row], stationary=stationary, moving=moving, accumulate=is_open)

    for row, sum_psum in sums_psum.items():
        sum_sbuf = nl.ndarray(shape=sums_shape, dtype=out.dtype, buffer=nl.sbuf)
        nisa.tensor_copy(dst=sum_sbuf, src=sum_psum)
        nisa.dma_copy(dst=out[row * BLOCK : (row + 1) * BLOCK, panel], src=sum_sbuf)
