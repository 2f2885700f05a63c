"""`Multigrid` for a `DistributedMatrix`, with coarse levels on ever fewer ranks."""

from typing import Any, Final, NoReturn, Self

import numpy as np

from sparsekit.kernels.algebra import CsrArrays, SparseAlgebra
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.solvers._rows import double_of
from sparsekit.solvers._systems.base import System
from sparsekit.solvers.preconditioners import multigrid
from sparsekit.solvers.preconditioners.multigrid._coarsening import Coarsening
from sparsekit.solvers.preconditioners.multigrid._hierarchy import Builder
from sparsekit.solvers.preconditioners.multigrid._prolongation import FineLevel, membership

from ..._core.dense import as_array, cast
from .._halo import DistributedPacked
from .._matrix import DistributedMatrix, check_matrix, check_rows
from .._startup import init
from .._system import DistributedSystem
from .algebra import Hosts
from .numbering import Numbering

# With fewer rows to a rank, a product takes less time than its messages, and aggregates lack room.
_FEWEST_ROWS: Final = 2048


class _GatheringBuilder(Builder):
    """Hands a small level's rows to the last of each group of ranks, and in the end to one rank."""

    backend: Hosts

    def _coarsen(self, fine: FineLevel) -> Coarsening | None:
        algebra: SparseAlgebra[Any] = self.backend.algebra
        step = super()._coarsen(fine)
        if step is None:
            return None
        # It depends on numbers of rows alone, so that aggregates that are kept still fit.
        before = Numbering(ranks := self.backend.ranks, len(step.diagonal))
        groups = before.cuts * max(1, before.whole // _FEWEST_ROWS) // before.whole
        cuts = before.cuts[np.searchsorted(groups, groups)]
        if (cuts == before.cuts).all():
            return step
        rows = np.arange(*cuts[ranks.rank : ranks.rank + 2])
        G = membership(before.to_cyclic(rows), before.count, step.diagonal)
        after, packed, (node, vectors) = Numbering(ranks, len(rows)), algebra.pack(G), step.space

        def renumbered(A: CsrArrays[Any]) -> CsrArrays:
            indices = after.to_cyclic(before.to_global(A.indices)).astype(A.indptr.dtype)
            return A._replace(indices=indices, shape=(A.shape[0], after.count))

        if vectors is not None:
            vectors = cast(packed.multiply(vectors.T).T, vectors.dtype)
        return step._replace(
            R=algebra.multiply(G, step.R),
            P=renumbered(step.P),
            A=renumbered(algebra.multiply(G, step.A)),
            diagonal=packed.multiply(step.diagonal),
            space=type(step.space)(node, vectors),
        )


class Multigrid(multigrid.Multigrid):
    """`sparsekit.solvers.Multigrid` with one hierarchy over all the ranks, as ``"amg"`` builds.

    Make one to give it options. It is built on the hosts, and cycles on the ranks' devices.

    Parameters
    ----------
    A : DistributedMatrix
    near_null_space : array_like, optional
        This rank's rows of the vectors.
    coordinates : array_like, optional
        Of this rank's nodes. Its rows must then be those of whole nodes.
    blocksize, strength, degree, single
        As for `sparsekit.solvers.Multigrid`, and the same on every rank.

    Examples
    --------
    >>> import numpy as np, scipy.sparse
    >>> from sparsekit import distributed
    >>> rows = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(999, 999))
    >>> A = distributed.DistributedMatrix(rows)
    >>> M = distributed.Multigrid(A, degree=3)
    >>> distributed.solve(A, np.ones(999), preconditioner=M).iterations < 20
    True
    """

    _builder_type = _GatheringBuilder
    _system: DistributedSystem

    def __init__(
        self,
        A: DistributedMatrix | DistributedSystem,
        *,
        near_null_space: Any = None,
        coordinates: Any = None,
        **options: Any,
    ) -> None:
        ranks, arrays = init(), {"near_null_space": near_null_space, "coordinates": coordinates}
        with ranks.together() as agree:
            system = A if isinstance(A, DistributedSystem) else check_matrix(A)._system
            agree(the_matrix=system.serial, what_multigrid_is_given=sorted(options.items()))
            for name, array in arrays.items():
                agree(**{f"a_row_of_{name}": None if array is None else np.shape(array)[1:]})
        with ranks.together(system.where):
            super().__init__(system, **arrays, **options)
        self.shape, self._serial = (len(system.rows),) * 2, next(ranks.serials)

    def __matmul__(self, x: Any) -> Any:
        with (ranks := self._system.ranks).together() as agree:
            check_rows("x", x := as_array("x", x), self.shape[0])
            agree(M=self._serial, the_type_of_x=x.dtype, the_shape_of_a_row_of_x=x.shape[1:])
        with ranks.abort_on_error():
            return super().__matmul__(x)

    def _for(self, system: System) -> Self:
        with self._system.ranks.together(self._system.where):
            return super()._for(system)

    def _operand(self) -> tuple[Backend, CsrArrays]:
        hosts = Hosts(self._system.ranks)
        return hosts, hosts.algebra.join(self._system.split, double_of(self.dtype))

    def _repack(self, backend: Backend, dtype: np.dtype, packed: Packed, is_finest: bool) -> Packed:
        assert isinstance(packed, DistributedPacked)
        return packed.on(backend, dtype)

    @property
    def _conjugate_transpose(self) -> NoReturn:
        raise NotImplementedError("across ranks, multigrid has an adjoint only if A is Hermitian")
