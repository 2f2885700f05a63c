import tracemalloc
from pathlib import Path

import anndata
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsekit as sk
from tests.files.helpers import anndata_file, assert_same, random_matrix

PEERS = {
    "B.h5": sk.load,
    "B.h5ad": lambda path: anndata.read_h5ad(path).X,
    "B.mtx.gz": lambda path: scipy.io.mmread(path, spmatrix=False),
    "B.npz": sp.load_npz,
}


@pytest.mark.parametrize("output", PEERS)
@pytest.mark.parametrize("source", ["csr", "csc", "text"])
def test_every_route(run, rng, source, output):
    matrix = random_matrix(rng, (60, 50), complex)
    if source == "text":
        with Path("A").open("wb") as file:
            scipy.io.mmwrite(file, matrix)
    else:
        anndata_file("A", matrix.asformat(source))
    done = run(f"convert A {output} --max-memory 0.05")
    assert (done.status, done.err) == (0, "")
    assert ("streamed" in done.out) == (source != "text" and output != "B.npz")
    assert_same(PEERS[output](output), matrix)


@pytest.mark.parametrize("wanted", ["csr", "csc", "coo"])
def test_reordering_sorts_and_keeps_the_metadata(run, rng, wanted):
    matrix = random_matrix(rng, (60, 50), format="csc")
    sk.save("A.h5", matrix, "K", metadata={"unit": "N"})
    run(f"convert A.h5 A.h5 --output-name L --sparse-format {wanted} --max-memory 0.05 --checksum")
    info = sk.list_matrices("A.h5")["L"]
    assert (info.format, info.metadata) == (wanted, {"unit": "N"})
    assert sk.load("A.h5", "L").data.tolist() == matrix.tocsr().asformat(wanted).data.tolist()
    assert_same(sk.load("A.h5", "K"), matrix)
    assert "left out: the metadata, L" in run("convert A.h5 B.mtx --name K").out


def test_text_becomes_a_file_that_streams(run):
    scipy.io.mmwrite("A.mtx", sp.eye_array(3))
    assert "converting" in run("convert A.mtx A.h5", terminal=True).err
    with sk.open("A.h5") as F:
        assert (F @ [1.0, 2, 3]).tolist() == [1, 2, 3]


@pytest.mark.parametrize("output", ["B.h5", "B.mtx"])
def test_streaming_keeps_to_the_budget(run, output):
    matrix = sp.diags_array(np.ones(45), offsets=range(45), shape=(20_000, 20_000), format="csr")
    anndata_file("A.h5", matrix)
    run(f"convert A.h5 {output}")  # imports
    tracemalloc.start()
    done = run(f"convert A.h5 {output} --max-memory 2 --overwrite")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (done.status, peak < 2e6) == (0, True)


def test_a_failure_loses_nothing(run):
    anndata_file("bad.h5", sp.csr_array(([1.0], [5], [0, 1]), shape=(1, 2)))
    sk.save("B.h5", sp.eye_array(2))
    before = Path("B.h5").read_bytes()
    run("convert bad.h5 B.h5").assert_refused("--overwrite")
    run("convert bad.h5 B.h5 --overwrite").assert_refused("indices[0] is 5")
    assert Path("B.h5").read_bytes() == before


def test_the_order_asked_for_is_given_or_refused(run, rng):
    matrix = random_matrix(rng)
    sk.save("A.h5", matrix)
    run("convert A.h5 B.mtx --sparse-format csc")
    assert sk.load("B.mtx").data.tolist() == matrix.tocsc().data.tolist()
    assert_same(sk.load("B.mtx"), matrix)
    run("convert A.h5 B.h5ad --sparse-format coo").assert_refused("AnnData cannot hold")


@pytest.mark.parametrize(
    "line",
    [
        "z.npz z.npz --name A",
        "z.npz link.npz --name A",
        "noted.npz noted.npz",
        "m.mat m.mat --name A --format npz",
        "m.mat m.mat --name A --format binsparse --output-name B",
        "A.mtx A.mtx",
        "two.h5ad two.h5ad --name layers/counts",
    ],
)
def test_converting_in_place_loses_nothing(run, line):
    matrix = sp.eye_array(2, format="csr")
    np.savez("z.npz", A=np.eye(2), b=np.ones(2))
    Path("link.npz").symlink_to("z.npz")
    parts = {key: getattr(matrix, key) for key in ("data", "indices", "indptr", "shape", "format")}
    np.savez("noted.npz", note="not a matrix", **parts)
    scipy.io.savemat("m.mat", {"A": matrix, "note": "not a matrix"})
    scipy.io.mmwrite("A.mtx", matrix, comment="where it came from")
    sk.save("two.h5ad", matrix)
    sk.save("two.h5ad", 2 * matrix, "layers/counts")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for option in "", "--overwrite":
        run(f"convert {line} {option}").assert_refused("is the input")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("file", ["A.npz", "A.h5"])
def test_a_matrix_alone_is_converted_in_place(run, rng, file):
    sk.save(file, matrix := random_matrix(rng))
    assert run(f"convert {file} {file} --sparse-format csc --overwrite").status == 0
    assert sk.load(file).format == "csc"
    assert_same(sk.load(file), matrix)


def test_a_streamed_copy_has_one_index_type(run, rng):
    sk.save("A.h5", random_matrix(rng))
    run("convert A.h5 B.h5ad")
    X = anndata.read_h5ad("B.h5ad").X
    assert X.indptr.dtype == X.indices.dtype == np.int32
