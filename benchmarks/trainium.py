"""Trainium: the emulator's estimates, beside the CPU's times, and a chip's if there is one."""

from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, race, ratio
from benchmarks.matrices import blocks, diffusion, mesh, poisson, power_law
from sparsekit.kernels import get_backend
from sparsekit.kernels.trainium import emulator

with emulator.installed():
    import nki
    import nki.isa as nisa
    import nki.language as nl

N = 8192
SINGLE = np.dtype(np.float32)

# The trnsparse project's times on one logical core of a Trn2, by share of blocks and columns. With
# every block present, ours is a dense matmul, and stands for the vendor's too.
PUBLISHED = {
    (0.01, 512): {"BSR": 0.25e-3},
    (0.1, 512): {"BSR": 0.39e-3},
    (0.5, 512): {"BSR": 1.50e-3},
    (1.0, 512): {"BSR": 2.59e-3, "dense": 2.69e-3},
    (1.0, 128): {"dense": 0.85e-3},
}


# Its times for a gather of scalars, by the most columns of indices that one DMA takes.
GATHERED_ROWS = 96_278
PUBLISHED_GATHERS = {32: 0.49e-3, 1: 6.5e-3}


def run() -> None:
    print("\nEstimates are the emulator's, and not from a chip. The CPU's times are measured.")
    _calibration()
    _products()
    _steps()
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


def block_band(block_rows: int, count: int) -> Any:
    """A definite matrix of `count` dense blocks: those nearest to the diagonal of a ring."""
    rng, (i, j) = np.random.default_rng(0), np.triu_indices(block_rows, 1)
    nearest = np.argsort(np.minimum(j - i, block_rows + i - j), kind="stable")
    nearest = nearest[: (count - block_rows) // 2]
    kept = sp.coo_array((np.ones(len(nearest)), (i[nearest], j[nearest])), (block_rows,) * 2)
    kept = sp.csr_array(kept + sp.eye_array(block_rows))
    half = sp.bsr_array((rng.random((kept.nnz, 128, 128)) - 0.5, kept.indices, kept.indptr))
    return sp.bsr_array(half + half.T + 20.5 * sp.eye_array(half.shape[0]), blocksize=(128, 128))


_MATRICES = {
    "diffusion 160²": partial(diffusion, 160, 160),
    "diffusion 1000²": partial(diffusion, 1000, 1000),
    "diffusion 100³": partial(diffusion, 100, 100, 100),
    "small triangle mesh": partial(mesh, 10_000),
    "medium triangle mesh": partial(mesh, 100_000),
    "triangle mesh": partial(mesh, 1_000_000),
    "3×3 blocks": partial(blocks, 50_000),
    "power-law graph": partial(power_law, 1_000_000, 3_000_000),
    "10% of 128×128 blocks": partial(random_blocks, 0.1),
    "512 blocks of 128×128": partial(block_band, 64, 512),
}


@cache
def _matrix(name: str) -> Any:
    return _MATRICES[name]().astype(SINGLE)


def emulate(S: Any, B: Any, op: Any = None) -> emulator.Profile:
    """The counters of `S @ B` with the operands resident, once its result has been checked."""
    op, backend = op or sk.from_scipy(S).to("neuron-emu"), get_backend("neuron-emu")
    resident = backend.to_device(B)
    with emulator.profile() as counts:
        result = op @ resident
    _check_product(S, B, backend.to_host(result))
    return counts


@nki.jit
def _gather(x: Any, indices: Any, widest: int) -> Any:
    """As trnsparse gathers: one DMA a trip, of `widest` columns and then of fewer for the rest."""
    out = nl.ndarray(indices.shape, x.dtype, nl.shared_hbm)
    left = indices.shape[0] // 256
    first, width = nl.program_id() * left * 128, widest

    def gather(first: int, width: int, trip: Any) -> None:
        place = {"pattern": [[width, 128], [1, width]], "scalar_offset": first + trip * 128 * width}
        listed, rows = nl.ndarray((128, width), nl.int32), nl.ndarray((128, width), x.dtype)
        nisa.dma_copy(listed, indices.ap(**place))
        nisa.dma_copy(rows, x.ap([[1, 128 * width], [1, 1]], vector_offset=listed))
        nisa.dma_copy(out.ap(**place), rows)

    while left:
        trips, left = divmod(left, width)
        if trips:
            nl.fori_loop(0, trips, partial(gather, first, width))
        first, width = first + trips * 128 * width, width // 2
    return out


def gather_estimate(widest: int) -> float:
    indices = np.random.default_rng(0).integers(1000, size=(-(-GATHERED_ROWS // 256) * 256, 1))
    with emulator.profile() as counts:
        got = _gather[2](np.arange(1000, dtype=SINGLE)[:, None], indices.astype(np.int32), widest)
    close_to(np.sort(indices, axis=0), 0)(np.sort(got, axis=0))
    return counts.estimated_seconds


def step_estimate(A: Any, steps: int) -> float:
    """That of a step of CG with Jacobi, from two launches that differ by so many steps."""
    backend, n = get_backend("neuron-emu"), A.shape[0]
    b = np.random.default_rng(0).standard_normal((1, n), SINGLE)
    x, inverse = backend.zeros(1, n, SINGLE), backend.adopt((1 / A.diagonal()).astype(SINGLE)[None])
    fused = backend.pack(A, SINGLE, "auto").fuse("cg", x, backend.adopt(b), inverse, 0)
    assert fused is not None
    fused.run(1)
    with emulator.profile() as none:
        fused.run(0)
    with emulator.profile() as some:
        reports = fused.run(steps)
    assert len(reports) == steps
    residual = b[0] - A @ backend.fetch(x)[0]
    close_to(residual @ residual, 0.01)(reports[-1][0][0])
    return (some.estimated_seconds - none.estimated_seconds) / steps


def _check_product(S: Any, B: Any, result: Any) -> None:
    # One random mix of the columns sees them all, at a small part of the cost of SciPy's product.
    mix = np.random.default_rng(2).standard_normal(B.shape[1])
    close_to(S @ (B @ mix), 1e-5)(result @ mix)


def _calibration() -> None:
    table = Table(
        "The emulator's estimates against times published for a Trn2",
        *("work", "estimate", "published", "published over the estimate"),
    )
    for (share, columns), published in PUBLISHED.items():
        estimate = emulate(random_blocks(share), operand(columns)).estimated_seconds
        for name, time in published.items():
            work = f"{name}, n = {N}, {share:.0%} of blocks, {columns} columns"
            table.add(work, duration(estimate), duration(time), ratio(time / estimate))
    for widest, time in PUBLISHED_GATHERS.items():
        work = f"gather of {GATHERED_ROWS:,} scalars, {128 * widest:,} a DMA"
        estimate = gather_estimate(widest)
        table.add(work, duration(estimate), duration(time), ratio(time / estimate))


def _products() -> None:
    table = Table(
        "Trainium products, float32",
        *("matrix", "rows", "columns", "layout", "packing", "launches", "gathered rows an entry"),
        *("estimate", "estimate with copies", "CPU", "CPU over the estimate", "on this chip"),
    )
    cases = {
        "diffusion 1000²": [1],
        "diffusion 100³": [1],
        "triangle mesh": [1, 16],
        "3×3 blocks": [1, 16],
        "power-law graph": [1],
        "10% of 128×128 blocks": [1, 512],
    }
    for name, widths in cases.items():
        S = _matrix(name)
        A = sk.from_scipy(S)
        packing = race({"pack": partial(A.to, "neuron-emu")}, rounds=1, warm_up=False)["pack"]
        op, on_cpu = A.to("neuron-emu"), A.to("cpu")
        for columns in widths:
            B = np.random.default_rng(1).standard_normal((S.shape[1], columns), SINGLE)
            counts = emulate(S, B, op)
            with emulator.profile() as with_copies:
                op @ B
            cpu = race({"cpu": partial(on_cpu.matvec, B.squeeze())})["cpu"]
            table.add(
                *(name, f"{S.shape[0]:,}", columns, op.layout, duration(packing), counts.launches),
                f"{counts.gathered_rows / S.nnz:.2f}",
                *map(duration, (counts.estimated_seconds, with_copies.estimated_seconds, cpu)),
                *(ratio(cpu / counts.estimated_seconds), _time_product(S, B)),
            )


def _steps() -> None:
    table = Table(
        "A step of CG with Jacobi on Trainium, float32",
        *("matrix", "rows", "estimate", "CPU", "CPU over the estimate"),
    )
    for name in (
        *("diffusion 160²", "diffusion 1000²", "diffusion 100³", "512 blocks of 128×128"),
        *("small triangle mesh", "medium triangle mesh", "3×3 blocks"),
    ):
        A = _matrix(name)
        estimate, cpu = step_estimate(A, 16), _cpu_step(A)
        table.add(name, f"{A.shape[0]:,}", duration(estimate), duration(cpu), ratio(cpu / estimate))


def _cpu_step(A: Any) -> float:
    """From two solves that stop at their limits, so that their checks cancel."""
    b = np.random.default_rng(0).standard_normal(A.shape[0], SINGLE)
    options = {"method": "cg", "preconditioner": "jacobi", "rtol": 1e-12, "check": False}
    solves = {str(n): partial(sk.Solver(A, maxiter=n, **options).solve, b) for n in (4, 24)}
    assert [solve().iterations for solve in solves.values()] == [4, 24]
    times = race(solves)
    return (times["24"] - times["4"]) / 20


def _solves() -> None:
    table = Table(
        "Trainium solves, float64 to 1e-10 with Jacobi",
        *("problem", "method", "true residual", "iterations", "on the CPU", "launches"),
        *("torch operations", "host reads", "compiles", "estimate", "CPU", "on this chip"),
    )
    for side, method in (160, "cg"), (32, "gmres"), (32, "bicgstab"), (32, "minres"):
        A = poisson(side, side)
        b = np.random.default_rng(0).standard_normal(side * side)
        options = {"method": method, "preconditioner": "jacobi", "rtol": 1e-10}
        with emulator.profile() as counts:
            result = sk.solve(A, b, device="neuron-emu", **options)
        residual = np.linalg.norm(b - A @ result.x) / np.linalg.norm(b)
        devices = ["cpu", "neuron"] if _has_chip() else ["cpu"]
        solvers = {device: sk.Solver(A, device=device, **options) for device in devices}
        times = race({device: partial(solver.solve, b) for device, solver in solvers.items()})
        table.add(
            *(f"Poisson {side}²", method, f"{residual:.1e}", result.iterations),
            *(solvers["cpu"].solve(b).iterations, counts.launches, counts.torch_operations),
            *(counts.host_reads, counts.compiles, duration(counts.estimated_seconds)),
            *(duration(times["cpu"]), duration(times["neuron"]) if _has_chip() else "no chip"),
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
