"""The caller's own `A`: whether a solve needs its gradients, and whether it has been edited."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsekit._core.arguments import host_matrix
from sparsekit._core.dense import as_array, is_tracked, refuse_transforms
from sparsekit._core.extras import is_sparse_tensor, is_tensor
from sparsekit._core.operator import Operator
from sparsekit._core.products import as_operator_if_needed
from sparsekit.kernels.arrays import pattern_arrays

from .sparse import checksums


class Source:
    """`A`, and `detached`, which is the same matrix without the gradients of its values."""

    def __init__(self, A: Any, is_watched: bool = False) -> None:
        self.A = A = as_operator_if_needed(A)
        values = self._values()
        refuse_transforms("A.values", values)
        # Fused optimisers write to a tensor without raising its version, so only a copy can tell.
        self._seen: Any = None if values is None else values.detach().clone()
        self.detached = A if values is None else A.with_values(self._seen)
        self._digest = self.digest() if is_watched else None

    def is_edited(self) -> bool:
        """Whether the caller has changed a matrix that is watched."""
        return self._digest is not None and self.digest() != self._digest

    def needs_gradients(self, b: Any) -> bool:
        """Whether the solution for `b` must be differentiable."""
        # An edit to a matrix that had to be copied may not reach the one that judges the solves.
        may_be_copied = self.is_converted or is_tensor(self.A) or isinstance(self.A, list)
        if may_be_copied and self.is_edited():
            raise ValueError("A has changed since it was set up; call update(A)")
        refuse_transforms("b", b)
        values = self._values()
        if values is not None and not values.detach().equal(self._seen):
            raise ValueError("the values of A have changed since it was set up; call update(A)")
        if is_tracked(values) and not is_tensor(b):
            raise TypeError(
                f"b is a {type(b).__name__}, and the values of A require gradients; expected a "
                "tensor, or detach them"
            )
        return is_tracked(values) or is_tracked(b)

    @property
    def is_converted(self) -> bool:
        """Whether `A` is in a format that solves cannot use as it stands."""
        return scipy.sparse.issparse(self.A) and self.A.format in ("dia", "lil", "dok")

    def digest(self) -> list[int]:
        """Checksums of a matrix's values and pattern. A linear operator has none."""
        A = self.A
        if self.is_converted and A.format == "dia":
            return checksums(A.data, A.offsets)
        if scipy.sparse.issparse(A) or is_sparse_tensor(A):
            return checksums((A := host_matrix(A)).data, *pattern_arrays(A))
        is_dense = isinstance(A, np.ndarray | list) or is_tensor(A)
        return checksums(as_array("A", A)) if is_dense else []

    def _values(self) -> Any:
        return self.A._shared_values() if isinstance(self.A, Operator) else None
