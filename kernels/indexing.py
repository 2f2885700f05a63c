"""The arithmetic of index arrays on the host. `cuda/csr/indexing.py` has the same for a GPU."""

import numpy as np


def index_dtype(*sizes: int) -> np.dtype:
    """The type for indices up to these sizes."""
    return np.dtype(np.int32 if max(sizes) < 1 << 31 else np.int64)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of some consecutive stretches begins, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def rows_of(indptr: np.ndarray) -> np.ndarray:
    """The row of each entry."""
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def ranges_from(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    offsets = offsets_of(lengths)
    members: np.ndarray = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return members


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every member of the ranges `starts[i] : stops[i]`, its `i` and its value."""
    lengths = np.maximum(stops - starts, 0)
    return np.repeat(np.arange(len(lengths)), lengths), ranges_from(starts, lengths)
