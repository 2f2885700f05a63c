"""The direct solver and the default call against PARDISO, on the engineering systems."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import sparsekit as sk
from benchmarks import engineering, mkl, pardiso
from benchmarks.harness import Table, close_to, duration, means, race, ratio, seconds

_LARGER = (engineering.navier_stokes2d, 190), (engineering.plate, 300)
_FIRST_SOLVE = """
import time, sparsekit as sk
from benchmarks import engineering
A, b = engineering.load(engineering.{})
start = time.perf_counter()
sk.solve(A, b, method="direct")
print(time.perf_counter() - start)
"""


def run() -> None:
    if mkl.library():
        whole_calls()
        kept_solvers()
    else:
        print("\nSkipping PARDISO: pip install mkl")
    scaling()
    first_solves()


def whole_calls() -> None:
    table = Table(
        "From a SciPy matrix to x. Memory is the peak that a direct solve adds to the process",
        *("System", "Unknowns", "PARDISO", '`method="direct"`', "Speed-up", "Default", "Speed-up"),
        *("PARDISO's MB", "Our MB", "Share"),
    )
    rows = [_whole_call(table, family) for family in engineering.SYSTEMS]
    direct, default, memory = means(rows)
    table.add("geometric mean", "", "", "", direct, "", default, "", "", memory)
    for family, n in _LARGER:
        _whole_call(table, family, n)


def _whole_call(table: Table, family: Any, *size: int) -> tuple[float, float, float]:
    A, b = engineering.load(family, *size)
    calls = {
        "peer": partial(pardiso.solve, A, b, engineering.SYSTEMS[family]),
        "direct": partial(sk.solve, A, b, method="direct"),
        "default": partial(sk.solve, A, b),
    }
    expected, theirs = _with_peak_bytes(calls["peer"])
    check = close_to(expected, 1e-5)
    check(calls["default"]())
    check(calls["direct"]())
    _, ours = _with_peak_bytes(calls["direct"])
    peer, direct, default = race(calls, None, _rounds(theirs), 0, warm_up=False).values()
    table.add(
        *(family.__name__ + "".join(f"({n})" for n in size), f"{len(b):,}", duration(peer)),
        *(duration(direct), ratio(peer / direct), duration(default), ratio(peer / default)),
        *(f"{theirs / 1e6:,.0f}", f"{ours / 1e6:,.0f}", ratio(ours / theirs)),
    )
    return peer / direct, peer / default, ours / theirs


def kept_solvers() -> None:
    table = Table(
        "A kept Solver, which also checks each answer: new values and a solve, then a solve alone",
        *("System", "PARDISO", "New values", "Speed-up", "PARDISO", "A solve", "Speed-up"),
    )
    refactoring, solving = means([_kept_solver(table, family) for family in engineering.SYSTEMS])
    table.add("geometric mean", "", "", refactoring, "", "", solving)


def _kept_solver(table: Table, family: Any) -> tuple[float, float]:
    A, b = engineering.load(family)
    peer, ours = pardiso.Pardiso(A, engineering.SYSTEMS[family]), sk.Solver(A, method="direct")
    solves = {"peer": partial(peer.solve, b), "ours": partial(ours.solve, b)}
    their_solve, our_solve = race(solves, close_to(peer.solve(b), 1e-5), 3).values()
    matrices = cycle([2 * A, A])
    renewals = {
        "peer": lambda: (peer.refactor(), peer.solve(b)),
        "ours": lambda: (ours.update(next(matrices)), ours.solve(b)),
    }
    theirs, mine = race(renewals, None, _rounds(peer.peak_bytes), 0, warm_up=False).values()
    table.add(
        *(family.__name__, duration(theirs), duration(mine), ratio(theirs / mine)),
        *(duration(their_solve), duration(our_solve), ratio(their_solve / our_solve)),
    )
    return theirs / mine, their_solve / our_solve


def scaling() -> None:
    from sparsekit.solvers._direct import analyse

    most = sk.get_num_threads()
    counts = sorted({min(2**k, most) for k in range(most.bit_length() + 1)})
    table = Table("Factoring alone, on so many threads", "System", *map(str, counts), "Speed-up")
    for family in engineering.elasticity3d, engineering.elasticity2d:
        A, times = engineering.load(family).A, []
        factor = partial(analyse(A).factor, A)
        for count in counts:
            sk.set_num_threads(count)
            times.append(min(seconds(factor) for _ in range(3)))
        sk.set_num_threads(None)
        table.add(family.__name__, *map(duration, times), ratio(times[0] / times[-1]))


def first_solves() -> None:
    table = Table("The first direct solve ever, with an empty cache of kernels", "System", "Time")
    for name in "elasticity2d", "kkt_interior_point", "helmholtz2d":
        with tempfile.TemporaryDirectory() as empty:
            command = sys.executable, "-c", _FIRST_SOLVE.format(name)
            printed = subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": empty})
        table.add(name, duration(float(printed)))


def _rounds(nbytes: int) -> int:
    """Large factors take seconds, and their times vary little."""
    return 3 if nbytes < 3e8 else 1


def _with_peak_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result of a call, and by how much it raises the resident memory. It needs Linux."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    mkl.library().MKL_Free_Buffers()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = peak()
    return call(), peak() - before
