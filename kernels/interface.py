"""What a device provides: pack a matrix, multiply, move arrays, and take the solvers' steps.

Every method may return before the device has finished; only `to_host`, `fetch` and `run` wait.
Arguments are valid by the time they get here, so a back end checks only its own limits.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from .arrays import Array, ArrayT, HostMatrix, VectorsT

if TYPE_CHECKING:
    from .algebra import SparseAlgebra

Scalars: TypeAlias = Array
"""Of shape (k,): one number for each right-hand side."""

Term: TypeAlias = tuple[ArrayT | float, VectorsT]
"""A coefficient and the vectors that it multiplies."""

IfAsked: TypeAlias = ArrayT | Any
"""Sums if the caller asked for them, and else None, for which that caller need not check."""

_Optional = TypeVar("_Optional", bound="Backend[Any, Any]")


class Speeds(NamedTuple):
    """Rough rates, from which a solver chooses its method."""

    bytes_per_second: float
    """That a Krylov step moves."""
    call_seconds: float
    """The least that one kernel of such a step takes."""
    coarsening_rate: float = 0.0
    """The entries for which multigrid is set up in a second, on a device with an `algebra`."""
    hierarchy_seconds: float = 0.0
    """What that set-up takes besides."""
    launch_seconds: float = 0.0
    """The least that a kernel takes outside a fused step, if that is more than `call_seconds`."""
    message_seconds: float = 0.0
    """The least that a halo exchange or a reduction takes, where vectors span processes."""


class FusedSteps(ABC):
    """A method's steps, in a form that a device takes faster than one call after another."""

    steps_per_read: int
    """The most steps that the next `run` can take."""

    @abstractmethod
    def run(self, count: int) -> list[list[Any]]:
        """Take `count` steps, and return what `Steps.run` would for the method's own."""


class FusedCycles(FusedSteps, Generic[VectorsT]):
    """GMRES from `x = 0`, with `x` and the basis `V` kept by the device. No `run` spans two cycles.

    Each step reports its coefficients, and the squared norm of what is left. `weights` is a host
    array of shape (k, count), for the first members of `V`.
    """

    @abstractmethod
    def restart(self, weights: np.ndarray, begun: Callable[[list[float]], None]) -> None:
        """Have the next `run` move `x` to `solution(weights)`, and start a cycle from there.

        Before it returns, it calls `begun` with the squared norms of the residuals at that start.
        """

    @abstractmethod
    def solution(self, weights: np.ndarray) -> VectorsT:
        """`x + D V weights`."""


class Packed(ABC, Generic[ArrayT, VectorsT]):
    """An immutable matrix, resident on one device in the layout that is fastest there."""

    shape: tuple[int, int]
    dtype: np.dtype
    layout: str

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Bytes held on the device."""

    @abstractmethod
    def multiply(
        self, dense: ArrayT, out: ArrayT | None = None, alpha: complex = 1, beta: complex = 0
    ) -> ArrayT:
        """Return `alpha A dense + beta out` for `dense` of shape (n,) or (n, k).

        `dense` and `out` have the type of the result, to which the stored values can be promoted.
        The result goes into `out` if that is given. With `beta == 0`, `out` is not read.
        """

    def multiply_batch(self, dense: ArrayT) -> ArrayT:
        """Return `A dense` for `dense` of shape (batch, n, k)."""
        batch, n, k = dense.shape
        product = self.multiply(dense.swapaxes(0, 1).reshape(n, batch * k))
        return product.reshape(self.shape[0], batch, k).swapaxes(0, 1)

    @abstractmethod
    def apply(self, x: VectorsT, out: VectorsT, against: VectorsT | None = None) -> IfAsked[ArrayT]:
        """`out = A x`, returning `againstᴴ out` when `against` is given."""

    def fuse(
        self, method: str, x: VectorsT, r: VectorsT, diagonal: VectorsT | None, goal: float
    ) -> FusedSteps | None:
        """The steps of `method` from `x = 0` and its residual `r`, if the device has quicker ones.

        Each reports what the method's own step yields. Those after `‖r‖ <= goal`, a zero step
        length or a NaN may do nothing, or be left out.
        """
        return None

    def fuse_gmres(
        self, b: VectorsT, diagonal: VectorsT | None, restart: int
    ) -> FusedCycles[VectorsT] | None:
        """GMRES on `A D`, if the device takes whole cycles faster than `fuse_arnoldi`'s steps."""
        return None

    def fuse_arnoldi(
        self, basis: Sequence[VectorsT], diagonal: VectorsT | None
    ) -> FusedSteps | None:
        """Arnoldi's method on `A D`, if the device has quicker steps for it.

        Cycles of `len(basis) - 1` steps start from whatever `basis[0]` then holds, and no `run`
        spans two. Each step reports its coefficients, and the squared norm of what is left.
        """
        return None

    @abstractmethod
    def with_values(self, values: np.ndarray) -> "Packed[ArrayT, VectorsT]":
        """The same pattern with other values, flat and in the order of the host matrix's."""

    @abstractmethod
    def unpack(self) -> HostMatrix:
        """A new copy of the host matrix that was packed, entry for entry."""


class Steps(ABC, Generic[ArrayT, VectorsT]):
    """What a Krylov method iterates with. Each of the k right-hand sides has its own scalars."""

    steps_per_read: int = 1
    """How many iterations a solver launches before it waits to see their residuals."""

    # Moving arrays

    @abstractmethod
    def to_device(self, array: Array) -> ArrayT:
        """A NumPy array or a torch tensor as an array of this device, shared where possible."""

    @abstractmethod
    def to_host(self, array: ArrayT) -> np.ndarray:
        """An array of this device as a NumPy array, shared where possible."""

    def positions(self, indices: np.ndarray) -> ArrayT:
        """Row numbers, in the form in which they index this device's arrays."""
        return self.to_device(indices.astype(np.int64))

    def columns(self, vectors: VectorsT) -> ArrayT:
        """The vectors as the columns of an (n, k) view, valid until a step next writes them."""
        return cast(ArrayT, vectors).T

    @abstractmethod
    def adopt(self, rows: Array) -> VectorsT:
        """The rows of a C-ordered (k, n) array, which the caller gives up.

        It is NumPy's, or the device's own if its `Vectors` are (k, n) arrays.
        """

    @abstractmethod
    def fetch(self, vectors: VectorsT) -> np.ndarray:
        """The vectors as the rows of a (k, n) array, valid until they are next written."""

    @abstractmethod
    def zeros(self, k: int, n: int, dtype: np.dtype) -> VectorsT:
        """k new vectors of n zeros."""

    @abstractmethod
    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> Sequence[VectorsT]:
        """Room for `size` `Vectors`, each to be written before it is read."""

    def whole_length(self, n: int) -> int:
        """The length of vectors of which this process holds `n` elements."""
        return n

    @abstractmethod
    def clear(self, vectors: VectorsT, index: int) -> None:
        """Set one of the k vectors to zero."""

    def run(self, steps: Iterator[Sequence[ArrayT]], count: int) -> list[list[Any]]:
        """Take `count` steps, then wait once and return the arrays that each yielded, as lists."""
        launched = list(islice(steps, count))
        return [[self.to_host(array).tolist() for array in step] for step in launched]

    def replay(self, steps: Iterator[Sequence[ArrayT]], period: int) -> FusedSteps | None:
        """A quicker `run`, if there is one, for steps whose launches repeat after `period`."""
        return None

    def carry(self, old: tuple[ArrayT, ...], new: tuple[ArrayT, ...]) -> tuple[ArrayT, ...]:
        """Hand scalars on to the next step: in the `old` ones' memory, if steps may replay."""
        return new

    # Vector steps. An output may be one of the inputs. Squared norms are real.

    @abstractmethod
    def ratio(self, numerator: ArrayT | float, denominator: ArrayT) -> ArrayT:
        """`numerator / denominator`, or 0 where the denominator is 0.

        Steps taken after an exact answer is reached therefore change nothing. A subnormal one must
        count as 0 wherever division goes through its reciprocal, as complex division does.
        """

    @abstractmethod
    def dot(self, x: VectorsT, y: VectorsT) -> ArrayT:
        """`xᴴ y`."""

    @abstractmethod
    def axpby(
        self, out: VectorsT, *terms: Term[ArrayT, VectorsT], norm: bool = False
    ) -> IfAsked[ArrayT]:
        """`out = Σ coefficient · vectors` over one to three terms; return `‖out‖²` if `norm`."""

    @abstractmethod
    def scale_rows(
        self, diagonal: VectorsT, x: VectorsT, out: VectorsT, against: VectorsT | None = None
    ) -> IfAsked[ArrayT]:
        """`out = D x`, returning `againstᴴ out` when that is given. `diagonal` has k = 1.

        On a device with double precision, `x` and `out` may differ in theirs.
        """

    @abstractmethod
    def cg_residual(
        self, r: VectorsT, q: VectorsT, alpha: ArrayT, diagonal: VectorsT | None
    ) -> tuple[ArrayT, ArrayT]:
        """`r -= alpha q`, returning `‖r‖²` and `Re rᴴ D r`. No `diagonal` means `D = I`."""

    @abstractmethod
    def cg_direction(
        self,
        x: VectorsT,
        p: VectorsT,
        z: VectorsT,
        alpha: ArrayT,
        beta: ArrayT,
        diagonal: VectorsT | None,
    ) -> None:
        """`x += alpha p`, then `p = D z + beta p`. No `diagonal` means `D = I`."""

    @abstractmethod
    def project(self, basis: Sequence[VectorsT], count: int) -> ArrayT:
        """With `V = basis[:count]`, return `Vᴴ [basis[count - 1], basis[count]]`: (k, count, 2)."""

    def substitute(self, inverse: ArrayT, products: ArrayT) -> ArrayT:
        """Return `(I + L)⁻¹ Vᴴ w` from what `project` gave, L being the strict lower part of `VᴴV`.

        `inverse`, (k, size, size), starts as the identity. Each call adds a row of `(I + L)⁻¹`.
        """
        j = products.shape[1] - 1
        if j:
            inverse[:, j : j + 1, :j] = -products[:, None, :j, 0].conj() @ inverse[:, :j, :j]
        return (inverse[:, : j + 1, : j + 1] @ products[:, :, 1:])[:, :, 0]

    @abstractmethod
    def accumulate(self, out: VectorsT, basis: Sequence[VectorsT], weights: ArrayT) -> ArrayT:
        """`out += Σ weights[:, j] · basis[j]` for weights of shape (k, count); return `‖out‖²`."""


class Backend(Steps[ArrayT, VectorsT]):
    """One device, with all that products and solves need. `optional` has what else it may offer."""

    name: str
    speeds: Speeds
    feature: ClassVar[str]
    """What an optional interface is for, in a user's words."""

    has_true_residuals: bool = False
    """Whether `Vectors` are (k, n) tensors, in double precision too. A solve with one of this
    device's Operators then has its true residual computed here, and never visits the host."""

    algebra: "SparseAlgebra[ArrayT] | None" = None
    """Operations between sparse matrices. Without them, set-up runs on the host's cores."""

    def siblings(self) -> list[str]:
        """The names of all this machine's devices of this kind, this one among them."""
        return [self.name]

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        """The type in which a system of type `dtype` is iterated; refinement recovers the rest."""
        return dtype

    @abstractmethod
    def pack(
        self, matrix: HostMatrix, dtype: np.dtype | None, layout: str
    ) -> Packed[ArrayT, VectorsT]:
        """Copy `matrix` to the device, as `dtype` if that is given.

        With `layout="auto"` the back end chooses. Otherwise `layout` is `matrix.format`, and the
        caller wants that family of kernels.
        """

    def is_native(self, array: object) -> bool:
        """Whether a caller's array must skip NumPy, being on a device or of a type it lacks."""
        return False

    def like(self, given: object, array: ArrayT) -> Any:
        """An array of this device as the kind of array that `given` is, and where that lies."""
        return array

    def require(self, interface: type[_Optional]) -> _Optional:
        """This back end as one of the optional interfaces."""
        if not isinstance(self, interface):
            raise NotImplementedError(f"{self.name} lacks {interface.feature}; use another device")
        return self
