"""Awkward attention problems for the back ends' own tests."""

import numpy as np
import torch

from tests.attention.oracle import NAMES, expected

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


def assert_attends(attention, elements, q, k, v, grad_out, scale=0.3):
    grad_lse = torch.randn(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    kept = elements.repeat(q.shape[1] // len(elements), 0)
    results = run(attention, q, k, v, grad_out, scale, grad_lse)
    references = expected(kept, (q, k, v, grad_out, grad_lse), scale)
    for name, got, wanted in zip(NAMES, results, references, strict=True):
        assert (got.dtype, got.shape) == ((grad_lse if name == "lse" else q).dtype, wanted.shape)
        size = wanted.nan_to_num(neginf=0).abs().max().item()
        allowed = TOLERANCES[got.dtype] * size
        assert torch.allclose(got.double(), wanted, rtol=0, atol=allowed), name
