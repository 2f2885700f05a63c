"""What goes wrong with files: damage, and sizes that memory cannot hold."""

import csv
import errno
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# The ways in which h5py, zipfile, the decompressors and SciPy's parsers report bytes that make
# no sense to them.
_DAMAGE = (
    ArithmeticError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    csv.Error,
    lzma.LZMAError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ALWAYS_FITS = 1 << 24


class FileFormatError(ValueError):
    """A file is damaged, ambiguous, or in a form that sparsekit does not read.

    Examples
    --------
    >>> import pathlib, tempfile, sparsekit as sk
    >>> path = pathlib.Path(tempfile.mkdtemp(), "b.txt")
    >>> _ = path.write_text("1.5\\n2.O\\n")
    >>> try:
    ...     sk.load(path)
    ... except sk.FileFormatError as error:
    ...     print(str(error).partition(": ")[2])
    line 2 holds '2.O'; expected a number
    """


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Report whatever a reader or its library trips over as a `FileFormatError` about `label`."""
    try:
        yield
    except FileFormatError:
        raise
    except ValueError as error:
        raise FileFormatError(f"{label}: {error}") from error
    except MemoryError as error:
        raise MemoryError(f"{label}: {error}") from error
    except _DAMAGE as error:
        # EINVAL is a seek to a nonsensical offset; any other code is the system's own trouble.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise FileFormatError(
            f"{label}: the file is damaged or truncated ({error}); fetch or write it again"
        ) from error


def error_text(error: BaseException) -> str:
    """What an error says, without the number that the system's own start with."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error).strip() or type(error).__name__


def available_memory() -> int:
    """The bytes that this process could still allocate without swapping or being killed."""
    available: int = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or the word "max"
            left = int(Path(limit).read_text()) - psutil.Process().memory_info().rss
            available = min(available, max(left, 0))
    return available


def require_memory(nbytes: int, what: str, remedy: str = "check the size it declares") -> None:
    """Raise `MemoryError` now, since an allocation that is too large may succeed and kill later."""
    if nbytes > _ALWAYS_FITS and nbytes > (available := available_memory()):
        raise MemoryError(
            f"{what} needs {nbytes / 1e6:,.0f} MB and {available / 1e6:,.0f} MB are available; "
            f"{remedy}"
        )
