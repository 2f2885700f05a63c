"""An HDF5 file that the library believes it can always write to.

After a failed write, HDF5 may crash the process when the file is closed. So it writes through a
Python file that keeps failures to itself, and they are raised once the library has returned.
"""

import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py

# From this version of the file format on, HDF5 checksums its own structures.
_VERSIONS = ("v110", "latest")
_CHUNK_CACHE_BYTES = 1 << 22  # holds the chunk being filled, so that it is compressed once
_WRITE_BEHIND_BYTES = 1 << 24


class _UnfailingFile(io.FileIO):
    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while rest and not self.failure:
                rest = rest[self._write_behind(rest[:_WRITE_BEHIND_BYTES]) :]
        except OSError as error:
            self.failure = error.with_traceback(None)  # whose frame holds HDF5's buffer
        return size

    def _write_behind(self, piece: memoryview) -> int:
        """Let the disk start on a large piece now, rather than at the final sync."""
        count = super().write(piece)
        if count == _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # Linux starts to write the pages, and drops only clean ones
                os.posix_fadvise(self.fileno(), self.tell() - count, count, os.POSIX_FADV_DONTNEED)
        return count

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
        return size or 0


class Draft:
    def __init__(self, raw: _UnfailingFile) -> None:
        self._raw = raw
        self._file: Any = None

    @contextmanager
    def change(self) -> Iterator[Any]:
        """Yield the `h5py.File`, and then raise if any write to it has failed."""
        try:
            with _interrupt_deferred():
                if self._file is None:
                    mode = "r+" if self._raw.seek(0, io.SEEK_END) else "w"
                    self._file = h5py.File(
                        self._raw, mode, libver=_VERSIONS, rdcc_nbytes=_CHUNK_CACHE_BYTES
                    )
                yield self._file
        finally:
            if self._raw.failure:
                raise self._raw.failure


@contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Open the empty or HDF5 file at `path`. If the block ends well, all of it has been written."""
    with _UnfailingFile(path, "r+") as raw:
        draft = Draft(raw)
        try:
            yield draft
        except BaseException:
            with suppress(Exception), draft.change() as file:
                file.close()
            raise
        with draft.change() as file:
            file.close()


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C would be raised inside a write, and so fail it."""
    handler: Callable[..., Any] | int | None = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
