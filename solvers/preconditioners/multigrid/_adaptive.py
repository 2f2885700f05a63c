"""Finding a diffusion problem's smoothest vector once scaling has hidden it.

Relaxation finds it only as far as strong couplings reach, and under contrast that leaves coarse
levels of little use. But a poor cycle still improves the vector, which then gives a better cycle
(M. Brezina et al., SIAM J. Sci. Comput. 25 (2004), 1896-1920).
"""

from collections.abc import Callable
from typing import Final

from sparsekit._core.dense import cast
from sparsekit.kernels.algebra import CsrArrays, algebra_of
from sparsekit.kernels.arrays import Array, dtype_of

from ..._rows import namespace, square_roots
from ..._systems.sample import Profile, Sample
from ._cycle import Cycle
from ._hierarchy import Hierarchy
from ._near_null_space import DEFICIT, relaxed_vector, suits_a_constant

_MOST_REBUILDS, _CYCLES, _RELAXATIONS = 5, 4, 4
# A cycle that takes this much of the smoothest vector's energy needs no better one.
_GOOD_CYCLE: Final = 0.7
# The `Profile.wrong_sign` of an M-matrix, and the most that finite elements give for diffusion.
_M_MATRIX, _DIFFUSION = 0.01, 0.3


def is_scaled_diffusion(hierarchy: Hierarchy, sample: Sample) -> bool:
    """For a Hermitian matrix. In an M-matrix, scaling may show only along an interface."""
    wrong_sign = Profile.of_sample(sample, 0).wrong_sign
    if hierarchy.levels[0].R is None or wrong_sign > _DIFFUSION:
        return False
    if not suits_a_constant(sample):
        return True
    if wrong_sign > _M_MATRIX:
        return False
    constant = cast(1 / hierarchy.right, hierarchy.dtype)
    row_sums = hierarchy.levels[0].A.multiply(constant) / constant
    return not algebra_of(hierarchy.backend).everywhere((row_sums.real > -DEFICIT).all())


def adapt(
    hierarchy: Hierarchy, A: CsrArrays, diagonal: Array, rebuild: Callable[[Array], Hierarchy]
) -> Hierarchy:
    """The last of the hierarchies that `rebuild` makes from ever smoother vectors."""
    backend, algebra, dtype = hierarchy.backend, algebra_of(hierarchy.backend), dtype_of(diagonal)
    scales, radius = square_roots(diagonal, is_inverse=True), hierarchy.levels[0].radius
    # With a unit diagonal, as the finest level has it. Single precision would lose the energies.
    B = algebra.pack(algebra.scale(A, 1 / (diagonal * scales), scales, dtype))
    ones = namespace(scales).ones_like(scales)

    def dot(x: Array, y: Array) -> float:
        return algebra.total(float((x.conj() * y).real.sum()))

    def cycled(residual: Array) -> Array:
        out = backend.zeros(1, len(residual), dtype)
        cycle.apply(backend.adopt(residual[None]), out)
        return backend.columns(out)[:, 0]

    x = relaxed_vector(B, ones, radius)
    energy = dot(x, B.multiply(x)) / dot(x, x)
    for _ in range(_MOST_REBUILDS):
        if not energy > 0:
            break
        cycle = Cycle(hierarchy, (backend.adopt(ones[None]),) * 2, 2, hierarchy.dtype, 1)
        for _ in range(_CYCLES):  # Preconditioned inverse iteration, for a positive eigenvector.
            image = B.multiply(x)
            x = abs(x - cycled(image - dot(x, image) / dot(x, x) * x))
            x = cast(x / algebra.maximum(x), dtype)
        image = B.multiply(x := relaxed_vector(B, x, radius, _RELAXATIONS))
        before, energy = energy, dot(x, image) / dot(x, x)
        is_good = energy > 0 and dot(image, cycled(image)) > _GOOD_CYCLE * dot(x, image)
        if is_good or not abs(energy) < before / 2:
            break
        hierarchy = rebuild((x * scales)[None])
    return hierarchy
