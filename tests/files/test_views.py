"""Lazy steps and reductions, against the same steps on dense arrays."""

import threading
import tracemalloc
from fractions import Fraction

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk
from sparsekit.files._streaming.lines import Lines
from tests.files.helpers import anndata_file, assert_same, random_matrix

SMALL = 0.02  # MB: some 300 entries a block


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.fixture
def opened(tmp_path):
    """Opens a matrix in a file of its own."""
    files = []

    def open(matrix, max_memory=SMALL, **options):
        path = tmp_path / f"{len(files)}.h5"
        if sp.issparse(matrix):
            anndata_file(path, matrix)
        else:
            with h5py.File(path, "w") as file:
                file.create_dataset("X", data=matrix, chunks=(4, 4))
        files.append(sk.open(path, max_memory=max_memory, **options))
        return files[-1]

    yield open
    for file in files:
        file.close()


def messy(rng, shape, format):
    """Unsorted, with duplicates and stored zeros."""
    lines, width = shape if format == "csr" else shape[::-1]
    pointers = np.cumsum([0, *rng.integers(0, 25, lines)])
    values = rng.integers(4, size=pointers[-1]) / 2
    arrays = values, rng.integers(width, size=pointers[-1]), pointers
    return getattr(sp, f"{format}_array")(arrays, shape=shape)


def some_positions(rng, extent):
    start, stop = sorted(rng.integers(extent // 3 + 1, size=2) + np.array([0, 2 * extent // 3]))
    keys = [
        slice(start, stop),
        slice(None, None, -1),
        rng.random(extent) < 0.8,
        rng.permutation(extent)[: 1 + 3 * extent // 4],
        rng.integers(-extent, extent, extent),
    ]
    return keys[rng.integers(len(keys))]


def some_matrix(rng, opened, shape):
    kind = rng.choice(["csr", "csc", "dense"])
    matrix = messy(rng, shape, kind.replace("dense", "csr"))
    return opened(matrix.toarray() if kind == "dense" else matrix), matrix.toarray()


def some_step(rng, opened, F, D):
    m, n = D.shape
    match rng.integers(6):
        case 0:
            return F.T, D.T
        case 1:
            return F.log1p(), np.log1p(D)
        case 2:
            rows, columns = rng.random(m), rng.random(n)
            return F.scale(rows, columns), D * rows[:, None] * columns
        case 3:
            G, E = some_matrix(rng, opened, (30, n))
            return sk.concatenate([G, F]), np.vstack([E, D])
    rows, columns = some_positions(rng, m), some_positions(rng, n)
    return F.select(rows, columns), D[rows][:, columns]


@pytest.mark.parametrize("seed", range(24))
def test_any_chain_of_steps(opened, tmp_path, seed):
    rng = np.random.default_rng(seed)
    F, D = some_matrix(rng, opened, (70, 50))
    for _ in range(1 + seed // 3):
        F, D = some_step(rng, opened, F, D)

    assert F.shape == D.shape
    close(F[:].toarray(), D)
    close(F.diagonal(), D.diagonal())
    assert F.nnz >= F.count_nonzero() == np.count_nonzero(D)
    close([F.sum(), F.mean(), F.var(ddof=1)], [D.sum(), D.mean(), D.var(ddof=1)])
    for axis in 0, 1:
        close(F.sum(axis), D.sum(axis))
        close(F.var(axis), D.var(axis))
        assert_same(F.count_nonzero(axis), np.count_nonzero(D, axis))
    x, y = rng.normal(size=D.shape[1]), rng.normal(size=(3, len(D)))
    close(F @ x, D @ x)
    close(y @ F, y @ D)
    sk.save(tmp_path / "out.h5", F, sparse_format=(format := ("csr", "csc")[seed % 2]))
    saved = sk.load(tmp_path / "out.h5")
    assert (saved.format, saved.has_canonical_format) == (format, True)
    close(saved.toarray(), D)


@pytest.mark.parametrize("dtype", ["i2", "c16"])
def test_reductions_of_other_types(opened, rng, dtype):
    F = opened(matrix := random_matrix(rng, (40, 60), dtype, density=0.7))
    for axis in None, 0, -1:
        np.testing.assert_allclose(F.mean(axis), matrix.toarray().mean(axis), rtol=1e-12)
        np.testing.assert_allclose(F.var(axis, 1), matrix.toarray().var(axis, ddof=1), rtol=1e-12)


def test_variances_survive_a_large_mean_and_single_precision(opened, rng):
    """The sum of the squares would cancel to nothing."""
    array = (2.0**23 + rng.integers(3, size=(300, 40))).astype("f4")
    F = opened(sp.csr_array(array))
    for axis in 0, 1:
        np.testing.assert_allclose(F.var(axis), (array - 2.0**23).var(axis, float), rtol=1e-8)
    assert F.sum(0)[0] == sum(map(Fraction, array[:, 0].tolist()))


def test_variances_survive_an_outlier_that_comes_first(opened):
    column = np.r_[1e6, np.full(200_000, 1.1)]
    F = opened(sp.csr_array(column[:, None]), max_memory=256)
    np.testing.assert_allclose(F.var(0), column.var(), rtol=1e-11)


def test_infinities_stay_in_their_rows_and_columns(opened):
    F = opened(sp.csr_array([[np.inf, 1, 0], [2, 3, np.nan], [0, 5, 0]]))
    assert_same(F.sum(0), [np.inf, 9, np.nan])
    assert_same(F.sum(1), [np.inf, np.nan, 5])
    assert np.isnan(F.var(0)).tolist() == [True, False, True]
    assert_same(F.scale(columns=[0, -2, 1]).log1p().count_nonzero(0), [1, 3, 1])


def test_steps_promote_as_numpy_does_and_keep_their_own_factors(opened):
    F, factors = opened(sp.csr_array(np.float32([[1, 2], [0, 3]]))), np.array([0.1, 3])
    view = F.scale(columns=factors)
    factors[:] = 0
    assert_same(view[:], np.array([[0.1, 6], [0, 9]]))
    assert_same(view.astype("f4")[:], np.float32([[0.1, 6], [0, 9]]))
    assert_same(F.scale(rows=2.0).log1p()[:], np.log1p(np.float32([[2, 4], [0, 6]])))
    assert_same(sk.concatenate([F, view])[:], np.array([[1, 2], [0, 3], [0.1, 6], [0, 9]]))


def test_a_pattern_takes_steps(opened):
    F = opened(sp.csr_array([[True, False], [True, True]]))
    assert_same(F.scale(rows=[2.0, 3.0])[:], np.array([[2.0, 0], [3, 3]]))


def test_nothing_selected(opened, tmp_path):
    F = opened(sp.csc_array(np.ones((3, 4))))
    for number, view in enumerate([F.select(rows=[]), F.select(columns=np.zeros(4, bool))]):
        sk.save(tmp_path / "out.h5", view, f"A{number}", sparse_format="csr")
        assert_same(sk.load(tmp_path / "out.h5", f"A{number}"), np.zeros(view.shape))
        assert_same(view.sum(0), np.zeros(view.shape[1]))


def test_views_are_solved_with_and_saved_in_any_format(opened, rng, tmp_path):
    A = sp.diags_array([-1.0, 4.0, -2.0], offsets=[-1, 0, 1], shape=(90, 90), format="csc")
    view, D = opened(A).select(np.s_[10:], np.s_[10:]).scale(rows=3), 3 * A.toarray()[10:, 10:]
    x = rng.normal(size=80)
    np.testing.assert_allclose(sk.solve(view, D @ x, rtol=1e-12).x, x, atol=1e-10)
    for name, read in (
        ("A.mtx", lambda path: scipy.io.mmread(path, spmatrix=False)),
        ("A.npz", sp.load_npz),
    ):
        sk.save(tmp_path / name, view)
        assert_same(read(tmp_path / name), D)


def test_a_bad_index_cannot_pass_for_one_of_the_next_file(opened):
    good, bad = sp.csc_array(np.ones((3, 2))), sp.csc_array(np.ones((3, 2)))
    bad.indices[2] = 4
    both = sk.concatenate([opened(bad), opened(good)])
    for use in both.sum, lambda: both @ np.ones(2), lambda: both[:, 0]:
        with pytest.raises(sk.FileFormatError, match="is 4; expected"):
            use()


def test_misuse_is_explained(opened):
    F = opened(sp.csr_array(np.ones((3, 2))))
    with pytest.raises(ValueError, match=r"rows has shape \(2,\); expected a number, or 3"):
        F.scale(rows=[1, 2])
    with pytest.raises(TypeError, match="expected one of float32"):
        F.astype(int)
    with pytest.raises(IndexError, match="have no labels"):
        F.select(columns=["a"])
    with pytest.raises(ValueError, match="axis 2 is out of bounds"):
        F.sum(2)
    with pytest.raises(ValueError, match="expected 2 columns"):
        sk.concatenate([F, F.T])
    with pytest.raises(TypeError, match="vstack"):
        sk.concatenate([F, sp.eye_array(2)])


@pytest.fixture
def tall(opened):
    """Ten times its budget."""
    matrix = sp.diags_array(np.ones(90), offsets=range(90), shape=(20_000, 20_000), format="csc")
    return opened(matrix, max_memory=2), matrix


def test_steps_read_nothing_and_sorting_takes_two_passes_in_the_budget(tall, tmp_path, monkeypatch):
    (F, matrix), entries, read = tall, [], Lines.read

    def counted(*arguments):
        entries.append(len((block := read(*arguments)).values))
        return block

    sk.save(tmp_path / "first.h5", F.select(columns=np.s_[:9]).log1p(), sparse_format="csr")
    monkeypatch.setattr(Lines, "read", counted)
    view = F.T.log1p().T
    assert not entries
    tracemalloc.start()
    sk.save(tmp_path / "out.h5", view, sparse_format="csr")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (sum(entries), peak < 2e6) == (2 * matrix.nnz, True)
    assert (sk.load(tmp_path / "out.h5") != matrix.log1p()).nnz == 0
    view.mean(0), view.var(0), view.count_nonzero(0), view.sum()
    assert sum(entries) == 3 * matrix.nnz


@pytest.mark.parametrize("work", ["sum", "copy", "sort"])
def test_ctrl_c_stops_a_pass_and_loses_nothing(tall, tmp_path, monkeypatch, work):
    """A real signal could land in a finaliser, where Python ignores it."""
    (F, matrix), blocks, read = tall, [], Lines.read
    sk.save(out := tmp_path / "out.h5", sp.eye_array(2))
    before = sorted(tmp_path.iterdir())
    content, last = out.read_bytes(), 90 if work == "sort" else 5

    def interrupted(*arguments):
        blocks.append(mine := object())
        if blocks[last : last + 1] == [mine]:
            raise KeyboardInterrupt
        return read(*arguments)

    format = "csr" if work == "sort" else None
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Lines, "read", interrupted)
        F.sum(0) if work == "sum" else sk.save(out, F, sparse_format=format, overwrite=True)
    assert len(blocks) < last + 20
    assert (sorted(tmp_path.iterdir()), out.read_bytes()) == (before, content)
    assert "sparsekit-read" not in str(threading.enumerate())
    assert_same(F.sum(0), matrix.sum(0))


def test_progress_is_shown_if_asked_for(opened, capsys):
    for progress in None, True:
        opened(sp.eye_array(2, format="csr"), progress=progress).sum()
        assert ("reading" in capsys.readouterr().err) == bool(progress)
