"""Power iteration for the eigenvalue of largest size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import Array, Vectors
from sparsekit.kernels.interface import Backend

from .. import _arguments
from .._monitor import monitored
from .._result import Status
from .._scaling import norm
from .._systems.base import Action
from .result import EigenResult


def power_iteration(
    A: Any,
    *,
    x0: Any = None,
    rtol: float | None = None,
    maxiter: int = 10_000,
    device: object = None,
    check: bool = True,
    progress: bool = False,
) -> EigenResult:
    """Find the eigenvalue of `A` that is largest in size, and its eigenvector.

    Parameters
    ----------
    A : sparse matrix, Operator, array or linear operator
        Square, with one eigenvalue that is larger than the others.
    x0 : array_like, optional
        The start, which must have some part along that eigenvector. By default a fixed random one.
    rtol : float, optional
        The bound on ``‖A v − λ v‖ / ‖A v‖``. By default 1e-8, or 1e-5 where the matrix or the
        device is single precision.
    maxiter : int
        The most products to take.
    device, check, progress
        As for `eigsh`, but any device will do.

    Returns
    -------
    EigenResult
        With one pair, which is also its ``eigenvalue`` and ``eigenvector``.

    Raises
    ------
    ConvergenceError
        If the tolerance is missed and `check` is true. Its ``result`` holds how far it got.

    Examples
    --------
    >>> import sparsekit as sk
    >>> result = sk.solvers.power_iteration(sk.from_dense([[2.0, 1.0], [1.0, 2.0]]))
    >>> round(result.eigenvalue, 9), result.converged
    (3.0, True)
    """
    backend = get_backend(_arguments.device_for(A, device))
    system = _arguments.as_system("A", A)
    if not system.n:
        raise ValueError("A has no rows, so it has no eigenvalue")
    if x0 is None:
        x0 = np.random.default_rng(0).random(system.n, np.float32) + 0.01
        x0 = x0 if system.dtype.kind in "fc" else x0.astype(float)
    start = _arguments.right_hand_sides("x0", x0, system.n)
    if start.ndim != 1 or not start.any():
        raise ValueError("x0 is zero, empty or not a vector; expected a nonzero vector")
    dtype = _arguments.solution_dtype(system, None, start)
    working = backend.working_dtype(dtype)

    v = backend.adopt((start / np.float64(norm(start))).astype(working)[None])
    steps = _steps(backend, system.on(backend, working), v, system.n, working)
    with monitored(rtol, maxiter, progress, working, system.n) as monitor:
        while not monitor.is_spent:
            count = min(backend.steps_per_read, monitor.maxiter - monitor.steps)
            (miss,), (size,) = backend.run(steps, count)[-1]
            monitor.step(residual := (miss / (size or 1)) ** 0.5, count)
            if not residual > monitor.rtol / 2:
                break
        image = system.image(x := backend.fetch(v)[0].astype(dtype))
        value = (x.conj() * image).sum() / norm(x) ** 2
        residual = norm(image - value * x) / (norm(image) or 1)
    failure = Status.ITERATION_LIMIT if np.isfinite(residual) else Status.NON_FINITE
    status = Status.CONVERGED if residual <= monitor.rtol else failure
    facts = np.array([residual]), status, monitor.steps, "power iteration"
    return EigenResult(*facts, value[None], x[:, None])._checked(check)


def _steps(
    backend: Backend, A: Action, v: Vectors, n: int, dtype: np.dtype
) -> Iterator[tuple[Array, ...]]:
    """Yield `‖A v − λ v‖²` and `‖A v‖²`, after replacing the unit vector `v` by the next."""
    y, miss = backend.zeros(1, n, dtype), backend.zeros(1, n, dtype)
    while True:
        eigenvalue = A.apply(v, y, against=v)
        squares = backend.axpby(miss, (1, y), (-eigenvalue, v), norm=True)
        size = backend.dot(y, y).real
        # Where A v is zero, v is an eigenvector already, and stays.
        backend.axpby(v, (backend.ratio(1, size**0.5), y), (1 - backend.ratio(size, size), v))
        yield squares, size
