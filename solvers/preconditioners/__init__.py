"""Approximate inverses, for `solve` on any device and as `M=` in SciPy's solvers."""

from sparsekit.solvers.preconditioners._base import Preconditioner
from sparsekit.solvers.preconditioners._incomplete import ILU0, IncompleteCholesky
from sparsekit.solvers.preconditioners._jacobi import BlockJacobi, Jacobi
from sparsekit.solvers.preconditioners._multigrid import Multigrid
from sparsekit.solvers.preconditioners._polynomial import Chebyshev
from sparsekit.solvers.preconditioners._superlu import ThresholdILU

BY_NAME: dict[str, type[Preconditioner]] = {
    kind.name: kind
    for kind in (Jacobi, BlockJacobi, Chebyshev, IncompleteCholesky, ILU0, ThresholdILU, Multigrid)
}

__all__ = [
    "ILU0",
    "BlockJacobi",
    "Chebyshev",
    "IncompleteCholesky",
    "Jacobi",
    "Multigrid",
    "Preconditioner",
    "ThresholdILU",
]
