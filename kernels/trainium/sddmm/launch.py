"""A pattern on a logical core, for products whose values change from call to call.

The core's layouts are filled on the host, so values and samples pass through it.
"""

from functools import cached_property
from typing import Any, Final

import numpy as np

from ...arrays import Array, HostMatrix, dtype_of, with_data
from ...interchange import FLOAT32
from ...interface import Packed
from ...optional import Pattern
from .. import packing
from ..bsr.layout import BLOCK, Blocking
from ..device import LogicalCore
from ..matrix import NeuronMatrix
from ..vector.layout import PaddedVectors, padded_length

_FEATURES_PER_LAUNCH: Final = 2 * BLOCK


class NeuronPattern(Pattern[Array]):
    """The pattern of `packed`. If `places` is given, its value i is the caller's `places[i]`."""

    def __init__(
        self,
        core: LogicalCore,
        packed: Packed[Array, PaddedVectors],
        places: np.ndarray | None = None,
    ) -> None:
        assert isinstance(packed, NeuronMatrix)
        self._core, self._layout, self._places = core, packed.general_layout, places
        self._host: HostMatrix = packed.unpack()
        self._packings: dict[np.dtype, Packed[Array, PaddedVectors]] = {packed.dtype: packed}

    @cached_property
    def T(self) -> "NeuronPattern":
        host = self._host
        places = np.arange(host.data.size) if self._places is None else self._places
        numbered = with_data(host, places.reshape(host.data.shape), copy=True)
        numbered = numbered.T.asformat(host.format)
        blank = with_data(numbered, np.zeros(numbered.data.shape, FLOAT32))
        packed = packing.pack(self._core, blank, FLOAT32, self._layout)
        return NeuronPattern(self._core, packed, numbered.data.ravel())

    def multiply(self, values: Array, dense: Array) -> Array:
        dtype, (batch, _, k) = dtype_of(dense), dense.shape
        if dtype not in self._packings:
            blank = with_data(self._host, np.zeros_like(self._host.data))
            self._packings[dtype] = packing.pack(self._core, blank, dtype, self._layout)
        out = self._core.zeros(batch, self._host.shape[0], k, dtype=dtype)
        for item, data in enumerate(self._core.download(values)):
            placed = data if self._places is None else data[self._places]
            out[item] = self._packings[dtype].with_values(placed).multiply(dense[item])
        return out

    def sample(self, left: Array, right: Array) -> Array:
        if self._layout != "bsr":
            raise ValueError(
                f"the layout is {self._layout!r}, and {self._core.name} samples products, as "
                "sddmm and the gradients of stored values need, in blocks only. Pass layout='bsr'"
            )
        out = np.zeros((len(left), self._host.data.size), dtype_of(left))
        if out.size and left.shape[2]:
            places = slice(None) if self._places is None else self._places
            for item, samples in enumerate(out):
                samples[places] = self._blocking.read(self._sample(left[item], right[item]))
        return self._core.upload(out)

    @cached_property
    def _blocking(self) -> Blocking:
        return Blocking(self._host)

    def _sample(self, left: Array, right: Array) -> list[np.ndarray]:
        """The blocks of each part, summed on the core over as many launches as k needs."""
        core, parts = self._core, self._blocking.parts
        sums: list[Any] = [0] * len(parts)
        for start in range(0, left.shape[1], _FEATURES_PER_LAUNCH):
            features = slice(start, start + _FEATURES_PER_LAUNCH)
            rows, columns = (self._transposed(factor[:, features]) for factor in (left, right))
            for i, part in enumerate(parts):
                operands = rows[:, part.first_row * BLOCK :], columns, part.structure.key
                sums[i] = sums[i] + core.launch(core.kernels.sddmm.sample_blocks, *operands)
        return list(map(core.download, sums))

    def _transposed(self, factor: Array) -> Array:
        """The transpose of a factor, padded with zeros to whole blocks."""
        n, k = factor.shape
        padded = self._core.zeros(k, padded_length(n), dtype=dtype_of(factor))
        padded[:, :n] = factor.T
        return padded
