"""`ShardedOperator`, and the `Pieces` of a dense array that stay on its devices."""

from dataclasses import dataclass, field, replace
from typing import Any, Final

from sparsekit.kernels.arrays import Array, is_bfloat16, type_name
from sparsekit.kernels.optional import ShardBackend

from .._core.dense import (
    as_array,
    cast,
    check_dense,
    is_bfloat16_tensor,
    is_tracked,
    needs_torch,
    refuse_transforms,
)
from .._core.extras import is_tensor, require
from .._core.multiply import native_array, product_dtype, result_shape
from .._core.operator import Operator
from ._distribution import rounded
from ._matrix import ShardedMatrix, Sharding
from ._report import Shard

_OPERAND_FORMS: Final = "copies", "rows"


@dataclass(frozen=True, eq=False)
class Pieces:
    """A dense array that lies on the devices of a `ShardedOperator`.

    Attributes
    ----------
    shape : tuple of int
        That of the whole.
    arrays : tuple
        What each shard that has any lines holds, as an array of its device.
    form : {"copies", "rows", "terms"}
        Whether each is the whole, some of its rows, or a term of the sum that it is.

    Examples
    --------
    >>> import sparsekit as sk
    >>> S = sk.shard(sk.from_dense([[2.0, 0.0], [0.0, 3.0]]), ["cpu", "cpu"])
    >>> S.spmm(S.place([1.0, 1.0]))
    Pieces(shape=(2,), arrays=(array([2.]), array([3.])), form='rows')
    """

    shape: tuple[int, ...]
    arrays: tuple[Array, ...]
    form: str
    _matrix: ShardedMatrix = field(repr=False)
    _given: Any = field(repr=False)
    _origin: ShardBackend = field(repr=False)
    """The first device of the matrix that placed the `_given` array."""
    _factors: tuple[tuple[Operator, str], ...] | None = field(repr=False)
    """What has multiplied that array so far, each with the type of its product, or None if any step
    was without gradients."""
    _narrow_type: str | None = field(default=None, repr=False)
    """The type to which a sum of wider terms is rounded."""

    @property
    def ndim(self) -> int:
        """1 for a vector, and 2 for a matrix."""
        return len(self.shape)

    def _whole(self, to_host: bool) -> Array:
        by_line = self._matrix.by_line
        if self.form == "rows":
            return by_line.gather(self.arrays, 0, to_host)
        total = by_line.reduce(self.arrays[:1] if self.form == "copies" else self.arrays, to_host)
        return rounded(total, self._narrow_type) if self._narrow_type else total


class ShardedOperator(Operator):
    """An `Operator` whose rows or columns lie on several devices. Make one with `shard`.

    Its `device` is the first of them, where a solve keeps its vectors.

    `place`, `spmm` and `gather` keep operands on the devices between products, and pass their
    gradients. ``S.T`` has the other policy and the same shards, so it takes the pieces of a
    row-wise ``S`` where they lie. Other pieces are put together and placed again, by way of the
    first GPU or, on Trainium, the host. ``S.with_values(tensor)`` lacks these three methods.

    Examples
    --------
    >>> import sparsekit as sk
    >>> S = sk.shard(sk.from_dense([[2.0, 0.0], [1.0, 3.0]]), ["cpu", "cpu"], "column_wise")
    >>> S @ [1.0, 1.0], [shard.shape for shard in S.shards], S.T.policy
    (array([2., 4.]), [(2, 1), (2, 1)], 'row_wise')
    """

    _packed: ShardedMatrix
    _placement: Sharding
    _backend: ShardBackend

    @property
    def policy(self) -> str:
        """``"row_wise"`` or ``"column_wise"``."""
        return ("row_wise", "column_wise")[self._placement.axis]

    @property
    def shards(self) -> tuple[Shard, ...]:
        """One for each device that was given, in order."""
        matrix = self._packed if self._values.is_packed else self._oriented().packed
        assert isinstance(matrix, ShardedMatrix)
        return tuple(matrix.shards)

    def place(self, B: Any) -> Pieces:
        """Send each device what it needs of `B`: all of it, or by columns only its own rows.

        Parameters
        ----------
        B : array_like, tensor or Pieces
            Of shape (n,) or (n, k). A device that already has it shares its memory. `Pieces` that
            are laid out as this matrix needs do not move.

        Returns
        -------
        Pieces

        Examples
        --------
        >>> import sparsekit as sk
        >>> S = sk.shard(sk.from_dense([[2.0, 0.0], [0.0, 3.0]]), ["cpu", "cpu"], "column_wise")
        >>> S.place([4.0, 5.0]).arrays
        (array([4.]), array([5.]))
        """
        if not self._values.is_packed:
            return self._snapshot().place(B)
        if not isinstance(B, Pieces):
            return self._place_whole("B", B)
        result_shape(self, "B", B)
        matrix = self._packed
        form = _OPERAND_FORMS[matrix.axis]
        if B.form == form and matrix.by_line.is_like(B._matrix.by_line, lines=form == "rows"):
            return B
        whole = B._whole(to_host=B._matrix.root is not matrix.root)
        if type(B._matrix.root) is not type(matrix.root):  # That kind of device has other types.
            whole = self._promoted(whole)
        return replace(
            B, arrays=tuple(matrix.place(whole)), form=form, _matrix=matrix, _narrow_type=None
        )

    def spmm(self, B: Any) -> Pieces:
        """Launch the product with ``place(B)`` on every device, and return without waiting.

        Parameters
        ----------
        B : array_like, tensor or Pieces
            As for `place`.

        Returns
        -------
        Pieces
            Rows of the product, or by columns the terms whose sum it is.

        Examples
        --------
        >>> import sparsekit as sk
        >>> S = sk.shard(sk.from_dense([[2.0, 0.0], [0.0, 3.0]]), ["cpu", "cpu"], "column_wise")
        >>> S.spmm([4.0, 5.0]).arrays
        (array([8., 0.]), array([ 0., 15.]))
        """
        if not self._values.is_packed:
            return self._snapshot().spmm(B)
        placed, matrix = self.place(B), self._packed
        # Pieces that another matrix made may be of a narrower type than this product.
        results = tuple(matrix.launch([self._promoted(piece) for piece in placed.arrays]))
        form = ("rows", "terms")[matrix.axis]
        shape, given = (self.shape[0], *placed.shape[1:]), placed._given
        narrow_type = matrix.narrow_type(placed.arrays[0])
        factors, step = placed._factors, (self, narrow_type or type_name(results[0].dtype))
        factors = (*factors, step) if factors is not None and is_tracked(given) else None
        return Pieces(shape, results, form, matrix, given, placed._origin, factors, narrow_type)

    def gather(self, pieces: Pieces) -> Any:
        """Put `pieces` together.

        Parameters
        ----------
        pieces : Pieces
            From `place` or `spmm`.

        Returns
        -------
        ndarray or tensor
            The kind of array that was placed, and where that lay.

        Examples
        --------
        >>> import sparsekit as sk
        >>> S = sk.shard(sk.from_dense([[2.0, 0.0], [0.0, 3.0]]), ["cpu", "cpu"])
        >>> S.gather(S.spmm(S.spmm([1.0, 1.0])))
        array([4., 9.])
        """
        if not isinstance(pieces, Pieces):
            raise TypeError(
                f"pieces is a {type(pieces).__name__}; expected what spmm or place returned"
            )
        given, origin, root = pieces._given, pieces._origin, pieces._matrix.root
        to_host = _is_on_host(given) or root is not origin or not root.copies_to_siblings
        if to_host:
            for shard in pieces._matrix.shards:
                shard._wait()
        whole = pieces._whole(to_host)
        if not _is_on_host(given):
            whole = origin.like(given, origin.to_device(whole))
        elif is_tensor(given):
            whole = _as_tensor(whole)
        if pieces._factors is None or not is_tracked(given):
            return whole
        from ._gradients import Product

        return Product.apply(given, [whole], pieces._factors)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        devices = ", ".join(shard.device for shard in self.shards)
        return (
            f"<ShardedOperator of shape {self.shape} and dtype {self.dtype}, {self.policy} on "
            f"{devices}: {self.nnz} values in {self.nbytes} bytes>"
        )

    def _product(self, name: str, operand: object, alpha: complex, beta: complex, out: Any) -> Any:
        """A plain product goes straight to the devices, and not by way of the first."""
        if isinstance(operand, Pieces):
            raise TypeError(f"{name} is in Pieces; multiply them with S.spmm, or gather them first")
        is_plain = out is None and (type(alpha), type(beta), alpha, beta) == (int, int, 1, 0)
        if not (is_plain and self._values.is_packed) or needs_torch(operand, out):
            return super()._product(name, operand, alpha, beta, out)
        return self.gather(self.spmm(self._place_whole(name, operand)))

    def _place_whole(self, name: str, given: object) -> Pieces:
        matrix, dense = self._packed, self._operand(name, given)
        form, factors = _OPERAND_FORMS[matrix.axis], () if is_tracked(given) else None
        arrays = tuple(matrix.place(dense))
        return Pieces(tuple(dense.shape), arrays, form, matrix, given, self._backend, factors)

    def _operand(self, name: str, given: Any) -> Array:
        """A checked NumPy array, or else an array of the first device."""
        root = self._backend
        refuse_transforms(name, given)
        given = given.detach() if is_tracked(given) else given
        if not root.is_native(given):
            wide = given.float() if is_bfloat16_tensor(given) else given
            dense = self._promoted(as_array(name, wide))
        elif not _is_on_host(given):
            dense = native_array(root, name, given)
        elif is_tensor(given):
            check_dense(name, given)
            dense = root.to_host(given)
        else:
            dense = given
        result_shape(self, name, dense)
        return dense

    def _promoted(self, dense: Array) -> Array:
        """A NumPy array in the type of the product. A device settles that for its own arrays."""
        if self._backend.is_native(dense):
            return dense
        if is_bfloat16(dense):  # From a device that has the type, to one that has not.
            dense = cast(dense, "float32")
        dtype = product_dtype(self.dtype, dense.dtype)
        return dense if dense.dtype == dtype else cast(dense, dtype)


def _is_on_host(given: object) -> bool:
    return str(getattr(given, "device", "cpu")) == "cpu"


def _as_tensor(array: Any) -> Any:
    if array.dtype.kind != "V":
        return require("torch").from_numpy(array)
    from sparsekit.kernels.interchange import to_torch  # It needs ml_dtypes, as bfloat16 does.

    return to_torch(array)
