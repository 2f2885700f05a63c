import io
import os
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import sparsekit as sk
from tests.files.helpers import anndata_file, random_matrix, run_script

MATRIX = sp.csr_array([[1.0, 0, 2], [0, 3, 0]])


def test_mutated_files_neither_crash_nor_hang(tmp_path):
    counts = run_script("mutations", tmp_path, 120)
    assert len(counts) == 16
    for name, outcomes in counts.items():
        assert outcomes["refused"] > 20, name
        assert not (name.startswith("checked") and "changed" in outcomes), name


def multiply(path):
    with sk.open(path) as F:
        return F @ np.ones(F.shape[1])


def multiply_transposed(path):
    with sk.open(path) as F:
        return F.T @ np.ones(F.shape[0])


def select(path):
    with sk.open(path) as F:
        return F[:]


@pytest.mark.parametrize("read", [sk.load, multiply, multiply_transposed, select])
@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("indices", [0, 3, 1], r"indices\[1\] is 3; expected 0 <= index < 3"),
        ("indices", np.int32([0, -1, 1]), r"indices\[1\] is -1"),
        ("indices", np.uint64([0, 2**32 + 1, 1]), r"4294967297"),
        ("indices", [0, 1.5, 1], r"indices holds 1.5"),
        ("indices", [0, 2], r"3 values and 2 indices"),
        ("indptr", [0, 2, 4], r"pointers end at 4 and there are 3 entries"),
        ("indptr", [0, 2, 2**32 + 3], r"4,?294,?967,?299"),
        ("indptr", [0, 4, 3], r"fall"),
        ("indptr", [1, 2, 3], r"start"),
        ("indptr", [0, 3], r"2 pointers; expected 3"),
        ("data", [b"a", b"b", b"c"], r"expected numbers"),
        ("data", np.ones((3, 1)), r"expected one dimension"),
        ("data", None, r"no dataset 'data'"),
    ],
)
def test_wrong_counts_and_indices(path, read, key, array, message):
    with h5py.File(anndata_file(path, MATRIX), "r+") as file:
        del file["X"][key]
        if array is not None:
            file["X"][key] = array
    with pytest.raises(sk.FileFormatError, match=f"matrix, 'X': .*{message}"):
        read(path)


def hollow_hdf5(path, chunks):
    with h5py.File(path, "w") as file:
        file.attrs.update({"format": "csr", "shape": (1, 10**8)})
        file["indptr"] = [0, 10**8]
        for key in ("data", "indices"):
            file.create_dataset(key, (10**8,), "i4", chunks=chunks)


def hollow_npz(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**8,)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("b.npy", header.getvalue())


def hollow_dense(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("D", (10**8, 10**8), "f8", chunks=(9, 9))


def hollow_text(path, entries):
    path.write_text(f"%%MatrixMarket matrix coordinate real general\n9 9 {entries}\n1 1 1\n")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda path: hollow_hdf5(path, None), sk.FileFormatError, "more than the file holds"),
        (lambda path: hollow_hdf5(path, (999,)), sk.FileFormatError, "more than the file holds"),
        (hollow_npz, sk.FileFormatError, "needs 800,000,000 bytes and the file holds 0"),
        (hollow_dense, MemoryError, "needs 80,000,000,000 MB"),
        (lambda path: hollow_text(path, 10**7), sk.FileFormatError, "the file holds 1;"),
        (lambda path: hollow_text(path, 10**15), MemoryError, "entries that line 2 declares"),
    ],
)
def test_a_boastful_header_allocates_nothing_large(path, make, error, message):
    make(path)
    tracemalloc.start()
    try:
        with pytest.raises(error, match=message):
            sk.load(path)
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [sk.load, select])
def test_unwritten_parts_of_a_dense_dataset_are_zeros_only_if_it_says_so(path, read):
    def write(rows, matlab=False, **options):
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("D", (5, 5), "f8", **options)
            dataset[:rows] = 1
            dataset.attrs.update({"MATLAB_class": b"double"} if matlab else {})
        return read(path).sum()

    for rows, options in (0, {}), (4, {"chunks": (2, 2)}), (4, {"chunks": (2, 5), "fillvalue": 9}):
        with pytest.raises(sk.FileFormatError, match=r"never written.*fillvalue=0"):
            write(rows, **options)
    assert write(5, chunks=(2, 2)) == 25
    assert write(4, chunks=(2, 2), fillvalue=0) == write(4, matlab=True, chunks=(2, 2)) == 20


@pytest.mark.parametrize("name", ["A.h5", "A.npz", "A.mtx.gz"])
def test_a_truncated_file(tmp_path, rng, name):
    sk.save(path := tmp_path / name, random_matrix(rng))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(sk.FileFormatError, match="damaged or truncated"):
        sk.load(path)


def test_a_file_that_is_cut_while_it_is_open(path, rng):
    with sk.open(anndata_file(path, random_matrix(rng, (99, 99)))) as F:
        os.truncate(path, 3000)
        with pytest.raises(sk.FileFormatError, match="the file ends inside"):
            F @ np.ones(99)


def test_an_archive_that_has_lost_members_is_not_read_as_the_one_left(tmp_path):
    sk.save(path := tmp_path / "A.npz", MATRIX)
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + 33] = 16  # the first member's comment now covers the rest
    path.write_bytes(content)
    with pytest.raises(sk.FileFormatError, match="lost some members"):
        sk.load(path)


def test_a_damaged_chunk_among_those_inflated_in_parallel(path, rng):
    anndata_file(path, random_matrix(rng, (500, 500)), compression=1, chunks=(400,))
    with h5py.File(path, "r+") as file:
        _, chunk = file["X/data"].id.read_direct_chunk((40_000,))
        file["X/data"].id.write_direct_chunk((40_000,), chunk[:-1])
    with pytest.raises(sk.FileFormatError, match="damaged or truncated"):
        sk.load(path)


def test_what_is_no_matrix_file_at_all(tmp_path, path):
    with pytest.raises(FileNotFoundError):
        sk.load(path)
    with pytest.raises(IsADirectoryError):
        sk.load(tmp_path)
    with pytest.raises(TypeError, match="expected a path or an h5py group"):
        sk.load(MATRIX)
    path.write_bytes(bytes(range(256)))
    with pytest.raises(sk.FileFormatError, match="of no known kind"):
        sk.load(path)
