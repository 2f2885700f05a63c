import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsekit.kernels.interchange import BFLOAT16
from sparsekit.kernels.trainium import emulator
from sparsekit.kernels.trainium.backend import open_backend
from tests.kernels.trainium.matrices import (
    assert_exact_product,
    integers,
    multiply,
    with_blocks,
    with_row_lengths,
)

ROW_LENGTHS = {
    "one entry": [1],
    "no entries": [0] * 5,
    "even": [5] * 3000,
    "a full gather": [32] * 256,
    "uneven, with empty rows": [0, 1, 2, 3, 0, 0, 7, 1, 2, 1] * 300 + [31],
    "split once": [33, 0, 64, 2, 65, 1024],
    "split three times": [3, 40_000, 0, 1025, 32],
}


@pytest.mark.parametrize("columns", [(), (3,), (64,)], ids=str)
@pytest.mark.parametrize("lengths", ROW_LENGTHS.values(), ids=ROW_LENGTHS)
def test_products(backend, rng, lengths, columns):
    A = with_row_lengths(rng, lengths, 257)
    assert_exact_product(backend, backend.pack(A, None, "csr"), A, integers(rng, 257, *columns))


@pytest.mark.parametrize("columns", [63, 512, 513])
@pytest.mark.parametrize("lengths", [[1] * 8191, [32, 33]], ids=["deepest", "widest"])
def test_the_largest_tiles_fit(backend, rng, lengths, columns):
    A = with_row_lengths(rng, lengths, 50)
    assert_exact_product(backend, backend.pack(A, None, "csr"), A, integers(rng, 50, columns))


@settings(max_examples=40)
@given(
    runs=st.lists(st.tuples(st.integers(0, 70), st.integers(1, 600)), min_size=1, max_size=5),
    n=st.integers(1, 600),
)
def test_any_mix_of_row_lengths(runs, n):
    rng, backend = np.random.default_rng(0), open_backend("neuron-emu", 0)
    A = with_row_lengths(rng, rng.permutation(np.repeat(*zip(*runs, strict=True))), n)
    assert_exact_product(backend, backend.pack(A, None, "csr"), A, integers(rng, n, 2))


def test_inf_and_nan_reach_only_the_rows_that_use_them(backend, rng):
    A = with_row_lengths(rng, rng.integers(0, 40, 300), 500)
    x = integers(rng, 500)
    x[[0, 250, 499]] = np.inf, np.nan, -np.inf
    assert 200 < np.isfinite(A @ x).sum() < 290
    assert_exact_product(backend, backend.pack(A, None, "csr"), A, x)


@pytest.mark.parametrize("columns", [2, 64])
def test_bfloat16_is_summed_in_float32_and_rounded_once(backend, rng, columns):
    A = with_row_lengths(rng, [3000, 5, 0, 700], 90)
    A.data, x = abs(A.data), abs(integers(rng, 90, columns))
    narrow, single = backend.pack(A, BFLOAT16, "csr"), backend.pack(A, None, "csr")
    exact = A @ x
    assert (exact.astype(BFLOAT16) != exact).any()

    got = multiply(backend, narrow, x.astype(BFLOAT16))
    np.testing.assert_array_equal(got, exact.astype(BFLOAT16), strict=True)
    np.testing.assert_array_equal(multiply(backend, narrow, x), exact, strict=True)
    np.testing.assert_array_equal(multiply(backend, single, x.astype(BFLOAT16)), exact, strict=True)


def test_small_scattered_blocks_go_to_the_csr_kernel(backend, rng):
    A = with_blocks(rng, rng.random((200, 300)) < 0.02, (3, 2))
    packed = backend.pack(A, None, "auto")
    assert packed.layout == "csr"
    assert_exact_product(backend, packed, A, integers(rng, 600))


def test_code_size_does_not_grow_with_the_entries(emulated, rng):
    sizes = []
    for rows in (10_000, 200_000):
        packed = emulated.pack(with_row_lengths(rng, [5] * rows, 100), None, "csr")
        with emulator.profile() as counts:
            multiply(emulated, packed, integers(rng, 100))
        sizes.append([core.code_size for launch in counts.records for core in launch.cores])
    assert sizes[0] == sizes[1]
