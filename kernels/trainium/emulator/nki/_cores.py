"""Instructions by which the two physical cores of a logical one meet."""

from collections.abc import Sequence

import numpy as np

from ...hardware import EXCHANGE_SECONDS, GPSIMD_SENT_ELEMENTS, dma_seconds, latency_seconds
from .._errors import require
from .._operands import check_in, free_size
from .._program import Meeting, current
from .._tensor import MemoryRegion, NkiTensor, check_tensors
from . import _enums as enums


def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: enums.dma_engine = enums.dma_engine.dma,
    name: str | None = None,
) -> None:
    """Send `src` to the other core, and receive its `src` into `dst`."""
    program = current()
    check_tensors("sendrecv", src=src, dst=dst)
    check_in(MemoryRegion.sbuf, "sendrecv", src=src, dst=dst)
    require(
        program.cores == 2 and send_to_rank == recv_from_rank == 1 - program.core,
        "sendrecv needs two physical cores, and the other one as both of its ranks",
    )
    require(
        (src.shape, src.strides[1:], src.dtype) == (dst.shape, dst.strides[1:], dst.dtype),
        "the tiles of sendrecv must have one shape, layout and type",
    )
    unit = "dma" if dma_engine is enums.dma_engine.dma else "gpsimd"
    require(
        unit == "dma" or free_size(src) <= GPSIMD_SENT_ELEMENTS,
        f"gpsimd_dma sends at most {GPSIMD_SENT_ELEMENTS} elements of a partition",
    )
    moving = dma_seconds(src.size * src.dtype.itemsize, src.shape[0], packets=src.shape[0])
    seconds = max(moving, EXCHANGE_SECONDS[unit] - latency_seconds(unit))
    program.emit(Meeting("sendrecv", unit, seconds, [dst], [src], np.asarray))


def core_barrier(
    data: NkiTensor,
    cores: Sequence[int],
    engine: enums.engine = enums.engine.gpsimd,
    name: str | None = None,
) -> None:
    """Wait until both cores' writes to `data` have landed."""
    program = current()
    check_tensors("core_barrier", data=data)
    check_in(MemoryRegion.shared_hbm, "core_barrier", data=data)
    require(program.cores == 2 and tuple(cores) == (0, 1), "core_barrier needs the cores (0, 1)")
    require(data.is_whole, "core_barrier takes a whole tensor")
    unit = enums.chosen_engine("core_barrier", engine, enums.engine.gpsimd)
    # No time is published for it, so it is charged as the slower kind of exchange.
    program.emit(Meeting("core_barrier", unit, EXCHANGE_SECONDS["dma"], [data], [data], np.asarray))
