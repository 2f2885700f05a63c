import csv
import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import scipy.sparse as sp


def random_matrix(rng, shape=(23, 17), dtype=np.float64, format="csr", density=0.2):
    """Values that use all of their type's bits, so that a trip through another type shows."""
    pattern = sp.random_array(shape, density=density, format="csr", rng=rng)
    pattern.data = random_values(rng, pattern.nnz, dtype)
    return pattern.asformat(format)


def random_values(rng, count, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.ones(count, bool)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype)
    parts = rng.normal(size=count * (2 if dtype.kind == "c" else 1))
    return parts.astype(np.finfo(dtype).dtype).view(dtype)


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


def assert_same(actual, expected):
    """The same shape, type and values."""
    np.testing.assert_array_equal(dense(actual), dense(expected), strict=True)


def index_rows(folder):
    with (folder / "INDEX.tsv").open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def put_arrays(group, matrix, **options):
    for key in ("data", "indices", "indptr"):
        group.create_dataset(key, data=getattr(matrix, key), **options)
    return group


def put_anndata(group, matrix, **options):
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
    return put_arrays(group, matrix, **options)


def anndata_file(path, matrix, **options):
    """A file that owes nothing to sparsekit's writer."""
    with h5py.File(path, "w") as file:
        put_anndata(file.create_group("X"), matrix, **options)
    return path


def run_script(module, *arguments):
    """What a module of these tests prints, as JSON, from a process that is free to crash."""
    command = [sys.executable, "-m", f"tests.files.{module}", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)
