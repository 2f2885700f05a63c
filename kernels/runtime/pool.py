"""The thread pool: how many threads there are, their life cycle, and launching a kernel on them.

Numba's own threading layers abort in a forked child (GNU OpenMP) or under several Python threads
(workqueue), so kernels are serial functions of a task number, and `team` spreads the tasks.
"""

import atexit
import ctypes
import operator
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, Concatenate, Final, ParamSpec

import numpy as np
import threadpoolctl
from numba import types

from . import team
from .jit import compiled
from .numba_internals import HAS_NATIVE_CALLS, c_address, compiler_lock

TASK_SIZE: Final = 1 << 14
"""The least work worth a task, counted in stored entries or vector elements: some 10 µs."""

_FEWEST_TASKS: Final = 4
_MOST_TASKS: Final = 256
_ALONE: Final = (0, 0, 1)
_Rest = ParamSpec("_Rest")

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(
    ("PyThread_release_lock", ctypes.pythonapi)
)
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


def get_num_threads() -> int:
    """Return how many threads the CPU kernels use.

    Unless `set_num_threads` or threadpoolctl has fixed it, that is `SPARSEKIT_NUM_THREADS`, or else
    the number of CPUs that this process may run on, capped by `OMP_NUM_THREADS`.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.get_num_threads() >= 1
    True
    """
    return _pool.requested or _default_threads()


def _default_threads() -> int:
    if setting := os.environ.get("SPARSEKIT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"SPARSEKIT_NUM_THREADS is {setting!r}; expected a positive integer")
        return int(setting)
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    # Job schedulers and joblib set this to keep their workers from oversubscribing the machine.
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(cap)) if cap.isdecimal() and int(cap) > 0 else cpus


def set_num_threads(count: int | None) -> None:
    """Set how many threads the CPU kernels use, for the whole process.

    Parameters
    ----------
    count : int or None
        At least 1, or None for the default that `get_num_threads` describes.

    Examples
    --------
    >>> import sparsekit as sk
    >>> sk.set_num_threads(1)
    >>> sk.get_num_threads()
    1
    >>> sk.set_num_threads(None)
    """
    if count is not None and (count := operator.index(count)) < 1:
        raise ValueError(f"count is {count}; expected at least 1 thread, or None for the default")
    _pool.requested = count
    _pool.stop()


def task_count(work: int) -> int:
    """How many tasks to cut `work` into. The thread count plays no part, so sums never vary."""
    tasks = work // TASK_SIZE
    return 1 if tasks < _FEWEST_TASKS else min(tasks, _MOST_TASKS)


def parallel(
    function: Callable[Concatenate[team.Work, _Rest], None],
) -> Callable[Concatenate[int, _Rest], None]:
    """Compile a kernel that opens with `task, tasks = fork(work)`. Call it with `tasks` for `work`.

    The call raises `IndexError` if any task raised.
    """
    kernel: Callable[..., None] = compiled(function)

    def launch(tasks: int, /, *arguments: Any) -> None:
        if tasks == 1:
            kernel(_ALONE, *arguments)
        elif not HAS_NATIVE_CALLS:
            _run_from_python(kernel, tasks, arguments)
        else:
            # This reference keeps the team's memory, should another thread stop it meanwhile.
            workers = _pool.workers or _pool.start()
            kernel((workers.address, -1, tasks), *arguments)

    return launch  # type: ignore[return-value]  # Kernels take no keywords.


def _run_from_python(kernel: Callable[..., None], tasks: int, arguments: tuple[Any, ...]) -> None:
    """The public way, which costs a call from Python for each task."""

    def run(share: int) -> None:
        for task in range(share * tasks // width, (share + 1) * tasks // width):
            kernel((0, task, tasks), *arguments)

    width = get_num_threads()
    shares = [_executor(width, os.getpid()).submit(run, share) for share in range(width)]
    wait(shares)
    for share in shares:
        share.result()


@lru_cache(1)
def _executor(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked child needs its own. The threads of one that is dropped end by themselves."""
    return ThreadPoolExecutor(threads, "sparsekit")


class _Workers:
    """The threads of a team, and the words and locks that they share with the caller."""

    def __init__(self, count: int) -> None:
        self._words = words = np.zeros((team.SEATS + count * team.LINE) // 8, np.int64)
        self.address = words.ctypes.data
        entry = c_address(team.dispatch, (types.int64,) * 4)
        words[team.DISPATCH // 8], words[team.THREADS // 8] = entry, count
        self._alarms = [_new_lock() for _ in range(count)]
        for seat, alarm in enumerate(self._alarms):
            words[(team.SEATS + seat * team.LINE + team.ALARM) // 8] = alarm
            _take_lock(alarm, 0)
        team.serve.compile((types.int64, types.int64))  # type: ignore[attr-defined]
        self._threads: list[threading.Thread] = []
        try:
            for seat in range(1, count):
                thread = threading.Thread(
                    target=self._serve, args=(seat,), name=f"sparsekit-{seat}", daemon=True
                )
                thread.start()
                self._threads.append(thread)
        except RuntimeError:  # No more threads are allowed; the others take the empty seats.
            pass
        except BaseException:  # After Ctrl-C, nothing else could reach the threads that have begun.
            self.stop()
            raise

    def stop(self) -> None:
        """End the threads. A kernel that is under way finishes its tasks without them."""
        self._words[team.STOP // 8] = 1
        for alarm in self._alarms[1:]:
            _release_lock(alarm)
        # Each thread refers to this object, so the locks outlive it even if Ctrl-C ends the wait.
        for alarm in self._alarms:
            weakref.finalize(self, _free_lock, alarm).atexit = False
        while self._threads:
            self._threads.pop().join()

    def _serve(self, seat: int) -> None:
        team.serve(self.address, seat)


class _Pool:
    """The process's one team of workers, started by the first kernel that is large enough."""

    def __init__(self) -> None:
        self.requested: int | None = None
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it inherits none of the threads."""
        self.workers: _Workers | None = None
        self._guard = threading.Lock()

    def start(self) -> _Workers:
        with self._guard:
            self.workers = self.workers or _Workers(get_num_threads())
            return self.workers

    def stop(self) -> None:
        with self._guard:
            workers, self.workers = self.workers, None
            if workers:
                workers.stop()


class _Controller(threadpoolctl.LibController):  # type: ignore[misc]
    """The pool as threadpoolctl sees it. That goes by loaded libraries, so llvmlite's stands in."""

    user_api = internal_api = "sparsekit"
    filename_prefixes = "libllvmlite", "llvmlite"

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, count: int) -> None:
        # The end of any limit, even on BLAS alone, sets every pool to the number that it had.
        if count != get_num_threads():
            set_num_threads(None if count < 1 or count == _default_threads() else count)

    def get_version(self) -> None:
        return None


_pool = _Pool()
threadpoolctl.register(_Controller)
# Workers run compiled code, which the interpreter frees as it exits.
atexit.register(_pool.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)
if hasattr(os, "register_at_fork") and compiler_lock is not None:
    # A child forked while another thread compiles would inherit Numba's lock held for ever.
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )
