"""One error for whatever is wrong with a file's content, whichever library finds it."""

import csv
import errno
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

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
        if _is_the_systems_fault(error):
            raise
        raise FileFormatError(
            f"{label}: the file is damaged or truncated ({error}); fetch or write it again"
        ) from error


def _is_the_systems_fault(error: Exception) -> bool:
    if isinstance(error, OSError):  # EINVAL is a seek to a nonsensical offset
        return error.errno not in (None, errno.EINVAL)
    return str(error) == "can't start new thread"


def error_text(error: BaseException) -> str:
    """What an error says, without the number that the system's own start with."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error).strip() or type(error).__name__
