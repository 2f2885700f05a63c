"""What is the GPU's own in attention. tests/attention/ holds its results to the oracle."""

import json

import numpy as np
import pytest
import torch

from sparsekit.attention import BlockMask, block_sparse_attention
from sparsekit.kernels.cuda import tiles
from sparsekit.kernels.cuda.attention import launch as attending
from sparsekit.kernels.cuda.attention import self_test as trial
from sparsekit.kernels.masks import from_elements
from tests.attention.oracle import assert_attends, computed, home, operands
from tests.helpers import HAS_GPU, run_python

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

SCRIPT = """
import json, torch
from sparsekit.attention import BlockMask
from tests.kernels.cuda.ahead_of_time import compiling_backend, launched
backend, compiled = compiling_backend()

q = torch.ones(1, 2, 256, 128, dtype=torch.bfloat16)
attention = backend.attention(BlockMask.causal(256).tiled)
out, lse = attention.forward(q, q, q, 0.5)
attention.backward(q, q, q, out, lse, q, lse, 0.5)

# Later calls go past Triton. These two tensors lie at one address, with other strides.
for k in q, q.view(1, 256, 2, 128).transpose(1, 2), q:
    attention.forward(q, k, q.clone(), 0.5)
    (address, *_, shape, strides, _), *numbers = launched.pop()[14:23]
    assert (address, shape, strides) == (k.data_ptr(), k.shape, k.stride())
    assert numbers == [*shape, *strides]
print(json.dumps([[kernel.metadata.shared, kernel.asm["ptx"]] for kernel in compiled]))
"""


def test_the_kernels_use_hoppers_tensor_cores_and_copy_engine():
    compiled = json.loads(run_python(SCRIPT, TRITON_INTERPRET="0"))
    assert len(compiled) == 3
    for shared, ptx in compiled:
        assert shared <= 227 << 10
        assert "wgmma" in ptx
        assert "cp.async.bulk.tensor" in ptx
        assert "atom." not in ptx


def test_long_rows_start_first_and_the_others_go_head_by_head():
    layout = np.tri(8, dtype=bool)[[0, 7, 1, 5]]
    order = attending.Schedule(BlockMask.from_blocks(layout).tiled, torch.device("cpu")).order(1, 2)
    assert order.tolist() == [1, 3, 5, 7, 2, 6, 0, 4]


@pytest.fixture
def miscompile(monkeypatch):
    """Gives a function that spoils one kernel's last result, with all tiles or the fast ones."""

    def spoil(name, always=False):
        launch = attending._Step.__call__

        def faulty(step, operands, *others):
            results = launch(step, operands, *others)
            is_fast = step.tile is not tiles.PLAIN_ATTENTION[0]
            if step.launch._kernel.fn.__name__ == name and (always or is_fast):
                results[-1][:, :, 16:32] *= -1
            return results

        monkeypatch.setattr(attending._Step, "__call__", faulty)

    monkeypatch.setattr(trial, "IS_NEEDED", True)
    monkeypatch.setattr(trial, "_BLOCKS", 2)
    attending._tried_tiles.cache_clear()
    yield spoil
    attending._tried_tiles.cache_clear()


@pytest.mark.parametrize("name", ["forward", "query_gradients", "key_gradients"])
def test_a_kernel_that_fails_its_trial_is_replaced(miscompile, name):
    miscompile(name)
    mask = BlockMask.causal(40, block_size=16)
    with pytest.warns(RuntimeWarning, match="compiles attention wrongly") as caught:
        assert_attends("cuda", mask, operands("cuda", mask.shape))
    assert len(caught) == 1


def test_a_kernel_that_cannot_be_replaced_is_an_error(miscompile):
    miscompile("forward", always=True)
    mask = BlockMask.causal(40, block_size=16)
    with pytest.raises(RuntimeError, match="another version of Triton"):
        computed("cuda", mask, operands("cuda", mask.shape))


@pytest.mark.parametrize("gradients", range(3))
@pytest.mark.parametrize("dims", [(1, 1), (128, 32)], ids=str)
def test_rounding_alone_fails_no_trial(dims, gradients):
    size, device = 128 if HAS_GPU else 16, torch.empty(0, device=home("cuda")).device
    variant = trial.Variant(device, torch.bfloat16, "ieee", *dims, size, True, gradients)
    plain = attending.CudaAttention(trial.mask_for(variant), device, tiles.PLAIN_ATTENTION)
    assert trial.passes(plain, variant)


@needs_gpu
@pytest.mark.parametrize("dims", [(96, 96), (128, 64), (16, 64), (24, 80), (192, 128)], ids=str)
def test_more_head_sizes(dims):
    mask = BlockMask.causal(600)
    assert_attends("cuda", mask, operands("cuda", mask.shape, torch.float16, dims=dims))


@needs_gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("is_partial", [False, True])
def test_long_rows_on_a_full_gpu(dim, is_partial):
    mask = BlockMask.dilated(4096, 2, span=128) | BlockMask.global_tokens(4096, 128)
    mask = mask & BlockMask.sliding_window(4096, 3000) if is_partial else mask
    tensors = operands("cuda", mask.shape, torch.bfloat16, heads=(8, 4), dims=(dim, dim))
    results = assert_attends("cuda", mask, tensors)
    for _ in range(10):
        assert all(map(torch.equal, computed("cuda", mask, tensors), results))


@needs_gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256), (128, 40)], ids=str)
@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_small_tiles(dims, block, dtype):
    mask = BlockMask.causal(300, block_size=block)
    assert_attends("cuda", mask, operands("cuda", mask.shape, dtype, dims=dims))


@needs_gpu
def test_tf32_follows_torchs_switch(monkeypatch):
    mask = BlockMask.causal(200)
    tensors = operands("cuda", mask.shape)
    exact = computed("cuda", mask, tensors)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert not torch.equal(assert_attends("cuda", mask, tensors, slack=500)[0], exact[0])


@needs_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    mask, batch = BlockMask.causal(256), (1 << 16) + 1
    one = operands("cuda", mask.shape, torch.bfloat16, dims=(128, 128))
    many = one[0].repeat(batch, 1, 1, 1)
    results = computed("cuda", mask, [many] * 4 + [one[4].repeat(batch, 1, 1)])
    alone = computed("cuda", mask, [one[0]] * 4 + [one[4]])
    assert all(torch.equal(x[-1:], y) for x, y in zip(results, alone, strict=True))


@needs_gpu
def test_host_tensors_go_there_and_back():
    mask = BlockMask.causal(200)
    assert_attends("cuda", mask, operands("cpu", mask.shape))


def test_orders_for_ever_new_batch_sizes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(attending, "_MOST_ORDER_BYTES", 1200)
    mask = from_elements(np.ones((1, 16, 16), bool), 16)
    schedule = attending.Schedule(mask, torch.device(home("cuda")))
    for batch in range(1, 100):
        assert schedule.order(batch, 1).tolist() == list(range(batch))
    assert list(schedule._orders) == [(97, 1), (98, 1), (99, 1)]


@needs_gpu
def test_a_call_can_be_recorded_in_a_graph(monkeypatch):
    mask, graph = BlockMask.causal(200), torch.cuda.CUDAGraph()
    q, k, v, other, _ = operands("cuda", mask.shape)
    wanted = block_sparse_attention(other, k, v, mask)

    def attend_in_batches(sizes):
        for batch in sizes:
            block_sparse_attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v)), mask)

    attend_in_batches(range(2, 64))
    with torch.cuda.graph(graph):
        out = block_sparse_attention(q, k, v, mask)
        with pytest.raises(RuntimeError, match="just before recording"):
            attend_in_batches([64])
    monkeypatch.setattr(attending, "_MOST_ORDER_BYTES", 0)
    attend_in_batches(range(64, 99))  # The graph's own order must outlast these.
    q.copy_(other)
    graph.replay()
    assert torch.equal(out, wanted)
