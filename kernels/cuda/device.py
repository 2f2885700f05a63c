"""Finding a GPU, or saying what is missing."""

from importlib.util import find_spec
from typing import Any

from ..interface import Backend


def open_backend(kind: str, index: int) -> Backend[Any, Any]:
    """GPU `index`, or under `TRITON_INTERPRET=1` a stand-in that works on host memory."""
    if missing := [name for name in ("torch", "triton", "ml_dtypes") if not find_spec(name)]:
        raise ModuleNotFoundError(
            f"device='cuda' needs {' and '.join(missing)}: pip install {' '.join(missing)}",
            name=missing[0],
        )
    import torch

    from .backend import CudaBackend
    from .interpreter import INTERPRETED

    name = f"cuda:{index}"
    if INTERPRETED and not index:
        return CudaBackend(name, torch.device("cpu"))
    if torch.version.cuda is None:
        raise RuntimeError(
            f"device={name!r} needs a CUDA build of torch, and this is {torch.__version__}. "
            "Install one on a machine with an NVIDIA GPU, or use device='cpu'"
        )
    if index >= (count := torch.cuda.device_count()):
        raise RuntimeError(
            f"device={name!r} is absent: torch finds {count} GPUs. Check the driver with "
            "nvidia-smi, and CUDA_VISIBLE_DEVICES; or use device='cpu'"
        )
    if (capability := torch.cuda.get_device_capability(index)) < (8, 0):
        raise RuntimeError(
            f"device={name!r} has compute capability {capability[0]}.{capability[1]}, and Triton "
            "needs 8.0 or later; use device='cpu'"
        )
    return CudaBackend(name, torch.device("cuda", index))
