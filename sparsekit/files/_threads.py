"""Overlap reading with computing."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from threading import Event
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """As `map`, on `threads` threads. It is at most `ahead` items past the one in use."""
    pool, results = ThreadPoolExecutor(threads, "sparsekit-read"), deque[Future[Result]]()
    try:
        for item in items:
            results.append(pool.submit(function, item))
            if len(results) > ahead:
                yield results.popleft().result()
        while results:
            yield results.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(
    work: Callable[[int], None], items: range, threads: int, stopped: Event | None = None
) -> None:
    """Threads of their own do this, since the kernels' pool may be multiplying meanwhile.

    An error or Ctrl-C sets `stopped`, after which no item is begun.
    """
    remaining, stop = iter(items), stopped or Event()

    def drain() -> None:
        try:
            for item in takewhile(lambda _: not stop.is_set(), remaining):
                work(item)
        except BaseException:
            stop.set()
            raise

    with ThreadPoolExecutor(max(1, threads), thread_name_prefix="sparsekit-read") as pool:
        try:
            helpers = [pool.submit(drain) for _ in range(min(threads, len(items)) - 1)]
            drain()
            for helper in helpers:
                helper.result()
        finally:
            stop.set()
