"""Instructions that move data: DMA, and loads into a register."""

import numpy as np

from ...hardware import PARTITIONS, dma_seconds, engine_seconds
from .._errors import refuse_options, require
from .._program import Instruction, current
from .._scalar import NkiScalar
from .._tensor import MemoryRegion, NkiTensor, check_index_tile, check_tensors, merged
from . import _enums as enums


def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: enums.oob_mode = enums.oob_mode.error,
    dge_mode: enums.dge_mode = enums.dge_mode.unknown,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = src`, between HBM and SBUF. A `vector_offset` makes it a gather or a scatter."""
    check_tensors("dma_copy", dst=dst, src=src)
    require(
        isinstance(oob_mode, enums.oob_mode) and isinstance(dge_mode, enums.dge_mode),
        "the modes of dma_copy are members of nisa.oob_mode and nisa.dge_mode",
    )
    refuse_options("dma_copy", oob_mode=oob_mode is enums.oob_mode.skip)
    require(priority is None, "priority of dma_copy needs Trainium3")
    require(MemoryRegion.psum not in (dst.buffer, src.buffer), "dma_copy cannot reach PSUM")
    require(dst.size == src.size, f"dma_copy from {src.shape} to {dst.shape} changes the count")
    if dge_mode is enums.dge_mode.hwdge:
        require(dst.dtype == src.dtype, "dma_copy cannot convert types with dge_mode.hwdge")
        enums.chosen_engine("dma_copy", engine, enums.engine.sync, enums.engine.scalar)
    else:
        require(engine is enums.engine.unknown, "engine of dma_copy needs dge_mode.hwdge")

    if dst.shift is not None or src.shift is not None:
        require(dge_mode is not enums.dge_mode.none, "a run-time index rules out dge_mode.none")
        require(
            dst.ndim == src.ndim,
            f"with a run-time index, dma_copy needs as many axes in {src.shape} as in {dst.shape}",
        )
    listed = [side.row_indices for side in (dst, src) if side.row_indices is not None]
    if listed:
        require(len(listed) == 1, "only one side of dma_copy may have a vector_offset")
        require(
            dge_mode in (enums.dge_mode.unknown, enums.dge_mode.swdge),
            f"a gather or scatter needs dge_mode.swdge, not {dge_mode}",
        )
        _check_listed_rows(dst, src, listed[0])

    partitions = min((side.shape[0] for side in (dst, src) if side.storage.on_chip), default=None)
    packets = src.size // min(_contiguous_run(dst), _contiguous_run(src))
    nbytes = src.size * src.dtype.itemsize
    seconds = dma_seconds(nbytes, partitions or PARTITIONS, bool(listed), packets)
    current().emit(Instruction("dma_copy", "dma", seconds, [dst], [src], np.asarray))


def _contiguous_run(view: NkiTensor) -> int:
    """The elements in one packet, which cannot span partitions or listed rows."""
    axes = merged(view.axes[int(view.storage.on_chip or view.row_indices is not None) :])
    return axes[-1].length if axes and axes[-1].stride == 1 else 1


def _check_listed_rows(dst: NkiTensor, src: NkiTensor, indices: NkiTensor) -> None:
    direct = src if src.row_indices is None else dst
    require(
        not direct.storage.on_chip or direct.shape[0] == indices.shape[0],
        f"the tile has {direct.shape[0]} partitions and its row indices {indices.shape[0]}",
    )
    if indices.shape[1] == 1:
        return
    require(direct is dst, "a scatter takes one column of indices")
    require(dst.storage.on_chip, "a batched gather writes to SBUF")
    require(indices.shape[0] == PARTITIONS, f"a batched gather needs {PARTITIONS} partitions")
    require(dst.dtype == src.dtype, "a batched gather cannot convert types")
    require(
        src.axes[1:] == ((1, src.storage.row_size, False),) and dst.is_contiguous(),
        "a batched gather copies whole rows into a contiguous tile",
    )


def scalar_load(src: NkiTensor) -> NkiScalar:
    """The value of a (1, 1) int32 tile in SBUF, as a device scalar."""
    check_index_tile(src, single=True)
    require(src.dtype == np.int32, f"scalar_load reads int32, not {src.dtype}")
    program, register = current(), NkiScalar()
    program.declare(register)
    seconds = engine_seconds("gpsimd", 1)
    program.emit(Instruction("scalar_load", "gpsimd", seconds, [register], [src], np.ndarray.item))
    return register
