"""Sparse matrix times dense matrix: CSR against MKL and SciPy, BSR against torch and dense BLAS."""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, means, memory_bandwidth, race, ratio
from benchmarks.matrices import as_tensor, suite


def run() -> None:
    table = Table(
        "CSR SpMM, float64, 32 columns",
        *("matrix", "SciPy", "MKL", "`A @ B`", "`op @ B`", "`A` of copy rate"),
        *("`A` vs the faster peer", "`op` vs the faster peer"),
    )
    speedups = [_measure_csr(table, name, matrix) for name, matrix in suite().items()]
    table.add("geometric mean", *[""] * 5, *means(speedups))
    table = Table(
        "BSR SpMM, float32, n = 4096, 512 columns, a quarter of the blocks",
        *("block", "torch BSR", "dense (the faster BLAS)", "`A @ B`", "GFLOP/s"),
        *("of the dense flop rate", "vs torch"),
    )
    for block in 16, 32, 128:
        _measure_bsr(table, block)


def _measure_csr(table: Table, name: str, S: Any) -> tuple[float, ...]:
    A, T, B = sk.from_scipy(S), as_tensor(S), np.random.default_rng(0).random((S.shape[1], 32))
    op, B_tensor = A.to("cpu"), torch.from_numpy(B)
    times = race(
        {
            "SciPy": lambda: S @ B,
            "MKL": lambda: T @ B_tensor,
            "A": lambda: A @ B,
            "op": lambda: op @ B,
        },
        close_to(S @ B, 1e-13),
    )
    peer, rate = min(times["SciPy"], times["MKL"]), (12 * S.nnz + 2 * B.nbytes) / times["A"]
    speedups = peer / times["A"], peer / times["op"]
    share = f"{rate / memory_bandwidth():.0%}"
    table.add(name, *map(duration, times.values()), share, *map(ratio, speedups))
    return speedups


def _measure_bsr(table: Table, block: int, n: int = 4096, columns: int = 512) -> None:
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
