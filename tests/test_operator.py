import numpy as np
import pytest
import scipy.sparse.linalg as sl
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from tests.helpers import assert_product, draw, laplacian, with_blocks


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
