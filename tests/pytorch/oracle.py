"""Patterns and leaves for the tests of gradients, and torch's dense operations to judge them."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import sparsekit as sk
from tests.helpers import DEVICES, HAS_GPU, draw, with_blocks, with_row_lengths

ignoring_torchs_warnings = pytest.mark.filterwarnings(
    "ignore:Sparse invariant checks", "ignore:.*torch.jit.script.*", "ignore:.*TensorFloat32"
)
TORCH_DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
every_torch_device = pytest.mark.parametrize("device", TORCH_DEVICES)
PATTERNS = {
    "csr": lambda rng: with_row_lengths(rng, [2, 0, 3, 1], 5),
    "coo": lambda rng: sp.coo_array((np.ones(4), ([3, 0, 3, 1], [4, 1, 4, 0]))),
    "small blocks": lambda rng: with_blocks(rng, (3, 2), (2, 3), per_row=2),
    "large blocks": lambda rng: with_blocks(rng, (3, 2), (16, 24), per_row=2),
}


def leaf(rng, shape, dtype=np.float64, device="cpu"):
    device = device if device in TORCH_DEVICES else "cpu"
    return torch.from_numpy(draw(rng, shape, dtype)).to(device).requires_grad_()


def positions(pattern):
    """Where each stored value lies in the flattened dense matrix."""
    numbered = pattern._with_data(np.arange(pattern.data.size).reshape(pattern.data.shape)).tocoo()
    flat = numbered.row * pattern.shape[1] + numbered.col
    return torch.from_numpy(flat[numbered.data.argsort()]).long()


def densified(pattern, values):
    flat = values.flatten(-pattern.data.ndim)
    zeros = flat.new_zeros((*flat.shape[:-1], np.prod(pattern.shape)))
    return zeros.index_add(-1, positions(pattern).to(flat.device), flat).unflatten(
        -1, pattern.shape
    )


def assert_same_gradients(result, expected, inputs):
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    weights = weights * (1 + 2j) if result.is_complex() else weights
    tolerance = 1e3 * torch.finfo(result.dtype).eps
    found, wanted = ([y, *torch.autograd.grad(y, inputs, weights)] for y in (result, expected))
    assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def on(device, pattern):
    """An Operator with the pattern, and the most demanding type that the device has."""
    dtype, layout = DEVICES[device][-1], "bsr" if device == "neuron-emu" else "auto"
    return sk.Operator(pattern, device, dtype=dtype, layout=layout), dtype
