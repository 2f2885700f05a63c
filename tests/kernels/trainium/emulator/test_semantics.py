"""What legal kernels compute and cost on the emulator, against NumPy and sums done by hand."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch

from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.emulator import _launching

with emulator.installed():
    import nki
    import nki.isa as nisa
    import nki.language as nl


def load(tensor):
    tile = nl.ndarray(tensor.shape, tensor.dtype)
    nisa.dma_copy(tile, tensor)
    return tile


def store(view):
    out = nl.ndarray(view.shape, view.dtype, nl.shared_hbm)
    nisa.dma_copy(out, view)
    return out


def apply(instruction, x, shape=None, dtype=nl.float32):
    """The result of `instruction(dst, tile)` on a tile that holds `x`."""

    def kernel(x):
        dst = nl.ndarray(shape or x.shape, dtype)
        instruction(dst, load(x))
        return store(dst)

    return nki.simulate(kernel)(x)


@pytest.fixture
def x(rng):
    return rng.integers(-9, 10, (128, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda t: t[3:9, 1::2], lambda a: a[3:9, 1::2]),
        (lambda t: t[..., nl.ds(2, 3)], lambda a: a[:, 2:5]),
        (lambda t: t[:, 4], lambda a: a[:, 4:5]),
        (lambda t: t[7], lambda a: a[7:8]),
        (lambda t: t[-2, -4:-1], lambda a: a[-2:-1, -4:-1]),
        (lambda t: t.reshape((128, 2, 3))[:, 1], lambda a: a[:, 3:]),
        (
            lambda t: t.reshape((128, 2, 3)).permute((0, 2, 1)),
            lambda a: a.reshape(128, 2, 3).swapaxes(1, 2),
        ),
        (lambda t: t.expand_dim(1).broadcast(1, 2), lambda a: np.stack([a, a], axis=1)),
        (lambda t: t.ap([[6, 4], [2, 2]], offset=13), lambda a: a[2:6, 1:4:2]),
    ],
)
def test_views_of_a_tile(x, view, expected):
    got = nki.jit(lambda x: store(view(load(x))))(x)
    np.testing.assert_array_equal(got, expected(x), strict=True)


def test_an_int_drops_an_axis_in_hbm(x):
    np.testing.assert_array_equal(nki.jit(lambda x: store(x[5]))(x), x[5], strict=True)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (lambda d, t: nisa.tensor_tensor(d, t, t, nl.multiply), lambda a: a * a),
        (
            lambda d, t: nisa.tensor_scalar(d, t, nl.subtract, t[:, 0], True, nl.maximum, 2.0),
            lambda a: np.maximum(a[:, :1] - a, 2),
        ),
        (
            lambda d, t: nisa.scalar_tensor_tensor(d, t, nl.multiply, t[:, 1], nl.subtract, t),
            lambda a: a * a[:, 1:2] - a,
        ),
        (
            lambda d, t: nisa.activation(d, nl.square, t, bias=t[:, 0], scale=2.0),
            lambda a: (2 * a + a[:, :1]) ** 2,
        ),
        (
            lambda d, t: nisa.iota(d, [[10, 2], [1, 3]], offset=5, channel_multiplier=100),
            lambda a: 100 * np.arange(128)[:, None] + [5, 6, 7, 15, 16, 17],
        ),
        (
            lambda d, t: nisa.affine_select(d, [[-1, 6]], 1, t, 0.0, nl.greater_equal),
            np.tril,
        ),
    ],
)
def test_elementwise_instructions(x, instruction, expected):
    np.testing.assert_array_equal(apply(instruction, x), expected(x))


def test_a_bias_may_be_narrow(x):
    def add_first_column(dst, tile):
        nisa.activation(dst, nl.copy, tile, bias=tile[:, 0])

    np.testing.assert_array_equal(apply(add_first_column, x.astype(nl.bfloat16)), x + x[:, :1])


def test_a_destination_may_interleave_its_axes(x):
    def spread(dst, tile):
        nisa.memset(dst, 0)
        nisa.tensor_copy(dst.ap([[8, 128], [3, 2], [2, 3]]), tile)

    np.testing.assert_array_equal(apply(spread, x, (128, 8))[:, [0, 2, 4, 3, 5, 7]], x)


def test_reductions(x):
    def negated_maxima(dst, tile):
        nisa.tensor_reduce(dst, nl.maximum, tile.reshape((128, 2, 3)), axis=2, negate=True)

    def sum_of_squares(dst, tile):
        reset = nisa.reduce_cmd.reset_reduce
        nisa.activation(tile, nl.square, tile, reduce_op=nl.add, reduce_res=dst, reduce_cmd=reset)

    def negated_gap(dst, tile):
        nisa.tensor_scalar_reduce(
            tile, tile, nl.subtract, 3.0, nl.minimum, dst, reduce_res_negate=True
        )

    np.testing.assert_array_equal(apply(negated_gap, x, (128, 1))[:, 0], 3 - x.min(axis=1))
    maxima = x.reshape(128, 2, 3).max(axis=2)
    np.testing.assert_array_equal(apply(negated_maxima, x, (128, 2)), -maxima)
    np.testing.assert_array_equal(apply(sum_of_squares, x, (128, 1))[:, 0], (x * x).sum(axis=1))


def test_conversions_go_through_float32_and_saturate():
    floats = np.array([[0.5, 1.5, 2.5, 300, -300]], np.float32)
    assert apply(nisa.tensor_copy, floats, dtype=nl.int8).tolist() == [[0, 2, 2, 127, -128]]

    odd = np.array([[2**24 + 1]], np.int32)
    assert apply(nisa.tensor_copy, odd, dtype=nl.int32) == 2**24 + 1
    assert apply(nisa.dma_copy, odd, dtype=nl.uint32) == 2**24
    assert apply(lambda d, t: nisa.tensor_scalar(d, t, nl.add, 0), odd, dtype=nl.int32) == 2**24
    doubled = apply(lambda d, t: nisa.tensor_tensor(d, t, t, nl.add), odd, dtype=nl.int32)
    assert doubled == 2**25 + 2


def test_matmul_infers_accumulation_and_sums_bfloat16_in_float32():
    def sum_of_products(dst, tile):
        sums = nl.ndarray((2, 2), nl.float32, nl.psum)
        for _ in nl.affine_range(3):
            nisa.nc_matmul(sums, tile, tile)
        nisa.tensor_copy(dst, sums)

    # 3 * 127 * 9 needs 12 bits, and bfloat16 has 8.
    threes = np.full((127, 2), 3, nl.bfloat16)
    assert (apply(sum_of_products, threes, (2, 2)) == 3429).all()


def test_transpose(x):
    def transpose(dst, tile):
        flipped = nl.ndarray(dst.shape, dst.dtype, nl.psum)
        nisa.nc_transpose(flipped, tile, engine=nisa.engine.tensor)
        nisa.tensor_copy(dst, flipped)

    np.testing.assert_array_equal(apply(transpose, x, (6, 128)), x.T)


def test_batched_gather_reads_indices_by_column_and_writes_rows_by_partition(x, rng):
    @nki.jit
    def gather(x, table):
        got = nl.ndarray((128, 3, 6), x.dtype)
        nisa.dma_copy(got, x.ap([[6, 128 * 3], [1, 6]], vector_offset=load(table)))
        return store(got)

    table = rng.integers(128, size=(128, 3), dtype=np.int32)
    got = gather(x, table)
    for partition, slot in np.ndindex(128, 3):
        k = partition * 3 + slot
        np.testing.assert_array_equal(got[partition, slot], x[table[k % 128, k // 128]])


def test_scatter(x, rng):
    @nki.jit
    def scatter(x, targets):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out.ap([[6, 128], [1, 6]], vector_offset=load(targets)), load(x))
        return out

    targets = rng.permutation(128).astype(np.int32)
    np.testing.assert_array_equal(scatter(x, targets[:, None])[targets], x)


def test_a_loop_is_traced_once_and_runs_as_often_as_its_bound_says(x):
    traces = []

    @nki.jit
    def sum_odd_columns(x, count):
        total = nl.zeros((128, 1), nl.float32)

        def body(i):
            traces.append(i)
            nisa.tensor_tensor(total, total, load(x[:, nl.ds(2 * i + 1, 1)]), nl.add)

        nl.fori_loop(0, nisa.scalar_load(load(count)), body)
        return store(total)

    for count in (0, 1, 3):
        got = sum_odd_columns(x, np.array([[count]], np.int32))
        np.testing.assert_array_equal(got[:, 0], x[:, 1 : 2 * count : 2].sum(axis=1))
    assert len(traces) == 1


@pytest.mark.parametrize(("limit", "room"), [("_KEPT_INSTRUCTIONS", 5), ("_KEPT_TRACES", 2)])
def test_only_the_traces_last_used_are_kept(x, monkeypatch, limit, room):
    monkeypatch.setattr(_launching, "_traces", {})
    monkeypatch.setattr(_launching, limit, room)
    traced = []

    @nki.jit
    def copy(x, name):
        traced.append(name)
        return store(load(x))

    for name in "abacab":
        copy(x, name)
    assert "".join(traced) == "abcb"


def test_scalars_wrap_at_32_bits(x):
    @nki.jit
    def pick(x, row):
        return store(x[nl.ds(nisa.scalar_load(load(row)) * 2**16 + 3, 1)])

    np.testing.assert_array_equal(pick(x, np.array([[2**16]], np.int32)), x[3:4])


def test_tensors_come_back_as_tensors():
    given = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    torch.testing.assert_close(nki.jit(store)(given), given)


@nki.jit
def copy_by_halves(x):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    width = x.shape[1] // nl.num_programs()
    mine = nl.ds(nl.program_id() * width, width)
    nisa.dma_copy(out[:, mine], load(x[:, mine]))
    return out


def test_the_environment_sets_the_default_number_of_cores(x, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    with emulator.profile() as counts:
        np.testing.assert_array_equal(copy_by_halves(x), x)
    assert len(counts.records[0].cores) == 2


def test_profile_counts_and_estimates():
    x = np.ones((128, 4096), np.float32)
    with emulator.profile() as both:
        with emulator.profile() as first:
            copy_by_halves[2](x)
        copy_by_halves[1](x)
    copy_by_halves(x)

    assert (first.launches, first.instructions, first.dma_bytes) == (1, 4, 2 * x.nbytes)
    assert first.records[0].cores[1].dma_bytes == {"x": x.nbytes / 2, "sbuf": x.nbytes / 2}
    assert (both.launches, both.compiles) == (2, 2)
    # A load and then a store, each of 128 packets, with 1.3 µs before its result can be used.
    half, whole = (2 * ((size + 128 * 256) / 368e9 + 1.3e-6) for size in (x.nbytes / 2, x.nbytes))
    assert first.estimated_seconds == pytest.approx(185e-6 + half)
    assert both.estimated_seconds == pytest.approx(370e-6 + half + whole)


def core_seconds(body, x):
    def kernel(x):
        body(x)
        return store(x[0:1, 0:1])

    with emulator.profile() as counts:
        nki.jit(kernel)[1](x)
    return counts.records[0].cores[0].estimated_seconds


def test_each_trip_of_a_device_loop_is_a_fence(x):
    def looped(trips):
        return core_seconds(lambda x: nl.fori_loop(0, trips, lambda i: [load(x), None][1]), x)

    nothing, unrolled = (
        core_seconds(lambda x, n=n: [load(x) for _ in range(n)], x) for n in (0, 9)
    )
    assert unrolled - nothing == pytest.approx(9 * 0.6e-6)
    assert looped(0) - nothing == pytest.approx(7e-6)
    assert looped(9) - looped(0) == pytest.approx(9 * (7e-6 + 0.6e-6 + 1.3e-6))


def test_a_transfer_in_short_pieces_is_bound_by_their_number():
    x = np.ones((128, 2048), np.float32)
    nothing = core_seconds(id, x)
    contiguous = core_seconds(lambda x: load(x[:, :1024]), x) - nothing
    strided = core_seconds(lambda x: load(x[:, ::2]), x) - nothing
    assert strided / contiguous == pytest.approx(1024 * (4 + 256) / (4096 + 256))


@pytest.mark.parametrize(("positions", "each"), [([0] * 4, 213e-9), ([0, 32, 64, 96], 53e-9)])
def test_column_tiles_work_side_by_side(positions, each):
    def matmuls(x, rounds):
        block, sums = load(x), nl.ndarray((128, 128), nl.float32, nl.psum)
        for at in positions * rounds:
            tiling = {"tile_position": (0, at), "tile_size": (128, 32)}
            nisa.nc_matmul(sums[at : at + 1], block[:, :1], block, accumulate=False, **tiling)

    x = np.ones((128, 128), np.float32)
    few, many = (core_seconds(lambda x, n=n: matmuls(x, n), x) for n in (10, 20))
    assert (many - few) / 40 == pytest.approx(each, rel=0.01)


def test_the_cores_exchange_tiles_and_see_each_others_writes_after_a_barrier(x):
    def kernel(x):
        core, staged, out = (
            nl.program_id(),
            *(nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in "ab"),
        )
        mine, theirs = (slice(3 * each, 3 * each + 3) for each in (core, 1 - core))
        received = nl.ndarray((128, 3), x.dtype)
        nisa.sendrecv(load(x[:, mine]), received, 1 - core, 1 - core, 0)
        nisa.dma_copy(staged[:, mine], received)
        nisa.core_barrier(staged, (0, 1))
        nisa.dma_copy(out[:, mine], staged[:, theirs])
        return staged, out

    swapped, restored = nki.jit(kernel)[2](x)
    np.testing.assert_array_equal(swapped, np.roll(x, 3, axis=1))
    np.testing.assert_array_equal(restored, x)


def test_installed_hides_a_real_nki_and_puts_it_back(monkeypatch):
    real = {name: ModuleType(name) for name in ("nki", "nki.compiler")}
    for name, module in real.items():
        monkeypatch.setitem(sys.modules, name, module)
    with emulator.installed():
        assert sys.modules["nki"] is nki
        assert "nki.compiler" not in sys.modules
    assert {name: sys.modules[name] for name in real} == real
    assert sys.modules.get("nki.isa") is not nisa
