"""Joining a job: under each launcher, and with devices that the ranks do or do not share."""

import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from sparsekit import distributed
from sparsekit._core.launchers import launched_task
from sparsekit.distributed import _startup
from sparsekit.kernels import get_backend
from tests.distributed.jobs import ENVIRONMENT, LOOPBACK, PATIENCE, forking


def srun(rank, size=2):
    return {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size, "SLURM_LOCALID": rank}


def open_mpi(rank, size=2):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size}


def on_two_machines(rank):
    return srun(rank) | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}


def environment(variables):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (srun(3, 8), ("srun", 3, 8, 3)),
        (open_mpi(1), ("mpirun", 1, 2, None)),
        ({"PMI_RANK": 5, "PMI_SIZE": 6, "MPI_LOCALRANKID": 2}, ("mpirun", 5, 6, 2)),
        (srun(1) | {"RANK": 9, "WORLD_SIZE": 16, "LOCAL_RANK": 4}, ("torchrun", 9, 16, 4)),
        (srun(1) | {"PMI_RANK": 1, "PMI_SIZE": 2}, ("srun", 1, 2, 1)),
        (srun(0) | {"RANK": 0, "WORLD_SIZE": 1}, ("torchrun", 0, 1, None)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_LOCALID": 0}, None),
    ],
)
def test_the_innermost_launcher_counts_and_a_batch_script_is_none(variables, wanted):
    with environment(variables):
        task = launched_task()
    assert (task and task[:4]) == wanted


@pytest.mark.parametrize("variables", [srun(1), open_mpi(0)])
def test_tasks_that_cannot_meet_are_refused(monkeypatch, variables):
    monkeypatch.setattr(_startup, "_joined", [])
    with environment(variables), pytest.raises(RuntimeError, match=r"2 tasks.*MASTER_ADDR"):
        distributed.init()


@pytest.fixture(scope="module")
def on_two():
    """Call a function in two processes, each time as a job that has yet to start."""
    with ProcessPoolExecutor(2, forking()) as pool:

        def run(function, launcher, *arguments):
            with socket.create_server(("127.0.0.1", 0)) as free:
                address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
            tasks = [ENVIRONMENT | address | launcher(rank) for rank in range(2)]
            futures = [pool.submit(as_task, task, function, *arguments) for task in tasks]
            return [future.result(PATIENCE) for future in futures]

        yield run


def as_task(variables, function, *arguments):
    with environment(variables), mock.patch.object(_startup, "_joined", []) as joined:
        try:
            return function(launched_task().rank, *arguments)
        finally:
            for ranks in joined:
                ranks.close()
            dist.destroy_process_group()


def join(rank, uuids, makes_the_group):
    """The CPU stands in for a device whose collectives go by another name."""
    if "direct" not in dist.Backend.backend_list:
        dist.Backend.register_backend("direct", dist.ProcessGroupGloo, devices=["cpu"])
    if makes_the_group:
        dist.init_process_group("direct", rank=rank, world_size=2)
    cpu = type(get_backend("cpu"))
    with mock.patch.multiple(cpu, collectives="direct", uuid=uuids[rank]):
        ranks = distributed.init(timeout=PATIENCE)
    return ranks.rank, ranks.total(1), dist.get_backend(), ranks.device_group is not None


@pytest.mark.parametrize(
    ("launcher", "uuids", "makes_the_group", "wanted"),
    [
        (on_two_machines, "ab", False, ("direct", True)),
        (open_mpi, "aa", False, ("gloo", False)),
        (srun, "ab", True, ("direct", True)),
        (srun, "aa", True, ("direct", False)),
    ],
)
def test_devices_talk_directly_unless_shared(on_two, launcher, uuids, makes_the_group, wanted):
    assert on_two(join, launcher, uuids, makes_the_group) == [(0, 2, *wanted), (1, 2, *wanted)]


@pytest.mark.parametrize(
    ("variables", "address", "wanted"),
    [
        (srun(1) | {"SLURM_STEP_TASKS_PER_NODE": 2}, "node0", True),
        (on_two_machines(0), "localhost", False),
        ({"RANK": 0, "WORLD_SIZE": 2}, "localhost", True),
        ({"RANK": 0, "WORLD_SIZE": 2}, "node0", False),
        ({"RANK": 0, "WORLD_SIZE": 1}, "node0", True),
    ],
)
def test_a_job_is_on_one_machine_if_its_launcher_or_its_address_says_so(variables, address, wanted):
    with environment(variables | {"MASTER_ADDR": address}):
        assert launched_task().is_on_one_machine == wanted


def listeners():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def join_and_list_listeners(rank, store):
    if store:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]
    before, ranks = listeners(), distributed.init(timeout=PATIENCE)
    hosts = {address.ip for address in listeners() - before}
    ranks.total(0)
    return hosts, os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize(
    ("launcher", "makes_the_group"), [(srun, False), (srun, True), (lambda _: srun(0, 1), False)]
)
def test_on_one_machine_nothing_listens_to_a_network(on_two, tmp_path, launcher, makes_the_group):
    store = makes_the_group and tmp_path / "store"
    for hosts, *interfaces in on_two(join_and_list_listeners, launcher, store):
        assert hosts in ({"127.0.0.1"}, {"127.0.0.1", "::1"}, {"::1"})
        assert interfaces == [LOOPBACK] * 2


def wait_in_a_group_of_the_callers(rank, stage):
    """Rank 1 stays away from one stage. Torch's own timeout is half an hour."""
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    with mock.patch.object(type(get_backend("cpu")), "collectives", "gloo"):
        ranks = None if stage == "joining" else distributed.init(timeout=2)
    started = time.monotonic()
    if rank == 0 and ranks is None:
        with pytest.raises(distributed.RankError, match="join within 2 s"):
            distributed.init(timeout=2)
    elif rank == 0:
        with pytest.raises(distributed.RankError, match="within 2 s"), ranks._transport_errors():
            dist.barrier(ranks.device_group)
    dist.barrier()
    return time.monotonic() - started


@pytest.mark.parametrize("stage", ["joining", "device collectives"])
def test_the_timeout_holds_in_a_group_that_the_caller_made(on_two, stage):
    assert max(on_two(wait_in_a_group_of_the_callers, srun, stage)) < 30
