"""Launches for the products of blocks."""

from typing import Final

import numpy as np

from ...optional import BlockBackend
from ...runtime.pool import get_num_threads, task_count
from . import kernels
from .kernels import STRIP, TILE

# Each task of a Gram product has a whole matrix of sums.
_MOST_TASKS: Final = 64


class CpuBlocks(BlockBackend[np.ndarray]):
    """The part of the back end that eigensolvers iterate with."""

    def gram(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        tasks = min(task_count(x.size), _MOST_TASKS, 1 + x.shape[1] // STRIP)
        sums = np.zeros((tasks, len(x), _whole_tiles(len(y))), x.dtype)
        kernels.gram(tasks, x, y, sums)
        return np.asarray(sums.sum(0)[:, : len(y)])

    def combine(self, out: np.ndarray, x: np.ndarray, weights: np.ndarray) -> None:
        padded = np.zeros((len(x), _whole_tiles(len(out))), x.dtype)
        padded[:, : len(out)] = weights
        tasks = min(task_count(x.size), get_num_threads())
        kernels.combine(tasks, out, x, padded, np.empty((tasks, len(x) * STRIP), x.dtype))


def _whole_tiles(count: int) -> int:
    return -(-count // TILE) * TILE
