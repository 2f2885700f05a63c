"""Timing contenders in turn, checking their results, and printing Markdown tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch

import sparsekit as sk

# OpenMP and BLAS workers spin after a call, and would take cores from the next contender.
_SETTLING_SECONDS = 0.15


def describe_machine() -> str:
    """Give every library the same number of threads, and say what is being measured on."""
    threads = sk.get_num_threads()
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "numba", "torch"))
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{names[0] if names else platform.machine()}, {threads} threads{gpu}; {packages}"


def race(
    contenders: Mapping[str, Callable[[], Any]],
    check: Callable[[Any], None] | None = None,
    rounds: int = 5,
    turn_seconds: float = 0.1,
    warm_up: bool = True,
) -> dict[str, float]:
    """The median seconds of each contender, after `check` has seen the result of each.

    They take turns for `rounds` rounds. A turn repeats the call for `turn_seconds`, at least once.
    Slow contenders that the caller has already run and checked can do without the `warm_up`.
    """
    for contender in contenders.values() if warm_up else ():
        result = contender()
        if check:
            check(result)
        del result
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_SETTLING_SECONDS)
            end = time.perf_counter() + turn_seconds
            turn = [seconds(contender)]
            while time.perf_counter() < end:
                turn.append(seconds(contender))
            samples[name].append(statistics.median(turn))
    return {name: statistics.median(times) for name, times in samples.items()}


def seconds(call: Callable[[], Any]) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def close_to(expected: Any, tolerance: float) -> Callable[[Any], None]:
    """A check that a result is within a relative `tolerance` of `expected`, in norm."""

    def check(result: Any) -> None:
        error = np.linalg.norm(np.asarray(result) - expected) / np.linalg.norm(expected)
        if not error <= tolerance:
            raise AssertionError(f"a result is off by {error:.1e}, more than {tolerance:.0e}")

    return check


class Table:
    """A Markdown table that is printed row by row, as the measurements come."""

    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n## {title}\n")
        self.add(*columns)
        print("|---" * len(columns) + "|")

    def add(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def duration(time_taken: float) -> str:
    """Three significant digits, in a unit that suits."""
    unit, scale = (
        ("s", 1) if time_taken >= 1 else ("ms", 1e3) if time_taken >= 1e-3 else ("µs", 1e6)
    )
    return f"{float(f'{time_taken * scale:.3g}'):g} {unit}"


def ratio(*factors: float) -> str:
    """A speed-up, or the geometric mean of several."""
    return f"{statistics.geometric_mean(factors):.2f}×"


def means(rows: Iterable[Iterable[float]]) -> list[str]:
    """The geometric mean of each column of speed-ups."""
    return [ratio(*column) for column in zip(*rows, strict=True)]
