"""MKL's PARDISO through ctypes, as the peer of the direct solver. `pip install mkl` has it."""

import ctypes
from typing import Any, Final

import numpy as np
import scipy.sparse as sp

from benchmarks.mkl import library

# PARDISO's number for each kind of matrix, real and complex.
_TYPES: Final = {"definite": (2, 4), "symmetric": (-2, 6), "general": (11, 13)}
_ANALYSE_AND_FACTOR, _FACTOR, _SOLVE, _RELEASE = 12, 22, 33, -1
# Places in `iparm`, counted from 0.
_REFINEMENTS, _SCALING, _MATCHING, _ZERO_BASED = 7, 10, 12, 34
_ANALYSIS_PEAK, _PERMANENT, _NUMERICAL = 14, 15, 16


class Pardiso:
    """The factors of a CSR matrix whose `kind` is "definite", "symmetric" or "general"."""

    def __init__(self, A: Any, kind: str) -> None:
        self._type = _TYPES[kind][A.dtype.kind == "c"]
        self._handle, self._options = np.zeros(64, np.int64), np.zeros(64, np.int32)
        self._A = A if kind == "general" else _upper_triangle(A)
        self._mkl: Any = library()
        self._mkl.pardisoinit(self._handle.ctypes, _int(self._type), self._options.ctypes)
        self._options[[_ZERO_BASED, _REFINEMENTS]] = 1, 0  # 0 refines only after perturbed pivots.
        if self._type == -2:  # Intel's advice for saddle points.
            self._options[[_SCALING, _MATCHING]] = 1
        self._call(_ANALYSE_AND_FACTOR)

    def refactor(self) -> None:
        """The numerical factorisation again, on the same analysis."""
        self._call(_FACTOR)

    def solve(self, b: Any) -> Any:
        """The solution for one vector."""
        b = np.array(b, self._A.dtype)
        x = np.empty_like(b)
        self._call(_SOLVE, b.ctypes, x.ctypes)
        return x

    @property
    def peak_bytes(self) -> int:
        """By PARDISO's own count, which leaves out its copy of the matrix."""
        peak, permanent, numerical = self._options[[_ANALYSIS_PEAK, _PERMANENT, _NUMERICAL]]
        return 1024 * int(max(peak, permanent + numerical))

    def __del__(self) -> None:
        self._call(_RELEASE)

    def _call(self, phase: int, b: Any = None, x: Any = None) -> None:
        A, error = self._A, ctypes.c_int()
        self._mkl.pardiso(
            *(self._handle.ctypes, _int(1), _int(1), _int(self._type), _int(phase)),
            *(_int(A.shape[0]), A.data.ctypes, A.indptr.ctypes, A.indices.ctypes, None),
            *(_int(1), self._options.ctypes, _int(0), b, x, ctypes.byref(error)),
        )
        if error.value:
            raise RuntimeError(f"PARDISO fails in phase {phase} with error {error.value}")


def solve(A: Any, b: Any, kind: str) -> Any:
    """The whole call, from a SciPy matrix to `x`."""
    return Pardiso(A, kind).solve(b)


def _int(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _upper_triangle(A: Any) -> Any:
    """PARDISO wants every diagonal entry stored, even a zero."""
    upper, all_rows = sp.triu(A, format="coo"), np.arange(A.shape[0], dtype=np.int32)
    places = np.append(upper.row, all_rows), np.append(upper.col, all_rows)
    return sp.csr_array((np.pad(upper.data, (0, len(all_rows))), places), A.shape)
