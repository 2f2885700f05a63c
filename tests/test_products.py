import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparsekit as sk
from tests.helpers import assert_product, draw, laplacian, with_blocks, with_row_lengths

FORMATS = ["csr", "csc", "coo", "bsr"]
every_format = pytest.mark.parametrize("format", FORMATS)
ORDERS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=0)[::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}


def make(rng, format, grid=(20, 15), dtype=np.float64):
    """A 3m × 2n SciPy matrix with duplicates, unsorted indices and empty rows."""
    if format == "bsr":
        return with_blocks(rng, grid, (3, 2), dtype)
    rows, columns = 3 * grid[0], 2 * grid[1]
    if format == "csc":
        return with_row_lengths(rng, rng.integers(20, size=columns), rows, dtype).T
    return with_row_lengths(rng, rng.integers(20, size=rows), columns, dtype).asformat(format)


@given(
    format=st.sampled_from(FORMATS),
    grid=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    columns=st.sampled_from([(), (1,), (2,), (37,), (70,)]),
    dtype=st.sampled_from([np.float64, np.complex64]),
    order=st.sampled_from(list(ORDERS)),
    seed=st.integers(0, 1000),
)
def test_products_on_both_sides_agree_with_scipy(format, grid, columns, dtype, order, seed):
    rng = np.random.default_rng(seed)
    S = make(rng, format, grid, dtype)
    A = sk.from_scipy(S)
    x, y = (ORDERS[order](draw(rng, (n, *columns), dtype)) for n in S.shape[::-1])
    assert (A @ x).dtype == dtype
    assert_product(A @ x, S, x)
    assert_product(A.T @ y, S.T, y)
    assert_product((y.T @ A).T, S.T, y)


@every_format
@pytest.mark.parametrize("columns", [(), (40,)], ids=str)
def test_threaded_products(format, columns, rng):
    S = make(rng, format, (9000, 7000))
    x = draw(rng, (S.shape[1], *columns))
    assert_product(sk.from_scipy(S) @ x, S, x)


@pytest.mark.parametrize(("rows", "longest"), [(27_000, 20), (3001, 90), (7, 90), (3001, 1500)])
def test_csr_times_a_vector_sums_in_scipys_order(rows, longest, rng):
    S = with_row_lengths(rng, rng.integers(longest, size=rows), 14_000)
    x = draw(rng, S.shape[1])
    in_order = [sum((S.data[a:b] * x[S.indices[a:b]]).cumsum()[-1:]) for a, b in _rows(S)]
    assert_array_equal(sk.from_scipy(S) @ x, in_order)


def _rows(S):
    return zip(S.indptr[:-1], S.indptr[1:], strict=True)


@every_format
@pytest.mark.parametrize(
    ("stored", "operand"),
    ["fd", "df", "dD", "Ff", "ld", "bb", "??", "il", "gd", "be"],
)
def test_mixed_types_follow_scipy(format, stored, operand, rng):
    S = make(rng, format)
    S = S._with_data((3 * S.data).astype(stored))
    for columns in (), (2,):
        x = (3 * draw(rng, (S.shape[1], *columns))).astype(operand)
        expected = S @ x
        for A in sk.from_scipy(S), sk.from_scipy(S).to("cpu"):
            assert (A @ x).dtype == expected.dtype
            tolerance = 1e-4 if expected.dtype.char in "fF" else 1e-12
            assert_allclose(A @ x, expected, atol=tolerance)


@pytest.mark.parametrize("format", ["csr", "csc", "bsr"])
@pytest.mark.parametrize("index_dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_any_index_width_and_read_only_arrays(format, index_dtype, rng):
    S = make(rng, format, (3, 4))
    A, x = sk.from_scipy(S, copy=True), draw(rng, S.shape[1])
    A.indices, A.indptr = A.indices.astype(index_dtype), A.indptr.astype(index_dtype)
    for array in A.data, A.indices, A.indptr, x:
        array.flags.writeable = False
    assert_product(A @ x, S, x)
    assert_product(A.to("cpu") @ x, S, x)


@every_format
@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (1, 1), (1, 3)], ids=str)
def test_degenerate_shapes(format, shape):
    A = sk.from_dense(np.ones(shape), format)
    for columns in (), (0,), (2,):
        x = np.ones((shape[1], *columns))
        assert_array_equal(A @ x, np.ones(shape) @ x, strict=True)


@every_format
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
@pytest.mark.parametrize("columns", [(), (37,)], ids=str)
def test_nan_and_infinity_spread_as_in_scipy(format, dtype, columns, rng):
    S = make(rng, format, dtype=dtype)
    S.data.flat[[3, 40]] = np.inf, np.nan
    x = draw(rng, (S.shape[1], *columns), dtype)
    x.flat[[0, 7, -1]] = np.inf, np.nan, -np.inf
    # SciPy's COO product with a matrix skips stored zeros, unlike its other products.
    expected = np.stack([S @ column for column in x.T], 1) if columns else S @ x
    result = sk.from_scipy(S) @ x
    for part in np.real, np.imag:
        assert_allclose(part(result), part(expected), atol=1e-4)


@every_format
@pytest.mark.parametrize("order", ["C", "F", "strided"])
@pytest.mark.parametrize("columns", [(), (37,)], ids=str)
def test_alpha_beta_and_out(format, order, columns, rng):
    S = make(rng, format)
    x, y = (draw(rng, (n, *columns)) for n in S.shape[::-1])
    product = sk.spmm if columns else sk.spmv
    out = ORDERS[order](y.copy())
    assert product(S, x, alpha=2, beta=-0.5, out=out) is out
    assert_allclose(out, 2 * (S @ x) - 0.5 * y, atol=1e-12)
    out[...] = np.nan
    assert_allclose(product(S, x, out=out), S @ x, atol=1e-12)
    assert_allclose(product(S, x, alpha=1j), 1j * (S @ x), atol=1e-12)


def test_out_may_be_the_operand(rng):
    S, x = laplacian(300, 300), draw(rng, 90_000)
    for A in S, sk.from_scipy(S).to("cpu"):
        y = x.copy()
        assert_allclose(sk.spmv(A, y, beta=1, out=y), S @ x + x, atol=1e-12)


def test_a_numpy_scalar_does_not_widen_single_precision():
    A = sk.from_dense(np.eye(2, dtype=np.float32))
    assert sk.spmv(A, np.ones(2, np.float32), alpha=np.float64(2)).dtype == np.float32


def test_tensors_in_give_tensors_out(rng):
    S = make(rng, "csr")
    A, x, y = sk.from_scipy(S), draw(rng, (S.shape[1], 2)), draw(rng, (2, S.shape[0]))
    X, Y = torch.from_numpy(x), torch.from_numpy(y)
    for result in A @ X, A.to("cpu") @ X, sk.spmm(A.to_torch(), X):
        torch.testing.assert_close(result, torch.from_numpy(S @ x))
    for result in Y @ A, Y @ A.to("cpu"):
        torch.testing.assert_close(result, torch.from_numpy(y @ S))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, r"\(2, 3\).*\(4,\)"),
        ({"x": np.ones((3, 1))}, ValueError, "spmm"),
        ({"x": ["a", "b", "c"]}, TypeError, "numbers"),
        ({"A": np.ones((2, 3))}, TypeError, "from_dense"),
        ({"beta": 1}, ValueError, "out="),
        ({"alpha": [1, 2]}, ValueError, "single number"),
        ({"out": np.ones(3)}, ValueError, r"expected \(2,\)"),
        ({"out": np.ones(2, np.float32)}, TypeError, "cannot hold"),
        ({"out": [0.0, 0.0]}, TypeError, "list"),
        ({"out": np.broadcast_to(1.0, 2)}, ValueError, "read-only"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sk.spmv(**{"A": sk.from_dense(np.ones((2, 3))), "x": np.ones(3), **options})


@every_format
@pytest.mark.parametrize("grid", [(20, 15), (9000, 7000)], ids=["small", "threaded"])
@pytest.mark.parametrize("damage", ["index", "negative", "pointer", "length"])
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_arrays_damaged_after_construction_raise_and_do_not_crash(format, grid, damage, dtype, rng):
    A = sk.from_scipy(make(rng, format, grid, dtype))
    indices, others = A.coords if format == "coo" else (A.indices, A.indptr)
    if damage == "length":
        A.data = A.data[:5]
    else:
        array = others if damage == "pointer" else indices
        array[len(array) // 2] = -(2**30) if damage == "negative" else 2**30
    x, out = np.ones(A.shape[1], dtype), np.full(A.shape[0], 7, dtype)
    for call in (
        lambda: A @ x,
        lambda: A @ np.ones((A.shape[1], 40), dtype),
        lambda: np.ones(A.shape[0], dtype) @ A,
        lambda: sk.spmv(A, x, out=out),
        lambda: A.to("cpu"),
        A.to_torch,
    ):
        with pytest.raises(ValueError, match=r"ind|coords|same length"):
            call()
    assert np.all(out == 7)


@pytest.mark.parametrize("name", ["indices", "indptr"])
@pytest.mark.parametrize("wrong", [-(2**30), 2**30])
def test_damage_anywhere_in_long_rows_is_found(name, wrong, rng):
    S = with_row_lengths(rng, [22, 17, 19, 30, 16], 40)
    for at in range(len(getattr(S, name))):
        A = sk.from_scipy(S, copy=True)
        getattr(A, name)[at] = wrong
        with pytest.raises(ValueError, match=name):
            A @ np.ones(40)


def test_edits_show_in_the_next_product():
    A = sk.from_dense([[1.0, 0.0], [0.0, 2.0]])
    assert_array_equal(A @ np.ones(2), [1, 2])
    A.data *= 3
    with pytest.warns(sp.SparseEfficiencyWarning):
        A[0, 1] = 10
    assert_array_equal(A @ np.ones(2), [13, 6])


def test_collection_matrices(data_dir, rng):
    paths = sorted((data_dir / "matrices").glob("*.mtx.gz"))
    assert len(paths) == 28
    for path in paths:
        S = scipy.io.mmread(path, spmatrix=False).tocsr()
        for A in sk.from_scipy(S), sk.from_scipy(S).to("cpu"):
            for columns in (), (37,):
                x, y = (draw(rng, (n, *columns)) for n in S.shape[::-1])
                assert_product(A @ x, S, x)
                assert_product(A.T @ y, S.T, y)


@pytest.mark.parametrize("name", ["data", "indices", "indptr", "x"])
def test_a_vector_product_takes_strided_and_unaligned_arrays(name, rng):
    S = sp.random_array((30, 20), density=0.3, format="csr", rng=rng)
    A, x = sk.from_scipy(S, copy=True), rng.random(20)
    array = x if name == "x" else getattr(A, name)
    unaligned = np.ndarray(array.shape, array.dtype, b"\0" + array.tobytes(), 1)
    for awkward in array.repeat(2)[::2], unaligned, array.astype(array.dtype.newbyteorder()):
        if name != "x":
            setattr(A, name, awkward)
        assert np.allclose(A @ (awkward if name == "x" else x), S.toarray() @ x, rtol=1e-14)


@pytest.mark.parametrize("columns", [2, 40], ids=["out is saved", "A is checked"])
def test_a_bad_last_index_leaves_out_as_it_was(columns, rng):
    A = sk.from_scipy(with_row_lengths(rng, [9] * 20, 30))
    A.indices[-1] = 30
    before = rng.random((20, columns))
    for out in before.copy("C"), before.copy("F"):
        with pytest.raises(ValueError, match=r"indices\[179\]"):
            sk.spmm(A, np.ones((30, columns)), beta=2, out=out)
        assert_array_equal(out, before)
