"""`BlockMask`: which keys each query attends to."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, NoReturn, ParamSpec

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparsekit.attention import _arguments, _display, _patterns
from sparsekit.attention._arguments import integer, integers
from sparsekit.attention._plan import Plan, new_handle
from sparsekit.kernels.masks import FULL, Integers, TiledMask, from_elements, grid_of

Length = int | tuple[int, int]
_Parameters = ParamSpec("_Parameters")


def _untraced(build: Callable[_Parameters, "BlockMask"]) -> Callable[_Parameters, "BlockMask"]:
    """Keep `torch.compile` from tracing NumPy code. Its own decorator takes seconds to import."""

    @wraps(build)
    def call(*arguments: _Parameters.args, **named: _Parameters.kwargs) -> "BlockMask":
        run: Any = torch.compiler.disable(build) if torch.compiler.is_compiling() else build
        mask: BlockMask = run(*arguments, **named)
        return mask

    return call


class BlockMask:
    """Which keys each query attends to: exact to the element, and stored by blocks.

    A block is full, partial or skipped. Attention costs in proportion to the blocks kept, and pays
    for masking only in the partial ones. Build a mask with one of the static methods, and combine
    masks with ``&`` and ``|``. It is immutable, and serves every device and type.

    Attributes
    ----------
    shape : tuple of int
        The numbers of queries and of keys. Any other lengths are refused.
    batch, heads : int
        How many batch items and query heads have masks of their own; 1 where they share one.
    block_size : int
    tiled : sparsekit.kernels.masks.TiledMask
        What the kernels are given.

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

    __array_ufunc__ = None  # Or NumPy would apply & and | to each of its elements.

    def __init__(self, tiled: TiledMask, batch: int = 1) -> None:
        if not isinstance(tiled, TiledMask):
            raise TypeError(
                f"BlockMask was given a {type(tiled).__name__}; build one with "
                "BlockMask.from_dense, from_blocks, from_sparse, or a pattern such as causal"
            )
        self.tiled, self.shape, self.block_size = tiled, tiled.shape, tiled.block_size
        self.batch, self.heads = batch, tiled.planes // batch
        self._handle = new_handle(Plan(tiled, batch))

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and not name.startswith("_"):
            raise AttributeError(f"a BlockMask is immutable, so {name} stays; build a new mask")
        vars(self)[name] = value

    # From arrays

    @staticmethod
    @_untraced
    def from_dense(element_mask: Any, block_size: int = 128) -> "BlockMask":
        """The mask that ``scaled_dot_product_attention`` takes as a boolean ``attn_mask``.

        Parameters
        ----------
        element_mask : array_like or tensor
            True where a query attends to a key. Of shape (queries, keys), (heads, queries, keys)
            or (batch, heads, queries, keys). Queries and keys do not broadcast, so ``expand`` a
            mask of padded keys first; that copies nothing.
        block_size : int

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.from_dense([[True, False], [True, True]], block_size=1)
        BlockMask(2 × 2, blocks of 1: 3 full, 0 partial, 75.0% kept)
        """
        # Torch adds a floating-point mask to the scores, so one has two opposite readings.
        elements = _arguments.flags("element_mask", element_mask, floats=False)
        return BlockMask(from_elements(elements, _arguments.block_size(block_size)), len(elements))

    @staticmethod
    @_untraced
    def from_blocks(
        block_layout: Any, block_size: int = 128, *, shape: Length | None = None
    ) -> "BlockMask":
        """Keep whole blocks.

        Parameters
        ----------
        block_layout : array_like, tensor or sparse matrix
            True for each block that is kept, with leading axes as in `from_dense`.
        block_size : int
        shape : int or (int, int), optional
            The numbers of queries and keys, if they end inside the last blocks.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.from_blocks([[1, 0], [0, 1]], shape=200)
        BlockMask(200 × 200, blocks of 128: 1 full, 1 partial, 50.0% kept)
        """
        size = _arguments.block_size(block_size)
        if _arguments.is_sparse(block_layout):
            (height, width), rows, columns = _arguments.nonzeros("block_layout", block_layout)
            batch, heads, where = 1, 1, [np.zeros_like(rows), rows, columns]
        else:
            layout = _arguments.flags("block_layout", block_layout, floats=True)
            batch, heads, height, width = layout.shape
            where = list(layout.reshape(batch * heads, height, width).nonzero())
        shape = _arguments.lengths(
            "shape", (height * size, width * size) if shape is None else shape
        )
        if (grid := grid_of(shape, size)) != (height, width):
            raise ValueError(
                f"block_layout has {height} × {width} blocks; expected {grid[0]} × {grid[1]} for "
                f"shape={shape} and block_size={size}"
            )
        return BlockMask(_patterns.blocks(shape, size, batch * heads, where), batch)

    @staticmethod
    @_untraced
    def from_sparse(matrix: Any, block_size: int = 128) -> "BlockMask":
        """Keep the elements at which a sparse matrix is not zero, as for attention on a graph.

        Parameters
        ----------
        matrix : sparse matrix, Operator or torch sparse tensor
            Of shape (queries, keys). A stored zero is not kept.
        block_size : int

        Examples
        --------
        >>> import scipy.sparse
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.from_sparse(scipy.sparse.eye_array(512))
        BlockMask(512 × 512, blocks of 128: 0 full, 4 partial, 25.0% kept)
        """
        shape, queries, keys = _arguments.nonzeros("matrix", matrix)
        return BlockMask(_patterns.entries(shape, _arguments.block_size(block_size), queries, keys))

    # Patterns

    @staticmethod
    @_untraced
    def causal(length: Length, *, offset: int = 0, block_size: int = 128) -> "BlockMask":
        """Each query attends to its own position and to all before it.

        Parameters
        ----------
        length : int or (int, int)
            The number of tokens, or of queries and of keys.
        offset : int
            The position of the first query among the keys. The default is that of torch's
            ``is_causal``; queries that follow cached keys need ``keys - queries``.
        block_size : int

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.causal((2, 4), offset=2).to_dense().int()
        tensor([[1, 1, 1, 0],
                [1, 1, 1, 1]], dtype=torch.int32)
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        own = np.arange(shape[0]) + integer("offset", offset)
        return BlockMask(_patterns.intervals(shape, size, np.zeros_like(own), own + 1))

    @staticmethod
    @_untraced
    def sliding_window(
        length: Length, before: int, after: int = 0, *, offset: int = 0, block_size: int = 128
    ) -> "BlockMask":
        """Each query attends to its own position, to so many `before` it and so many `after` it.

        A causal window of 1,024 tokens has ``before=1023``. The other arguments are as in `causal`.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.sliding_window(6, before=2, after=1).to_dense()[3].tolist()
        [False, True, True, True, True, False]
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        own = np.arange(shape[0]) + integer("offset", offset)
        starts, stops = own - integer("before", before, 0), own + integer("after", after, 0) + 1
        return BlockMask(_patterns.intervals(shape, size, starts, stops))

    @staticmethod
    @_untraced
    def dilated(
        length: Length, stride: int, *, span: int = 1, offset: int = 0, block_size: int = 128
    ) -> "BlockMask":
        """Position ``i`` attends to ``j`` where `stride` divides ``i // span - j // span``.

        Single tokens at a short stride fall into every block, so nothing is skipped; with
        ``span=block_size`` one block in `stride` is kept. The other arguments are as in `causal`.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.dilated(1024, 4, span=128)
        BlockMask(1,024 × 1,024, blocks of 128: 16 full, 0 partial, 25.0% kept)
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        steps = integer("stride", stride, 1), integer("span", span, 1), integer("offset", offset)
        return BlockMask(_patterns.dilated(shape, size, *steps))

    @staticmethod
    @_untraced
    def global_tokens(
        length: Length, tokens: int | Sequence[int], *, offset: int = 0, block_size: int = 128
    ) -> "BlockMask":
        """Some tokens attend to all, and all attend to them.

        `tokens` lists their positions among the keys, or says how many leading ones they are. The
        other arguments are as in `causal`.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.global_tokens(512, 128)
        BlockMask(512 × 512, blocks of 128: 7 full, 0 partial, 43.8% kept)
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        if _arguments.is_integer(tokens):
            tokens = range(min(integer("tokens", tokens, 0), shape[1]))
        keys = integers("tokens", tokens, shape[1])
        return BlockMask(_patterns.crosses(shape, size, keys - integer("offset", offset), keys))

    @staticmethod
    @_untraced
    def documents(
        lengths: Sequence[int], *, length: int | None = None, block_size: int = 128
    ) -> "BlockMask":
        """Documents packed end to end, each attending to itself alone.

        Parameters
        ----------
        lengths : sequence of int
            The number of tokens in each document.
        length : int, optional
            That of the whole sequence, if padding follows. Padding sees nothing, and is not seen.
        block_size : int

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.documents([256, 200], length=512) & BlockMask.causal(512)
        BlockMask(512 × 512, blocks of 128: 1 full, 5 partial, 37.5% kept)
        """
        counts, size = integers("lengths", lengths), _arguments.block_size(block_size)
        ends, total = counts.cumsum(), int(counts.sum())
        length = total if length is None else integer("length", length, total)
        padding = np.full(length - total, total)
        starts, stops = (np.append(at.repeat(counts), padding) for at in (ends - counts, ends))
        return BlockMask(_patterns.intervals((length, length), size, starts, stops))

    # From other masks

    @staticmethod
    @_untraced
    def stack(
        masks: Sequence["BlockMask"], axis: Literal["heads", "batch"] = "heads"
    ) -> "BlockMask":
        """Join masks of one shape, so that each head, or each batch item, has its own.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.stack([BlockMask.documents([128, 128]), BlockMask.documents([256])], "batch")
        BlockMask(256 × 256, batch of 2, blocks of 128: 6 full, 0 partial, 75.0% kept)
        """
        if axis not in ("heads", "batch"):
            raise ValueError(f"axis is {axis!r}; expected 'heads' or 'batch'")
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

    @_untraced
    def select(
        self, *, batch: Any = None, heads: Any = None, block_rows: Any = None
    ) -> "BlockMask":
        """The mask of some batch items, heads or block rows, each a slice or a list in any order.

        An axis that shares one mask stays shared, whatever is selected. A last block row that is
        short must stay last.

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
        return self._with(other, np.bitwise_and)

    def __or__(self, other: "BlockMask") -> "BlockMask":
        return self._with(other, np.bitwise_or)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a BlockMask has no truth value; combine masks with & and |, not with `and` and `or`, "
            "and test for one with `is not None`"
        )

    @_untraced
    def _with(self, other: "BlockMask", operation: np.ufunc) -> "BlockMask":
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
        """Every element, as a boolean tensor on the host, without leading axes that are shared."""
        dense = torch.from_numpy(np.ascontiguousarray(self.tiled.to_dense()))
        leading = (self.batch, self.heads) if self.batch > 1 else (self.heads,) * (self.heads > 1)
        return dense.reshape(*leading, *self.shape)

    def plot(self, ax: Any = None, *, head: int = 0, item: int = 0) -> Any:
        """Draw one head of one batch item on Matplotlib axes, new ones by default; return them."""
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
    return integers(name, wanted, count) if count > 1 else 0 * integers(name, wanted)[:1]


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
