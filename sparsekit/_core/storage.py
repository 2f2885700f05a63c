"""What an `Operator` is made of: a packed matrix, where it lies, and the source of its values."""

import copy
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from sparsekit.kernels.algebra import CsrArrays
from sparsekit.kernels.arrays import Array, HostMatrix, as_tensor
from sparsekit.kernels.interface import Backend, Packed
from sparsekit.kernels.optional import Pattern, TensorBackend

from .arrangement import Arrangement, place
from .handles import Handles

if TYPE_CHECKING:
    from torch import Tensor

handles: Handles["Storage"] = Handles("an Operator")
_older_than_torch: WeakSet["Storage"] = WeakSet()


class Placement:
    """Where a matrix lies: here, whole on the one device that takes its operands."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @property
    def T(self) -> "Placement":
        """Where its transpose lies."""
        return self

    def pack(self, matrix: HostMatrix, dtype: np.dtype | None, layout: str) -> Packed:
        return self.backend.pack(matrix, dtype, layout)

    def pattern(self, packed: Packed) -> Pattern:
        return self.backend.require(TensorBackend).pattern(packed)


class Sparsity:
    """Stands for a pattern, whatever its values, and remembers those of its products."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        """How many products, one upon another, it is the result of."""
        self.products: WeakKeyDictionary[Sparsity, tuple[CsrArrays, Sparsity]] = WeakKeyDictionary()

    @cached_property
    def T(self) -> "Sparsity":
        return Sparsity(self.depth)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sparsity, ()


class Storage:
    """An immutable packed matrix, which knows where each value of the source matrix went."""

    def __init__(
        self,
        placement: Placement,
        packed: Packed,
        slots: Array | None,
        stored: int,
        layout: str,
        values_shape: tuple[int, ...],
    ) -> None:
        self.placement, self.backend, self._layout = placement, placement.backend, layout
        self._hold(packed)
        self.shape, self.slots, self.stored, self.sparsity = packed.shape, slots, stored, Sparsity()
        self.values_shape = values_shape
        self.slot_tensors: dict[Any, Any] = {}
        self.unmerged: np.ndarray | None = None
        """The source's values, if duplicates may have been summed into one block."""
        self._register()

    @staticmethod
    def arranged(
        placement: Placement,
        arrangement: Arrangement,
        dtype: np.dtype | None,
        layout: str,
        values_shape: tuple[int, ...],
    ) -> "Storage":
        """A host matrix, packed."""
        matrix, slots = arrangement.matrix, arrangement.slots
        packed = placement.pack(matrix, dtype, layout)
        return Storage(placement, packed, slots, matrix.data.size, layout, values_shape)

    def host_slots(self) -> np.ndarray | None:
        """The `slots`, wherever they lie, as a NumPy array."""
        slots = self.slots
        return slots if isinstance(slots, np.ndarray | None) else self.backend.to_host(slots)

    def values(self) -> np.ndarray:
        """A copy of the values, in the source's order and shape."""
        if self.unmerged is not None:
            return self.unmerged.copy()
        flat: np.ndarray = self.packed.unpack().data.ravel().astype(self.dtype, copy=False)
        return (flat if self.slots is None else flat[self.host_slots()]).reshape(self.values_shape)

    def with_values(self, values: np.ndarray) -> "Storage":
        """This pattern with `values`, in their own type."""
        if values.dtype != self.dtype:
            return self.repacked(self.placement, values, values.dtype)
        other = self._refilled(self.packed.with_values(self._placed(values)))
        other.unmerged = None if self.unmerged is None else values.copy()
        return other

    def with_tensor(self, values: Array) -> "Storage":
        """`with_values` for a tensor outside autograd."""
        return self.with_values(as_tensor(values).numpy(force=True))

    def diagonal(self) -> np.ndarray:
        """The main diagonal, on the host."""
        return np.asarray(self.packed.unpack().diagonal().astype(self.dtype, copy=False))

    def repacked(
        self, placement: Placement, values: np.ndarray, dtype: np.dtype | None
    ) -> "Storage":
        """This pattern with `values`, packed anew."""
        host = self.packed.unpack()
        host.data = self._placed(values).reshape(host.data.shape)
        arrangement = Arrangement(host, self.host_slots())
        other = Storage.arranged(placement, arrangement, dtype, self._layout, values.shape)
        other.unmerged = None if self.unmerged is None else values.astype(other.dtype)
        return other

    @cached_property
    def T(self) -> "Storage":
        other = self._transposed()
        other.sparsity = self.sparsity.T
        return other

    @cached_property
    def conjugate(self) -> "Storage":
        return self._conjugated()

    @cached_property
    def pattern(self) -> Pattern:
        return self.placement.pattern(self.packed)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        """Compiled code cannot make the `handle`, so it is made as soon as there is a torch."""
        if sys.modules.get("torch"):
            self.handle = handles.new(self)
        else:
            _older_than_torch.add(self)

    def _hold(self, packed: Packed) -> None:
        self.packed, self.dtype = packed, packed.dtype
        # The name of the narrowest type that a product with a tensor can have.
        is_whole = self.dtype.kind in "biu"
        self.tensor_dtype = (np.promote_types(self.dtype, "f") if is_whole else self.dtype).name

    def _refilled(self, packed: Packed) -> "Storage":
        """This one's twin, around a matrix that was packed on the same pattern."""
        other = copy.copy(self)
        for derived in "T", "conjugate", "pattern":
            vars(other).pop(derived, None)
        other._hold(packed)
        return other

    def _transposed(self) -> "Storage":
        host = self.packed.unpack()
        moved = Arrangement(host, self.host_slots()).converted(lambda A: A.T.asformat(host.format))
        other = Storage.arranged(
            self.placement.T, moved, self.dtype, self._layout, self.values_shape
        )
        other.unmerged = self.unmerged
        return other

    def _conjugated(self) -> "Storage":
        return self.with_values(self.values().conj())

    def _placed(self, values: np.ndarray) -> np.ndarray:
        flat, slots = values.ravel(), self.host_slots()
        return flat if slots is None else place(flat, slots, self.stored)


class Values:
    """The source of an Operator's values: a caller's tensor, or else those in `storage`.

    Nothing is derived from a tensor and kept, so whatever updates it reaches the next product.
    """

    def __init__(self, storage: Storage, tensor: "Tensor | None" = None) -> None:
        self.storage, self._tensor, self.is_packed = storage, tensor, tensor is None

    def tensor(self) -> "Tensor | None":
        """The tensor as it now stands."""
        return self._tensor


class MappedValues(Values):
    """A function of another Operator's tensor, taken anew at each use."""

    def __init__(self, storage: Storage, source: Values, function: Callable[[Any], Any]) -> None:
        self.storage, self.is_packed = storage, False
        self._source, self._function = source, function

    def tensor(self) -> Any:
        return self._function(self._source.tensor())


def make_missing_handles() -> None:
    """Give a handle to each matrix that was made before torch was imported."""
    for storage in list(_older_than_torch):
        storage._register()
