"""What a mask keeps for each device, and the way from checked tensors to a back end's kernels."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsekit.kernels import get_backend
from sparsekit.kernels.arrays import type_name
from sparsekit.kernels.interface import Backend
from sparsekit.kernels.masks import TiledMask
from sparsekit.kernels.optional import Attention, AttentionBackend

from .._core.handles import Handles


class Plan:
    """A mask's schedules, each made at its first use."""

    def __init__(self, mask: TiledMask, batch: int) -> None:
        self._mask, self._batch = mask, batch
        self._kernels: dict[Backend, Attention] = {}
        self._padding: dict[tuple[Attention, int, int, torch.device], Tensor | None] = {}
        self._without_padding: set[Attention] = set()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, device: str
    ) -> tuple[Tensor, Tensor]:
        """The output and `lse`, both contiguous."""
        kernels = self._checked_kernels(device, q, v)
        if self._mask.is_empty or not q.numel():
            out, lse = new_results(q, v)
            return out.zero_(), lse.fill_(-math.inf)
        padded_queries = padded_keys = None
        if not kernels.forward_ignores_padding:
            padded_queries, padded_keys = self._padding_of(kernels, q, k)
        if padded_queries is padded_keys is None and self._is_direct(kernels, q, k, v):
            return kernels.forward(q, k, v, scale)
        q = self._fold_batch(q, padded_queries)
        k, v = self._fold_batch(k, padded_keys), self._fold_batch(v, padded_keys)
        with _without_autocast():
            out, lse = kernels.forward(q, k, v, scale)
        if padded_queries is not None:
            lse = lse.masked_fill(padded_queries[..., 0], -math.inf)
        return self._unfold_batch(out, padded_queries), self._unfold_batch(lse)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        scale: float,
        device: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `q`, `k` and `v`, all contiguous."""
        kernels = self._checked_kernels(device, q, v)
        if self._mask.is_empty or not q.numel():
            return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        padded_queries, padded_keys = self._padding_of(kernels, q, k)
        given = (q, k, v, grad_out) if grad_lse is None else (q, k, v, grad_out, grad_lse)
        if padded_queries is padded_keys is None and self._is_direct(kernels, *given):
            return kernels.backward(q, k, v, out, lse, grad_out, grad_lse, scale)
        q, grad_out = (self._fold_batch(each, padded_queries) for each in (q, grad_out))
        k, v = self._fold_batch(k, padded_keys), self._fold_batch(v, padded_keys)
        out, lse = self._fold_batch(out), self._fold_batch(lse)
        if grad_lse is not None:
            grad_lse = self._fold_batch(grad_lse[..., None], padded_queries)[..., 0]
        with _without_autocast():
            dq, dk, dv = kernels.backward(q, k, v, out, lse, grad_out, grad_lse, scale)
        dk, dv = self._unfold_batch(dk, padded_keys), self._unfold_batch(dv, padded_keys)
        return self._unfold_batch(dq, padded_queries), dk, dv

    def _kernels_on(self, device: str) -> tuple[Backend, Attention]:
        backend = get_backend(device)
        if (kernels := self._kernels.get(backend)) is None:
            kernels = backend.require(AttentionBackend).attention(self._mask)
            self._kernels[backend] = kernels
        return backend, kernels

    def _checked_kernels(self, device: str, q: Tensor, v: Tensor) -> Attention:
        backend, kernels = self._kernels_on(device)
        if (dtype := type_name(q.dtype)) not in kernels.dtypes:
            raise TypeError(
                f"q, k and v are {dtype}; attention on {backend.name} takes "
                f"{' or '.join(kernels.dtypes)}. Convert them with .float(), "
                "outside any torch.autocast to another type"
            )
        if (dim := max(q.shape[3], v.shape[3])) > kernels.max_head_dim:
            raise ValueError(
                f"the head size is {dim}; attention on {backend.name} takes at most "
                f"{kernels.max_head_dim}. Use more and smaller heads"
            )
        return kernels

    def _is_direct(self, kernels: Attention, *operands: Tensor) -> bool:
        """Whether operands without padding can go to the kernels as they are, and results back."""
        is_unfolded = kernels.is_self_contained and self._batch == 1
        return is_unfolded and not any(map(Tensor.is_neg, operands))

    def _padding_of(
        self, kernels: Attention, q: Tensor, k: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """The queries and the keys that the kernels read, though the mask has no use for them.

        They are cleared on the way in and on the way out, since a weight of 0 does not stop a NaN.
        """
        if kernels in self._without_padding:
            return None, None
        queries, keys = self._padding_along(kernels, 0, q), self._padding_along(kernels, 1, k)
        if queries is None and keys is None and self._mask.planes == 1:  # So for any heads.
            self._without_padding.add(kernels)
        return queries, keys

    def _padding_along(self, kernels: Attention, axis: int, operand: Tensor) -> Tensor | None:
        heads = self._batch * operand.shape[1]
        groups = min(heads, self._mask.planes)  # A divisor of the planes, which bounds the cache.
        if (key := (kernels, axis, groups, operand.device)) not in self._padding:
            self._padding[key] = _find_padding(kernels.mask, axis, groups, operand.device)
        padding = self._padding[key]
        if padding is None or groups in (1, heads):
            return padding
        return padding.repeat_interleave(heads // groups, 0)

    def _fold_batch(self, tensor: Tensor, padding: Tensor | None = None) -> Tensor:
        """Back ends know masks by head alone, so batch items with their own become more heads."""
        tensor = tensor.resolve_neg()
        if self._batch > 1:
            tensor = tensor.flatten(0, 1)[None]
        return tensor if padding is None else torch.where(padding, 0, tensor)

    def _unfold_batch(self, tensor: Tensor, padding: Tensor | None = None) -> Tensor:
        """A result that autograd does not take for a view, which could not be edited in place."""
        if padding is not None:
            tensor = torch.where(padding, 0, tensor)
        if self._batch > 1:
            tensor = tensor[0].unflatten(0, (self._batch, -1))
        return tensor.contiguous().detach()


_handles: Handles[Plan] = Handles("a BlockMask")


def new_handle(plan: Plan) -> Tensor:
    """A tensor that names a plan, and keeps it alive for as long as autograd holds that."""
    handle: Tensor = _handles.new(plan)
    handle.__dict__["plan"] = plan
    return handle


def find_plan(handle: Tensor) -> Plan:
    """The plan that a handle names, or a copy of one."""
    return handle.__dict__.get("plan") or _handles.find(handle)


def new_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the output and for `lse`."""
    statistics = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(q.shape[:3], dtype=statistics)


def _find_padding(mask: TiledMask, axis: int, groups: int, device: torch.device) -> Tensor | None:
    """Flags, (groups, tokens, 1), for tokens in kept tiles that no plane of a group uses."""
    covered, used = (each.reshape(groups, -1, mask.shape[axis]).any(1) for each in mask.usage(axis))
    padding = np.asarray(covered & ~used)
    return torch.from_numpy(padding[:, :, None]).to(device) if padding.any() else None


def _without_autocast() -> AbstractContextManager[Any]:
    """Autocast would narrow the products of a back end that computes with torch."""
    is_on = torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", enabled=False) if is_on else nullcontext()
