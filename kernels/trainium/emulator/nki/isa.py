"""The emulator's `nki.isa`. Each function checks its operands and appends one instruction."""

from typing import NoReturn

from .._errors import missing_name
from .._scalar import NkiScalar
from ._cores import core_barrier, sendrecv
from ._dma import dma_copy, scalar_load
from ._elementwise import (
    activation,
    affine_select,
    iota,
    memset,
    reciprocal,
    scalar_tensor_tensor,
    tensor_copy,
    tensor_copy_predicated,
    tensor_reduce,
    tensor_scalar,
    tensor_scalar_reduce,
    tensor_tensor,
)
from ._enums import dge_mode, dma_engine, engine, matmul_perf_mode, oob_mode, reduce_cmd
from ._matmul import nc_matmul, nc_transpose

__all__ = [
    "NkiScalar",
    "activation",
    "affine_select",
    "core_barrier",
    "dge_mode",
    "dma_copy",
    "dma_engine",
    "engine",
    "iota",
    "matmul_perf_mode",
    "memset",
    "nc_matmul",
    "nc_transpose",
    "oob_mode",
    "reciprocal",
    "reduce_cmd",
    "scalar_load",
    "scalar_tensor_tensor",
    "sendrecv",
    "tensor_copy",
    "tensor_copy_predicated",
    "tensor_reduce",
    "tensor_scalar",
    "tensor_scalar_reduce",
    "tensor_tensor",
]


def __getattr__(name: str) -> NoReturn:
    raise missing_name("nki.isa", name)
