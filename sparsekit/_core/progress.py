"""A progress bar for work that may take long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(
    title: str, total: int, unit: str, wanted: bool | None, *, leave: bool = True
) -> Iterator[Callable[[int], Any]]:
    """Yield the function that advances it. By default, only someone who is watching gets one."""
    is_watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    # Even a disabled bar starts a thread, and fixes multiprocessing's start method.
    if not total or not (is_watched if wanted is None else wanted):
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    delay = 0 if wanted else 1
    with tqdm(None, title, total, leave, unit=f" {unit}", unit_scale=True, delay=delay) as bar:
        yield bar.update
