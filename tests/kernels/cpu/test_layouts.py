from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import sparsekit as sk
from sparsekit.kernels.cpu.csr import sliced
from sparsekit.kernels.runtime.copying import cleared, flat_copy
from tests.helpers import assert_product, draw, laplacian, with_blocks, with_row_lengths


def csr_bytes(S):
    return S.data.nbytes + S.indices.nbytes + S.indptr.nbytes


def patchwork(rng, pieces, columns):
    """Stretches of rows of every kind that the sliced layout tells apart."""
    parts = [with_row_lengths(rng, [40] * 64, columns)]
    for kind, rows in pieces:
        if kind in ("stencil", "diagonals"):
            offsets = rng.choice(columns - rows, rng.integers(1, 9), replace=False)
            values = draw(rng, (len(offsets), rows if kind == "diagonals" else 1))
            parts.append(
                sp.diags_array(list(values), offsets=offsets, shape=(rows, columns)).tocsr()
            )
        else:
            longest = {"empty": 1, "short": 12, "long": 700}[kind]
            parts.append(with_row_lengths(rng, rng.integers(longest, size=rows), columns))
    return sp.vstack(parts, format="csr")


@given(
    pieces=st.lists(
        st.tuples(
            st.sampled_from(["stencil", "diagonals", "empty", "short", "long"]), st.integers(1, 700)
        ),
        max_size=6,
    ),
    columns=st.sampled_from([801, 65_536, 200_001]),
    seed=st.integers(0, 1000),
)
def test_any_mix_of_rows_is_sliced_without_loss(pieces, columns, seed):
    rng = np.random.default_rng(seed)
    S = patchwork(rng, pieces, columns)
    op, x = sk.from_scipy(S).to("cpu"), draw(rng, (columns, 2))
    assert op.layout == "sliced"
    assert_array_equal(op.to_scipy().indices, S.indices)
    assert_array_equal(op.values, S.data)
    assert_product(op @ x[:, 0], S, x[:, 0])
    assert_product(op @ x, S, x)
    changed = S._with_data(draw(rng, S.nnz))
    assert_product(op.with_values(changed.data) @ x[:, 0], changed, x[:, 0])


def test_each_kind_of_slice_is_used(rng):
    pieces = [(kind, 100) for kind in ("stencil", "diagonals", "short", "long")]
    packed = sk.from_scipy(patchwork(rng, pieces, 801)).to("cpu")._packed
    assert set(packed.kinds) == {sliced.STENCIL, sliced.DIAGONALS, sliced.GATHER, sliced.ROWS}


def test_packing_saves_bytes(rng):
    stencil = laplacian(200, 200)
    ragged = with_row_lengths(rng, rng.integers(5, 20, size=9000), 9000)
    shares = [(stencil, 0.35), (stencil._with_data(draw(rng, stencil.nnz)), 0.8), (ragged, 0.9)]
    for S, share in shares:
        assert sk.from_scipy(S).to("cpu").nbytes < share * csr_bytes(S)


def test_a_negative_zero_does_not_pass_for_a_repeated_value():
    S = sp.eye_array(4001, format="csr")
    S.data[:] = 0.0
    S.data[100] = -0.0
    assert_array_equal(np.signbit(sk.from_scipy(S).to("cpu").values), np.signbit(S.data))


def test_one_dense_row_does_not_unbalance_the_tasks(rng):
    S = with_row_lengths(rng, [3000] * 200 + [2] * 50_000, 3001)
    entries = sk.from_scipy(S).to("cpu")._packed.table[sliced.ENTRY]
    assert np.diff(entries).max() < S.nnz / 16


@pytest.mark.parametrize("size", [2, 3, 6])
def test_hidden_blocks_are_found_and_near_misses_are_not(size, rng):
    S = with_blocks(rng, (4001, 307), (size, size)).tocsr()
    op, x = sk.from_scipy(S).to("cpu"), draw(rng, (S.shape[1], 2))
    assert op.layout == "bsr"
    assert op.nbytes < 0.8 * csr_bytes(S)
    assert_array_equal(op.to_scipy().indices, S.indices)
    assert_array_equal(op.values, S.data)
    assert_product(op @ x, S, x)
    assert_product(op @ x[:, 0], S, x[:, 0])
    S.indices[-1] -= 1
    op = sk.from_scipy(S).to("cpu")
    assert op.layout == "sliced"
    assert_product(op @ x[:, 0], S, x[:, 0])


@pytest.mark.parametrize(
    "blocksize", [(1, 1), (1, 5), (5, 1), (7, 9), (16, 16), (19, 300)], ids=str
)
def test_any_block_shape(blocksize, rng):
    S = with_blocks(rng, (40, 6), blocksize, np.float32, per_row=12)
    for columns in (), (131,):
        x, y = (draw(rng, (n, *columns), np.float32) for n in S.shape[::-1])
        product = sk.spmm if columns else sk.spmv
        assert_product(product(S, x), S, x)
        with_identity = sp.hstack([S.tocoo(), -sp.eye_array(len(y))], format="coo")
        assert_product(product(S, x, beta=-1, out=y.copy()), with_identity, np.concatenate([x, y]))


@pytest.mark.parametrize("size", [0, 1 << 20, (1 << 20) + 3])
def test_a_threaded_copy_is_whole_and_its_own(size, rng):
    array = rng.random((size, 2))
    for source in array, array.T:
        copy = flat_copy(source)
        np.testing.assert_array_equal(copy, source.ravel())
        assert not np.shares_memory(copy, source)


@pytest.mark.parametrize("size", [0, 5, (5 << 20) + 3])
def test_threaded_clearing_stops_at_the_end(size, monkeypatch):
    used = np.full(size + 1, 7, np.int8)
    stand_in = SimpleNamespace(empty=lambda shape, dtype: used[:shape])
    cleared(size, np.int8)  # It compiles with the real NumPy.
    monkeypatch.setattr("sparsekit.kernels.runtime.copying.np", stand_in)
    assert not cleared(size, np.int8).any()
    assert used[-1] == 7
