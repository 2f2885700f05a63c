"""CG across the ranks of one machine: a plain step against threads, and multigrid against one rank.

`_launch` starts this module under torchrun, with the name of the function that is each rank's part.
"""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import psutil
import scipy.sparse as sp
from numpy.typing import NDArray

import sparsekit as sk
from benchmarks.harness import Table, close_to, duration, ratio, seconds
from sparsekit import distributed
from sparsekit.distributed import _startup

_STEPS = 100
_PLAIN_CG = {"method": "cg", "preconditioner": None}


def run(side: int = 200, ranks: int | None = None, rounds: int = 3) -> None:
    ranks = ranks or min(sk.get_num_threads(), 8)
    _launch(ranks, time_a_step, side, rounds)
    multigrid_steps()
    whole_solves(ranks, rounds)


def multigrid_steps(square: int = 400, cube: int = 48, ranks: int = 16) -> None:
    _launch(ranks, count_steps, square, cube)


def whole_solves(ranks: int = 8, rounds: int = 3, unknowns: int = 4_000_000) -> None:
    _launch(ranks, time_solves, unknowns, rounds)


def _launch(ranks: int, part: Callable[..., None], *numbers: int) -> None:
    launch = f"--nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launch} --local-addr 127.0.0.1 -m benchmarks.distributed {part.__name__}"
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *command.split(), *map(str, numbers)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
    )


def poisson_rows(side: int, start: int, stop: int, axes: int = 3) -> Any:
    """Some rows of the Laplacian on a square or a cube, made without the others."""
    rows, strides = np.arange(start, stop, dtype=np.int32), side ** np.arange(axes, dtype="i")[::-1]
    inside = np.ones((len(rows), 2 * axes + 1), bool)
    for axis, stride in enumerate(strides):
        place = rows // stride % side
        inside[:, axis], inside[:, -1 - axis] = place > 0, place < side - 1
    offsets = np.r_[-strides, np.int32(0), strides[::-1]]
    values = np.broadcast_to(np.where(offsets, -1.0, 2.0 * axes), inside.shape)[inside]
    pointers = np.r_[np.int32(0), inside.sum(1).cumsum(dtype=np.int32)]
    columns = (rows[:, None] + offsets)[inside]
    return sp.csr_array((values, columns, pointers), (len(rows), side**axes))


def _own_system(side: int, axes: int, holders: int) -> tuple[Any, Any]:
    """This rank's rows and right-hand side, of a system that the first `holders` ranks share."""
    n, rank = side**axes, distributed.init().rank
    start, stop = (n * min(cut, holders) // holders for cut in (rank, rank + 1))
    return poisson_rows(side, start, stop, axes), np.random.default_rng(0).random(n)[start:stop]


def _name(side: int, axes: int) -> str:
    return f"{side}{'²³'[axes - 2]}"


def _solve(rows: Any, b: Any, **options: Any) -> Any:
    return distributed.solve(distributed.DistributedMatrix(rows), b, **options)


def count_steps(square: int, cube: int) -> None:
    """One job serves for every number of ranks, since those with no rows change no step."""
    ranks = distributed.init()
    counts = [1 << power for power in range(ranks.size.bit_length())]
    rows = [
        [_name(*grid)]
        + [_solve(*_own_system(*grid, count), preconditioner="amg").iterations for count in counts]
        for grid in [(square, 2), (cube, 3)]
    ]
    if not ranks.rank:
        table = Table("Steps of CG with multigrid, by ranks", "Poisson", *map(str, counts))
        for row in rows:
            table.add(*row)


def time_solves(unknowns: int, rounds: int) -> None:
    """One rank, all ranks, and all ranks by gloo alone, in turn. While one runs, the rest sleep."""
    ranks = distributed.init()
    alone = mock.patch.object(_startup, "_joined", [distributed.Ranks(ranks.backend, 1, None)])
    by_gloo = mock.patch.object(ranks, "_window", None)

    def turn(setting: AbstractContextManager[Any], rows: Any, b: Any) -> NDArray[Any]:
        ranks.total(0)
        with setting:
            start = time.perf_counter()
            result = None if rows is None else _solve(rows, b)
            figures = time.perf_counter() - start, 0 if result is None else result.iterations
            if result is not None:
                residual = b - distributed.DistributedMatrix(rows) @ result.x
                total = distributed.init().total
                if not total(residual @ residual) <= 1e-16 * total(b @ b):
                    raise AssertionError("a solve has missed its tolerance")
        return np.asarray(ranks.all_gather(figures).max(0))

    title = "A whole default solve from each rank's SciPy rows, with one thread to a rank"
    columns = "1 rank", "steps", f"{ranks.size} ranks", "steps", "speed-up", "by gloo", "slower by"
    table = None if ranks.rank else Table(title, "Poisson", *columns)
    for axes in 2, 3:
        side = math.ceil(unknowns ** (1 / axes))
        whole = (None, None) if ranks.rank else _own_system(side, axes, 1)
        own = _own_system(side, axes, ranks.size)
        contenders = (alone, *whole), (nullcontext(), *own), (by_gloo, *own)
        turn(*contenders[1])  # Loads the kernels.
        turns = [[turn(*contender) for contender in contenders] for _ in range(rounds)]
        (one, steps), (many, more), (slow, _) = np.median(turns, 0)
        if table:
            cells = duration(one), int(steps), duration(many), int(more), ratio(one / many)
            table.add(_name(side, axes), *cells, duration(slow), ratio(slow / many))


def time_a_step(side: int, rounds: int) -> None:
    """The two contenders take turns. While rank 0 runs alone with its threads, the others sleep."""
    ranks, n = distributed.init(), side**3
    cuts = n * ranks.rank // ranks.size, n * (ranks.rank + 1) // ranks.size
    sk.solve(poisson_rows(20, 0, 8000), np.ones(8000), **_PLAIN_CG)  # Loads the kernels.
    idle = psutil.Process().memory_info().rss
    A = distributed.DistributedMatrix(poisson_rows(side, *cuts))
    b = np.random.default_rng(ranks.rank).random(cuts[1] - cuts[0])
    limits = {"maxiter": _STEPS, "rtol": 0, "check": False}
    spread = distributed.Solver(A, **_PLAIN_CG, **limits)
    before = ranks.bytes_sent
    result = spread.solve(b)
    sent = ranks.all_gather((ranks.bytes_sent - before) / result.iterations).max()
    held = ranks.all_gather(psutil.Process().memory_info().rss - idle).max()
    whole_b, whole_x = distributed.gather(b), distributed.gather(result.x)

    def alone(call: Callable[[], Any]) -> Any:
        outcome = None
        if not ranks.rank:
            sk.set_num_threads(ranks.size)
            outcome = call()
            sk.set_num_threads(1)
        ranks.total(0)
        return outcome

    S = alone(lambda: poisson_rows(side, 0, n))
    threaded = alone(lambda: sk.Solver(S, **_PLAIN_CG, **limits))
    alone(lambda: close_to(threaded.solve(whole_b).x, 1e-8)(whole_x))
    turns = []
    for _ in range(rounds):
        one = alone(lambda: seconds(lambda: threaded.solve(whole_b)))
        time.sleep(0.1)
        turns.append((one, ranks.all_gather(seconds(lambda: spread.solve(b))).max()))
    if not ranks.rank:
        one, many = (statistics.median(times) / _STEPS for times in zip(*turns, strict=True))
        table = Table(
            f"CG on Poisson {side}³: a step, over {_STEPS} and the check of the true residual",
            *("ranks or threads", "one process", "ranks", "share of its speed"),
            *("sent by a rank", "held by a rank"),
        )
        sizes = f"{sent / 1e3:,.0f} kB", f"{held / 1e6:,.0f} MB"
        table.add(ranks.size, duration(one), duration(many), f"{one / many:.0%}", *sizes)

    result = distributed.solve(A, b, **_PLAIN_CG)
    if reference := alone(lambda: sk.solve(S, whole_b, **_PLAIN_CG)):
        print(f"\nSteps to 1e-8: {reference.iterations} alone, {result.iterations} on the ranks")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (time_a_step, count_steps, time_solves)}
    parts[sys.argv[1]](*map(int, sys.argv[2:]))
