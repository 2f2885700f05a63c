"""`A.to("neuron-emu")` as a user meets it: kinds of array, types, and where results live."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsekit as sk
from sparsekit.kernels import get_backend
from sparsekit.kernels.interchange import BFLOAT16
from sparsekit.kernels.trainium import emulator
from tests.kernels.trainium.matrices import integers, with_row_lengths

assert_equal = np.testing.assert_array_equal


@pytest.fixture
def S(rng):
    return with_row_lengths(rng, rng.integers(0, 9, 130), 141)


@pytest.fixture
def x(rng):
    return integers(rng, 141, 2)


def test_float64_needs_a_dtype(S, x):
    A = sk.from_scipy(S.astype(float))
    with pytest.raises(TypeError, match="dtype="):
        A.to("neuron-emu")
    op = A.to("neuron-emu", dtype="float32")
    assert_equal(op @ x, S @ x, strict=True)
    with pytest.raises(TypeError, match="operand is float64"):
        op @ x.astype(float)


@pytest.mark.parametrize("layout", ["csr", "bsr"])
def test_any_shape_takes_either_layout(S, x, layout):
    op = sk.from_scipy(S).to("neuron-emu:2", layout=layout)
    assert (op.device, op.layout, op.T.layout) == ("neuron-emu:2", layout, layout)
    assert type(op @ x) is np.ndarray
    assert_equal(op.T @ (op @ x), S.T @ (S @ x))


@pytest.mark.parametrize("spelling", ["bfloat16", BFLOAT16, torch.bfloat16], ids=range(3))
def test_bfloat16(S, x, spelling):
    op = sk.from_scipy(S.astype(float)).to("neuron-emu", dtype=spelling)
    assert op.dtype == op.values.dtype == op.T.dtype == BFLOAT16
    assert_equal(op @ x, S @ x, strict=True)
    assert_equal(op @ x.astype(BFLOAT16), (S @ x).astype(BFLOAT16), strict=True)

    tensor, expected = (torch.from_numpy(a).bfloat16() for a in (x, S @ x))
    torch.testing.assert_close(op @ tensor, expected, rtol=0, atol=0)
    torch.testing.assert_close(tensor.T @ op.T, expected.T, rtol=0, atol=0)

    negated = op.with_values(-op.values)
    assert negated.dtype == BFLOAT16
    assert_equal(negated @ x, -S @ x)


def test_an_operand_on_the_core_gives_a_result_there(S, x):
    backend, op = get_backend("neuron-emu:1"), sk.from_scipy(S).to("neuron-emu:1")
    y = op @ backend.to_device(x)
    assert y.device == "neuron-emu:1"
    assert sk.spmm(op, x, alpha=2, beta=1, out=y) is y
    assert_equal(backend.to_host(y), 3 * (S @ x))
    with pytest.raises(ValueError, match="one core"):
        op.T @ get_backend("neuron-emu:0").to_device(backend.to_host(y))


def test_nothing_is_narrowed_or_dropped_without_a_word(S, x):
    op, tensor = sk.from_scipy(S).to("neuron-emu"), torch.from_numpy(x).bfloat16()
    out = torch.empty(130, 2)
    assert_equal(sk.spmm(op, tensor, out=out), S @ x)
    with pytest.raises(TypeError, match="cannot hold the float32 result"):
        sk.spmm(op, tensor, out=out.bfloat16())
    with pytest.raises(ValueError, match=r"out has shape \(2, 130\)"):
        sk.spmm(op, tensor, out=out.T)
    with pytest.raises(ValueError, match="dimension mismatch"):
        op @ tensor[1:]
    with pytest.raises(ValueError, match="no out for it to scale"):
        sk.spmm(op, tensor, beta=1)
    assert (op @ tensor.requires_grad_()).requires_grad


def test_a_product_reads_the_resident_matrix_once(S, x):
    op = sk.from_scipy(S).to("neuron-emu", layout="csr")
    with emulator.profile() as counts:
        op @ x
    moved = [core.dma_bytes for launch in counts.records for core in launch.cores]
    assert sum(each["indices"] + each["values"] for each in moved) == op.nbytes


def test_choosing_blocks_leaves_the_same_rows_finite(rng):
    S = scipy.sparse.random_array((1000, 1000), density=0.4, dtype=np.float32, rng=rng)
    op, x = sk.from_scipy(S).to("neuron-emu"), np.ones(1000, np.float32)
    x[3] = np.inf
    assert op.layout == "bsr"
    np.testing.assert_allclose(op @ x, S @ x, rtol=1e-5)
    np.testing.assert_allclose(x @ op, x @ S, rtol=1e-5)


@pytest.mark.parametrize("layout", ["csr", "bsr"])
def test_it_can_be_copied_and_pickled(S, x, layout):
    op = sk.from_scipy(S).to("neuron-emu:1", dtype="bfloat16", layout=layout)
    for twin in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert repr(twin) == repr(op)
        assert_equal(twin @ x, S @ x, strict=True)
