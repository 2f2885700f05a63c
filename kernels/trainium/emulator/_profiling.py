"""Counts of what emulated launches did, and the time that they suggest."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..hardware import LAUNCH_SECONDS, read_seconds, torch_seconds, upload_seconds

_HOST_SECONDS = {"torch": torch_seconds, "read": read_seconds, "upload": upload_seconds}


@dataclass
class Usage:
    """What one physical core did in one launch.

    Attributes
    ----------
    instructions : Counter[str]
        How often each instruction ran, by its name in `nki.isa`.
    dma_bytes : Counter[str]
        Bytes moved, by where they came from: the name of a kernel's argument, or of a buffer.
    engine_seconds : dict[str, float]
        The estimated busy time of each engine.
    code_size : int
        Instructions traced, in which the body of a device loop counts once.
    loop_trips : int
        Trips of all device loops.
    gathered_rows : int
        Rows that indirect DMA fetched.
    estimated_seconds : float
        The estimated time from its first instruction to its last.
    """

    instructions: Counter[str] = field(default_factory=Counter)
    dma_bytes: Counter[str] = field(default_factory=Counter)
    engine_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    code_size: int = 0
    loop_trips: int = 0
    gathered_rows: int = 0
    estimated_seconds: float = 0.0


@dataclass(frozen=True)
class Launch:
    """One launch.

    Attributes
    ----------
    kernel : str
        The kernel's name.
    cores : tuple[Usage, ...]
        What each physical core did.
    device : str or None
        The logical core, such as ``"neuron-emu:1"``, or None for a kernel that was called directly.
    signature : hashable
        Launches share a compile if theirs are equal.
    """

    kernel: str
    cores: tuple[Usage, ...]
    device: str | None = None
    signature: Hashable = field(default=None, repr=False)

    @property
    def estimated_seconds(self) -> float:
        """The fixed cost of launching and waiting, plus the time of the slower core."""
        return LAUNCH_SECONDS + max(core.estimated_seconds for core in self.cores)


@dataclass(frozen=True)
class HostCall:
    """Something that the host asked of a logical core, other than a kernel.

    Attributes
    ----------
    kind : {"torch", "read", "upload"}
        An operation on arrays of the core, a copy to the host, or one from it.
    nbytes : int
        The bytes that it moved.
    device : str
        The logical core.
    signature : hashable
        Operations share a compile if theirs are equal.
    """

    kind: str
    nbytes: int
    device: str
    signature: Hashable = None

    @property
    def estimated_seconds(self) -> float:
        """Its fixed cost, and the time of its bytes."""
        return _HOST_SECONDS[self.kind](self.nbytes)


@dataclass
class Profile:
    """The work inside a `profile` block.

    Attributes
    ----------
    records : list[Launch]
        Each launch, in order.
    host_calls : list[HostCall]
        Everything else, in order.
    """

    records: list[Launch] = field(default_factory=list)
    host_calls: list[HostCall] = field(default_factory=list)

    @property
    def launches(self) -> int:
        """How many kernels were launched."""
        return len(self.records)

    @property
    def torch_operations(self) -> int:
        """Operations on a core's arrays outside kernels. On a chip each is a launch too."""
        return sum(call.kind == "torch" for call in self.host_calls)

    @property
    def host_reads(self) -> int:
        """How often the host waited for an array."""
        return sum(call.kind == "read" for call in self.host_calls)

    @property
    def compiles(self) -> int:
        """The distinct kernels and torch operations, each of which a chip compiles once."""
        operations = (call for call in self.host_calls if call.kind == "torch")
        return len({each.signature for each in self.records} | {op.signature for op in operations})

    @property
    def gathered_rows(self) -> int:
        """Rows fetched by indirect DMA, on all physical cores."""
        return sum(core.gathered_rows for each in self.records for core in each.cores)

    @property
    def instructions(self) -> int:
        """Instructions run, on all physical cores."""
        return sum(core.instructions.total() for each in self.records for core in each.cores)

    @property
    def dma_bytes(self) -> int:
        """Bytes moved by DMA, on all physical cores."""
        return sum(core.dma_bytes.total() for each in self.records for core in each.cores)

    @property
    def kernel_seconds(self) -> float:
        """The part of `estimated_seconds` that the launches take."""
        return sum(each.estimated_seconds for each in self.records)

    @property
    def estimated_seconds(self) -> float:
        """An estimate, not a measurement, of the time on Trn2 of it all, one thing after another.

        | Charged for | Cost | Source |
        |---|---|---|
        | A launch | 185 µs, and then the slower physical core | trnsparse's measurements |
        | An instruction | Its engine's cycles, after it and the operands are free | AWS's guides |
        | Waiting for an operand | 100 cycles, or 1.3 µs after a DMA | AWS's guides |
        | A device loop | 7 µs to enter and 7 µs a trip, with no overlap | TorchNeuron's notes |
        | A DMA | Its bytes, and 256 for each contiguous piece, at 368 GB/s | AWS's DMA guide |
        | The shortest DMA | 0.6 µs, or 7 µs if indirect | AWS's DMA guide, trnsparse |
        | An exchange between two cores | 0.9 or 2.4 µs; a barrier is charged 2.4 | trnsparse |
        | A torch operation on the core | 36 µs, and its bytes | trnsparse |
        | A copy to the core; a read | 36 µs; 149 µs; and their bytes at 12 GB/s | trnsparse |

        No figure was fitted. It leaves out compiling, and the host's own computing. Instructions
        overlap with no shortage of memory, which errs low, and launches never do, which errs high.
        """
        return self.kernel_seconds + sum(call.estimated_seconds for call in self.host_calls)

    def by_device(self) -> dict[str | None, "Profile"]:
        """The work of each logical core. Different cores would run side by side."""
        profiles: dict[str | None, Profile] = {}
        for each in self.records:
            profiles.setdefault(each.device, Profile()).records.append(each)
        for call in self.host_calls:
            profiles.setdefault(call.device, Profile()).host_calls.append(call)
        return profiles


active_profiles: ContextVar[tuple[Profile, ...]] = ContextVar("active_profiles", default=())
active_device: ContextVar[str | None] = ContextVar("active_device", default=None)


def record(call: HostCall) -> None:
    for each in active_profiles.get():
        each.host_calls.append(call)


@contextmanager
def launching_on(device: str) -> Iterator[None]:
    """Name the logical core in the records of the launches inside the block."""
    token = active_device.set(device)
    try:
        yield
    finally:
        active_device.reset(token)


@contextmanager
def profile() -> Iterator[Profile]:
    """Count what this thread asks of emulated cores inside the block.

    Yields
    ------
    Profile
        It fills as kernels are launched.

    Examples
    --------
    >>> import numpy as np, sparsekit as sk
    >>> op = sk.from_dense(np.ones((128, 128), np.float32)).to("neuron-emu", layout="bsr")
    >>> from sparsekit.kernels.trainium import emulator
    >>> with emulator.profile() as counts:
    ...     y = op @ np.ones(128, np.float32)
    >>> [launch.kernel for launch in counts.records]
    ['bsr_product']
    """
    counts = Profile()
    token = active_profiles.set((*active_profiles.get(), counts))
    try:
        yield counts
    finally:
        active_profiles.reset(token)
