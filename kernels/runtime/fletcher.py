"""HDF5's Fletcher-32, and reading chunks, with or without it, free of HDF5's lock and Python's."""

import numpy as np
from numba import types

from .jit import Buffer, compiled
from .pool import parallel
from .team import Work, fork

_RUN = 256  # words whose weighted sum just fits in 32 bits

_preadv = types.ExternalFunction("preadv", types.intp(types.intc, types.intp, types.intc, types.i8))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.i8))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, types.intp))


@compiled
def fletcher32(words: Buffer) -> int:
    """HDF5's checksum of some bytes, given as little-endian 32-bit words."""
    total = prefixes = any_bit = 0
    for start in range(0, len(words), _RUN):
        run = words[start : start + _RUN]
        halves = highs = weighted = np.uint32(0)
        for at in range(len(run)):
            high = np.uint32(run[at] >> 16)
            pair = np.uint32((run[at] & 0xFFFF) + high)
            halves, highs = np.uint32(halves + pair), np.uint32(highs + high)
            weighted = np.uint32(weighted + np.uint32(at) * pair)
        # Each half-word counts once for every prefix that it is in.
        prefixes += 2 * len(run) * (total + int(halves)) - 2 * int(weighted) - int(highs)
        total, prefixes = (total + int(halves)) % 65535, prefixes % 65535
        any_bit |= int(halves)
    # HDF5's half-words are big-endian: modulo 65535, 256 times ours. Its sums run from 1 to 65535.
    return ((256 * prefixes - 1) % 65535 + 1 << 16 | (256 * total - 1) % 65535 + 1) * (any_bit > 0)


@parallel
def read_checked(
    work: Work,
    file: int,
    offsets: Buffer,
    start: int,
    out: Buffer,
    edge: Buffer,
    held: Buffer,
    scratch: Buffer,
) -> None:
    """Fill `out` from byte `start` of the chunks at `offsets`, or raise if one fails its check.

    A chunk that is wanted in part goes through `edge`, and its number to `held[0]`, since the next
    read starts in it. So several tasks need `start = 0`. Each has a row of five in `scratch`.
    """
    task, tasks = fork(work)
    size, parts = len(edge), scratch[task]
    first, count = start // size, (start % size + len(out) + size - 1) // size
    for number in range(first + task * count // tasks, first + (task + 1) * count // tasks):
        at = number * size - start
        low, high = max(at, 0), min(at + size, len(out))
        is_whole = high - low == size
        if is_whole or held[0] != number:
            chunk = out[low:high] if is_whole else edge[:]
            # Two of C's iovec, and then the checksum to which the second points.
            parts[0], parts[1] = chunk.ctypes.data, size
            parts[2], parts[3], parts[4] = parts[4:].ctypes.data, 4, 0
            is_complete = _preadv(file, parts.ctypes.data, 2, offsets[number]) == size + 4
            if not is_complete or fletcher32(chunk.view(np.uint32)) != parts[4]:
                raise IndexError
        if not is_whole:
            held[0] = number
            _memcpy(out[low:].ctypes.data, edge[low - at :].ctypes.data, high - low)


@parallel
def read_plain(work: Work, file: int, offsets: Buffer, size: int, start: int, out: Buffer) -> None:
    """Fill `out` from byte `start` of the chunks of `size` at `offsets`, or raise if it cannot."""
    task, tasks = fork(work)
    at, stop = len(out) * task // tasks, len(out) * (task + 1) // tasks
    while at < stop:
        number, within = divmod(start + at, size)
        wanted = min(stop - at, size - within, 1 << 30)  # no system reads much more at once
        count = _pread(file, out[at:].ctypes.data, wanted, offsets[number] + within)
        if count <= 0:
            raise IndexError
        at += count
