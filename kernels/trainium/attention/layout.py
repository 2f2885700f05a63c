"""Turns a mask into the jobs that the attention kernels unroll: by launch, core and stage.

The kernels know of one plane only. A mask's planes are laid along the diagonal of that one, so its
blocks are numbered `plane * blocks + block`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Final, NamedTuple

import numpy as np

from ...masks import TiledMask
from ..bsr.layout import deal_rows
from ..hardware import PHYSICAL_CORES
from ..registry import Keyed

LAUNCH_BUDGET: Final = 4096
"""Tiles and jobs that one launch unrolls, which keeps it under 50,000 instructions."""

CHUNK_TILES: Final = 16
"""The tiles whose scores lie in SBUF together. A longer row is rescaled after each so many."""


class Job(NamedTuple):
    """A block of queries, or if `by_keys` of keys, and the blocks of the other axis that it meets.

    Sorted, jobs that meet the same blocks come together. Results go to the output's block `slot`,
    and those of keys, which have two gradients, to the next as well.
    """

    by_keys: bool
    plane: int
    others: tuple[int, ...]
    kinds: tuple[int, ...]
    block: int
    slot: int = 0

    @property
    def slots(self) -> int:
        return 1 + self.by_keys


@dataclass(frozen=True)
class Schedule(Keyed):
    """One launch: the jobs of each physical core, in the order of their slots."""

    shares: tuple[tuple[Job, ...], ...]

    @property
    def slots(self) -> int:
        return sum(job.slots for share in self.shares for job in share)


@dataclass(eq=False)
class Stage:
    """Blocks of the other axis that are in SBUF together."""

    blocks: set[int] = field(default_factory=set)


class Chunk(NamedTuple):
    """Consecutive tiles of one job."""

    others: tuple[int, ...]
    kinds: tuple[int, ...]
    stage: Stage

    def split(self, size: int) -> Iterator["Chunk"]:
        for at in range(0, len(self.others), size):
            yield Chunk(self.others[at : at + size], self.kinds[at : at + size], self.stage)


def jobs_of(mask: TiledMask, by_keys: bool) -> list[Job]:
    """A job for each block of queries, or of keys, that meets anything."""
    mask = mask.T if by_keys else mask
    (height, width), starts = mask.grid, mask.indptr.tolist()
    others, kinds = (mask.coordinates()[0] * width + mask.columns).tolist(), mask.kinds.tolist()
    return [
        Job(by_keys, line // height, tuple(others[start:stop]), tuple(kinds[start:stop]), line)
        for line, (start, stop) in enumerate(pairwise(starts))
        if start < stop
    ]


def schedules(jobs: Sequence[Job], key_weight: float = 1) -> list[Schedule]:
    """Cut one pool of jobs into launches, and deal each launch's to the cores by their tiles.

    A tile of a job by keys counts as `key_weight` tiles.
    """
    launches: list[list[Job]] = []
    room = 0
    for job in sorted(jobs):
        if room <= len(job.others):
            launches.append([])
            room = LAUNCH_BUDGET
        launches[-1].append(job)
        room -= len(job.others) + 1
    return [_dealt(launch, key_weight) for launch in launches]


def _dealt(jobs: list[Job], key_weight: float) -> Schedule:
    if len(jobs) == 1:
        jobs = jobs * PHYSICAL_CORES  # Neither core may have an empty device loop.
    work = [len(job.others) * (key_weight if job.by_keys else 1) for job in jobs]
    owners, shares, slot = deal_rows(np.array(work)), [], 0
    for core in range(PHYSICAL_CORES):
        share = []
        for at in np.flatnonzero(owners == core):
            share.append(jobs[at]._replace(slot=slot))
            slot += jobs[at].slots
        shares.append(tuple(share))
    return Schedule(tuple(shares)).registered()


def staged(jobs: Sequence[Job], capacity: int) -> dict[Job, list[Chunk]]:
    """Each job in chunks. They share a stage for as long as it needs at most `capacity` blocks."""
    chunks: dict[Job, list[Chunk]] = {job: [] for job in jobs}
    for _, alike in groupby(jobs, lambda job: (job.by_keys, job.plane)):
        stage = Stage()
        for job in alike:
            for chunk in Chunk(job.others, job.kinds, stage).split(CHUNK_TILES):
                if len(stage.blocks.union(chunk.others)) > capacity:
                    stage = Stage()
                stage.blocks.update(chunk.others)
                chunks[job].append(chunk._replace(stage=stage))
    return chunks


def progressions(numbers: Sequence[int], longest_step: int) -> Iterator[tuple[slice, slice]]:
    """Runs of `numbers` that rise evenly: where each lies in `numbers`, and itself as a slice."""
    start = 0
    while start < len(numbers):
        stop, step = start + 1, 1
        if stop < len(numbers) and 0 < numbers[stop] - numbers[start] <= longest_step:
            step = numbers[stop] - numbers[start]
        while stop < len(numbers) and numbers[stop] - numbers[stop - 1] == step:
            stop += 1
        yield slice(start, stop), slice(numbers[start], numbers[stop - 1] + 1, step)
        start = stop
