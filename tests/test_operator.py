import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg as sl
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from tests.helpers import DEVICES, assert_product, draw, laplacian, with_blocks


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize(
    "options",
    [{}, {"layout": "csr"}, {"layout": "bsr"}, {"blocksize": (2, 3)}],
    ids=str,
)
def test_values_keep_the_sources_order_through_any_layout(format, options, rng):
    S = with_blocks(rng, (200, 90), (3, 2), np.complex64).asformat(format)
    op = sk.from_scipy(S).to("cpu", **options)
    if options:
        assert op.layout == options.get("layout", "bsr")
    assert (op.shape, op.dtype, op.device, op.nnz) == (S.shape, S.dtype, "cpu", S.nnz)
    assert_array_equal(op.values, S.data, strict=True)
    assert_array_equal(op.T.values, S.data)
    assert_array_equal(op.H.values, S.data.conj())
    changed = S._with_data(draw(rng, S.data.shape, S.dtype))
    x, y = (draw(rng, n, S.dtype) for n in S.shape[::-1])
    assert_product(op.with_values(changed.data) @ x, changed, x)
    assert_product(op.with_values(changed.data).T @ y, changed.T, y)
    assert_product(op.T.with_values(changed.data) @ y, changed.T, y)
    assert_product(op.T.T @ x, S, x)
    assert_product(y @ op, S.T, y)


@pytest.mark.parametrize("format", ["csr", "bsr"])
@pytest.mark.parametrize("size", [3, 60])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_an_operator_is_a_snapshot(format, size, dtype):
    S = laplacian(size, size, dtype=dtype).asformat(format)
    A, x = sk.from_scipy(S, copy=True), np.arange(size * size, dtype=float)
    values = S.data.copy()
    operators = A.to("cpu"), A.to("cpu").with_values(values)
    for array in A.data, A.indices, A.indptr, values, operators[0].to_scipy().data:
        array[:] = 0
    for op in operators:
        assert_array_equal(op @ x, S @ x)
    with pytest.raises(ValueError, match="read-only"):
        op.values[0] = 1


def test_the_adjoint_conjugates():
    op = ((2 + 1j) * sk.from_dense([[1, 2j], [0, 3]])).to("cpu")
    assert_allclose(op.H @ np.array([1, 1j]), [2 - 1j, 1 + 2j])
    assert_allclose(sl.aslinearoperator(op).H @ np.array([1, 1j]), [2 - 1j, 1 + 2j])


def test_types_change_only_on_request():
    A = sk.from_dense([[0.1, 0.0], [0.0, 0.2]])
    op = A.to("cpu", dtype=np.float32)
    assert (op @ np.ones(2, np.float32)).dtype == np.float32
    assert_array_equal(op.with_values(A.data).values, A.data, strict=True)
    with pytest.raises(TypeError, match="cannot represent"):
        (1j * A).to("cpu", dtype=float)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "int8"), (1e300, "float32"), (-1e39, "complex64"), (1e39j, "complex64")],
)
def test_a_value_that_the_type_cannot_hold_is_refused(value, dtype):
    with pytest.raises(ValueError, match=f"overflows {dtype}"):
        sk.from_dense([[1, value]]).to("cpu", dtype=dtype)


def test_narrowing_keeps_what_fits():
    assert sk.from_dense([[-128, 127]]).to("cpu", dtype="int8").values.tolist() == [-128, 127]
    assert sk.from_dense([[np.inf, 0.5]]).to("cpu", dtype="f").values.tolist() == [np.inf, 0.5]


@pytest.mark.parametrize("dtype", ["float16", object, str, np.dtype(float).newbyteorder()])
def test_a_type_that_cannot_be_multiplied_in_is_refused_at_once(dtype):
    with pytest.raises(TypeError, match="expected float32"):
        sk.from_dense([[1.0]]).to("cpu", dtype=dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A: A.to("tpu"), "'cpu'"),
        (lambda A: A.to("cpu:1"), "all cores"),
        (lambda A: A.to("cpu", layout="ell"), "layout"),
        (lambda A: A.to("cpu", layout="csr", blocksize=2), "layout='bsr'"),
        (lambda A: A.to("cpu", blocksize=2), "does not divide"),
        (lambda A: A.to("cpu").with_values([1.0]), r"expected \(6,\)"),
        (lambda A: np.ones(3) @ A.to("cpu"), r"\(k, 2\)"),
        (lambda A: A[0].to("cpu"), "2-D"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(sk.from_dense(np.ones((2, 3))))


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("format", "blocksize"), [("csc", None), ("bsr", None), ("coo", (2, 3))])
def test_multiples_diagonals_and_moves_of_every_view(as_tensor, format, blocksize, rng):
    S = with_blocks(rng, (8, 9), (3, 2), np.complex128, per_row=6).asformat(format)
    op, D = sk.from_scipy(S).to("cpu", blocksize=blocksize), S.toarray()
    op = op.with_values(torch.tensor(S.data)) if as_tensor else op
    for view, dense in (op, D), (op.T, D.T), (op.H, D.conj().T), (op.H.T, D.conj()):
        for result, expected in [
            (view, dense),
            (-view, -dense),
            ((2 + 1j) * view, (2 + 1j) * dense),
            (np.float64(3) * view / 4, 0.75 * dense),
            (pickle.loads(pickle.dumps((view * 1j).to("cpu"))).H, -1j * dense.conj().T),
        ]:
            assert type(result) is sk.Operator
            assert_allclose(result.to_scipy().toarray(), expected, atol=1e-13)
            diagonal = result.diagonal()
            assert isinstance(diagonal, torch.Tensor) == as_tensor
            assert_allclose(diagonal.tolist(), expected.diagonal(), atol=1e-13)
        assert view.to("cpu").values.tolist() == view.values.tolist()


def test_a_multiple_widens_only_where_it_must():
    A = sk.from_dense([[1, 2]])
    assert (np.float64(2) * A.to("cpu", dtype="f")).dtype == np.float32
    assert_array_equal((0.5 * A.to("cpu")).values, [0.5, 1.0], strict=True)
    assert_allclose((1e-50 * (1e30 * A).to("cpu", dtype="f")).values, [1e-20, 2e-20])


@pytest.mark.parametrize(
    ("dtype", "factor", "widened"),
    [
        ("int8", -1, "int8"),
        ("int8", 2, "int64"),
        ("int8", 300, "int64"),
        ("uint8", -1, "int64"),
        ("int64", 2**62, "float64"),
    ],
)
def test_a_multiple_of_whole_numbers_does_not_wrap_around(dtype, factor, widened):
    op = sk.from_dense(np.array([[100, 3]], dtype)).to("cpu")
    expected = np.array([100 * factor, 3 * factor], widened)
    assert_array_equal((factor * op).values, expected, strict=True)


def test_a_multiple_of_a_tensor_of_whole_numbers_does_not_wrap_around():
    op = sk.from_dense([[1, 1]]).to("cpu").with_values(torch.tensor([100, 3], dtype=torch.int8))
    assert (2 * op @ torch.ones(2)).tolist() == [206]


def test_what_is_derived_from_a_tensor_follows_it_and_has_gradients():
    values = torch.tensor([[2.0, 1.0, 3.0]] * 2, requires_grad=True)
    op = (-2 * sk.from_dense([[1, 0], [1, 1]]).to("cpu").with_values(values)).to("cpu", dtype="d")
    values.data[1] += 1
    assert op.dtype == torch.float64
    assert op.diagonal().tolist() == [[-4, -6], [-6, -8]]
    (op.diagonal().sum() + (op @ torch.tensor([1.0, 10.0])).sum()).backward()
    assert values.grad.tolist() == [[-4, -2, -22]] * 2


@pytest.mark.parametrize("device", [name for name in DEVICES if name != "cpu"])
def test_an_operator_moves_between_devices(device):
    S, x = laplacian(5, 4, dtype=np.float32).tocsc(), np.arange(20, dtype=np.float32)
    moved = sk.from_scipy(S).to("cpu").to(device)
    assert moved.device.startswith(device)
    assert_array_equal(-moved @ x, -S @ x)
    narrow = 0.5 * moved.to(device, dtype="bfloat16")
    assert narrow.dtype.name == narrow.to(device).diagonal().dtype.name == "bfloat16"
    assert_array_equal(narrow.to("cpu", dtype="float32").values, S.data / 2, strict=True)
    with pytest.raises(TypeError, match="expected float32"):
        narrow.to("cpu")


def test_scipy_takes_it_as_one_of_its_own_linear_operators(rng):
    D, x = laplacian(4, 5).toarray() + np.eye(20, k=3), draw(rng, 20)
    op, other = sk.from_dense(D).to("cpu"), sl.aslinearoperator(np.tri(20))
    result = sl.expm_multiply(-0.5 * op, x, traceA=-0.5 * op.diagonal().sum())
    assert_allclose(result, scipy.linalg.expm(-0.5 * D) @ x, atol=1e-13)
    combined = op @ other - other @ op.adjoint() + op**2
    assert_allclose(combined.T @ x, (D @ np.tri(20) - np.tri(20) @ D.T + D @ D).T @ x)
    assert_allclose(op * x, D @ x)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_sharded_operator_stays_sharded(convert):
    S = sk.shard(sk.from_dense([[2.0, 0.0, 1.0], [1.0, 3.0, 0.0]]), ["cpu", "cpu"])
    op = 2 * S.with_values(convert([1.0, 2.0, 3.0, 4.0])).T
    assert (op.policy, [shard.shape for shard in op.shards]) == ("column_wise", [(3, 1)] * 2)
    for product in op.gather(op.spmm([1.0, 10.0])), op @ convert([1.0, 10.0]):
        assert product.tolist() == [62, 80, 4]
    assert type(op.to("cpu")) is sk.Operator
