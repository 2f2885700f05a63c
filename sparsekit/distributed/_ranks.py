"""What the ranks say to each other through host memory, and how they fail together."""

import builtins
import itertools
import json
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Final, TypeAlias, TypeVar
from zlib import crc32

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from sparsekit.kernels.optional import RankBackend

from ..files._errors import FileFormatError, error_text
from ._shared_memory import CAPACITY, Runs, SharedWindow, open_window

Received = TypeVar("Received")

Counts: TypeAlias = Mapping[int, int]
"""How many rows go to each of some ranks, or come from it, in the order of the ranks."""

# Every small message has one size, so that ranks which disagree can still receive each other's.
_HEADER, _ROOM = 16, 1008
_NOTHING: Final = np.empty((1, 0), np.uint8)

# One rank's error is raised on all as the nearest of these types, which a message alone can make.
_ERROR_TYPES: Final[dict[str, type[Exception]]] = {
    kind.__name__: kind
    for kind in (FileFormatError, *vars(builtins).values())
    if isinstance(kind, type) and issubclass(kind, Exception)
    if not issubclass(kind, UnicodeError | ExceptionGroup)
}


class RankError(RuntimeError):
    """Another rank has died, has failed alone, or did not answer in time. The job cannot go on.

    Examples
    --------
    >>> from sparsekit import distributed
    >>> issubclass(distributed.RankError, RuntimeError)
    True
    """


class Ranks:
    """The processes of a job, as `init` returns them.

    Attributes
    ----------
    rank, size : int
        This process's number, and how many there are.
    device : str
        Where this rank iterates.
    timeout : float
        The seconds that it waits for another.
    bytes_sent : int
        What it has sent so far, not counting headers and padding.

    Examples
    --------
    >>> from sparsekit import distributed
    >>> distributed.init().total([1.0, 2.0])
    array([1., 2.])
    """

    def __init__(self, backend: RankBackend, timeout: float, group: Any) -> None:
        self.backend, self.device, self.timeout = backend, backend.name, timeout
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.bytes_sent = 0
        self.device_group: Any = None
        """The group that moves the device's arrays without the host, if there is one."""
        self.serials = map("number {}".format, itertools.count(1))
        """Names for what the ranks make together, by which they check that they mean the same."""
        self._group = group
        self._requests: dict[object, list[Callable[[], object]]] = {}
        self._window: SharedWindow | None = None
        self._is_watchful = False
        if self.size > 1:
            self._window = open_window(self.all_gather, self.rank, self.size, timeout)

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}, on {self.device!r}>"

    def total(self, part: ArrayLike) -> Any:
        """Return the sum of every rank's `part`, which is the same on all, to the last bit."""
        return self.all_gather(part).sum(0)

    def all_gather(self, part: ArrayLike) -> np.ndarray:
        """Return every rank's `part`, small and of one shape and type, along a new first axis."""
        # One round of messages, where gloo's ring takes two for each rank.
        return self.all_to_all(np.asarray(part)[None].repeat(self.size, 0))

    def all_to_all(self, outgoing: np.ndarray) -> np.ndarray:
        """Send `outgoing[i]` to rank i, and return what came, in the same arrangement."""
        if self.size == 1:
            return outgoing
        rows, report = _bytes(outgoing).reshape(self.size, -1), _of(outgoing.dtype, outgoing.shape)
        self.bytes_sent += rows[1:].size
        if rows.shape[1] <= _ROOM:
            rows = self._round(report, rows)
        else:
            self._round(report)
            rows = self._transpose(rows)
        return rows.reshape(-1).view(outgoing.dtype).reshape(outgoing.shape)

    def exchange(
        self, outgoing: np.ndarray, sends: Counts, receives: Counts
    ) -> Callable[[], np.ndarray]:
        """Start sending runs of rows to other ranks. The function returned waits for theirs.

        All ranks call it, even those with nothing to send or receive.
        """
        incoming = np.empty((sum(receives.values()), *outgoing.shape[1:]), outgoing.dtype)
        self.bytes_sent += outgoing.nbytes
        start = self._window.exchange if self._window else self._exchange_by_gloo
        return self.post(start(*_runs(outgoing, sends), *_runs(incoming, receives)), incoming)

    def post(
        self, requests: Iterable[Callable[[], object]], incoming: Received
    ) -> Callable[[], Received]:
        """Start the lazy `requests`. The function returned waits for them, and gives `incoming`.

        A request holds its connections open. So only this object refers to it, and `close` can
        drop it whatever a traceback keeps.
        """
        if self._is_watchful:
            self._round(_report(a_halo_exchange=""))
        pending = self._requests[key := object()] = []

        def wait() -> Received:
            with self._transport_errors():
                while pending:
                    pending.pop(0)()
            self._requests.pop(key, None)
            return incoming

        with self._transport_errors():
            pending.extend(requests)
        if self._is_watchful:  # No request may be under way when a failure is reported.
            wait()
        return wait

    @contextmanager
    def together(self, where: str = "") -> Iterator[Callable[..., None]]:
        """Run a block. If it raises on any rank, every rank raises that, and they can go on.

        The function yielded takes keywords whose values must be the same on all ranks. In the
        block, each exchange of halos costs one more reduction, in which a failed rank can answer.
        """
        settings: dict[str, Any] = {}
        was_watchful, self._is_watchful = self._is_watchful, True
        try:
            yield settings.update
        except Exception as error:
            if self.size == 1 or self._group is None or is_on_every_rank(error):
                raise
            kind = next(k.__name__ for k in type(error).__mro__ if k in _ERROR_TYPES.values())
            self._round(_report((kind, f"rank {self.rank}{where}: {error_text(error)}")))
        finally:
            self._is_watchful = was_watchful
        self._round(_report(**settings))

    @contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Run a block that talks to the others, and hang up on them if this rank alone fails."""
        try:
            yield
        except BaseException as error:
            if not is_on_every_rank(error):
                self._abort()
            raise

    def _round(self, report: bytes, rows: np.ndarray = _NOTHING) -> np.ndarray:
        """Send small `rows` of bytes under a digest of `report`. If any differs, all raise."""
        if self.size == 1:
            return rows
        frames, end = np.zeros((self.size, _HEADER + _ROOM), np.uint8), _HEADER + rows.shape[1]
        frames.view(np.int64)[:, :2], frames[:, _HEADER:end] = (len(report), crc32(report)), rows
        headers = (frames := self._transpose(frames)).view(np.int64)[:, :2]
        if (headers != headers[0]).any():
            padded = np.frombuffer(report.ljust(headers[:, 0].max()), np.uint8)
            reports = self._transpose(np.tile(padded, (self.size, 1)))
            raise on_every_rank(_first_error([json.loads(row.tobytes()) for row in reports]))
        return frames[:, _HEADER:end]

    def _transpose(self, rows: np.ndarray) -> np.ndarray:
        """`all_to_all` for bytes, which the ranks are known to have equally many of."""
        with self._transport_errors():
            if self._window and rows.size <= CAPACITY:
                return self._window.all_to_all(rows)
            came = np.empty_like(rows)
            self._group.alltoall_base(torch.from_numpy(came), torch.from_numpy(rows), [], []).wait()
            return came

    def _exchange_by_gloo(
        self, outgoing: np.ndarray, sends: Runs, incoming: np.ndarray, receives: Runs
    ) -> Iterator[Callable[[], object]]:
        for rank, run in receives.items():
            yield self._group.recv([torch.from_numpy(incoming[run])], rank, 0).wait
        for rank, run in sends.items():
            yield self._group.send([torch.from_numpy(outgoing[run])], rank, 0).wait

    @contextmanager
    def _transport_errors(self) -> Iterator[None]:
        """Turn a failure of the transport into a `RankError`."""
        if self._group is None and self.size > 1:
            raise RankError("an earlier failure has cut this rank off; start the job again")
        try:
            yield
        except RuntimeError as error:
            # The frames hold the group, whose open connections would keep the others waiting.
            traceback.clear_frames(error.__traceback__)
            self._abort()
            raise RankError(
                f"rank {self.rank} lost contact with another rank, which has died, failed, or not "
                f"answered within {self.timeout:g} s. See its output; if it is merely slow, raise "
                "the timeout"
            ) from error

    def close(self) -> None:
        """Close the connections, so that a rank that waits for this one learns of it at once."""
        if self._window is not None:
            self._window.close()
        while self._requests:
            self._requests.popitem()[1].clear()
        groups = self._group, self.device_group
        self._group = self.device_group = self._window = None
        for group in groups:
            if group is not None and dist.is_initialized():
                with suppress(ValueError):  # The program has replaced the default group.
                    dist.destroy_process_group(group)

    def _abort(self) -> None:
        """`close`, without waiting for what the device has queued. A single rank can go on."""
        if self.size == 1:
            return
        if self.device_group is not None:
            self.device_group.abort()
        self.close()


def on_every_rank(error: Exception) -> Exception:
    """`error`, marked as one that all ranks are about to raise."""
    vars(error)["on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """Whether all ranks are raising `error`, and so are still in step."""
    return "on_every_rank" in vars(error)


def _report(failure: tuple[str, str] | None = None, **settings: Any) -> bytes:
    return json.dumps([failure, {key: str(value) for key, value in settings.items()}]).encode()


@lru_cache
def _of(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return _report(the_part=f"{dtype} of shape {shape[1:]}")


def _first_error(reports: list[Any]) -> Exception:
    for failure, _ in reports:
        if failure:
            return _ERROR_TYPES[failure[0]](failure[1])
    first = reports[0][1]
    rank, other = next((i, other) for i, (_, other) in enumerate(reports) if other != first)
    if first.keys() != other.keys():
        return RuntimeError(f"ranks 0 and {rank} are in different calls; all must make the same")
    key = next(key for key in first if first[key] != other[key])
    return ValueError(
        f"{key.replace('_', ' ')} is {first[key]} on rank 0 and {other[key]} on rank {rank}; "
        "expected the same on every rank"
    )


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def _runs(rows: np.ndarray, counts: Counts) -> tuple[np.ndarray, Runs]:
    """The bytes of some rows, and which of them are for each rank that has any."""
    start, width = 0, rows[:1].nbytes
    runs = {rank: slice(start, start := start + width * count) for rank, count in counts.items()}
    return _bytes(rows), {rank: run for rank, run in runs.items() if run.stop > run.start}
