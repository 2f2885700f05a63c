"""`mm_to_sparse` on every device, against gathered blocks multiplied in double precision."""

from functools import partial

import pytest
import torch

from sparsekit.attention import mm_to_sparse
from sparsekit.kernels.trainium import emulator
from tests.helpers import DEVICES, HAS_GPU

TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.bfloat16: 2**-8}


def problem(batch, a_blocks, b_blocks, dim, n, dtype=torch.float32):
    """Factors that are not contiguous, and indices in no order."""
    torch.manual_seed(dim)
    a, b = (torch.randn(batch, count, 32, dim).to(dtype).mT for count in (a_blocks, b_blocks))
    indices = torch.randint(max(a_blocks * b_blocks, 1), (batch, n))
    return a.requires_grad_(), b.requires_grad_(), indices


def oracle(a, b, indices):
    items, count = torch.arange(len(a))[:, None], b.shape[1]
    return b[items, indices % count].mT @ a[items, indices // count]


def assert_matches(function, a, b, indices, slack=1):
    doubles = [factor.detach().double().requires_grad_() for factor in (a, b)]
    out, expected = function(a, b, indices), oracle(*doubles, indices.long())
    grad = torch.randn(out.shape).to(out.dtype)
    got = out, *torch.autograd.grad(out, (a, b), grad)
    wanted = expected, *torch.autograd.grad(expected, doubles, grad.double())
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (a.dtype, theirs.shape)
        size = slack * theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=TOLERANCES[a.dtype] * size)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(2, 3, 5, 64, 7), (3, 2, 1, 7, 9), (1, 9, 6, 300, 5), (1, 1, 1, 1, 1)],
    ids=["plain", "repeats", "deep", "least"],
)
def test_values_and_gradients(device, dtype, sizes):
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    truncates = dtype == torch.bfloat16 and device == "cuda" and not HAS_GPU
    assert_matches(partial(mm_to_sparse, device=device), *problem(*sizes, dtype), 1 + truncates)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_tensors_on_a_gpu_stay_there():
    def on_gpu(*given):
        out = mm_to_sparse(*(each.cuda() for each in given))
        assert out.is_cuda
        return out.cpu()

    assert_matches(on_gpu, *problem(2, 3, 5, 64, 20))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "sizes", [(0, 2, 2, 4, 3), (2, 2, 2, 0, 3), (2, 2, 2, 4, 0), (2, 0, 2, 4, 0), (2, 2, 0, 4, 0)]
)
def test_empty_dimensions(device, sizes):
    assert_matches(partial(mm_to_sparse, device=device), *problem(*sizes))


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_that_are_not_named_are_not_read(device):
    a, b, _ = problem(1, 2, 2, 8, 0)
    with torch.no_grad():
        a[0, 1] = b[0, 0] = torch.nan
    out = mm_to_sparse(a, b, torch.tensor([[1]]), device=device)
    a_grad, b_grad = torch.autograd.grad(out.sum(), (a, b))
    assert all(each.isfinite().all() for each in (out, a_grad, b_grad))
    assert not a_grad[0, 1].any()
    assert not b_grad[0, 0].any()


def test_double_precision_and_narrow_indices():
    a, b, indices = problem(3, 12, 10, 5, 20, torch.float64)
    assert_matches(mm_to_sparse, a, b, indices.to(torch.int8))


def test_second_derivatives():
    a, b, indices = problem(1, 2, 3, 2, 4, torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda a, b: mm_to_sparse(a, b, indices), (a, b), fast_mode=True
    )


def test_one_compiled_graph_serves_other_indices():
    compiled = torch.compile(mm_to_sparse, fullgraph=True, backend="aot_eager")
    a, b, indices = problem(2, 3, 4, 8, 5)
    assert_matches(compiled, a, b, indices)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(compiled, a, b, 11 - indices)
        with pytest.raises(IndexError, match="less than"):
            compiled(a, b, indices + 12)


def test_trainium_samples_the_whole_batch_in_one_launch():
    with emulator.profile() as counts:
        mm_to_sparse(*problem(4, 3, 3, 16, 5), device="neuron-emu")
    assert [launch.kernel for launch in counts.records] == ["sample_blocks"]


@pytest.mark.parametrize("index", [-1, 6, 2**32])
def test_an_index_out_of_range_is_an_error(index):
    a, b, indices = problem(2, 2, 3, 4, 3)
    indices[0, 2] = index  # In a block-diagonal pattern, 6 would pass for the next item's.
    with pytest.raises(IndexError, match=rf"indices\[0, 2\] is {index}; .* 2 \* 3"):
        mm_to_sparse(a, b, indices)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda a, b, t: (a, b, t.tolist()), TypeError, "indices is a list"),
        (lambda a, b, t: (a, b, t.float()), TypeError, "expected integers"),
        (lambda a, b, t: (a, b, t > 0), TypeError, "expected integers"),
        (lambda a, b, t: (a, b.double(), t), TypeError, "one real floating-point type"),
        (lambda a, b, t: (a.long(), b.long(), t), TypeError, "one real floating-point type"),
        (lambda a, b, t: (a, b.to("meta"), t), ValueError, "one device"),
        (lambda a, b, t: (a, b, t[0]), ValueError, "dimension mismatch"),
        (lambda a, b, t: (a, b, t[:1]), ValueError, "dimension mismatch"),
        (lambda a, b, t: (a, b[:, :, 1:], t), ValueError, "dimension mismatch"),
        (lambda a, b, t: (a[..., :16], b[..., :16], t), ValueError, "dimension mismatch"),
    ],
)
def test_bad_arguments(spoil, error, message):
    with pytest.raises(error, match=message):
        mm_to_sparse(*spoil(*problem(2, 2, 3, 4, 3)))
