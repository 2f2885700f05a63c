"""All of torch's private names that we use, each with a slower public way for when it is gone.

Nothing here imports torch: whoever asks has a tensor, so it is loaded.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def is_transformed(tensor: "Tensor") -> bool:
    """Whether `tensor` belongs to a transform of `torch.func`, and so has no data of its own."""
    try:
        return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))
    except AttributeError:
        return unwrapped(tensor) is not tensor


def unwrapped(tensor: "Tensor") -> Any:
    """`tensor` outside its innermost transform."""
    return sys.modules["torch"].func.debug_unwrap(tensor, recurse=False)


def is_differentiated(tensor: "Tensor") -> bool:
    """Whether the innermost transform of a transformed `tensor` takes derivatives."""
    try:
        return bool(sys.modules["torch"]._C._functorch.is_gradtrackingtensor(tensor))
    except AttributeError:
        return bool(unwrapped(tensor).ndim == tensor.ndim)  # `vmap` hides an axis.


def in_transform() -> bool:
    """Whether the caller runs under `torch.func`, where even new tensors may have no data."""
    torch = sys.modules["torch"]
    try:
        return bool(torch._C._are_functorch_transforms_active())
    except AttributeError:
        return is_transformed(torch.empty(0))


def may_be_intercepted(tensor: "Tensor") -> bool:
    """Whether a dispatch mode, a transform or batched gradients may want to see a use of it."""
    core = sys.modules["torch"]._C
    try:
        return bool(
            core._len_torch_dispatch_stack()
            or core._are_functorch_transforms_active()
            or core._functorch.is_legacy_batchedtensor(tensor)
        )
    except AttributeError:
        return True


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation may be under way."""
    try:
        return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)
    except AttributeError:
        return True


def may_hook_saved_tensors() -> bool:
    """Whether something, such as checkpointing, may be watching what is saved for backward."""
    try:
        return bool(sys.modules["torch"]._C._autograd._top_saved_tensors_default_hooks(True))
    except (AttributeError, TypeError):
        return True


def allocator(
    shape: Sequence[int], dtype: "torch.dtype", device: "torch.device"
) -> Callable[[], "Tensor"]:
    """`torch.empty` with these arguments, in a third of its time. The current GPU must stay."""
    torch = sys.modules["torch"]
    public = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return public
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    try:
        empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    except AttributeError:
        return public
    return partial(empty, tuple(shape), strides, dtype)


def copy_each(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """`copy_` for each pair, in one launch if possible."""
    if copy_all := getattr(sys.modules["torch"], "_foreach_copy_", None):
        copy_all(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def coo_entries(tensor: "Tensor") -> tuple[Any, Any]:
    """The values and indices of a COO tensor, as they are stored if possible."""
    try:
        return tensor._values(), tensor._indices()
    except AttributeError:
        return (tensor := tensor.coalesce()).values(), tensor.indices()
