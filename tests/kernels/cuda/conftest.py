"""On a GPU these tests add the remaining types, the graphs and the largest shapes.

To check memory accesses there, let the sanitizer see where each tensor ends:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer pytest tests/kernels/cuda/test_products.py
"""

import pytest

import tests.helpers  # noqa: F401  It chooses between a GPU and the interpreter before Triton loads.

pytest.importorskip("triton")
