"""What several test modules run on the ranks. Each is given the whole, and takes its own rows."""

import numpy as np

from sparsekit import distributed
from sparsekit.distributed import init
from tests.helpers import relative_residual


def spread(S, cuts=None):
    ranks = init()
    cuts = cuts or np.linspace(0, S.shape[0], ranks.size + 1).astype(int)
    return distributed.DistributedMatrix(S[cuts[ranks.rank] : cuts[ranks.rank + 1]])


def as_if_on_several_machines():
    """Leave shared memory, so that sums go by gloo."""
    init()._window = None


def solve(S, b, cuts=None, x0=None, **options):
    A = spread(S, cuts)
    return distributed.solve(A, b[A.rows], x0=None if x0 is None else x0[A.rows], **options)


def agreed(results, S, b):
    """Rank 0's result and the whole `x`, once all are seen to give the one true verdict."""
    first, x = results[0], np.concatenate([result.x for result in results])
    for result in results:
        assert result.message == first.message
        np.testing.assert_equal(result.history, first.history)
        np.testing.assert_equal(result.residual, first.residual)
    # Even at the rounding level, since the rows are summed in SciPy's order.
    np.testing.assert_allclose(first.residual, relative_residual(S, x, b), rtol=1e-6)
    tolerance = 1e-5 if np.finfo(x.dtype).bits == 32 else 1e-8
    assert np.all(np.where(first.converged, first.residual, 0) <= tolerance)
    return first, x
