"""Host arrays between NumPy and torch, whose own converters do not know each other's bfloat16."""

from typing import Any

import numpy as np

try:
    import ml_dtypes
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "this device needs ml_dtypes, which is not installed: pip install ml_dtypes",
        name="ml_dtypes",
    ) from None

FLOAT32 = np.dtype(np.float32)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def to_numpy(array: Any) -> np.ndarray:
    """A NumPy array or a torch tensor, on any device, as a plain NumPy array."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    import torch

    tensor = array.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(BFLOAT16))
    return np.asarray(tensor.resolve_neg().numpy())


def to_torch(array: np.ndarray) -> Any:
    """A contiguous tensor on the host, which shares the array's memory where torch can."""
    import torch

    array = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
