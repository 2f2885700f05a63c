"""Sparse matrix times dense matrix: CSR against MKL and SciPy, BSR against torch and dense BLAS."""

import numpy as np
import scipy.sparse as sp
import torch

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio
from benchmarks.matrices import as_tensor
from benchmarks.spmv import compare


def run() -> None:
    compare("B", 32)
    table = Table(
        "BSR SpMM, float32, n = 4096, 512 columns, a quarter of the blocks",
        *("block", "torch BSR", "dense (the faster BLAS)", "`A @ B`", "GFLOP/s"),
        *("of the dense flop rate", "vs torch"),
    )
    speedups = [_measure_bsr(table, block) for block in (16, 32, 128)]
    table.add("geometric mean", *[""] * 5, ratio(*speedups))


def _measure_bsr(table: Table, block: int, n: int = 4096, columns: int = 512) -> float:
    rng = np.random.default_rng(0)
    pattern = sp.random_array((n // block,) * 2, density=0.25, format="csr", rng=rng)
    values = rng.standard_normal((pattern.nnz, block, block), np.float32)
    S = sp.bsr_array((values, pattern.indices, pattern.indptr), (n, n))
    A, T, D, B = sk.from_scipy(S), as_tensor(S), S.toarray(), rng.random((n, columns), np.float32)
    D_tensor, B_tensor = torch.from_numpy(D), torch.from_numpy(B)
    times = race(
        {
            "torch": lambda: T @ B_tensor,
            "NumPy dense": lambda: D @ B,
            "torch dense": lambda: D_tensor @ B_tensor,
            "A": lambda: A @ B,
        },
        close_to(D.astype(float) @ B, 1e-5),
    )
    dense, ours = min(times["NumPy dense"], times["torch dense"]), times["A"]
    table.add(
        *(block, *map(duration, (times["torch"], dense, ours))),
        f"{2 * S.nnz * columns / ours / 1e9:.0f}",
        *(f"{S.nnz / D.size * dense / ours:.0%}", ratio(times["torch"] / ours)),
    )
    return times["torch"] / ours
