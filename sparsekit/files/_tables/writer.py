"""Writing a table that reads back exactly, and in only one way."""

from typing import BinaryIO

from .._assemble import Array

_VALUES_AT_ONCE = 1 << 16


def write_table(file: BinaryIO, array: Array, separator: str) -> None:
    """Write one row a line, in the shortest digits that read back exactly."""
    if not array.size:
        raise ValueError(
            f"A has shape {array.shape}, and a table without numbers could not be read back; "
            "write .npy, .mtx or .h5"
        )
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53:
        raise ValueError(
            "A holds integers beyond 2**53, and a table is read back in double precision; "
            "write .npy, .mtx or .h5"
        )
    # Without their points, whole numbers could be indices, and a row such as 1,5 one number.
    spell = "{:d}.0".format if array.dtype.kind in "biu" else lambda value: repr(value).strip("()")
    table = array[:, None] if array.ndim == 1 else array
    step = max(1, _VALUES_AT_ONCE // table.shape[1])
    for start in range(0, len(table), step):
        lines = (separator.join(map(spell, row)) for row in table[start : start + step].tolist())
        file.write("".join(f"{line}\n" for line in lines).encode())
