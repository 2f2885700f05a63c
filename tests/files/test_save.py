import json
from pathlib import Path

import anndata
import binsparse
import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import torch
from binsparse.conversions.scipy import to_scipy

import sparsekit as sk
from tests.files.helpers import assert_same, random_matrix, random_values

DTYPES = ["?", "i1", "i8", "u8", "f4", "f8", "c8", "c16"]
FORMATS = ["csr", "csc", "coo", "bsr"]
SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324, 1.7976931348623157e308, 0.1])


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_keeps_format_type_and_bits(tmp_path, rng, suffix, format):
    for dtype in DTYPES:
        matrix = random_matrix(rng, (12, 18), dtype)
        matrix = (
            matrix.tobsr((2, 3)).sorted_indices() if format == "bsr" else matrix.asformat(format)
        )
        sk.save(tmp_path / f"A{suffix}", matrix, overwrite=True)
        loaded = sk.load(tmp_path / f"A{suffix}")
        assert_same(loaded, matrix)
        assert (loaded.format, loaded.data.shape) == (format, matrix.data.shape)
        assert loaded.data.tobytes() == matrix.data.tobytes()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("A.h5", {"compression": "gzip", "checksum": True}),
        ("A.h5", {"compression": "lzf"}),
        ("A.h5ad", {"compression": "gzip"}),
        ("A.npz", {"compression": "gzip"}),
        ("A.mtx", {}),
        ("A.mtx.gz", {}),
        ("A.mtx.bz2", {}),
        ("A.mtx.xz", {}),
    ],
)
def test_special_values_and_empty_shapes(tmp_path, name, options):
    matrix = sp.csr_array((SPECIALS, np.arange(8), [0, 8, 8]))
    sk.save(tmp_path / name, matrix, **options)
    assert sk.load(tmp_path / name).data.tobytes() == SPECIALS.tobytes()
    for shape in ((0, 0), (0, 3), (3, 0), (2, 2)):
        (tmp_path / name).unlink()
        sk.save(tmp_path / name, sp.csr_array(shape), **options)
        assert_same(sk.load(tmp_path / name), np.zeros(shape))


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_the_binsparse_package_reads_our_files(tmp_path, rng, format):
    for dtype in DTYPES:
        matrix = random_matrix(rng, dtype=dtype, format=format)
        options = {"compression": "gzip", "metadata": {"é": 1}, "overwrite": True}
        sk.save(tmp_path / "A.h5", matrix, **options)
        assert_same(to_scipy(binsparse.load_binsparse(tmp_path / "A.h5")), matrix)


@pytest.mark.parametrize("format", FORMATS)
def test_anndata_reads_our_files(tmp_path, rng, format):
    X, layer = random_matrix(rng, format=format), random_matrix(rng, dtype="i4")
    path, embedding = tmp_path / "A.h5ad", rng.normal(size=(23, 2))
    sk.save(path, X, metadata={"step": 1})
    sk.save(path, layer, "layers/counts")
    sk.save(path, embedding, "obsm/pca")
    read = anndata.read_h5ad(path)
    assert_same(read.X, X)
    assert_same(read.layers["counts"], layer)
    assert_same(read.obsm["pca"], embedding)
    backed = anndata.read_h5ad(path, backed="r")
    assert_same(backed.X[2:9], X.tocsr()[2:9])
    backed.file.close()


def test_anndata_joins_our_files_on_disk(tmp_path, rng):
    parts = {tmp_path / f"{name}.h5ad": random_matrix(rng) for name in "ab"}
    for path, X in parts.items():
        sk.save(path, X)
    anndata.experimental.concat_on_disk([*parts], tmp_path / "both.h5ad", index_unique="-")
    assert_same(sk.load(tmp_path / "both.h5ad"), sp.vstack([*parts.values()]))


def test_nothing_is_added_where_anndata_would_not_find_it(tmp_path):
    cells = anndata.AnnData(np.eye(3))
    cells.uns["table"] = cells.obs
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    with h5py.File(path, "r+") as file:  # as later versions of the format have them
        file["layers"].attrs["encoding-version"] = "0.2.0"
        file["var"].attrs["df:shape"] = (3, 1)
        del file["var/_index"]
    with pytest.raises(ValueError, match="inside an AnnData dataframe"):
        sk.save(path, np.ones(3), "uns/table/weight")
    with pytest.raises(ValueError, match=r"inside an AnnData dict of version 0\.2\.0"):
        sk.save(path, np.eye(3), "layers/counts")
    with pytest.raises(ValueError, match="'var' has 3 rows"):
        sk.save(path, np.eye(4), "varm/loadings")


def test_an_anndata_file_stays_readable_whatever_is_added(tmp_path, rng):
    path, X = tmp_path / "cells.h5", random_matrix(rng)
    cells = anndata.AnnData(X, obs={"age": np.arange(23)})
    cells.write_h5ad(path)
    sk.save(path, 2 * X, overwrite=True)
    with pytest.raises(ValueError, match=r"shape is \(17, 23\) and the file's 'obs' has 23 rows"):
        sk.save(path, X.T, "layers/turned")
    with pytest.raises(ValueError, match="such as 'layers/counts'"):
        sk.save(path, X, "turned")
    with pytest.raises(ValueError, match="such as 'layers/counts'"):
        sk.save(path, X, "layers/raw/counts")
    for name in ("layers/v", "obsp/v"):
        with pytest.raises(ValueError, match="expected a matrix"):
            sk.save(path, np.ones(23), name)
    with pytest.raises(ValueError, match="is an AnnData file"):
        sk.save(path, X, "K", format="binsparse")
    read = anndata.read_h5ad(path)
    assert_same(read.X, 2 * X)
    assert read.obs.equals(cells.obs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_scipy_reads_our_matrix_market_exactly(tmp_path, rng, dtype):
    matrix = random_matrix(rng, dtype=dtype)
    for given in (matrix, matrix.toarray()):
        sk.save(tmp_path / "A.mtx", given, overwrite=True)
        for read in (
            scipy.io.mmread(tmp_path / "A.mtx", spmatrix=False),
            sk.load(tmp_path / "A.mtx"),
        ):
            assert sp.coo_array(read).toarray().tolist() == matrix.toarray().tolist()


@pytest.mark.parametrize("name", ["x.h5", "x.npy", "x.npz", "x.txt", "x.csv", "x.tsv.gz"])
@pytest.mark.parametrize("shape", [(6,), (3, 2)])
def test_dense_round_trip(tmp_path, rng, name, shape):
    for dtype in (float, complex):
        array = np.asfortranarray(random_values(rng, 6, dtype).reshape(shape))
        sk.save(tmp_path / name, array, overwrite=True)
        assert_same(sk.load(tmp_path / name), array)


def test_whole_numbers_in_our_csv_are_not_ambiguous(tmp_path):
    for array in ([[1, 5], [2, 25]], [[1.0, 5.0], [2.0, 250.0]]):
        sk.save(tmp_path / "x.csv", array, overwrite=True)
        assert sk.load(tmp_path / "x.csv").tolist() == array


@pytest.mark.parametrize("format", ["csr", "coo"])
def test_entries_are_sorted_and_summed_in_a_copy(path, format):
    matrix = sp.csr_array(([1.0, 2.0, 4.0, 0.0], [2, 0, 2, 1], [0, 4]), shape=(1, 3)).asformat(
        format
    )
    matrix.has_canonical_format = True  # as after an edit of its arrays
    sk.save(path, matrix)
    with h5py.File(path) as file:
        assert (file["indices_1"][:].tolist(), file["values"][:].tolist()) == ([0, 1, 2], [2, 0, 5])
    assert matrix.data.tolist() == [1, 2, 4, 0]


def test_a_huge_shape_with_few_entries(path):
    sk.save(path, sp.coo_array(([1.0, 2.0], ([10**12, 3], [4, 5])), shape=(10**12 + 1, 6)))
    loaded = sk.load(path)
    assert (loaded.row.tolist(), loaded.col.tolist()) == ([3, 10**12], [5, 4])


@pytest.mark.parametrize("format", ["binsparse", "anndata"])
def test_metadata_of_any_size_comes_back(path, format):
    metadata = {"binsparse": "ünïcode", "mesh": list(range(30_000)), "h": np.float32(0.5)}
    sk.save(path, sp.eye_array(2), format=format, metadata=metadata)
    (info,) = sk.list_matrices(path).values()
    assert (info.layout, info.metadata) == (format, metadata)


def test_blocks_are_not_passed_off_as_binsparse(path, rng):
    sk.save(path, random_matrix(rng, (4, 6)).tobsr((2, 3)))
    with h5py.File(path) as file:
        assert list(file.attrs) == ["sparsekit"]
        descriptor = json.loads(file.attrs["sparsekit"])["sparsekit"]
    assert (descriptor["version"], descriptor["blocksize"]) == ("1", [2, 3])


@pytest.mark.parametrize(
    ("file", "name", "format"),
    [
        ("binsparse-0.1.0.h5", "csr", "csr"),
        ("binsparse-0.1.0.h5", "csc", "csc"),
        ("binsparse-0.1.0.h5", "coo", "coo"),
        ("binsparse-0.1.0.h5", "dense", "dense"),
        ("blocks-1.h5", "/", "bsr"),
        ("anndata-0.1.0.h5ad", "X", "csr"),
    ],
)
def test_files_of_every_version_ever_written(file, name, format):
    """These files are never made again: a change of layout adds a new one."""
    path = Path(__file__).with_name("versions") / file
    expected = np.array([[1.5, 0, 0, 0], [0, -2j, 0, 0], [0, 0, 0, 0], [0, 0, 3, 4 + 0.25j]])
    assert_same(sk.load(path, name), expected)
    info = sk.list_matrices(path, dense=True)[name]
    assert (info.format, info.metadata) == (format, {"unit": "ohm"})


def layout_of(element):
    """Everything that a reader can see of a group or a dataset, but for how it is stored."""
    attributes = {key: repr(value) for key, value in element.attrs.items()}
    attributes.pop("sparsekit-encoding", None)  # a copy that the samples have, and nothing reads
    if isinstance(element, h5py.Group):
        return attributes, {key: layout_of(member) for key, member in element.items()}
    return attributes, element.dtype, element[:].tolist()


@pytest.mark.parametrize("file", ["binsparse-0.1.0.h5", "blocks-1.h5", "anndata-0.1.0.h5ad"])
def test_what_is_written_is_still_what_the_samples_hold(tmp_path, file):
    sample = Path(__file__).with_name("versions") / file
    for name, info in sk.list_matrices(sample, dense=True).items():
        matrix = sk.load(sample, name)
        if name == "csr":
            with sk.writer(tmp_path / file, 4, complex, name, metadata=info.metadata) as w:
                w.append(matrix)
        else:
            sk.save(tmp_path / file, matrix, name, metadata=info.metadata)
    narrowed = ("int64", "int32") if "binsparse" in file else ("", "")  # the writer's pointers
    with h5py.File(tmp_path / file) as written, h5py.File(sample) as expected:
        assert repr(layout_of(written)) == repr(layout_of(expected)).replace(*narrowed)


@pytest.mark.parametrize(
    ("name", "given", "options", "error", "message"),
    [
        ("A.mat", np.eye(2), {}, ValueError, "ends in .mat, which sparsekit does not write"),
        ("A.h5.gz", np.eye(2), {}, ValueError, "pass compression='gzip'"),
        ("A.h5", np.eye(2), {"format": "zarr"}, ValueError, "format is 'zarr'"),
        ("A.h5", np.eye(2), {"compression": 9}, ValueError, "compression is 9"),
        ("A.h5", np.eye(2), {"metadata": {"f": print}}, TypeError, "cannot be written as JSON"),
        ("A.mtx", np.eye(2), {"metadata": {"a": 1}}, ValueError, "takes no metadata"),
        ("A.npz", np.eye(2), {"name": "K"}, ValueError, "takes no name"),
        ("A.csv", sp.eye_array(2), {}, ValueError, "A is sparse and a text file is dense"),
        ("A.csv", np.ones((0, 2)), {}, ValueError, "could not be read back"),
        ("A.h5", np.ones((2, 2, 2)), {}, TypeError, "one or two dimensions"),
        ("A.h5", ["a"], {}, TypeError, "A has type <U1"),
        ("A.h5", np.ma.masked_equal([1, 2], 2), {}, ValueError, "masked entries"),
        (
            "A.h5",
            sp.csr_array(([1], [5], [0, 1]), shape=(1, 2)),
            {},
            ValueError,
            r"indices\[0\] is 5",
        ),
        ("absent/A.h5", np.eye(2), {}, FileNotFoundError, "No such folder"),
        (".", np.eye(2), {}, ValueError, "is a folder"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, name, given, options, error, message):
    with pytest.raises(error, match=message):
        sk.save(tmp_path / name, given, **options)
    assert not list(tmp_path.iterdir())


def test_anndata_is_not_written_where_it_could_not_be_read(path):
    sk.save(path, sp.eye_array(2), "K")
    with pytest.raises(ValueError, match="holds 'K', which AnnData has no place for"):
        sk.save(path, sp.eye_array(2), format="anndata")


def test_metadata_too_long_for_an_old_root_has_a_remedy(path):
    h5py.File(path, "w").close()
    metadata = {"log": "x" * 70_000}
    with pytest.raises(ValueError, match="save under a new name"):
        sk.save(path, sp.eye_array(2), metadata=metadata)
    sk.save(path, sp.eye_array(2), "K", metadata=metadata)
    assert sk.list_matrices(path)["K"].metadata == metadata


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_vectors_without_a_name_do_not_hide_the_matrix(path, rng, shape):
    matrix, vectors = sp.eye_array(3, format="csr"), rng.normal(size=shape)
    sk.save(path, vectors)
    sk.save(path, vectors + 1, "b")
    assert sk.load(path).tolist() == vectors.tolist()
    sk.save(path, matrix, "K")
    assert_same(sk.load(path), matrix)
    assert sk.load(path, "/").tolist() == vectors.tolist()


def test_a_dense_matrix_without_a_name_is_not_passed_over(path):
    sk.save(path, np.ones((3, 3)))
    sk.save(path, sp.eye_array(3), "K")
    with pytest.raises(ValueError, match="choose one by name: '/', 'K'"):
        sk.load(path)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize(
    "make",
    [
        lambda D: D.to_sparse(),
        lambda D: D.to_sparse_csr(),
        lambda D: D.to_sparse_bsc((1, 3)),
        lambda D: D.to_sparse().requires_grad_(),
        lambda D: D.requires_grad_(),
        lambda D: sk.from_dense(D).to("cpu"),
        lambda D: sk.from_dense(D).to("neuron-emu"),
        lambda D: sk.operator(D.to_sparse().requires_grad_()),
        lambda D: sk.shard(sk.from_dense(D), ["cpu", "cpu"]),
    ],
)
def test_tensors_and_operators_are_written(path, make):
    rows = [[1.0, 0, 2], [0, 3, 0]]
    given = make(torch.tensor(rows))
    sk.save(path, given, "saved")
    with sk.writer(path, 3, "float32", "appended") as w:
        w.append(given)
    for name in "saved", "appended":
        loaded = sp.csr_array(sk.load(path, name))
        assert (loaded.toarray().tolist(), loaded.dtype) == (rows, np.float32)


def test_a_tensor_that_numpy_cannot_hold_names_the_remedy(path):
    for given in torch.eye(2).bfloat16(), torch.eye(2).bfloat16().to_sparse():
        with pytest.raises(TypeError, match=r"\.float\(\)"):
            sk.save(path, given)


@pytest.mark.parametrize("suffix", [".rb", ".hb", ".rua", ".RSA", ".pse", ".cha", ".rb.gz", ".pt"])
def test_another_formats_suffix_is_refused(tmp_path, suffix):
    with pytest.raises(ValueError, match="which sparsekit does not write"):
        sk.save(tmp_path / f"K{suffix}", sp.eye_array(2))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("array", [sp.csr_array, sp.csc_array])
def test_a_large_matrix_with_one_pair_out_of_order_is_saved_sorted(path, array):
    matrix = array(np.arange(1.0, 1 + 1030 * 1020).reshape(1030, 1020))
    matrix.indices[-2:] = matrix.indices[-2:][::-1].copy()
    sk.save(path, matrix)
    loaded = sk.load(path)
    assert loaded.indices[-2] < loaded.indices[-1] < matrix.indices[-2] + 1
    assert_same(loaded.toarray(), matrix.toarray())
