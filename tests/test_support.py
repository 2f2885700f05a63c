"""Holds the first two tables of docs/reference/devices.md to the code."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

import sparsekit as sk
from sparsekit.solvers import METHODS, PRECONDITIONERS
from tests.helpers import DEVICES, ROOT, laplacian, relative_residual

FORMATS = ("csr", "csc", "coo", "bsr")
SOLVE_TYPES = ("float32", "float64", "complex64", "complex128", "int32")
OPTIONS = [("method", name) for name in METHODS] + [
    ("preconditioner", name) for name in PRECONDITIONERS if name != "auto"
]
B = np.arange(1, 13)


def rows(table):
    """The words in each row's cells, under the first name that the row has in backquotes."""
    return {
        re.search("`(.*?)`", label)[1]: [re.findall(r"\w+", cell) for cell in cells]
        for label, *cells in (line.split("|")[1:-1] for line in table.splitlines()[2:])
    }


PAGE = (ROOT / "docs" / "reference" / "devices.md").read_text("utf-8")
TYPES, UNSUPPORTED = map(rows, re.findall(r"(?:^\|.*\n)+", PAGE, re.MULTILINE)[:2])


def definite(dtype, format="csr"):
    """Hermitian, with entries that every type holds exactly.

    It has only two eigenvalues, so the interpreter and the emulator take few steps.
    """
    side = -1 + 1j if np.dtype(dtype).kind == "c" else -1
    matrix = sp.block_diag([sp.coo_array([[64, side], [np.conj(side), 64]], dtype=dtype)] * 6)
    return sk.from_scipy(matrix.tobsr((2, 2)) if format == "bsr" else matrix.asformat(format))


def device_for(row):
    device = {"cuda": "cuda", "neuron": "neuron-emu"}.get(row, "cpu")
    if device not in DEVICES:
        pytest.skip(f"{device} is not installed")
    return device


def outcome(works):
    remedy = r"(?i)\b(pass|use|leave|expected) "
    return nullcontext() if works else pytest.raises((TypeError, ValueError), match=remedy)


def assert_solved(matrix, result):
    single = result.x.dtype in (np.float32, np.complex64)
    assert relative_residual(matrix.toarray(), result.x, B) <= (1e-5 if single else 1e-8)


@pytest.mark.parametrize("dtype", [*SOLVE_TYPES, "bfloat16", "float16"])
@pytest.mark.parametrize("row", TYPES)
def test_the_types_of_products(row, dtype):
    device, is_16_bit = device_for(row), dtype.endswith("16")
    b = B.astype("float32" if is_16_bit else dtype)
    for format in FORMATS:
        A = definite(b.dtype, format)
        with outcome(dtype in TYPES[row][0]):
            op = A.to(device, dtype=dtype if is_16_bit else None)
            np.testing.assert_array_equal(op @ b, A.toarray() @ b)


# A solve is slow without the device itself, so the formats take turns.
@pytest.mark.parametrize(("dtype", "format"), list(zip(SOLVE_TYPES, FORMATS * 2, strict=False)))
@pytest.mark.parametrize("row", TYPES)
def test_the_types_of_solves(row, dtype, format):
    A, device = definite(dtype, format), device_for(row)
    with outcome(dtype in TYPES[row][1]):
        assert_solved(A, sk.solve(A, B.astype(dtype), device=device))


@pytest.mark.parametrize(("argument", "value"), OPTIONS)
@pytest.mark.parametrize("row", UNSUPPORTED)
def test_methods_and_preconditioners(row, argument, value, tmp_path):
    A, source = definite("float64"), None
    options = {argument: value, "device": device_for(row), "restart": 3}
    if row == "sk.open":
        sk.save(tmp_path / "A.h5", A)
        source = sk.open(tmp_path / "A.h5")
    given = {"sk.shard": sk.shard(A, ["cpu", "cpu"]), "matvec": aslinearoperator(A)}
    works = value not in UNSUPPORTED[row][0]
    with source or nullcontext(given.get(row, A)) as system, outcome(works):
        assert_solved(A, sk.solve(system, B, **options))


@pytest.mark.parametrize("dtype", DEVICES["cpu"])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_with_each_preconditioner(method, dtype):
    # Coupled throughout, so that no preconditioner is exact by luck.
    A = definite(dtype) + sk.from_scipy(laplacian(12)).astype(dtype)
    for name in PRECONDITIONERS:
        with outcome(method != "direct" or name == "auto"):
            assert_solved(A, sk.solve(A, B.astype(dtype), method=method, preconditioner=name))
