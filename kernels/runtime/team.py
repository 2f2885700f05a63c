"""The native half of the thread pool: handing a kernel's tasks to threads without the GIL.

A team is a block of 64-bit words. The caller publishes a job there and gives each thread an even
share of its tasks. A thread claims tasks from its own share, which keeps data in its cache from
one kernel to the next, and then from the others', so a thread that is slow to wake holds up nobody.

A thread reads the job only after it has claimed a task, and the caller returns only when every
task is done. That is what lets the job's arguments live on the caller's stack.
"""

import platform
from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from .emit import I32, I64, Emitter, Kind, Typed, operation
from .jit import Pointer, compiled, inlined, intrinsic
from .numba_internals import HAS_NATIVE_CALLS, call_for_task, leave_kernel

# Byte offsets. Words that different threads write lie LINE bytes apart.
LINE = 128
DISPATCH, THREADS, STOP = 0, 8, 16
BUSY = LINE
EPOCH, FUNCTION, ARGUMENTS, WIDTH = range(2 * LINE, 2 * LINE + 32, 8)
DONE, FAILED = 3 * LINE, 3 * LINE + 8
# Then comes one seat of LINE bytes for each thread, the caller's first.
SEATS = 4 * LINE
UNCLAIMED, END, ASLEEP, ALARM = range(0, 32, 8)

Work: TypeAlias = tuple[int, int, int]
"""A parallel kernel's first argument: the team, a task, and the number of tasks."""

# About 0.1 ms: long enough to bridge the Python between two kernels of a solver.
_SPINS = 4096
_NAP_MICROSECONDS = 50

_TASK = ir.FunctionType(I64, [I64, I64])
_DISPATCH = ir.FunctionType(I64, [I64] * 4)

# CPython's locks work on every platform and need no GIL.
_acquire = types.ExternalFunction(
    "PyThread_acquire_lock_timed", types.intc(types.intp, types.int64, types.intc)
)
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


@intrinsic
def fork(typing: object, work: Any) -> Any:
    """Open a parallel kernel: the rest of it runs once for each task, given `(task, tasks)`.

    `work` is the kernel's first argument, `(team, task, tasks)`. Python passes a negative task,
    on which the kernel hands itself to the team and returns. Re-entering one function, where a
    launcher and a body would be two, halves the time spent compiling.
    """

    def generate(
        context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]
    ) -> Any:
        e = Emitter(context, builder)
        team, task, tasks = e.members(arguments[0])
        if HAS_NATIVE_CALLS:
            with builder.if_then(builder.icmp_signed("<", task, I64(0))):
                job = _entry(builder.function), e.variable(e.struct(builder.function.args))
                dispatch = builder.load(builder.inttoptr(team, I64.as_pointer()))
                failed = builder.call(
                    builder.inttoptr(dispatch, _DISPATCH.as_pointer()),
                    [team, *(builder.ptrtoint(address, I64) for address in job), tasks],
                )
                leave_kernel(context, builder, builder.icmp_signed("!=", failed, I64(0)))
        return context.make_tuple(builder, signature.return_type, [task, tasks])

    return types.UniTuple(types.int64, 2)(work), generate


def _entry(kernel: ir.Function) -> Any:
    """A C function `(saved arguments, task) -> failed` that calls `kernel` for one task."""
    entry = ir.Function(kernel.module, _TASK, name=f"{kernel.name}.task")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    layout = ir.LiteralStructType([argument.type for argument in kernel.args])
    saved = builder.load(builder.inttoptr(entry.args[0], layout.as_pointer()))
    failed = call_for_task(builder, kernel, Emitter(None, builder).members(saved), entry.args[1])
    builder.ret(builder.zext(failed, I64))
    return entry


def _word(e: Emitter, address: Any) -> Any:
    return e.builder.inttoptr(e.index(address), I64.as_pointer())


@operation(lambda address, value: types.int64)
def _add(e: Emitter, kind: Kind, address: Typed, value: Typed) -> Any:
    return e.builder.atomic_rmw("add", _word(e, address), e.index(value), "seq_cst")


@operation(lambda address, value: types.int64)
def _swap(e: Emitter, kind: Kind, address: Typed, value: Typed) -> Any:
    return e.builder.atomic_rmw("xchg", _word(e, address), e.index(value), "seq_cst")


@operation(lambda address: types.int64)
def _read(e: Emitter, kind: Kind, address: Typed) -> Any:
    return e.builder.load_atomic(_word(e, address), "seq_cst", 8)


@operation(lambda function, saved, task: types.int64)
def _call(e: Emitter, kind: Kind, function: Typed, saved: Typed, task: Typed) -> Any:
    entry = e.builder.inttoptr(e.index(function), _TASK.as_pointer())
    return e.builder.call(entry, [e.index(saved), e.index(task)])


@operation(lambda: types.void)
def _pause(e: Emitter, kind: Kind) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        e.call("llvm.x86.sse2.pause", ir.VoidType())
    elif platform.machine().lower() in ("aarch64", "arm64"):
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(15))


@inlined
def _take_part(team: int, me: int) -> None:
    """Wake two more threads, then run tasks until none is left unclaimed."""
    width = _read(team + WIDTH)
    for child in range(2 * me + 1, min(2 * me + 3, width)):
        seat = team + SEATS + child * LINE
        if _read(seat + ASLEEP) and _swap(seat + ASLEEP, 0):
            _release(_read(seat + ALARM))
    done = 0
    for turn in range(width):
        seat = team + SEATS + (me + turn) % width * LINE
        while _read(seat + UNCLAIMED) > 0:
            left = _add(seat + UNCLAIMED, -1)
            if left > 0:
                task = _read(seat + END) - left
                if _call(_read(team + FUNCTION), _read(team + ARGUMENTS), task):
                    _swap(team + FAILED, 1)
                done += 1
    if done:
        _add(team + DONE, done)


def _dispatch(team: int, function: int, saved: int, tasks: int) -> Any:
    """Run all the tasks of a job, and return nonzero if one of them raised."""
    failed = 0
    if _swap(team + BUSY, 1):
        # Another Python thread has the team. The tasks are the same, so the result is too.
        for task in range(tasks):
            failed |= _call(function, saved, task)
        return failed
    width = min(tasks, _read(team + THREADS))
    _swap(team + FUNCTION, function)
    _swap(team + ARGUMENTS, saved)
    _swap(team + WIDTH, width)
    _swap(team + DONE, 0)
    for thread in range(width):
        seat, end = team + SEATS + thread * LINE, (thread + 1) * tasks // width
        _swap(seat + END, end)
        _swap(seat + UNCLAIMED, end - thread * tasks // width)
    _add(team + EPOCH, 1)
    _take_part(team, 0)
    spins = 0
    while _read(team + DONE) < tasks:
        _pause()
        spins += 1
        if spins > _SPINS:  # The last task's thread may be waiting for this very core.
            _acquire(_read(team + SEATS + ALARM), _NAP_MICROSECONDS, 0)
    failed = _swap(team + FAILED, 0)
    _swap(team + BUSY, 0)
    return failed


dispatch = compiled(_dispatch, c_callable=True)


@compiled
def serve(team: int, me: int) -> None:
    """A worker's life: spin briefly for the next job, then sleep on its alarm, until STOP."""
    seat = team + SEATS + me * LINE
    seen = spins = 0
    while not _read(team + STOP):
        epoch = _read(team + EPOCH)
        if epoch != seen:
            seen = epoch
            if me < _read(team + WIDTH):
                _take_part(team, me)
                spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        else:
            # Whoever clears ASLEEP owes the alarm a release, unless it is this thread itself.
            _swap(seat + ASLEEP, 1)
            if _read(team + EPOCH) == seen or not _swap(seat + ASLEEP, 0):
                _acquire(_read(seat + ALARM), -1, 0)
            spins = 0


@operation(lambda flags, at, value: types.void)
def publish(e: Emitter, kind: Kind, flags: Typed, at: Typed, value: Typed) -> None:
    """Set an int64 flag, so that a thread which sees it also sees all that this one has written."""
    e.builder.store_atomic(e.index(value), e.address(flags, at), "release", 8)


@operation(lambda flags, at: types.int64)
def _observe(e: Emitter, kind: Kind, flags: Typed, at: Typed) -> Any:
    return e.builder.load_atomic(e.address(flags, at), "acquire", 8)


@inlined
def wait_for(work: Work, flags: Pointer, at: int, value: int) -> None:
    """Return once `flags[at] >= value`. `work` is the kernel's first argument.

    Work must be claimed in an order in which nothing waits for what comes later. Then whatever is
    awaited is already running, however few threads have turned up.
    """
    spins = 0
    while _observe(flags, at) < value:
        _pause()
        spins += 1
        if spins > _SPINS:  # The awaited thread may be waiting for this very core.
            alarm = _read(work[0] + SEATS + ALARM)
            _acquire(alarm, _NAP_MICROSECONDS, 0)
