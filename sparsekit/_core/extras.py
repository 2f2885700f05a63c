"""Optional dependencies, which are imported only on use."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from typing_extensions import TypeIs

if TYPE_CHECKING:
    from torch import Tensor


def require(module: str) -> Any:
    """Import an optional dependency, or say in one line how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this needs {package}, which is not installed: pip install {package}", name=package
        ) from None


def is_tensor(value: object) -> TypeIs["Tensor"]:
    """Whether `value` is a torch tensor. One can exist only if torch is already imported."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sparse_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor in any layout but the dense one."""
    return is_tensor(value) and value.layout != sys.modules["torch"].strided
