"""The program of one physical core: built by tracing a kernel, and checked against the chip."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ..hardware import BANK_BYTES, PARTITIONS, PSUM_BANKS, SBUF_BYTES
from ._errors import RuleError, require
from ._scalar import NkiScalar
from ._tensor import MemoryRegion, NkiTensor, Storage, reach


@dataclass(eq=False, kw_only=True)
class Step:
    """Positions count traced instructions. `dying` lists the tiles that no later step uses."""

    start: int = 0
    end: int = 0
    dying: list[Storage] = field(default_factory=list)


@dataclass(eq=False)
class Instruction(Step):
    """`outputs = compute(*inputs)`, on arrays. Several outputs come as a tuple."""

    name: str
    engine: str
    seconds: float
    outputs: Sequence[NkiTensor | NkiScalar]
    inputs: Sequence[NkiTensor]
    compute: Callable[..., Any]
    column_tiles: range | None = None
    """The strips of the Tensor engine that a matmul keeps to, if it leaves others free."""


@dataclass(eq=False)
class Meeting(Instruction):
    """An instruction that pairs with the other core's next one, and computes from its inputs."""


@dataclass(eq=False)
class Loop(Step):
    lower: int | NkiScalar
    upper: int | NkiScalar
    stride: int
    counter: NkiScalar = field(default_factory=NkiScalar)
    body: list[Step] = field(default_factory=list)


@dataclass
class _Group:
    """The accumulation that is open in a PSUM bank: its elements, and the loops around it."""

    elements: NDArray[np.bool_]
    loops: tuple[Loop, ...]


_tracing: ContextVar["Program"] = ContextVar("tracing")


def current() -> "Program":
    """The program that is being traced."""
    program = _tracing.get(None)
    if program is None:
        raise RuleError("NKI functions can be called only inside a kernel that is being launched")
    return program


class Program:
    def __init__(self, core: int, cores: int, arguments: Sequence[Storage]) -> None:
        self.core = core
        self.cores = cores
        self.arguments = arguments
        self.steps: list[Step] = []
        self.shared: list[Storage] = []
        self.returned: Any = None
        self.code_size = 0
        self.seconds: dict[Loop | None, float] = {}
        """The time of the straight-line code in each loop, and outside all, once it is known."""
        # The Tensor engine transposes by multiplying with an identity, which needs room in SBUF.
        self.identities: set[np.dtype] = set()
        self._loops: tuple[Loop, ...] = ()
        # Keyed by id, since comparing device scalars is itself an error.
        self._scopes: dict[int, tuple[object, tuple[Loop, ...]]] = {}
        self._lives: dict[Storage, tuple[Step, Step]] = {}
        self._groups: dict[Storage, dict[tuple[int, int], _Group]] = {}
        self._written: dict[Storage, NDArray[np.bool_]] = {}
        for storage in arguments:
            self.declare(storage)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        token = _tracing.set(self)
        try:
            yield
        finally:
            _tracing.reset(token)
        self._check_capacity()
        for storage, (_, last) in self._lives.items():
            last.dying.append(storage)
        self._groups.clear()
        self._written.clear()

    def declare(self, item: Storage | NkiScalar) -> None:
        """Bring a tensor or a register into being, until the end of the enclosing loop's body."""
        self._scopes[id(item)] = item, self._loops
        if isinstance(item, Storage) and item.buffer is MemoryRegion.shared_hbm:
            require(not self._loops, "shared_hbm cannot be allocated inside a device loop")
            if item.argument is None:
                self.shared.append(item)

    def emit(self, instruction: Instruction) -> None:
        instruction.start = instruction.end = self.code_size
        self.code_size += 1
        self._append(instruction)
        written = [output for output in instruction.outputs if isinstance(output, NkiTensor)]
        for output in written:
            self._check_first_write(instruction.name, output)
        for operand in (*instruction.inputs, *instruction.outputs):
            self._use(operand, instruction)
        for output in written:
            require(
                output.storage.argument is None,
                f"{instruction.name} writes to {output.storage}; arguments are read-only",
            )
            require(
                not output.repeats_elements(),
                f"{instruction.name} writes to a broadcast view, or one that overlaps itself",
            )
            if output.buffer is MemoryRegion.psum:
                self._psum_written(output)[...] = True
                if instruction.name != "nc_matmul":
                    self._close_groups(output)

    @contextmanager
    def inside(self, loop: Loop) -> Iterator[None]:
        for bound in (loop.lower, loop.upper):
            if isinstance(bound, NkiScalar):
                self._use(bound, loop)
        loop.start = self.code_size
        self._append(loop)
        self._loops += (loop,)
        self.declare(loop.counter)
        yield
        self._loops = self._loops[:-1]
        loop.end = self.code_size - 1

    def join_group(self, dst: NkiTensor, accumulate: bool | None, column_tile: int) -> bool:
        """Open or extend the accumulation group of a matmul into `dst`; return whether it adds.

        Each column tile of the Tensor engine can keep its own group open in a bank.
        """
        bank, groups = (_bank(dst), column_tile), self._groups.setdefault(dst.storage, {})
        group = groups.get(bank)
        is_open = group is not None and bool(_elements(group.elements, dst).all())
        if accumulate is None:
            require(
                self._depth(dst.storage) == len(self._loops),
                "accumulate=None is decided once, while tracing, so it cannot span a device loop",
            )
            accumulate = bool(self._psum_written(dst).any())
        if not accumulate:
            groups[bank] = _Group(np.zeros(dst.storage.size, bool), self._loops)
            _elements(groups[bank].elements, dst)[...] = True
            return False
        require(
            is_open,
            "nc_matmul accumulates outside an open group. A group opens with accumulate=False, "
            "and ends when another opens in its PSUM bank or another instruction writes there",
        )
        require(
            groups[bank].loops == self._loops,
            "an accumulation group cannot cross the edge of a device loop; add into SBUF instead",
        )
        return True

    def _check_first_write(self, instruction: str, view: NkiTensor) -> None:
        storage = view.storage
        if storage.on_chip and storage not in self._lives and self._depth(storage):
            require(
                view.size == storage.size,
                f"{instruction} writes part of {storage}, which was made in a device loop. The "
                "compiler can take that for a loop-carried value, and fail with NCC_IGCA108. "
                "Make the tile outside the loop, or write all of it first",
            )

    def _psum_written(self, view: NkiTensor) -> NDArray[np.bool_]:
        if view.storage not in self._written:
            self._written[view.storage] = np.zeros(view.storage.size, bool)
        return _elements(self._written[view.storage], view)

    def _close_groups(self, written: NkiTensor) -> None:
        for group in self._groups.get(written.storage, {}).values():
            _elements(group.elements, written)[...] = False

    def _append(self, step: Step) -> None:
        (self._loops[-1].body if self._loops else self.steps).append(step)

    def _use(self, operand: NkiTensor | NkiScalar, step: Step) -> None:
        if isinstance(operand, NkiScalar):
            for register in operand.registers():
                self._depth(register)
            return
        storage = operand.storage
        inner_loops = self._loops[self._depth(storage) :]
        if storage.buffer is not MemoryRegion.shared_hbm:
            # A tile from outside a loop is live through all of it.
            user = inner_loops[0] if inner_loops else step
            self._lives[storage] = self._lives.get(storage, (user,))[0], user
        if operand.shift is not None:
            self._use(operand.shift.position, step)
        if operand.row_indices is not None:
            self._use(operand.row_indices, step)

    def _depth(self, item: Storage | NkiScalar) -> int:
        """How many loops enclose the place where `item` was declared."""
        require(id(item) in self._scopes, "a tensor or scalar from another launch was used")
        loops = self._scopes[id(item)][1]
        require(
            self._loops[: len(loops)] == loops,
            "a tile or scalar was used after the device loop in whose body it was made",
        )
        return len(loops)

    def _check_capacity(self) -> None:
        free_bytes = SBUF_BYTES - sum(PARTITIONS * dtype.itemsize for dtype in self.identities)
        for buffer, unit, capacity, unit_name in (
            (MemoryRegion.sbuf, 1, free_bytes, "bytes of each SBUF partition"),
            (MemoryRegion.psum, BANK_BYTES, PSUM_BANKS, "PSUM banks"),
        ):
            changes: Counter[int] = Counter()
            for storage, (first, last) in self._lives.items():
                if storage.buffer is buffer:
                    units = -(-storage.row_size * storage.dtype.itemsize // unit)
                    changes[first.start] += units
                    changes[last.end + 1] -= units
            peak = np.cumsum([changes[at] for at in sorted(changes)]).max(initial=0)
            require(peak <= capacity, f"live tiles need {peak} {unit_name}; there are {capacity}")


def loop_nest(steps: Sequence[Step]) -> tuple[Any, ...]:
    """The device loops among `steps`, each as the loops in its body."""
    return tuple(loop_nest(step.body) for step in steps if isinstance(step, Loop))


def _bank(dst: NkiTensor) -> int:
    first = dst.offset % dst.storage.row_size
    last = first + reach(dst.axes[1:])
    banks = {column * dst.dtype.itemsize // BANK_BYTES for column in (first, last)}
    require(len(banks) == 1, "the result of nc_matmul must lie inside one PSUM bank")
    return banks.pop()


def _elements(flags: NDArray[np.bool_], view: NkiTensor) -> NDArray[np.bool_]:
    """The flags of every element that the view may reach, whatever its run-time index."""
    shape, strides = view.shape, view.strides
    if view.shift is not None:
        shape, strides = (view.shift.limit + 1, *shape), (view.shift.stride, *strides)
    return as_strided(flags[view.offset :], shape, strides)
