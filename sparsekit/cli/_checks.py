"""Small problems that run each kernel of a back end, beside their answers in double precision."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.linalg import cg

from sparsekit.kernels.interface import Backend
from sparsekit.solvers._methods import BY_NAME

from .. import Operator, sddmm, solve

Comparison: TypeAlias = tuple[Any, np.ndarray]
"""What the device computed, and what NumPy or SciPy did in double precision."""

Check: TypeAlias = tuple[str, float, Callable[[], Iterator[Comparison]]]
"""A name, the relative error allowed, and the work."""


def find_fault(work: Callable[[], Iterator[Comparison]], tolerance: float) -> str | None:
    try:
        for got, expected in work():
            if got.shape != expected.shape:
                return f"the result has shape {got.shape}, not {expected.shape}"
            error = np.abs(got.astype(float) - expected).max() / np.abs(expected).max()
            if not error <= tolerance:
                return f"off by {error:.1e}, where rounding explains {tolerance:.0e}"
    except Exception as error:  # One kernel that does not compile must not hide the others.
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return None


def checks_for(backend: Backend) -> Iterator[Check]:
    working = backend.working_dtype(np.dtype(np.float64))
    tolerance = 200 * float(np.finfo(working).eps)
    types = {str(working): (working, working, tolerance)}
    if "bfloat16" in np.sctypeDict and backend.is_native(np.zeros(0, "bfloat16")):
        narrow = np.dtype("bfloat16")
        types["bfloat16"] = narrow, narrow, 2**-7
        types[f"bfloat16 by {working}"] = narrow, working, tolerance
        types[f"{working} by bfloat16"] = working, narrow, tolerance
    for label, (stored, given, allowed) in types.items():
        for layout in ("csr", "bsr"):
            for columns in (1, 5, 1100):
                name = f"{layout.upper()} product, {label}, width {columns}"
                yield name, allowed, partial(_product, backend, layout, stored, given, columns)
    yield "products in chosen layouts", tolerance, partial(_structured_products, backend, working)
    yield "sampled product", tolerance, partial(_sampled_product, backend, working)
    if find_spec("torch"):
        yield "attention, float32", 2e-5, partial(_attention, backend, "float32")
        if "bfloat16" in types:
            yield "attention, bfloat16", 2**-6, partial(_attention, backend, "bfloat16")
    yield "vector steps", tolerance, partial(_vector_steps, backend, working)
    yield "vector steps of CG", tolerance, partial(_cg_steps, backend, working)
    yield "vector steps of GMRES", tolerance, partial(_basis_steps, backend, working)
    for method in (name for name, kind in BY_NAME.items() if not kind.factors):
        if working != np.float64 and method != "chebyshev":  # No device fuses that.
            yield f"first steps of {method}", tolerance, partial(_first_steps, backend, method)
        yield f"{method} to double precision", 1e-9, partial(_solve, backend, method)


def _draw(dtype: np.dtype, *shape: int) -> NDArray[np.float64]:
    """Doubles that `dtype` holds exactly."""
    return np.random.default_rng(shape).uniform(-1, 2, shape).astype(dtype).astype(float)


def _banded(n: int = 600) -> Any:
    return sp.diags_array([-1.0, 5.0, -1.0], offsets=[-130, 0, 130], shape=(n, n)).tocsr()


def _product(
    backend: Backend, layout: str, stored: np.dtype, given: np.dtype, columns: int
) -> Iterator[Comparison]:
    """Ragged in both directions, with a band of empty rows and one full row."""
    values = _draw(stored, 390, 1300)
    kept = np.random.default_rng(0).random(values.shape) < 0.01
    kept[128:256], kept[7] = False, True
    A, x = sp.csr_array(values * kept), _draw(given, 1300, columns)
    got = Operator(A, backend.name, dtype=stored, layout=layout) @ x.astype(given)
    # Each entry by the size of its own terms, or the full row would hide faults in the others.
    sizes = abs(A) @ abs(x) + 1e-30
    yield got.astype(float) / sizes, A @ x / sizes


def _structured_products(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    """A band with stray entries, and small blocks with gaps. Neither may spread an Inf."""
    strays = sp.random_array((9000, 9000), density=2e-7, rng=0)
    blocks = sp.kron(sp.random_array((300, 300), density=0.02, rng=0), 1 - np.eye(3))
    for A in sp.csr_array(_banded(9000) + strays), sp.csr_array(blocks):
        A.eliminate_zeros()
        x = _draw(dtype, A.shape[1], 2)
        x[::97] = np.inf
        got, expected = Operator(A, backend.name, dtype=dtype) @ x.astype(dtype), A @ x
        yield np.nan_to_num(got, posinf=9, neginf=-9), np.nan_to_num(expected, posinf=9, neginf=-9)


def _sampled_product(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    kept = np.random.default_rng(0).random((9, 11)) < 0.3
    pattern = sp.bsr_array(np.kron(kept, np.ones((32, 32), dtype)), blocksize=(32, 32))
    left, right = _draw(dtype, 288, 300), _draw(dtype, 352, 300)
    op = Operator(pattern, backend.name, layout="bsr")
    got = sddmm(op, left.astype(dtype), right.astype(dtype))
    yield got.to_scipy().toarray(), pattern.toarray() * (left @ right.T)


def _attention(backend: Backend, dtype: str) -> Iterator[Comparison]:
    """With gradients and grouped heads, on a long row of tiles and on a dilated one."""
    import torch

    from ..attention import BlockMask, block_sparse_attention

    i, j = torch.arange(200)[:, None], torch.arange(2300)
    kept = torch.where(i < 128, j < 2100 + i, j // 128 % 4 == 0) & (i != 199)
    sizes = (4, 200), (2, 2300), (2, 2300), (4, 200)
    generator = torch.Generator().manual_seed(0)
    *given, grad = (
        torch.randn(1, *size, 64, generator=generator).to(getattr(torch, dtype)) for size in sizes
    )
    q, k, v = (each.requires_grad_() for each in given)
    got = block_sparse_attention(q, k, v, BlockMask.from_dense(kept), device=backend.name)
    k, v = (each.double().repeat_interleave(2, 1) for each in (k, v))
    expected = (q.double() @ k.mT / 8).exp() * kept
    expected = expected / expected.sum(3, keepdim=True).clamp(min=1e-300) @ v
    results = [(out, *torch.autograd.grad(out, given, grad.to(out))) for out in (got, expected)]
    for ours, theirs in zip(*results, strict=True):
        yield ours.double().numpy(force=True), theirs.double().numpy(force=True)


def _operands(backend: Backend, dtype: np.dtype, count: int) -> tuple[Any, list[Any]]:
    """`count` pairs of vectors, long enough to need several tiles: on the host, and the device."""
    host = _draw(dtype, count, 2, 300_001)
    return host, [backend.adopt(rows.astype(dtype)) for rows in host]


def _vector_steps(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    (x, y, z), (X, Y, Z) = _operands(backend, dtype, 3)
    quotient = backend.ratio(backend.dot(X, Y), backend.dot(Z, Z))
    a = np.vecdot(x, y) / np.vecdot(z, z)
    yield backend.to_host(quotient), a
    squares = backend.axpby(X, (quotient, X), (2, Y), (-1, Z), norm=True)
    x = a[:, None] * x + 2 * y - z
    yield backend.fetch(X), x
    yield backend.to_host(squares), np.vecdot(x, x)
    against = backend.scale_rows(backend.adopt(z[:1].astype(dtype)), Y, X, against=Y)
    yield backend.fetch(X), z[:1] * y
    yield backend.to_host(against), np.vecdot(y, z[:1] * y)


def _cg_steps(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    (x, p, q, r), (X, P, Q, R) = _operands(backend, dtype, 4)
    d, D = x[:1], backend.adopt(x[:1].astype(dtype))
    step = backend.ratio(backend.dot(P, Q), backend.dot(Q, Q))
    a = (np.vecdot(p, q) / np.vecdot(q, q))[:, None]
    squares, rho = backend.cg_residual(R, Q, step, D)
    r = r - a * q
    yield backend.to_host(squares), np.vecdot(r, r)
    yield backend.to_host(rho), np.vecdot(r, d * r)
    backend.cg_direction(X, P, R, step, -step, D)
    yield backend.fetch(X), x + a * p
    yield backend.fetch(P), d * r - a * p
    yield from _fused_cg_steps(backend, dtype)


def _fused_cg_steps(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    """A solve would not do, since its refinement makes up for a kernel that is slightly wrong."""
    # A device may keep a small matrix in its fastest memory, and the vectors of a larger one.
    for n, layout in (600, "csr"), (600, "auto"), (60_001, "csr"), (2_500_001, "auto"):
        A, b = _banded(n), _draw(dtype, 1, n)
        X, R = backend.zeros(1, n, dtype), backend.adopt(b.astype(dtype))
        if fused := backend.pack(A, dtype, layout).fuse("cg", X, R, None, goal=0):
            fused.run(3)
            yield backend.fetch(X)[0], cg(A, b[0], maxiter=3)[0]


def _basis_steps(backend: Backend, dtype: np.dtype) -> Iterator[Comparison]:
    v, V = _operands(backend, dtype, 4)
    _, k, n = v.shape
    basis = backend.basis(5, k, n, dtype)
    for j, vectors in enumerate(V):
        backend.axpby(basis[j], (1, vectors))
    yield backend.to_host(backend.project(basis, 3)), np.einsum("jkn,ikn->kji", v[:3], v[2:])
    weights = _draw(dtype, 2, 3)
    backend.accumulate(basis[3], basis, backend.to_device(weights.astype(dtype)))
    yield backend.fetch(basis[3]), v[3] + np.einsum("kj,jkn->kn", weights, v[:3])


def _first_steps(backend: Backend, method: str) -> Iterator[Comparison]:
    """Against the CPU's, before refinement can make up for a fused kernel that is slightly off."""
    A, b = _banded(), _draw(np.dtype(float), 600)
    steps = partial(solve, A, b, method=method, preconditioner="jacobi", maxiter=2, check=False)
    yield steps(device=backend.name).x, steps(device="cpu").x


def _solve(backend: Backend, method: str) -> Iterator[Comparison]:
    A, x = _banded(), _draw(np.dtype(float), 600)
    yield solve(A, A @ x, method=method, rtol=1e-11, device=backend.name).x, x
