"""The NKI kernels for attention and its gradients, on the jobs that `layout` lists."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple, TypeAlias

import nki
import nki.isa as nisa
import nki.language as nl

from ...masks import FULL
from ..bsr.layout import BLOCK
from ..tiles import Index, Tensor, in_parts, multiply_add, psum, repeat, sbuf, shared
from .layout import Chunk, Job, Schedule, Stage
from .strips import STRIP_TILES, Blocks, Share, store_batch

# A dropped score, and the least that a row's peak is taken to be: float32's two lowest numbers, so
# that no kept score lies below them. Both are finite, so that their difference is no NaN, and it is
# so large that a row of dropped scores has weights of exactly 0.
_DROPPED: Final = -(2.0**128 - 2.0**104)
_LEAST_PEAK: Final = -(2.0**128 - 2.0**105)

Loader: TypeAlias = Callable[[Stage], list[Blocks]]


@nki.jit
def attend(
    q_t: Tensor, k_t: Tensor, v: Tensor, dropped: Tensor, scale: Tensor, key: str, revision: str
) -> tuple[Tensor, Tensor]:
    """Attention, and each query's negated peak score and sum of weights, for the schedule `key`.

    Shapes
        q_t (heads, dim, blocks, 128); k_t (kv heads, dim, blocks, 128); v (kv heads, 128, blocks,
        dim); scale (1, 1). dropped (1, 128, kinds, 128) is 1 where a partial tile drops a pair.
        The results are (heads, 128, slots, dim) and (heads, 128, slots, 2).
    Layout
        Heads are device loops, and the schedule is unrolled. Queries lie on the partitions. Scores
        leave PSUM four tiles at a time, by an instruction that also scales them and finds their
        peak. Keys and values stay in SBUF for a stage, and if there is only one, for all the query
        heads that share them.
    Limits
        dim up to 128, and `layout.LAUNCH_BUDGET` tiles.
    Precision
        Scores, statistics and sums are float32. Weights are rounded to the type of `v`.
    """
    schedule, (heads, dim, _, _) = Schedule.find(key), q_t.shape
    share, group = Share(schedule, dropped, scale, (k_t, v)), heads // k_t.shape[0]
    out = shared(heads, BLOCK, schedule.slots, dim, dtype=v.dtype)
    statistics = shared(heads, BLOCK, schedule.slots, 2)

    def attend_head(head: Index, load: Loader) -> None:
        for batch in share.batches():
            queries = Blocks(q_t, head, [job.block for job in batch])
            out_sbuf = in_parts(len(batch), dim, dtype=v.dtype)
            statistics_sbuf = in_parts(len(batch), 2)
            for at, job in enumerate(batch):
                results = out_sbuf[:, at, :], statistics_sbuf[:, at, :]
                _attend_block(*results, queries[job.block], job, share, load)
            store_batch(out, head, batch, out_sbuf)
            store_batch(statistics, head, batch, statistics_sbuf)

    def attend_group(kv_head: Index) -> None:
        load = _loader((k_t, v), kv_head)
        if len(share.stages) == 1:
            load(*share.stages)
        repeat(group, lambda member: attend_head(kv_head * group + member, load))

    repeat(k_t.shape[0], attend_group)
    return out, statistics


def _attend_block(
    out_sbuf: Tensor, final_sbuf: Tensor, q_sbuf: Tensor, job: Job, share: Share, load: Loader
) -> None:
    chunks, earlier = share.chunks[job], None
    for chunk in chunks:
        keys, values = load(chunk.stage)
        statistics_sbuf = final_sbuf if chunk is chunks[-1] else in_parts(2)
        offset_sbuf, total_sbuf = statistics_sbuf[:, 0:1], statistics_sbuf[:, 1:2]
        scores_sbuf = _scores(offset_sbuf, q_sbuf, keys, chunk, share)
        if earlier or FULL not in chunk.kinds:
            limit = earlier.offset_sbuf if earlier else -_LEAST_PEAK
            nisa.tensor_scalar(dst=offset_sbuf, data=offset_sbuf, op0=nl.minimum, operand0=limit)
        weights_sbuf = sbuf(scores_sbuf.shape[1], dtype=q_sbuf.dtype)
        nisa.activation(
            dst=weights_sbuf,
            op=nl.exp,
            data=scores_sbuf,
            bias=offset_sbuf,
            reduce_op=nl.add,
            reduce_res=total_sbuf,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        sums = psum(out_sbuf.shape[1])
        for at, strip in enumerate(chunk.split(STRIP_TILES)):
            values.add_weighted(
                sums, _part(weights_sbuf, at, strip), strip.others, at > 0, share.banks
            )
        running = _Running(offset_sbuf, total_sbuf, sums)
        earlier = _merged(earlier, running) if earlier else running

    assert earlier is not None
    total_sbuf, inverse_sbuf = earlier.total_sbuf, sbuf(1)
    if FULL not in job.kinds:
        # The peak's own weight is 1, so this changes only the total of a query that keeps no key.
        nisa.tensor_scalar(dst=inverse_sbuf, data=total_sbuf, op0=nl.maximum, operand0=0.5)
        total_sbuf = inverse_sbuf
    nisa.reciprocal(dst=inverse_sbuf, data=total_sbuf)
    nisa.tensor_scalar(dst=out_sbuf, data=earlier.sums, op0=nl.multiply, operand0=inverse_sbuf)


class _Running(NamedTuple):
    """With `weights = exp(scores + offset)`: their total, and the weighted sums of the values."""

    offset_sbuf: Tensor
    total_sbuf: Tensor
    sums: Tensor


def _merged(earlier: _Running, later: _Running) -> _Running:
    """Both together, at the later one's offset and with the total in its place."""
    carry_sbuf, sums_sbuf = sbuf(1), sbuf(later.sums.shape[1])
    nisa.activation(
        dst=carry_sbuf, op=nl.exp, data=earlier.offset_sbuf, scale=-1.0, bias=later.offset_sbuf
    )
    multiply_add(later.total_sbuf, carry_sbuf, earlier.total_sbuf, later.total_sbuf)
    # Two instructions, since both sums may be in PSUM.
    nisa.tensor_scalar(dst=sums_sbuf, data=earlier.sums, op0=nl.multiply, operand0=carry_sbuf)
    nisa.tensor_tensor(dst=sums_sbuf, data1=sums_sbuf, data2=later.sums, op=nl.add)
    return later._replace(sums=sums_sbuf)


def _scores(
    offset_sbuf: Tensor, q_sbuf: Tensor, keys: Blocks, chunk: Chunk, share: Share
) -> Tensor:
    """A chunk's scaled and masked scores. `offset_sbuf` gets each row's peak, negated."""
    strips = list(chunk.split(STRIP_TILES))
    new = in_parts if len(strips) > 1 else sbuf
    scores_sbuf, peaks_sbuf = new(len(chunk.others) * BLOCK), new(len(strips))
    for at, strip in enumerate(strips):
        strip_psum = keys.multiplied(q_sbuf, strip.others, share.banks)
        strip_sbuf = _part(scores_sbuf, at, strip)
        if set(strip.kinds) == {FULL}:
            nisa.tensor_scalar_reduce(
                dst=strip_sbuf,
                data=strip_psum,
                op0=nl.multiply,
                operand0=share.scale_sbuf,
                reduce_op=nl.maximum,
                reduce_res=peaks_sbuf[:, at],
                reduce_cmd=nisa.reduce_cmd.reset_reduce,
            )
        else:
            nisa.tensor_scalar(
                dst=strip_sbuf, data=strip_psum, op0=nl.multiply, operand0=share.scale_sbuf
            )
            share.mask(strip_sbuf, strip, _DROPPED)
            nisa.tensor_reduce(dst=peaks_sbuf[:, at], op=nl.maximum, data=strip_sbuf, axis=(1,))
    nisa.tensor_reduce(dst=offset_sbuf, op=nl.maximum, data=peaks_sbuf, axis=(1,), negate=True)
    return scores_sbuf


@nki.jit
def differentiate(
    q_t: Tensor,
    grad_t: Tensor,
    statistics: Tensor,
    q: Tensor,
    grad: Tensor,
    k_t: Tensor,
    v_t: Tensor,
    k: Tensor,
    dropped: Tensor,
    scale: Tensor,
    key: str,
    revision: str,
) -> Tensor:
    """The gradients of `attend`: dq for a job by queries, and dk and dv for one by keys.

    Shapes
        As for `attend`. grad is the output's gradient, and statistics (heads, 128, blocks, 2) has
        each query's `-lse` and `delta`. The result is (heads, 128, slots, dim): every query head
        has its own dk and dv, which the caller adds up.
    Layout
        Queries lie on the partitions in both kinds of job. So the weights and their gradients are
        stationary operands for dv and dk as they come, and only dq needs a transpose. A job's sums
        stay in PSUM from its first tile to its last.
    Limits
        As for `attend`.
    Precision
        Scores, sums and the result are float32. Weights and their gradients are rounded to the type
        of `q`.
    """
    schedule, (heads, dim, _, _) = Schedule.find(key), q_t.shape
    of_queries, of_keys = (q_t, grad_t, statistics, q, grad), (k_t, v_t, k)
    share, group = Share(schedule, dropped, scale, of_queries), heads // k_t.shape[0]
    grads = shared(heads, BLOCK, schedule.slots, dim)

    def differentiate_head(head: Index, kv_head: Index) -> None:
        load_queries, load_keys = _loader(of_queries, head), _loader(of_keys, kv_head)
        for batch in share.batches():
            blocks, slots = [job.block for job in batch], batch[0].slots
            if batch[0].by_keys:
                own = [Blocks(tensor, kv_head, blocks) for tensor in (k_t, v_t)]
            else:
                own = [Blocks(tensor, head, blocks) for tensor in (q_t, grad_t, statistics)]
            grads_sbuf = in_parts(len(batch) * slots, dim)
            for at, job in enumerate(batch):
                results = [grads_sbuf[:, at * slots + i, :] for i in range(slots)]
                if job.by_keys:
                    _key_gradients(results, own, job, share, load_queries)
                else:
                    _query_gradient(results[0], own, job, share, load_keys)
            store_batch(grads, head, batch, grads_sbuf)

    def differentiate_group(kv_head: Index) -> None:
        repeat(group, lambda member: differentiate_head(kv_head * group + member, kv_head))

    repeat(k_t.shape[0], differentiate_group)
    return grads


def _query_gradient(
    dq_sbuf: Tensor, queries: Sequence[Blocks], job: Job, share: Share, load: Loader
) -> None:
    dq_psum = psum(dq_sbuf.shape[1])
    for at, strip in enumerate(_pieces(share.chunks[job], STRIP_TILES)):
        *keys, k = load(strip.stage)
        _, score_grads_sbuf = _weights_and_gradients(queries, job.block, keys, strip, share)
        k.add_weighted(dq_psum, score_grads_sbuf, strip.others, at > 0, share.banks)
    nisa.tensor_scalar(dst=dq_sbuf, data=dq_psum, op0=nl.multiply, operand0=share.scale_sbuf)


def _key_gradients(
    results: Sequence[Tensor], keys: Sequence[Blocks], job: Job, share: Share, load: Loader
) -> None:
    dk_sbuf, dv_sbuf = results
    dk_psum, dv_psum = psum(dk_sbuf.shape[1]), psum(dv_sbuf.shape[1])
    # Each block of queries has its own statistics, so these tiles cannot share instructions.
    for at, tile in enumerate(_pieces(share.chunks[job], 1)):
        (*queries, q, grad), (block,) = load(tile.stage), tile.others
        strip = tile._replace(others=(job.block,))
        weights_sbuf, score_grads_sbuf = _weights_and_gradients(queries, block, keys, strip, share)
        nisa.nc_matmul(dst=dv_psum, stationary=weights_sbuf, moving=grad[block], accumulate=at > 0)
        nisa.nc_matmul(dst=dk_psum, stationary=score_grads_sbuf, moving=q[block], accumulate=at > 0)
    nisa.tensor_scalar(dst=dk_sbuf, data=dk_psum, op0=nl.multiply, operand0=share.scale_sbuf)
    nisa.tensor_copy(dst=dv_sbuf, src=dv_psum)


def _weights_and_gradients(
    queries: Sequence[Blocks], block: int, keys: Sequence[Blocks], strip: Chunk, share: Share
) -> tuple[Tensor, Tensor]:
    """The weights that a block of queries gives a strip of keys, and their scores' gradient."""
    (q_sbuf, grad_sbuf, statistics_sbuf), (k_t, v_t) = (each[block] for each in queries), keys
    length, dtype = len(strip.others) * BLOCK, q_sbuf.dtype
    weights_sbuf, score_grads_sbuf = sbuf(length, dtype=dtype), sbuf(length, dtype=dtype)
    nisa.activation(
        dst=weights_sbuf,
        op=nl.exp,
        data=k_t.multiplied(q_sbuf, strip.others, share.banks),
        scale=share.scale_sbuf,
        bias=statistics_sbuf[:, 0:1],
    )
    share.mask(weights_sbuf, strip, 0.0)
    nisa.scalar_tensor_tensor(
        dst=score_grads_sbuf,
        data=v_t.multiplied(grad_sbuf, strip.others, share.banks),
        op0=nl.subtract,
        operand0=statistics_sbuf[:, 1:2],
        op1=nl.multiply,
        operand1=weights_sbuf,
    )
    return weights_sbuf, score_grads_sbuf


def _loader(tensors: Sequence[Tensor], head: Index) -> Loader:
    """A function that gives a stage's blocks of `tensors`, and loads them when the stage is new."""
    return lru_cache(maxsize=1)(
        lambda stage: [Blocks(tensor, head, sorted(stage.blocks)) for tensor in tensors]
    )


def _pieces(chunks: Sequence[Chunk], size: int) -> list[Chunk]:
    return [piece for chunk in chunks for piece in chunk.split(size)]


def _part(chunk_sbuf: Tensor, at: int, strip: Chunk) -> Tensor:
    """The columns of a chunk that its strip number `at` covers."""
    return chunk_sbuf[:, nl.ds(start=at * STRIP_TILES * BLOCK, size=len(strip.others) * BLOCK)]
