"""The Triton kernel for many steps of CG on a small system, with its vectors in registers."""

import triton
import triton.language as tl

from ..arithmetic import inner, load, plus, quotient, squares, store, times, zeros
from ..csr.kernels import HEIGHT, locate, open_lanes, read_columns

MOST_PROGRAMS = tl.constexpr(1024)


@triton.jit
def _grid_barrier(arrivals: tl.tensor, due: tl.tensor) -> tl.tensor:
    """Wait for every program, and see all that they wrote. `due` counts the arrivals so far."""
    due += tl.num_programs(0)
    tl.debug_barrier()
    arrived = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
    while arrived < due:
        arrived = tl.atomic_add(arrivals, 0, sem="acquire")
    tl.debug_barrier()
    return due


@triton.jit
def _store_partial(partials: tl.tensor, row: int, partial: tl.tensor) -> None:
    tl.store(partials + row * tl.num_programs(0) + tl.program_id(0), partial)


@triton.jit
def _sum_partials(partials: tl.tensor, row: int) -> tl.tensor:
    """The sum of the programs' partial sums. Each adds in the same order, so all agree on it."""
    at, programs = tl.arange(0, MOST_PROGRAMS), tl.num_programs(0)
    return tl.sum(tl.load(partials + row * programs + at, at < programs, 0.0, cache_modifier=".cg"))


@triton.jit(do_not_specialize=["n", "count"])
def cg_steps(
    starts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    arrivals: tl.tensor,
    partials: tl.tensor,
    state: tl.tensor,
    values: tl.tuple,
    x: tl.tuple,
    r: tl.tuple,
    p: tl.tuple,
    diagonal: tl.tuple,
    n: tl.int64,
    count: int,
    AHEAD: tl.constexpr,
) -> None:
    """Up to `count` steps. They end early at the goal, at a breakdown and at a NaN.

    Shapes
        Vectors are (n,), `partials` is (3, programs), and `arrivals` is one zero. `state` is
        (1 + count, 3). Its first row holds the goal for `‖r‖²`, the last step's rho, which is 0 at
        the start, and how many steps this launch took. The others get `‖r‖²`, `pᴴ A p` and alpha.
    Layout
        That of `csr.layout`, with no cut rows. A program owns a slice, and shares only its part of
        `p`. The programs meet three times a step, so the GPU must hold all of them at once.
    Precision
        That of the vectors.
    """
    tile = tl.program_id(0).to(tl.int64)
    _, row, entry, width = open_lanes(starts, rows, tile, tl.arange(0, HEIGHT), HEIGHT)
    own = row < n
    iterate, residual, direction = load(x, row, own), load(r, row, own), load(p, row, own)
    weight = [tl.where(own, 1.0, 0.0)] if diagonal is None else load(diagonal, row, own)
    goal, last_rho = tl.load(state), tl.load(state + 1)
    _store_partial(partials, 2, tl.sum(weight[0] * squares(residual)))
    arrived = _grid_barrier(arrivals, tl.full((), 0, tl.int32))
    rho = _sum_partials(partials, 2)

    taken, goes_on = 0, count > 0
    while goes_on:
        direction = plus(times(weight, residual), times([quotient(rho, last_rho)], direction))
        store(p, row, direction, own)
        arrived = _grid_barrier(arrivals, arrived)

        image = zeros(p, (HEIGHT,))
        for start in range(0, width, AHEAD):
            factors: tl.tuple = ()
            operands: tl.tuple = ()
            for i in tl.static_range(AHEAD):
                at = entry + (start + i) * HEIGHT
                inside = at < entry + width * HEIGHT
                column, live = locate(read_columns(columns + at, inside, False), row)
                factors += (load(values, at, inside),)
                # Past this multiprocessor's own cache, which may hold the last step's p.
                at = len(p) * column
                operands += ([tl.load(part + at, live, 0.0, cache_modifier=".cg") for part in p],)
            for i in tl.static_range(AHEAD):
                image = plus(image, times(factors[i], operands[i]))
        _store_partial(partials, 0, inner(direction, image)[0])
        arrived = _grid_barrier(arrivals, arrived)

        curvature = _sum_partials(partials, 0)
        alpha = quotient(rho, curvature)
        iterate = plus(iterate, times([alpha], direction))
        residual = plus(residual, times([-alpha], image))
        _store_partial(partials, 1, tl.sum(squares(residual)))
        if diagonal is not None:
            _store_partial(partials, 2, tl.sum(weight[0] * squares(residual)))
        arrived = _grid_barrier(arrivals, arrived)

        size = _sum_partials(partials, 1)
        last_rho, rho = rho, size if diagonal is None else _sum_partials(partials, 2)
        taken += 1
        if tile == 0:
            tl.store(state + 3 * taken, size)
            tl.store(state + 3 * taken + 1, curvature)
            tl.store(state + 3 * taken + 2, alpha)
        goes_on = (taken < count) & (size > goal) & (alpha != 0)

    store(x, row, iterate, own)
    store(r, row, residual, own)
    if tile == 0:
        tl.store(state + 1, last_rho)
        tl.store(state + 2, taken)
