"""Awkward attention problems for the back ends' own tests, and their answers in float64."""

import numpy as np
import torch

TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 2**-6}


def ragged_elements(rng, planes, queries, keys, size):
    """Full, empty and speckled tiles, a triangle, and queries and keys that meet nothing."""
    grid = planes, -(-queries // size), -(-keys // size)
    shares = rng.choice([0, 0.3, 1, 1], grid).repeat(size, 1).repeat(size, 2)[:, :queries, :keys]
    elements = rng.random(shares.shape) < shares
    elements[:, :size, :size] = np.tri(size, dtype=bool)[:queries, :keys]
    elements[:, 3:4], elements[:, :, 5:6] = False, False
    return elements


def operands(shape, dtype, batch=1, heads=1, kv_heads=1, dim=16, value_dim=None):
    """`q`, `k`, `v` and a gradient for the output, none of them contiguous."""
    (queries, keys), value_dim = shape, value_dim or dim
    sizes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim)
    torch.manual_seed(dim)
    sizes = *sizes, (queries, heads, value_dim)
    return [torch.randn(batch, *size).to(dtype).transpose(1, 2) for size in sizes]


def run(attention, q, k, v, grad_out, scale, grad_lse=None):
    """`out`, `lse`, `dq`, `dk` and `dv`."""
    out, lse = attention.forward(q, k, v, scale)
    return out, lse, *attention.backward(q, k, v, out, lse, grad_out, grad_lse, scale)


def expected(elements, q, k, v, grad_out, scale, grad_lse=None):
    """The same from dense scores and autograd."""
    q, k, v = leaves = [each.double().requires_grad_() for each in (q, k, v)]
    heads = q.shape[1]
    kept = torch.from_numpy(elements).repeat_interleave(heads // len(elements), 0)
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    alive = kept.any(-1, keepdim=True)
    scores = (scale * q @ k.mT).masked_fill(~kept & alive, -torch.inf)
    out, lse = scores.softmax(-1) * alive @ v, scores.logsumexp(-1) * alive[..., 0]
    loss = (out * grad_out).sum() + (0 if grad_lse is None else (lse * grad_lse).sum())
    grads = torch.autograd.grad(loss, leaves)
    return out.detach(), lse.detach().masked_fill(~alive[..., 0], -torch.inf), *grads


def assert_attends(attention, elements, q, k, v, grad_out, scale=0.3, slack=1):
    grad_lse = torch.randn(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    given = q, k, v, grad_out, scale, grad_lse
    results = zip(run(attention, *given), expected(elements, *given), strict=True)
    for name, (got, wanted) in zip(("out", "lse", "dq", "dk", "dv"), results, strict=True):
        assert got.dtype == (grad_lse if name == "lse" else q).dtype
        size = wanted.nan_to_num(neginf=0).abs().max().item()
        allowed = slack * TOLERANCES[got.dtype] * size
        torch.testing.assert_close(
            got.double(),
            wanted,
            rtol=0,
            atol=allowed,
            msg=lambda text, name=name: f"{name}: {text}",
        )
