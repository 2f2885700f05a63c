"""Dense arguments: arrays, lists and CPU tensors in, and the same kind of array out."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import numpy as np
import scipy.sparse

from sparsekit.kernels.arrays import Array, as_tensor
from sparsekit.kernels.runtime import torch_internals
from sparsekit.kernels.runtime.copying import flat_copy
from sparsekit.kernels.runtime.torch_internals import is_transformed

from .extras import is_tensor, require

if TYPE_CHECKING:
    from torch import Tensor

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def as_array(name: str, value: object) -> np.ndarray:
    """`value` as a numeric NumPy array, on the same memory where it has any."""
    if type(value) is not np.ndarray:
        if scipy.sparse.issparse(value):
            raise TypeError(f"{name} is sparse; expected a dense array. Use {name}.toarray()")
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries; choose their value with {name}.filled()")
        value = _tensor_as_array(name, value) if is_tensor(value) else value
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{name} has dtype {array.dtype}; expected an array of numbers")
    return array


def like(given: object, result: np.ndarray) -> Any:
    """`result` as a tensor if `given` is one."""
    return require("torch").from_numpy(result) if is_tensor(given) else result


@overload
def cast(array: np.ndarray, dtype: np.dtype | str, copy: bool = ...) -> np.ndarray: ...
@overload
def cast(array: Array, dtype: np.dtype | str, copy: bool = ...) -> Array: ...
def cast(array: Array, dtype: np.dtype | str, copy: bool = False) -> Array:
    """`array` in C order and of type `dtype`: on the same memory if it is so, unless `copy`."""
    if not isinstance(array, np.ndarray):
        torch = sys.modules["torch"]
        kind = getattr(torch, dtype if isinstance(dtype, str) else dtype.name)
        converted = as_tensor(array).to(kind, copy=copy, memory_format=torch.contiguous_format)
        return converted.contiguous()
    if copy and array.dtype == dtype:
        return flat_copy(array).reshape(array.shape)
    return array.astype(dtype, order="C", copy=False)


def is_bfloat16_tensor(value: object) -> bool:
    """Whether `value` is a tensor of the one floating-point type that NumPy cannot view."""
    return is_tensor(value) and value.dtype is sys.modules["torch"].bfloat16


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def eager(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keep `torch.compile` from tracing `function`. Its own decorator takes seconds to import."""
    untraced: Callable[_Parameters, _Result] | None = None

    @wraps(function)
    def call(*arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Result:
        nonlocal untraced
        # The compiler may run this frame as it is, and still trace the ones that it calls.
        if not (is_compiling() or "torch._dynamo" in sys.modules):
            return function(*arguments, **named)
        untraced = untraced or sys.modules["torch"].compiler.disable(function)
        return untraced(*arguments, **named)

    return call


def is_tracked(value: object) -> bool:
    """Whether `value` is a tensor whose uses torch must see, to differentiate or compile."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or is_transformed(value):
        return True
    return bool((value.requires_grad and torch.is_grad_enabled()) or _has_tangent(value))


def needs_torch(operand: object, out: Any) -> bool:
    """Whether a product needs the custom operators, for gradients, batches or tracing."""
    if not is_tensor(operand):
        return False
    if operand.ndim > 2 or is_tracked(operand) or (out is not None and is_tracked(out)):
        return True
    return torch_internals.in_transform()


def is_traced(*tensors: "Tensor") -> bool:
    """Whether anything but autograd must see a call, or the tensors may have no data."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    plain = torch.Tensor, torch.nn.Parameter
    for tensor in tensors:
        if type(tensor) not in plain or tensor.is_meta:
            return True
    return torch_internals.may_be_intercepted(tensors[-1])


def needs_dispatcher(*tensors: "Tensor") -> bool:
    """Whether a call must go through a custom operator, which takes as long as a short kernel."""
    if is_traced(*tensors):
        return True
    return sys.modules["torch"].is_grad_enabled() and any(each.requires_grad for each in tensors)


def refuse_gradients(name: str, tensor: "Tensor") -> None:
    """Raise rather than cut a tensor off from the graph that it is part of."""
    refuse_transforms(name, tensor)
    if is_tracked(tensor):
        raise ValueError(
            f"{name} requires gradients, which this use of it does not give; pass {name}.detach()"
        )


def refuse_transforms(name: str, value: object) -> None:
    """Refuse a tensor of `vmap` or another transform, which has no data of its own."""
    if is_tensor(value) and not is_compiling() and is_transformed(value):
        raise NotImplementedError(
            f"{name} is inside a torch.func transform, which this use of it does not support; "
            "use torch.autograd.grad for gradients, and a loop or a batch for vmap"
        )


def check_dense(name: str, tensor: "Tensor") -> None:
    """Refuse a sparse tensor, and one whose derivative is taken in a way that is not supported."""
    torch = sys.modules["torch"]
    bare = tensor
    while not torch.compiler.is_compiling() and is_transformed(bare):
        if torch_internals.is_differentiated(bare):
            refuse_transforms(name, bare)
        bare = torch_internals.unwrapped(bare)
    if _has_tangent(bare):
        raise NotImplementedError(f"{name} has a forward-mode derivative; use backward() instead")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse; expected a dense tensor. Use {name}.to_dense()")


def check_on_host(name: str, tensor: "Tensor") -> None:
    """Refuse to bring a tensor off its device unasked."""
    if not tensor.is_cpu:
        raise ValueError(
            f"{name} is on {tensor.device}; expected the CPU. Use {name}.cpu(), or move the matrix "
            f"with A.to('{tensor.device}')"
        )


def _has_tangent(tensor: "Tensor") -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _tensor_as_array(name: str, tensor: "Tensor") -> np.ndarray:
    torch = require("torch")
    refuse_gradients(name, tensor)
    check_dense(name, tensor)
    check_on_host(name, tensor)
    if tensor.dtype == torch.bfloat16:
        raise TypeError(f"{name} is bfloat16, which NumPy cannot hold; use {name}.float()")
    array: np.ndarray = tensor.numpy(force=True)
    return array
