"""How the two physical cores of a logical one work together.

NKI 0.7 has the two instructions in `nki.isa`, and 0.8 in `nki.lnc`.
"""

import nki.isa as nisa
import nki.language as nl

from .hardware import BANK_COLUMNS, GPSIMD_SENT_ELEMENTS
from .tiles import Tensor, in_parts, psum, sbuf, this_core

try:
    from nki import lnc
except ImportError:
    lnc = None


def barrier(tensor: Tensor) -> None:
    """Let each core read what the other has written to a shared tensor."""
    if this_core()[1] == 1:
        return
    if lnc is None:
        nisa.core_barrier(data=tensor, cores=(0, 1))
    else:
        lnc.core_barrier(data=tensor, cores=(0, 1))


def swap(mine_sbuf: Tensor) -> Tensor:
    """The other core's float32 tile, for this one's. There must be two cores."""
    other, width = 1 - this_core()[0], mine_sbuf.shape[1]
    engine = nisa.dma_engine.gpsimd_dma if width <= GPSIMD_SENT_ELEMENTS else nisa.dma_engine.dma
    theirs_sbuf = sbuf(width)
    if lnc is None:
        nisa.sendrecv(
            src=mine_sbuf,
            dst=theirs_sbuf,
            send_to_rank=other,
            recv_from_rank=other,
            pipe_id=0,
            dma_engine=engine,
        )
    else:
        lnc.sendrecv(
            src=mine_sbuf,
            dst=theirs_sbuf,
            send_to_rank=other,
            recv_from_rank=other,
            dma_engine=engine,
        )
    return theirs_sbuf


def all_reduce(parts_sbuf: Tensor, ones_sbuf: Tensor) -> Tensor:
    """The total of each column over all partitions of both cores, on every one of them.

    A matmul by a square of ones adds up the partitions. Both cores get the same bits.
    """
    width = parts_sbuf.shape[1]
    totals_sbuf = sbuf(width) if width <= BANK_COLUMNS else in_parts(width)
    for start in range(0, width, BANK_COLUMNS):
        columns = slice(start, min(start + BANK_COLUMNS, width))
        totals_psum = psum(columns.stop - start)
        nisa.nc_matmul(
            dst=totals_psum,
            stationary=ones_sbuf,
            moving=parts_sbuf[:, columns],
            is_stationary_onezero=True,
            accumulate=False,
        )
        nisa.tensor_copy(dst=totals_sbuf[:, columns], src=totals_psum)
    if this_core()[1] > 1:
        nisa.tensor_tensor(dst=totals_sbuf, data1=totals_sbuf, data2=swap(totals_sbuf), op=nl.add)
    return totals_sbuf
