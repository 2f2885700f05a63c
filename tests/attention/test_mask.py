"""`BlockMask` against the dense masks that its constructors describe."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from matplotlib.figure import Figure

import sparsekit as sk
from sparsekit.attention import BlockMask
from tests.kernels.test_masks import assert_stands_for, patchwork


def assert_mask(mask, dense):
    dense = np.asarray(dense)
    assert mask.to_dense().shape == dense.shape
    assert_stands_for(mask.tiled, dense.reshape(mask.batch * mask.heads, *mask.shape))


@pytest.mark.parametrize("shape", [(96, 96), (70, 131), (131, 45), (1, 1), (0, 5), (5, 0)])
@pytest.mark.parametrize(("size", "offset"), [(16, 0), (16, 61), (12, -20), (128, 3)])
def test_patterns_are_exact_to_the_element(shape, size, offset):
    i, j = np.indices(shape)
    i, options = i + offset, {"block_size": size, "offset": offset}
    assert_mask(BlockMask.causal(shape, **options), j <= i)
    for before, after in (0, 0), (40, 0), (15, 33), (10**30, 2):
        window = BlockMask.sliding_window(shape, before, after, **options)
        assert_mask(window, (i - j <= before) & (j - i <= after))
    for stride, span in (
        (1, 1),
        (3, 1),
        (50, 1),
        (4, 16),
        (2, 7),
        (3, 40),
        (300, 3),
        (2**62, 5),
        (2, 2**62),
    ):
        dilated = BlockMask.dilated(shape, stride, span=span, **options)
        assert_mask(dilated, (i // span - j // span) % stride == 0)
    for tokens in 0, 20, list(range(shape[1]))[::-37]:
        chosen = np.arange(shape[1])[:tokens] if isinstance(tokens, int) else tokens
        crosses = BlockMask.global_tokens(shape, tokens, **options)
        assert_mask(crosses, np.isin(i, chosen) | np.isin(j, chosen))


@pytest.mark.parametrize("lengths", [[32, 16], [5, 0, 50, 1, 1, 30], []])
@pytest.mark.parametrize("padding", [0, 37])
def test_documents_and_their_padding(lengths, padding):
    owner = np.append(np.arange(len(lengths)).repeat(lengths), [np.nan] * padding)
    mask = BlockMask.documents(lengths, length=len(owner) if padding else None, block_size=16)
    assert_mask(mask, owner[:, None] == owner)


@pytest.mark.parametrize("leading", [(), (3,), (2, 1), (2, 3)])
def test_from_dense_and_from_blocks(rng, leading):
    dense = patchwork(rng, (int(np.prod(leading)), 70, 45)).reshape(*leading, 70, 45)
    for given in dense, dense.astype(int), torch.tensor(dense):
        assert_mask(BlockMask.from_dense(given, 16), dense)
    layout = rng.random((*leading, 5, 3)) < 0.5
    elements = layout.repeat(10, -2).repeat(10, -1)
    assert_mask(BlockMask.from_blocks(torch.tensor(layout).bfloat16(), 10), elements)
    assert_mask(BlockMask.from_blocks(layout, 10, shape=(41, 29)), elements[..., :41, :29])


def test_sparse_matrices_keep_their_nonzeros(rng):
    dense = patchwork(rng, (1, 64, 48))[0]
    S = sp.csr_array(dense.astype(np.float32))
    A = sk.from_scipy(S)
    for given in S, S.tocoo(), S.tolil(), S.tobsr((4, 4)), A, A.to("cpu"), A.to_torch().bfloat16():
        assert_mask(BlockMask.from_sparse(given, 12), dense)
    assert_mask(BlockMask.from_blocks(S, 2), dense.repeat(2, 0).repeat(2, 1))
    repeated = sp.csr_array(([1, 0, 2, -1, 3], [2, 0, 1, 2, 1], [0, 5]), shape=(1, 3))
    assert_mask(BlockMask.from_sparse(repeated), [[False, True, False]])
    assert repeated.nnz == 5


def test_combining_broadcasts_and_retiles(rng):
    a, b = patchwork(rng, (3, 70, 100)), patchwork(rng, (2, 70, 100))[:, None]
    first, second = BlockMask.from_dense(a, 24), BlockMask.from_dense(b, 16)
    assert_mask(first & second, a & b)
    assert_mask(first | second, a | b)
    assert_mask(first & BlockMask.from_dense(~a, 24), np.zeros_like(a))
    assert_mask(first | BlockMask.from_dense(~a, 24), np.ones_like(a))


def test_stacking_and_selecting(rng):
    a, b = patchwork(rng, (6, 70, 45)).reshape(2, 3, 70, 45), patchwork(rng, (1, 70, 45))
    first, second = BlockMask.from_dense(a, 16), BlockMask.from_dense(b, 32)
    by_head = np.concatenate([a, np.broadcast_to(b, (2, 1, 70, 45))], 1)
    assert_mask(BlockMask.stack([first, second]), by_head)
    by_item = np.concatenate([np.broadcast_to(b, (1, 3, 70, 45)), a])
    assert_mask(BlockMask.stack([second, first], "batch"), by_item)
    assert_mask(first.select(heads=[2, 0], block_rows=slice(3, None)), a[:, [2, 0], 48:])
    assert_mask(first.select(batch=[1], block_rows=[2, 0]), a[1][:, np.r_[32:48, :16]])
    assert_mask(second.select(heads=[5, 6]), b[0])
    padded = np.pad(a, ((0, 0), (0, 0), (0, 10), (0, 3))).reshape(2, 3, 5, 16, 3, 16)
    assert np.array_equal(first.blocks_per_row, padded.any((3, 5)).sum(3))


def test_long_patterns_are_built_without_their_elements():
    n = 131_072
    tracemalloc.start()
    window = BlockMask.sliding_window(n, 1023) | BlockMask.global_tokens(n, 4)
    packed = BlockMask.documents([1000] * 131, length=n) & BlockMask.causal(n)
    dilated = BlockMask.dilated(n, 3)
    BlockMask.dilated(n, 200, span=127)
    BlockMask.causal(n) & BlockMask.sliding_window(n, 100, block_size=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * n / 64
    assert window.blocks_per_row[0, 0, [0, 500]].tolist() == [1024, 10]
    assert packed.blocks_per_row.max() == 9
    assert (dilated.partial_blocks, len(dilated.tiled.bits)) == (1024**2, 3)


def test_many_distinct_blocks_are_copied_once():
    tracemalloc.start()
    mask = BlockMask.dilated(16_384, 3, span=127)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * mask.tiled.bits.nbytes
    i, j = np.ogrid[12_800:12_928, :16_384]
    assert_mask(mask.select(block_rows=[100]), (i // 127 - j // 127) % 3 == 0)


def test_printing():
    mask = BlockMask.stack([BlockMask.causal(256), BlockMask.dilated(256, 1)])
    assert str(mask).splitlines() == [
        "BlockMask(256 × 256, 2 heads, blocks of 128: 5 full, 2 partial, 87.5% kept)",
        "The first of 2:",
        "░░·",
        "██░░",
        "██ full  ░░ partial  · skipped",
    ]
    long = str(BlockMask.causal(16_384)).splitlines()
    assert long[-2:] == ["██" * 31 + "░░", "██ full  ░░ partial  · skipped; a cell is 4 × 4 blocks"]
    assert "0 × 0" in str(BlockMask.causal(0))


def test_plotting_shows_elements_or_else_blocks():
    mask = BlockMask.stack([BlockMask.dilated(300, 2), BlockMask.causal(300)])
    picture = mask.plot(Figure().subplots(), head=1).images[0].get_array()
    assert np.array_equal(picture > 0, np.tri(300))
    assert (picture[200, 100], picture[200, 150]) == (2, 1)
    ax = BlockMask.causal(4096).plot(Figure().subplots())
    assert np.array_equal(ax.images[0].get_array(), 2 * np.tri(32) - np.eye(32))
    assert ax.get_xlim() == (0, 4096)


def test_copies_stand_alone():
    mask = BlockMask.causal(40, block_size=16)
    for other in copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_mask(other, np.tri(40, dtype=bool))
        assert not torch.equal(other._handle, mask._handle)
        assert not other.tiled.columns.flags.writeable


CAUSAL = BlockMask.causal(200)
REFUSALS = [
    (lambda: BlockMask(np.eye(2)), TypeError, "BlockMask.from_dense"),
    (lambda: BlockMask.from_dense([[0, -np.inf]]), TypeError, "element_mask == 0"),
    (lambda: BlockMask.from_dense(torch.eye(2)), TypeError, "element_mask != 0"),
    (lambda: BlockMask.from_blocks([[0, -np.inf]]), TypeError, "block_layout == 0"),
    (lambda: setattr(CAUSAL, "shape", (9, 9)), AttributeError, "immutable"),
    (lambda: BlockMask.causal(torch.tensor([2, 3])), TypeError, "length is tensor"),
    (lambda: CAUSAL.select(batch=[-5]), ValueError, "batch holds -5"),
    (lambda: CAUSAL.select(heads=1), TypeError, r"such as \[0\]"),
    (lambda: BlockMask.stack([CAUSAL] * 2).plot(head=5), ValueError, "head holds 5"),
    (lambda: BlockMask.from_dense([True]), ValueError, r"shape \(1,\)"),
    (lambda: BlockMask.from_dense(sp.eye_array(2)), TypeError, "from_sparse"),
    (lambda: BlockMask.from_sparse(np.eye(2)), TypeError, "from_dense"),
    (lambda: BlockMask.from_blocks([[1]], shape=129), ValueError, "expected 2 × 2"),
    (lambda: BlockMask.causal(8, block_size=0), ValueError, "block_size is 0"),
    (lambda: BlockMask.causal(8, block_size=10**6), ValueError, "at most 4096"),
    (lambda: BlockMask.causal(8.0), TypeError, "length is 8.0"),
    (lambda: BlockMask.causal((1, 2, 3)), ValueError, "queries, keys"),
    (lambda: BlockMask.sliding_window(8, -1), ValueError, "before is -1"),
    (lambda: BlockMask.dilated(8, 3, offset=3**30), ValueError, "offset is 205891132094649"),
    (lambda: BlockMask.dilated(8, 0), ValueError, "stride is 0"),
    (lambda: BlockMask.global_tokens(8, [8]), ValueError, "from 0 to 7"),
    (lambda: BlockMask.global_tokens(2, [True, False]), TypeError, "list of integers"),
    (lambda: BlockMask.documents([3, -1]), ValueError, "holds -1"),
    (lambda: BlockMask.documents([3, 4], length=6), ValueError, "at least 7"),
    (lambda: CAUSAL & BlockMask.causal(201), ValueError, "same lengths"),
    (lambda: CAUSAL | np.ones((200, 200), bool), TypeError, "from_dense"),
    (lambda: CAUSAL and CAUSAL, TypeError, "with & and"),
    (lambda: BlockMask.stack([CAUSAL] * 2) & BlockMask.stack([CAUSAL] * 3), ValueError, "2, 3"),
    (lambda: BlockMask.stack(CAUSAL), TypeError, "a list of them"),
    (lambda: BlockMask.stack([]), TypeError, "empty"),
    (lambda: BlockMask.stack([CAUSAL], 0), ValueError, "'heads' or 'batch'"),
    (lambda: CAUSAL.select(block_rows=[1, 0]), ValueError, "put it last"),
    (lambda: BlockMask.stack([CAUSAL] * 2).select(heads=[]), ValueError, "selects nothing"),
]


@pytest.mark.parametrize(("call", "error", "words"), REFUSALS)
def test_bad_arguments_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_mask_that_would_not_fit_is_refused_before_it_is_drawn(monkeypatch):
    monkeypatch.setattr("sparsekit._core.memory.available_memory", lambda: 20_000_000)
    with pytest.raises(MemoryError, match="span"):
        BlockMask.dilated(16_384, 3, span=127)
