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
    sums_sbuf = _zero_sums(1, x)

    def step(row: Index, depth: int) -> None:
        _add_dot(sums_sbuf[:, 0, :], load_rows(x, row, depth), load_rows(y, row, depth))

    _for_each_tile(x, step)
    return _output_sums(sums_sbuf)[0]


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
    out, sums_sbuf = output_like(x), _zero_sums(1, x)
    a_sbuf = load_everywhere(a)
    terms = [
        (load_everywhere(s), v) for s, v in ((b, y), (c, z)) if s is not None and v is not None
    ]

    def step(row: Index, depth: int) -> None:
        out_sbuf = _scaled(a_sbuf, load_rows(x, row, depth))
        for scalars_sbuf, vectors in terms:
            _add_multiple(out_sbuf, scalars_sbuf, load_rows(vectors, row, depth))
        store_rows(out, row, out_sbuf)
        _add_dot(sums_sbuf[:, 0, :], out_sbuf, out_sbuf)

    _for_each_tile(x, step)
    return out, _output_sums(sums_sbuf)[0]


@nki.jit
def scale_rows(
    diagonal: Tensor, x: Tensor, against: Tensor, revision: str
) -> tuple[Tensor, Tensor]:
    """`out = D x`, and `againstᵀ out`."""
    out, sums_sbuf = output_like(x), _zero_sums(1, x)

    def step(row: Index, depth: int) -> None:
        out_sbuf = _times_diagonal(diagonal, row, load_rows(x, row, depth))
        store_rows(out, row, out_sbuf)
        _add_dot(sums_sbuf[:, 0, :], load_rows(against, row, depth), out_sbuf)

    _for_each_tile(x, step)
    return out, _output_sums(sums_sbuf)[0]


@nki.jit
def cg_residual(
    r: Tensor, q: Tensor, alpha: Tensor, diagonal: Tensor | None, revision: str
) -> tuple[Tensor, ...]:
    """`out = r - alpha q`, and the two sums `‖out‖²` and `outᵀ D out`."""
    out, sums_sbuf = output_like(r), _zero_sums(2, r)
    alpha_sbuf = load_everywhere(alpha)
    nisa.tensor_scalar(dst=alpha_sbuf, data=alpha_sbuf, op0=nl.multiply, operand0=-1.0)

    def step(row: Index, depth: int) -> None:
        r_sbuf = load_rows(r, row, depth)
        _add_multiple(r_sbuf, alpha_sbuf, load_rows(q, row, depth))
        store_rows(out, row, r_sbuf)
        _add_dot(sums_sbuf[:, 0, :], r_sbuf, r_sbuf)
        _add_dot(sums_sbuf[:, 1, :], r_sbuf, _times_diagonal(diagonal, row, r_sbuf))

    _for_each_tile(r, step)
    return out, *_output_sums(sums_sbuf)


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
    next_x, next_p = output_like(x), output_like(p)
    alpha_sbuf, beta_sbuf = load_everywhere(alpha), load_everywhere(beta)

    def step(row: Index, depth: int) -> None:
        x_sbuf, p_sbuf = load_rows(x, row, depth), load_rows(p, row, depth)
        _add_multiple(x_sbuf, alpha_sbuf, p_sbuf)
        store_rows(next_x, row, x_sbuf)
        z_sbuf = _times_diagonal(diagonal, row, load_rows(z, row, depth))
        _add_multiple(z_sbuf, beta_sbuf, p_sbuf)
        store_rows(next_p, row, z_sbuf)

    _for_each_tile(x, step)
    return next_x, next_p


@nki.jit
def cg_step(
    q: Tensor, diagonal: Tensor | None, x: Tensor, r: Tensor, p: Tensor, last: Tensor, revision: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The rest of a step of CG for one vector, given `q = A p`: the new x, r, p and scalars.

    The scalars are (1, 4): `‖r‖², pᵀq, alpha, rᵀ D r`. With zeros for q, p and the `last` scalars,
    it only starts the method.
    """
    next_x, next_r, next_p, scalars = map(output_like, (x, r, p, last))
    ones_sbuf, rho_sbuf = filled(1.0, PARTITIONS), load_everywhere(last)[:, 3:4]
    scalars_sbuf, parts_sbuf, minus_alpha_sbuf = sbuf(4), filled(0.0, 4), sbuf(1)
    _, curvature_sbuf, alpha_sbuf, next_rho_sbuf = (scalars_sbuf[:, i : i + 1] for i in range(4))

    def residuals(row: Index, depth: int) -> tuple[Tensor, Tensor]:
        """`r - alpha q`, and D times that."""
        r_sbuf = load_rows(r, row, depth)
        _add_multiple(r_sbuf, minus_alpha_sbuf, load_rows(q, row, depth))
        return r_sbuf, _times_diagonal(diagonal, row, r_sbuf)

    def add_curvature(row: Index, depth: int) -> None:
        _add_dot(parts_sbuf[:, 1:2], load_rows(p, row, depth), load_rows(q, row, depth))

    def add_residuals(row: Index, depth: int) -> None:
        r_sbuf, z_sbuf = residuals(row, depth)
        _add_dot(parts_sbuf[:, 0:1], r_sbuf, r_sbuf)
        _add_dot(parts_sbuf[:, 3:4], r_sbuf, z_sbuf)

    def update(row: Index, depth: int) -> None:
        x_sbuf, p_sbuf = load_rows(x, row, depth), load_rows(p, row, depth)
        _add_multiple(x_sbuf, alpha_sbuf, p_sbuf)
        store_rows(next_x, row, x_sbuf)
        r_sbuf, z_sbuf = residuals(row, depth)
        store_rows(next_r, row, r_sbuf)
        _add_multiple(z_sbuf, beta_sbuf, p_sbuf)
        store_rows(next_p, row, z_sbuf)

    _for_each_tile(x, add_curvature)
    nisa.tensor_copy(dst=curvature_sbuf, src=all_reduce(parts_sbuf[:, 1:2], ones_sbuf))
    nisa.tensor_copy(dst=alpha_sbuf, src=quotient(rho_sbuf, curvature_sbuf))
    nisa.tensor_scalar(dst=minus_alpha_sbuf, data=alpha_sbuf, op0=nl.multiply, operand0=-1.0)

    _for_each_tile(x, add_residuals)
    totals_sbuf = all_reduce(parts_sbuf, ones_sbuf)
    nisa.tensor_copy(dst=scalars_sbuf[:, 0:1], src=totals_sbuf[:, 0:1])
    nisa.tensor_copy(dst=next_rho_sbuf, src=totals_sbuf[:, 3:4])
    beta_sbuf = quotient(next_rho_sbuf, rho_sbuf)

    _for_each_tile(x, update)
    if this_core()[0] == 0:
        nisa.dma_copy(dst=scalars, src=scalars_sbuf[0:1, :])
    return next_x, next_r, next_p, scalars


@nki.jit
def project(basis: Tensor, count: Tensor, u: Tensor, w: Tensor, revision: str) -> Tensor:
    """`vᵀ u` and `vᵀ w` for the first `count` members `v` of a basis, and zeros for the others.

    The members are stacked as (size * n, k). `count` is a (1, 1) int32 tensor, so that one compile
    serves a whole cycle of GMRES. The result is (size, 2 * k).
    """
    n, k = u.shape
    size = basis.shape[0] // n
    out, ones_sbuf = shared(size, 2 * k), filled(1.0, PARTITIONS)
    store_zeros(out, 0, size * 2 * k)

    def project_on(member: Index) -> None:
        sums_sbuf = _zero_sums(2, u)

        def step(row: Index, depth: int) -> None:
            v_sbuf = load_rows(basis, member * n + row, depth)
            _add_dot(sums_sbuf[:, 0, :], v_sbuf, load_rows(u, row, depth))
            _add_dot(sums_sbuf[:, 1, :], v_sbuf, load_rows(w, row, depth))

        _for_each_tile(u, step)
        totals_sbuf = all_reduce(sums_sbuf.reshape(shape=(PARTITIONS, 2 * k)), ones_sbuf)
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
    out, sums_sbuf = output_like(x), _zero_sums(1, x)
    members = load_count(count)

    def step(row: Index, depth: int) -> None:
        out_sbuf = load_rows(x, row, depth)

        def add_member(member: Index) -> None:
            v_sbuf = load_rows(basis, member * x.shape[0] + row, depth)
            _add_multiple(out_sbuf, load_everywhere(weights, member), v_sbuf)

        nl.fori_loop(lower=0, upper=members, body_fun=add_member)
        store_rows(out, row, out_sbuf)
        _add_dot(sums_sbuf[:, 0, :], out_sbuf, out_sbuf)

    _for_each_tile(x, step)
    return out, _output_sums(sums_sbuf)[0]


def _for_each_tile(vectors: Tensor, step: Callable[[Index, int], None]) -> None:
    n, k = vectors.shape
    for_each_tile(n, MAX_VECTORS // k, step)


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


def _zero_sums(count: int, vectors: Tensor) -> Tensor:
    return filled(0.0, count, vectors.shape[1])


def _add_dot(sums_sbuf: Tensor, x_sbuf: Tensor, y_sbuf: Tensor) -> None:
    by_vector_sbuf = product(x_sbuf, y_sbuf).permute(dims=(0, 2, 1))
    part_sbuf = sbuf(x_sbuf.shape[2])
    nisa.tensor_reduce(dst=part_sbuf, op=nl.add, data=by_vector_sbuf, axis=(2,))
    nisa.tensor_tensor(dst=sums_sbuf, data1=sums_sbuf, data2=part_sbuf, op=nl.add)


def _output_sums(sums_sbuf: Tensor) -> list[Tensor]:
    """Each of the sums as a (1, k) tensor."""
    _, count, k = sums_sbuf.shape
    flat_sbuf = sums_sbuf.reshape(shape=(PARTITIONS, count * k))
    totals_sbuf = all_reduce(flat_sbuf, filled(1.0, PARTITIONS))
    outputs = [shared(1, k) for _ in range(count)]
    if this_core()[0] == 0:
        for at, out in enumerate(outputs):
            nisa.dma_copy(dst=out, src=totals_sbuf[0:1, at * k : (at + 1) * k])
    return outputs
