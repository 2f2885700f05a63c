"""Trainium: the emulator's counters and estimates, beside a chip's times if there is one."""

from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio
from benchmarks.matrices import poisson, power_law
from sparsekit.kernels import get_backend
from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.hardware import LAUNCH_SECONDS

N = 8192
BLOCK_SECONDS = 0.43e-6
"""The Tensor engines' bound for a float32 block times 512 columns, on one logical core.

The estimate rests on the same rate, so their ratio shows only that no other engine is busier and
that the cores are balanced. The published times show how far a chip falls short of it.
"""

# The trnsparse project's times on one logical core of a Trn2, by share of blocks and columns. With
# every block present, ours is a dense matmul, and stands for the vendor's too.
PUBLISHED = {
    (0.01, 512): {"BSR": 0.25e-3},
    (0.1, 512): {"BSR": 0.39e-3},
    (0.25, 512): {},
    (0.5, 512): {"BSR": 1.50e-3},
    (1.0, 512): {"BSR": 2.59e-3, "dense": 2.69e-3},
    (1.0, 128): {"dense": 0.85e-3},
}


def run() -> None:
    _blocks()
    _entries()
    _packing()
    _solves()


def random_blocks(share: float) -> Any:
    rng = np.random.default_rng(0)
    pattern = sp.random_array((N // 128,) * 2, density=share, format="csr", rng=rng)
    values = rng.random((pattern.nnz, 128, 128), np.float32)
    return sp.bsr_array((values, pattern.indices, pattern.indptr), (N, N))


def random_entries(density: float) -> Any:
    return sp.random_array((N, N), density=density, format="csr", dtype=np.float32, rng=0)


def operand(columns: int) -> Any:
    return np.random.default_rng(1).standard_normal((N, columns), np.float32)


def emulate(S: Any, B: Any) -> emulator.Profile:
    """The counters of `S @ B`, once its result has been checked."""
    op = sk.from_scipy(S).to("neuron-emu")
    with emulator.profile() as counts:
        result = op @ B
    _check_product(S, B, result)
    return counts


def _check_product(S: Any, B: Any, result: Any) -> None:
    # One random mix of the columns sees them all, at a small part of the cost of SciPy's product.
    mix = np.random.default_rng(2).standard_normal(B.shape[1])
    close_to(S @ (B @ mix), 1e-5)(result @ mix)


def _blocks() -> None:
    table = Table(
        f"Trainium BSR, float32, n = {N}",
        *("blocks", "columns", "estimate", "estimate over the bound", "reads of a block"),
        *("busier core over the other", "published Trn2 time over the estimate", "on this chip"),
    )
    for (share, columns), published in PUBLISHED.items():
        S, B = random_blocks(share), operand(columns)
        counts = emulate(S, B)
        cores, estimate = counts.records[0].cores, counts.estimated_seconds
        bound = LAUNCH_SECONDS + len(S.indices) * BLOCK_SECONDS
        idler, busier = sorted(core.estimated_seconds for core in cores)
        table.add(
            *(f"{share:.0%}", columns, duration(estimate)),
            ratio(estimate / bound) if columns == 512 else "",
            f"{sum(core.dma_bytes['blocks'] for core in cores) / S.data.nbytes:.2f}",
            ratio(busier / idler),
            ", ".join(f"{name} {ratio(time / estimate)}" for name, time in published.items()),
            _time_product(S, B),
        )


def _entries() -> None:
    table = Table(
        f"Trainium CSR, float32, n = {N}, 0.1% dense",
        *("columns", "launches", "estimate", "DMA", "of entries, gathered rows and output"),
        *("of the dense matrix", "on this chip"),
    )
    S = random_entries(0.001)
    for columns in 1, 128:
        B = operand(columns)
        counts, least = emulate(S, B), S.nnz * (8 + 4 * columns) + B.nbytes
        table.add(
            *(columns, counts.launches, duration(counts.estimated_seconds)),
            *(f"{counts.dma_bytes / 1e6:.1f} MB", ratio(counts.dma_bytes / least)),
            *(f"{counts.dma_bytes / (4 * N * N):.1%}", _time_product(S, B)),
        )


def _packing() -> None:
    table = Table(
        "Trainium packing, float32, 10⁶ rows",
        *("matrix", "layout", "packing on this host", "bytes over CSR's", "slots for each entry"),
        *("SpMV estimate", "on this chip"),
    )
    matrices = {
        "Poisson 1000²": poisson(1000, 1000),
        "Poisson 100³": poisson(100, 100, 100),
        "power-law graph": power_law(1_000_000, 3_000_000),
    }
    for name, double in matrices.items():
        A, x = sk.from_scipy(double.astype(np.float32)), np.ones((double.shape[1], 1), np.float32)
        x[::3] = -1
        packing = race({"pack": partial(A.to, "neuron-emu")}, rounds=3)["pack"]
        counts, op = emulate(A.to_scipy(), x), A.to("neuron-emu")
        slots = sum(c.dma_bytes["indices"] for each in counts.records for c in each.cores) / 4
        table.add(
            *(name, op.layout, duration(packing)),
            ratio(op.nbytes / (A.data.nbytes + A.indices.nbytes + A.indptr.nbytes)),
            *(f"{slots / A.nnz:.2f}", duration(counts.estimated_seconds)),
            _time_product(A.to_scipy(), x),
        )


def _solves() -> None:
    table = Table(
        "Trainium solves, float64 to 1e-10 with Jacobi",
        *("problem", "method", "true residual", "iterations", "on the CPU", "launches"),
        *("estimate for the launches", "on this chip"),
    )
    for side, method in (64, "cg"), (160, "cg"), (32, "gmres"), (32, "bicgstab"), (32, "minres"):
        A = poisson(side, side)
        b = np.random.default_rng(0).standard_normal(side * side)
        options = {"method": method, "rtol": 1e-10}
        with emulator.profile() as counts:
            result = sk.solve(A, b, device="neuron-emu", **options)
        residual = np.linalg.norm(b - A @ result.x) / np.linalg.norm(b)
        measured = "no chip"
        if _has_chip():
            solver = sk.Solver(A, device="neuron", **options)
            measured = duration(race({"chip": partial(solver.solve, b)})["chip"])
        table.add(
            *(f"Poisson {side}²", method, f"{residual:.1e}", result.iterations),
            *(sk.solve(A, b, **options).iterations, counts.launches),
            *(duration(counts.estimated_seconds), measured),
        )


def _time_product(S: Any, B: Any) -> str:
    """With the operands resident. Reading back one row waits for the launches."""
    if not _has_chip():
        return "no chip"
    backend = get_backend("neuron")
    op, resident = sk.from_scipy(S).to("neuron"), backend.to_device(B)
    _check_product(S, B, backend.to_host(op @ resident))
    return duration(race({"chip": lambda: backend.to_host((op @ resident)[:1])})["chip"])


@cache
def _has_chip() -> bool:
    try:
        get_backend("neuron")
    except RuntimeError:
        return False
    return True
