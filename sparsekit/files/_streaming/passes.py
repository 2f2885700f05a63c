"""One pass over a view: on all threads in any order, or a piece after another."""

import threading
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

from sparsekit.kernels.runtime.operands import cache_aligned

from ..._core.progress import progress_bar
from .._assemble import Array
from .._threads import for_each, map_ahead
from .view import Piece, Tile, View

Result = TypeVar("Result")

_FEWEST_ENTRIES_PER_ROW = 16  # with fewer, zeroing and adding an output costs what it gains


def pieces(view: View, then: Callable[[Piece], Result]) -> Generator[Result, None, None]:
    """What `then` makes of each piece, on the threads that read ahead. It lasts until the next."""
    with _progress(view) as advance:
        for tile in view.tiles:
            with closing(_ahead(tile, partial(_read, view, tile, True), then)) as results:
                for result in results:
                    yield result
                    advance(1)


def accumulate(
    view: View, axis: int, out: Array, add: Callable[[Array, Piece], None], check: bool = True
) -> list[Array]:
    """Call `add` for each piece, with the zeros `out`, whose first axis is the view's `axis`.

    Where pieces would add to the same elements, each thread gets zeros of its own, as far as the
    budget allows. Those are returned, to be merged. `check` is as for `Tile.read`.
    """
    outs = [out]
    with _progress(view) as advance:
        for tile in view.tiles:
            lines, read = tile.lines, partial(_read, view, tile, check)
            threads = min(lines.threads, len(tile.parts))
            if tile.axis != axis:
                worth = lines.entries // max(1, _FEWEST_ENTRIES_PER_ROW * len(out))
                threads = min(threads, 1 + min(worth, lines.spare_bytes // max(1, out.nbytes)))
                outs.extend(cache_aligned(out.shape, out.dtype) for _ in range(threads - len(outs)))

            def use(thread: int, piece: Piece, tile: Tile = tile) -> None:
                try:
                    add(outs[0 if tile.axis == axis else thread], piece)
                except IndexError:
                    tile.lines.checked(piece.block)
                    raise
                advance(1)

            if threads > 1:
                _share(tile, read, use, threads)
                continue
            with closing(_ahead(tile, read, lambda piece: piece)) as results:
                for piece in results:
                    use(0, piece)
    return outs[1:]


def _progress(view: View) -> AbstractContextManager[Callable[[int], Any]]:
    view.check_open()
    total = sum(len(tile.parts) for tile in view.tiles)
    return progress_bar("reading", total, "blocks", view.progress, leave=False)


def _read(view: View, tile: Tile, check: bool, part: slice, buffers: list[Array]) -> Piece:
    with np.errstate(all="ignore"):  # as silent about infinities as the kernels are
        return tile.read(part, buffers, view.shape[1 - tile.axis], check)


def _ahead(
    tile: Tile, read: Callable[..., Piece], then: Callable[[Piece], Result]
) -> Generator[Result, None, None]:
    threads = min(tile.lines.threads, len(tile.parts))
    work = zip(tile.parts, cycle([tile.lines.new_buffers() for _ in range(threads)]), strict=False)
    if threads < 2:
        return (then(read(*item)) for item in work)
    return map_ahead(lambda item: then(read(*item)), work, threads - 1, ahead=threads - 1)


def _share(
    tile: Tile, read: Callable[..., Piece], use: Callable[[int, Piece], None], threads: int
) -> None:
    """Each thread reads a run of blocks, and uses each while it is in the cache."""
    parts, stopped = tile.parts, threading.Event()
    # Here, since the allocator would keep each thread's apart once they are freed.
    buffers = [tile.lines.new_buffers() for _ in range(threads)]

    def work(thread: int) -> None:
        for part in parts[len(parts) * thread // threads : len(parts) * (thread + 1) // threads]:
            if not stopped.is_set():
                use(thread, read(part, buffers[thread]))

    for_each(work, range(threads), threads, stopped)
