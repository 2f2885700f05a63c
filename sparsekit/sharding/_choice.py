"""From a caller's `devices` to back ends, and whether several would be quicker than one."""

from collections.abc import Iterable, Sequence

from sparsekit.kernels import devices as list_devices
from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import HostMatrix
from sparsekit.kernels.optional import ShardBackend

from ._matrix import line_weights


def open_devices(argument: str, given: object) -> list[ShardBackend]:
    """The back ends for a list of devices, for a single one, or for all of a kind."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given] if ":" in str(given) else list_devices(str(given))
    backends = [get_backend(device).require(ShardBackend) for device in given]
    if len({backend.name.partition(":")[0] for backend in backends}) != 1:
        raise ValueError(
            f"{argument} is {[backend.name for backend in backends]}; expected one or more devices "
            "of one kind. sparsekit.devices() lists them"
        )
    return backends


def candidates(among: object) -> list[ShardBackend]:
    """What `"auto"` may use: by default, the machine's accelerators if it has any."""
    if among is None:
        among = list_devices()[-1].partition(":")[0]
    return list(dict.fromkeys(open_devices("among", among)))


def worthwhile(
    backends: Sequence[ShardBackend],
    matrix: HostMatrix,
    axis: int,
    itemsize: int,
    columns: int,
    resident: bool,
) -> Sequence[ShardBackend]:
    """As many of `backends` as give the quickest estimated product with so many `columns`."""
    costs = backends[0].costs(matrix, itemsize, columns) if len(backends) > 1 else None
    if costs is None or costs.product < costs.worth_sharing:
        return backends[:1]
    weights = line_weights(matrix, axis)
    indivisible = weights.max() / weights.sum()
    # Every device gets all of the operand or, by columns, gives all of a result. The other array is
    # cut up, which between devices that copy directly is more traffic too.
    cut, repeated = (matrix.shape[each] * columns * itemsize for each in (axis, 1 - axis))
    cut *= backends[0].copies_to_siblings

    def seconds(count: int) -> float:
        moved = 0 if resident else (count - 1) * (repeated + cut / count)
        work = costs.product * max(1 / count, indivisible)
        return float(count * costs.launch + work + moved / costs.bytes_per_second)

    return backends[: min(range(1, len(backends) + 1), key=seconds)]
