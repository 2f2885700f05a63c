"""Matrices, oracles and the list of devices that the tests share."""

import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

import sparsekit as sk

ROOT = Path(__file__).parents[1]

# Each device, with the types in which it multiplies and iterates.
DEVICES = {
    "cpu": [np.float32, np.float64, np.complex64, np.complex128],
    "neuron-emu": [np.float32],
}

# Without a GPU, Triton interprets the CUDA kernels. That is slow, so fewer types are tried.
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if find_spec("triton"):
    DEVICES["cuda"] = DEVICES["cpu"] if HAS_GPU else [np.complex128]
    if not HAS_GPU:
        from tests.quick_interpreter import patch_language_once, use_large_tiles

        patch_language_once()
        use_large_tiles()


def several(kind, count):
    """So many devices of a kind, going round again if there are too few."""
    return (sk.devices(kind) * count)[:count]


def draw(rng, shape, dtype=np.float64):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def double(array):
    return array.astype(np.promote_types(array.dtype, np.float64))


def assert_product(result, matrix, dense):
    """Each element is within the rounding of its own sum, by SciPy in double precision."""
    wide = matrix._with_data(double(matrix.data))
    sizes = wide._with_data(np.abs(wide.data)) @ np.abs(double(dense))
    expected = np.reshape(wide @ double(dense), (matrix.shape[0], *dense.shape[1:]))
    assert result.shape == expected.shape
    assert np.all(np.abs(result - expected) <= 16 * np.finfo(result.dtype).eps * sizes)


def relative_residual(matrix, x, b):
    return np.linalg.norm(b - matrix @ double(x), axis=0) / np.linalg.norm(double(b), axis=0)


def laplacian(*sizes, dtype=np.float64):
    """Second differences on a grid, with Dirichlet boundaries."""
    total = None
    for n in sizes:
        line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
        total = line if total is None else sp.kronsum(total, line)
    return sp.csr_array(total).astype(dtype)


def neumann(*sizes):
    """The same with free boundaries, so singular."""
    A = laplacian(*sizes)
    return (A - sp.diags_array(A.sum(1))).tocsr()


def with_row_lengths(rng, lengths, columns, dtype=np.float64):
    """CSR with random columns, so unsorted and with duplicates, and some explicit zeros."""
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    indices = rng.integers(max(columns, 1), size=indptr[-1], dtype=np.int32)
    data = draw(rng, indptr[-1], dtype)
    data[::17] = 0
    return sp.csr_array((data, indices, indptr), shape=(len(lengths), columns))


def with_blocks(rng, grid, blocksize, dtype=np.float64, per_row=3):
    """BSR with unsorted and repeated blocks, and some empty block rows."""
    pattern = with_row_lengths(rng, rng.integers(2 * per_row, size=grid[0]), grid[1])
    arrays = draw(rng, (pattern.nnz, *blocksize), dtype), pattern.indices, pattern.indptr
    return sp.bsr_array(arrays, shape=np.multiply(grid, blocksize))


def run_python(code, *arguments, timeout=300, **environment):
    """Run a script in a new interpreter, which must succeed, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=ROOT,
        env={**os.environ, **environment},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
