"""What a solve keeps in SBUF, whether that fits, and the tables that put its vectors in order.

Each core holds an equal run of the rows of every vector, `depth` of them in each partition.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from ...arrays import Array
from ..bsr.layout import BLOCK, Structure
from ..csr import layout as csr
from ..dia import layout as dia
from ..hardware import PARTITIONS, SBUF_BYTES
from ..registry import Keyed

MAX_STEPS: Final = 256
"""In one launch of `krylov_steps`."""

MAX_ARNOLDI_STEPS: Final = 32
"""In one launch of `gmres_cycle`. Only the host sees when they reach the goal."""

TRIPS_PER_ROUND: Final = 4
"""After so many trips of its device loop, a launch looks whether it can skip the rest."""

RECORD: Final = 4
"""The scalars that a step reports, at most."""

SQUARES: Final = 0
"""The place of `‖r‖²` among them."""

STEP_LENGTH: Final = 2
"""That of alpha, or of 1 / gamma in MINRES. It is zero at a breakdown."""

WINDOW_DEPTH: Final = 1024
"""The rows of a partition that resident diagonals multiply at a time."""

SPREAD: Final = 8
"""The block rows that each column tile of the Tensor engine sums side by side."""

_BASIS_ELEMENTS: Final = 4096
# Of each partition, less the tile of ones, an identity, the scalars and their alignment.
_SBUF_ELEMENTS: Final = SBUF_BYTES // 4 - 1024
_STREAMING_ELEMENTS: Final = 4 * dia.TILE_ELEMENTS

ProductPlan: TypeAlias = csr.Plan | dia.Plan | Structure


class Operands(NamedTuple):
    """A packed matrix as a solver's kernel takes it: `A[order][:, order]`, if there is an order."""

    plan: ProductPlan
    dense: Array | None = None
    """Its diagonals or its blocks."""
    indices: Array | None = None
    values: Array | None = None
    targets: Array | None = None
    order: csr.Integers | None = None

    @property
    def arrays(self) -> tuple[Array | None, ...]:
        return self.dense, self.indices, self.values, self.targets


class Workspace(NamedTuple):
    """How many vectors and scalars outlive a step, and the vectors and scalars that do not."""

    vectors: int
    scalars: int
    temporaries: int
    reported: int

    def state_width(self, depth: int) -> int:
        """The elements of a partition that pass from launch to launch, with a flag of activity."""
        return self.vectors * depth + self.scalars + 1


WORKSPACES: Final = {
    "cg": Workspace(3, 1, 1, 3),
    "bicgstab": Workspace(4, 1, 3, 4),
    "minres": Workspace(7, 8, 1, 4),
}


class Basis(NamedTuple):
    """GMRES's basis, as `chunks` of so many `members`, which are read from HBM together."""

    chunks: int
    members: int

    @classmethod
    def of(cls, restart: int, depth: int) -> "Basis":
        chunks = -(-(restart + 1) // max(1, _BASIS_ELEMENTS // depth))
        return cls(chunks, -(-(restart + 1) // chunks))

    @property
    def size(self) -> int:
        return self.chunks * self.members


@dataclass(frozen=True)
class Plan(Keyed):
    """What a solver's kernel is traced for."""

    product: ProductPlan
    is_resident: bool
    """Whether the matrix stays in SBUF, or is read from HBM at each step."""
    batched: bool

    @property
    def unroll(self) -> int:
        """The steps in a trip of the loop. Beside a streamed product, a trip costs little."""
        return 4 if self.is_resident else 1


class Needs(NamedTuple):
    """Elements of a partition of SBUF that are `held` throughout, and needed only `briefly`."""

    held: int
    briefly: int

    @classmethod
    def of_steps(cls, method: str, depth: int, has_diagonal: bool) -> "Needs":
        vectors, _, temporaries, _ = WORKSPACES[method]
        return cls((vectors + temporaries + has_diagonal) * depth, depth)

    @classmethod
    def of_cycle(cls, restart: int, depth: int, has_diagonal: bool) -> "Needs":
        basis = Basis.of(restart, depth)
        return cls((2 + has_diagonal) * depth + 8 * basis.size, (2 * basis.members + 1) * depth)

    @classmethod
    def of_diagonals(cls, count: int, depth: int) -> "Needs":
        return cls(count * depth, 3 * WINDOW_DEPTH)

    @classmethod
    def of_blocks(cls, count: int, block_rows: int) -> "Needs":
        return cls(count * BLOCK + SPREAD * (block_rows + 1), block_rows + 2 * BLOCK)

    @classmethod
    def of_streaming(cls) -> "Needs":
        return cls(0, _STREAMING_ELEMENTS)

    def fits_with(self, other: "Needs") -> bool:
        return self.held + other.held + max(self.briefly, other.briefly) <= _SBUF_ELEMENTS


def order_table(
    order: csr.Integers | None, rows: int, cores: int, by_blocks: bool, batched: bool
) -> csr.Integers:
    """The (2 * 128 * cores, depth) gathers that bring a vector into a solve's order, then back.

    `by_blocks` gives a tile a column for each block row, where it otherwise has consecutive rows.
    """
    entering = np.arange(rows, dtype=np.int32)
    if order is not None:
        entering[: len(order)] = order
    if by_blocks:
        entering = entering.reshape(cores, -1, PARTITIONS).swapaxes(1, 2).ravel()
    tiles = np.append(entering, np.argsort(entering)).reshape(2 * cores, PARTITIONS, -1)
    if batched:
        for start in range(0, tiles.shape[2], csr.MAX_SLOTS):
            batch = tiles[:, :, start : start + csr.MAX_SLOTS]
            batch[...] = csr.gather_order(batch.astype(np.int32))
    return tiles.reshape(2 * cores * PARTITIONS, -1).astype(np.int32)
