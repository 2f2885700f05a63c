"""NKI kernels for the solvers' vector steps.

Shapes
    k vectors are the columns of an (n, k) tensor; a diagonal is (n, 1); scalars are (1, k).
Layout
    Each core takes a run of the rows, in tiles of shape (128, depth, k). They add up their sums.
Limits
    n is a multiple of 256, and k is at most 2048.
Precision
    float32 throughout.
"""

from collections.abc import Callable
from typing import TypeAlias

import nki
import nki.isa as nisa
import nki.language as nl

from ..hardware import PARTITIONS
from ..lnc import all_reduce
from ..tiles import (
    Index,
    Tensor,
    filled,
    for_each_tile,
    load_count,
    load_everywhere,
    load_rows,
    output_like,
    product,
    quotient,
    sbuf,
    shared,
    store_rows,
    store_zeros,
    this_core,
)
from .layout import MAX_VECTORS

_Pairs: TypeAlias = list[tuple[Tensor, Tensor]]


@nki.jit
def ratio(numerator: Tensor, denominator: Tensor, revision: str) -> Tensor:
    """`numerator / denominator`, or 0 where the denominator vanishes."""
    out = output_like(denominator)
    if this_core()[0] == 0:
        result_sbuf = quotient(load_everywhere(numerator), load_everywhere(denominator))
        nisa.dma_copy(dst=out, src=result_sbuf[0:1, :])
    return out


@nki.jit
def dot(x: Tensor, y: Tensor, revision: str) -> Tensor:
    """`xᵀ y`."""
    return _output(_dot(x, y))


@nki.jit
def axpby(
    a: Tensor,
    x: Tensor,
    b: Tensor | None,
    y: Tensor | None,
    c: Tensor | None,
    z: Tensor | None,
    revision: str,
) -> tuple[Tensor, Tensor]:
    """`out = a x + b y + c z`, without the terms that are None, and `‖out‖²`."""
    out, a_sbuf = output_like(x), load_everywhere(a)
    terms = [
        (load_everywhere(s), v) for s, v in ((b, y), (c, z)) if s is not None and v is not None
    ]

    def step(row: Index, depth: int) -> _Pairs:
        out_sbuf = _scaled(a_sbuf, load_rows(x, row, depth))
        for scalars_sbuf, vectors in terms:
            _add_multiple(out_sbuf, scalars_sbuf, load_rows(vectors, row, depth))
        store_rows(out, row, out_sbuf)
        return [(out_sbuf, out_sbuf)]

    return out, _output(_sum_tiles(x, step))


@nki.jit
def scale_rows(
    diagonal: Tensor, x: Tensor, against: Tensor, revision: str
) -> tuple[Tensor, Tensor]:
    """`out = D x`, and `againstᵀ out`."""
    out = output_like(x)

    def step(row: Index, depth: int) -> _Pairs:
        out_sbuf = _times_diagonal(diagonal, row, load_rows(x, row, depth))
        store_rows(out, row, out_sbuf)
        return [(load_rows(against, row, depth), out_sbuf)]

    return out, _output(_sum_tiles(x, step))


@nki.jit
def cg_residual(
    r: Tensor, q: Tensor, alpha: Tensor, diagonal: Tensor | None, revision: str
) -> tuple[Tensor, ...]:
    """`out = r - alpha q`, and the two sums `‖out‖²` and `outᵀ D out`."""
    out, *sums = _next_residual(r, q, load_everywhere(alpha), diagonal)
    return out, *map(_output, sums)


@nki.jit
def cg_direction(
    x: Tensor,
    p: Tensor,
    z: Tensor,
    alpha: Tensor,
    beta: Tensor,
    diagonal: Tensor | None,
    revision: str,
) -> tuple[Tensor, Tensor]:
    """`x + alpha p` and `D z + beta p`."""
    return _next_direction(x, p, z, load_everywhere(alpha), load_everywhere(beta), diagonal)


@nki.jit
def cg_step(
    q: Tensor, diagonal: Tensor | None, x: Tensor, r: Tensor, p: Tensor, last: Tensor, revision: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rest of a step of CG for one vector, given `q = A p`: the new x, r, p and scalars.

    The scalars are (1, 4): `‖r‖², pᵀq, alpha, rᵀ D r`. With zeros for q, p and the `last` scalars,
    it only starts the method.
    """
    rho_sbuf, curvature_sbuf = load_everywhere(last)[:, 3:4], _dot(p, q)
    alpha_sbuf = quotient(rho_sbuf, curvature_sbuf)
    next_r, squares_sbuf, next_rho_sbuf = _next_residual(r, q, alpha_sbuf, diagonal)
    beta_sbuf, scalars_sbuf = quotient(next_rho_sbuf, rho_sbuf), sbuf(4)
    for at, value_sbuf in enumerate((squares_sbuf, curvature_sbuf, alpha_sbuf, next_rho_sbuf)):
        nisa.tensor_copy(dst=scalars_sbuf[:, at : at + 1], src=value_sbuf)
    next_x, next_p = _next_direction(x, p, next_r, alpha_sbuf, beta_sbuf, diagonal)
    return next_x, next_r, next_p, _output(scalars_sbuf)


@nki.jit
def project(basis: Tensor, count: Tensor, u: Tensor, w: Tensor, revision: str) -> Tensor:
    """`vᵀ u` and `vᵀ w` for the first `count` members `v` of a basis, and zeros for the others.

    The members are stacked as (size * n, k). `count` is a (1, 1) int32 tensor, so that one compile
    serves a whole cycle of GMRES. The result is (size, 2 * k).
    """
    n, k = u.shape
    out = shared(basis.shape[0] // n, 2 * k)
    store_zeros(out, 0, out.size)

    def project_on(member: Index) -> None:
        def step(row: Index, depth: int) -> _Pairs:
            v_sbuf = load_rows(basis, member * n + row, depth)
            return [(v_sbuf, load_rows(vectors, row, depth)) for vectors in (u, w)]

        totals_sbuf = _sum_tiles(u, step, 2)
        if this_core()[0] == 0:
            nisa.dma_copy(dst=out[nl.ds(start=member, size=1), :], src=totals_sbuf[0:1, :])

    nl.fori_loop(lower=0, upper=load_count(count), body_fun=project_on)
    return out


@nki.jit
def accumulate(
    basis: Tensor, count: Tensor, weights: Tensor, x: Tensor, revision: str
) -> tuple[Tensor, Tensor]:
    """`out = x + Σ weights[j] basis[j]` over the first `count` members, and `‖out‖²`.

    `basis` and `count` are as for `project`, and `weights` is (size, k).
    """
    out, members = output_like(x), load_count(count)

    def step(row: Index, depth: int) -> _Pairs:
        out_sbuf = load_rows(x, row, depth)

        def add_member(member: Index) -> None:
            v_sbuf = load_rows(basis, member * x.shape[0] + row, depth)
            _add_multiple(out_sbuf, load_everywhere(weights, member), v_sbuf)

        nl.fori_loop(lower=0, upper=members, body_fun=add_member)
        store_rows(out, row, out_sbuf)
        return [(out_sbuf, out_sbuf)]

    return out, _output(_sum_tiles(x, step))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return _sum_tiles(x, lambda *tile: [(load_rows(x, *tile), load_rows(y, *tile))])


def _next_residual(
    r: Tensor, q: Tensor, alpha_sbuf: Tensor, diagonal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`cg_residual`, with its scalars in SBUF."""
    out, minus_alpha_sbuf, k = output_like(r), sbuf(r.shape[1]), r.shape[1]
    nisa.tensor_scalar(dst=minus_alpha_sbuf, data=alpha_sbuf, op0=nl.multiply, operand0=-1.0)

    def step(row: Index, depth: int) -> _Pairs:
        r_sbuf = load_rows(r, row, depth)
        _add_multiple(r_sbuf, minus_alpha_sbuf, load_rows(q, row, depth))
        store_rows(out, row, r_sbuf)
        return [(r_sbuf, r_sbuf), (r_sbuf, _times_diagonal(diagonal, row, r_sbuf))]

    totals_sbuf = _sum_tiles(r, step, 2)
    return out, totals_sbuf[:, :k], totals_sbuf[:, k:]


def _next_direction(
    x: Tensor, p: Tensor, z: Tensor, alpha_sbuf: Tensor, beta_sbuf: Tensor, diagonal: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`cg_direction`, with its scalars in SBUF."""
    next_x, next_p = output_like(x), output_like(p)

    def step(row: Index, depth: int) -> None:
        x_sbuf, p_sbuf = load_rows(x, row, depth), load_rows(p, row, depth)
        _add_multiple(x_sbuf, alpha_sbuf, p_sbuf)
        store_rows(next_x, row, x_sbuf)
        z_sbuf = _times_diagonal(diagonal, row, load_rows(z, row, depth))
        _add_multiple(z_sbuf, beta_sbuf, p_sbuf)
        store_rows(next_p, row, z_sbuf)

    for_each_tile(x.shape[0], MAX_VECTORS // x.shape[1], step)
    return next_x, next_p


def _sum_tiles(vectors: Tensor, step: Callable[[Index, int], _Pairs], count: int = 1) -> Tensor:
    """Call `step(first row, depth)` on each tile, and add up the products of its `count` pairs.

    The totals lie side by side, k for each pair, on every partition of both cores.
    """
    n, k = vectors.shape
    sums_sbuf, ones_sbuf = filled(0.0, count * k), filled(1.0, PARTITIONS)

    def add_tile(row: Index, depth: int) -> None:
        for at, pair in enumerate(step(row, depth)):
            sum_sbuf, part_sbuf = sums_sbuf[:, at * k : (at + 1) * k], sbuf(k)
            by_vector_sbuf = product(*pair).permute(dims=(0, 2, 1))
            nisa.tensor_reduce(dst=part_sbuf, op=nl.add, data=by_vector_sbuf, axis=(2,))
            nisa.tensor_tensor(dst=sum_sbuf, data1=sum_sbuf, data2=part_sbuf, op=nl.add)

    for_each_tile(n, MAX_VECTORS // k, add_tile)
    return all_reduce(sums_sbuf, ones_sbuf)


def _scaled(scalars_sbuf: Tensor, x_sbuf: Tensor) -> Tensor:
    depth = x_sbuf.shape[1]
    return product(x_sbuf, scalars_sbuf.expand_dim(dim=1).broadcast(dim=1, size=depth))


def _add_multiple(y_sbuf: Tensor, scalars_sbuf: Tensor, x_sbuf: Tensor) -> None:
    nisa.tensor_tensor(dst=y_sbuf, data1=y_sbuf, data2=_scaled(scalars_sbuf, x_sbuf), op=nl.add)


def _times_diagonal(diagonal: Tensor | None, row: Index, x_sbuf: Tensor) -> Tensor:
    if diagonal is None:
        return x_sbuf
    _, depth, k = x_sbuf.shape
    return product(x_sbuf, load_rows(diagonal, row, depth).broadcast(dim=2, size=k))


def _output(scalars_sbuf: Tensor) -> Tensor:
    """Scalars that lie on every partition, as a tensor of one row."""
    out = shared(1, scalars_sbuf.shape[1])
    if this_core()[0] == 0:
        nisa.dma_copy(dst=out, src=scalars_sbuf[0:1, :])
    return out
