"""How evenly work is dealt out, and when `"auto"` deals it out at all."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import sparsekit as sk
from benchmarks.matrices import power_law
from sparsekit.attention import BlockMask
from sparsekit.kernels import get_backend
from sparsekit.sharding._balance import balance, heaviest, listed
from sparsekit.sharding._choice import worthwhile
from tests.helpers import HAS_GPU, with_row_lengths


@given(st.lists(st.integers(0, 5) | st.integers(0, 500), max_size=300), st.integers(1, 9))
def test_every_line_is_dealt_once_and_in_order(weights, parts):
    deal = [listed(lines) for lines in balance(np.array(weights, int), parts, (12, 1))]
    assert len(deal) == parts
    assert all((np.diff(lines) > 0).all() for lines in deal)
    assert sorted(np.concatenate(deal)) == list(range(len(weights)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=7))
def test_a_few_heavy_lines_are_dealt_nearly_as_well_as_by_exhaustion(weights):
    owners = np.array(list(itertools.product(range(4), repeat=len(weights))))
    best = np.max([(owners == part) @ weights for part in range(4)], axis=0).min()
    assert heaviest(np.array(weights), balance(np.array(weights), 4)) <= 1.1 * best


@pytest.mark.parametrize("place", [0, 125, 500, 999])
@pytest.mark.parametrize("dense", [300, 1000, 5000])
def test_a_dense_row_anywhere_leaves_the_best_balance(rng, place, dense):
    lengths = np.where(np.arange(1000) == place, dense, 3)
    A = with_row_lengths(rng, lengths, 5000)
    for S in sk.shard(A, ["cpu"] * 4), sk.shard(A.T, ["cpu"] * 4, "column_wise"):
        assert max(shard.nnz for shard in S.shards) <= 1.05 * max(A.nnz / 4, dense)


def test_a_power_law_graph_is_balanced_in_any_order():
    A = power_law(20_000, 60_000)
    for order in np.arange(20_000), np.argsort(np.diff(A.indptr)):
        shards = sk.shard(A[order], ["cpu"] * 4, layout="csr").shards
        assert max(shard.nnz for shard in shards) <= 1.05 * A.nnz / 4
        assert all(isinstance(shard.lines, slice) for shard in shards)


@pytest.mark.parametrize("tokens", [[0], [700], [0, 130, 2000]])
def test_a_mask_with_global_tokens_is_balanced(tokens):
    mask = BlockMask.sliding_window(2048, 1) | BlockMask.global_tokens(2048, tokens)
    kept = [shard.nnz for shard in sk.shard(mask, ["cpu"] * 4).shards]
    assert sum(kept) == mask.full_blocks + mask.partial_blocks
    assert max(kept) <= 1.1 * max(np.ceil(sum(kept) / 4), 16)


def test_cuts_keep_hidden_blocks_whole():
    A = sp.kron(sp.eye_array(8), np.ones((128, 128), "f"), format="csr")
    A = sp.vstack([A, sp.csr_array((50, 1024), dtype="f")])
    assert all(
        shard.lines.start % 128 == 0 for shard in sk.shard(A, "neuron-emu", dtype="f").shards
    )


def outline(side, every):
    """BSR in blocks of 128 whose values take no memory, with one block in `every` kept."""
    pattern = sp.csr_array(np.add.outer(*[np.arange(side // 128)] * 2) % every == 0)
    data = np.broadcast_to(np.float32(1), (pattern.nnz, 128, 128))
    return sp.bsr_array((data, pattern.indices, pattern.indptr), (side, side))


@pytest.mark.parametrize(
    ("side", "every", "resident", "counts"),
    [
        (8192, 10, True, [1]),  # Reported at 0.39 ms, and slower on four cores.
        (8192, 2, False, [1]),  # A second copy of the operand costs more than it saves.
        (8192, 2, True, [2, 3]),
        (16384, 2, True, [4]),
        (32768, 1, False, [2, 3]),
    ],
)
def test_auto_weighs_work_against_launches_and_transfers(side, every, resident, counts):
    cores = list(map(get_backend, sk.devices("neuron-emu")))
    assert len(worthwhile(cores, outline(side, every), 0, 4, 512, resident)) in counts


def test_auto_through_the_front_door(rng):
    A = with_row_lengths(rng, [40] * 500, 500, np.float32)
    assert len(sk.shard(A, "auto", among="neuron-emu").shards) == 1
    assert len(sk.shard(A, "auto", among="neuron-emu", columns=10**6, resident=True).shards) == 4
    assert len(sk.shard(A, "auto", among=["cpu"] * 4, columns=10**6, resident=True).shards) == 1
    assert [shard.device for shard in sk.shard(A, "auto").shards] == [(sk.devices() * 2)[1]]


def test_devices_are_those_that_open():
    names = sk.devices()
    assert [get_backend(name).name for name in names] == names
    assert names[0] == "cpu"
    assert "cuda:0" in names or not HAS_GPU
    assert sk.devices("neuron-emu") == [f"neuron-emu:{index}" for index in range(4)]
    with pytest.raises(ValueError, match="not a device"):
        sk.devices("tpu")
