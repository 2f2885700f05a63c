"""Replacing a file all at once, so that a failure at any moment leaves the earlier one whole."""

import errno
import hashlib
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_LONGEST_NAME = 200  # leaves room for a suffix within the usual 255 bytes
_lock_holders: dict[Path, tuple[int, int]] = {}  # process and thread, to catch a wait for oneself


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft beside `path`, which takes its place if the block ends well.

    Writers of one path take turns, so each sees the work of the last. A draft that a killed
    process left behind is removed by the next.
    """
    path = check_writable(path)
    with _turn(path) as alone:
        draft = _beside(path, "draft" if alone else f"draft-{uuid.uuid4().hex}")
        draft.unlink(missing_ok=True)
        try:
            # Until it has the earlier file's permissions, nobody else may read it.
            draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _inherit_access(path, draft)
            draft.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            reason = f"{os.strerror(error.errno)}; nothing was changed"
            raise OSError(error.errno, reason, str(path)) from error
        finally:
            draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def check_writable(path: Path) -> Path:
    """The file behind any symbolic links, if it is one that a rename may replace."""
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder; create it first", str(path.parent))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device; expected the name of a file")
    for needed in (path.parent, path):
        if needed.exists() and not os.access(needed, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(needed))
    return path


@contextmanager
def unchanging(path: Path) -> Iterator[None]:
    """Keep HDF5's writers off `path`, whose edits a copy of it would lose."""
    with path.open("rb") as file:
        try:
            _flock(file, shared=True)
        except BlockingIOError:
            reason = "The file is open for writing, here or in another program; close it first"
            raise BlockingIOError(errno.EAGAIN, reason, str(path)) from None
        yield


def _beside(path: Path, suffix: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.sparsekit-{suffix}")


@contextmanager
def _turn(path: Path) -> Iterator[bool]:
    """Wait for other writers of `path`, and yield whether locks keep them out from here on."""
    me = (os.getpid(), threading.get_ident())
    if _lock_holders.get(path) == me:
        raise RuntimeError(f"{path} is already being written; finish with that writer first")
    lock = _beside(path, "lock")
    while True:
        with lock.open("ab") as file:
            locked = _flock(file, shared=False)
            if not _is_at(file, lock):  # the writer before us has removed the one we waited on
                continue
            _lock_holders[path] = me
            try:
                yield locked
            finally:
                _lock_holders.pop(path, None)
                with suppress(OSError):
                    lock.unlink()
                _unlock(file)
            return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _flock(file: BinaryIO, *, shared: bool) -> bool:
    """Wait for an exclusive lock, or try for a shared one. False if the file system has none."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB if shared else fcntl.LOCK_EX)
            return True
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
    return False


def _unlock(file: BinaryIO) -> None:
    """Closing is not enough while a forked child shares the descriptor."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def _inherit_access(path: Path, draft: Path) -> None:
    if not path.exists():
        return
    if sys.platform != "win32":
        earlier = path.stat()
        for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(draft, *owner)
    shutil.copymode(path, draft)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, on the systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
