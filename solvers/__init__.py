"""Krylov methods and preconditioners, through `solve` or with SciPy's signatures."""

from sparsekit.solvers._engine import METHODS, PRECONDITIONERS
from sparsekit.solvers._power import EigenResult, power_iteration
from sparsekit.solvers._result import Attempt, ConvergenceError, SolveResult
from sparsekit.solvers._scipy_style import bicgstab, cg, gmres, minres
from sparsekit.solvers._solver import Solver, solve
from sparsekit.solvers._status import Status
from sparsekit.solvers.preconditioners import (
    ILU0,
    BlockJacobi,
    Chebyshev,
    IncompleteCholesky,
    Jacobi,
    Multigrid,
    Preconditioner,
    ThresholdILU,
)

__all__ = [
    "ILU0",
    "METHODS",
    "PRECONDITIONERS",
    "Attempt",
    "BlockJacobi",
    "Chebyshev",
    "ConvergenceError",
    "EigenResult",
    "IncompleteCholesky",
    "Jacobi",
    "Multigrid",
    "Preconditioner",
    "SolveResult",
    "Solver",
    "Status",
    "ThresholdILU",
    "bicgstab",
    "cg",
    "gmres",
    "minres",
    "power_iteration",
    "solve",
]
