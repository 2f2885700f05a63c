"""`SparseLinear`, against torch's own linear layer."""

import copy
import doctest

import numpy as np
import pytest
import torch

import sparsekit as sk
from sparsekit import nn
from tests.helpers import HAS_GPU
from tests.pytorch.oracle import (
    PATTERNS,
    assert_same_gradients,
    densified,
    every_torch_device,
    ignoring_torchs_warnings,
    leaf,
)

pytestmark = ignoring_torchs_warnings


@every_torch_device
@pytest.mark.parametrize("name", ["csr", "large blocks"])
def test_the_layer_is_a_linear_one_wherever_it_is_moved(device, name, rng):
    pattern = PATTERNS[name](rng)
    layer = copy.deepcopy(nn.SparseLinear(pattern)).to(device, torch.float64)
    torch.nn.init.normal_(layer.bias)
    x = leaf(rng, (2, 3, pattern.shape[1]), device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    for module in layer, compiled:
        expected = torch.nn.functional.linear(x, densified(pattern, layer.values), layer.bias)
        assert module(x).is_contiguous()
        assert_same_gradients(module(x), expected, (x, layer.values, layer.bias))


def test_the_layer_loads_only_states_of_its_own_pattern():
    trained, fresh = (nn.SparseLinear(sk.from_dense(scale * np.eye(2))) for scale in (5, 1))
    fresh.load_state_dict(trained.state_dict())
    assert fresh(torch.ones(2)).tolist() == [5, 5]
    other = nn.SparseLinear(sk.from_dense(np.eye(2)[::-1]))
    with pytest.raises(ValueError, match="another pattern"):
        other.load_state_dict(trained.state_dict())
    assert other.values.tolist() == [1, 1]


@every_torch_device
def test_the_layer_follows_a_state_that_is_assigned(device):
    saved = nn.SparseLinear(sk.from_dense(5 * np.eye(2)), device=device)
    layer = nn.SparseLinear(sk.from_dense(np.eye(2)))
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer(torch.ones(2, device=device)).tolist() == [5, 5]


def test_the_layers_example_runs():
    failed, attempted = doctest.testmod(nn)
    assert attempted
    assert not failed
