"""What is particular to attention on the CPU: panels, decoding, tasks and the exponential."""

import numpy as np
import pytest
import torch

import sparsekit as sk
from sparsekit.kernels import get_backend, masks
from tests.kernels.attention import assert_attends, operands, ragged_elements, run


def attention(elements, size):
    return get_backend("cpu").attention(masks.from_elements(elements, size))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 5, 16, 44, 128, 200, 256])
def test_tiles_of_any_size(rng, size, dtype):
    shape = 2 * size + 7, 3 * size + 2
    elements = ragged_elements(rng, 2, *shape, size)
    given = operands(shape, dtype, batch=1 + (size < 100), heads=4, kv_heads=2, dim=19, value_dim=8)
    assert_attends(attention(elements, size), elements, *given)


@pytest.mark.parametrize("dim", [*range(1, 15), 256, 300])
def test_every_remainder_of_the_micro_kernel(rng, dim):
    elements = ragged_elements(rng, 1, 40, 32 + dim % 32, 32)
    given = operands(elements.shape[1:], torch.float64, dim=dim, value_dim=dim + 1)
    assert_attends(attention(elements, 32), elements, *given, scale=dim**-0.5)


@pytest.mark.parametrize(("planes", "kv_heads"), [(1, 1), (6, 2), (2, 3), (3, 6)])
def test_planes_and_key_heads_need_not_align(rng, planes, kv_heads):
    elements = ragged_elements(rng, planes, 50, 70, 16)
    given = operands((50, 70), torch.float64, batch=2, heads=6, kv_heads=kv_heads)
    assert_attends(attention(elements, 16), elements, *given, scale=-0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_exponential_over_its_whole_range(dtype):
    """Against a key of score 0 and value 0, one of score x and value 1 gives the logistic of x."""
    info = torch.finfo(dtype)
    x = torch.linspace(np.log(info.tiny) + 1, 0, 4001, dtype=dtype)
    x = torch.cat([x, torch.tensor([np.log(info.tiny) - 1, -1e5, -1e30], dtype=dtype)])
    pair = torch.tensor([0, 1], dtype=dtype).view(1, 1, 2, 1)
    everything = attention(np.ones((1, len(x), 2), bool), 128)
    out = everything.forward(x.view(1, 1, -1, 1), pair, pair, 1)[0].flatten()
    wanted = 1 / (1 + np.exp(-x[:-3].numpy().astype(np.longdouble)))
    assert np.abs(out[:-3].numpy() / wanted - 1).max() < 3 * info.eps
    assert not out[-3:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "size"), [(1, 1), (1, 128), (2, 5), (2, 44), (4, 200)])
def test_decoding_in_tiles_of_any_size(rng, queries, size, dtype):
    elements = ragged_elements(rng, 2, queries, 3301, size)
    given = operands((queries, 3301), dtype, batch=2, heads=4, kv_heads=2, dim=19, value_dim=8)
    assert_attends(attention(elements, size), elements, *given)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (16, 64), (32, 33), (35, 128), (80, 150)])
@pytest.mark.parametrize(("planes", "kv_heads"), [(1, 1), (6, 2), (2, 3), (3, 6)])
def test_decoding_with_any_heads(rng, dim, value_dim, planes, kv_heads):
    elements = ragged_elements(rng, planes, 2, 203, 64)
    elements[-1, 0] = False
    given = operands((2, 203), torch.float64, 2, 6, kv_heads, dim, value_dim)
    for tensors in given, [each.contiguous() for each in given]:
        assert_attends(attention(elements, 64), elements, *tensors, scale=-(dim**-0.5))


def test_decoding_has_the_right_gradients_where_one_key_wins():
    elements = np.ones((1, 1, 50), bool)
    q, k, v, grad_out = operands((1, 50), torch.float32, heads=8, kv_heads=8, dim=64)
    dv = run(attention(elements, 128), q, k, v, grad_out, 1e6)[-1]
    assert torch.equal(dv.sum(2, keepdim=True), grad_out)


@pytest.mark.parametrize("shape", [(700, 600), (1, 9000)])
def test_results_do_not_depend_on_the_threads(rng, shape):
    elements = ragged_elements(rng, 1, *shape, 64)
    given = operands(shape, torch.float32, heads=6, kv_heads=2, dim=32)
    results = []
    try:
        for threads in 1, 3:
            sk.set_num_threads(threads)
            results.append(run(attention(elements, 64), *given, 0.2))
    finally:
        sk.set_num_threads(None)
    assert all(map(torch.equal, *results))
    assert_attends(attention(elements, 64), elements, *given)


def test_keys_that_are_zeros_without_memory():
    q, k, v, _ = operands((1, 9), torch.float32)
    everything = attention(np.ones((1, 1, 9), bool), 16)
    out, _ = everything.forward(q, torch._efficientzerotensor(k.shape), v, 1)
    torch.testing.assert_close(out, v.mean(2, keepdim=True))


def test_a_masked_key_is_selected_away_and_a_kept_nan_shows():
    elements = np.tri(20, k=-1, dtype=bool)[None]
    q, k, v, _ = operands((20, 20), torch.float32)
    clean, _ = attention(elements, 32).forward(q, k, v, 1)
    k[0, 0, 10] = torch.nan
    out, lse = attention(elements, 32).forward(q, k, v, 1)
    assert torch.equal(out[0, 0, :11], clean[0, 0, :11])
    assert out[0, 0, 11:].isnan().all()
    assert lse[0, 0, 11:].isnan().all()
    v[0, 0, 1] = torch.nan
    assert not attention(elements, 32).forward(q, k, v, 1)[0][0, 0, 0].any()


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    ("keys", "start", "stop"),
    [(1, -3, 1), (70, 31, 33), (70, -9, 1), (70, 68, 999), (64, 32, 64), (5000, 100, 4990)],
)
def test_decoding_under_a_band_builds_no_tiles(queries, keys, start, stop):
    band = masks.BandMask((queries, keys), 128, start, stop)
    lag = np.arange(keys) - np.arange(queries)[:, None]
    elements = ((start <= lag) & (lag < stop))[None]
    given = operands((queries, keys), torch.float32, batch=2, heads=4, kv_heads=2, dim=64)
    kernels, (q, k, v, _) = get_backend("cpu").attention(band), given
    unused = torch.from_numpy(~elements[0].any(0))[:, None]
    out, _ = kernels.forward(q, *(x.masked_fill(unused, torch.nan) for x in (k, v)), 0.1)
    assert "kinds" not in vars(band)
    assert torch.equal(out, kernels.forward(q, k, v, 0.1)[0])
    assert_attends(kernels, elements, *given)
