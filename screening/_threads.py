"""How many threads chemistry may use, and spreading work that calls BLAS over them."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from sparsekit.files._threads import Item, Result, map_ahead
from sparsekit.kernels.runtime.pool import get_num_threads


def thread_count() -> int:
    """sparsekit's number of threads, or PySCF's `lib.num_threads()` if that is lower."""
    ours, lib = get_num_threads(), sys.modules.get("pyscf.lib")
    return min(ours, int(lib.num_threads())) if lib and _has_openmp(lib) else ours


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`map` on so many threads. At most twice as many results exist at a time."""
    if threads == 1:
        return map(function, items)
    return map_ahead(function, items, threads, 2 * threads - 1)


@cache
def _has_openmp(lib: Any) -> bool:
    """A PySCF built without it always reports one thread, which is nobody's wish."""
    with warnings.catch_warnings(action="ignore"):
        return bool(lib.num_threads(lib.num_threads()))
