"""Algebraic multigrid as a preconditioner: its options, its precision, and where it lies."""

from functools import cached_property, partial
from typing import Any, Final, Self

import numpy as np

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import CsrArrays, algebra_of
from sparsekit.kernels.arrays import dtype_of
from sparsekit.kernels.interface import Backend, Packed

from ... import _arguments
from ..._methods.spectrum import random_rows
from ..._rows import namespace, single_of
from ..._systems.sample import Sample
from .._base import Placed, Preconditioner
from ._adaptive import adapt, is_scaled_diffusion
from ._cycle import Cycle
from ._hierarchy import Builder, Hierarchy, as_csr
from ._near_null_space import given_vectors, rigid_body_modes, suits_a_constant
from ._prolongation import Aggregates, NearNullSpace

# In the energy norm, a cycle's rounding errors are about ε √κ. In single precision that is 1% here.
_SINGLE_CONDITION: Final = 1e10
# The coarsest level's inverse is rounded as it stands, and must stay definite.
_SINGLE_INVERSE_NORM: Final = 1e6
# This ratio of two rows' scales must leave room for the condition number.
_SINGLE_CONTRAST: Final = 1e20


class Multigrid(Preconditioner):
    """Smoothed aggregation multigrid, for diffusion, elasticity and other elliptic problems.

    Iteration counts barely grow with the size of the mesh. The hierarchy is built on the GPU if `A`
    is there, and otherwise on all cores. The cycle runs on every device. `print` shows the levels.

    Parameters
    ----------
    A : matrix or Operator
        With no zero on its diagonal.
    near_null_space : array_like, optional
        Of shape (n,) or (n, m): vectors that `A` nearly annihilates. By default, a constant for
        each unknown of a node. If a scalar problem has been scaled, set-up searches for its vector.
    coordinates : array_like, optional
        For elasticity, of shape (nodes, 2) or (nodes, 3), where each node's displacements are
        numbered together. The near null space is then the rigid-body modes.
    blocksize : int, optional
        Unknowns to a node, numbered together. By default it is read off the pattern.
    strength : float
        Couplings below this part of their row's largest do not join an aggregate.
    degree : int
        Steps of the Chebyshev smoother, before and after each coarse correction.
    single : bool
        Whether to cycle in single precision where the matrix's condition allows, as ``"amg"`` does.
        That is quicker, and costs `solve` no accuracy. But `M` is then linear only to about 1e-7.

    Examples
    --------
    >>> import numpy as np, scipy.sparse, sparsekit as sk
    >>> line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(99, 99))
    >>> A = scipy.sparse.kronsum(line, line)
    >>> sk.solve(A, np.ones(99 * 99), preconditioner=sk.solvers.Multigrid(A)).iterations < 20
    True
    """

    name = "amg"
    _builder_type = Builder

    def __init__(
        self,
        A: Any,
        *,
        near_null_space: Any = None,
        coordinates: Any = None,
        blocksize: int | None = None,
        strength: float = 0.25,
        degree: int = 2,
        single: bool = False,
    ) -> None:
        if near_null_space is not None and coordinates is not None:
            raise ValueError("coordinates stand for a near_null_space; pass only one of the two")
        self._blocksize = None if blocksize is None else _arguments.count("blocksize", blocksize, 1)
        self._strength = _arguments.tolerance("strength", strength)
        if self._strength >= 1:
            raise ValueError(f"strength is {strength}, which no coupling exceeds; expected below 1")
        self._degree, self._single = _arguments.count("degree", degree, 1), bool(single)
        self._near_null_space = near_null_space
        self._aggregates: list[Aggregates] = []
        A = _arguments.as_system("A", A)
        if coordinates is not None:
            self._near_null_space = rigid_body_modes(coordinates, A).T
            self._blocksize = self._blocksize or np.shape(coordinates)[1]
        super().__init__(A)

    def __str__(self) -> str:
        hierarchy = self._hierarchy
        rows, entries = zip(*((lv.unknowns, lv.entries) for lv in hierarchy.levels), strict=True)
        nbytes = sum(part.nbytes for lv in hierarchy.levels for part in (lv.A, lv.R, lv.P) if part)
        return "\n".join(
            [
                f"Multigrid on {hierarchy.backend.name}, {hierarchy.dtype}, {nbytes / 1e6:.1f} MB",
                f"{'level':>5} {'unknowns':>12} {'entries':>14}",
                *(f"{i:5} {rows[i]:12,} {entries[i]:14,}" for i in range(len(rows))),
                f"operator complexity {sum(entries) / entries[0]:.2f}, "
                f"grid complexity {sum(rows) / rows[0]:.2f}",
            ]
        )

    def _build(self) -> None:
        backend, A = self._operand()
        diagonal = self._diagonal(algebra_of(backend).diagonal(A))
        double, is_single = dtype_of(diagonal), self.dtype.char in "fF"
        sample, hermitian = self._system.sample, self._system.is_hermitian()
        space, cutoff = self._space(backend, A, sample), 1e-6 if is_single else 1e-11
        has_own_units = space.vectors is None and not suits_a_constant(sample)
        self._system.trim()

        def build(space: NearNullSpace, aggregates: list[Aggregates]) -> Hierarchy:
            options = self._strength, hermitian, cutoff, has_own_units
            if self._single or is_single:
                builder = self._builder_type(backend, single_of(double), *options)
                hierarchy = builder.build(A, diagonal, space, aggregates)
                if _suits_single_precision(hierarchy):
                    return hierarchy
                aggregates = hierarchy.aggregates
                del hierarchy
            builder = self._builder_type(backend, double, *options)
            return builder.build(A, diagonal, space, aggregates)

        hierarchy = build(space, self._aggregates)
        if space.vectors is None and hermitian and is_scaled_diffusion(hierarchy, sample):
            hierarchy = adapt(hierarchy, A, diagonal, lambda x: build(NearNullSpace(1, x), []))
        self._hierarchy, self._aggregates = hierarchy, hierarchy.aggregates

    def _operand(self) -> tuple[Backend, CsrArrays]:
        """Where the hierarchy is built, and the matrix there."""
        self._require_entries()
        return self._system.home, self._system.entries_on(self._system.home)

    def _space(self, backend: Backend, A: CsrArrays, sample: Sample) -> NearNullSpace:
        n, rows, xp, dtype = self._system.n, self._system.rows, namespace(A.data), dtype_of(A.data)
        node = self._blocksize = self._blocksize or sample.unknowns_per_node()
        if n % node:
            raise ValueError(f"blocksize is {node}, which does not divide the {n} rows of A")
        if self._near_null_space is not None:
            given = given_vectors(self._near_null_space, self._system, dtype)
            return NearNullSpace(node, backend.to_device(given))
        if node == 1:
            return NearNullSpace()
        period = backend.to_device(np.roll(np.eye(node, dtype=dtype), -rows.start, 1))
        return NearNullSpace(node, xp.tile(period, (1, -(-len(rows) // node)))[:, : len(rows)])

    @cached_property
    def _conjugate_transpose(self) -> Self:
        # A hierarchy built for the adjoint would have other transfers, and so not be the adjoint.
        other = self._twin(_arguments.as_system("A", self._system.entries().T.conj().tocsr()))
        other._hierarchy = self._hierarchy.adjoint()
        return other

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        hierarchy = self._hierarchy
        held = backend.working_dtype(hierarchy.dtype)
        if backend is not hierarchy.backend:
            hierarchy = hierarchy.repacked(backend, partial(self._repack, backend, held))
        right = backend.adopt(cast(hierarchy.right, dtype)[None])
        is_same = hierarchy.left is hierarchy.right
        left = right if is_same else backend.adopt(cast(hierarchy.left, dtype)[None])
        working = np.promote_types(held, single_of(dtype))
        return Placed(
            partial(Cycle, hierarchy, (left, right), self._degree, working), hierarchy.power
        )

    def _repack(self, backend: Backend, dtype: np.dtype, packed: Packed, is_finest: bool) -> Packed:
        if is_finest:
            return self._system.pack(backend, as_csr(packed), dtype)
        return backend.pack(as_csr(packed), dtype, "auto")


def _suits_single_precision(hierarchy: Hierarchy) -> bool:
    """For random `v`, the levels' `‖R ⋯ R v‖²` and the coarsest solve sum to about `trace(A⁻¹)`.

    That is `vᴴ M v` for additive multigrid, and takes a small part of a cycle.
    """
    backend, scales = hierarchy.backend, hierarchy.right.real
    algebra, trace = algebra_of(backend), 0.0
    v = backend.columns(random_rows(backend, algebra.own_rows(len(scales)), hierarchy.dtype))[:, 0]
    for level in hierarchy.levels:
        image = (level.R or level.A).multiply(v)
        trace += float(((image if level.R else v).conj() * image).sum().real)
        v = image
    condition = abs(algebra.total(trace)) * algebra.total(len(scales))
    is_mild = condition < _SINGLE_CONDITION and (hierarchy.inverse_norm or 0) < _SINGLE_INVERSE_NORM
    is_even = (scales > algebra.maximum(scales) / _SINGLE_CONTRAST).all()
    return algebra.everywhere(is_mild and is_even)
