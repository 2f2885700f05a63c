"""`BlockMask`: which keys each query attends to, and how masks are combined and looked at."""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsekit.kernels.masks import FULL, Integers, TiledMask

from .._core.dense import eager
from . import _display, _patterns
from ._arguments import integers
from ._constructors import Constructors
from ._plan import Plan, new_handle


class BlockMask(Constructors["BlockMask"]):
    """Which keys each query attends to: exact to the element, and stored by blocks.

    A block is full, partial or skipped. Attention costs in proportion to the blocks kept, and pays
    for masking only in the partial ones. Build a mask with one of the class methods, and combine
    masks with ``&`` and ``|``. It is immutable, and serves every device and type. Reuse it, since
    it keeps its schedule for each device. Each distinct partial block takes a bit an element.

    Attributes
    ----------
    shape : tuple of int
        The numbers of queries and of keys. Any other lengths are refused.
    batch, heads : int
        How many batch items and query heads have masks of their own; 1 where they share one.
    block_size : int
        The side of a block, in tokens.

    Examples
    --------
    >>> from sparsekit.attention import BlockMask
    >>> print(BlockMask.sliding_window(640, 255) | BlockMask.global_tokens(640, [0]))
    BlockMask(640 × 640, blocks of 128: 4 full, 14 partial, 72.0% kept)
    ░░░░░░░░░░
    ██░░· · ·
    ░░██░░· ·
    ░░░░██░░·
    ░░· ░░██░░
    ██ full  ░░ partial  · skipped
    """

    shape: tuple[int, int]
    batch: int
    heads: int
    block_size: int
    tiled: TiledMask
    """What the kernels are given. Its form is not public."""
    _handle: Tensor

    __array_ufunc__ = None  # Or NumPy would apply & and | to each of its elements.

    def __init__(self, tiled: TiledMask, batch: int = 1) -> None:
        if not isinstance(tiled, TiledMask):
            raise TypeError(
                f"BlockMask was given a {type(tiled).__name__}; build one with "
                "BlockMask.from_dense, from_blocks, from_sparse, or a pattern such as causal"
            )
        self.__dict__.update(
            tiled=tiled,
            shape=tiled.shape,
            block_size=tiled.block_size,
            batch=batch,
            heads=tiled.planes // batch,
            _handle=new_handle(Plan(tiled, batch)),
        )

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and not name.startswith("_"):
            raise AttributeError(f"a BlockMask is immutable, so {name} stays; build a new mask")
        vars(self)[name] = value

    @staticmethod
    def _from_tiles(tiled: TiledMask, batch: int = 1) -> "BlockMask":
        return BlockMask(tiled, batch)

    # From other masks

    @staticmethod
    @eager
    def stack(
        masks: Sequence["BlockMask"], axis: Literal["heads", "batch"] = "heads"
    ) -> "BlockMask":
        """Join masks of one shape, so that each head, or each batch item, has its own.

        Parameters
        ----------
        masks : sequence of BlockMask
            Their other axis broadcasts.
        axis : {"heads", "batch"}

        Returns
        -------
        BlockMask
            In the smallest of their block sizes.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.stack([BlockMask.documents([128, 128]), BlockMask.documents([256])], "batch")
        BlockMask(256 × 256, batch of 2, blocks of 128: 6 full, 0 partial, 75.0% kept)
        """
        if axis not in ("heads", "batch"):
            raise ValueError(f"axis is {axis!r}; expected 'heads' or 'batch'")
        if isinstance(masks, BlockMask):
            raise TypeError("masks is one BlockMask; expected a list of them")
        masks = list(masks)
        if not masks or not all(isinstance(mask, BlockMask) for mask in masks):
            raise TypeError("masks is empty, or holds something else; expected BlockMasks")
        if axis == "batch":
            tiled = _patterns.stacked(_aligned(masks, None, _common(masks, "heads")))
            return BlockMask(tiled, sum(mask.batch for mask in masks))
        batch = _common(masks, "batch")
        items = np.concatenate([np.arange(batch).repeat(mask.heads) for mask in masks])
        tiled = _patterns.stacked(_aligned(masks, batch, None))
        return BlockMask(tiled.select(items.argsort(kind="stable")), batch)

    @eager
    def select(
        self, *, batch: Any = None, heads: Any = None, block_rows: Any = None
    ) -> "BlockMask":
        """The mask of some batch items, heads or block rows.

        Parameters
        ----------
        batch, heads : slice or sequence of int, optional
            In any order. An axis that shares one mask stays shared, whatever is selected.
        block_rows : slice or sequence of int, optional
            In any order, except that a last block row that is short must stay last.

        Returns
        -------
        BlockMask

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.causal(512).select(block_rows=[0, 3]).blocks_per_row
        array([[[1, 4]]])
        """
        items, chosen = _chosen("batch", batch, self.batch), _chosen("heads", heads, self.heads)
        if not len(items) or not len(chosen):
            raise ValueError("batch or heads selects nothing; expected at least one of each")
        height = self.tiled.grid[0]
        rows = None if block_rows is None else integers("block_rows", block_rows, height)
        if rows is not None and self.shape[0] % self.block_size and height - 1 in rows[:-1]:
            raise ValueError(
                f"block_rows has the short block row {height - 1} before its end; put it last"
            )
        planes = (items[:, None] * self.heads + chosen).ravel()
        return BlockMask(self.tiled.select(planes, rows), len(items))

    def __and__(self, other: "BlockMask") -> "BlockMask":
        return self._combined(other, np.bitwise_and)

    def __or__(self, other: "BlockMask") -> "BlockMask":
        return self._combined(other, np.bitwise_or)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a BlockMask has no truth value; combine masks with & and |, not with `and` and `or`, "
            "and test for one with `is not None`"
        )

    @eager
    def _combined(self, other: "BlockMask", operation: np.ufunc) -> "BlockMask":
        if not isinstance(other, BlockMask):
            raise TypeError(
                f"a BlockMask was combined with a {type(other).__name__}; expected another "
                "BlockMask. Convert it with BlockMask.from_dense"
            )
        batch, heads = _common([self, other], "batch"), _common([self, other], "heads")
        first, second = _aligned([self, other], batch, heads)
        return BlockMask(_patterns.combined(first, second, operation), batch)

    # Looking at it

    @property
    def blocks_per_row(self) -> NDArray[np.int64]:
        """How many blocks each block row keeps: (batch, heads, block rows)."""
        return self.tiled.kept_per_row.reshape(self.batch, self.heads, self.tiled.grid[0])

    @property
    def full_blocks(self) -> int:
        """How many blocks keep every element, over all the heads and batch items."""
        return int(np.count_nonzero(self.tiled.kinds == FULL))

    @property
    def partial_blocks(self) -> int:
        """How many blocks keep only some elements, or overhang the mask's edge."""
        return len(self.tiled.kinds) - self.full_blocks

    @property
    def density(self) -> float:
        """The share of the blocks that is kept, and so of the work of dense attention."""
        height, width = self.tiled.grid
        return len(self.tiled.kinds) / max(self.tiled.planes * height * width, 1)

    def to_dense(self) -> Tensor:
        """Every element, as ``scaled_dot_product_attention`` takes them.

        Returns
        -------
        tensor
            Booleans on the host, (batch, heads, queries, keys), less leading axes that are shared.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.causal(2).to_dense().tolist()
        [[True, False], [True, True]]
        """
        dense = torch.from_numpy(np.ascontiguousarray(self.tiled.to_dense()))
        if self.batch > 1:
            return dense.reshape(self.batch, self.heads, *self.shape)
        return dense if self.heads > 1 else dense[0]

    def plot(self, ax: Any = None, *, head: int = 0, item: int = 0) -> Any:
        """Draw the mask: its elements up to 1,024 tokens, and its blocks beyond that.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default, those of a new figure.
        head, item : int
            Which head of which batch item.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.causal(512).plot(Figure().subplots()).get_title()
        '62.5% of the blocks of 128 kept'
        """
        items, heads = _chosen("item", [item], self.batch), _chosen("head", [head], self.heads)
        one = self.select(batch=items, heads=heads)
        title = f"{one.density:.1%} of the blocks of {self.block_size} kept"
        return _display.plot(one.tiled, title, ax)

    def __repr__(self) -> str:
        batch = f"batch of {self.batch}, " * (self.batch > 1)
        heads = f"{self.heads} heads, " * (self.heads > 1)
        return (
            f"BlockMask({self.shape[0]:,} × {self.shape[1]:,}, {batch}{heads}blocks of "
            f"{self.block_size}: {self.full_blocks:,} full, {self.partial_blocks:,} partial, "
            f"{self.density:.1%} kept)"
        )

    def __str__(self) -> str:
        which = f"The first of {self.tiled.planes}:\n" * (self.tiled.planes > 1)
        return f"{self!r}\n{which}{_display.as_text(self.tiled.select([0]))}"

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockMask, (self.tiled, self.batch)


def _chosen(name: str, wanted: Any, count: int) -> Integers:
    """What is selected along an axis. One that is shared serves any number of heads or items."""
    if wanted is None or (count == 1 and isinstance(wanted, slice)):
        return np.arange(count)
    if count == 1:
        return np.zeros_like(integers(name, wanted)[:1])
    return integers(name, wanted, count)


def _common(masks: Sequence[BlockMask], axis: str) -> int:
    """The length to which an axis of the masks broadcasts."""
    counts: set[int] = {getattr(mask, axis) for mask in masks}
    if len(counts - {1}) > 1:
        raise ValueError(f"the masks have {axis} {sorted(counts)}; expected the same number, or 1")
    return max(counts)


def _aligned(masks: Sequence[BlockMask], batch: int | None, heads: int | None) -> list[TiledMask]:
    """The masks, broadcast along each axis that is given."""
    if len(shapes := {mask.shape for mask in masks}) > 1:
        raise ValueError(f"the masks have shapes {sorted(shapes)}; build them for the same lengths")
    aligned = []
    for mask in masks:
        own = np.arange(mask.tiled.planes).reshape(mask.batch, mask.heads)
        planes = np.broadcast_to(own, (batch or mask.batch, heads or mask.heads)).ravel()
        aligned.append(mask.tiled if len(planes) == own.size else mask.tiled.select(planes))
    return aligned
