"""The NKI kernels that take a run of steps, or a cycle of GMRES, in one launch.

Shapes
    dense, indices, values and targets are the `layout.Operands` of the matrix, and order is its
    `layout.order_table`. diagonal, the preconditioner, is (n, 1). Any of these may be None. The
    right-hand sides are (n, k), with n padded.
Layout
    The vectors of one right-hand side lie in SBUF, half on each core, and the k of them are taken
    in turn. `operators` has the products. What must outlive a launch comes back as `state`, with a
    row for each right-hand side, core and partition, and is given to the next one.
Limits
    `layout.Needs`.
Precision
    float32 throughout.
"""

from collections.abc import Callable

import nki
import nki.isa as nisa
import nki.language as nl

from ..hardware import PARTITIONS
from ..tiles import (
    Index,
    Tensor,
    filled,
    from_element,
    from_row,
    load,
    load_everywhere,
    output_like,
    product,
    repeat,
    sbuf,
    shared,
    store_zeros,
    this_core,
)
from .layout import (
    MAX_ARNOLDI_STEPS,
    MAX_STEPS,
    RECORD,
    SQUARES,
    STEP_LENGTH,
    TRIPS_PER_ROUND,
    WORKSPACES,
    Basis,
    Plan,
)
from .methods import METHODS
from .space import Scalar, Space, copy, scalars_in, scale


@nki.jit
def krylov_steps(
    dense: Tensor | None,
    indices: Tensor | None,
    values: Tensor | None,
    targets: Tensor | None,
    order: Tensor | None,
    diagonal: Tensor | None,
    b: Tensor,
    state: Tensor,
    controls: Tensor,
    key: str,
    method: str,
    revision: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Steps of `method` on `A x = b`, which end soon after `‖r‖² <= goal` or a breakdown.

    controls is (1, 5): the goal; 1 to start, from a state of zeros; the rounds, and the trips in
    them all, of `plan.unroll` steps each; and the single steps that follow. Returns x, the next
    state, and (k * MAX_STEPS, RECORD) for what each step reports, or zeros if it was not taken.
    """
    plan, workspace, (rows, k) = Plan.find(key), WORKSPACES[method], b.shape
    x, next_state, history = output_like(b), output_like(state), shared(k * MAX_STEPS, RECORD)
    store_zeros(history, 0, history.size)
    space = Space(plan, (dense, indices, values, targets), order, diagonal, rows)
    goal, starts, rounds, trips, singles = scalars_in(load_everywhere(controls))

    depth, state_sbuf, record_sbuf = space.depth, sbuf(state.shape[1]), filled(0.0, RECORD)
    vectors = [state_sbuf[:, at * depth : (at + 1) * depth] for at in range(workspace.vectors)]
    *scalars, active = scalars_in(state_sbuf[:, workspace.vectors * depth :])
    vectors += [space.vector() for _ in range(workspace.temporaries)]
    recurrence, trips_left = METHODS[method](space, vectors, scalars), Scalar(sbuf(1))

    def step(row: Index) -> None:
        report = recurrence.step(active)
        for field, value in zip(scalars_in(record_sbuf), report, strict=False):
            field.set(value)
        _record(history, row, record_sbuf)
        is_sound = report[STEP_LENGTH].apply(nl.not_equal, 0.0)
        active.set(active * is_sound * report[SQUARES].apply(nl.greater, goal))

    def solve(column: Index) -> None:
        def start() -> None:
            space.load(vectors[1], b, column)
            recurrence.start()
            active.set(1.0)

        def take_round(number: Index) -> None:
            def take_trip(trip: Index) -> None:
                for at in range(plan.unroll):
                    step((number * TRIPS_PER_ROUND + trip) * plan.unroll + at + first)

            # NKI 0.7 cannot leave a loop early, but it can give an inner one no trips.
            _loop(active * trips_left.apply(nl.minimum, float(TRIPS_PER_ROUND)), take_trip)
            trips_left.set(trips_left - float(TRIPS_PER_ROUND))

        first = column * MAX_STEPS
        nisa.dma_copy(dst=state_sbuf, src=_share(state, column))
        _loop(starts, lambda _: start())
        trips_left.set(trips)
        _loop(rounds, take_round)
        if plan.unroll > 1:
            taken = trips.rounded() * plan.unroll + first
            _loop(active * singles, lambda at: step(at + taken))
        nisa.dma_copy(dst=_share(next_state, column), src=state_sbuf)
        space.store(x, column, vectors[0])

    repeat(k, solve)
    return x, next_state, history


@nki.jit
def gmres_cycle(
    dense: Tensor | None,
    indices: Tensor | None,
    values: Tensor | None,
    targets: Tensor | None,
    order: Tensor | None,
    diagonal: Tensor | None,
    b: Tensor,
    state: Tensor,
    weights: Tensor,
    controls: Tensor,
    key: str,
    restart: int,
    revision: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Form `x + D V weights`, perhaps restart from it, and take steps of Arnoldi's method on `A D`.

    The state is the basis `V` and then `x`, and starts as zeros. weights is (k, basis size).
    controls is (1, 3): 1 to restart, the number of the first step, and how many to take. Returns
    that sum, the next state, and `MAX_ARNOLDI_STEPS + 1` rows for each right-hand side. The first
    ends with the squared norm of the residual at a restart. Each other has a step's coefficients
    and, last, the squared norm of what is left.
    """
    plan, (rows, k) = Plan.find(key), b.shape
    x, next_state = output_like(b), output_like(state)
    history = shared(k * (MAX_ARNOLDI_STEPS + 1), weights.shape[1] + 1)
    store_zeros(history, 0, history.size)
    space = Space(plan, (dense, indices, values, targets), order, diagonal, rows)
    restarts, first, count = scalars_in(load_everywhere(controls))

    arnoldi = _Arnoldi(space, Basis.of(restart, space.depth), next_state)
    w_sbuf, z_sbuf, size = arnoldi.w_sbuf, space.vector(), weights.shape[1]

    def solve(column: Index) -> None:
        def begin_cycle() -> None:
            nisa.dma_copy(dst=arnoldi.members(column, size), src=z_sbuf)
            space.multiply(w_sbuf, z_sbuf)
            space.load(z_sbuf, b, column)
            nisa.tensor_tensor(dst=w_sbuf, data1=z_sbuf, data2=w_sbuf, op=nl.subtract)
            append(0, 0)

        def step(at: Index) -> None:
            j = at + taken
            nisa.dma_copy(dst=w_sbuf, src=arnoldi.members(column, j))
            space.precondition(z_sbuf, w_sbuf)
            space.multiply(w_sbuf, z_sbuf)
            arnoldi.orthogonalise(column)
            append(j + 1, at + 1)

        def append(j: Index, row: Index) -> None:
            arnoldi.append(column, j)
            _record(history, column * (MAX_ARNOLDI_STEPS + 1) + row, arnoldi.record_sbuf)

        nisa.dma_copy(dst=_share(next_state, column), src=_share(state, column))
        nisa.memset(dst=w_sbuf, value=0.0)
        arnoldi.add_members(column, load_everywhere(weights, column), nl.add, arnoldi.all_chunks)
        space.precondition(z_sbuf, w_sbuf)
        nisa.dma_copy(dst=w_sbuf, src=arnoldi.members(column, size))
        nisa.tensor_tensor(dst=z_sbuf, data1=z_sbuf, data2=w_sbuf, op=nl.add)
        space.store(x, column, z_sbuf)

        _loop(restarts, lambda _: begin_cycle())
        arnoldi.last.set(first)
        taken = first.rounded()
        _loop(count, step)

    repeat(k, solve)
    return x, next_state, history


class _Arnoldi:
    """A basis in HBM, and the vector `w` that is to join it after its member number `last`.

    Members are read in chunks, so a chunk may hold stale ones. Their coefficients are masked.
    """

    def __init__(self, space: Space, basis: Basis, state: Tensor) -> None:
        self._space, self._basis, self._state = space, basis, state
        self.w_sbuf, self.last = space.vector(), Scalar(sbuf(1))
        self.all_chunks = Scalar(filled(float(basis.chunks), 1))
        self.record_sbuf, self._parts_sbuf = filled(0.0, basis.size + 1), filled(0.0, basis.size)
        self._numbers_sbuf = sbuf(basis.size)
        nisa.iota(dst=self._numbers_sbuf, pattern=[[1, basis.size]])

    def members(self, column: Index, first: Index, count: int = 1) -> Tensor:
        """This core's share of some members, side by side."""
        (core, cores), width, depth = this_core(), self._state.shape[1], self._space.depth
        start = (column * cores + core) * (PARTITIONS * width) + first * depth
        return from_element(self._state, start, [[width, PARTITIONS], [1, count * depth]])

    def append(self, column: Index, j: Index) -> None:
        """Normalise `w` into member `j`."""
        squares = self._space.dot(self.w_sbuf, self.w_sbuf)
        copy(self.record_sbuf[:, -1:], squares.sbuf)
        scale(self.w_sbuf, squares.inverse_root(), self.w_sbuf)
        nisa.dma_copy(dst=self.members(column, j), src=self.w_sbuf)

    def orthogonalise(self, column: Index) -> None:
        """Classical Gram-Schmidt, twice. It has no state, where the one-pass form has a matrix."""
        size, members, h_sbuf = self._basis.size, self._basis.members, self.record_sbuf[:, :-1]
        chunks = (self.last + 0.5) * (1 / members) + 0.5  # Rounds to ceil((last + 1) / members).
        in_use_sbuf = sbuf(size)
        nisa.tensor_scalar(
            dst=in_use_sbuf, data=self._numbers_sbuf, op0=nl.less_equal, operand0=self.last.sbuf
        )
        nisa.memset(dst=h_sbuf, value=0.0)
        for _ in range(2):
            self._for_each_chunk(column, chunks, self._project)
            found_sbuf = product(self._space.total(self._parts_sbuf), in_use_sbuf)
            self.add_members(column, found_sbuf, nl.subtract, chunks)
            nisa.tensor_tensor(dst=h_sbuf, data1=h_sbuf, data2=found_sbuf, op=nl.add)
        self.last.set(self.last + 1.0)

    def add_members(self, column: Index, weights_sbuf: Tensor, op: object, chunks: Scalar) -> None:
        """`w = w op V weights`."""
        members, depth = self._basis.members, self._space.depth

        def add_chunk(chunk_sbuf: Tensor, numbers: object) -> None:
            mine_sbuf, sum_sbuf = sbuf(members), sbuf(depth)
            copy(mine_sbuf, weights_sbuf[:, numbers])
            spread_sbuf = mine_sbuf.expand_dim(dim=2).broadcast(dim=2, size=depth)
            terms_sbuf = product(chunk_sbuf, spread_sbuf).permute(dims=(0, 2, 1))
            nisa.tensor_reduce(dst=sum_sbuf, op=nl.add, data=terms_sbuf, axis=(2,))
            nisa.tensor_tensor(dst=self.w_sbuf, data1=self.w_sbuf, data2=sum_sbuf, op=op)

        self._for_each_chunk(column, chunks, add_chunk)

    def _project(self, chunk_sbuf: Tensor, numbers: object) -> None:
        members = self._basis.members
        w_sbuf = self.w_sbuf.expand_dim(dim=1).broadcast(dim=1, size=members)
        products_sbuf = product(chunk_sbuf, w_sbuf)
        nisa.tensor_reduce(
            dst=self._parts_sbuf[:, numbers], op=nl.add, data=products_sbuf, axis=(2,)
        )

    def _for_each_chunk(
        self, column: Index, chunks: Scalar, body: Callable[[Tensor, object], None]
    ) -> None:
        """Call `body` with each of the first chunks, and the slice of its members' numbers."""
        members, depth = self._basis.members, self._space.depth

        def visit(chunk: Index) -> None:
            chunk_sbuf = load(self.members(column, chunk * members, members), members * depth)
            numbers = nl.ds(start=chunk * members, size=members)
            body(chunk_sbuf.reshape(shape=(PARTITIONS, members, depth)), numbers)

        if self._basis.chunks == 1:
            visit(0)
        else:
            _loop(chunks, visit)


def _loop(count: Scalar, body: Callable[[Index], None]) -> None:
    nl.fori_loop(lower=0, upper=count.rounded(), body_fun=body)


def _share(state: Tensor, column: Index) -> Tensor:
    """This core's rows of the state of one right-hand side."""
    (core, cores), width = this_core(), state.shape[1]
    return from_row(state, (column * cores + core) * PARTITIONS, [[width, PARTITIONS], [1, width]])


def _record(history: Tensor, row: Index, record_sbuf: Tensor) -> None:
    if this_core()[0] == 0:
        nisa.dma_copy(dst=history[nl.ds(start=row, size=1), :], src=record_sbuf[0:1, :])
