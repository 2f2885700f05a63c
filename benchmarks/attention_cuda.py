"""Block-sparse attention on a GPU, against compiled FlexAttention and dense attention."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention import BLOCK, LAYOUTS, WINDOW
from benchmarks.harness import Table, duration, means, ratio, seconds
from sparsekit.attention import BlockMask, block_sparse_attention

HEADS = 16
SHAPES = [(8192, 128), (8192, 64), (32_768, 128)]
# The type, the head size and the block size.
OTHERS = [
    *((torch.bfloat16, 128, block) for block in (64, 32, 16)),
    (torch.bfloat16, 256, BLOCK),
    *((torch.float32, dim, BLOCK) for dim in (64, 128)),
]

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def run() -> None:
    if not torch.cuda.is_available():
        print("\nattention_cuda: skipped, since torch finds no GPU")
        return
    block_masks()
    compare([(length, dim, "window") for length, dim in SHAPES], "The window")
    other_shapes()


def block_masks() -> None:
    print(
        f"\nTriton {version('triton')}; bfloat16, {HEADS} heads. "
        "FlexAttention is compiled with max-autotune."
    )
    compare([(length, dim, name) for length, dim in SHAPES for name in LAYOUTS], "Block masks")


def compare(cases: Sequence[tuple[int, int, str]], title: str) -> None:
    """Each case is a length, a head size and the name of a mask."""
    table = Table(
        f"{title}: times from Python, and the ratio on the GPU's own clock",
        *("length × head size", "mask", "blocks kept"),
        *("forward: Flex", "sparsekit", "vs Flex", "on the GPU's clock"),
        *("with backward: Flex", "sparsekit", "vs Flex", "on the GPU's clock"),
    )
    forward, forward_on_gpu, both, both_on_gpu = means([_row(table, *case) for case in cases])
    table.add("geometric mean", *[""] * 4, forward, forward_on_gpu, "", "", both, both_on_gpu)


def _row(table: Table, length: int, dim: int, name: str) -> list[float]:
    tensors, (mask, peer, keep) = operands(length, dim), contenders(name, length)
    everyone: list[Attend] = [partial(block_sparse_attention, mask=mask), peer]
    _check(everyone, tensors, keep)
    cells, speedups = [], []
    for calls in zip(*(_passes(attend, tensors) for attend in everyone), strict=True):
        ours, theirs = _race(calls, _wall_seconds)
        ours_on_gpu, theirs_on_gpu = _race(calls, _device_seconds)
        speedups += theirs / ours, theirs_on_gpu / ours_on_gpu
        cells += duration(theirs), duration(ours), *map(ratio, speedups[-2:])
    table.add(f"{length:,} × {dim}", name, f"{mask.density:.1%}", *cells)
    return speedups


def other_shapes(length: int = 8192) -> None:
    table = Table(
        f"The window at length {length:,}, in other types and sizes",
        *("type", "head size", "block", "forward: unmasked dense", "sparsekit", "vs dense"),
        *("with backward: unmasked dense", "sparsekit", "vs dense"),
    )
    for dtype, dim, block in OTHERS:
        mask = BlockMask.sliding_window(length, WINDOW - 1, block_size=block)
        attend, tensors = partial(block_sparse_attention, mask=mask), operands(length, dim, dtype)
        _check([attend], tensors, _window(length))
        cells: list[str] = []
        dense = _passes(scaled_dot_product_attention, tensors)
        for calls in zip(_passes(attend, tensors), dense, strict=True):
            ours, theirs = _race(calls, partial(_device_seconds, repeats=1), turns=3)
            cells += duration(theirs), duration(ours), ratio(theirs / ours)
        table.add(str(dtype).removeprefix("torch."), dim, block, *cells)


def operands(length: int, dim: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    shape = 1, HEADS, length, dim
    return [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=at < 3) for at in range(4)]


def contenders(name: str, length: int) -> tuple[BlockMask, Attend, Tensor]:
    """Our mask, FlexAttention with its own, and every element of the mask."""
    if name == "window":
        mask = BlockMask.sliding_window(length, WINDOW - 1)
        theirs = flex.create_block_mask(_in_window, None, None, length, length, "cuda")
        keep = _window(length)
    else:
        blocks = torch.arange(length // BLOCK, device="cuda")
        layout = LAYOUTS[name](blocks[:, None], blocks)
        mask = BlockMask.from_blocks(layout, BLOCK)
        # All its blocks are declared full, so FlexAttention evaluates no mask either.
        counts = layout.sum(1).int()[None, None]
        columns = layout.int().argsort(dim=1, descending=True, stable=True).int()[None, None]
        theirs = flex.BlockMask.from_kv_blocks(0 * counts, 0 * columns, counts, columns, BLOCK)
        keep = layout.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return mask, partial(_compiled_flex(), block_mask=theirs), keep


def _window(length: int) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device="cuda").tril().triu(1 - WINDOW)


def _in_window(item: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < WINDOW)


@cache
def _compiled_flex() -> Any:
    # Each shape gets kernels of its own, and none may fall back to eager mode.
    torch._dynamo.config.recompile_limit = 64
    # CUDA graphs would copy the operands at every call.
    mode = "max-autotune-no-cudagraphs"
    return torch.compile(flex.flex_attention, dynamic=False, fullgraph=True, mode=mode)


def _passes(attend: Attend, tensors: Sequence[Tensor]) -> list[Callable[[], Any]]:
    """The forward pass of training, and that with the backward pass."""
    *qkv, grad = tensors
    return [lambda: attend(*qkv), lambda: torch.autograd.grad(attend(*qkv), qkv, grad)]


def _check(everyone: list[Attend], tensors: Sequence[Tensor], keep: Tensor) -> None:
    """Hold the last head's output and gradients to masked dense attention in float32."""

    def results(attend: Attend, tensors: Sequence[Tensor]) -> list[Tensor]:
        forward, both = _passes(attend, tensors)
        return [result[:, -1].detach() for result in (forward(), *both())]

    one_head = [tensor[:, -1:].float() for tensor in tensors]
    expected = results(partial(scaled_dot_product_attention, attn_mask=keep), one_head)
    for attend in everyone:
        for result, reference in zip(results(attend, tensors), expected, strict=True):
            if not (error := (result - reference).norm() / reference.norm()) <= 1e-2:
                raise AssertionError(f"{attend} is off by {error:.1e}, more than 1e-2")


def _race(
    calls: Sequence[Callable[[], Any]], timer: Callable[..., float], turns: int = 5
) -> tuple[float, float]:
    """The median seconds of two calls that take turns."""
    ours, theirs = zip(*([timer(call) for call in calls] for _ in range(turns)), strict=True)
    return median(ours), median(theirs)


def _device_seconds(call: Callable[[], Any], repeats: int = 5, cycles: int = 4_000_000) -> float:
    """The GPU first idles for so many `cycles`, or for as long as Python needs to queue calls."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    torch.cuda._sleep(cycles)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    if start.query() and cycles < 64_000_000:
        return _device_seconds(call, repeats, 2 * cycles)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def _wall_seconds(call: Callable[[], Any], repeats: int = 20) -> float:
    def turn() -> None:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()

    return seconds(turn) / repeats
