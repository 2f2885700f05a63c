"""The attention kernels on each kind of core, and their costs by the emulator's counters."""

import numpy as np
import pytest
import torch

from sparsekit.kernels import masks
from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.attention import layout as scheduling
from tests.kernels.attention import assert_attends, operands, ragged_elements, run
from tests.kernels.trainium.cores import kernel_sweep


def attention(backend, elements, size=128):
    return backend.attention(masks.from_elements(elements, size))


def of_blocks(layout):
    shape, where = tuple(128 * np.array(layout.shape)), np.nonzero(layout[None])
    kinds, bits = np.full(layout.sum(), masks.FULL), np.zeros((0, 128, 16), np.uint8)
    return masks.assemble(shape, 128, 1, where, kinds, bits)


def total(counts, argument):
    return sum(core.dma_bytes[argument] for launch in counts.records for core in launch.cores)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ragged_masks_and_grouped_heads(backend, rng, dtype):
    elements = ragged_elements(rng, 1, 300, 700, 128)
    elements[:, 128:256] = elements[:, :, 256:384] = False
    given = operands((300, 700), dtype, batch=2, heads=2, kv_heads=1, dim=40, value_dim=24)
    assert_attends(attention(backend, elements), elements, *given)


@kernel_sweep
@pytest.mark.parametrize(
    ("shape", "dim", "value_dim"), [((1, 9), 1, 1), ((1, 300), 128, 128), ((200, 7), 3, 128)]
)
def test_the_smallest_and_the_largest(backend, shape, dim, value_dim):
    elements = np.ones((1, *shape), bool)
    given = operands(shape, torch.float32, heads=2, kv_heads=2, dim=dim, value_dim=value_dim)
    assert_attends(attention(backend, elements, 32), elements, *given, scale=dim**-0.5)


@pytest.mark.parametrize(("planes", "kv_heads"), [(6, 2), (2, 3), (3, 6), (2, 2)])
def test_planes_share_one_launch(emulated, rng, planes, kv_heads):
    elements = ragged_elements(rng, planes, 140, 260, 64)
    given = operands((140, 260), torch.float32, batch=2, heads=6, kv_heads=kv_heads)
    with emulator.profile() as counts:
        assert_attends(attention(emulated, elements, 64), elements, *given, scale=-0.3)
    assert [launch.kernel for launch in counts.records] == ["attend", "differentiate"]


@pytest.mark.parametrize("tall", [False, True], ids=["row", "column"])
def test_a_line_that_outgrows_sbuf(emulated, rng, tall):
    """Also more distinct partial tiles than stay resident, and a first chunk that a query skips."""
    elements = rng.random((1, 20, 140 * 128)) < 0.5
    elements[:, :5, : 20 * 128] = elements[:, 5:9, 128:] = elements[:, 9] = False
    elements = elements.mT if tall else elements
    given = operands(elements.shape[1:], torch.float32, dim=128)
    assert_attends(attention(emulated, elements), elements, *given)


def test_a_mask_beyond_the_budget_takes_several_launches(emulated, rng, monkeypatch):
    monkeypatch.setattr(scheduling, "LAUNCH_BUDGET", 9)
    elements = ragged_elements(rng, 2, 500, 600, 128)
    with emulator.profile() as counts:
        assert_attends(
            attention(emulated, elements), elements, *operands((500, 600), torch.float32, heads=2)
        )
    assert counts.launches > 8


def test_the_budget_bounds_the_code(emulated, rng, monkeypatch):
    """With every tile partial and distinct, and all of them scattered, on both cores together."""
    allowed = 50_000 * 128 / scheduling.LAUNCH_BUDGET
    monkeypatch.setattr(scheduling, "LAUNCH_BUDGET", 128)
    elements = np.zeros((1, 48, 128, 48, 128), bool)
    for _ in range(2):
        elements[0, np.arange(48), :, rng.permutation(48)] = rng.random((48, 128, 128)) < 0.5
    given = operands((6144, 6144), torch.float32, dim=2)
    with emulator.profile() as counts:
        run(attention(emulated, elements.reshape(1, 6144, 6144)), *given, 1)
    code = max(sum(core.code_size for core in launch.cores) for launch in counts.records)
    assert code < allowed


@pytest.mark.parametrize(("scale", "size"), [(0, 1e15), (1, 1e15), (-1, 1e15), (1, 1.8e19)])
def test_dropped_scores_weigh_nothing_beside_very_low_ones(emulated, scale, size):
    elements = np.tri(130, dtype=bool)[None]
    q = torch.full((1, 1, 130, 1), size)
    k = torch.full_like(q, -size * scale)
    k[:, :, 129] *= -1
    v = torch.arange(130.0).view_as(q)
    out, _ = attention(emulated, elements).forward(q, k, v, scale)
    torch.testing.assert_close(out[:, :, :129], v[:, :, :129] / 2)


def test_the_cost_of_a_dilated_mask(emulated):
    i, j = np.indices((8, 64))
    layout = (i - j) % 4 == 0
    q, k, v, _ = operands((1024, 8192), torch.float32, heads=2, dim=128)
    with emulator.profile() as counts:
        emulated.attention(of_blocks(layout)).forward(q, k, v, 0.1)
    assert counts.launches == 1
    assert counts.instructions / (2 * layout.sum()) < 3.6
    # Each core takes the rows of two residues, and so needs half of the keys for both heads.
    assert total(counts, "k_t") == total(counts, "v") == k.nbytes


def test_the_cores_are_balanced_under_a_causal_mask(emulated):
    with emulator.profile() as counts:
        given = operands((2048, 2048), torch.bfloat16, dim=128)
        run(emulated.attention(of_blocks(np.tri(16, dtype=bool))), *given, 0.1)
    assert counts.launches == 2
    for launch in counts.records:
        idler, busier = sorted(core.estimated_seconds for core in launch.cores)
        assert busier < 1.1 * idler


def test_code_does_not_grow_with_the_heads(emulated):
    kernels, sizes = emulated.attention(of_blocks(np.tri(3, dtype=bool))), []
    for heads in 2, 5:
        with emulator.profile() as counts:
            run(kernels, *operands((384, 384), torch.float32, heads=heads, kv_heads=heads), 0.25)
        sizes.append([core.code_size for launch in counts.records for core in launch.cores])
        assert not any(core.dma_bytes["dropped"] for core in counts.records[0].cores)
    assert sizes[0] == sizes[1]


def test_a_band_longer_than_sbuf_reads_its_keys_about_once(emulated):
    i, j = np.indices((300, 300))
    q, k, v, _ = operands((300 * 128,) * 2, torch.float32, dim=128)
    with emulator.profile() as counts:
        out, _ = emulated.attention(of_blocks(abs(i - j) <= 1)).forward(q, k, v, 0.1)
    assert k.nbytes < total(counts, "k_t") < 1.03 * k.nbytes
    for row in range(1, 299):
        band = slice((row - 1) * 128, (row + 2) * 128)
        wanted = (0.1 * k[0, 0, band] @ q[0, 0, row * 128]).softmax(0) @ v[0, 0, band]
        torch.testing.assert_close(out[0, 0, row * 128], wanted)


def test_an_array_beyond_the_chips_reach_is_refused(emulated):
    q = torch.zeros(()).expand(4096, 16, 128, 128)
    with pytest.raises(ValueError, match=r"12\.0 GiB .* fewer batch items"):
        attention(emulated, np.ones((1, 128, 128), bool)).forward(q, q, q, 1)
