"""Joining the job that a launcher started, and choosing this rank's device."""

import atexit
import math
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Final

import numpy as np
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from sparsekit.kernels import get_backend
from sparsekit.kernels.optional import RankBackend

from .._core.launchers import Task, launched_task
from ._ranks import RankError, Ranks

_DEFAULT_TIMEOUT: Final = 300.0

_joined: list[Ranks] = []


def init(device: object = None, *, timeout: float | None = None) -> Ranks:
    """Join the other ranks. A program that does not call this gets its defaults at first use.

    It starts torch's default process group, unless the program has done so already. The job
    is that of ``torchrun``, ``srun`` or ``mpirun``; without one, this process is the only rank. A
    later call returns the same ranks.

    Parameters
    ----------
    device : str, optional
        Where this rank iterates, by default the CPU. A kind alone, such as ``"cuda"``, deals out
        the machine's devices by the launcher's local rank, or else means the current device. If
        any two ranks share a device, all talk through the host.
    timeout : float, optional
        The seconds, by default 300, that a rank waits for another before it raises `RankError`. It
        must cover the difference between the ranks' longest steps, such as reading the file.

    Returns
    -------
    Ranks

    Raises
    ------
    RankError
        If the ranks do not all join in time.
    RuntimeError
        If they have already started with another device or timeout, or if the launcher has started
        several tasks and ``MASTER_ADDR`` and ``MASTER_PORT`` do not say where they meet.

    Examples
    --------
    >>> from sparsekit import distributed
    >>> ranks = distributed.init()
    >>> ranks.rank, ranks.size, ranks.device
    (0, 1, 'cpu')
    """
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout is {timeout!r}; expected a positive number of seconds")
    backend = None if device is None else _own_backend(device)
    if not _joined:
        _joined.append(_join(backend or _own_backend("cpu"), timeout or _DEFAULT_TIMEOUT))
    (ranks,) = _joined
    if backend not in (None, ranks.backend) or timeout not in (None, ranks.timeout):
        raise RuntimeError(
            f"the ranks have already started, with device={ranks.device!r} and "
            f"timeout={ranks.timeout:g}; call init once, before anything else here"
        )
    return ranks


def _own_backend(device: object) -> RankBackend:
    backend, task = get_backend(device).require(RankBackend), launched_task()
    if ":" in str(device) or task is None or task.local_rank is None:
        return backend
    names = backend.siblings()
    return get_backend(names[task.local_rank % len(names)]).require(RankBackend)


def _join(backend: RankBackend, timeout: float) -> Ranks:
    task, limit = launched_task(), timedelta(seconds=timeout)
    if dist.is_initialized():
        if task and task.is_on_one_machine and task.size == dist.get_world_size():
            _keep_to_loopback()
    else:
        has_address = all(map(os.environ.get, ("MASTER_ADDR", "MASTER_PORT")))
        if task is None or (task.size == 1 and not has_address):
            return Ranks(backend, timeout, None)
        if not has_address:
            raise RuntimeError(
                f"{task.launcher} has started {task.size} tasks, which do not know where to meet. "
                "Give all of them MASTER_ADDR, the host of task 0, and MASTER_PORT, a free port on "
                "it. For each to solve alone, set RANK=0 and WORLD_SIZE=1"
            )
        with _joining(timeout):
            _start_default_group(task, backend, limit)
    # Groups of our own have our timeout, and can be closed without harm to the program's.
    with _joining(timeout), _batch_scheduling():
        ranks = Ranks(backend, timeout, dist.new_group(timeout=limit, backend="gloo"))
    atexit.register(ranks.close)
    is_offered = bool(backend.collectives and backend.collectives in dist.get_backend_config())
    with ranks.together() as agree:
        agree(device=backend.name.partition(":")[0], whether_devices_talk_directly=is_offered)
    if is_offered:
        uuids = ranks.all_gather(np.array(backend.uuid or "", "S64"))
        if _are_distinct(uuids.tolist()):
            with _joining(timeout):
                ranks.device_group = dist.new_group(timeout=limit, backend=backend.collectives)
    return ranks


def _start_default_group(task: Task, backend: RankBackend, limit: timedelta) -> None:
    """The ranks first compare their devices, since NCCL refuses two ranks on one."""
    if task.is_on_one_machine:
        _keep_to_loopback()
    backend.make_current()
    store = _open_store(task, limit)
    store.set_timeout(limit)
    # torchrun's store outlives ranks that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"sparsekit/{attempt}", store)  # type: ignore[attr-defined]
    store.set(f"device/{task.rank}", f"{backend.collectives or 'gloo'} {backend.uuid or ''}")
    devices = store.multi_get([f"device/{rank}" for rank in range(task.size)])
    transports, uuids = zip(*(device.decode().split(" ", 1) for device in devices), strict=True)
    transport = transports[0] if len(set(transports)) == 1 and _are_distinct(uuids) else "gloo"
    dist.init_process_group(
        transport, store=store, rank=task.rank, world_size=task.size, timeout=limit
    )
    atexit.register(_stop_default_group)


def _open_store(task: Task, limit: timedelta) -> Any:
    """Where the ranks meet. Left to torch, it listens on every network, whatever its address."""
    if not task.is_on_one_machine or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return next(rendezvous("env://", task.rank, task.size, timeout=limit))[0]
    # A task on its own takes any port, since others may have been given the same.
    host, port = "127.0.0.1", int(os.environ["MASTER_PORT"]) if task.size > 1 else 0
    connect = partial(TCPStore, host, world_size=task.size, timeout=limit, multi_tenant=True)
    if task.rank:
        return connect(port)
    listener = socket.create_server((host, port))
    return connect(listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())


def _are_distinct(uuids: Iterable[Any]) -> bool:
    """Whether no two ranks share a device. One without a UUID cannot be shared."""
    known = list(filter(None, uuids))
    return len(set(known)) == len(known)


@contextmanager
def _joining(timeout: float) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise RankError(
            f"the ranks did not all join within {timeout:g} s ({str(error).splitlines()[0]}). See "
            "the others' output, and check the rendezvous address and GLOO_SOCKET_IFNAME"
        ) from error


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Keep the threads that start in the block from preempting others as they wake, on Linux.

    With no core to spare, gloo's listener would preempt the thread that is sending, and then spin
    on that thread's lock for a whole time slice.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _keep_to_loopback() -> None:
    """Gloo and NCCL then listen to no network, and need no host name that resolves."""
    with suppress(OSError):
        for name in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _stop_default_group() -> None:
    """A group whose threads are still running when the interpreter exits aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
