"""Instructions of the Vector, Scalar and GpSimd engines, in which each partition works alone."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ...hardware import engine_seconds
from .._errors import RuleError, refuse_options, require, require_ints
from .._operands import (
    FLOATS,
    Activation,
    Operator,
    arithmetic,
    check_coefficient,
    check_column,
    check_constant,
    check_elementwise,
    check_in,
    check_one_psum_input,
    check_tiles,
    flat,
    free_size,
    single,
)
from .._program import Instruction, current
from .._tensor import MemoryRegion, NkiTensor
from . import _enums as enums

_VECTOR, _SCALAR, _GPSIMD = enums.engine.vector, enums.engine.scalar, enums.engine.gpsimd
_SCALAR_ENGINE_OPERATORS = (["multiply"], ["add"], ["multiply", "add"])
_EQUAL = Operator("equal", np.equal)


def _emit(
    instruction: str,
    unit: str,
    outputs: Sequence[NkiTensor],
    operands: Sequence[NkiTensor | float],
    compute: Callable[..., Any],
    cycles_per_element: int = 1,
    extra_seconds: float = 0,
) -> None:
    """`compute` gets each tile as (partitions, elements), and each number as a 0-D array."""
    inputs = [each for each in operands if isinstance(each, NkiTensor)]

    def on_contents(*contents: np.ndarray) -> Any:
        left = map(flat, contents)
        return compute(*(next(left) if isinstance(x, NkiTensor) else np.array(x) for x in operands))

    tiles = (*outputs, *inputs)
    require(
        unit != "gpsimd" or all(tile.buffer is MemoryRegion.sbuf for tile in tiles),
        f"{instruction} on the GpSimd engine cannot reach PSUM",
    )
    seconds = engine_seconds(unit, cycles_per_element * max(map(free_size, tiles))) + extra_seconds
    current().emit(Instruction(instruction, unit, seconds, outputs, inputs, on_contents))


def memset(
    dst: NkiTensor,
    value: float,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = value`."""
    check_tiles("memset", dst=dst)
    check_constant("memset", value, dst.dtype)
    unit = enums.chosen_engine("memset", engine, _VECTOR, _GPSIMD)
    _emit("memset", unit, [dst], [], lambda: np.full(dst.shape, value, dst.dtype))


def tensor_copy(
    dst: NkiTensor,
    src: NkiTensor,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = src`, on the chip."""
    check_elementwise("tensor_copy", dst=dst, src=src)
    unit = enums.chosen_engine("tensor_copy", engine, _VECTOR, _SCALAR, _GPSIMD)
    _emit("tensor_copy", unit, [dst], [src], np.asarray)


def tensor_copy_predicated(
    dst: NkiTensor,
    src: NkiTensor | float,
    predicate: NkiTensor,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    """`dst = src` where `predicate` is nonzero. The rest of `dst` must have been written."""
    instruction = "tensor_copy_predicated"
    check_elementwise(instruction, dst=dst, predicate=predicate)
    require(predicate.dtype.kind == "u", f"predicate is {predicate.dtype}, not an unsigned type")
    if isinstance(src, NkiTensor):
        check_elementwise(instruction, dst=dst, src=src)
        check_one_psum_input(instruction, src, predicate)
        require(src.dtype == dst.dtype, f"{instruction} cannot convert types")
        require(not reverse_pred, f"reverse_pred of {instruction} needs a number as src")
    else:
        check_constant(instruction, src, dst.dtype)
        require(
            isinstance(src, float) or dst.dtype not in FLOATS,
            f"{instruction} needs a float for a tile of {dst.dtype}, not {src}",
        )

    def compute(before: np.ndarray, flags: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.where((flags != 0) != reverse_pred, chosen.astype(dst.dtype), before)

    _emit(instruction, "vector", [dst], [dst, predicate, src], compute, cycles_per_element=2)


def tensor_tensor(
    dst: NkiTensor,
    data1: NkiTensor,
    data2: NkiTensor,
    op: Operator,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = data1 op data2`. Three 32-bit integer tiles in SBUF get exact arithmetic."""
    check_elementwise("tensor_tensor", dst=dst, data1=data1, data2=data2)
    check_one_psum_input("tensor_tensor", data1, data2)
    apply = arithmetic("tensor_tensor", op)
    integral = all(
        tile.dtype in (np.int32, np.uint32) and tile.buffer is MemoryRegion.sbuf
        for tile in (dst, data1, data2)
    )
    engines = (_GPSIMD, _VECTOR) if integral else (_VECTOR, _GPSIMD)
    unit = enums.chosen_engine("tensor_tensor", engine, *engines)
    is_exact = integral and unit == "gpsimd"
    compute = (lambda *tiles: op.ufunc(*tiles).astype(dst.dtype)) if is_exact else apply
    _emit("tensor_tensor", unit, [dst], [data1, data2], compute, cycles_per_element=2)


def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator | Activation,
    operand0: NkiTensor | float,
    reverse0: bool = False,
    op1: Operator | None = None,
    operand1: NkiTensor | float | None = None,
    reverse1: bool = False,
    engine: enums.engine = enums.engine.unknown,
    name: str | None = None,
) -> None:
    """`dst = (data op0 operand0) op1 operand1`, with one operand for each partition."""
    check_elementwise("tensor_scalar", dst=dst, data=data)
    require((op1 is None) == (operand1 is None), "op1 and operand1 of tensor_scalar go together")
    if engine is _GPSIMD:
        require(
            getattr(op0, "name", None) == "rsqrt" and op1 is None and operand0 in (0, None),
            "on the GpSimd engine, tensor_scalar takes only nl.rsqrt, with no operand",
        )
        _emit("tensor_scalar", "gpsimd", [dst], [data], lambda x: 1 / np.sqrt(single(x)), 8)
        return
    stages, operands = [arithmetic("tensor_scalar", op0, reverse0)], [operand0]
    if operand1 is not None:
        stages.append(arithmetic("tensor_scalar", op1, reverse1))
        operands.append(operand1)
    for at, operand in enumerate(operands):
        check_coefficient("tensor_scalar", f"operand{at}", operand, data)
    unit = enums.chosen_engine("tensor_scalar", engine, _VECTOR, _SCALAR)
    require(
        unit != "scalar" or [op.name for op in (op0, op1) if op] in _SCALAR_ENGINE_OPERATORS,
        "on the Scalar engine, tensor_scalar can only multiply, add, or multiply and then add",
    )

    def compute(values: np.ndarray, *coefficients: np.ndarray) -> np.ndarray:
        for stage, coefficient in zip(stages, coefficients, strict=True):
            values = stage(values, coefficient)
        return values

    _emit("tensor_scalar", unit, [dst], [data, *operands], compute)


def tensor_scalar_reduce(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    reduce_op: Operator,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.reset_reduce,
    reduce_init: NkiTensor | float | None = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> None:
    """`dst = data op0 operand0`, and `reduce_res` that reduced over each partition."""
    instruction = "tensor_scalar_reduce"
    require(isinstance(reduce_cmd, enums.reduce_cmd), "reduce_cmd is a member of nisa.reduce_cmd")
    # The engine's accumulator, which carries a reduction from one instruction on, is not modelled.
    refuse_options(
        instruction,
        reduce_cmd=reduce_cmd is not enums.reduce_cmd.reset_reduce,
        reduce_res=reduce_res is None,
    )
    assert reduce_res is not None
    require(not reverse0, f"NKI does not support reverse0 of {instruction} yet")
    require(reduce_init is None, f"reduce_init of {instruction} needs reduce_cmd.load_reduce")
    check_elementwise(instruction, dst=dst, data=data)
    check_column(instruction, "reduce_res", reduce_res, data)
    require(
        isinstance(reduce_op, Operator) and reduce_op.reduces and reduce_op.name != "subtract",
        f"{instruction} reduces with add, multiply, maximum or minimum",
    )
    apply = arithmetic(instruction, op0)
    check_coefficient(instruction, "operand0", operand0, data)

    def compute(values: np.ndarray, coefficient: np.ndarray) -> Any:
        values = apply(values, coefficient)
        reduced = reduce_op.ufunc.reduce(values, axis=1)
        return values, -reduced if reduce_res_negate else reduced

    inputs, readout = [data, operand0], engine_seconds("vector", 1)
    _emit(instruction, "vector", [dst, reduce_res], inputs, compute, extra_seconds=readout)


def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    op1: Operator,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.reset_reduce,
    reduce_op: object = ...,
    reduce_res: NkiTensor | None = None,
    name: str | None = None,
) -> None:
    """`dst = (data op0 operand0) op1 operand1`, where `operand1` is a whole tile."""
    instruction = "scalar_tensor_tensor"
    refuse_options(instruction, reduce_op=reduce_op is not ..., reduce_res=reduce_res is not None)
    check_elementwise(instruction, dst=dst, data=data, operand1=operand1)
    check_one_psum_input(instruction, data, operand1)
    first, second = arithmetic(instruction, op0, reverse0), arithmetic(instruction, op1, reverse1)
    check_coefficient(instruction, "operand0", operand0, data)

    def compute(left: np.ndarray, coefficient: np.ndarray, right: np.ndarray) -> np.ndarray:
        return second(first(left, coefficient), right)

    _emit(instruction, "vector", [dst], [data, operand0, operand1], compute, cycles_per_element=2)


def tensor_reduce(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> None:
    """Reduce the last free axes of `data`."""
    check_tiles("tensor_reduce", dst=dst, data=data)
    require(isinstance(op, Operator) and op.reduces, f"tensor_reduce cannot reduce with {op}")
    axes = [axis] if isinstance(axis, int) else list(axis)
    kept = data.shape[: data.ndim - len(axes)]
    require(
        axes and kept and axes == list(range(len(kept), data.ndim)),
        f"axis={axis} of tensor_reduce must name the last free axes of {data.shape}",
    )
    require(
        dst.shape[0] == kept[0] and dst.size == prod(kept),
        f"tensor_reduce leaves {kept}, which does not fit {dst.shape}",
    )

    def compute(values: np.ndarray) -> Any:
        reduced = op.ufunc.reduce(single(values).reshape(*kept, -1), axis=-1)
        return -reduced if negate else reduced

    _emit("tensor_reduce", "vector", [dst], [data], compute)


def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> None:
    """`dst = 1 / data`, correctly rounded."""
    check_elementwise("reciprocal", dst=dst, data=data)
    _emit("reciprocal", "vector", [dst], [data], lambda x: 1 / single(x), cycles_per_element=8)


def activation(
    dst: NkiTensor,
    op: Activation,
    data: NkiTensor,
    bias: NkiTensor | float | None = None,
    scale: NkiTensor | float = 1.0,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: enums.reduce_cmd = enums.reduce_cmd.idle,
    engine: enums.engine = enums.engine.scalar,
    name: str | None = None,
) -> None:
    """`dst = op(data * scale + bias)`, and with `reduce_res` the sum over each partition too."""
    require(isinstance(reduce_cmd, enums.reduce_cmd), "reduce_cmd is a member of nisa.reduce_cmd")
    refuse_options(
        "activation",
        engine=engine is not _SCALAR,
        reduce_cmd=reduce_cmd not in (enums.reduce_cmd.idle, enums.reduce_cmd.reset_reduce),
    )
    check_elementwise("activation", dst=dst, data=data)
    require(isinstance(op, Activation), f"{op} is not an activation function")
    bias = 0 if bias is None else bias
    check_coefficient("activation", "scale", scale, data)
    check_coefficient("activation", "bias", bias, data)
    outputs = [dst]
    if reduce_res is not None:
        check_column("activation", "reduce_res", reduce_res, data)
        require(
            reduce_op and reduce_op.name == "add" and reduce_cmd is enums.reduce_cmd.reset_reduce,
            "reduce_res is stale without reduce_op=nl.add and reduce_cmd.reset_reduce",
        )
        outputs.append(reduce_res)

    def compute(values: np.ndarray, factor: np.ndarray, term: np.ndarray) -> Any:
        values = single(values) * single(factor) + single(term)
        if op.domain and ((values < op.domain[0]) | (values > op.domain[1])).any():
            raise RuleError(f"{op.name} is wrong outside {op.domain[0]:.3g} to {op.domain[1]:.3g}")
        values = op.function(values)
        return values if reduce_res is None else (values, values.sum(axis=1))

    _emit("activation", "scalar", outputs, [data, scale, bias], compute)


def iota(
    dst: NkiTensor,
    pattern: Sequence[Sequence[int]],
    offset: int = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    """`dst[p, i...] = offset + p * channel_multiplier + Σ step * i`."""
    check_tiles("iota", dst=dst)
    values = _affine_values(dst, pattern, offset, channel_multiplier)
    _emit("iota", "gpsimd", [dst], [], values)


def affine_select(
    dst: NkiTensor,
    pattern: Sequence[Sequence[int]],
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Operator = _EQUAL,
    offset: int = 0,
    name: str | None = None,
) -> None:
    """`on_true_tile` where `cmp_op(iota, 0)` holds, and `on_false_value` elsewhere."""
    check_elementwise("affine_select", dst=dst, on_true_tile=on_true_tile)
    check_in(MemoryRegion.sbuf, "affine_select", dst=dst, on_true_tile=on_true_tile)
    require(isinstance(cmp_op, Operator) and not cmp_op.reduces, "cmp_op must be a comparison")
    check_constant("affine_select", on_false_value, np.dtype(np.float32))
    values = _affine_values(dst, pattern, offset, channel_multiplier)

    def compute(kept: np.ndarray) -> np.ndarray:
        return np.where(cmp_op.ufunc(values(), 0), single(kept), np.float32(on_false_value))

    _emit("affine_select", "gpsimd", [dst], [on_true_tile], compute)


def _affine_values(
    dst: NkiTensor, pattern: Sequence[Sequence[int]], offset: int, channel_multiplier: int
) -> Callable[[], np.ndarray]:
    steps, counts = zip([channel_multiplier, dst.shape[0]], *pattern, strict=True)
    require_ints("an affine pattern", offset, *steps, *counts)
    require(
        len(pattern) <= 4 and prod(counts) == dst.size,
        f"{pattern} must have at most 4 pairs, which cover a partition of {dst.shape}",
    )
    return lambda: flat(offset + np.tensordot(steps, np.indices(counts), 1)).astype(np.int32)
