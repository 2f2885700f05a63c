"""What the attention kernels share: blocks held in SBUF, and products in strips of four tiles.

Their tensors are all (heads, partitions, blocks, width). A block is (dim, 128 tokens) in one whose
name ends in `_t`, and (128 tokens, dim) in the others.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle, groupby
from typing import Final

import nki.isa as nisa
import nki.language as nl
from numpy.typing import DTypeLike

from ...masks import FULL
from ..bsr.layout import BLOCK
from ..hardware import BANK_COLUMNS
from ..tiles import Index, Tensor, in_parts, load_everywhere, psum, sbuf, this_core
from .layout import Chunk, Job, Schedule, progressions, staged

STRIP_TILES: Final = BANK_COLUMNS // BLOCK

# Of each partition. The rest holds the tiles in flight, with room for the compiler to overlap them.
_STAGE_BYTES: Final = 136 * 1024
_RESIDENT_MASKS: Final = 128
# A short row is computed in less time than the least that a transfer takes, so rows share theirs.
_JOBS_PER_DMA: Final = 8
_LONGEST_STEP: Final = (2**15 - 1) // BLOCK  # A stride has 16 bits.


class Banks:
    """The banks of PSUM that strips take in turn, which leaves two of seven for sums.

    Strips are written in parts, so they are made outside the device loops; see `tiles.in_parts`.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.products = cycle([psum(BANK_COLUMNS) for _ in range(3)])
        self.transposes = cycle([psum(BANK_COLUMNS, dtype) for _ in range(2)])


class Blocks:
    """Some blocks of one head of a tensor, loaded side by side. Evenly spaced ones take one DMA."""

    def __init__(self, tensor: Tensor, head: Index, blocks: Sequence[int]) -> None:
        _, partitions, _, width = tensor.shape
        runs = list(progressions(blocks, _LONGEST_STEP))
        new = sbuf if len(runs) == 1 else in_parts
        self._sbuf = new(len(blocks), width, dtype=tensor.dtype, partitions=partitions)
        self._places = {block: place for place, block in enumerate(blocks)}
        for places, run in runs:
            nisa.dma_copy(dst=self._sbuf[:, places, :], src=tensor[head, :, run, :])

    def __getitem__(self, block: int) -> Tensor:
        return self._sbuf[:, self._places[block], :]

    def multiplied(self, stationary_sbuf: Tensor, blocks: Sequence[int], banks: Banks) -> Tensor:
        """`stationary.T @ block` for a strip of blocks. Evenly spaced ones take one matmul."""
        strip_psum = next(banks.products)[:, 0 : len(blocks) * BLOCK]
        for at, run in progressions([self._places[block] for block in blocks], _LONGEST_STEP):
            nisa.nc_matmul(
                dst=strip_psum[:, at.start * BLOCK : at.stop * BLOCK],
                stationary=stationary_sbuf,
                moving=self._sbuf[:, run, :],
                accumulate=False,
            )
        return strip_psum

    def add_weighted(
        self,
        sum_psum: Tensor,
        strip_sbuf: Tensor,
        blocks: Sequence[int],
        is_open: bool,
        banks: Banks,
    ) -> None:
        """`sum += tile @ block` for each tile of a strip. The first opens the sum, if it is not."""
        length, dtype = len(blocks) * BLOCK, strip_sbuf.dtype
        transposed_psum = next(banks.transposes)[:, 0:length]
        transposed_sbuf = sbuf(length, dtype=dtype)
        for at in range(len(blocks)):
            nisa.nc_transpose(
                dst=tile_of(transposed_psum, at),
                data=tile_of(strip_sbuf, at),
                engine=nisa.engine.tensor,
            )
        # On the Scalar engine, since the Vector engine is busy with the scores.
        nisa.tensor_copy(dst=transposed_sbuf, src=transposed_psum, engine=nisa.engine.scalar)
        for at, block in enumerate(blocks):
            nisa.nc_matmul(
                dst=sum_psum,
                stationary=tile_of(transposed_sbuf, at),
                moving=self[block],
                accumulate=is_open or at > 0,
            )


class Share:
    """The traced core's jobs, and what it holds for all heads: the scale and the partial tiles.

    `staging` lists the tensors whose blocks a stage holds, which sets how many fit in one.
    """

    def __init__(
        self, schedule: Schedule, dropped: Tensor, scale: Tensor, staging: Sequence[Tensor]
    ) -> None:
        core, cores = this_core()
        jobs = [job for share in schedule.shares[core::cores] for job in share]
        size = sum(each.shape[3] * (4 if each.dtype == nl.float32 else 2) for each in staging)
        self.chunks = staged(jobs, _STAGE_BYTES // size)
        self.stages = {chunk.stage for chunks in self.chunks.values() for chunk in chunks}
        self.scale_sbuf, self.banks = load_everywhere(scale), Banks(staging[0].dtype)
        kinds = sorted({kind for job in jobs for kind in job.kinds} - {FULL})
        self._dropped = dropped
        self._masks = Blocks(dropped, 0, kinds) if 0 < len(kinds) <= _RESIDENT_MASKS else None

    def batches(self) -> Iterator[list[Job]]:
        """The jobs, in groups that load their own blocks together and store their results so."""
        for _, group in groupby(self.chunks, lambda job: job.by_keys):
            alike = list(group)
            for at in range(0, len(alike), _JOBS_PER_DMA):
                yield alike[at : at + _JOBS_PER_DMA]

    def mask(self, strip_sbuf: Tensor, strip: Chunk, value: float) -> None:
        """Put `value` wherever the strip's partial tiles drop an element."""
        if kinds := sorted(set(strip.kinds) - {FULL}):
            masks = self._masks or Blocks(self._dropped, 0, kinds)
            for at, kind in enumerate(strip.kinds):
                if kind != FULL:
                    tile_sbuf = tile_of(strip_sbuf, at)
                    nisa.tensor_copy_predicated(dst=tile_sbuf, src=value, predicate=masks[kind])


def tile_of(strip: Tensor, at: int) -> Tensor:
    return strip[:, at * BLOCK : (at + 1) * BLOCK]


def store_batch(tensor: Tensor, head: Index, batch: Sequence[Job], results_sbuf: Tensor) -> None:
    first = batch[0].slot
    nisa.dma_copy(dst=tensor[head, :, first : first + results_sbuf.shape[1], :], src=results_sbuf)
