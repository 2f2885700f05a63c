"""A store is saved as an HDF5 1.10 file.

The root has the attributes `format`, which is "sparsekit-screened-integrals", and `version`, which
is 1. Every dataset that is not empty is chunked, with a Fletcher-32 checksum and no compression.

| Dataset | Type and shape | Content |
|---|---|---|
| `settings` | float64 (5,) | `threshold`, `level`, `ceiling`, omega, and 1 if Cartesian, else 0 |
| `basis/centres` | float64 (shells, 3) | Each shell's position, in bohr |
| `basis/kinds` | int32 (shells, 3) | Its angular momentum l, primitives and contractions |
| `basis/exponents` | float64, flat | By shell, then primitive |
| `basis/coefficients` | float64, flat | By shell, contraction, then primitive; as in `mol._env` |
| `bounds` | float64 (shells, shells) | `Q`, symmetric |
| `doubles`, `singles` | float64 and float32, flat | The integrals, in hartree |

`0 <= threshold <= level <= ceiling`, and the last two may be infinite. Quartets whose bound is
above `level` and at most `ceiling` are stored, and the others above `threshold` are recomputed. A
shell's functions are in PySCF's order: contraction after contraction, each with 2l + 1 components,
or (l + 1)(l + 2) / 2 if Cartesian.

The file holds no indices. The place of each integral follows from `Q`, with products in float64:

1. The shell pairs i ≥ j with `Q[i, j] * max(Q) > threshold` are sorted by falling `Q`, ties by
   rising i and then j. `Q_p` is the bound of the p-th.
2. Each pair in turn gives a row, and a column, for each product ab of a function a of i and b of j,
   with a varying fastest. Where i = j, both ab and ba are there.
3. A row of pair p holds the columns of the pairs q ≤ p with `level < Q_p * Q_q <= ceiling`, which
   are consecutive. The value is (ab|cd), halved for each of i = j, k = l and p = q.
4. Eight consecutive rows make a panel; the last is filled up with rows that hold nothing. A panel
   spans from the first column that any of its rows holds to the last, and is zero where a row holds
   nothing. It is written column by column, eight values each. An empty panel takes no room.
5. A panel's columns go to `doubles` up to the last one for which some row that holds anything has
   q ≤ p and `Q_p * Q_q > max(level, 2²⁴ * threshold)`, and the rest to `singles`. For a threshold
   of at most 2⁻¹⁴⁶, all go to `doubles`. In both datasets the panels follow one another.
"""

import errno
from pathlib import Path
from typing import Any, Final

import numpy as np

from sparsekit.files._atomic import replacing
from sparsekit.files._detect import is_hdf5
from sparsekit.files._errors import reading

from .._arguments import bounds_array
from .._basis import Basis
from .._kernels.staircase import Panels
from .._staircase import Layout, Pairs
from .engine import empty_panels

FORMAT: Final = "sparsekit-screened-integrals"
VERSION: Final = 1

_CHUNK: Final = 1 << 15
_BASIS_ARRAYS: Final = ("centres", "kinds", "exponents", "coefficients")


def write(
    target: Path, basis: Basis, pairs: Pairs, layout: Layout, panels: Panels, overwrite: bool
) -> None:
    import h5py

    arrays = {f"basis/{name}": getattr(basis, name) for name in _BASIS_ARRAYS}
    arrays |= {"bounds": pairs.matrix, "doubles": panels.doubles, "singles": panels.singles}
    # In a dataset, because attributes have no checksum.
    levels = pairs.threshold, layout.level, layout.ceiling
    arrays["settings"] = np.array([*levels, basis.omega, basis.cartesian])
    with replacing(target) as draft:
        if not overwrite and target.exists() and target.stat().st_size:
            reason = "The file exists; pass overwrite=True to replace all of it"
            raise FileExistsError(errno.EEXIST, reason, str(target))
        # Through a Python file, a full disk is an ordinary OSError.
        with draft.open("rb+") as stream, h5py.File(stream, "w", libver=("v110", "v110")) as file:
            file.attrs.update(format=FORMAT, version=VERSION)
            for name, array in arrays.items():
                chunks = (min(len(array), _CHUNK), *array.shape[1:])
                checked = {"chunks": chunks, "fletcher32": True} if array.size else {}
                file.create_dataset(name, data=array, **checked)


def open_file(source: Path) -> Any:
    """An `h5py.File` to read."""
    import h5py

    source.open("rb").close()  # for the system's own error, if there is one
    with reading(str(source)):
        if not is_hdf5(source):
            raise ValueError("not an HDF5 file; expected one that Store.save wrote")
        return h5py.File(source, "r")


def read_header(file: Any) -> tuple[Basis, Pairs, Layout]:
    """All that decides where each integral lies, if this is a store of a version that is known."""
    with reading(file.filename):
        if str(file.attrs.get("format")) != FORMAT:
            raise ValueError(
                "holds no screened integrals; expected a file that Store.save wrote. Matrices "
                "are read by sparsekit.load"
            )
        if (version := file.attrs["version"]) != VERSION:
            raise ValueError(
                f"has version {version} of the layout; expected {VERSION}. Upgrade sparsekit"
            )
        threshold, level, ceiling, omega, cartesian = file["settings"][...].tolist()
        centres, kinds, exponents, coefficients = (
            file["basis"][name][...] for name in _BASIS_ARRAYS
        )
        basis = Basis(centres, kinds, exponents, coefficients, bool(cartesian), omega)
        bounds = bounds_array("bounds", file["bounds"][...])
        if bounds.shape != (len(kinds),) * 2 or not 0 <= threshold <= level <= ceiling:
            raise ValueError("its bounds or settings do not fit its basis; write it again")
        pairs = Pairs(bounds, basis.starts, threshold)
        return basis, pairs, Layout(pairs, level, ceiling)


def read_panels(file: Any, pairs: Pairs, saved: Layout, wanted: Layout) -> Panels:
    """The integrals of `wanted`, which is `saved`, the file's layout, or a part of it."""
    panels = empty_panels(wanted)
    with reading(file.filename):
        for name, starts in ("doubles", saved.double_starts), ("singles", saved.single_starts):
            dataset, values = file[name], getattr(panels, name)
            if dataset.shape != (starts[-1],) or dataset.dtype.char != values.dtype.char:
                raise ValueError(
                    f"{name} is {dataset.dtype} of shape {dataset.shape}; expected {starts[-1]} "
                    f"of {values.dtype}. Write the file again"
                )
            if wanted is saved and values.size:
                dataset.read_direct(values)
        if wanted is not saved:
            places = saved.double_starts, saved.single_starts, saved.first_columns
            source = Panels(file["doubles"], file["singles"], *places)
            _copy_band(source, panels, *map(pairs.row_lengths, wanted.band))
    return panels


def _copy_band(source: Panels, target: Panels, starts: np.ndarray, stops: np.ndarray) -> None:
    """Copy a panel at a time, of each row only the columns from `starts` up to `stops`."""
    for panel in np.flatnonzero((starts < stops).any(1)).tolist():
        doubles, singles = target.columns(panel)
        columns = target.first_columns[panel] + np.arange(len(doubles) + len(singles))
        values = np.concatenate(source.columns(panel))[columns - source.first_columns[panel]]
        values[(columns[:, None] < starts[panel]) | (columns[:, None] >= stops[panel])] = 0
        doubles[...], singles[...] = values[: len(doubles)], values[len(doubles) :]
