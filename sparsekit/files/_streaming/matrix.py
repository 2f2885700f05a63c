"""A matrix that stays on disk."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from ..._core.convert import from_scipy
from ..._core.dense import as_array, like
from .._assemble import Array
from .._container import Container, ReadOptions
from .._detect import choose, open_container
from .._errors import reading
from .._labels import Labels, shared, stacked
from .._load import Source
from . import products, rows
from .arguments import AXES, as_factors, as_positions, floating
from .lines import Lines
from .view import Step, View, is_all, size

DEFAULT_MAX_MEMORY = 256


class StreamedMatrix:
    """A matrix in HDF5, read in blocks whenever it is used. See `open`.

    It is a linear operator to `solve` and to SciPy. Indexing by ``F[rows]``, ``F[:, columns]`` or
    a slice on one axis and anything on the other returns a `CSRMatrix`; an integer keeps its axis.
    `select`, `scale`, `log1p`, `astype` and `T` read nothing, and give a streamed matrix again.
    Duplicate entries are summed first. `scale` and `log1p` promote to float32 at least.

    Attributes
    ----------
    shape : (int, int)
    dtype : numpy.dtype
    format : {"csr", "csc"}
        Selecting along this axis reads only what is asked for; along the other, the whole file.

    Examples
    --------
    >>> import tempfile, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/A.h5"
    >>> sk.save(path, sp.csr_array([[1, 0, 2], [0, 3, 0]]))
    >>> with sk.open(path) as F:
    ...     F[[1, 0]].toarray()
    array([[0, 3, 0],
           [1, 0, 2]])
    """

    ndim = 2
    __array_ufunc__ = None  # so that `x @ F` comes to `__rmatmul__`

    def __init__(self, view: View, labels: tuple[Labels, ...]) -> None:
        self._view, self._labels, self.shape, self.dtype = view, labels, view.shape, view.dtype
        self.format = "csc" if all(tile.axis for tile in view.tiles) else "csr"
        self._known_moments: dict[int, products.Moments] = {}

    def __repr__(self) -> str:
        entries = f"{self.nnz} {self.dtype} entries" if self._is_whole else self.dtype
        return (
            f"<StreamedMatrix {self.shape[0]} x {self.shape[1]}, {entries}, {self.format.upper()}>"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the files, for every matrix that was derived from them too."""
        for tile in self._view.tiles:
            tile.lines.close()

    @cached_property
    def nnz(self) -> int:
        """The number of stored entries. After a selection, counting them takes a pass."""
        if self._is_whole:
            return sum(tile.lines.entries for tile in self._view.tiles)
        return rows.count_entries(self._view)

    @property
    def row_labels(self) -> Array | None:
        """The names of the rows, if the file has them."""
        return self._labels[0].names

    @property
    def column_labels(self) -> Array | None:
        """The names of the columns, if the file has them."""
        return self._labels[1].names

    @property
    def T(self) -> "StreamedMatrix":
        """The transpose, on the same file."""
        return StreamedMatrix(self._view.T, self._labels[::-1])

    def select(self, rows: Any = None, columns: Any = None) -> "StreamedMatrix":
        """Some rows and columns, lazily. Each is a slice, a mask, or a list of positions or labels.

        Examples
        --------
        >>> import tempfile, sparsekit as sk
        >>> sk.save(path := tempfile.mkdtemp() + "/A.h5", sk.from_dense([[1, 0, 2], [0, 3, 0]]))
        >>> with sk.open(path) as F:
        ...     F.scale(rows=[10, 1]).select(columns=[2, 1]).sum(axis=0)
        array([20.,  3.])
        """
        return self._select(*(Ellipsis if key is None else key for key in (rows, columns)))

    def scale(self, rows: Any = None, columns: Any = None) -> "StreamedMatrix":
        """Multiply each stored entry by the factor of its row and that of its column, lazily."""
        view = self._view
        for axis, given in enumerate((rows, columns)):
            if given is not None:
                factors = as_factors(given, self._labels[axis], AXES[axis], view.dtype)
                view = view.then(Step(factors.dtype, factors=factors), axis)
        return StreamedMatrix(view, self._labels)

    def log1p(self) -> "StreamedMatrix":
        """``log(1 + x)`` of each entry, lazily."""
        return StreamedMatrix(self._view.then(Step(floating(self.dtype), np.log1p)), self._labels)

    def astype(self, dtype: DTypeLike) -> "StreamedMatrix":
        """The values rounded to a floating-point type, lazily."""
        wanted = np.dtype(dtype).newbyteorder("=")
        if wanted.char not in (known := "FD" if self.dtype.kind == "c" else "fdFD"):
            names = ", ".join(np.dtype(char).name for char in known)
            raise TypeError(f"dtype is {wanted}; expected one of {names} for {self.dtype} values")
        return StreamedMatrix(self._view.then(Step(wanted)), self._labels)

    def sum(self, axis: int | None = None) -> Any:
        """The sums of the columns for `axis` 0, of the rows for 1, or of all, in double precision.

        One pass gives the sums, means, variances and counts of an axis, and they are kept.
        """
        sums = self._moments(axis).sums
        return sums.sum() if axis is None else sums.copy()

    def count_nonzero(self, axis: int | None = None) -> Any:
        """How many elements are not zero, along an `axis` as for `sum`."""
        counts = self._moments(axis).nonzeros
        return int(counts.sum()) if axis is None else counts.copy()

    def mean(self, axis: int | None = None) -> Any:
        """The means, zeros included, along an `axis` as for `sum`."""
        return self.sum(axis) / self._length(axis)

    def var(self, axis: int | None = None, ddof: float = 0) -> Any:
        """The variances, zeros included, along an `axis` as for `sum`. `ddof` is NumPy's."""
        _, sums, squares = self._moments(axis)
        if axis is None:  # within the rows or columns, and between them
            squares = squares.sum() + sums.var() * len(sums) ** 2 / self._length(None)
        return squares / max(0, self._length(axis) - ddof)

    def __matmul__(self, x: Any) -> Any:
        """The product with a dense array or CPU tensor, in one pass over the file."""
        dense = as_array("x", x)
        if dense.ndim not in (1, 2) or len(dense) != self.shape[1]:
            raise ValueError(
                f"x has shape {dense.shape}; expected {self.shape[1]} rows for a matrix of shape "
                f"{self.shape}"
            )
        return like(x, products.multiply(self._view, dense))

    matvec = matmat = __matmul__

    def __rmatmul__(self, x: Any) -> Any:
        return like(x, (self.T @ as_array("x", x).T).T)

    def rmatvec(self, x: Any) -> Any:
        """The product of the conjugate transpose with `x`."""
        if self.dtype.kind != "c":
            return self.T @ x
        return like(x, (self.T @ as_array("x", x).conj()).conj())

    rmatmat = rmatvec

    def diagonal(self) -> Array:
        """The main diagonal, in one pass over the file."""
        return rows.diagonal(self._view)

    def row_blocks(self) -> Generator[tuple[slice, Any], None, None]:
        """Yield ``(rows, F[rows])`` for consecutive slices that cover the matrix.

        A CSR file is read once. A CSC file is read twice, and sorted through a temporary file.
        """
        with closing(rows.row_blocks(self._view)) as blocks:
            for start, block in blocks:
                yield slice(start, start + block.shape[0]), from_scipy(block.copy())
                self._view.check_open()

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key, Ellipsis)
        if len(keys) != 2 or not any(each is Ellipsis or isinstance(each, slice) for each in keys):
            raise IndexError(
                "expected F[rows], or F[rows, columns] with a slice on one axis; "
                "for two lists, write F.select(rows, columns)[:]"
            )
        return from_scipy(rows.load(self._select(*keys)._view))

    def _select(self, *keys: Any) -> "StreamedMatrix":
        view, labels = self._view, list(self._labels)
        for axis, key in enumerate(keys):
            positions = as_positions(key, labels[axis], AXES[axis])
            if not is_all(positions, view.shape[axis]):
                view = view.select(axis, positions)
                labels[axis] = labels[axis].select(positions, size(positions))
        return StreamedMatrix(view, tuple(labels))

    @property
    def _is_whole(self) -> bool:
        return all(
            is_all(tile.major.source, tile.lines.count)
            and is_all(tile.minor.source, tile.lines.width)
            and not tile.lines.is_dense
            for tile in self._view.tiles
        )

    def _length(self, axis: int | None) -> int:
        return self.shape[0] * self.shape[1] if axis is None else self.shape[axis]

    def _moments(self, axis: int | None) -> products.Moments:
        known, longer = self._known_moments, int(self.shape[1] > self.shape[0])
        axis = next(iter(known), longer) if axis is None else normalize_axis_index(axis, 2)
        if axis not in known:
            known[axis] = products.moments(self._view if axis else self._view.T)
        return known[axis]


def concatenate(matrices: Iterable[StreamedMatrix]) -> StreamedMatrix:
    """Put streamed matrices one below another, lazily.

    Parameters
    ----------
    matrices : iterable of StreamedMatrix
        If their columns have labels, they are matched by those, in the order of the first matrix.

    Returns
    -------
    StreamedMatrix
        Closing it closes them all. Its row labels may repeat. Saved to AnnData, its ``obs`` has
        the columns of all the files, and its ``var`` those on which they agree.

    Raises
    ------
    ValueError
        If the columns differ in number or in their labels, or only some matrices have labels.

    Examples
    --------
    >>> import tempfile, sparsekit as sk
    >>> sk.save(path := tempfile.mkdtemp() + "/A.h5", sk.from_dense([[1, 0, 2]]))
    >>> with sk.open(path) as F:
    ...     sk.concatenate([F, F.scale(rows=2)])[:].toarray()
    array([[1., 0., 2.],
           [2., 0., 4.]])
    """
    parts = [] if isinstance(matrices, StreamedMatrix) else list(matrices)
    if not parts or not all(isinstance(part, StreamedMatrix) for part in parts):
        raise TypeError(
            "matrices is no list of streamed matrices; expected one or more from sparsekit.open. "
            "For matrices in memory, use scipy.sparse.vstack"
        )
    parts = [_aligned(part, number, parts[0]) for number, part in enumerate(parts)]
    labels = stacked([part._labels[0] for part in parts]), shared([p._labels[1] for p in parts])
    return StreamedMatrix(View.stack([part._view for part in parts]), labels)


def _aligned(part: StreamedMatrix, number: int, first: StreamedMatrix) -> StreamedMatrix:
    names, wanted = part.column_labels, first.column_labels
    remedy = "select the same columns of each first"
    if (names is None) != (wanted is None):
        raise ValueError(f"of matrices 0 and {number}, only one has column labels; expected both")
    if names is not None and wanted is not None and not np.array_equal(names, wanted):
        for name in np.setxor1d(names, wanted)[:1].tolist():
            raise ValueError(f"of matrices 0 and {number}, only one has column {name!r}; {remedy}")
        if any(len(np.unique(each)) < len(each) for each in (names, wanted)):
            raise ValueError(
                f"the columns of matrices 0 and {number} differ in order, and their labels repeat, "
                f"so they cannot be matched; {remedy}"
            )
        part = part.select(columns=wanted)
    if part.shape[1] != first.shape[1]:
        raise ValueError(
            f"matrix {number} has shape {part.shape}; expected {first.shape[1]} columns"
        )
    return part


def open(
    path: Source,
    name: str | None = None,
    *,
    max_memory: float = DEFAULT_MAX_MEMORY,
    orientation: Literal["csr", "csc"] | None = None,
    shape: tuple[int, int] | None = None,
    follow_external: bool = False,
    progress: bool | None = None,
) -> StreamedMatrix:
    """Use a CSR, CSC or dense matrix in an HDF5 file without loading it.

    Parameters
    ----------
    path : path or h5py.Group
    name : str, optional
        Which matrix. Needed only if the file holds several.
    max_memory : float
        The megabytes that streaming may use, besides operands and results.
    orientation, shape, follow_external
        As for `load`.
    progress : bool, optional
        Whether passes show a bar. By default, those over a second do, in a terminal or notebook.

    Returns
    -------
    StreamedMatrix
        Close it, or use it in a ``with`` block.

    Raises
    ------
    FileFormatError
        If the matrix is not CSR, CSC or dense in HDF5, or is damaged. Pointers are checked here,
        and indices whenever they are read.
    ValueError
        If `name` is wrong, or is needed. The message lists the names.

    Examples
    --------
    >>> import tempfile, numpy as np, scipy.sparse as sp, sparsekit as sk
    >>> path = tempfile.mkdtemp() + "/A.h5"
    >>> sk.save(path, sp.csr_array([[1.0, 0.0, 2.0], [0.0, 3.0, 0.0]]))
    >>> with sk.open(path, max_memory=64) as F:
    ...     F @ np.ones(3), F.T @ np.ones(2)
    (array([3., 3.]), array([1., 3., 2.]))
    """
    container = open_container(path, ReadOptions(orientation, shape, None, follow_external))
    try:
        return stream(container, choose(container, name), max_memory, progress)
    except BaseException:
        container.close()
        raise


def can_stream(container: Container, name: str) -> bool:
    """Whether `name` is a whole CSR or CSC matrix in HDF5."""
    return container.streamable(name) is not None and container.describe(name).format != "dense"


def stream(
    container: Container, name: str, max_memory: float, progress: bool | None = False
) -> StreamedMatrix:
    """`open`, on a container, which is closed when the result is."""
    if not 0 < max_memory < np.inf:
        raise ValueError(f"max_memory is {max_memory}; expected a positive number of megabytes")
    with reading(container.label_of(name)):
        if (stored := container.streamable(name)) is None or len(stored.info.shape) != 2:
            raise ValueError(
                "only a whole CSR, CSC or dense matrix in HDF5 can be streamed; load this one, or "
                "run 'sparsekit convert FILE NEW.h5 --sparse-format csr'"
            )
        view = View.of(Lines(container, name, stored, int(max_memory * 1e6)), progress)
        labels = container.labels(name)
    return StreamedMatrix(view.T if stored.by_columns else view, labels)
