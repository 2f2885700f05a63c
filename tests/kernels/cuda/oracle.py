"""Tensors where the CUDA back end keeps them, and products checked element by element."""

import numpy as np
import pytest
import torch

from tests.helpers import HAS_GPU, draw

DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


def types(*quick):
    """Every type on a GPU. The interpreter is slow, and gets the `quick` ones."""
    every = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
    dtypes = [getattr(torch, name) for name in (every if HAS_GPU else quick)]
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype)[6:])


def tensor(rng, shape, dtype):
    values = draw(rng, shape, np.complex128 if dtype.is_complex else np.float64)
    return torch.from_numpy(values).to(DEVICE, dtype)


def exact(values):
    return values.to(torch.promote_types(values.dtype, torch.float64)).numpy(force=True)


def assert_rounded(result, expected, sizes):
    """Within the rounding of a sum in float32 or wider, and one rounding to the result's type."""
    eps, tiny = torch.finfo(result.dtype).eps, torch.finfo(result.dtype).tiny
    allowed = 16 * min(eps, 2.0**-23) * sizes + eps * (np.abs(expected) + tiny)
    assert result.shape == expected.shape
    assert np.all(np.abs(exact(result) - expected) <= allowed)


def assert_product(result, matrix, values, dense):
    """`result` is the product of `dense` with the pattern of `matrix` holding `values`."""
    data, operand = exact(values), exact(dense)
    expected = matrix._with_data(data) @ operand
    assert_rounded(result, expected, matrix._with_data(np.abs(data)) @ np.abs(operand))
