"""The class methods that build a `BlockMask` from an array or from a pattern."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from sparsekit.kernels.masks import BandMask, TiledMask, from_elements, from_intervals, grid_of

from .._core.dense import eager
from . import _arguments, _patterns
from ._arguments import integer, integers

Length = int | tuple[int, int]
Mask = TypeVar("Mask")


class Constructors(ABC, Generic[Mask]):
    """The base of `BlockMask`. Each method checks its arguments, and leaves the tiles to others."""

    @staticmethod
    @abstractmethod
    def _from_tiles(tiled: TiledMask, batch: int = 1) -> Mask: ...

    # From arrays

    @classmethod
    @eager
    def from_dense(cls, element_mask: Any, block_size: int = 128) -> Mask:
        """The mask that ``scaled_dot_product_attention`` takes as a boolean ``attn_mask``.

        Parameters
        ----------
        element_mask : array_like or tensor
            True where a query attends to a key. Of shape (queries, keys), (heads, queries, keys)
            or (batch, heads, queries, keys). Queries and keys do not broadcast, so ``expand`` a
            mask of padded keys first; that copies nothing.
        block_size : int
            The side of a block, in tokens.

        Returns
        -------
        BlockMask

        Raises
        ------
        TypeError
            If `element_mask` holds floats, or integers other than 0 and 1.

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.from_dense([[True, False], [True, True]], block_size=1)
        BlockMask(2 × 2, blocks of 1: 3 full, 0 partial, 75.0% kept)
        """
        # Torch adds a floating-point mask to the scores, so one has two opposite readings.
        elements = _arguments.flags("element_mask", element_mask, floats=False)
        return cls._from_tiles(
            from_elements(elements, _arguments.block_size(block_size)), len(elements)
        )

    @classmethod
    @eager
    def from_blocks(
        cls, block_layout: Any, block_size: int = 128, *, shape: Length | None = None
    ) -> Mask:
        """Keep whole blocks.

        Parameters
        ----------
        block_layout : array_like, tensor or sparse matrix
            True for each block that is kept, with leading axes as in `from_dense`.
        block_size : int
            The side of a block, in tokens.
        shape : int or (int, int), optional
            The numbers of queries and keys, if they end inside the last blocks.

        Returns
        -------
        BlockMask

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
        return cls._from_tiles(_patterns.blocks(shape, size, batch * heads, where), batch)

    @classmethod
    @eager
    def from_sparse(cls, matrix: Any, block_size: int = 128) -> Mask:
        """Keep the elements at which a sparse matrix is not zero, as for attention on a graph.

        Parameters
        ----------
        matrix : sparse matrix, Operator or torch sparse tensor
            Of shape (queries, keys). A stored zero is not kept.
        block_size : int
            The side of a block, in tokens.

        Returns
        -------
        BlockMask

        Examples
        --------
        >>> import scipy.sparse
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.from_sparse(scipy.sparse.eye_array(512))
        BlockMask(512 × 512, blocks of 128: 0 full, 4 partial, 25.0% kept)
        """
        shape, queries, keys = _arguments.nonzeros("matrix", matrix)
        return cls._from_tiles(
            _patterns.entries(shape, _arguments.block_size(block_size), queries, keys)
        )

    # Patterns

    @classmethod
    @eager
    def causal(cls, length: Length, *, offset: int = 0, block_size: int = 128) -> Mask:
        """Each query attends to its own position and to all before it.

        Parameters
        ----------
        length : int or (int, int)
            The number of tokens, or of queries and of keys.
        offset : int
            The position of the first query among the keys. The default is that of torch's
            ``is_causal``; queries that follow cached keys need ``keys - queries``.
        block_size : int
            The side of a block, in tokens.

        Returns
        -------
        BlockMask

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.causal((2, 4), offset=2).to_dense().int()
        tensor([[1, 1, 1, 0],
                [1, 1, 1, 1]], dtype=torch.int32)
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        return cls._from_tiles(BandMask(shape, size, -shape[0], _arguments.offset(offset) + 1))

    @classmethod
    @eager
    def sliding_window(
        cls, length: Length, before: int, after: int = 0, *, offset: int = 0, block_size: int = 128
    ) -> Mask:
        """Each query attends to its own position, to so many `before` it and so many `after` it.

        Parameters
        ----------
        before, after : int
            A causal window of 1,024 tokens has ``before=1023``.
        length, offset, block_size
            As in `causal`.

        Returns
        -------
        BlockMask

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.sliding_window(6, before=2, after=1).to_dense()[3].tolist()
        [False, True, True, True, True, False]
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        own = _arguments.offset(offset)
        start, stop = own - integer("before", before, 0), own + integer("after", after, 0) + 1
        return cls._from_tiles(BandMask(shape, size, start, stop))

    @classmethod
    @eager
    def dilated(
        cls, length: Length, stride: int, *, span: int = 1, offset: int = 0, block_size: int = 128
    ) -> Mask:
        """Position ``i`` attends to ``j`` where `stride` divides ``i // span - j // span``.

        Single tokens at a short stride fall into every block, so nothing is skipped; with
        ``span=block_size`` one block in `stride` is kept. A `span` that shares no factor with the
        block size makes up to ``span² × stride`` distinct partial blocks, which can take gigabytes.
        A mask that would not fit raises `MemoryError`.

        Parameters
        ----------
        stride : int
            One run of keys in so many is kept.
        span : int
            The number of tokens in a run.
        length, offset, block_size
            As in `causal`.

        Returns
        -------
        BlockMask

        Examples
        --------
        >>> from sparsekit.attention import BlockMask
        >>> BlockMask.dilated(1024, 4, span=128)
        BlockMask(1,024 × 1,024, blocks of 128: 16 full, 0 partial, 25.0% kept)
        """
        shape, size = _arguments.lengths("length", length), _arguments.block_size(block_size)
        steps = integer("stride", stride, 1), integer("span", span, 1), _arguments.offset(offset)
        return cls._from_tiles(_patterns.dilated(shape, size, *steps))

    @classmethod
    @eager
    def global_tokens(
        cls, length: Length, tokens: int | Sequence[int], *, offset: int = 0, block_size: int = 128
    ) -> Mask:
        """Some tokens attend to all, and all attend to them.

        Parameters
        ----------
        tokens : int or sequence of int
            How many leading tokens they are, or their positions among the keys.
        length, offset, block_size
            As in `causal`.

        Returns
        -------
        BlockMask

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
        return cls._from_tiles(
            _patterns.rows_and_columns(shape, size, keys - _arguments.offset(offset), keys)
        )

    @classmethod
    @eager
    def documents(
        cls, lengths: Sequence[int], *, length: int | None = None, block_size: int = 128
    ) -> Mask:
        """Documents packed end to end, each attending to itself alone.

        Parameters
        ----------
        lengths : sequence of int
            The number of tokens in each document.
        length : int, optional
            That of the whole sequence, if padding follows. Padding sees nothing, and is not seen.
        block_size : int
            The side of a block, in tokens.

        Returns
        -------
        BlockMask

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
        return cls._from_tiles(from_intervals((length, length), size, starts, stops))
