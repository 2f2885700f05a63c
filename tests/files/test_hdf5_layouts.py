import json
import sys
from contextlib import closing

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import sparsekit as sk
from sparsekit.files._container import ReadOptions
from sparsekit.files._detect import open_container
from sparsekit.files._load import read_rhs
from tests.files.helpers import (
    anndata_file,
    assert_same,
    index_rows,
    put_anndata,
    put_arrays,
    random_matrix,
)


def test_every_sample_matches_its_weighted_sum(data_dir):
    rows = index_rows(data_dir / "hdf5")
    assert len(rows) == 59
    for row in rows:
        file, name, shape = (
            data_dir / "hdf5" / row["file"],
            row["hdf5_path"],
            (int(row["rows"]), int(row["cols"])),
        )
        matrix = sk.load(file, name)
        assert (matrix.shape, matrix.nnz) == (shape, int(row["nnz"])), (file, name)
        left, right = np.arange(1.0, shape[0] + 1), np.arange(1.0, shape[1] + 1) ** 2
        expected = pytest.approx(complex(row["weighted_sum"]), rel=1e-10)
        assert left @ matrix.toarray() @ right == expected, (file, name)
        if matrix.format != "coo":
            with sk.open(file, name, max_memory=0.5) as streamed:
                assert left @ (streamed @ right) == expected, (file, name)


def test_the_samples_list_exactly_their_matrices(data_dir):
    expected = {}
    for row in index_rows(data_dir / "hdf5"):
        expected.setdefault(row["file"], set()).add(row["hdf5_path"].lstrip("/") or "/")
    for file, names in expected.items():
        assert set(sk.list_matrices(data_dir / "hdf5" / file)) == names, file


def test_petscs_sample_system_holds_together(data_dir):
    file = data_dir / "hdf5" / "petsc_tiny_system.mat"
    np.testing.assert_allclose(sk.load(file) @ sk.load(file, "x0"), sk.load(file, "b"))


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_old_and_new_anndata(h5, rng, format):
    matrix = random_matrix(rng, (9, 9), np.float32, format)
    put_anndata(h5.create_group("layers/new"), matrix)
    old = put_arrays(h5.create_group("raw.X"), matrix, compression="lzf")
    old.attrs.update({"h5sparse_format": np.bytes_(format), "h5sparse_shape": (9, 9)})
    for loaded in (sk.load(h5, "/layers/new"), sk.load(h5["layers"]), sk.load(old)):
        assert_same(loaded, matrix)
        assert isinstance(loaded, getattr(sk, f"{format.upper()}Matrix"))
    assert_same(sk.open(old)[:], matrix)
    assert h5.id.valid


def test_a_later_encoding_of_anndata_is_not_guessed_at(h5, rng):
    put_anndata(h5, random_matrix(rng)).attrs["encoding-version"] = "0.2.0"
    with pytest.raises(sk.FileFormatError, match=r"csr_matrix has version '0\.2\.0'"):
        sk.load(h5)


def test_several_matrices_are_listed_in_the_error(h5, rng):
    put_anndata(h5.create_group("obsp/distances"), random_matrix(rng))
    put_anndata(h5.create_group("X"), random_matrix(rng))
    h5["obs/age"] = np.ones(3)
    with pytest.raises(ValueError, match="holds 2 matrices; choose one by name: 'X', 'obsp/dist"):
        sk.load(h5)
    with pytest.raises(ValueError, match="no matrix named 'Y'; it holds 'X', 'obs/age'"):
        sk.load(h5, "Y")


def test_cell_ranger_is_stored_by_columns_even_when_square(h5, rng):
    matrix = random_matrix(rng, (9, 9), np.int32, "csc")
    group = put_arrays(h5.create_group("matrix"), matrix)
    group["shape"], group["barcodes"] = np.int32([9, 9]), np.full(9, b"ACGT")
    assert_same(sk.load(h5), matrix)


def test_bioms_two_copies_are_one_table(h5, rng):
    matrix = random_matrix(rng, (9, 9))
    h5.attrs.update({"format-version": (2, 1), "shape": (9, 9)})
    put_arrays(h5.create_group("observation/matrix"), matrix)
    put_arrays(h5.create_group("sample/matrix"), matrix.tocsc())
    assert_same(sk.load(h5), matrix)
    assert_same(sk.load(h5, "sample/matrix"), matrix)
    assert_same(sk.open(h5, "sample/matrix")[:], matrix)


def test_matlab_73(path, rng):
    matrix, b = random_matrix(rng, dtype=complex, format="csc"), rng.normal(size=(23, 2))
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, rows, pointers in (("A", 23, matrix.indptr), ("zeros", 20, np.zeros(21))):
            file[f"{name}/jc"] = pointers.astype(np.uint64)
            file[name].attrs.update({"MATLAB_sparse": np.uint64(rows), "MATLAB_class": b"double"})
        spare = (0, 3)  # room that spalloc reserved
        file["A/data"] = np.pad(matrix.data, spare).view([("real", "f8"), ("imag", "f8")])
        file["A/ir"] = np.pad(matrix.indices, spare).astype(np.uint64)
        file.copy("A", "mask")
        del file["mask/data"]
        file["mask/data"] = np.ones(matrix.nnz + 3, np.uint8)
        file["mask"].attrs["MATLAB_class"] = b"logical"
        file["b"] = b.T
        file["b"].attrs["MATLAB_class"] = b"double"
    assert set(sk.list_matrices(path)) == {"A", "mask", "zeros"}
    for name, expected in {"A": matrix, "mask": matrix != 0, "zeros": np.zeros((20, 20))}.items():
        assert_same(sk.load(path, name), expected)
        with sk.open(path, name) as streamed:
            assert_same(streamed[:], expected)
    assert_same(sk.load(path, "b"), b)
    with sk.open(path, "b") as F:
        assert_same(F[3:9], b[3:9])
    with closing(open_container(path, ReadOptions())) as file:  # as one of several ranks does
        assert_same(read_rhs(file, "b", 23, slice(3, 9)), b[3:9])


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_a_plain_group_is_never_guessed_at(h5, rng, format):
    oblong, square = random_matrix(rng, format=format), random_matrix(rng, (9, 9), format=format)
    put_arrays(h5.create_group("oblong"), oblong)["shape"] = oblong.shape
    assert_same(sk.load(h5), oblong)

    group = put_arrays(h5.create_group("square"), square)
    with pytest.raises(sk.FileFormatError, match=r"records no shape; pass shape="):
        sk.load(group)
    with pytest.raises(sk.FileFormatError, match=r"by rows or by columns; pass orientation="):
        sk.load(group, shape=(9, 9))
    assert_same(sk.load(group, shape=(9, 9), orientation=format), square)
    group.attrs.update({"format": format, "shape": (9, 9)})
    assert_same(sk.load(group), square)


@pytest.mark.parametrize("index", ["u1", "i2", ">i4", "u4", "i8", "u8", "f8"])
def test_any_index_type(h5, rng, index):
    matrix = random_matrix(rng)
    h5.attrs["shape"] = matrix.shape
    h5["data"], h5["indices"] = matrix.data.astype(">f8"), matrix.indices.astype(index)
    h5["indptr"] = matrix.indptr.astype(index)
    assert_same(sk.load(h5), matrix)
    assert_same(sk.open(h5)[:], matrix)


def put_binsparse(group, format, arrays, shape=(3, 3), values="float64", count=None, **more):
    group.update(arrays)
    descriptor = {
        "version": "0.1",
        "format": format,
        "shape": shape,
        "number_of_stored_values": len(arrays["values"]) if count is None else count,
        "data_types": {"values": values},
    }
    group.attrs["binsparse"] = json.dumps({"binsparse": descriptor | more})
    return group


LOWER = {"values": [5.0, 7.0], "indices_1": [0, 1], "pointers_to_1": [0, 0, 0, 2]}
LAST_ROW = np.array([[0, 0, 0], [0, 0, 0], [5.0, 7.0, 0]])


@pytest.mark.parametrize(
    ("format", "arrays", "more", "expected"),
    [
        ("CSR", LOWER, {}, LAST_ROW),
        ("CSC", LOWER, {}, LAST_ROW.T),
        ("COO", LOWER | {"indices_0": [2, 2]}, {}, LAST_ROW),
        ("COOC", LOWER | {"indices_0": [2, 2]}, {}, LAST_ROW.T),
        ("DCSR", LOWER | {"indices_0": [2], "pointers_to_1": [0, 2]}, {}, LAST_ROW),
        ("DCSC", LOWER | {"indices_0": [2], "pointers_to_1": [0, 2]}, {}, LAST_ROW.T),
        ("CSR", LOWER, {"structure": "symmetric_lower"}, LAST_ROW + LAST_ROW.T),
        ("CSC", LOWER, {"structure": "skew_symmetric_upper"}, LAST_ROW.T - LAST_ROW),
        (
            "CSR",
            LOWER | {"values": [0, 5.0, 0, 7.0]},
            {"values": "complex[float64]", "count": 2, "structure": "hermitian_lower"},
            1j * (LAST_ROW - LAST_ROW.T),
        ),
        (
            "CSR",
            LOWER | {"values": np.uint8([2])},
            {"values": "iso[bint8]", "count": 2},
            LAST_ROW > 0,
        ),
        ("CSC", LOWER, {"version": "0.1.2-rc.1+b7", "custom": {"transpose": [1, 0]}}, LAST_ROW.T),
        ("CVEC", {"values": [5.0], "indices_0": [1]}, {"shape": [2]}, np.array([[0], [5.0]])),
        ("DMATC", {"values": LAST_ROW.ravel()}, {}, LAST_ROW.T),
    ],
)
def test_binsparse_formats(h5, format, arrays, more, expected):
    assert_same(sk.load(put_binsparse(h5, format, arrays, **more)), expected)


@pytest.mark.parametrize(
    ("arrays", "more", "message"),
    [
        ({}, {"index_base": 1}, "index_base is 1"),
        ({"fill_value": [2.0]}, {"fill": True}, "not stored equal 2.0"),
        ({}, {"version": "2.0"}, "version is '2.0'"),
        ({}, {"structure": "banded"}, "structure is 'banded'"),
        ({}, {"format": "custom"}, "format is 'custom'"),
        ({}, {"custom": {"transpose": [1, 0]}}, "levels run along the other axis"),
        ({}, {"format": "DMAT", "structure": "symmetric_lower"}, "none in a dense format"),
        ({}, {"count": 3}, "number_of_stored_values is 3 and there are 2"),
        ({}, {"values": "int8"}, "declared int8 and stored as float64"),
    ],
)
def test_binsparse_that_would_be_misread_is_refused(h5, arrays, more, message):
    put_binsparse(h5, **({"format": "CSR"} | more), arrays=LOWER | arrays)
    with pytest.raises(sk.FileFormatError, match=message):
        sk.load(h5)


@pytest.mark.parametrize("dtype", ["f4", "c16", ">f8"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_chunks_inflated_in_parallel(path, rng, dtype, shuffle):
    matrix = random_matrix(rng, (500, 500), np.dtype(dtype).newbyteorder("="), density=0.3)
    with h5py.File(path, "w") as file:
        file.attrs.update({"format": "csr", "shape": matrix.shape})
        options = {"compression": 1, "shuffle": shuffle, "chunks": (7_001,)}
        file.create_dataset("data", data=matrix.data.astype(dtype), **options)
        file.create_dataset("indices", data=matrix.indices, **options)
        file["indptr"] = matrix.indptr
        # HDF5 may store a chunk with its filters skipped.
        file["indices"].id.write_direct_chunk((7_001,), matrix.indices[7_001:14_002].tobytes(), 3)
    assert_same(sk.load(path), matrix)
    with sk.open(path) as streamed:
        assert_same(streamed[3:497], matrix[3:497])


def test_a_missing_filter_is_named_with_its_remedy(h5, monkeypatch):
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    if h5py.h5z.filter_avail(32015):
        pytest.skip("the Zstandard filter is installed")
    put_anndata(h5, sp.eye_array(2, format="csr"))
    del h5["data"]
    data = h5.create_dataset("data", (2,), "f8", compression=32015, allow_unknown_filter=True)
    data.id.write_direct_chunk((0,), b"compressed")
    assert sk.list_matrices(h5)["/"].shape == (2, 2)
    with pytest.raises(sk.FileFormatError, match=r"Zstandard \(HDF5 filter 32015\).*hdf5plugin"):
        sk.load(h5)


@pytest.mark.parametrize("way", ["link", "soft link to a link", "storage", "virtual"])
def test_other_files_are_read_only_on_request(tmp_path, path, rng, way):
    matrix = random_matrix(rng)
    other = anndata_file(tmp_path / "other.h5", matrix)
    with h5py.File(anndata_file(path, matrix), "r+") as file:
        del file["X/data"]
        if way == "link":
            file["X/data"] = h5py.ExternalLink(other, "X/data")
        elif way == "soft link to a link":
            file["elsewhere"] = h5py.ExternalLink(other, "X")
            file["X/data"] = h5py.SoftLink("/elsewhere/data")
        elif way == "storage":
            file.create_dataset("X/data", data=matrix.data, external=str(tmp_path / "raw"))
        else:
            layout = h5py.VirtualLayout((matrix.nnz,), "f8")
            layout[:] = h5py.VirtualSource(other, "X/data", (matrix.nnz,))
            file.create_virtual_dataset("X/data", layout)
    for read in (sk.load, sk.open):
        with pytest.raises(sk.FileFormatError, match="follow_external=True"):
            read(path, "X")
    assert_same(sk.load(path, "X", follow_external=True), matrix)


def test_cycles_of_links_end(h5, rng):
    matrix = random_matrix(rng)
    put_anndata(h5.create_group("a/X"), matrix)
    h5["a/up"], h5["loop"], h5["alias"] = h5["/"], h5py.SoftLink("/loop"), h5py.SoftLink("a/X")
    assert list(sk.list_matrices(h5)) == ["a/X"]
    assert_same(sk.load(h5, "alias"), matrix)
    with pytest.raises(sk.FileFormatError, match="form a loop"):
        sk.load(h5, "loop")


def test_a_plain_group_may_keep_its_format_in_a_dataset(h5, rng):
    matrix = random_matrix(rng, (9, 9), format="csc")
    put_arrays(h5, matrix).update({"shape": matrix.shape, "format": "csc"})
    assert_same(sk.load(h5), matrix)


def test_a_vector_is_not_returned_in_place_of_a_linked_matrix(path):
    with h5py.File(path, "w") as file:
        file["A"], file["b"] = h5py.ExternalLink("gone.h5", "X"), np.ones(3)
    with pytest.raises(ValueError, match="choose one by name: 'A', 'b'"):
        sk.load(path)
    with pytest.raises(sk.FileFormatError, match=r"'gone\.h5', which cannot be opened"):
        sk.load(path, follow_external=True)
