"""Copies between the host and a GPU, at the rate of the link.

The driver takes ordinary memory through a pinned buffer on one thread, which is several times
slower than the link. Here torch's threads fill one pinned buffer while the link drains another.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ..arrays import dtype_of
from ..interchange import to_numpy, to_torch
from .interpreter import INTERPRETED

_CHUNK_BYTES: Final = 8 << 20
_FEWEST_BYTES: Final = 2 << 20


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A contiguous copy of a host array, complete on return."""
    source: Tensor = to_torch(array.astype(array.dtype.newbyteorder("="), copy=False))
    if INTERPRETED or source.nbytes < _FEWEST_BYTES:
        return source.to(device, copy=True)
    target, stream = torch.empty_like(source, device=device), torch.cuda.current_stream(device)
    for on_host, staged, on_device, drained in _chunks(source, target):
        drained.synchronize()
        on_device.copy_(staged.copy_(on_host), non_blocking=True)
        drained.record(stream)
    stream.synchronize()
    return target


def download(tensor: Tensor) -> np.ndarray:
    """A copy of a tensor that has no lazy conjugation or negation, as a NumPy array."""
    if not tensor.is_cuda or tensor.nbytes < _FEWEST_BYTES:
        return to_numpy(tensor.to("cpu", copy=True))
    if tensor.ndim == 2 and not tensor.is_contiguous() and tensor.T.is_contiguous():
        return download(tensor.T).T
    # NumPy asks for huge pages, so its new arrays take far fewer faults to fill than torch's.
    array = np.empty(tensor.shape, dtype_of(tensor))
    chunks = list(_chunks(to_torch(array), tensor.detach().contiguous()))
    stream = torch.cuda.current_stream(tensor.device)
    for step in range(len(chunks) + 1):
        if step < len(chunks):
            _, staged, on_device, filled = chunks[step]
            staged.copy_(on_device, non_blocking=True)
            filled.record(stream)
        if step:
            on_host, staged, _, filled = chunks[step - 1]
            filled.synchronize()
            on_host.copy_(staged)
    return array


def _chunks(on_host: Tensor, on_device: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Any]]:
    """The parts of two contiguous tensors, each with one of two pinned buffers and its event."""
    size = _CHUNK_BYTES // on_host.element_size()
    buffers = torch.empty((2, size), dtype=on_host.dtype, device="cpu", pin_memory=True)
    turns = cycle([(buffer, torch.cuda.Event()) for buffer in buffers])
    parts = (tensor.view(-1).split(size) for tensor in (on_host, on_device))
    for here, there, (buffer, event) in zip(*parts, turns, strict=False):
        yield here, buffer[: len(here)], there, event
