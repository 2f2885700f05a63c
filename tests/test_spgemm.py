"""Sparse times sparse, for host matrices against SciPy and for Operators against dense NumPy."""

import gc
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit._core import spgemm
from sparsekit.kernels import get_backend
from tests.helpers import DEVICES, draw, several, with_row_lengths

on_devices = pytest.mark.parametrize(
    "device", [name for name in ("cpu", "cuda") if name in DEVICES]
)


def ragged(rng, m, n, dtype=np.float64, longest=6):
    return with_row_lengths(rng, rng.integers(longest, size=m), n, dtype)


@pytest.fixture
def patterns_given(device, monkeypatch):
    """For each product on the device, whether its pattern was known."""
    algebra, seen = get_backend(device).algebra, []
    multiply = type(algebra).multiply

    def spy(self, A, B, pattern=None):
        seen.append(pattern is not None)
        return multiply(self, A, B, pattern)

    monkeypatch.setattr(type(algebra), "multiply", spy)
    return seen


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("formats", ["csr csr", "csc csc", "csr coo", "coo csc", "csc bsr"])
@pytest.mark.parametrize("dtypes", ["dd", "fD", "id"])
def test_host_products_are_scipys(formats, dtypes, rng, monkeypatch, patterns_given):
    monkeypatch.setattr(spgemm, "_FEWEST_TERMS", 0)
    S, T = (
        (9 * ragged(rng, *shape, longest=40)).astype(dtype).asformat(format)
        for shape, dtype, format in zip(
            [(500, 300), (300, 700)], dtypes, formats.split(), strict=True
        )
    )
    C, expected = sk.from_scipy(S) @ sk.from_scipy(T), S @ T
    assert patterns_given == [False]
    assert isinstance(C, sk.CSRMatrix | sk.CSCMatrix)
    assert (C.format, C.dtype, C.nnz) == (expected.format, expected.dtype, expected.nnz)
    np.testing.assert_allclose(C.toarray(), expected.toarray(), rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize("fewest", [0, 10**9])
def test_damaged_factors_are_refused(fewest, rng, monkeypatch):
    monkeypatch.setattr(spgemm, "_FEWEST_TERMS", fewest)
    A, B = (sk.from_scipy(ragged(rng, 30, 30)) for _ in range(2))
    B.indices[3] = 10**8
    for left, right in (A, B), (B, A):
        with pytest.raises(ValueError, match=r"indices\[3\]"):
            left @ right


@on_devices
def test_operators_multiply_where_they_are(device, rng):
    S, T = ragged(rng, 20, 12, np.float32), ragged(rng, 16, 12, np.complex128).tocoo()
    C = sk.Operator(S, device) @ sk.Operator(T, device).H
    assert (type(C), C.device, C.dtype) == (sk.Operator, get_backend(device).name, np.complex128)
    expected, x = S.astype(float).toarray() @ T.toarray().T.conj(), draw(rng, 16)
    np.testing.assert_allclose(C @ x, expected @ x, rtol=1e-6)
    np.testing.assert_array_equal(C.values, C.to_scipy().data)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(C)).T.to_scipy().toarray(), expected.T, 1e-6
    )


@on_devices
def test_a_repeated_product_skips_the_search(device, rng, patterns_given):
    S, T = ragged(rng, 14, 14), ragged(rng, 14, 5)
    op, P = sk.Operator(S, device), sk.Operator(T, device)
    P.T @ op.with_values(0 * S.data) @ P
    C = P.T @ op.with_values(torch.from_numpy(3 * S.data)) @ (2 * P)
    assert patterns_given == [False, False, True, True]
    expected = 6 * T.toarray().T @ S.toarray() @ T.toarray()
    np.testing.assert_allclose(C.to_scipy().toarray(), expected, rtol=1e-12, atol=1e-13)


def test_patterns_are_not_kept_for_ever(rng):
    op = power = sk.Operator(ragged(rng, 9, 9))
    for _ in range(9):
        power = power @ op
    sparsity, kept = op._values.storage.sparsity, 0
    while sparsity.products:
        ((_, sparsity),), kept = sparsity.products.values(), kept + 1
    assert kept == 3
    other = sk.Operator(ragged(rng, 9, 9))
    other @ sk.Operator(ragged(rng, 9, 9))
    gc.collect()
    assert not other._values.storage.sparsity.products


def test_refusals():
    A = sk.from_scipy(sp.eye_array(256, dtype="f", format="csr"))
    op, neuron = A.to("cpu"), A.to("neuron-emu")
    sharded = sk.shard(A, several("cpu", 2))
    for left, right, error, message in [
        (op, A[:9].to("cpu"), ValueError, "256 rows"),
        (op, neuron, ValueError, "expected one device"),
        (neuron, neuron, NotImplementedError, "on 'neuron-emu:0' cannot"),
        (op, sharded, NotImplementedError, "sharded"),
        (op, A.astype(int).to("cpu"), TypeError, "int64"),
        (op, op.with_values(torch.ones(256, requires_grad=True)), ValueError, "gradients"),
    ]:
        with pytest.raises(error, match=message):
            left @ right
