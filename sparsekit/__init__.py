"""Fast sparse products and linear solvers that check their own answers."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from types import ModuleType as _ModuleType

# In a checkout, kernels/, solvers/ and screening/ lie beside this folder instead of inside it.
if not (_Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from sparsekit.kernels import devices
from sparsekit.kernels.runtime.pool import get_num_threads, set_num_threads
from sparsekit.solvers import (
    ConvergenceError,
    Solver,
    SolveResult,
    Status,
    eigsh,
    lstsq,
    solve,
    spsolve,
    svds,
)

from . import screening, solvers
from ._core.convert import from_dense, from_scipy, from_torch, operator
from ._core.operator import Operator
from ._core.products import spmm, spmv
from ._core.sddmm import sddmm
from ._formats import BSRMatrix, COOMatrix, CSCMatrix, CSRMatrix
from .files import FileFormatError, concatenate, list_matrices, load, open, save, writer
from .sharding import ShardedOperator, shard

__version__ = "0.2.0"

__all__ = [
    "BSRMatrix",
    "COOMatrix",
    "CSCMatrix",
    "CSRMatrix",
    "ConvergenceError",
    "FileFormatError",
    "Operator",
    "ShardedOperator",
    "SolveResult",
    "Solver",
    "Status",
    "concatenate",
    "devices",
    "eigsh",
    "from_dense",
    "from_scipy",
    "from_torch",
    "get_num_threads",
    "list_matrices",
    "load",
    "lstsq",
    "open",
    "operator",
    "save",
    "screening",
    "sddmm",
    "set_num_threads",
    "shard",
    "solve",
    "solvers",
    "spmm",
    "spmv",
    "spsolve",
    "svds",
    "writer",
]


def __getattr__(name: str) -> _ModuleType:
    """The modules that import torch are loaded when they are first named."""
    if name in ("attention", "distributed", "nn"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
