"""The Chebyshev polynomial preconditioner."""

from typing import Any

import numpy as np

from sparsekit.kernels.interface import Backend

from .. import _arguments
from .._methods.chebyshev import Polynomial
from .._methods.diagonal import Diagonal
from .._methods.spectrum import SAFETY, estimate_spectrum
from ._base import Placed, Preconditioner
from ._jacobi import centred_inverse


class Chebyshev(Preconditioner):
    """A Chebyshev polynomial in the diagonally scaled `A`. It runs on every device.

    It trades iterations, and with them inner products, for plain products with `A`. The interval
    of the polynomial comes from twenty Lanczos steps.

    Parameters
    ----------
    A : matrix or linear operator
        Hermitian and definite.
    degree : int
        Steps of Chebyshev iteration in one application, which takes ``degree − 1`` products.

    Examples
    --------
    >>> import sparsekit as sk
    >>> A = sk.from_dense([[2.0, 1.0], [1.0, 2.0]])
    >>> (sk.solvers.Chebyshev(A, degree=12) @ [3.0, 3.0]).round(4)
    array([1., 1.])
    """

    name = "chebyshev"

    def __init__(self, A: Any, *, degree: int = 4) -> None:
        self._degree = _arguments.count("degree", degree, 1)
        super().__init__(A)

    def _build(self) -> None:
        self._system.require_hermitian(self.name)
        diagonal = self._system.diagonal
        diagonal = np.ones(self._system.n) if diagonal is None else self._diagonal(diagonal)
        self._inverse = centred_inverse(diagonal.real)[0]

    def _place(self, backend: Backend, dtype: np.dtype) -> Placed:
        n, A = self._system.n, self._system.on(backend, dtype)
        D = Diagonal(backend, self._inverse, dtype)
        near, far = estimate_spectrum(backend, A, D, range(n), dtype, most_steps=20)
        if near / far < -1e-3:
            raise ValueError("'chebyshev' needs a definite matrix, and A is indefinite; use 'ilu'")
        # A low degree does best to leave the very smallest eigenvalues to the Krylov method.
        degree = self._degree
        interval = far * max(near / far, 1 / (4 * degree**2)), far * SAFETY
        return Placed(lambda k: Polynomial(backend, A, D, interval, degree, (k, n), dtype), A.power)
