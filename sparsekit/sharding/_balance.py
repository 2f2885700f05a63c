"""Dealing weighted lines out to shards, so that the heaviest shard is as light as it can be.

A line is a row, a column, a block of either, or a head. Runs of consecutive lines are preferred,
since they are views of an operand and keep neighbours together. Only where a few heavy lines spoil
every such cut are those dealt out one by one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

Lines: TypeAlias = slice | np.ndarray
"""A run with both ends given, or rising line numbers."""

# A simpler deal is taken if it is within this factor of the best.
_SLACK: Final = 1.03
# A line above this part of a shard's share counts as heavy.
_HEAVY: Final = 0.02


def balance(weights: np.ndarray, parts: int, steps: Sequence[int] = (1,)) -> list[Lines]:
    """The lines of each part. Cuts fall on multiples of the first of `steps` that costs little."""
    weights = weights + 1e-6  # So that empty lines are dealt out too.
    unbeatable = max(weights.sum() / parts, weights.max(initial=0))
    for step in steps:
        runs = _runs(weights, np.full(parts, weights.sum() / parts), step)
        if heaviest(weights, runs) <= _SLACK * unbeatable and all(map(count, runs)):
            return runs
    dealt = _greedy(weights, parts)
    is_close = heaviest(weights, runs) <= _SLACK * heaviest(weights, dealt)
    return runs if is_close and all(map(count, runs)) else dealt


def heaviest(weights: np.ndarray, parts: Sequence[Lines]) -> float:
    """The weight of the heaviest part."""
    return max(float(weights[lines].sum()) for lines in parts)


def count(lines: Lines) -> int:
    """How many lines there are."""
    return int(lines.stop - lines.start) if isinstance(lines, slice) else len(lines)


def listed(lines: Lines) -> NDArray[np.intp]:
    """The line numbers."""
    return np.arange(lines.start, lines.stop) if isinstance(lines, slice) else lines


def widened(lines: Lines, size: int, end: int) -> Lines:
    """From blocks of `size` lines to the lines themselves, of which there are `end` in all."""
    if isinstance(lines, slice):
        return slice(min(lines.start * size, end), min(lines.stop * size, end))
    members = (lines[:, None] * size + np.arange(size)).ravel()
    return np.asarray(members[members < end])


def _runs(weights: np.ndarray, shares: np.ndarray, step: int) -> list[Lines]:
    """Runs that end as near as they can to where the `shares` of the weight do."""
    places = np.append(np.arange(0, len(weights), step), len(weights))
    before = np.append(0, weights.cumsum())[places]
    nearest = np.searchsorted((before[:-1] + before[1:]) / 2, shares.cumsum()[:-1])
    return [slice(*ends) for ends in pairwise([0, *places[nearest].tolist(), len(weights)])]


def _greedy(weights: np.ndarray, parts: int) -> list[Lines]:
    """The heavy lines one by one, and then runs of the others that fill the parts to one level."""
    is_heavy = weights > _HEAVY * weights.sum() / parts
    owners, light = np.zeros(len(weights), int), np.flatnonzero(~is_heavy)
    owners[is_heavy] = _owners(weights[is_heavy], parts)
    loads = np.bincount(owners[is_heavy], weights[is_heavy], parts)
    level = ((np.sort(loads).cumsum() + weights[light].sum()) / np.arange(1, parts + 1)).min()
    for part, run in enumerate(_runs(weights[light], np.maximum(level - loads, 0), 1)):
        owners[light[run]] = part
    return [_as_run_if_one(np.flatnonzero(owners == part)) for part in range(parts)]


def _owners(weights: np.ndarray, parts: int) -> np.ndarray:
    """Largest first to the lightest part, then swaps for as long as one relieves the heaviest."""
    owners = np.zeros(len(weights), int)
    loads: np.ndarray = np.zeros(parts)
    for line in np.argsort(-weights, kind="stable"):
        owners[line] = loads.argmin()
        loads[owners[line]] += weights[line]
    # With a weightless line in each part, a move is a swap too.
    weights, owners = np.append(weights, np.zeros(parts)), np.append(owners, np.arange(parts))
    for _ in range(len(weights)):
        top = loads.argmax()
        own = np.flatnonzero(owners == top)
        moved = weights[own, None] - weights
        relief = np.minimum(moved, loads[top] - loads[owners] - moved)
        if not relief.max(initial=0) > 1e-4 * loads[top]:
            break
        at, other = np.unravel_index(relief.argmax(), relief.shape)
        owners[own[at]], owners[other] = owners[other], top
        loads = np.bincount(owners, weights, parts)
    return owners[:-parts]


def _as_run_if_one(lines: NDArray[np.intp]) -> Lines:
    if not len(lines):
        return slice(0, 0)
    first, last = int(lines[0]), int(lines[-1])
    return slice(first, last + 1) if last - first + 1 == len(lines) else lines
