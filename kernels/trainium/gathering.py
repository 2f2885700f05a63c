"""Finds out, once for each core, whether its batched gather reads indices in the order we expect.

That order is the one thing on which the kernels and the emulator could agree and both be wrong.
"""

import warnings
from contextvars import Context
from functools import cache

import numpy as np

from sparsekit.kernels.interchange import to_numpy
from sparsekit.kernels.trainium.cores import LogicalCore
from sparsekit.kernels.trainium.padded import ROW_MULTIPLE
from sparsekit.kernels.trainium.slicing import MAX_SLOTS, Pass


@cache
def gathers_in_batches(core: LogicalCore) -> bool:
    """Whether to use the batched gather. If not, the user is warned of the cost."""
    # An empty context keeps the trial out of any profile that the caller has open.
    trial = Context().run
    try:
        if trial(_gathers_correctly, core, batched=True):
            return True
        fault = "returned rows in an unexpected order"
    except Exception as error:  # The SDK's compiler and runtime have no common base class.
        fault = f"failed ({type(error).__name__}: {error})"
    if not trial(_gathers_correctly, core, batched=False):
        raise RuntimeError(
            f"indirect DMA gives wrong rows on {core.name}, so CSR products cannot be trusted "
            "there. Use layout='bsr', and report this with the output of `sparsekit doctor`"
        )
    warnings.warn(
        f"the batched gather {fault} on {core.name}. CSR products will gather one column at a "
        f"time, which is right but takes up to {MAX_SLOTS} times the DMA instructions",
        RuntimeWarning,
        stacklevel=2,
    )
    return False


def _gathers_correctly(core: LogicalCore, batched: bool) -> bool:
    """Shuffle distinct rows, in a full batch and in one whose slots do not divide 128."""
    buckets = ((1, MAX_SLOTS, 2), (1, 5, 2))
    rows = ROW_MULTIPLE * (MAX_SLOTS + 5)
    shuffle = Pass(buckets, np.random.default_rng(0).permutation(rows).astype(np.int32))
    indices = core.upload((shuffle.gather_order() if batched else shuffle.indices)[:, None])
    for columns in (1, 3):
        x = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
        got = core.launch(
            core.kernels.csr.csr_product,
            *(indices, None, core.upload(x), buckets, False, batched, "float32"),
        )
        if not np.array_equal(to_numpy(got), x[shuffle.indices]):
            return False
    return True
