"""What a matrix resident on a logical core does in every layout."""

from abc import abstractmethod
from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .. import get_backend
from ..arrays import Array, HostMatrix, dtype_of
from ..interchange import FLOAT32
from ..interface import FusedSteps, Packed, Scalars
from .device import LogicalCore
from .krylov.launch import Cycles, Run, StreamedCG
from .krylov.layout import WORKSPACES, Needs, Operands
from .krylov.placement import Placement
from .vector.layout import PaddedVectors, padded_length

_SPARES = "_general", "_gathered"  # Copies in other layouts, packed when an operand needs one.


class Fallback(NamedTuple):
    """The layout for operands of more than `columns` columns, and how to pack it."""

    columns: int
    layout: str
    pack: Callable[[LogicalCore, HostMatrix, np.dtype, str], "NeuronMatrix"]


class NeuronMatrix(Packed[Array, PaddedVectors]):
    """A packed matrix. It owns `matrix`, a host copy whose values it rounds to `dtype`."""

    def __init__(
        self,
        core: LogicalCore,
        matrix: HostMatrix,
        dtype: np.dtype,
        fallback: Fallback | None = None,
    ) -> None:
        self.shape, self.dtype = matrix.shape, dtype
        self._core, self._fallback = core, fallback
        self._host = matrix
        self._set_values(matrix.data)

    @property
    def nbytes(self) -> int:
        spares = (vars(self)[name] for name in _SPARES if name in vars(self))
        return self._own_bytes() + sum(spare.nbytes for spare in spares)

    @property
    def general_layout(self) -> str:
        """Which of "csr" and "bsr" this is, or falls back on."""
        return self._fallback.layout if self._fallback else self.layout

    def multiply(
        self, dense: Array, out: Array | None = None, alpha: complex = 1, beta: complex = 0
    ) -> Array:
        if complex(alpha).imag or complex(beta).imag:
            raise TypeError(
                f"alpha={alpha} and beta={beta} on {self._core.name}; expected real numbers, "
                "since the chip has no complex type"
            )
        shape = (self.shape[0], *dense.shape[1:])
        dtype = self.dtype if dtype_of(dense) == self.dtype else FLOAT32
        if out is not None:
            if not np.can_cast(dtype, dtype_of(out)):
                raise TypeError(f"out has dtype {out.dtype}, which cannot hold the {dtype} result")
            dtype = dtype_of(out)
        is_plain = alpha == 1 and beta == 0
        if 0 in (*self.shape, *shape):
            result = self._core.zeros(*shape, dtype=dtype)
        else:
            columns = dense.reshape(self.shape[1], -1)
            matrix = self._for_width(columns.shape[1])._suited_to(columns)
            result = matrix._product(columns, dtype if is_plain else FLOAT32)
            result = result[: self.shape[0]].reshape(shape)
        if not is_plain:
            result = float(alpha.real) * result
            if beta and out is not None:
                result = result + float(beta.real) * self._as(out, FLOAT32)
        if out is None:
            return self._as(result, dtype)
        out[...] = result
        return out

    def apply(
        self, x: PaddedVectors, out: PaddedVectors, against: PaddedVectors | None = None
    ) -> Scalars | None:
        out.set(self._for_width(x.k)._product(x.array, FLOAT32)[: padded_length(self.shape[0])])
        if against is None:
            return None
        return self._core.launch(self._core.kernels.vector.dot, against.array, out.array)[0]

    def fuse(
        self,
        method: str,
        x: PaddedVectors,
        r: PaddedVectors,
        diagonal: PaddedVectors | None,
        goal: float,
    ) -> FusedSteps | None:
        if method not in WORKSPACES:
            return None
        needs = Needs.of_steps(method, self._placement.depth, diagonal is not None)
        if problem := self._placement.problem(needs, r.k):
            return Run(problem, method, x, r, diagonal, goal)
        return StreamedCG(self._core, self, x, r, diagonal) if (method, x.k) == ("cg", 1) else None

    def fuse_gmres(
        self, b: PaddedVectors, diagonal: PaddedVectors | None, restart: int
    ) -> Cycles | None:
        needs = Needs.of_cycle(restart, self._placement.depth, diagonal is not None)
        problem = self._placement.problem(needs, b.k)
        return Cycles(problem, b, diagonal, restart) if problem else None

    def with_values(self, values: np.ndarray) -> Self:
        twin = object.__new__(type(self))  # copy() would go through __reduce__, and pack again.
        vars(twin).update(vars(self))
        for derived in ("_placement", *_SPARES):
            vars(twin).pop(derived, None)
        twin._host = copy(self._host)
        twin._set_values(values.reshape(self._host.data.shape))
        return twin

    def unpack(self) -> HostMatrix:
        return self._host.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _pack_again, (
            self._core.name,
            self._host,
            self.dtype,
            "auto" if self._fallback else self.layout,
        )

    def _for_width(self, columns: int) -> "NeuronMatrix":
        return self._general if self._fallback and columns > self._fallback.columns else self

    @cached_property
    def _general(self) -> "NeuronMatrix":
        assert self._fallback is not None
        return self._fallback.pack(self._core, self._host, self.dtype, self._fallback.layout)

    def _suited_to(self, x: Array) -> "NeuronMatrix":
        """This matrix, in a layout that spreads an Inf or NaN in `x` no further than SciPy."""
        return self

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self._core, self._host, self._operands())

    def _set_values(self, values: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            rounded = values.astype(self.dtype).astype(np.float32, copy=False)
        if (lost := np.isinf(rounded) & ~np.isinf(values)).any():
            raise ValueError(
                f"the matrix holds {values[lost][0]}, which overflows {self.dtype}; expected "
                "magnitudes under 3.39e38. Scale the matrix first"
            )
        self._host.data = rounded
        self._upload_values(rounded.ravel())

    def _as(self, array: Array, dtype: np.dtype) -> Array:
        """NumPy and torch spell a cast differently, but assignment alike."""
        if dtype_of(array) == dtype:
            return array
        cast = self._core.zeros(*array.shape, dtype=dtype)
        cast[...] = array
        return cast

    @abstractmethod
    def _own_bytes(self) -> int: ...

    @abstractmethod
    def _operands(self) -> Operands | None:
        """The matrix as a solver's kernel takes it, if one launch can."""

    @abstractmethod
    def _upload_values(self, values: NDArray[np.float32]) -> None: ...

    @abstractmethod
    def _product(self, x: Array, dtype: np.dtype) -> Array:
        """`A x` and then zero rows, `padded_length` or more in all. `x` may end in zero rows."""


def padded_table(
    shape: tuple[int, int], slots: np.ndarray, values: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """`values` at flat `slots`, amid padding that `tiles.clear_padding` can tell from them."""
    table = np.zeros(shape, dtype)
    table.ravel()[slots] = np.where(values == 0, np.float32(-0.0), values)
    return table


def _pack_again(device: str, matrix: HostMatrix, dtype: np.dtype, layout: str) -> Packed:
    return get_backend(device).pack(matrix, dtype, layout)
