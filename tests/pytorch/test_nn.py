"""`SparseLinear`, against torch's own linear layer."""

import copy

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


@pytest.mark.parametrize(("outputs", "bias"), [(1, True), (3, True), (3, False)])
def test_a_pruned_layer_starts_from_a_copy_of_the_trained_bias(outputs, bias):
    linear, x = torch.nn.Linear(4, outputs, bias), torch.randn(2, 4)
    pruned = linear.weight.triu()
    layer = nn.SparseLinear(sk.from_dense(pruned), linear.bias)
    expected = torch.nn.functional.linear(x, pruned, linear.bias)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    torch.testing.assert_close(layer(x), expected)
    with pytest.raises(ValueError, match=r"bias has shape \(5,\)"):
        nn.SparseLinear(sk.from_dense(pruned), torch.ones(5))


def test_the_layer_loads_only_states_of_its_own_pattern():
    trained, fresh = (nn.SparseLinear(sk.from_dense(scale * np.eye(2))) for scale in (5, 1))
    fresh.load_state_dict(trained.state_dict())
    assert fresh(torch.ones(2)).tolist() == [5, 5]
    other = nn.SparseLinear(sk.from_dense(np.eye(2)[::-1]))
    with pytest.raises(ValueError, match="another pattern"):
        other.load_state_dict(trained.state_dict())
    assert other.values.tolist() == [1, 1]


@every_torch_device
@pytest.mark.parametrize("first", ["cpu", "meta"])
def test_the_layer_follows_a_state_that_is_assigned(first, device):
    saved = nn.SparseLinear(sk.from_dense(5 * np.eye(2)), device=device)
    layer = nn.SparseLinear(sk.from_dense(np.eye(2)), device=first)
    layer.load_state_dict(saved.state_dict(), assign=True)
    assert layer(torch.ones(2, device=device)).tolist() == [5, 5]


@pytest.mark.parametrize(
    ("mode", "counts"), [(torch.inference_mode, [9, 9]), (torch.enable_grad, [9, 20, 31])]
)
def test_layers_with_other_patterns_share_one_compiled_graph(rng, mode, counts):
    torch.compiler.reset()
    shapes = torch._dynamo.config.patch(force_parameter_static_shapes=len(set(counts)) == 1)
    for at, count in enumerate(counts, 1):
        weight = torch.randn(8, 8) * torch.tensor(rng.permutation(64) < count).view(8, 8)
        block = torch.nn.Sequential(nn.SparseLinear(sk.from_dense(weight)))
        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        stance = "fail_on_recompile" if at == len(counts) else "default"
        with torch.compiler.set_stance(stance), shapes, mode():
            x = torch.randn(2, 8, requires_grad=mode is torch.enable_grad)
            y = compiled(x)
        torch.testing.assert_close(y, x.detach() @ weight.T)
        if x.requires_grad:
            torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0][0], weight.sum(0))
    block[0].values.data = block[0].values.data[1:]
    with pytest.raises(ValueError, match=f"expected the pattern's {count}"), shapes:
        compiled(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("place", [0, 1])
def test_torchs_encoder_takes_the_layer_in_eval_mode(place, mode):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    layer.linear1.weight.data.tril_()
    layer.linear1.bias.data.zero_()
    dense, sparse = (torch.nn.TransformerEncoder(layer, 2).eval() for _ in range(2))
    sparse.layers[place].linear1 = nn.SparseLinear(sk.from_dense(layer.linear1.weight.detach()))
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with mode():
        found, wanted = (model(x, src_key_padding_mask=padding) for model in (sparse, dense))
    torch.testing.assert_close(found[~padding], wanted[~padding])


def test_the_weight_is_an_operator_on_either_side_of_a_tensor():
    weight, x = nn.SparseLinear(sk.from_dense([[1.0, 2.0], [0.0, 3.0]])).weight, torch.ones(2)
    assert ((weight @ x).tolist(), (x @ weight).tolist()) == ([3, 3], [1, 5])
