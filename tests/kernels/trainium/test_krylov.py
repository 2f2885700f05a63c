"""Runs of steps in one launch, against SciPy's. A solve's refinement would hide small faults."""

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.bsr.layout import Blocking, Structure
from sparsekit.kernels.trainium.krylov import layout, placement
from sparsekit.kernels.trainium.krylov.layout import Needs
from tests.helpers import laplacian
from tests.kernels.trainium.cores import kernel_sweep

SINGLE = np.dtype(np.float32)
METHODS = "cg", "bicgstab", "minres"


def definite(rng, pattern):
    """Symmetric, with a diagonal that varies enough for Jacobi to matter."""
    upper = sp.triu(pattern, 1, format="csr")
    upper.data = -rng.uniform(0.5, 1, upper.nnz)
    A = upper + upper.T
    return sp.csr_array(A + sp.diags_array(0.1 - A.sum(1) + 3 * rng.random(A.shape[0]) ** 4))


def scattered(n, entries):
    return sp.random_array((n, n), density=entries / n**2, rng=0)


def shuffled(rng, A):
    order = rng.permutation(A.shape[0])
    return A[order][:, order]


def band(n, width):
    return sp.diags_array(np.ones(width), offsets=range(1, width + 1), shape=(n, n)).tocsr()


# A pattern, the layout to ask for, and where the solve should then hold it.
PLACES = {
    "resident diagonals": (lambda rng: laplacian(20, 19), "auto"),
    "resident blocks": (lambda rng: scattered(250, 700), "csr"),
    "resident reordered blocks": (lambda rng: shuffled(rng, laplacian(70, 65)), "csr"),
    "streamed entries": (lambda rng: scattered(5000, 30_000), "csr"),
    "streamed small blocks": (
        lambda rng: sp.kron(scattered(1500, 9000) + sp.eye_array(1500), np.ones((3, 3))),
        "csr",
    ),
    "streamed diagonals": (lambda rng: laplacian(200, 150) + scattered(30_000, 100), "auto"),
    "streamed blocks": (lambda rng: scattered(250, 700), "bsr"),
    "streamed reordered blocks": (
        lambda rng: shuffled(rng, band(7000, 4) + band(7000, 4).T),
        "bsr",
    ),
}


def place_of(fused):
    plan, (*_, order) = fused._problem.plan, fused._problem.arrays
    if isinstance(plan.product, Structure):
        is_reordered = order is not None and not is_natural(fused, order)
        kind = "reordered blocks" if is_reordered else "blocks"
    elif hasattr(plan.product, "offsets"):
        kind = "diagonals"
    else:
        kind = "entries" if plan.product.block == 1 else "small blocks"
    return f"{'resident' if plan.is_resident else 'streamed'} {kind}"


def is_natural(fused, order):
    core = fused._problem.core
    return np.array_equal(
        core.download(order),
        layout.order_table(None, order.shape[1] * 128 * core.lnc, core.lnc, True, True),
    )


@pytest.fixture
def system(backend, monkeypatch, rng):
    def make(place, columns=1, jacobi=True):
        pattern, asked = PLACES[place]
        if place.startswith("streamed"):
            monkeypatch.setattr(placement.Placement, "_blocks_fit", lambda *_: False)
        A = definite(rng, pattern(rng))
        b, inverse = rng.standard_normal((columns, A.shape[0])), 1 / A.diagonal()
        diagonal = backend.adopt(inverse[None].astype(SINGLE)) if jacobi else None
        on_device = backend.pack(A, SINGLE, asked), backend.adopt(b.astype(SINGLE)), diagonal
        return A, b, sp.diags_array(inverse) if jacobi else None, *on_device

    return make


def assert_steps_are_scipys(backend, system, method, place, **options):
    A, b, M, packed, r, diagonal = system(place, **options)
    x = backend.zeros(*b.shape, SINGLE)
    fused = packed.fuse(method, x, r, diagonal, goal=0)
    assert place_of(fused) == place
    steps = fused.run(1) + fused.run(5)
    for column, (wanted, got) in enumerate(zip(b, backend.fetch(x), strict=True)):
        iterates = []
        solve = getattr(scipy.sparse.linalg, method)
        solve(
            A, wanted, M=M, rtol=0, maxiter=6, callback=lambda x, to=iterates: to.append(x.copy())
        )
        squares = [np.sum((wanted - A @ iterate) ** 2) for iterate in iterates]
        np.testing.assert_allclose([step[0][column] for step in steps], squares, rtol=1e-3)
        np.testing.assert_allclose(got, iterates[-1], atol=2e-5)


@kernel_sweep
@pytest.mark.parametrize("place", PLACES)
def test_cg_wherever_the_matrix_lies(backend, system, place):
    assert_steps_are_scipys(backend, system, "cg", place)


@kernel_sweep
@pytest.mark.parametrize("options", [{"jacobi": False}, {"columns": 2}], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_each_method(backend, system, method, options):
    assert_steps_are_scipys(backend, system, method, "resident blocks", **options)


def least_squares(norms, steps, column):
    H = np.zeros((len(steps) + 1, len(steps)))
    for j, (h, squares) in enumerate(steps):
        H[: j + 2, j] = *h[column], np.sqrt(squares[column])
    return np.linalg.lstsq(H, np.sqrt(norms[column]) * np.eye(len(H))[0])[0]


@pytest.mark.parametrize(
    ("place", "chunk", "jacobi"),
    [
        ("resident diagonals", 4096, False),
        ("resident blocks", 4, True),
        ("streamed entries", 1, True),
    ],
)
def test_two_cycles_of_gmres(backend, system, monkeypatch, place, chunk, jacobi):
    monkeypatch.setattr(layout, "_BASIS_ELEMENTS", chunk)
    A, b, M, packed, r, diagonal = system(place, columns=2, jacobi=jacobi)
    cycles, weights = packed.fuse_gmres(r, diagonal, 4), np.zeros((2, 0))
    for _ in range(2):
        norms = []
        cycles.restart(weights, norms.extend)
        steps = cycles.run(1)
        cycles.solution(np.ones((2, 1)))  # A look at the solution leaves the cycle as it was.
        steps += cycles.run(3)
        weights = np.array([least_squares(norms, steps, column) for column in range(2)])
    M = sp.eye_array(A.shape[0]) if M is None else M
    for wanted, got in zip(b, backend.fetch(cycles.solution(weights)), strict=True):
        expected = M @ scipy.sparse.linalg.gmres(A @ M, wanted, rtol=0, restart=4, maxiter=2)[0]
        np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_launch_ends_soon_after_the_goal_and_x_stays_there(emulated, rng, method):
    A, b = laplacian(8, 8), rng.random((1, 64), SINGLE)
    x, r = emulated.zeros(1, 64, SINGLE), emulated.adopt(b)
    fused = emulated.pack(A, SINGLE, "auto").fuse(method, x, r, None, goal=0.01)
    with emulator.profile() as counts:
        squares = [step[0][0] for step in fused.run(255)]
    assert squares[-1] <= 1e-4 < min(squares[:-1])
    assert (counts.launches, counts.host_reads, counts.torch_operations) == (1, 1, 0)
    products = counts.records[0].cores[0].instructions["core_barrier"]
    assert products == 16 * (1 + (method == "bicgstab")) * -(-len(squares) // 16)
    assert np.sum((b[0] - A @ emulated.fetch(x)[0]) ** 2) == pytest.approx(squares[-1], rel=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_launch_ends_soon_after_a_breakdown_of_one_column(emulated, method):
    A = sp.csr_array(np.diag([0, 1, 2, 4]))
    x, r = (
        emulated.zeros(2, 4, SINGLE),
        emulated.adopt(np.array([[1, 0, 0, 0], [0, 1, 1, 1]], SINGLE)),
    )
    fused = emulated.pack(A, SINGLE, "auto").fuse(method, x, r, None, goal=1e-4)
    with emulator.profile() as counts:
        steps = fused.run(255)
    assert len(steps) == 3
    assert counts.records[0].cores[0].instructions["sendrecv"] < 255
    np.testing.assert_allclose(emulated.fetch(x), [[0, 0, 0, 0], [0, 1, 0.5, 0.25]], atol=1e-5)


def test_empty_block_rows_and_a_core_with_no_blocks(backend):
    scales = np.repeat([0, 2, 2, 0, 0], 128).astype(SINGLE)
    x, r = backend.zeros(1, 640, SINGLE), backend.adopt(scales[None])
    backend.pack(sp.csr_array(np.diag(scales)), None, "csr").fuse("cg", x, r, None, goal=0).run(3)
    np.testing.assert_array_equal(backend.fetch(x)[0], scales / 2)


def test_many_columns_share_gathers_instead(emulated, rng):
    packed = emulated.pack(definite(rng, scattered(9000, 50_000)), SINGLE, "csr")
    few, many = (emulated.zeros(k, 9000, SINGLE) for k in (2, 64))
    assert packed.fuse("minres", few, few, None, goal=0)
    assert not packed.fuse("minres", many, many, None, goal=0)


def one_step(backend, A, asked, method):
    """For `2 x = 1`, where `A` is `2 I` and entries too small to matter."""
    n, packed = A.shape[0], backend.pack(A, SINGLE, asked)
    x, r, diagonal = (backend.adopt(np.full((1, n), value, SINGLE)) for value in (0, 1, 1))
    if method == "gmres":
        fused = packed.fuse_gmres(r, diagonal, 3)
        norms = []
        fused.restart(np.zeros((1, 0)), norms.extend)
        steps = fused.run(1)
        x = fused.solution(least_squares(norms, steps, 0)[None])
    else:
        fused = packed.fuse(method, x, r, diagonal, goal=0)
        fused.run(1)
    np.testing.assert_allclose(backend.fetch(x), 0.5, rtol=1e-4)
    return place_of(fused)


def needs(method, depth):
    return (
        Needs.of_cycle(3, depth, True) if method == "gmres" else Needs.of_steps(method, depth, True)
    )


@pytest.mark.parametrize(
    ("method", "place", "least"),
    [("cg", "resident", 500_000), ("minres", "streamed", 450_000), ("gmres", "streamed", 700_000)],
)
def test_the_longest_vectors_that_are_said_to_fit_do(emulated, method, place, least):
    def fits(depth):
        matrix = Needs.of_diagonals(7, depth) if place == "resident" else Needs.of_streaming()
        return needs(method, depth).fits_with(matrix)

    n = 256 * max(filter(fits, range(1, 9000))) - 1
    assert n / 2 > least
    offsets = [-10_000, -1024, -1, 0, 1, 1024, 10_000]
    A = sp.diags_array(np.where(offsets, 1e-30, 2), offsets=offsets, shape=(n, n), dtype=SINGLE)
    assert one_step(emulated, A.tocsr(), "auto", method) == f"{place} diagonals"


@pytest.mark.parametrize("block_rows", [28, 600])
def test_the_most_blocks_that_are_said_to_fit_do(emulated, monkeypatch, block_rows):
    as_given = property(lambda self: Blocking(self._host))
    monkeypatch.setattr(placement.Placement, "_fewest_blocks", as_given)
    n, half = 128 * block_rows - 1, block_rows // 2
    each = max(k for k in range(500) if needs("cg", half).fits_with(Needs.of_blocks(k, block_rows)))
    assert each > 350
    spare = np.flatnonzero(~np.eye(half, block_rows, dtype=bool))[: each - half]
    corners = np.multiply(np.divmod(spare, block_rows), 128)
    A = 2 * sp.eye_array(n) + sp.coo_array((np.full(len(spare), 1e-30), corners), (n, n))
    assert one_step(emulated, sp.csr_array(A), "csr", "cg") == "resident blocks"
