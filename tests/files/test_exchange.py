"""Harwell-Boeing, Rutherford-Boeing and PETSc files, folders, and what is refused by name."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk
from tests.files.helpers import assert_same, random_matrix

POINTERS, INDICES = " 1 3 4\n", "122\n"  # a lower triangle, whose indices touch


def boeing(kind, values, format="(2E10.2)", vectors="", indices=INDICES):
    counts = [9, 1, 1, 2, 1][: 4 + bool(vectors)]
    return (
        f"{'Two springs':72}KEY\n{''.join(f'{count:14}' for count in counts)}\n"
        f"{kind:14}{2:14}{2:14}{3:14}{0:14}\n{'(3I2)':16}{'(3I1)':16}{format:20}{format:20}\n"
        f"{vectors}{POINTERS}{indices}{values}"
    )


VALUES = "  2.00E+00-1.000D 00\n  3.00E+00\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (boeing("RUA", VALUES), [[2, 0], [-1, 3]]),
        (boeing("RRA", VALUES), [[2, 0], [-1, 3]]),
        (boeing("rsa", VALUES, "(1P,2D10.2)").replace("\n", "\r\n"), [[2, -1], [-1, 3]]),
        (boeing("RZA", "  0.00E+00 0.25-100\n  0.00E+00\n"), [[0, -0.25e-100], [0.25e-100, 0]]),
        (boeing("CHA", "2. 0. 1. 5.\n3. 0.\n", "(4F5.1)"), [[2, 1 - 5j], [1 + 5j, 3]]),
        (boeing("psa", "", ""), [[1, 1], [1, 1]]),
        (boeing("iua", " 2-1 3\n", "(3I2)"), [[2, 0], [-1, 3]]),
    ],
)
def test_harwell_boeing(path, text, expected):
    path.write_bytes(gzip.compress(text.encode()))
    assert sk.load(path).toarray().tolist() == expected


def test_what_scipy_writes_as_harwell_boeing(path, rng):
    scipy.io.hb_write(path, matrix := random_matrix(rng, format="csc"))
    assert_same(sk.load(path), matrix)


def test_right_hand_sides_guesses_and_solutions(path):
    rest = "1. 2.\n3. 4.\n5. 6.\n7. 8.\n"
    path.write_text(boeing("RUA", VALUES + rest, vectors=f"{'F X':14}{2:14}{0:14}\n"))
    assert sk.load(path, "b").tolist() == [[1, 3], [2, 4]]
    assert sk.load(path, "solution").tolist() == [[5, 7], [6, 8]]
    path.write_text(boeing("RUA", VALUES + " 1 2\n2\n9.\n", vectors=f"{'M':14}{1:14}{1:14}\n"))
    assert sk.load(path).shape == (2, 2)
    assert sk.load(path, "b").toarray().tolist() == [[0], [9]]
    path.write_text(f"Loads\nrhsrd {'CASE':8} r{2:14}{1:14}{2:14}\n(2F5.1)\n  1.5 -2.5\n")
    assert sk.load(path).tolist() == [1.5, -2.5]


def test_both_triangles_under_a_symmetric_type_are_not_doubled(path):
    text = boeing("RSA", "2. -1.\n{}\n", indices="121\n")
    path.write_text(text.format("-1."))
    assert sk.load(path).toarray().tolist() == [[2, -1], [-1, 0]]
    path.write_text(text.format("5."))
    with pytest.warns(UserWarning, match="wrongly calls symmetric"):
        assert sk.load(path).toarray().tolist() == [[2, 5], [-1, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (boeing("RSE", VALUES), "unassembled elements"),
        (boeing("RUA", VALUES[:21]), "truncated"),
        (boeing("RUA", VALUES[:-5]), "inside a field of line 8"),
        (boeing("RUA", VALUES.replace("3.00", "3.O0")), r"line 8 .* \(2E10.2\)"),
        (boeing("RUA", "200 100\n300\n"), "line 7"),  # Fortran reads 2.00, and C reads 200
        (boeing("RUA", VALUES, "(2A10)"), "a format is"),
        (boeing("RUA", VALUES, indices="132\n"), "expected 0 <= index < 2"),
        ("# name: x\n# type: matrix\n# rows: 1\n# columns: 2\n 1.5 2\n", "Octave.*-v7"),
        ("Mat Object: 1 MPI process\n  type: seqdense\n1.5 2.\n", "PETSc's text"),
    ],
)
def test_text_that_is_refused_by_name(path, text, message):
    path.write_text(text)
    with pytest.raises(sk.FileFormatError, match=message):
        sk.load(path)


@pytest.mark.parametrize("integer", [">i4", ">i8"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_petsc(path, rng, integer, dtype):
    A = random_matrix(rng, dtype=dtype)
    b, D = A.data[:23], A.data[:6].reshape(2, 3)
    objects = [
        ([1211216, *A.shape, A.nnz, *np.diff(A.indptr), *A.indices], A.data),
        ([1211214, 23], b),
        ([1211216, 2, 3, -1], D),
    ]
    parts = [
        np.array(head, integer).tobytes() + v.astype(f">{dtype}").tobytes() for head, v in objects
    ]
    path.write_bytes(b"".join(parts))
    for name, expected in {None: A, "b": b, "A2": D}.items():
        assert_same(sk.load(path, name), expected)
    for cut in 1, D.nbytes - 4 * D.size or 4:  # the second leaves as many singles
        path.write_bytes(b"".join(parts)[:-cut])
        with pytest.raises(sk.FileFormatError, match="PETSc file is truncated"):
            sk.load(path)


def test_folders(tmp_path, rng):
    sk.save(tmp_path / "GSM1_matrix.mtx.gz", matrix := random_matrix(rng))
    (tmp_path / "._GSM1_matrix.mtx.gz").write_bytes(b"\0\5\x16\7")
    assert_same(sk.load(tmp_path), matrix)
    sk.save(tmp_path / "GSM2_matrix.mtx", matrix)
    with pytest.raises(IsADirectoryError, match=r"2 of Cell Ranger's matrix\.mtx"):
        sk.load(tmp_path)
    (tmp_path / "zarr.json").write_text("{}")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(".zgroup", "{}")
    for store in tmp_path, tmp_path / "a.zip":
        with pytest.raises(sk.FileFormatError, match=r"Zarr.*write_h5ad"):
            sk.load(store)


def test_octaves_hdf5_is_not_read_transposed(path):
    with h5py.File(path, "w") as file:
        file["K/value"], file["K"].attrs["OCTAVE_NEW_FORMAT"] = np.eye(2, 3), 1
    for name in None, "K", "K/value":
        with pytest.raises(ValueError, match="Octave"):
            sk.load(path, name)


@pytest.mark.parametrize(
    ("file", "name", "shape", "size"),
    [
        ("g20.rua", None, (400, 400), 1920),
        ("illc1033.rra", None, (1033, 320), 4732),
        ("illc1033.rra", "b", (1033,), 1033),
        ("mahindas.rua", None, (1258, 1258), 7682),
        ("mahindas.rua", "b", (1258, 55), 162),
        ("commanche_dual.rb", None, (7920, 7920), 2 * 19800 - 7920),
        ("denserhs.rb", None, (5, 2), 10),
        ("petsc-tiny_system", "b", (4,), 4),
        ("petsc-nh-complex-int32-float64", None, (12, 12), 46),
        ("petsc-ns-real-int64-float64", None, (12, 12), 46),
        ("petsc-spd-real-int32-float64", None, (12, 12), 46),
    ],
)
def test_real_files(data_dir, file, name, shape, size):
    matrix = sk.load(data_dir / "exchange" / file, name)
    assert (matrix.shape, matrix.size, matrix.dtype.kind == "c") == (shape, size, "complex" in file)


def test_real_files_against_other_readings(data_dir):
    folder = data_dir / "exchange"
    assert not (sk.load(folder / "cellranger3") != sk.load(data_dir / "hdf5/10x_v3.h5")).nnz
    assert np.linalg.eigvalsh(sk.load(folder / "petsc-spd-real-int32-float64").toarray()).min() > 0
    np.testing.assert_allclose(sp.linalg.norm(sk.load(folder / "illc1033.rra"), axis=0), 1)
    with pytest.warns(UserWarning, match="wrongly calls symmetric"):
        assert sk.load(folder / "young3c.csa").nnz == 3988
