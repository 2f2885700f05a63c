"""A mask of one plane as text and as a picture."""

from typing import Any

import numpy as np

from sparsekit.kernels.masks import FULL, TiledMask

from .._core.extras import require

_MOST_CHARACTERS = 32
_MOST_PIXELS = 1024
_SKIPPED, _PARTIAL, _FULL = range(3)


def as_text(mask: TiledMask) -> str:
    """Two characters for each block, or for each square of blocks if there are many."""
    states, side = _states(mask, _MOST_CHARACTERS)
    lines = ["".join(row) for row in np.array(["· ", "░░", "██"])[states]]
    scale = f"; a cell is {side} × {side} blocks" if side > 1 else ""
    return "\n".join([*map(str.rstrip, lines), f"██ full  ░░ partial  · skipped{scale}"])


def plot(mask: TiledMask, title: str, ax: Any) -> Any:
    """Single elements where they can be told apart, and otherwise blocks."""
    if ax is None:
        _, ax = require("matplotlib.pyplot").subplots(layout="constrained")
    states, side = _states(mask, _MOST_PIXELS)
    size, (queries, keys) = mask.block_size, mask.shape
    bottom, right = np.multiply(states.shape, side * size)
    if max(queries, keys) <= _MOST_PIXELS:
        states = states[np.ix_(np.arange(queries) // size, np.arange(keys) // size)]
        states, bottom, right = states * mask.to_dense()[0], queries, keys
    colours = ["white", "#f2a541", "#1f5fa8"]
    if states.size:
        palette = require("matplotlib.colors").ListedColormap(colours)
        extent = 0, right, bottom, 0
        ax.imshow(states, palette, vmin=0, vmax=2, extent=extent, interpolation_stage="rgba")
        ax.set(xlim=(0, keys), ylim=(queries, 0))
    patch = require("matplotlib.patches").Patch
    labels = {_FULL: "in a full block", _PARTIAL: "in a partial block"}
    ax.legend(handles=[patch(color=colours[state], label=text) for state, text in labels.items()])
    ax.spines[:].set_position(("outward", 3))  # Or the frame would hide the leading tokens.
    ax.set(xlabel="key", ylabel="query", title=title)
    return ax


def _states(mask: TiledMask, most: int) -> tuple[np.ndarray, int]:
    """The state of each cell, and how many blocks a cell spans."""
    side = max(-(-max(mask.grid) // most), 1)
    heights, widths = (np.bincount(np.arange(count) // side) for count in mask.grid)
    _, rows, columns = mask.coordinates()
    kept, full = np.zeros((2, len(heights), len(widths)), np.int64)
    for counts, chosen in (kept, slice(None)), (full, mask.kinds == FULL):
        np.add.at(counts, (rows[chosen] // side, columns[chosen] // side), 1)
    is_full = full == np.outer(heights, widths)
    return np.select([is_full, kept > 0], [_FULL, _PARTIAL], _SKIPPED), side
