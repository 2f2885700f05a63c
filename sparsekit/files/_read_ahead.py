"""Overlap reading with computing."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield `items`, none of which is None, while a thread makes the next one.

    The thread is never more than one item ahead, so a producer may alternate between two buffers.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="sparsekit-read") as thread:
        upcoming = thread.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, items, None)
            yield item
