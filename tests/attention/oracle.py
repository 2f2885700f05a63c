"""Masked attention in float64, written out densely, and the comparison with it."""

import torch

from sparsekit.attention import block_sparse_attention
from tests.helpers import HAS_GPU

NAMES = "out", "lse", "dq", "dk", "dv"
# Of the largest element: a few roundings. One wrong element of a mask is some 1e-1.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def home(device):
    """Where tensors for a device lie. The interpreter and the emulator use the host."""
    return "cuda" if device == "cuda" and HAS_GPU else "cpu"


def operands(device, shape, dtype=torch.float32, batch=1, heads=(1, 1), dims=(32, 32), seed=0):
    """Random q, k and v, and gradients for the output and for `lse`."""
    generator = torch.Generator().manual_seed(seed)
    by_query, by_key = (batch, heads[0], shape[0]), (batch, heads[1], shape[1])
    shapes = (*by_query, dims[0]), (*by_key, dims[0]), (*by_key, dims[1]), (*by_query, dims[1])
    tensors = [torch.randn(size, generator=generator).to(dtype) for size in shapes]
    return [x.to(home(device)) for x in (*tensors, torch.randn(by_query, generator=generator))]


def dense_attention(q, k, v, keep, scale=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    is_live = keep.any(-1, keepdim=True)
    scores = scores.masked_fill(~keep & is_live, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(~is_live, -torch.inf)
    return (scores.softmax(-1) * is_live) @ v, lse[..., 0]


def with_gradients(attend, q, k, v, grad_out, grad_lse):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attend(*leaves)
    gradients = torch.autograd.grad((out, lse), leaves, (grad_out, grad_lse.to(lse.dtype)))
    return out.detach(), lse.detach(), *gradients


def computed(device, mask, tensors, scale=None):
    """All five results, by sparsekit."""
    options = {"scale": scale, "return_lse": True, "device": device}
    return with_gradients(lambda *qkv: block_sparse_attention(*qkv, mask, **options), *tensors)


def expected(keep, tensors, scale=None):
    """All five results, by the oracle."""
    keep, wide = torch.as_tensor(keep).to(tensors[0].device), [x.double() for x in tensors]
    return with_gradients(lambda *qkv: dense_attention(*qkv, keep, scale), *wide)


def assert_close(results, references, slack=1):
    dtype = results[0].dtype
    for name, result, reference in zip(NAMES, results, references, strict=True):
        wanted = torch.promote_types(dtype, torch.float32) if name == "lse" else dtype
        assert (result.dtype, result.device) == (wanted, reference.device), name
        largest = reference.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            result.double(),
            reference,
            rtol=0,
            atol=slack * TOLERANCES[wanted] * max(largest, 0.1),
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_attends(device, mask, tensors, scale=None, slack=1):
    results = computed(device, mask, tensors, scale)
    assert results[0].dtype == tensors[0].dtype
    assert_close(results, expected(mask.to_dense(), tensors, scale), slack)
    return results
