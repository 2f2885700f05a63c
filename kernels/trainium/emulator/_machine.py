"""Runs traced programs on NumPy arrays, tracking who has written each element."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..hardware import COLUMN_TILES, LOOP_SECONDS
from ._errors import RuleError, require
from ._profiling import Usage
from ._program import Instruction, Loop, Meeting, Program
from ._scalar import NkiScalar, evaluate
from ._scheduling import straight_seconds
from ._tensor import MemoryRegion, NkiTensor, Storage

# In the maps of writers and readers, physical core c is the bit 1 << c.
_MARK = np.dtype(np.uint8)
_NOBODY = 0
_BOTH = 3  # As a writer: a barrier has shown the element to both cores.


class Contents:
    """The bytes of one storage. `writers` is None once every element may be read.

    `readers` has those of a shared tensor since the cores last met, if there were any.
    """

    __slots__ = ("bytes", "readers", "writers")

    def __init__(self, array: np.ndarray, written: bool) -> None:
        self.bytes = array.reshape(-1).view(np.uint8)
        self.writers = None if written else np.zeros(array.size, np.uint8)
        self.readers: NDArray[np.uint8] | None = None

    @classmethod
    def blank(cls, storage: Storage, written: bool = False) -> "Contents":
        return cls(np.empty(storage.size, storage.dtype), written)


def run(
    programs: Sequence[Program], arguments: Sequence[np.ndarray], usages: Sequence[Usage] | None
) -> dict[Storage, np.ndarray]:
    """Run one program on each physical core; return the shared tensors that were fully written.

    Between meetings no core may touch what the other writes, so they can run in turn.
    """
    given = [Contents(np.ascontiguousarray(array), written=True) for array in arguments]
    shared = [Contents.blank(storage) for storage in programs[0].shared]
    cores = [
        _Core(program, [*given, *shared], usages[program.core] if usages else None)
        for program in programs
    ]
    with np.errstate(all="ignore"):
        for meetings in zip_longest(*(core.run() for core in cores)):
            _meet(cores, meetings)
            for contents in shared:
                contents.readers = None
    require(
        all(core.trips == cores[0].trips for core in cores),
        "both physical cores must run the same device loops, with the same numbers of trips",
    )
    return {
        storage: contents.bytes.view(storage.dtype).reshape(storage.shape)
        for storage, contents in zip(programs[0].shared, shared, strict=True)
        if contents.writers is None or contents.writers.all()
    }


def _meet(cores: Sequence["_Core"], meetings: Sequence[Any]) -> None:
    require(
        all(meetings) and len({_signature(meeting) for meeting in meetings}) == 1,
        "both physical cores must reach the same exchanges and barriers, in the same order",
    )
    if meetings[0].name == "core_barrier":
        writers = cores[0].memory[meetings[0].inputs[0].storage].writers
        assert writers is not None
        writers[writers != _NOBODY] = _BOTH
        return
    sent = [core.read(each.inputs[0]).copy() for core, each in zip(cores, meetings, strict=True)]
    for core, meeting, values in zip(cores, meetings, reversed(sent), strict=True):
        core.write(meeting.outputs[0], values)


def _signature(meeting: Meeting) -> tuple[object, ...]:
    return meeting.name, meeting.inputs[0].shape, meeting.inputs[0].dtype


def convert(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Change type as the chip does: through float32, and to integers by rounding and saturating."""
    if values.dtype == dtype:
        return values
    single = values.astype(np.float32, copy=False)
    if dtype.kind not in "iu":
        return single.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    rounded: np.ndarray = np.rint(single, dtype=np.float64).clip(limits.min, limits.max)
    return rounded.astype(dtype)


def listed_rows(indices: np.ndarray) -> np.ndarray:
    """The order in which an indirect DMA reads its tile of indices: down each column in turn."""
    return indices.ravel(order="F")


class _Core:
    def __init__(self, program: Program, hbm: Sequence[Contents], usage: Usage | None) -> None:
        self.trips: list[tuple[int, int]] = []
        self.memory = dict(zip((*program.arguments, *program.shared), hbm, strict=True))
        self._program, self._mark = program, 1 << program.core
        self._registers: dict[NkiScalar, int] = {}
        self._usage = usage

    def run(self, loop: Loop | None = None, depth: int = 0) -> Iterator[Meeting]:
        """Run the program, or one trip of a loop, pausing wherever the other core is needed."""
        steps = self._program.steps if loop is None else loop.body
        if self._usage is not None:
            known = self._program.seconds
            if loop not in known:
                fences = sum(isinstance(step, Loop) for step in steps) + (loop is not None)
                known[loop] = straight_seconds(steps) + fences * LOOP_SECONDS
            self._usage.estimated_seconds += known[loop]
            self._usage.loop_trips += loop is not None
        for step in steps:
            if isinstance(step, Instruction):
                if isinstance(step, Meeting):
                    yield step
                else:
                    self._execute(step)
                if self._usage is not None:
                    _count(self._usage, step)
            elif isinstance(step, Loop):
                lower, upper = (evaluate(end, self._registers) for end in (step.lower, step.upper))
                counts = range(lower, upper, step.stride)
                self.trips.append((depth, len(counts)))
                for count in counts:
                    self._registers[step.counter] = count
                    yield from self.run(step, depth + 1)
            for storage in step.dying:
                self.memory.pop(storage, None)

    def _execute(self, instruction: Instruction) -> None:
        try:
            results = instruction.compute(*map(self.read, instruction.inputs))
            if len(instruction.outputs) == 1:
                results = (results,)
            for output, result in zip(instruction.outputs, results, strict=True):
                if isinstance(output, NkiTensor):
                    self.write(output, result)
                else:
                    self._registers[output] = result
        except RuleError as error:
            where = f"instruction {instruction.start} of core {self._program.core}"
            raise RuleError(f"{instruction.name}, {where}: {error}") from None

    def read(self, view: NkiTensor) -> np.ndarray:
        storage = view.storage
        contents = self.memory.get(storage) or Contents.blank(storage)
        shape, offset, rows = self._locate(view)
        if contents.writers is not None:
            writers = _window(contents.writers, _MARK, shape, view, offset)[rows]
            if not (writers & self._mark).all():
                require(writers.all(), f"it reads elements of {storage} that were never written")
                raise RuleError(
                    f"it reads elements of {storage} that the other core wrote, with no barrier"
                )
            if storage.buffer is MemoryRegion.shared_hbm:
                if contents.readers is None:
                    contents.readers = np.zeros(storage.size, _MARK)
                _window(contents.readers, _MARK, shape, view, offset)[rows] |= self._mark
        values: np.ndarray = _window(contents.bytes, view.dtype, shape, view, offset)[rows]
        return values

    def write(self, view: NkiTensor, values: np.ndarray) -> None:
        storage, other = view.storage, _BOTH - self._mark
        contents = self.memory.get(storage)
        if contents is None:
            contents = self.memory[storage] = Contents.blank(storage, written=view.is_whole)
        shape, offset, rows = self._locate(view)
        if view.row_indices is not None:
            require(np.unique(rows).size == rows.size, "a scatter repeats a row, losing an update")
        if contents.readers is not None:
            readers = _window(contents.readers, _MARK, shape, view, offset)[rows]
            if (readers & other).any():
                raise RuleError(f"it overwrites elements of {storage} that the other core reads")
        if contents.writers is not None:
            writers = _window(contents.writers, _MARK, shape, view, offset)
            if storage.buffer is MemoryRegion.shared_hbm and (writers[rows] == other).any():
                raise RuleError(f"both physical cores write the same elements of {storage}")
            writers[rows] = self._mark
        window = _window(contents.bytes, view.dtype, shape, view, offset)
        window[rows] = convert(values, view.dtype).reshape(view.shape)

    def _locate(self, view: NkiTensor) -> tuple[tuple[int, ...], int, Any]:
        """The shape and offset of a window on the storage, and the view's rows in that window."""
        if view.row_indices is not None:
            rows = listed_rows(self.read(view.row_indices))
            height = view.storage.shape[0] - view.offset // view.storage.row_size
            for row in (rows.min(), rows.max()):
                _check_index(int(row), height - 1, view.storage)
            return (height, *view.shape[1:]), view.offset, rows
        if view.shift is None:
            return view.shape, view.offset, Ellipsis
        position, stride, limit = view.shift
        if isinstance(position, NkiTensor):
            index = self.read(position).item()
        else:
            index = evaluate(position, self._registers)
        _check_index(index, limit, view.storage)
        return view.shape, view.offset + index * stride, Ellipsis


def _count(usage: Usage, instruction: Instruction) -> None:
    share = len(instruction.column_tiles) / COLUMN_TILES if instruction.column_tiles else 1
    usage.instructions[instruction.name] += 1
    usage.engine_seconds[instruction.engine] += share * instruction.seconds
    if instruction.name == "dma_copy":
        (source,) = instruction.inputs
        origin = source.storage.argument or source.buffer.value
        usage.dma_bytes[origin] += source.size * source.dtype.itemsize
        if source.row_indices is not None:
            usage.gathered_rows += source.row_indices.size


def _check_index(index: int, limit: int, storage: Storage) -> None:
    if not 0 <= index <= limit:
        raise RuleError(f"run-time index {index} into {storage} is outside 0 to {limit}")


def _window(
    memory: NDArray[np.uint8], dtype: np.dtype, shape: tuple[int, ...], view: NkiTensor, offset: int
) -> np.ndarray:
    size = dtype.itemsize
    return np.ndarray(shape, dtype, memory, offset * size, [size * step for step in view.strides])
