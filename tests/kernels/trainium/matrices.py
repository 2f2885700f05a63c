"""Test matrices. Their values are small integers, so every right product is exact in float32."""

import numpy as np
import scipy.sparse

from tests import helpers


def integers(rng, *shape):
    """Never zero, so that no dropped term goes unseen."""
    return rng.choice(np.array([-3, -2, -1, 1, 2, 3], np.float32), shape)


def with_row_lengths(rng, lengths, columns):
    """Indices are unsorted and may repeat."""
    matrix = helpers.with_row_lengths(rng, lengths, columns)
    return matrix._with_data(integers(rng, matrix.nnz))


def with_blocks(rng, layout, blocksize=(128, 128)):
    """A block wherever `layout` is true."""
    pattern = scipy.sparse.csr_array(np.asarray(layout, bool))
    data = integers(rng, pattern.nnz, *blocksize)
    shape = tuple(np.multiply(pattern.shape, blocksize))
    return scipy.sparse.bsr_array((data, pattern.indices, pattern.indptr), shape)


def multiply(backend, packed, x, **options):
    return backend.to_host(packed.multiply(backend.to_device(x), **options))


def assert_exact_product(backend, packed, A, x, **options):
    np.testing.assert_array_equal(multiply(backend, packed, x, **options), A @ x, strict=True)
