"""`block_sparse_attention` among torch's machinery, its memory, and its refusals."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from sparsekit.attention import BlockMask, _ops, block_sparse_attention, mm_to_sparse
from tests.attention.oracle import assert_close, expected, operands, with_gradients
from tests.helpers import HAS_GPU

# Those on which tensors lie; the others get host tensors by the same road as the CPU.
NATIVE = ["cpu", "cuda"] if HAS_GPU else ["cpu"]

# Torch's compiler uses what torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


def attend(q, k, v, mask):
    return block_sparse_attention(q, k, v, mask, return_lse=True)


def test_gradients_match_finite_differences():
    mask = BlockMask.sliding_window((7, 9), 3, 1, block_size=4)
    leaves = [x.requires_grad_() for x in operands("cpu", (7, 9), torch.float64, 1, (2, 1), (3, 2))]
    assert torch.autograd.gradcheck(lambda *qkv: attend(*qkv, mask), leaves[:3])


@pytest.mark.parametrize("device", NATIVE)
def test_the_operator_keeps_torchs_rules(device):
    mask = BlockMask.stack([BlockMask.causal(20), BlockMask.dilated(20, 3)], "batch")
    q, k, v, *_ = (x.requires_grad_() for x in operands(device, mask.shape, batch=2, heads=(2, 1)))
    outcomes = torch.library.opcheck(_ops.attention, (q, k, v, mask._handle, 0.5, device))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("device", NATIVE)
def test_one_compiled_graph_serves_every_mask_and_length(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    for call, lengths in enumerate([[100, 50], [20, 130], [170, 9, 20]]):
        tensors = operands(device, (sum(lengths),) * 2, heads=(4, 2))
        # The mask is gone by the backward pass.
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            results = with_gradients(
                lambda *qkv, lengths=lengths: compiled(*qkv, BlockMask.documents(lengths)), *tensors
            )
        assert_close(results, expected(BlockMask.documents(lengths).to_dense(), tensors))


def test_a_mask_may_be_built_in_a_function_that_is_compiled_with_breaks():
    def layer(q, k, v):
        return attend(q, k, v, BlockMask.causal(q.shape[2]) & BlockMask.documents([9, 11]))

    tensors = operands("cpu", (20, 20))
    results = with_gradients(torch.compile(layer, backend="aot_eager"), *tensors)
    assert_close(
        results,
        expected(torch.block_diag(torch.ones(9, 9), torch.ones(11, 11)).tril() > 0, tensors),
    )


def test_a_mask_lives_as_long_as_its_graph_and_no_longer():
    with torch.inference_mode():
        mask = BlockMask.causal(20)
    plan, (q, k, v, *_) = weakref.ref(mask._handle.plan), operands("cpu", mask.shape)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        out = block_sparse_attention(q.requires_grad_(), k, v, mask)
    del mask
    gc.collect(1)
    out.sum().backward()
    del out
    assert plan() is None


def test_checkpointing_and_a_loss_of_lse_alone():
    mask = BlockMask.causal(20)
    q, k, v, grad_out, grad_lse = operands("cpu", mask.shape)
    _, lse = checkpoint(attend, q.requires_grad_(), k, v, mask, use_reentrant=False)
    lse.backward(grad_lse)
    dq = expected(mask.to_dense(), [q, k, v, 0 * grad_out, grad_lse])[2]
    torch.testing.assert_close(q.grad, dq.float())


@pytest.mark.parametrize("device", NATIVE)
def test_autocast_narrows_the_operands_and_nothing_else(device):
    mask = BlockMask.causal(200)
    q, k, v, *_ = operands(device, mask.shape)
    with torch.autocast(device, torch.bfloat16):
        mixed = attend(q, k, v.bfloat16(), mask)
    assert all(map(torch.equal, mixed, attend(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask)))


@pytest.mark.parametrize("device", NATIVE)
def test_threads_can_share_a_mask(device):
    mask = BlockMask.causal(200)
    q, k, v, *_ = operands(device, mask.shape)
    alone = block_sparse_attention(q, k, v, mask)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda _: block_sparse_attention(q, k, v, mask), range(6)))
    assert all(torch.equal(out, alone) for out in together)


def test_vmap_and_tracing_see_the_operator():
    mask = BlockMask.causal(20)
    q, k, v, other, _ = operands("cpu", mask.shape, batch=2)
    wanted = block_sparse_attention(other, k, v, mask)

    def layer(q, k, v):
        return block_sparse_attention(q, k, v, mask)

    assert torch.equal(make_fx(layer)(q, k, v)(other, k, v), wanted)
    assert torch.equal(torch.vmap(layer)(other[:, None], k[:, None], v[:, None])[:, 0], wanted)


def test_gradients_can_be_batched():
    mask = BlockMask.causal(4)
    q, k, v, *_ = operands("cpu", mask.shape, dims=(2, 2))
    jacobian = partial(torch.autograd.functional.jacobian, lambda q: attend(q, k, v, mask)[0], q)
    assert torch.equal(jacobian(vectorize=True), jacobian())


def test_sampled_products_follow_autocast():
    (a, b), indices = torch.randn(2, 1, 2, 8, 32), torch.tensor([[3, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = mm_to_sparse(a.bfloat16(), b, indices)
    assert torch.equal(mixed, mm_to_sparse(a.bfloat16(), b.bfloat16(), indices))


def test_shapes_can_be_inferred_without_data():
    q, k, v, grad_out, grad_lse = operands("cpu", (5, 7), dims=(4, 3))
    out, lse = attend(q.to("meta"), k.to("meta"), v.to("meta"), BlockMask.causal((5, 7)))
    assert (out.shape, lse.shape, out.is_meta) == (grad_out.shape, grad_lse.shape, True)


def test_derivatives_that_are_not_given_raise():
    mask = BlockMask.causal(4)
    q, k, v, *_ = operands("cpu", mask.shape)
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="forward"),
    ):
        attend(torch.autograd.forward_ad.make_dual(q, q), k, v, mask)
    out = block_sparse_attention(q.requires_grad_(), k, v, mask)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()


def peak_bytes(call):
    """The most that NumPy holds during a call, plus the most that torch does."""
    tracemalloc.start()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as record:
        call()
    in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return in_numpy + torch.tensor([0, *changes]).cumsum(0).max().item()


@pytest.mark.parametrize("device", NATIVE)
def test_memory_grows_linearly_under_a_local_mask(device):
    def step(length, tensors):
        mask = BlockMask.sliding_window(length, 128, 128)
        with_gradients(lambda *qkv: attend(*qkv, mask), *tensors)

    _, short, long = (
        peak_bytes(partial(step, length, operands(device, (length, length))))
        for length in (512, 4096, 32_768)
    )
    results = 32_768 * 32 * 4 * 4
    assert results <= long <= min(9 * short, 3 * results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_a_cache_of_keys_is_not_copied(queries, dtype):
    keys = 30_000
    q, cache = torch.ones(1, 2, queries, 64, dtype=dtype), torch.ones(1, 32_768, 2, 64, dtype=dtype)
    k = cache[:, :keys].transpose(1, 2)

    def step():
        attend(q, k, k, BlockMask.sliding_window((queries, keys), 100, offset=keys - queries))

    step()
    assert peak_bytes(step) < k.nbytes / 8


def test_what_a_mask_keeps_does_not_grow_with_the_heads_that_it_has_met():
    mask = BlockMask.stack([BlockMask.documents([n], length=9) for n in (3, 7)], "batch")
    for heads in range(1, 6):
        tensors = operands("cpu", mask.shape, batch=2, heads=(2 * heads, heads))
        references = expected(mask.to_dense(), tensors)
        for x in tensors:
            x[0, :, 3:] = x[1, :, 7:] = torch.nan
        assert_close(with_gradients(partial(attend, mask=mask), *tensors), references)
    assert len(mask._handle.plan._padding) == 2


def test_double_precision_takes_a_larger_scale():
    mask = BlockMask.causal(9)
    q, k, v, *_ = tensors = operands("cpu", mask.shape, torch.float64)
    out = block_sparse_attention(q, k, v, mask, scale=-1e15)
    assert torch.equal(out, expected(mask.to_dense(), tensors, -1e15)[0])


Q, MASK = torch.zeros(2, 4, 6, 8), BlockMask.causal(6)
REFUSALS = [
    ({"q": Q.numpy()}, TypeError, "q is a ndarray"),
    ({"k": Q.to_sparse()}, TypeError, "k is sparse"),
    ({"v": Q[0]}, ValueError, r"and \(4, 6, 8\); expected \(batch"),
    ({"v": Q[..., :0]}, ValueError, "at least 1"),
    ({"k": Q.to("meta")}, ValueError, "one device"),
    ({"k": Q[..., :4]}, ValueError, "one head_dim"),
    ({"v": Q[:, :, :5]}, ValueError, "same heads and length"),
    ({"k": Q[:1], "v": Q[:1]}, ValueError, "one batch size"),
    ({"k": Q[:, :3], "v": Q[:, :3]}, ValueError, "a divisor of 4"),
    ({"k": Q.double()}, TypeError, "one type"),
    ({"mask": MASK.to_dense()}, TypeError, "BlockMask.from_dense"),
    ({"mask": BlockMask.causal((6, 7))}, ValueError, "7 keys"),
    ({"mask": BlockMask.causal((1, 6))}, ValueError, "expanding an axis of 1"),
    ({"mask": BlockMask.stack([MASK] * 2)}, ValueError, "2 heads"),
    ({"mask": BlockMask.stack([MASK] * 4, "batch")}, ValueError, "batch of 4"),
    ({"scale": [1.0]}, TypeError, "scale is a list"),
    ({"scale": float("nan")}, ValueError, "finite"),
    ({"scale": float("-inf")}, ValueError, "finite"),
    ({"scale": 1e39}, ValueError, r"scale is 1e\+39.*8,388,608"),
    ({"scale": -1e38}, ValueError, "float32 scores"),
    ({"scale": 10**400}, ValueError, "finite"),
    ({**dict.fromkeys("qkv", Q.double()), "scale": 1e308}, ValueError, "float64 scores"),
    ({"scale": torch.ones(())}, TypeError, "multiply q by it"),
    ({"device": "tpu"}, ValueError, "not a device"),
    ({**dict.fromkeys("qkv", Q.to("meta")), "device": "cpu"}, ValueError, "leave device out"),
]


@pytest.mark.parametrize(("changes", "error", "words"), REFUSALS)
def test_bad_arguments_are_refused(changes, error, words):
    with pytest.raises(error, match=words):
        block_sparse_attention(**{"q": Q, "k": Q, "v": Q, "mask": MASK, **changes})
