"""`sddmm` on every device, against the dense product in double precision."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from tests.helpers import DEVICES, double, draw, with_blocks, with_row_lengths

PAIRS = [(device, dtype) for device, dtypes in DEVICES.items() for dtype in dtypes]
PATTERNS = {
    "entries": lambda rng: with_row_lengths(rng, [0, 90, *rng.integers(6, size=140)], 50),
    "3×2": lambda rng: with_blocks(rng, (9, 7), (3, 2), per_row=2),
    "24×40": lambda rng: with_blocks(rng, (7, 4), (24, 40), per_row=1),
    "128×128": lambda rng: sp.bsr_array(
        np.kron([[0, 1], [1, 1]], np.ones((128, 128))), blocksize=(128, 128)
    ),
    "empty": lambda rng: sp.csr_array((4, 5)),
}


def assert_samples(values, pattern, left, right):
    """Each value is within the rounding of its own sum."""
    numbered = pattern._with_data(np.arange(pattern.data.size).reshape(pattern.data.shape)).tocoo()
    terms = double(left)[numbered.row] * double(right)[numbered.col]
    assert values.shape == pattern.data.shape
    error = np.abs(values.ravel()[numbered.data] - terms.sum(1))
    assert np.all(error <= 8 * np.finfo(values.dtype).eps * np.abs(terms).sum(1))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize("k", [0, 1, 37])
def test_a_host_matrix_keeps_its_format_and_its_order(format, k, rng):
    pattern = PATTERNS["3×2"](rng).astype(bool).asformat(format)
    left, right = draw(rng, (27, k), np.float32), np.asfortranarray(draw(rng, (14, k), complex))
    result = sk.sddmm(pattern, left, right)
    assert isinstance(result, type(sk.from_scipy(pattern)))
    assert result.dtype == complex
    assert_samples(result.data, pattern, left, right)
    np.testing.assert_array_equal(result.tocoo().coords, pattern.tocoo().coords)


def test_many_entries_are_shared_among_threads(rng):
    pattern = with_row_lengths(rng, rng.integers(60, size=9000), 7000)
    left, right = draw(rng, (9000, 9)), draw(rng, (7000, 9))
    assert_samples(sk.sddmm(pattern, left, right).data, pattern, left, right)


def test_whole_numbers_stay_exact():
    result = sk.sddmm(sk.from_dense([[1, 1]]), [[2**53 + 1]], [[1], [-1]])
    assert result.data.tolist() == [2**53 + 1, -(2**53) - 1]


@pytest.mark.parametrize(("device", "dtype"), PAIRS)
@pytest.mark.parametrize("name", PATTERNS)
def test_operators_sample_on_their_device(device, dtype, name, rng):
    pattern = PATTERNS[name](rng).astype(dtype)
    op = sk.Operator(pattern, device, layout="bsr" if device == "neuron-emu" else "auto")
    k = 300 if device == "neuron-emu" else 21
    left, right = (draw(rng, (n, k), dtype) for n in pattern.shape)
    result = sk.sddmm(op, left, right)
    assert (result.device, result.dtype) == (op.device, dtype)
    assert_samples(result.values, pattern, left, right)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["entries", "24×40"])
def test_batches_of_tensors_broadcast(device, name, rng):
    pattern = PATTERNS[name](rng).astype(np.float32)
    op = sk.Operator(pattern, device, layout="bsr" if device == "neuron-emu" else "auto")
    m, n = pattern.shape
    left, right = draw(rng, (2, 1, m, 5), np.float32), draw(rng, (2, 5, n), np.float32).mT
    values = sk.sddmm(op, torch.from_numpy(left), torch.from_numpy(right)).values.numpy()
    for i, j in np.ndindex(2, 2):
        assert_samples(values[i, j], pattern, left[i, 0], right[j])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["3×2", "128×128"])
def test_16_bit_factors_are_summed_in_float32(device, name, rng):
    pattern = PATTERNS[name](rng).astype(np.float32)
    left, right = (torch.ones(n, 300, dtype=torch.bfloat16) for n in pattern.shape)
    values = sk.sddmm(sk.Operator(pattern, device, layout="bsr"), left, right).values
    assert values.dtype == torch.bfloat16
    assert (values == 300).all()  # A sum in bfloat16 stalls at 256.


@pytest.mark.parametrize(
    ("left", "right", "error", "message"),
    [
        (np.ones((3, 4)), np.ones((3, 4)), ValueError, r"left of shape \(2, k\)"),
        (np.ones((2, 4)), np.ones((3, 5)), ValueError, r"\(2, 4\) and right \(3, 5\)"),
        (np.ones((1, 2, 4)), np.ones((3, 4)), ValueError, "Only tensors"),
        (torch.ones(2), torch.ones(3), ValueError, "dimension mismatch"),
        (torch.ones(2, 2, 4), torch.ones(3, 3, 4), ValueError, "do not broadcast"),
        (torch.ones(2, 4), np.ones((3, 4)), TypeError, "as_tensor"),
        (torch.ones(2, 4).long(), torch.ones(3, 4).long(), TypeError, "floating-point"),
    ],
)
def test_bad_arguments_are_named(left, right, error, message):
    with pytest.raises(error, match=message):
        sk.sddmm(sk.from_dense(np.ones((2, 3))), left, right)


def test_trainium_asks_for_blocks():
    op = sk.from_dense(np.eye(2, dtype=np.float32)).to("neuron-emu", layout="csr")
    with pytest.raises(ValueError, match="layout='bsr'"):
        sk.sddmm(op, torch.ones(2, 1), torch.ones(2, 1))
