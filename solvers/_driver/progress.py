"""Where a solve stands, and a bar that fills as its residual falls towards the tolerance."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._rows import Rows


class Progress(NamedTuple):
    """A solve after a step. Residuals are estimates, of the worst column, over ‖b‖."""

    steps: int
    residual: float
    preconditioned_residual: float
    iterate: Callable[[], Rows]
    """Forms a copy of `x`, at the cost of a pass over it."""


@contextmanager
def progress_bar(rtol: float) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that takes the iteration count and the relative residual."""
    from tqdm.auto import tqdm

    digits = -math.log10(min(max(rtol, 1e-16), 0.1))
    layout = "solving {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with tqdm(total=digits, bar_format=layout, miniters=0) as bar:

        def show(iterations: int, residual: float) -> None:
            bar.set_postfix_str(f"iteration {iterations}, residual {residual:.1e}", refresh=False)
            if residual < 1:
                bar.n = max(bar.n, min(digits, -math.log10(max(residual, 1e-300))))
            bar.update(0)

        yield show
