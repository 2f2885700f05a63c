"""This process's place in a parallel job, as the launcher's environment variables give it."""

import os
from typing import Final, NamedTuple

# The rank and the size, in the job and on this machine. Launchers nest, so the innermost is first.
_VARIABLES: Final = (
    ("torchrun", "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"),
    (
        "mpirun",  # Open MPI's
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE "
        "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("mpirun", "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS"),  # MPICH's and Intel's
    # A batch script has SLURM_NTASKS too, though it is one process. Only a step has this size.
    ("srun", "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID SLURM_STEP_TASKS_PER_NODE"),
)
_LOOPBACK: Final = "localhost", "127.0.0.1", "::1"


class Task(NamedTuple):
    """One of the processes that a launcher has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    is_on_one_machine: bool


def launched_task() -> Task | None:
    """This process, if a launcher started it."""
    tasks = []
    for launcher, names in _VARIABLES:
        rank, size, local_rank, local_size = map(os.environ.get, names.split())
        if rank and size:
            local = int(local_rank) if local_rank else None
            meets_here = size == "1" or os.environ.get("MASTER_ADDR") in _LOOPBACK
            is_on_one_machine = local_size == size if local_size else meets_here
            tasks.append(Task(launcher, int(rank), int(size), local, is_on_one_machine))
    # srun can set MPI's rank and size, and a job script torch's, without the rest.
    alike = [task for task in tasks if (task.rank, task.size) == (tasks[0].rank, tasks[0].size)]
    return min(alike, key=lambda task: task.local_rank is None, default=None)
