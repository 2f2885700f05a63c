"""Each rank's share of a file, and the command line under torchrun."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import sparsekit as sk
from sparsekit import distributed
from sparsekit.cli import main
from sparsekit.files._hdf5.arrays import StoredArray
from tests.distributed.jobs import ENVIRONMENT, PATIENCE
from tests.distributed.on_ranks import spread
from tests.helpers import assert_product, draw, laplacian, relative_residual, with_row_lengths


def load_and_multiply(path, name=None, output=None):
    A = distributed.load(path, "A")
    product = A @ distributed.load_vector(path.with_name(name or path.name), A, None)
    distributed.save_vector(output or path.with_name("y.npy"), A, product)
    return A.rows


@pytest.mark.parametrize(
    ("n", "format", "vectors", "columns"),
    [
        (50, "csr", "x.h5", ()),
        (50, "csc", "x.h5", (3,)),
        (50, "csr", "x.npy", (3,)),
        (50, "csr", "x.mtx", ()),
        (2, "csr", "x.h5", ()),
    ],
)
def test_the_ranks_read_and_write_their_shares(three, rng, tmp_path, n, format, vectors, columns):
    S, x = with_row_lengths(rng, rng.integers(1, 7, size=n), n), draw(rng, (n, *columns))
    sk.save(tmp_path / "A.h5", S.asformat(format), "A", compression="gzip")
    sk.save(tmp_path / vectors, x)
    three.run(load_and_multiply, tmp_path / "A.h5", vectors)
    assert_product(np.load(tmp_path / "y.npy"), S, x)


def test_a_plain_dataset_is_read_in_parts(three, rng, tmp_path):
    S, x = laplacian(20), draw(rng, (20, 2), complex)
    sk.save(tmp_path / "A.h5", S, "A")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = x
    three.run(load_and_multiply, tmp_path / "A.h5", "x.h5")
    assert_product(np.load(tmp_path / "y.npy"), S, x)


def misuse(how, path):
    A, whole = spread(laplacian(9)), np.ones(9)
    {
        "save the whole": lambda: distributed.save_vector(path, A, whole),
        "gather the whole": lambda: distributed.gather(whole, A),
        "save without A": lambda: distributed.save_vector(path, whole, "x"),
        "load without A": lambda: distributed.load_vector(path, "x"),
    }[how]()


@pytest.mark.parametrize("how", ["save the whole", "gather the whole"])
def test_a_whole_vector_on_each_rank_is_refused(three, tmp_path, how):
    assert "pass x[A.rows]" in str(three.error(misuse, how, tmp_path / "x.h5"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", ["save without A", "load without A"])
def test_a_vector_needs_its_matrix(three, tmp_path, how):
    assert "expected a DistributedMatrix" in str(three.error(misuse, how, tmp_path / "x.h5"))


def count_what_is_read(path):
    counts = []
    with pytest.MonkeyPatch.context() as patch:
        read = StoredArray.read
        patch.setattr(StoredArray, "read", lambda c, a, b: counts.append(b - a) or read(c, a, b))
        A = distributed.load(path)
        distributed.load_vector(path, A, "b")
    return A.rows, sum(counts)


def test_a_rank_reads_its_own_rows_alone_and_a_fair_share(three, rng, tmp_path):
    S = with_row_lengths(rng, np.linspace(1, 40, 12_000).astype(int), 12_000)
    sk.save(tmp_path / "A.h5", S, "A")
    sk.save(tmp_path / "A.h5", np.ones(12_000), "b")
    S = sk.load(tmp_path / "A.h5")
    for rows, count in three.run(count_what_is_read, tmp_path / "A.h5"):
        height, entries = rows.stop - rows.start, S[rows].nnz
        assert 0 <= count - 2 * (entries + height) < 100
        assert entries + 4 * height == pytest.approx((S.nnz + 48_000) / 3, rel=0.03)
        assert rows.start % 60 == 0


@pytest.mark.parametrize(
    ("dataset", "at", "value"),
    [("indices_1", -1, 99), ("pointers_to_1", 25, 1), ("pointers_to_1", 0, 1)],
)
def test_damage_in_one_ranks_rows_stops_all(three, tmp_path, dataset, at, value):
    sk.save(tmp_path / "A.h5", laplacian(30), "A")
    with h5py.File(tmp_path / "A.h5", "r+") as file:
        file["A"][dataset][at] = value
    assert type(three.error(load_and_multiply, tmp_path / "A.h5")) is sk.FileFormatError


def test_files_that_do_not_suit_are_refused_on_all_ranks(three, tmp_path):
    path = tmp_path / "A.h5"
    assert type(three.error(load_and_multiply, path)) is FileNotFoundError
    for A, words in (sp.eye_array(4, 5).tocsr(), "square"), (laplacian(4).tocoo(), "convert"):
        sk.save(path, A, "A", overwrite=True)
        assert words in str(three.error(load_and_multiply, path))
    sk.save(path, laplacian(4), "A", overwrite=True)
    sk.save(tmp_path / "x.npy", np.ones(5))
    assert "expected 4 values" in str(three.error(load_and_multiply, path, "x.npy"))
    wide = sp.coo_array(([1.0], ([0], [0])), shape=(4, 10**14))
    sk.save(tmp_path / "wide.mtx", wide)
    error = three.error(load_and_multiply, path, "wide.mtx")
    assert type(error) is MemoryError
    assert "wide.mtx: its dense form needs" in str(error)
    sk.save(tmp_path / "x.npy", np.ones(4), overwrite=True)
    error = three.error(load_and_multiply, path, "x.npy", tmp_path / "x.npy")
    assert type(error) is FileExistsError


def load_own_files(matrices, vectors):
    rank = distributed.init().rank
    A = distributed.load(matrices[rank], "A")
    return A @ distributed.load_vector(vectors[rank][0], A, vectors[rank][1])


def test_ranks_may_read_copies_of_a_file_but_never_a_blend_of_several(three, tmp_path):
    one, copy, other = (tmp_path / f"{name}.h5" for name in ("one", "copy", "other"))
    for path, factor in (one, 1), (other, 2):
        for name, value in {"A": laplacian(9), "b": np.ones(9), "c": np.zeros(9)}.items():
            sk.save(path, factor * value, name)
    shutil.copy(one, copy)
    same, b = [one, copy, one], [(one, "b"), (one, "b"), (copy, "b")]
    assert_product(np.concatenate(three.run(load_own_files, same, b)), laplacian(9), np.ones(9))
    for *arguments, words in [
        ([one, other, one], b, "checksum of the file"),
        (same, [*b[:2], (other, "b")], "checksum of the file"),
        (same, [*b[:2], (one, "c")], "on rank 0 and 'c'"),
    ]:
        assert words in str(three.error(load_own_files, *arguments))


def test_torchrun_solves_a_file(rng, tmp_path):
    S, b = laplacian(20, 20), draw(rng, 400)
    sk.save(tmp_path / "A.h5", S, "A")
    sk.save(tmp_path / "A.h5", b, "b")
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launch} --local-addr 127.0.0.1 -m sparsekit solve A.h5 --rhs-name b"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *command.split(),
            "--output-name=x",
            "--json",
        ],
        cwd=tmp_path,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    report, x = json.loads(done.stdout), sk.load(tmp_path / "A.h5", "x")
    assert (report["ranks"], report["nnz"], report["converged"]) == (2, S.nnz, True)
    assert report["residual"] == pytest.approx(relative_residual(S, x, b), rel=1e-5)


def run_command(*arguments):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
        status = main(["solve", *map(str, arguments), "--distributed", f"--timeout={PATIENCE}"])
    return status, out.getvalue(), errors.getvalue()


def run_on_a_full_disk(*arguments):
    with mock.patch("sparsekit.cli.solve.write", side_effect=OSError("no space")):
        return run_command(*arguments)


def test_a_failed_write_is_reported_once(three, tmp_path):
    sk.save(path := tmp_path / "A.h5", laplacian(9))
    first, *others = three.run(run_on_a_full_disk, path, "-o", tmp_path / "x", "--json")
    assert (first[0], json.loads(first[1])) == (2, {"error": "rank 0: no space"})
    assert others == [(2, "", "")] * 2


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ([], 0, "on 3 ranks"),
        (["--maxiter", 2], 1, "No solution was written"),
        (["--rhs", "absent.npy"], 2, "rank 0: absent.npy: No such file"),
        (["--method", "direct"], 2, "across ranks"),
        (["--max-memory", 9], 2, "leave out --max-memory"),
        (["--plot", "history.doc"], 2, "--plot is history.doc"),
    ],
)
def test_rank_0_speaks_and_all_exit_alike(three, tmp_path, options, status, words):
    sk.save(tmp_path / "A.h5", laplacian(9, 9))
    first, *others = three.run(run_command, tmp_path / "A.h5", "-o", tmp_path / "x.npy", *options)
    assert first[0] == status
    assert words in first[1] + first[2]
    assert others == [(status, "", "")] * 2
    assert (tmp_path / "x.npy").exists() == (status == 0)
