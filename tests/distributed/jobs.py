"""Real ranks on loopback, which stay alive to run one function after another.

A function is sent by name and called on every rank, so it must stand at the top of a test module.
"""

import importlib
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import warnings
from unittest import mock

from tests.helpers import ROOT

# For a loaded machine that has every kernel still to compile. Nothing that passes waits this long.
PATIENCE = 300
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
ENVIRONMENT |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}


def forking():
    """A context that forks from a process which has done the imports, since those take seconds."""
    multiprocessing.set_forkserver_preload(["tests.distributed.preload"])
    with mock.patch.dict(os.environ, ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class Job:
    """`size` processes, which meet through a file in `folder` and so need no port or host name."""

    def __init__(self, size, folder, device="cpu", timeout=PATIENCE, transport="gloo"):
        self.size, self.processes, self._pipes = size, [], []
        for rank in range(size):
            ours, theirs = multiprocessing.Pipe()
            settings = theirs, rank, size, folder / "store", device, timeout, transport
            self.processes.append(forking().Process(target=_serve, args=settings))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def outcomes(self, function, *arguments, on=None, **named):
        """What `function` returned or raised on each rank, or `EOFError` where the rank died."""
        pipes = [self._pipes[rank] for rank in on or range(self.size)]
        module = os.path.relpath(function.__code__.co_filename, ROOT)[:-3].replace(os.sep, ".")
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((module, function.__name__, arguments, named)))
        return [self._answer(pipe) for pipe in pipes]

    def run(self, function, *arguments, **named):
        """What `function` returned on each rank."""
        outcomes = self.outcomes(function, *arguments, **named)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def error(self, function, *arguments, **named):
        """The one error that `function` raised on every rank."""
        first, *others = self.outcomes(function, *arguments, **named)
        assert isinstance(first, Exception), first
        assert all((type(other), str(other)) == (type(first), str(first)) for other in others)
        return first

    def _answer(self, pipe):
        if not pipe.poll(PATIENCE):
            self.__exit__()  # So that the next test fails at once too.
            raise TimeoutError("a rank hangs")
        try:
            return pipe.recv()
        except (EOFError, ConnectionResetError):
            return EOFError()


def _serve(pipe, rank, size, store, device, timeout, transport):
    import torch.distributed as dist

    from sparsekit import distributed
    from sparsekit.kernels import get_backend

    dist.init_process_group(transport, f"file://{store}", world_size=size, rank=rank)
    get_backend(device)
    dist.barrier()  # The timeout that follows may be shorter than the ranks take to start.
    distributed.init(device, timeout=timeout)
    while True:
        module, name, arguments, named = pipe.recv()
        function = getattr(importlib.import_module(module), name)
        try:
            with warnings.catch_warnings(action="error"):
                outcome = function(*arguments, **named)
        except Exception as error:
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
