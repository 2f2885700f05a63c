import pytest

import tests.helpers  # noqa: F401  It chooses between a GPU and the interpreter before Triton loads.

pytest.importorskip("triton")
