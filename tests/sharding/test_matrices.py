"""Sharded products, gradients and solves on every device, against SciPy and dense torch."""

import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import sparsekit as sk
from sparsekit.kernels import get_backend
from sparsekit.kernels.trainium import emulator
from tests.helpers import (
    DEVICES,
    HAS_GPU,
    assert_product,
    draw,
    laplacian,
    relative_residual,
    several,
    with_blocks,
    with_row_lengths,
)

policies = pytest.mark.parametrize("policy", ["row_wise", "column_wise"])
devices = pytest.mark.parametrize("device", DEVICES)


def tensor(device, array):
    return torch.from_numpy(array).to("cuda" if device == "cuda" and HAS_GPU else "cpu")


def awkward(rng, kind, dtype):
    if kind == "bsr":
        return with_blocks(rng, (7, 5), (2, 3), dtype)
    # One row and one column are so heavy that no runs of them balance.
    A = with_row_lengths(rng, [2] * 5 + [40] + [0] * 3 + [2] * 37, 30, dtype)
    A.indices[::3] = 4
    return A.asformat(kind)


@policies
@pytest.mark.parametrize(
    ("device", "kind"), [*itertools.product(DEVICES, ["csr", "bsr"]), ("cpu", "coo")]
)
def test_a_product_is_scipys(rng, device, policy, kind):
    dtype = DEVICES[device][-1]
    A = awkward(rng, kind, dtype)
    S, B = sk.shard(A, several(device, 3), policy), draw(rng, (A.shape[1], 3), dtype)
    assert_product(S @ B, A, B)
    assert_product(S @ B[:, 0], A, B[:, 0])
    on_device = S @ tensor(device, B)
    assert on_device.device == tensor(device, B).device
    assert_product(on_device.numpy(force=True), A, B)
    assert_product(S.H @ (C := S @ B), A.conj().T, C)

    axis = policy == "column_wise"
    assert [shard.device for shard in S.shards] == [get_backend(d).name for d in several(device, 3)]
    for shard in S.shards:
        own = A.toarray()[(slice(None),) * axis + (shard.lines,)]
        assert shard.shape == own.shape
        assert shard.seconds > 0
    assert sum(shard.nnz for shard in S.shards) == S.nnz
    np.testing.assert_array_equal(S.values, A.data)
    assert_product(S.with_values(2 * A.data[::-1]) @ B, A._with_data(2 * A.data[::-1]), B)


@devices
@policies
def test_scaling_and_out(rng, device, policy):
    dtype = DEVICES[device][-1]
    A, B, C = awkward(rng, "csr", dtype), draw(rng, (30, 2), dtype), draw(rng, (46, 2), dtype)
    S = sk.shard(A, several(device, 2), policy)
    for wrap in np.copy, lambda array: tensor(device, array.copy()):
        out = wrap(C)
        assert sk.spmm(S, wrap(B), alpha=2, beta=-0.5, out=out) is out
        np.testing.assert_allclose(out.tolist(), 2 * (A @ B) - C / 2, atol=1e-4)
        out = sk.spmm(S, wrap(B), out=wrap(C * np.nan))
        np.testing.assert_allclose(out.tolist(), A @ B, atol=1e-4)


@devices
@policies
@pytest.mark.parametrize(("shape", "k"), [((2, 2), 2), ((0, 3), 2), ((3, 0), 2), ((3, 3), 0)])
def test_there_may_be_more_devices_than_lines(rng, device, policy, shape, k):
    dtype = DEVICES[device][-1]
    A, B = sp.csr_array(draw(rng, shape, dtype)), draw(rng, (shape[1], k), dtype)
    S = sk.shard(A, several(device, 4), policy)
    assert_product(S @ B, A, B)
    assert len(S.shards) == 4
    assert max(shard.shape[policy == "column_wise"] for shard in S.shards) <= 1


@devices
@policies
def test_pieces_stay_on_their_devices_between_products(rng, device, policy):
    dtype = DEVICES[device][-1]
    A, B = awkward(rng, "csr", dtype), draw(rng, (30, 2), dtype)
    S = sk.shard(A, several(device, 3), policy)
    placed = S.place(B)
    assert S.place(placed) is placed
    np.testing.assert_array_equal(S.gather(placed), B)
    assert not np.shares_memory(S.gather(placed), B)
    product = S.spmm(placed)
    assert_product(S.gather(product), A, B)
    # The transpose by columns takes the rows where they are; a sum has to be made first.
    assert (S.T.place(product) is product) == (policy == "row_wise")
    np.testing.assert_allclose(S.gather(S.T.spmm(product)), A.T @ (A @ B), rtol=1e-4, atol=1e-4)


@policies
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_pieces_from_a_narrower_matrix_are_promoted(rng, policy, dtype):
    A, x = sp.csr_array(draw(rng, (9, 9), dtype)), draw(rng, 9, "f")
    S, narrow = sk.shard(A, ["cpu"] * 2, policy), sp.eye_array(9, dtype="f")
    for other in sk.shard(narrow, ["cpu"] * 2, policy), sk.shard(narrow, "neuron-emu"):
        product = S.gather(S.spmm(other.place(x)))
        assert product.dtype == dtype
        assert_product(product, A, x)


@policies
def test_the_cpu_takes_a_bfloat16_operand_as_an_operator_does(policy):
    A, x = laplacian(5, dtype="f"), torch.arange(5).bfloat16()
    S = sk.shard(A, ["cpu"] * 2, policy)
    torch.testing.assert_close(S @ x, sk.Operator(A) @ x)
    torch.testing.assert_close(S.gather(S.spmm(x)), sk.Operator(A) @ x)


@policies
def test_pieces_take_a_type_that_the_next_device_has(policy):
    A, x = laplacian(5).astype(np.int8), np.arange(5, dtype=np.int8)
    whole = sk.shard(A, ["cpu"] * 2, policy)
    narrow = sk.shard(A, "neuron-emu", policy, dtype="bfloat16")
    np.testing.assert_array_equal(narrow.gather(narrow.spmm(whole.spmm(x))), A @ (A @ x))
    product = whole.gather(whole.spmm(narrow.spmm(torch.from_numpy(x).bfloat16())))
    torch.testing.assert_close(product, torch.from_numpy(A @ (A @ x)).float())


@policies
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_a_gradient_comes_back_through_a_device_that_lacks_its_type(rng, policy, dtype):
    A, B = draw(rng, (6, 5), "f"), draw(rng, (4, 6), dtype)
    first = sk.shard(sp.csr_array(A), "neuron-emu", policy)
    second = sk.shard(sp.csr_array(B), ["cpu"] * 2, policy)
    x = torch.from_numpy(draw(rng, 5, "f")).requires_grad_()
    product = second.gather(second.spmm(first.spmm(x)))
    dense = torch.from_numpy(B @ A) @ x.to(product.dtype)
    ours, theirs = (torch.autograd.grad(y.abs().sum(), x) for y in (product, dense))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("elsewhere", ["cpu", "neuron-emu:1"])
def test_a_result_comes_back_to_the_device_that_the_operand_lay_on(elsewhere):
    A, x = laplacian(5, dtype="f"), np.arange(5, dtype="f")
    first, second = sk.shard(A, "neuron-emu"), sk.shard(A, [elsewhere] * 2)
    resident = get_backend("neuron-emu:0").to_device(x)
    product = second.gather(second.spmm(first.spmm(resident)))
    assert product.device == resident.device
    np.testing.assert_array_equal(np.asarray(product), A @ (A @ x))


@policies
def test_each_core_is_launched_once_and_none_is_waited_for(rng, policy):
    A, B = sp.bsr_array(draw(rng, (512, 512), "f"), blocksize=(128, 128)), draw(rng, (512, 4), "f")
    S = sk.shard(A, "neuron-emu", policy, layout="bsr")
    placed, kind = S.place(B), type(get_backend("neuron-emu"))
    with emulator.profile() as counts, mock.patch.object(kind, "to_host", None):
        product = S.spmm(placed)
    assert [record.device for record in counts.records] == sk.devices("neuron-emu")
    assert [array.device for array in product.arrays] == sk.devices("neuron-emu")
    estimates = [each.estimated_seconds for each in counts.by_device().values()]
    assert [shard.seconds for shard in S.shards] == estimates
    assert_product(S.gather(product), A, B)


def test_each_of_four_cores_does_little_over_a_quarter(rng):
    kept = np.add.outer(np.arange(64), np.arange(4)) % 2 == 0
    A = sp.kron(kept, draw(rng, (128, 128), "f"), format="bsr").astype("f")
    A.eliminate_zeros()
    B, profiles = draw(rng, (512, 32), "f"), []
    for S in sk.shard(A, "neuron-emu:0", layout="bsr"), sk.shard(A, "neuron-emu", layout="bsr"):
        with emulator.profile() as counts:
            S @ B
        profiles += counts.by_device().values()
    whole, *cores = profiles
    assert len(cores) == 4
    assert all(core.instructions <= 0.3 * whole.instructions for core in cores)
    assert all(core.dma_bytes <= 0.3 * whole.dma_bytes for core in cores)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "cpu"])
@policies
def test_bfloat16_stays_bfloat16(rng, device, policy):
    A = sp.csr_array(rng.integers(-2, 3, (20, 24)).astype("f"))
    B = rng.integers(-2, 3, (24, 2)).astype("f")
    S = sk.shard(A, several(device, 3), policy, dtype=torch.bfloat16)
    for operand in torch.from_numpy(B), tensor(device, B):
        product = S @ operand.bfloat16()
        assert (product.dtype, product.device) == (torch.bfloat16, operand.device)
        np.testing.assert_array_equal(product.float().cpu(), A @ B)


@pytest.mark.parametrize("device", [device for device in DEVICES if device != "cpu"])
def test_terms_in_bfloat16_are_not_rounded_before_they_cancel(device):
    A = sp.csr_array([[256, 1, -256, 0.25]], dtype="f")
    S = sk.shard(A, several(device, 2), "column_wise", dtype="bfloat16")
    x, values = (tensor(device, array).bfloat16() for array in (np.ones(4), A.data))
    for product in S @ x, sk.spmv(S, x, out=x[:1].clone()), S.with_values(values) @ x:
        assert (product.dtype, product.item()) == (torch.bfloat16, 1.25)


@devices
@policies
@pytest.mark.parametrize("kind", ["csr", "bsr"])
def test_gradients_are_those_of_the_dense_product(rng, device, policy, kind):
    dtype = DEVICES[device][-1]
    A = awkward(rng, kind, dtype)
    layout = "bsr" if device == "neuron-emu" else "auto"  # It samples in blocks only.
    S = sk.shard(A, several(device, 3), policy, layout=layout)
    B, G = (draw(rng, (2, length, 3), dtype) for length in A.shape[::-1])
    values, operand = (tensor(device, array).requires_grad_() for array in (A.data, B))
    product = sk.spmm(S.with_values(values), operand)
    product.backward(tensor(device, G))
    places = A._with_data(np.arange(A.data.size).reshape(A.data.shape)).tocoo()
    samples = np.empty(A.data.size, dtype)
    samples[places.data] = (G @ B.conj().mT).sum(0)[places.coords]
    for got, wanted in [
        (product, A.toarray() @ B),
        (operand.grad, A.toarray().conj().T @ G),
        (values.grad.ravel(), samples),
    ]:
        np.testing.assert_allclose(got.numpy(force=True), wanted, atol=1e-4)


@devices
def test_gradients_pass_through_pieces(rng, device):
    dtype = DEVICES[device][-1]
    A, B, G = awkward(rng, "csr", dtype), draw(rng, 30, dtype), draw(rng, 30, dtype)
    S, operand = sk.shard(A, several(device, 2)), tensor(device, B).requires_grad_()
    S.gather(S.T.spmm(S.spmm(S.place(operand)))).backward(tensor(device, G))
    np.testing.assert_allclose(operand.grad.cpu(), (A.T @ A).conj().T @ G, rtol=1e-4, atol=1e-4)


def test_a_shard_with_no_blocks_keeps_the_layout_that_gradients_need():
    A = sp.bsr_array((np.ones((1, 128, 128), "f"), [0], [0, 1, 1]), (256, 128))
    assert sk.shard(A, "neuron-emu").layout == sk.Operator(A, "neuron-emu").layout == "bsr"


def test_a_step_without_gradients_cuts_pieces_off():
    S, x = sk.shard(laplacian(4), ["cpu"] * 2), torch.ones(4, dtype=torch.float64)
    early = S.spmm(x)
    placed = S.place(x.requires_grad_())
    with torch.no_grad():
        unseen = S.spmm(placed)
    for pieces in early, unseen, S.spmm(early), S.spmm(unseen):
        assert not S.gather(pieces).requires_grad


@devices
@policies
def test_a_solve_multiplies_by_the_shards(rng, device, policy):
    side, shift = (60, 0) if device == "cuda" and HAS_GPU else (5, 30)
    A, b = laplacian(side, side) + shift * sp.eye_array(side**2), draw(rng, side**2)
    # In single precision, so that for b in double it has to be packed again, or refined.
    S = sk.shard(A, several(device, 3), policy, dtype="float32")
    for method in ["cg", "bicgstab"][: 1 + (device != "cuda" or HAS_GPU)]:
        kind = type(S._packed)
        with mock.patch.object(kind, "apply", autospec=True, side_effect=kind.apply) as spy:
            result = sk.solve(S, b, method=method, preconditioner="jacobi")
        assert spy.call_count >= min(result.iterations, 4)
        assert relative_residual(A, result.x, b) < 1e-8


def test_a_solve_is_differentiable(rng):
    A = laplacian(6) + sp.eye_array(6, k=1) / 2
    S = sk.shard(A, ["cpu"] * 3)
    inputs = [torch.from_numpy(array).requires_grad_() for array in (A.data, draw(rng, 6))]
    options = {"method": "gmres", "preconditioner": None, "rtol": 1e-13}
    assert torch.autograd.gradcheck(lambda a, b: sk.solve(S.with_values(a), b, **options).x, inputs)


def test_it_is_a_snapshot_that_pickles(rng):
    A, x = awkward(rng, "csr", float), draw(rng, 30)
    S, before = sk.shard(A, ["cpu"] * 3), A.copy()
    A.data[:], A.indices[:] = 0, 0
    [scattered, *_] = (each.lines for each in S.shards if isinstance(each.lines, np.ndarray))
    scattered[:] = 0
    assert_product(S @ x, before, x)
    assert_product(pickle.loads(pickle.dumps(S)) @ x, before, x)
    assert (S.to_scipy() != before).nnz == 0


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda A: sk.shard(A, []), ValueError, "one or more devices"),
        (lambda A: sk.shard(A, ["cpu", "neuron-emu"]), ValueError, "of one kind"),
        (lambda A: sk.shard(A, 4), ValueError, "not a device"),
        (lambda A: sk.shard(A, "cpu", "head_wise"), ValueError, "policy is 'head_wise'"),
        (lambda A: sk.shard(A, "cpu", columns=8), ValueError, "guide devices='auto'"),
        (lambda A: sk.shard(A, "auto", columns=0), ValueError, "columns is 0"),
        (lambda A: sk.shard(A.toarray(), "cpu"), TypeError, "expected a sparse matrix"),
        (lambda A: sk.shard(A, "neuron-emu"), TypeError, "Pass dtype='float32'"),
        (lambda A: sk.shard(A, "neuron-emu", dtype="f") @ np.ones(4), TypeError, "float64"),
        (lambda A: sk.shard(A, "cpu").place(np.ones(5)), ValueError, "B has shape"),
        (lambda A: sk.shard(A, "cpu") @ np.ones(5), ValueError, "x has shape"),
        (lambda A: sk.shard(A, "cpu").gather(np.ones(4)), TypeError, "what spmm or place returned"),
        (lambda A: (S := sk.shard(A, "cpu")) @ S.place(np.ones(4)), TypeError, "S.spmm"),
        (lambda A: (S := sk.shard(A[:3], "cpu")).spmm(S.spmm(np.ones(4))), ValueError, "mismatch"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call(laplacian(4))


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_gradient_goes_back_through_pieces_on_the_cpu_and_cuda(rng):
    A = laplacian(5, 4)
    first, second = sk.shard(A, several("cuda", 2)), sk.shard(A, ["cpu"] * 2)
    x = torch.from_numpy(draw(rng, 20)).cuda().requires_grad_()
    second.gather(second.spmm(first.spmm(x))).sum().backward()
    np.testing.assert_allclose(x.grad.cpu(), A @ A @ np.ones(20), atol=1e-13)
