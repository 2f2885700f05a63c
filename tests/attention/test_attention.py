"""`block_sparse_attention` on every device, against dense attention in float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from sparsekit.attention import BlockMask, block_sparse_attention
from tests.attention.oracle import assert_attends, assert_close, computed, expected, operands
from tests.helpers import DEVICES, HAS_GPU
from tests.kernels.test_masks import patchwork

TYPES = {
    "cpu": [torch.float32, torch.bfloat16, torch.float64],
    "cuda": [torch.float32, torch.bfloat16, torch.float16],
    "neuron-emu": [torch.float32, torch.bfloat16],
}
MASKS = {
    "causal": lambda: BlockMask.causal(300),
    "window": lambda: BlockMask.sliding_window(515, 260, 3),
    "dilated": lambda: BlockMask.dilated((256, 1152), 2, span=128),
    "global": lambda: BlockMask.global_tokens(390, [0, 200]) | BlockMask.sliding_window(390, 9),
    "documents": lambda: BlockMask.documents([130, 1, 140], length=400) & BlockMask.causal(400),
    "one query": lambda: BlockMask.causal((1, 333), offset=332),
    "one key": lambda: BlockMask.causal((131, 1)),
    "more queries": lambda: BlockMask.causal((400, 140), offset=-260),
    "empty lines": lambda: BlockMask.from_blocks([[1, 0, 1], [0, 0, 0], [0, 0, 1]]),
}

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.mark.parametrize("name", MASKS)
def test_patterns(device, name):
    mask = MASKS[name]()
    out, _, dq, *_ = assert_attends(device, mask, operands(device, mask.shape))
    is_empty = ~mask.to_dense().any(1)
    assert not any(x[:, :, is_empty].any() for x in (out, dq))


def test_types(device):
    mask = BlockMask.causal((128, 200), offset=127)
    for dtype in TYPES[device]:
        assert_attends(device, mask, operands(device, mask.shape, dtype, heads=(2, 1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dims", [(1, 3), (64, 64), (80, 24), (128, 128), (256, 256)], ids=str)
def test_head_sizes(device, dims, dtype):
    # Each is other machine code on a GPU. Elsewhere a full tile and a partial one are enough.
    mask = BlockMask.causal((130, 260) if HAS_GPU else (128, 140), offset=130)
    tensors = operands(device, mask.shape, dtype, dims=dims)
    if device == "neuron-emu" and dims[0] > 128:
        with pytest.raises(ValueError, match=r"head size is 256.*at most 128"):
            computed(device, mask, tensors)
    else:
        assert_attends(device, mask, tensors)


@pytest.mark.parametrize("leading", [(4,), (2, 1), (2, 4)], ids=str)
def test_masks_by_head_and_by_batch_item(device, rng, leading):
    keep = patchwork(rng, (np.prod(leading), 100, 150)).reshape(*leading, 100, 150)
    tensors = operands(device, (100, 150), batch=2, heads=(4, 2))
    assert_close(computed(device, BlockMask.from_dense(keep), tensors), expected(keep, tensors))


@pytest.mark.parametrize("size", [5, 16, 32, 64, 200])
def test_block_sizes(device, rng, size):
    keep = patchwork(rng, (1, 90, 210))
    keep[:, :64, 64:128] = True
    mask = BlockMask.from_dense(keep, size)
    assert_attends(device, mask, operands(device, mask.shape))


def test_inputs_with_any_strides(device):
    mask = BlockMask.causal(140 if HAS_GPU else 40, block_size=64)
    q, k, v, grad_out, grad_lse = operands(device, mask.shape, batch=2, heads=(2, 2))
    by_token = q.transpose(1, 2).contiguous().transpose(1, 2)
    unaligned = torch.cat([k[..., :1], k], 3)[..., 1:]
    grads = grad_out[:1, :1, :1].expand_as(grad_out), grad_lse.mT.contiguous().mT
    assert_attends(device, mask, [by_token, unaligned, v.mT.contiguous().mT, *grads])
    shared, spaced = k[:1].expand_as(k), v.repeat_interleave(2, 2)[:, :, ::2]
    assert_attends(device, mask, [torch.cat([q, q], 3)[..., 32:], shared, spaced, *grads])


@pytest.mark.parametrize("size", [30, 3000, 30_000])
def test_gradients_at_huge_scores_are_right_or_nan(device, size):
    mask = BlockMask.causal(40)
    q, k, *rest = operands(device, mask.shape)
    tensors = [size * q, size * k, *rest]
    found, wanted = computed(device, mask, tensors)[4], expected(mask.to_dense(), tensors)[4]
    if device == "cuda" and size > 1000:
        assert found[0, 0, 0].isnan().all()
    else:
        assert (found - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize("scale", [0.5, 0.0, -0.25])
def test_scales(device, scale):
    mask = BlockMask.causal((128, 140), offset=130)
    assert_attends(device, mask, operands(device, mask.shape), scale)


@pytest.mark.parametrize(
    ("dtype", "size", "scale"),
    [(torch.float32, 1, 2.0**23), (torch.float32, 2**20, None), (torch.bfloat16, 2**20, None)],
)
def test_scores_whose_rounding_would_overflow_an_exponential(device, dtype, size, scale):
    mask = BlockMask.causal(40)
    q, k, *rest = operands(device, mask.shape, dtype)
    tensors = size * q, size * k, *rest
    out = block_sparse_attention(*tensors[:3], mask, scale=scale, device=device)
    torch.testing.assert_close(out, expected(mask.to_dense(), tensors, scale)[0].to(dtype))


def test_masking_holds_at_extreme_scores(device):
    # Kept scores lie near -2e4, and the others near +2e4.
    keep = torch.arange(200) % 3 == torch.arange(140)[:, None] % 3
    q, k, v, *grads = operands(device, keep.shape)
    q[..., :3] = 340 * torch.eye(3)[torch.arange(140) % 3]
    k[..., :3] = 340 - 680 * torch.eye(3)[torch.arange(200) % 3]
    # At that size, a float32 score is itself rounded by 1e-3.
    assert_attends(device, BlockMask.from_dense(keep), [q, k, v, *grads], slack=3000)


def test_it_stands_in_for_torchs_attention(device):
    mask = BlockMask.causal((150, 200))
    q, k, v, *_ = operands(device, mask.shape, heads=(2, 1))
    theirs = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(block_sparse_attention(q, k, v, mask, device=device), theirs)


def test_runs_give_the_same_bits(device):
    mask = BlockMask.causal(260 if HAS_GPU else 130)
    tensors = operands(device, mask.shape, heads=(2, 1))
    first, second = computed(device, mask, tensors), computed(device, mask, tensors)
    assert all(map(torch.equal, first, second))


def test_nan_in_padding_does_not_leak(device):
    masks = [BlockMask.documents([real], length=270) for real in (150, 20)]
    mask = BlockMask.stack(masks, "batch")
    clean = operands(device, mask.shape, batch=2, heads=(2, 1))
    # What lies beyond the length in memory is padding too.
    dirty = [torch.cat([x, torch.full_like(x, torch.nan)], 2)[:, :, :270] for x in clean]
    for x in dirty:
        x[0, :, 150:] = x[1, :, 20:] = torch.nan
    assert_close(computed(device, mask, dirty), expected(mask.to_dense(), clean))


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_the_gaps_of_a_cache_does_not_leak(device, queries):
    keep = (torch.arange(200) % 7 < 4).expand(queries, -1)
    clean = operands(device, keep.shape)
    dirty = [x.clone() for x in clean]
    dirty[1][:, :, ~keep[0]], dirty[2][:, :, ~keep[0]] = torch.inf, torch.nan
    assert_close(computed(device, BlockMask.from_dense(keep), dirty), expected(keep, clean))
    assert dirty[2][:, :, ~keep[0]].isnan().all()


def test_nan_in_real_tokens_does_not_reach_padding(device):
    mask = BlockMask.documents([100], length=120)
    tensors = operands(device, mask.shape)
    for x in tensors:
        x[:, :, 6] = torch.nan
    out, lse, *gradients = computed(device, mask, tensors)
    assert out[:, :, :100].isnan().all()
    assert not any(x[:, :, 100:].any() for x in (out, *gradients))
    assert lse[:, :, 100:].isneginf().all()


def test_nan_spreads_through_kept_blocks_and_no_others(device):
    mask = BlockMask.documents([128, 128, 100])
    clean = operands(device, mask.shape)
    dirty = [x.clone() for x in clean]
    dirty[1][:, :, 130] = dirty[2][:, :, 131] = torch.nan
    results, others = computed(device, mask, dirty), np.r_[:128, 256:356]
    assert all(result[:, :, 128:256].isnan().all() for result in results)
    references = expected(mask.to_dense(), clean)
    assert_close([x[:, :, others] for x in results], [x[:, :, others] for x in references])


@pytest.mark.parametrize(("batch", "shape"), [(0, (3, 3)), (1, (0, 3)), (1, (3, 0)), (2, (3, 3))])
def test_nothing_to_attend_to(device, batch, shape):
    tensors = operands(device, shape, batch=batch)
    out, lse, *gradients = computed(device, BlockMask.causal(shape, offset=-3), tensors)
    assert out.shape == tensors[3].shape
    assert not any(x.any() for x in (out, *gradients))
    assert lse.isneginf().all()


def test_a_type_that_the_device_lacks_is_refused(device):
    lacking = torch.int32 if device == "cpu" else torch.float64
    q, k, v, *_ = operands(device, (4, 4), lacking)
    with pytest.raises(TypeError, match=r"takes float32 or.*\.float\(\)"):
        block_sparse_attention(q, k, v, BlockMask.causal(4), device=device)
