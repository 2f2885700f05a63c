"""`A x = λ M x` on a device, scaled by powers of two so that nothing overflows."""

from functools import cached_property
from typing import Any, Final

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import LinearOperator

from sparsekit.kernels.arrays import Array, HostMatrix, csr_array
from sparsekit.kernels.optional import BlockBackend

from .._arguments import as_system
from .._rows import Rows, adopted, double_of, sizes_of, to_host
from .._scaling import scale_by
from .._systems.base import Action, System
from .._systems.sparse import sharing_indices
from .driver import Pairs, Problem
from .space import EPS, INDEFINITE_M, Space
from .wanted import Wanted

_MOST_EXCUSED: Final = 1e9


class Pencil(Problem):
    """Its eigenvalues are `2**power` times the caller's."""

    def __init__(self, A: System, M: System | None, backend: BlockBackend) -> None:
        types = (s.dtype if s.dtype.kind in "fc" else float for s in (A, M or A))
        given = np.result_type(*types, "f")
        if given.char not in "fdFD":
            raise TypeError(f"the matrices are {given}; convert them to double precision")
        self.with_mass, self.infinite = np.arange(A.n), np.inf
        """The unknowns that have mass, and a size that only the others' eigenvalues exceed."""
        if M and M.has_entries and M.diagonal is not None and not M.diagonal.all():
            M = self._with_traces(A, M, backend)
        self.system, self.mass = A, M
        systems, dtype = [A, M] if M else [A], double_of(given)
        actions = [system.on(backend, dtype) for system in systems]
        self.A, self.given = actions[0], given
        space = Space(backend, A.n, dtype, actions[1] if M else None)
        # These are an operator's first products, from which its scale is learnt.
        super().__init__(space, max(_asymmetry(space, each) for each in actions))
        self.has_entries = all(system.has_entries for system in systems)
        self.mass_power = actions[1].power if M else 0
        self.power = self.A.power - self.mass_power

        if M and M.diagonal is not None and not (M.diagonal.real > 0).all():
            raise ValueError(INDEFINITE_M)
        rows = _row_sizes(A, self.A.power)
        self._weights = adopted(backend, rows[None], dtype)
        ratios = to_host(rows) / (to_host(_row_sizes(M, self.mass_power)) if M else 1)
        self.least = float(ratios[ratios > 0].min()) if (ratios > 0).any() else 1.0
        """The size of the slightest row, as an eigenvalue. A larger one could be a penalty's."""
        self.contrast = float(ratios.max()) / self.least

    def _with_traces(self, A: System, M: System, backend: BlockBackend) -> System:
        """Make `M` an inner product, by masses that are far below the rounding of `A`'s rows."""
        rows, masses = to_host(_row_sizes(A, 0)), to_host(M.row_sizes)
        self.with_mass = np.flatnonzero(masses)
        if not (most := float((rows[masses > 0] / masses[masses > 0]).max(initial=0))):
            raise ValueError(INDEFINITE_M)
        self.infinite = most / EPS**0.5
        traces = scipy.sparse.diags_array(EPS**2 * rows / most * (masses == 0))
        return as_system("M", M.entries() + csr_array(traces), backend)

    def extract(self, vectors: Array, wanted: Wanted) -> Pairs:
        space = self.space
        space.orthonormalise(vectors, 0)
        values, axes = np.linalg.eigh(space.gram(vectors, space.image(self.A, vectors)))
        best = wanted.best(values)
        vectors = space.combined(vectors, axes[:, best])
        return self.judge(values[best], vectors, space.image(self.A, vectors))

    def judge(
        self, values: np.ndarray, vectors: Array, images: Array, work: Array | None = None
    ) -> Pairs:
        """Measure the pairs, and turn their `images` under `A` into their residuals."""
        space, backend = self.space, self.space.backend
        work = space.empty(len(vectors)) if work is None else work[: len(vectors)]
        weighted = space.image(space.M, vectors, work)
        lengths = space.norms(weighted) if space.M else 1
        residuals = space.misses(images, values, weighted) / lengths
        backend.scale_rows(self._weights, vectors, work)
        sizes = space.norms(work) / lengths + self.least + abs(values)
        # Mixing the vectors spreads the largest value's rounding, but that must leave some digits.
        sizes += np.minimum(abs(values).max() - abs(values), _MOST_EXCUSED * sizes)
        return Pairs(values, vectors, residuals, sizes)

    @cached_property
    def sign(self) -> int:
        """That of the diagonal, if it could be that of a semi-definite matrix, and otherwise 0."""
        if (diagonal := self.system.diagonal) is None:
            return 1
        positive, negative = (int((sign * diagonal.real > 0).sum()) for sign in (1, -1))
        is_mixed = min(positive, negative) or 2 * (positive + negative) < len(diagonal)
        return 0 if is_mixed else 1 if positive else -1

    def shifted(self, shift: float) -> Any:
        """`A − shift M` on the host, as a matrix or an operator."""
        if self.has_entries:
            return self._entries[0] - shift * self._entries[1]
        space, n = self.space, self.space.n

        def matmat(columns: np.ndarray) -> np.ndarray:
            x: Any = adopted(space.backend, columns.reshape(n, -1).T.copy(), space.dtype)
            return space.backend.fetch(space.image(self.A, x) - shift * space.image(space.M, x)).T

        return LinearOperator((n, n), matmat, matmat=matmat, dtype=space.dtype)

    @cached_property
    def _entries(self) -> tuple[Any, Any]:
        A, M = _scaled_entries(self.system, self.A.power), self.mass
        identity = scipy.sparse.eye_array(self.space.n, format="csr")
        return A, _scaled_entries(M, self.mass_power) if M else identity


def _asymmetry(space: Space, action: Action) -> float:
    """About `‖A − Aᴴ‖ / ‖A‖`."""
    images = space.image(action, probes := space.random(3))
    products = space.backend.gram(probes, images)
    return float(abs(products - products.conj().T).max() / (space.norms(images).max() or 1))


def _row_sizes(system: System, power: int) -> Rows:
    """The diagonal's if it is full, since `|A||v|` is no less than it makes in any units."""
    diagonal = system.diagonal
    sizes = diagonal if diagonal is not None and diagonal.all() else system.row_sizes
    return scale_by(sizes_of(sizes), power)


def _scaled_entries(system: System, power: int) -> HostMatrix:
    """Exactly Hermitian, or the factors would have no inertia."""
    matrix = system.entries()
    half: HostMatrix = sharing_indices(matrix, scale_by(matrix.data.copy(), power - 1))
    return half + half.T.conj(copy=False)
