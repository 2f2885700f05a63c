"""Layers for PyTorch whose weights stay sparse. Importing this module imports torch."""

import hashlib
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from sparsekit.kernels.arrays import with_data

from ._core.arguments import checked_matrix
from ._core.arrangement import own_layout
from ._core.extras import require
from ._core.operator import Operator

require("torch")

import torch  # noqa: E402

from ._torch.products import product_with_any_pattern  # noqa: E402

__all__ = ["SparseLinear"]


class _Weight(Operator):
    """Torch's fused layers give way to `forward` when a weight overrides torch's functions."""

    @classmethod
    def __torch_function__(cls, *_: Any, **named: Any) -> Any:
        return NotImplemented


class SparseLinear(torch.nn.Module):
    """``x @ weight.T + bias``, for a weight whose pattern is fixed and whose values are learnt.

    It follows ``.to(device, dtype)``, and keeps the type of its values under ``torch.autocast``.

    Parameters
    ----------
    weight : sparse matrix or torch sparse tensor
        The pattern and the first values, of shape (out_features, in_features), on the host. BSR
        with blocks of 16 or more runs on a GPU's tensor cores.
    bias : bool or tensor
        Whether to learn a bias that starts at zero, or the values from which one starts. So
        ``SparseLinear(sk.from_dense(linear.weight * mask), linear.bias)`` prunes a trained layer.
    device, dtype : optional
        Those of the parameters. By default the CPU, and torch's default type.

    Attributes
    ----------
    values : torch.nn.Parameter
        The stored values, in the order and shape of ``weight.data``.
    bias : torch.nn.Parameter or None

    Examples
    --------
    >>> import torch, sparsekit as sk
    >>> from sparsekit.nn import SparseLinear
    >>> layer = SparseLinear(sk.from_dense([[2.0, 0.0], [1.0, 3.0]]))
    >>> layer(torch.tensor([[1.0, 10.0]])).sum().backward()
    >>> layer.values.grad
    tensor([ 1.,  1., 10.])
    """

    def __init__(
        self,
        weight: Any,
        bias: bool | torch.Tensor | None = True,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        matrix = checked_matrix(weight)
        self.out_features, self.in_features = matrix.shape
        if dtype is None and matrix.dtype.kind != "c":
            dtype = torch.get_default_dtype()
        self.values = torch.nn.Parameter(torch.tensor(matrix.data, device=device, dtype=dtype))
        first = self.values.new_zeros(self.out_features)
        if isinstance(bias, torch.Tensor):
            if bias.shape != first.shape:
                raise ValueError(
                    f"bias has shape {tuple(bias.shape)}; expected ({self.out_features},), one "
                    "value for each row of weight"
                )
            first.copy_(bias.detach())
        has_bias = isinstance(bias, torch.Tensor) or bias
        self.bias = torch.nn.Parameter(first) if has_bias else None
        self._outline = with_data(matrix, np.zeros(matrix.data.shape, bool), copy=True)
        self._pack()

    @property
    def weight(self) -> Operator:
        """The weight matrix, as an Operator that shares `values`."""
        return _Weight._of(self._pattern.with_values(self.values)._values)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map `x` of shape (..., in_features) to shape (..., out_features)."""
        if x.is_nested:  # As `TransformerEncoder` makes of a padded batch, for inference.
            items = x.unbind()
            results = self.forward(torch.cat(items)).split([len(item) for item in items])
            return torch.nested.as_nested_tensor(list(results), layout=x.layout)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; expected (..., {self.in_features})")
        columns = x[None].flatten(0, -2).mT
        if torch.compiler.is_compiling():
            y = product_with_any_pattern(self._pattern._values.storage, self.values, columns)
        else:
            y = self._pattern.with_values(self.values).matvec(columns)
        y = y.mT.reshape(*x.shape[:-1], self.out_features)
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"nnz={self.values.numel()}, bias={self.bias is not None}"
        )

    def get_extra_state(self) -> torch.Tensor:
        """A digest of the pattern, so that values are never loaded into other positions."""
        outline = self._outline
        tables = outline.coords if outline.format == "coo" else (outline.indptr, outline.indices)
        digest = hashlib.sha256(f"{outline.format} {self.in_features} {self.out_features}".encode())
        for table in tables:
            digest.update(table.astype("<i8").tobytes())
        return torch.tensor(list(digest.digest()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if not torch.equal(state.cpu(), self.get_extra_state()):
            raise ValueError(
                "the state is that of a SparseLinear with another pattern; build this layer from "
                "the weight that the saved one was built from"
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Torch would look at the digest only after it had overwritten the values."""
        if (digest := state.get(f"{prefix}_extra_state")) is not None:
            self.set_extra_state(digest)
        device = self.values.device
        super()._load_from_state_dict(state, prefix, *rest)
        if self.values.device != device:  # `assign=True` adopts the state's own tensors.
            self._pack()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """Every other move of the parameters comes through here, and the pattern has to follow."""
        device = self.values.device
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.values.device != device:
            self._pack()
        return self

    def _pack(self) -> None:
        device = "cpu" if self.values.is_meta else self.values.device
        layout = own_layout(self._outline)
        self._pattern = Operator(self._outline, device, dtype="float32", layout=layout)
