"""MATLAB files before version 7.3, which is HDF5.

SciPy reads the arrays. From version 5 on it is given one at a time, whose tags have been checked,
because one wrong type code makes its compiled reader crash the interpreter.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.io

from ..._core.convert import from_scipy
from ..._core.memory import require_memory
from .._assemble import value_dtype
from .._container import LoadedFile

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15
_NUMBER_TAGS = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13}
_CELL, _STRUCT, _CHAR, _SPARSE, _OPAQUE = 1, 2, 4, 5, 17
_CLASS_TYPES = dict(enumerate("f8 f8 f4 i1 u1 i2 u2 i4 u4 i8 u8".split(), 5))  # noqa: SIM905
_COMPLEX_FLAG, _LOGICAL_FLAG = 0x800, 0x200


def is_version_5(start: bytes) -> bool:
    return start[124:128] in (b"\x00\x01IM", b"\x01\x00MI")


def is_version_4(start: bytes) -> bool:
    """There is no signature, only five plausible integers and a name that ends where it should."""
    for order, machine in (("<", 0), (">", 1000)):
        code, rows, columns, imaginary, length = struct.unpack(f"{order}5i", start[:20].ljust(20))
        plausible = 0 <= code - machine <= 52 and min(rows, columns) >= 0 and imaginary in (0, 1)
        if plausible and 1 < length < 256 and start[19 + length : 20 + length] == b"\0":
            return True
    return False


class Matlab4File(LoadedFile):
    layout = "matlab-4"

    def load(self) -> Iterator[tuple[str, Any]]:
        with self.path.open("rb") as file, np.errstate(all="raise"):
            variables = scipy.io.loadmat(file, spmatrix=False)
        for name, array in variables.items():
            if array.dtype.kind in "biufc":
                yield name, _validated(array, value_dtype(array.dtype))


class Matlab5File(LoadedFile):
    layout = "matlab-5"

    def load(self) -> Iterator[tuple[str, Any]]:
        require_memory(2 * self.path.stat().st_size, "the file", "save the matrix by itself")
        content = memoryview(self.path.read_bytes())
        self._header = bytes(content[:_HEADER_BYTES])
        self._order = "<" if self._header.endswith(b"IM") else ">"
        for tag, body in self._elements(content[_HEADER_BYTES:]):
            if tag == _COMPRESSED:
                start = zlib.decompressobj().decompress(body[:1024], 8)
                size = 8 + struct.unpack(f"{self._order}4xI", start)[0]
                require_memory(3 * size, "a variable", "save the matrix by itself")
                inflater = zlib.decompressobj()
                tag, body = next(self._elements(memoryview(inflater.decompress(body, size + 8))))
                if not inflater.eof:
                    raise zlib.error("a variable does not end where it should")
            yield from self._arrays(tag, body, None)

    def _elements(self, content: memoryview) -> Iterator[tuple[int, memoryview]]:
        while content:
            tag, size = struct.unpack_from(f"{self._order}2I", content)
            # An element of up to four bytes packs its size into the upper half of its tag.
            start, size, tag = (4, *divmod(tag, 1 << 16)) if tag >> 16 else (8, size, tag)
            if start + size > len(content) or (start == 4 and size > 4):
                raise EOFError("an element runs past its end")
            yield tag, content[start : start + size]
            content = content[start + size + (tag != _COMPRESSED) * (-(start + size) % 8) :]

    def _arrays(self, tag: int, body: memoryview, name: str | None) -> Iterator[tuple[str, Any]]:
        """The array that `body` holds, or those in its cells or fields, named as in MATLAB."""
        if tag != _MATRIX:
            raise ValueError(f"a variable has the tag {tag}, not {_MATRIX}; the file is damaged")
        if not body:
            return
        (_, flags), (_, extents), (_, own_name), *parts = self._elements(body)
        flag = struct.unpack(f"{self._order}I4x", flags)[0]
        kind = flag & 0xFF
        name = name or str(extents if kind == _OPAQUE else own_name, "latin-1")
        if not name or kind == _CHAR:  # the nameless variable is MATLAB's own bookkeeping
            return
        if kind == _CELL:
            for number, part in enumerate(parts, 1):
                yield from self._arrays(*part, f"{name}{{{number}}}")
        elif kind == _STRUCT:
            (_, width), (_, titles), *parts = parts
            (length,) = struct.unpack(f"{self._order}I", width)
            slots = struct.iter_unpack(f"{length}s", titles) if titles else ()
            fields = [slot.partition(b"\0")[0].decode("latin-1") for (slot,) in slots]
            for at, part in enumerate(parts):
                item = f"({at // len(fields) + 1})" * (len(parts) > len(fields))
                yield from self._arrays(*part, f"{name}{item}/{fields[at % len(fields)]}")
        elif kind not in _CLASS_TYPES or len(extents) != 8:
            yield name, "this is an object or has over two dimensions; save a matrix by itself"
        else:
            needed = (3 if kind == _SPARSE else 1) + bool(flag & _COMPLEX_FLAG)
            if len(parts) != needed or not _NUMBER_TAGS.issuperset(tag for tag, _ in parts):
                raise ValueError(f"{name!r} lacks some of its arrays; the file is damaged")
            file = io.BytesIO(self._header + struct.pack(f"{self._order}2I", tag, len(body)) + body)
            *_, array = scipy.io.loadmat(file, spmatrix=False).values()
            # MATLAB stores whole numbers in the narrowest type that holds them.
            dtype = np.dtype(bool if flag & _LOGICAL_FLAG else _CLASS_TYPES[kind])
            dtype = np.result_type(dtype, "c8") if flag & _COMPLEX_FLAG else dtype
            yield name, _validated(array, dtype)


def _validated(array: Any, dtype: np.dtype) -> Any:
    checked = array if isinstance(array, np.ndarray) else from_scipy(array)
    return checked.astype(dtype, copy=False)
