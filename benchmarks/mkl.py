"""MKL's sparse products through ctypes, as the peer of ours. `pip install mkl` has them."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import byref, c_double, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.matrices import as_tensor

# From the enumerations of mkl_spblas.h.
_ZERO_BASED, _NON_TRANSPOSE, _GENERAL, _FULL, _NON_UNIT, _ROW_MAJOR = 0, 10, 20, 42, 50, 101
_EXPECTED_CALLS: Final = 1_000_000
_ONE, _ZERO = c_double(1), c_double(0)


class _Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


_PLAIN: Final = _Description(_GENERAL, _FULL, _NON_UNIT)


@cache
def library() -> ctypes.CDLL | None:
    """MKL, if it is installed."""
    found = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))
    return ctypes.CDLL(str(found[0])) if found else None


@cache
def _sparse_blas() -> ctypes.CDLL | None:
    """MKL, or else the part of it that torch links in, which lacks `mkl_sparse_optimize`."""
    in_torch = map(ctypes.CDLL, Path(torch.__file__).parent.glob("lib/libtorch_cpu.so"))
    return library() or next((each for each in in_torch if hasattr(each, "mkl_sparse_d_mv")), None)


def describe() -> str:
    """What `prepare` gives on this machine."""
    if not (mkl := _sparse_blas()):
        return "torch's CSR product in place of MKL"
    text = ctypes.create_string_buffer(200)
    mkl.MKL_Get_Version_String(text, len(text))
    version = text.value.decode().partition("Version ")[2].split()[0].partition("-")[0]
    if library():
        return f"MKL {version} with a kept, optimised handle"
    return f"torch's copy of MKL {version} with a kept handle, which it cannot optimise"


def prepare(A: Any, dense: NDArray[np.float64]) -> Callable[..., Any]:
    """A function `(out=None) -> A @ dense`, for float64 CSR with 32-bit indices and C order."""
    if _sparse_blas():
        return _Product(A, dense)
    T, operand = as_tensor(A), torch.from_numpy(dense)
    return lambda out=None: torch.matmul(T, operand, out=out if out is None else torch.asarray(out))


class _Product:
    def __init__(self, A: Any, dense: NDArray[np.float64]) -> None:
        self._A, self._dense, self._handle = A, dense, c_void_p()
        arrays = A.indptr, A.indptr[1:], A.indices, A.data
        pointers = (array.ctypes for array in arrays)
        _call("d_create_csr", byref(self._handle), _ZERO_BASED, *A.shape, *pointers)
        if library():
            columns = () if dense.ndim == 1 else (_ROW_MAJOR, dense.shape[1])
            hint = "set_mm_hint" if columns else "set_mv_hint"
            _call(hint, self._handle, _NON_TRANSPOSE, _PLAIN, *columns, _EXPECTED_CALLS)
            _call("optimize", self._handle)

    def __call__(self, out: NDArray[np.float64] | None = None) -> NDArray[np.float64]:
        dense = self._dense
        if out is None:
            out = np.empty((self._A.shape[0], *dense.shape[1:]))
        matrix = _NON_TRANSPOSE, _ONE, self._handle, _PLAIN
        if dense.ndim == 1:
            _call("d_mv", *matrix, dense.ctypes, _ZERO, out.ctypes)
        else:
            k = dense.shape[1]
            _call("d_mm", *matrix, _ROW_MAJOR, dense.ctypes, k, k, _ZERO, out.ctypes, k)
        return out

    def __del__(self) -> None:
        _call("destroy", self._handle)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_sparse_blas(), f"mkl_sparse_{name}")(*arguments):
        raise RuntimeError(f"mkl_sparse_{name} fails with status {status}")
