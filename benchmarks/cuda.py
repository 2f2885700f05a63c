"""Products and solves on a GPU, against cuSPARSE, PyTorch and CuPy."""

import time
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from statistics import median
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

import sparsekit as sk
from benchmarks.harness import Table, duration, means, ratio, seconds
from benchmarks.matrices import as_tensor, poisson, suite

_BLOCK_CASES = [
    *((128, 4096, share) for share in (0.05, 0.25, 0.5, 0.8, 0.9)),
    *((32, 4096, share) for share in (0.05, 0.25, 0.5, 0.9)),
    *((128, 512, share) for share in (0.05, 0.25, 0.5)),
]


def run() -> None:
    if not torch.cuda.is_available():
        print("\ncuda: skipped, since torch finds no GPU")
        return
    print(
        f"\n{torch.cuda.get_device_name()}, triton {version('triton')}; a copy moves "
        f"{_bandwidth() / 1e12:.2f} TB/s. Times are of calls from Python, queued back to back."
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        _block_products()
        _block_vector_products()
        _csr_products(1)
        _csr_products(32)
        _sampled_products()
        if find_spec("cupy"):
            _solves("cg", "CG")
            _solves("gmres", "GMRES(30)")
        else:
            print("\ncuda: solves skipped, since CuPy is not installed")


def _race(
    contenders: Mapping[str, Callable[[], Any]],
    expected: Any,
    tolerance: float,
    calls: int = 20,
    turns: int = 5,
) -> dict[str, float]:
    """The median seconds of a call, over `turns` of so many `calls` and one wait for the GPU."""

    def turn(contender: Callable[[], Any]) -> None:
        for _ in range(calls):
            contender()
        torch.cuda.synchronize()

    for name, contender in contenders.items():
        error = (torch.as_tensor(contender()).to(expected) - expected).norm() / expected.norm()
        if not error <= tolerance:
            raise AssertionError(f"{name} is off by {error:.1e}, more than {tolerance:.0e}")
    rows = [[seconds(partial(turn, each)) for each in contenders.values()] for _ in range(turns)]
    return {name: median(times) / calls for name, *times in zip(contenders, *rows, strict=True)}


@cache
def _bandwidth() -> float:
    """Bytes a second, read plus written, of a 1 GiB copy."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return (2 << 30) / _race({"copy": lambda: target.copy_(source)}, source, 0)["copy"]


@cache
def _matrices() -> dict[str, Any]:
    return {**suite(), "Poisson 200³": poisson(200, 200, 200)}


@cache
def _operator(name: str) -> tuple[Any, float]:
    """A matrix on the GPU, and the seconds that packing it took."""
    sk.Operator(_matrices()[name][:1], "cuda")  # Loading the kernels is not part of it.
    start = time.perf_counter()
    return sk.Operator(_matrices()[name], "cuda"), time.perf_counter() - start


def _block_products() -> None:
    table = Table(
        "BSR × dense in bfloat16, n = 8,192",
        *("block", "columns", "blocks kept", "torch", "dense", "`sk.spmm(T, B)`", "`op @ B`"),
        *("`op` vs torch", "vs dense", "of the dense rate"),
    )
    for case in _BLOCK_CASES:
        _block_product(table, *case)


def _random_blocks(n: int, side: int, share: float, dtype: torch.dtype) -> torch.Tensor:
    across = n // side
    kept = np.random.default_rng(0).permutation(across**2) < share * across**2
    layout = sp.csr_array(kept.reshape(across, across))
    values = torch.randn(layout.nnz, side, side, device="cuda").to(dtype)
    pattern = (torch.from_numpy(table).cuda() for table in (layout.indptr, layout.indices))
    return torch.sparse_bsr_tensor(*pattern, values, (n, n))


def _block_product(table: Table, side: int, k: int, share: float, n: int = 8192) -> None:
    from torch.sparse._triton_ops import bsr_dense_mm

    tensor = _random_blocks(n, side, share, torch.bfloat16)
    op, dense = sk.operator(tensor), tensor.to_dense()
    B = torch.randn(n, k, device="cuda").bfloat16()
    contenders = {
        "torch's operator": lambda: tensor @ B,
        "torch's Triton kernel": lambda: bsr_dense_mm(tensor, B),
        "dense": lambda: dense @ B,
        "ours, from the tensor": lambda: sk.spmm(tensor, B),
        "ours": lambda: op @ B,
    }
    calls = 10 if k > 512 else 50
    *peers, full, direct, ours = _race(contenders, dense.float() @ B.float(), 1e-2, calls).values()
    times = map(duration, (min(peers), full, direct, ours))
    speedups = ratio(min(peers) / ours), ratio(full / ours)
    table.add(side, k, f"{share:.0%}", *times, *speedups, f"{share * full / ours:.0%}")


def _block_vector_products() -> None:
    table = Table(
        "BSR × vector, n = 16,384, a quarter of the blocks",
        *("block", "type", "cuSPARSE", "sparsekit", "vs cuSPARSE", "of copy bandwidth"),
    )
    for side, dtype in product((8, 32, 128), (torch.float32, torch.float64)):
        _block_vector_product(table, side, dtype)


def _block_vector_product(table: Table, side: int, dtype: torch.dtype, n: int = 16_384) -> None:
    tensor = _random_blocks(n, side, 0.25, dtype)
    op, x = sk.operator(tensor), torch.randn(n, dtype=dtype, device="cuda")
    contenders = {"cuSPARSE": lambda: tensor @ x, "ours": lambda: op @ x}
    theirs, ours = _race(contenders, tensor.to_dense() @ x, 100 * torch.finfo(dtype).eps).values()
    cells = duration(theirs), duration(ours), ratio(theirs / ours)
    table.add(side, str(dtype)[6:], *cells, f"{op.nbytes / ours / _bandwidth():.0%}")


def _csr_products(k: int) -> None:
    title = "SpMV in float64" if k == 1 else f"SpMM in float64, {k} columns"
    table = Table(
        f"CSR {title}; bandwidth counts CSR's bytes and each operand once",
        *("matrix", "cuSPARSE", "sparsekit", "set-up", "vs cuSPARSE", "of copy bandwidth"),
    )
    speedups = [_csr_product(table, k, *item) for item in _matrices().items()]
    table.add("geometric mean", "", "", "", *means(speedups), "")


def _csr_product(table: Table, k: int, name: str, S: Any) -> tuple[float]:
    n, tensor, (op, set_up) = S.shape[0], as_tensor(S).cuda(), _operator(name)
    x = torch.randn(n, k, dtype=torch.float64, device="cuda").squeeze(1)
    contenders = {"cuSPARSE": lambda: tensor @ x, "ours": lambda: op @ x}
    theirs, ours = _race(contenders, tensor @ x, 1e-13, calls=200 if k == 1 else 20).values()
    share = (12 * S.nnz + (4 + 16 * k) * n) / ours / _bandwidth()
    table.add(name, *map(duration, (theirs, ours, set_up)), ratio(theirs / ours), f"{share:.0%}")
    return (theirs / ours,)


def _sampled_products() -> None:
    table = Table(
        "CSR SDDMM, 64 features",
        *("matrix", "float32: torch", "sparsekit", "float64: torch", "sparsekit"),
        *("float32 vs torch", "float64 vs torch"),
    )
    speedups = []
    for name, S in suite().items():
        times = [_sampled_product(name, S, dtype) for dtype in (torch.float32, torch.float64)]
        speedups.append([theirs / ours for theirs, ours in times])
        table.add(name, *map(duration, (*times[0], *times[1])), *map(ratio, speedups[-1]))
    table.add("geometric mean", *[""] * 4, *means(speedups))


def _sampled_product(name: str, S: Any, dtype: torch.dtype) -> tuple[float, ...]:
    tensor, op = as_tensor(S).to("cuda", dtype), _operator(name)[0]
    left, right = torch.randn(2, S.shape[0], 64, dtype=dtype, device="cuda")

    def theirs() -> Any:
        return torch.sparse.sampled_addmm(tensor, left, right.T, beta=0).values()

    contenders = {"torch": theirs, "ours": lambda: sk.sddmm(op, left, right).values}
    return tuple(_race(contenders, theirs(), 20 * torch.finfo(dtype).eps, calls=10).values())


def _solves(method: str, title: str) -> None:
    table = Table(
        f"{title} per iteration in float64, no preconditioner: whole solves over our steps",
        *("matrix", "steps", "CuPy", "`Solver.solve`", "set-up", "vs CuPy"),
    )
    small = poisson(32, 32, 32)
    _solve(table, method, "Poisson 32³", small, sk.Operator(small, "cuda"))
    for name in "Poisson 100³", "Poisson 200³":
        _solve(table, method, name, _matrices()[name], _operator(name)[0])


def _solve(table: Table, method: str, name: str, S: Any, op: Any) -> None:
    """CG goes to 1e-8, and GMRES through ten cycles.

    Ours includes recording its graph, any steps beyond the answer and checking the true residual.
    """
    import cupy
    import cupyx.scipy.sparse.linalg

    b = torch.from_numpy(np.random.default_rng(0).random(S.shape[0])).cuda()
    end: dict[str, Any] = {"rtol": 1e-8}
    if method == "gmres":
        end = {"rtol": 0, "maxiter": 300, "restart": 30}
    start = time.perf_counter()
    solver = sk.Solver(op, method=method, preconditioner=None, check=False, **end)
    set_up, first = time.perf_counter() - start, solver.solve(b)
    A, peer = cupyx.scipy.sparse.csr_matrix(S), getattr(cupyx.scipy.sparse.linalg, method)
    contenders = {
        "CuPy": lambda: torch.from_dlpack(peer(A, cupy.from_dlpack(b), **end)[0]),
        "ours": lambda: solver.solve(b).x,
    }
    theirs, ours = _race(contenders, first.x, 1e-6, calls=1, turns=3).values()
    per_step = (duration(whole / first.iterations) for whole in (theirs, ours))
    table.add(name, first.iterations, *per_step, duration(set_up), ratio(theirs / ours))
