"""`block_sparse_attention`, and the checks on its arguments."""

import math
from numbers import Integral, Real
from typing import Any, Literal, overload

import torch
from torch import Size, Tensor

from sparsekit.kernels.runtime.torch_internals import may_have_tangents

from .._core.dense import is_traced
from . import _ops
from ._arguments import autocast, check_tensors
from ._mask import BlockMask


@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    *,
    scale: float | None = None,
    return_lse: Literal[False] = False,
    device: str | torch.device | None = None,
) -> Tensor: ...
@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    *,
    scale: float | None = None,
    return_lse: Literal[True],
    device: str | torch.device | None = None,
) -> tuple[Tensor, Tensor]: ...
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockMask,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    device: str | torch.device | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return ``softmax(scale * q @ k.mT) @ v``, each query taking only the keys that `mask` keeps.

    The numbers are those of ``scaled_dot_product_attention`` with ``mask.to_dense()``. Time goes
    by the blocks kept, and memory by the length. It is differentiable once, gives the same bits on
    every run, follows ``torch.autocast``, and compiles with ``fullgraph=True``.

    Parameters
    ----------
    q : tensor
        Of shape (batch, heads, queries, head_dim), with any strides.
    k, v : tensor
        Of shapes (batch, kv_heads, keys, head_dim) and (batch, kv_heads, keys, value_dim). With
        fewer `kv_heads` than `heads`, each serves a run of ``heads // kv_heads`` query heads.
    mask : BlockMask
        Built for these numbers of queries and keys.
    scale : float, optional
        By default ``1 / sqrt(head_dim)``. At most 2²³ in magnitude, or 2⁵² in float64.
    return_lse : bool
        Whether to return the logarithm of each softmax's denominator too.
    device : str, optional
        Where to compute; by default, where the tensors are. Tensors in host memory can be sent to
        another device, such as ``"neuron-emu"``, and the results come back.

    Returns
    -------
    out : tensor
        Of shape (batch, heads, queries, value_dim). A query that keeps no key gives zeros.
    lse : tensor
        Only with `return_lse`. Of shape (batch, heads, queries), in float32 or wider, and
        differentiable. A query that keeps no key gives ``-inf``.

    Raises
    ------
    TypeError
        If `q`, `k` and `v` are not dense tensors of one type that the device takes.
    ValueError
        If their shapes do not fit each other or the mask, or `scale` is out of range.

    Examples
    --------
    >>> import torch
    >>> from sparsekit.attention import BlockMask, block_sparse_attention
    >>> q = k = torch.zeros(1, 1, 3, 8)
    >>> v = torch.tensor([2.0, 4.0, 9.0]).reshape(1, 1, 3, 1)
    >>> block_sparse_attention(q, k, v, BlockMask.causal(3)).flatten()
    tensor([2., 3., 5.])
    """
    traced = is_traced(q, k, v)
    if traced or may_have_tangents() or not q.layout == k.layout == v.layout == torch.strided:
        check_tensors(q=q, k=k, v=v)
    if not q.device == k.device == v.device:
        raise ValueError(
            f"q, k and v are on {q.device}, {k.device} and {v.device}; move them to one device"
        )
    _check_shapes(shape := q.shape, k.shape, v.shape, mask)
    q, k, v = autocast(q, k, v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; convert them to one type"
        )
    scale = 1 / math.sqrt(shape[3]) if scale is None else _scale(scale, q)
    attend = _ops.attention if traced else _ops.attend_eagerly
    results: tuple[Tensor, Tensor] = attend(q, k, v, mask._handle, scale, _device_name(device, q))
    return results if return_lse else results[0]


def _check_shapes(q: Size, k: Size, v: Size, mask: BlockMask) -> None:
    if not (len(q) == len(k) == len(v) == 4 and q[3] and v[3]):
        raise ValueError(
            f"q, k and v have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; expected (batch, "
            "heads, length, head_dim), with a head_dim of at least 1. Add an axis with unsqueeze"
        )
    batch, heads, queries, dim = q
    k_batch, kv_heads, keys, k_dim = k
    if not (batch == k_batch == v[0] and dim == k_dim and kv_heads == v[1] and keys == v[2]):
        raise ValueError(
            f"q, k and v have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; expected one batch "
            "size, one head_dim in q and k, and the same heads and length in k and v"
        )
    if heads and (not kv_heads or heads % kv_heads):
        raise ValueError(
            f"q has {heads} heads, and k and v have {kv_heads}; expected a divisor of {heads}. "
            "Heads come before the length: (batch, heads, length, head_dim)"
        )
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a BlockMask. "
            "Build it once with BlockMask.from_dense(mask), and reuse it"
        )
    if mask.shape[0] != queries or mask.shape[1] != keys:
        raise ValueError(
            f"mask was built for {mask.shape[0]} queries and {mask.shape[1]} keys, but q has "
            f"{queries} and k has {keys}; build a mask for these lengths"
            + (", expanding an axis of 1 before from_dense" if 1 in mask.shape else "")
        )
    if mask.batch not in (1, batch) or mask.heads not in (1, heads):
        raise ValueError(
            f"mask has a batch of {mask.batch} and {mask.heads} heads, but q has {batch} and "
            f"{heads}; expected the same numbers, or 1 for a mask that is shared"
        )


def _scale(scale: Any, q: Tensor) -> float:
    if type(scale) is float and abs(scale) <= 1:
        return scale
    if not isinstance(scale, Real):
        raise TypeError(
            f"scale is a {type(scale).__name__}; expected a float. To learn it, multiply q by it"
        )
    # Long before it overflows, a scale magnifies the rounding of `q @ k.mT` until that decides.
    precision = torch.finfo(torch.float64 if q.dtype == torch.float64 else torch.float32)
    number = int(scale) if isinstance(scale, Integral) else float(scale)
    if not abs(number) <= 1 / precision.eps:
        raise ValueError(
            f"scale is {scale}; expected a finite number within ±{1 / precision.eps:,.0f}, beyond "
            f"which {precision.dtype} scores lose every digit or overflow. Use a smaller one"
        )
    return float(number)


def _device_name(device: str | torch.device | None, q: Tensor) -> str:
    if q.is_cpu:
        return "cpu" if device is None else str(device)
    if device is not None and str(device) not in (str(q.device), q.device.type):
        raise ValueError(
            f"q, k and v are on {q.device}, and device={device!r}; leave device out, or move them"
        )
    return str(q.device)
