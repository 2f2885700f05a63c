"""Numba compilation with the options and the disk cache that every CPU kernel shares.

Numba's own cache does not serve here: it misses edits to helpers in other files, its index can
pair a signature with the wrong code when processes compile at once, and it raises where no folder
is writable. This one keeps a file for each signature, named by a hash of all that went into it.
"""

import hashlib
import os
import re
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

import numba.extending
import numpy as np

from .numba_internals import cache_with, options, user_cache_dir

_njit = partial(numba.njit, nogil=True, error_model="numpy")
_IMPORT = re.compile(r"^(?:from (\S+) )?import (\([^)]*|.*)", re.MULTILINE)


_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

Buffer: TypeAlias = np.ndarray
"""An array as kernels take it: C-ordered and aligned."""

Arrays: TypeAlias = tuple[Buffer, ...]
"""Several in one argument, such as a matrix's `(data, indices, indptr)`."""


class Pointer(Protocol):
    """The elements of an array from some place on, as `simd.raw` and `simd.shift` give them."""

    def __getitem__(self, at: SupportsIndex, /) -> Any: ...
    def __setitem__(self, at: SupportsIndex, value: object, /) -> None: ...


def compiled(function: _Kernel, *, c_callable: bool = False) -> _Kernel:
    """Compile on first use for calls from Python, which release the GIL, and cache the result.

    A factory may close over integers to specialise a kernel; each variant is cached by itself.
    """
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    # Variants need distinct symbols, or code loaded from the cache could link to the wrong one.
    function.__qualname__ += "".join(f"_{constant:d}" for constant in constants)
    dispatcher = _njit(**options(from_python=True, from_c=c_callable))(function)
    files = _DiskCache(function)
    cache_with(dispatcher, files.read, files.write)
    return dispatcher


def intrinsic(definition: Callable[..., Any]) -> Any:
    """A function for kernels that emits its own LLVM code, and can see constant arguments."""
    return numba.extending.intrinsic(prefer_literal=True)(definition)


def inlined(function: _Kernel) -> _Kernel:
    """A helper that only kernels call."""
    return _njit(forceinline=True, **options(from_python=False, from_c=False))(function)


class _DiskCache:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Now, and not at the first call: by then the files may differ from what was imported.
        self._sources = _digest(function.__module__)

    def read(self, variant: str) -> bytes | None:
        for path in self._paths(variant):
            try:
                content = path.read_bytes()
            except OSError:
                continue
            checksum, payload = content[:32], content[32:]
            if hashlib.sha256(payload).digest() == checksum:
                return payload
        return None

    def write(self, variant: str, payload: bytes) -> None:
        for path in self._paths(variant):
            draft = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(path)
                return
            except OSError:
                with suppress(OSError):
                    draft.unlink()

    def _paths(self, variant: str) -> list[Path]:
        source = Path(self._function.__code__.co_filename)
        identity = self._function.__qualname__, variant, sys.version, self._sources
        key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        name = f"{source.stem}.{self._function.__name__}.{key}.nbc"
        if chosen := os.environ.get("NUMBA_CACHE_DIR"):
            return [Path(chosen, "sparsekit", name)]
        return [source.parent / "__pycache__" / name, Path(user_cache_dir("sparsekit"), name)]


@cache
def _digest(module: str) -> str:
    """A hash of a module and of all that it imports from its package, however indirectly."""
    digests, pending = {}, [module]
    while pending:
        if (name := pending.pop()) not in digests:
            digests[name], imports = _read(name)
            pending += imports
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


@cache
def _read(name: str) -> tuple[str, list[str]]:
    """A module's hash and its top-level imports. Parsing it would take ten times as long."""
    module = sys.modules[name]
    source = Path(str(module.__file__)).read_bytes()
    found = []
    for origin, names in _IMPORT.findall(source.decode(errors="replace")):
        words = re.findall(r"[\w.]+", names)
        if origin:
            origin = resolve_name(origin, module.__package__)
            words = [origin, *(f"{origin}.{word}" for word in words)]
        found += words
    packages = "sparsekit", name.partition(".")[0]
    ours = [each for each in found if each.partition(".")[0] in packages and each in sys.modules]
    return hashlib.sha256(source).hexdigest(), ours
