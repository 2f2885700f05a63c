"""Messages between the ranks of one machine, through memory that they all map.

A message by gloo takes several system calls, and wakes threads in both processes. Here the ranks
take turns: each writes its page and then the turn's number, and reads the others' pages once all
their numbers are up. Two sets of pages alternate, since no rank can be more than a turn ahead.
"""

import mmap
import os
import platform
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np

if sys.platform != "win32":
    import fcntl

Runs: TypeAlias = dict[int, slice]
"""The bytes of an array that go to each of some ranks, or come from it."""

CAPACITY: Final = 1 << 19
"""The bytes in a page. A longer exchange takes several turns."""

_SPINNING_SECONDS: Final = 2e-3
_FOLDER: Final = Path("/dev/shm")


class SharedWindow:
    """Each rank locks a byte of the file, which the system frees if it dies."""

    def __init__(self, path: Path, rank: int, size: int, timeout: float) -> None:
        self._rank, self._timeout, self._turn = rank, timeout, 0
        self._file = path.open("r+b", buffering=0)
        self._map = mmap.mmap(self._file.fileno(), 0)
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        everything = np.frombuffer(self._map, np.uint8)
        self._pages = everything[: 2 * size * CAPACITY].reshape(2, size, CAPACITY)
        numbers = everything[self._pages.size :].view(np.int64)
        self._turns, self._tables = numbers[:size], numbers[size:].reshape(2, size, size + 1)
        """A rank's table has where each other's bytes start, and their total or else -1."""

    def all_to_all(self, rows: np.ndarray) -> np.ndarray:
        """As `Ranks.all_to_all`, for bytes that fit in a page."""
        totals = self._tables[(self._turn + 1) % 2, :, -1]
        totals[self._rank] = -1
        self._publish(rows.ravel())
        came = self._await()[:, self._rank * rows.shape[1] :][:, : rows.shape[1]].copy()
        if max(totals.tolist()) >= 0:
            raise RuntimeError("another rank is out of step: it is exchanging halos")
        return came

    def exchange(
        self, outgoing: np.ndarray, sends: Runs, incoming: np.ndarray, receives: Runs
    ) -> Iterator[Callable[[], object]]:
        """The one request for `Ranks.post`."""
        tables = self._tables[(self._turn + 1) % 2]
        for rank, run in sends.items():
            tables[self._rank, rank] = run.start
        tables[self._rank, -1] = len(outgoing)
        self._publish(outgoing[:CAPACITY])

        def finish() -> None:
            pages, starts = self._await(), tables[:, self._rank].tolist()
            if min(totals := tables[:, -1].tolist()) < 0:
                raise RuntimeError("another rank is out of step: it is in a reduction")
            for offset in range(0, max(totals), CAPACITY):
                if offset:
                    self._publish(outgoing[offset : offset + CAPACITY])
                    pages = self._await()
                for rank, run in receives.items():
                    rest = incoming[run][max(offset - starts[rank], 0) :]
                    piece = pages[rank, max(starts[rank] - offset, 0) :][: len(rest)]
                    rest[: len(piece)] = piece

        yield finish

    def close(self) -> None:
        """Free this rank's lock, so that the others stop waiting for it."""
        self._file.close()

    def _publish(self, page: np.ndarray) -> None:
        self._turn += 1
        self._pages[self._turn % 2, self._rank, : len(page)] = page
        self._turns[self._rank] = self._turn

    def _await(self) -> np.ndarray:
        """This turn's pages. Raises `RuntimeError` if a rank has gone, or is too late."""
        turns, started = self._turns, time.monotonic()
        while min(turns.tolist()) < self._turn:
            if (waited := time.monotonic() - started) < _SPINNING_SECONDS:
                os.sched_yield()
                continue
            for rank in np.flatnonzero(turns < self._turn).tolist():
                # It may have written its part, and left, since the look before.
                if (self._has_gone(rank) or waited > self._timeout) and turns[rank] < self._turn:
                    raise RuntimeError(f"rank {rank} has not answered")
            time.sleep(min(waited / 20, 0.02))
        return np.asarray(self._pages[self._turn % 2])

    def _has_gone(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return False
        return True


def open_window(
    all_gather: Callable[[Any], np.ndarray], rank: int, size: int, timeout: float
) -> SharedWindow | None:
    """A window for all ranks, or for none if any cannot map it."""
    path, window = _FOLDER / f"sparsekit-{all_gather(secrets.randbits(63))[0]:x}", None
    # Other processors may show one core's stores to another in any order.
    is_suited = sys.platform == "linux" and platform.machine() == "x86_64"
    is_suited &= os.environ.get("SPARSEKIT_SHARED_MEMORY") != "0"
    try:
        if is_suited and not rank:
            with suppress(OSError):
                path.touch(0o600, exist_ok=False)
                # Written out, since a hole that could not be filled later would be a crash.
                path.write_bytes(bytes(2 * size * CAPACITY + 8 * size * (2 * size + 3)))
        all_gather(0)
        if is_suited:
            with suppress(OSError, ValueError):  # Absent on another machine, or short of room.
                window = SharedWindow(path, rank, size, timeout)
        if all_gather(window is not None).all():
            return window
    finally:
        with suppress(OSError):
            path.unlink()
    if window:
        window.close()
    return None
