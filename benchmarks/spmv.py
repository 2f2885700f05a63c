"""Sparse matrix times vector, as it stands and packed, against MKL and SciPy."""

from typing import Any

import numpy as np
import torch

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, means, memory_bandwidth, race, ratio
from benchmarks.matrices import as_tensor, suite


def run() -> None:
    table = Table(
        f"SpMV, float64 (memory copies at {memory_bandwidth() / 1e9:.0f} GB/s)",
        *("matrix", "entries", "SciPy", "MKL", "`A @ x`", "`op @ x`", "layout"),
        *("packing, in products", "`op` of copy rate"),
        *("`A` vs SciPy", "`A` vs MKL", "`op` vs MKL"),
    )
    speedups = [_measure(table, name, matrix) for name, matrix in suite().items()]
    table.add("geometric mean", *[""] * 8, *means(speedups))


def _measure(table: Table, name: str, S: Any) -> tuple[float, ...]:
    A, T, x = sk.from_scipy(S), as_tensor(S), np.random.default_rng(0).random(S.shape[1])
    op, x_tensor = A.to("cpu"), torch.from_numpy(x)
    times = race(
        {
            "SciPy": lambda: S @ x,
            "MKL": lambda: T @ x_tensor,
            "A": lambda: A @ x,
            "op": lambda: op @ x,
        },
        close_to(S @ x, 1e-13),
        rounds=7,
    )
    packing = race({"pack": lambda: A.to("cpu")})["pack"]
    rate = (op.nbytes + 2 * x.nbytes) / times["op"]
    speedups = times["SciPy"] / times["A"], times["MKL"] / times["A"], times["MKL"] / times["op"]
    table.add(
        *(name, f"{S.nnz / 1e6:.1f}M", *map(duration, times.values()), op.layout),
        *(f"{packing / times['op']:.0f}", f"{rate / memory_bandwidth():.0%}"),
        *map(ratio, speedups),
    )
    return speedups
