"""`screened_spmm` against a dense product with the small entries masked."""

import numpy as np
import pytest
import torch

from sparsekit import screening
from sparsekit.screening import _spmm
from tests.helpers import DEVICES, double, draw


def problem(rng, m, k, dtype=np.float64):
    rows, columns = 10 ** rng.uniform(-6, 0, m), 10 ** rng.uniform(-6, 0, k)
    bounds = np.outer(rows, columns)
    phases = np.exp(1j * rng.uniform(0, 7, (m, k))) if np.dtype(dtype).kind == "c" else 1
    return (bounds * rng.uniform(-1, 1, (m, k)) * phases).astype(dtype), rows, columns


def assert_screened(result, A, rows, columns, B, threshold):
    kept = double(A) * (np.outer(rows, columns) > threshold)
    assert result.shape == (A @ B).shape
    assert np.all(np.abs(result - kept @ B) <= 16 * np.finfo(A.dtype).eps * (abs(kept) @ abs(B)))


@pytest.mark.parametrize(
    ("device", "dtype"), [(device, dtype) for device, dtypes in DEVICES.items() for dtype in dtypes]
)
def test_exactly_the_small_entries_are_left_out_on_every_device(rng, device, dtype):
    (A, rows, columns), B = problem(rng, 101, 77, dtype), draw(rng, (77, 5), dtype)
    for threshold in 1e-5, 10:
        result = screening.screened_spmm(A, rows, columns, B, threshold, device)
        assert result.dtype == dtype
        assert_screened(result, A, rows, columns, B, threshold)
        assert np.all(np.abs(result - A @ B) <= threshold * np.abs(B).sum(0))


@pytest.mark.parametrize("blocksize", [1, 7, 64])
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1), (64, 128), (65, 3)])
@pytest.mark.parametrize("threshold", [0, 1e-6])
def test_awkward_shapes(rng, shape, blocksize, threshold):
    A, rows, columns = problem(rng, *shape)
    for B in draw(rng, shape[1]), draw(rng, (shape[1], 3)), draw(rng, (shape[1], 0)):
        result = screening.screened_spmm(A, rows, columns, B, threshold, blocksize=blocksize)
        assert_screened(result, A, rows, columns, B, threshold)


def test_tiles_are_skipped_although_the_bounds_are_shuffled(rng, monkeypatch):
    (A, rows, columns), B, sent = problem(rng, 640, 640), draw(rng, (640, 2)), []
    operator = _spmm.Operator
    monkeypatch.setattr(
        _spmm, "Operator", lambda M, *a, **k: sent.append(M) or operator(M, *a, **k)
    )
    kept = np.outer(rows, columns) > 1e-3
    result = screening.screened_spmm(np.where(kept, A, np.nan), rows, columns, B, 1e-3)
    assert_screened(result, A, rows, columns, B, 1e-3)
    assert sent[0].nnz < 1.4 * kept.sum() < 0.25 * A.size


def test_tensors_give_a_tensor_with_gradients(rng):
    A, rows, columns = problem(rng, 40, 50)
    left, right = (torch.tensor(x, requires_grad=True) for x in (A, draw(rng, (50, 3))))
    result = screening.screened_spmm(left, torch.tensor(rows), columns, right, 1e-5, check=True)
    expected = (left * torch.tensor(np.outer(rows, columns) > 1e-5)) @ right
    torch.testing.assert_close(result, expected, rtol=1e-12, atol=1e-20)
    ours, theirs = (torch.autograd.grad(y.sin().sum(), (left, right)) for y in (result, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-20)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_on_every_device(rng, device):
    (A, rows, columns), B = problem(rng, 40, 50, np.float32), draw(rng, (50, 3), np.float32)
    for left in A, torch.tensor(A):
        result = screening.screened_spmm(left, rows, columns, torch.tensor(B), 1e-5, device)
        assert_screened(result.cpu().numpy(), A, rows, columns, B, 1e-5)


def test_bad_arguments_are_named(rng):
    (A, rows, columns), B = problem(rng, 4, 5), np.ones((5, 2))
    for arguments, message in (
        ((A, columns, rows, B, 0), r"row_bounds has shape \(5,\); expected \(4,\)"),
        ((A, rows, -columns, B, 0), "col_bounds holds -"),
        ((A, rows * np.nan, columns, B, 0), r"row_bounds\[0\] is nan"),
        ((A, rows, columns, B.T, 0), "dimension mismatch"),
        ((A, rows, columns, B, -1), "threshold is -1"),
    ):
        with pytest.raises(ValueError, match=message):
            screening.screened_spmm(*arguments)
    with pytest.raises(ValueError, match=r"A\[0, 0\] is 1.0, but its bound is"):
        screening.screened_spmm(np.ones((4, 5)), rows * 1e-9, columns, B, 1e-8, check=True)
    with pytest.raises(TypeError, match="does not hold float64"):
        screening.screened_spmm(A, rows, columns, B, 0, "neuron-emu")
