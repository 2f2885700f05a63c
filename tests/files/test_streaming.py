import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
import torch

import sparsekit as sk
from sparsekit.files._hdf5.arrays import StoredArray
from tests.files.helpers import anndata_file, assert_same, put_anndata, random_matrix, random_values

SMALL = 0.02  # MB: some 300 entries a block


@pytest.fixture(params=["csr", "csc"])
def format(request):
    return request.param


@pytest.fixture
def ragged(rng):
    """With empty rows and columns, and one of each that is longer than a block."""
    array = random_matrix(rng, (450, 400), density=0.01).toarray()
    array[7], array[:, 11] = rng.normal(size=400), rng.normal(size=450)
    array[100:130], array[:, 380:] = 0, 0
    return array


@pytest.fixture
def streamed(path, ragged, format):
    with sk.open(anndata_file(path, sp.coo_array(ragged).asformat(format)), max_memory=SMALL) as F:
        yield F


def assert_close(actual, expected):
    tolerance = 100 * np.finfo(expected.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("columns", [(), (1,), (5,)])
def test_products(streamed, ragged, rng, columns):
    x, y = np.asfortranarray(rng.normal(size=(400, *columns))), rng.normal(size=(450, *columns))
    assert_close(streamed @ x, ragged @ x)
    assert_close(streamed.T @ y, ragged.T @ y)
    assert_close(y.T @ streamed, y.T @ ragged)


@pytest.mark.parametrize(
    ("stored", "given"), [("f4", "f8"), ("i2", "f8"), ("?", "f8"), ("c16", "f8")]
)
def test_products_promote_as_numpy_does(path, rng, format, stored, given):
    matrix, x = random_matrix(rng, (60, 60), stored, format), random_values(rng, 60, given)
    with sk.open(anndata_file(path, matrix), max_memory=SMALL) as F:
        assert_close(F @ x, matrix.toarray() @ x)
        assert_close(F.rmatvec(1j * x), matrix.toarray().conj().T @ (1j * x))


def test_a_transposed_product_by_two_threads_repeats_bit_for_bit(path, rng, monkeypatch):
    monkeypatch.setattr("sparsekit.files._streaming.lines._LONGEST_BLOCK", 500)
    matrix, y = random_matrix(rng, (400, 50), density=0.5), rng.normal(size=400)
    with sk.open(anndata_file(path, matrix)) as F:
        assert_close(F.T @ y, matrix.T @ y)
        assert len({(F.T @ y).tobytes() for _ in range(10)}) == 1


@pytest.mark.parametrize("row", [100, 101])
def test_a_bad_index_is_reported_by_whichever_thread_meets_it(path, row):
    matrix = sp.csr_array(np.ones((200, 200)))
    matrix.indices[200 * row] = 200
    with sk.open(anndata_file(path, matrix), max_memory=SMALL) as F:  # a row to a block
        for product in (F.matvec, F.rmatvec):
            with pytest.raises(sk.FileFormatError, match="is 200; expected"):
                product(np.ones(200))


def test_integer_products_are_exact(path, format):
    matrix = sp.coo_array(np.array([[2**53 + 1, 0], [1, 2]])).asformat(format)
    with sk.open(anndata_file(path, matrix)) as F:
        assert (F @ [1, 1]).tolist() == [2**53 + 1, 3]


def test_unsorted_and_repeated_indices(path):
    matrix = sp.csr_array(([1.0, 2.0, 4.0], [2, 0, 0], [0, 3]), shape=(1, 3))
    with sk.open(anndata_file(path, matrix)) as F:
        assert (F @ [1.0, 10, 100]).tolist() == [106]
        assert (F.diagonal().tolist(), F.T[[0]].toarray().tolist()) == ([6], [[6]])


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:],
        np.s_[5:140],
        np.s_[-3:],
        np.s_[400:3:-7],
        np.s_[9:9],
        np.s_[[449, 7, -450, 7, 110]],
        np.s_[[]],
        np.arange(450) % 3 == 1,
        np.s_[:, [11, 3, 3]],
        np.s_[5:20, 8:300:2],
        np.s_[[7, 2], 5:],
        np.s_[::-1, [11, 12, 11]],
        np.s_[3:, []],
        np.s_[..., 9:12],
    ],
    ids=lambda key: str(key)[:30],
)
def test_selection(streamed, ragged, key):
    selection = streamed[key]
    assert isinstance(selection, sk.CSRMatrix)
    assert_same(selection, ragged[key])


def test_distant_rows_are_read_without_what_lies_between(path, rng, monkeypatch):
    matrix, asked = random_matrix(rng, (600, 600), density=0.5), []
    read = StoredArray.read
    with sk.open(anndata_file(path, matrix)) as F:
        monkeypatch.setattr(
            StoredArray, "read", lambda c, a, b, *out: asked.append(b - a) or read(c, a, b, *out)
        )
        assert_same(F[[0, 2, 300, 599]], matrix[[0, 2, 300, 599]])
        assert_same(F[-1], matrix[[-1]])
    assert 0 < sum(asked) < matrix.nnz / 20


@pytest.mark.parametrize("key", [450, [-451], [0.5], np.ones(3, bool), ([1], [2]), None])
def test_a_bad_index(streamed, key):
    with pytest.raises(IndexError, match=r"out of range|expected"):
        streamed[key]


def test_row_blocks_cover_the_matrix_and_may_be_kept(path, ragged, format):
    with sk.open(anndata_file(path, sp.coo_array(ragged).asformat(format)), max_memory=0.06) as F:
        slices, blocks = zip(*F.row_blocks(), strict=True)
        assert_same(F.diagonal(), ragged.diagonal())
    assert len(blocks) > 2
    assert [rows.start for rows in slices] == [0, *(rows.stop for rows in slices[:-1])]
    assert_same(sp.vstack(blocks), ragged)


def test_solving(path, rng, format):
    A = sp.diags_array([-1.0, 4.0, -2.0], offsets=[-1, 0, 1], shape=(200, 200), format=format)
    x = rng.normal(size=200)
    with sk.open(anndata_file(path, A), max_memory=SMALL) as F:
        np.testing.assert_allclose(sk.solve(F, A @ x, rtol=1e-12).x, x, atol=1e-10)
        np.testing.assert_allclose(
            scipy.sparse.linalg.gmres(F, A @ x, rtol=1e-12)[0], x, atol=1e-10
        )


@pytest.mark.parametrize("options", [{}, {"compression": 1, "chunks": (4096,)}])
def test_a_file_ten_times_the_budget_stays_within_it(path, format, options):
    n, budget = 20_000, 1.0
    matrix = sp.diags_array(np.ones(45), offsets=range(45), shape=(n, n), format=format)
    anndata_file(path, matrix, **options)
    x = np.ones(n)
    assert matrix.data.nbytes + matrix.indices.nbytes > 10 * budget * 1e6
    with sk.open(path) as F:
        F @ x  # compiles
    tracemalloc.start()
    with sk.open(path, max_memory=budget) as F:
        y = F @ x
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - y.nbytes < budget * 1e6
    assert_same(y, matrix.sum(axis=1))


@pytest.mark.parametrize("key", [np.s_[1:, [5, 9000]], np.s_[[5, 9000], 1:]], ids=str)
def test_a_selection_on_both_axes_stays_within_the_budget(path, format, key):
    matrix = sp.diags_array(np.ones(45), offsets=range(45), shape=(20_000, 20_000), format=format)
    with sk.open(anndata_file(path, matrix), max_memory=2) as F:
        tracemalloc.start()
        selection = F[key]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 2e6
    assert_same(selection, matrix[key])


def test_rows_beyond_two_to_the_31_entries(path):
    pointers = np.append(np.arange(0, 2**31 + 1, 2**19), 2**31 + 2)
    with h5py.File(path, "w") as file:
        file.attrs.update({"format": "csr", "shape": (len(pointers) - 1, 9)})
        file["indptr"] = pointers
        for key, last_row in (("data", [5, 7]), ("indices", [1, 8])):
            # Only the end is written, so the rest is a hole that takes no room on disk.
            file.create_dataset(key, (pointers[-1],), "i1", fill_time="never")[-2:] = last_row
    with sk.open(path) as F:
        assert (F.nnz, F[-1].toarray().tolist()) == (2**31 + 2, [[0, 5, 0, 0, 0, 0, 0, 0, 7]])
    path.unlink()


def test_several_threads_share_one_matrix(streamed, ragged, rng):
    vectors = rng.normal(size=(4, 400))
    with ThreadPoolExecutor(4) as pool:
        assert_close(np.array([*pool.map(streamed.matvec, vectors)]), vectors @ ragged.T)


def test_leaving_a_loop_early_leaves_no_thread(streamed):
    next(streamed.row_blocks())
    assert "sparsekit-read" not in str(threading.enumerate())


def test_misuse_is_explained(streamed, tmp_path):
    with pytest.raises(ValueError, match=r"x has shape \(3,\); expected 400 rows"):
        streamed @ np.ones(3)
    with pytest.raises(TypeError, match="expected a dense array"):
        streamed @ sp.eye_array(400)
    transpose, blocks = streamed.T, streamed.row_blocks()
    next(blocks)
    streamed.close()
    with pytest.raises(ValueError, match="is closed"):
        next(blocks)
    with pytest.raises(ValueError, match="is closed"):
        transpose @ np.ones(450)

    sk.save(tmp_path / "A.mtx", sp.eye_array(2))
    with pytest.raises(sk.FileFormatError, match="sparsekit convert"):
        sk.open(tmp_path / "A.mtx")
    with pytest.raises(ValueError, match="max_memory is 0"):
        sk.open(tmp_path / "A.mtx", max_memory=0)


@pytest.mark.parametrize("options", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_chunks_in_any_order_in_the_file(path, rng, options):
    matrix = random_matrix(rng, (200, 90))
    with h5py.File(path, "w", rdcc_nbytes=0, **options) as file:
        group = put_anndata(file.create_group("X"), matrix)
        del group["data"]
        data = group.create_dataset("data", (matrix.nnz,), float, chunks=(7,), maxshape=(None,))
        for start in rng.permutation(range(0, matrix.nnz, 35)):
            data[start : start + 35] = matrix.data[start : start + 35]
    assert_same(sk.load(path), matrix)
    with sk.open(path, max_memory=0.01) as F:
        assert_same(F[3:190:4], matrix[3:190:4])
        np.testing.assert_allclose(F @ np.arange(90.0), matrix @ np.arange(90.0))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_a_tensor_gives_a_tensor_and_is_never_cut_from_its_graph(path, rng, dtype, shape):
    matrix = random_matrix(rng, (4, 4), dtype, density=0.5)
    sk.save(path, matrix.tocsr())
    D, x = torch.tensor(matrix.toarray()), torch.tensor(rng.normal(size=shape).astype(dtype))
    with sk.open(path) as F:
        for product, expected in (F.matvec, D @ x), (lambda x: x @ F, x @ D), (F.rmatvec, D.H @ x):
            torch.testing.assert_close(product(x), expected)
            with pytest.raises(ValueError, match=r"pass x\.detach\(\)"):
                product(x.clone().requires_grad_())


def test_what_needs_the_entries_names_the_way_to_them(path):
    sk.save(path, sp.eye_array(2, format="csr"))
    with sk.open(path) as F:
        for use, other in (sk.spmv, np.ones(2)), (sk.shard, ["cpu", "cpu"]):
            with pytest.raises(TypeError, match=r"A @ x.*sparsekit\.load"):
                use(F, other)
            with pytest.raises(TypeError, match="A @ x"):
                use(scipy.sparse.linalg.aslinearoperator(F), other)
