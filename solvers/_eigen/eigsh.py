"""`eigsh`: its arguments and its result."""

import math
import numbers
from contextlib import nullcontext
from typing import Any, Final

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import BlockBackend
from sparsekit.kernels.runtime.blas import serial_blas

from .. import _arguments
from .._monitor import monitored
from .._result import Status
from .._scaling import scale_by
from .._systems.base import System
from ..preconditioners import Preconditioner
from .pencil import Pencil
from .policy import Policy
from .result import EigenResult
from .wanted import WHICH, Wanted

_INFINITE: Final = (
    "M has rows of zeros, so some of the wanted eigenvalues are infinite; pass a sigma, and a k "
    "of at most the unknowns that have mass and are free to move"
)


def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: float | None = None,
    which: str = "LM",
    *,
    rtol: float | None = None,
    maxiter: int | None = None,
    preconditioner: Any = None,
    device: object = None,
    check: bool = True,
    progress: bool = False,
) -> EigenResult:
    """Find `k` eigenpairs of ``A x = λ M x``, choosing the method, and check each of them.

    Parameters
    ----------
    A : sparse matrix, Operator, streamed matrix, array or linear operator
        Symmetric or Hermitian.
    k : int
        How many, up to the size of `A`. A repeated eigenvalue counts as often as it occurs.
    M : matrix or linear operator, optional
        Hermitian and positive definite. A matrix may also have rows of zeros, as lumped masses and
        Lagrange multipliers give; then ask for the lowest values, or those near a `sigma`.
    sigma : float, optional
        Makes `which` refer to ``1 / (λ − sigma)``, so by default to the values nearest to it. It
        may be an eigenvalue, as 0 is for a free structure.
    which : {"LM", "SM", "LA", "SA", "BE"}
        Largest or smallest in magnitude, largest or smallest with their signs, or from both ends.
    rtol : float, optional
        The bound on each ``‖A v − λ M v‖ / ‖λ M v‖``, as far as rounding allows. By default 1e-8,
        or 1e-5 for single precision.
    maxiter : int, optional
        The most steps to take. By default twice the number of rows, and at least 10,000.
    preconditioner : Preconditioner, matrix or linear operator, optional
        An approximate inverse of a definite `A`, for LOBPCG to find the values nearest to zero.
    device : str, optional
        ``"cpu"`` or a GPU. By default an Operator's own device, and otherwise ``"cpu"``.
    check : bool
        Whether failure raises.
    progress : bool
        Whether to show a progress bar.

    Returns
    -------
    EigenResult
        It unpacks as ``values, vectors``, which are NumPy arrays. The values rise.

    Raises
    ------
    ConvergenceError
        If a pair fails or is missing, and `check` is true. Its ``result`` holds how far it got.

    Examples
    --------
    >>> import scipy.sparse, sparsekit as sk
    >>> A = scipy.sparse.diags_array([5.0, 1.0, 4.0, 1.0, 9.0])
    >>> values, vectors = sk.eigsh(A, 3, which="SA")
    >>> values
    array([1., 1., 4.])
    """
    backend = get_backend(_arguments.device_for(A, device)).require(BlockBackend)
    if which not in WHICH:
        raise ValueError(f"which is {which!r}; expected one of {', '.join(map(repr, WHICH))}")
    if sigma is not None and not (isinstance(sigma, numbers.Real) and math.isfinite(sigma)):
        raise ValueError(f"sigma is {sigma!r}; expected a finite real number, or None")
    if np.ndim(k) == 2:
        raise TypeError("k is a matrix; expected how many values to find. Pass a mass matrix as M=")
    system = _hermitian("A", A, backend)
    mass = None if M is None else _hermitian("M", M, backend)
    if mass and mass.n != system.n:
        raise ValueError(f"M has {mass.n} rows; expected as many as A, {system.n}")
    if (k := _arguments.count("k", k, 1)) > system.n:
        raise ValueError(f"k is {k}; expected at most the {system.n} rows of A")
    if preconditioner is not None:
        wrapped = _arguments.as_preconditioner("preconditioner", preconditioner, system)
        preconditioner = preconditioner if isinstance(preconditioner, Preconditioner) else wrapped

    pencil = Pencil(system, mass, backend)
    wanted = Wanted.of(k, which, None if sigma is None else scale_by(float(sigma), pencil.power))
    is_end = pencil.sign and wanted.is_end(pencil.sign)
    if k > len(pencil.with_mass) or (pencil.infinite < np.inf and not (is_end or wanted.inverted)):
        raise ValueError(_INFINITE)
    if preconditioner is not None and not is_end:
        raise ValueError(
            "a preconditioner serves only the eigenvalues of a definite A that are nearest to "
            "zero; pass which='SM', or no preconditioner"
        )
    policy = Policy(pencil, wanted, preconditioner)
    is_sparse = pencil.has_entries and not (policy.is_dense or isinstance(A, np.ndarray))
    with (
        monitored(rtol, maxiter, progress, pencil.given, 2 * system.n) as monitor,
        serial_blas() if is_sparse else nullcontext(),
    ):
        pairs, status, method = policy.solve(monitor)
        order = pairs.values.argsort(kind="stable")
        values = scale_by(pairs.values[order], -pencil.power)
        if status is Status.CONVERGED and (abs(values) > pencil.infinite).any():
            raise ValueError(_INFINITE)
        values = values.astype(np.finfo(pencil.given).dtype)
        rows = backend.fetch(pencil.space.take(pairs.vectors, order))
        # Of length 1 in the inner product of the caller's own M.
        rows *= phases(rows)[:, None] * 2.0 ** (pencil.mass_power / 2)
        residuals = pencil.relative_residuals(pairs)[order]
    vectors = rows.astype(pencil.given, copy=False).T
    return EigenResult(residuals, status, monitor.steps, method, values, vectors)._checked(check)


def phases(rows: np.ndarray) -> np.ndarray:
    """The factors of size 1 that make each row's largest element positive."""
    peaks = np.array([row[abs(row).argmax()] for row in rows], rows.dtype)
    return np.asarray(peaks.conj() / abs(peaks))


def _hermitian(name: str, matrix: Any, backend: BlockBackend) -> System:
    shape: Any = getattr(matrix, "shape", ())
    if len(shape) == 2 and shape[0] != shape[1]:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; expected a square matrix. For singular values, use "
            "sparsekit.svds"
        )
    system = _arguments.as_system(name, matrix, backend)
    if system.n and not system.is_hermitian():
        raise ValueError(
            f"{name} is not symmetric or Hermitian, or returns NaN. If boundary conditions have "
            "overwritten rows, remove those rows and their columns. If the cause is rounding, pass "
            f"({name} + {name}.conj().T) / 2. Otherwise use scipy.sparse.linalg.eigs"
        )
    return system
