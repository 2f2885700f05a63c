"""The `Vector` type for Numba, and the LLVM instructions from which `simd` builds its operations.

A `Vector` is an LLVM vector of any length, which LLVM maps to the registers that the CPU has.
Complex lanes are interleaved real and imaginary parts.
"""

from collections.abc import Callable, Iterable, Sequence
from inspect import signature
from typing import Any, TypeAlias

from llvmlite import ir
from numba import RequireLiteralValue, types
from numba.extending import models, register_model

from .jit import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    """`lanes` numbers of type `dtype`, which are `size` numbers of type `real`."""

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.is_complex = isinstance(dtype, types.Complex)
        self.real = dtype.underlying_float if self.is_complex else dtype
        self.size = lanes * (2 if self.is_complex else 1)
        element = ir.FloatType() if self.real.bitwidth == 32 else ir.DoubleType()
        self.llvm = ir.VectorType(element, self.size)
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


Kind: TypeAlias = types.Type
Typed: TypeAlias = tuple[Kind, ir.Value]
"""An argument of an `operation`: its type for Numba, and its value for LLVM."""


class Emitter:
    """LLVM instructions on vectors."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def call(self, name: str, returns: ir.Type, *arguments: ir.Value) -> Any:
        prototype = ir.FunctionType(returns, [argument.type for argument in arguments])
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, prototype, name)
        return self.builder.call(function, arguments)

    def members(self, aggregate: ir.Value) -> list[Any]:
        """Those of a tuple, or the parts of a complex number."""
        return [self.builder.extract_value(aggregate, i) for i in range(len(aggregate.type))]

    def struct(self, members: Sequence[ir.Value]) -> Any:
        whole = ir.LiteralStructType([member.type for member in members])(ir.Undefined)
        for position, member in enumerate(members):
            whole = self.builder.insert_value(whole, member, position)
        return whole

    def variable(self, value: ir.Value) -> Any:
        """A place that holds `value`. Only in the entry block can LLVM turn it into registers."""
        with self.builder.goto_entry_block():
            place = self.builder.alloca(value.type)
        self.builder.store(value, place)
        return place

    def pick(self, first: ir.Value, order: Iterable[int], second: ir.Value | None = None) -> Any:
        order = list(order)
        positions = ir.VectorType(I32, len(order))(order)
        return self.builder.shuffle_vector(first, second or first, positions)

    def index(self, value: Typed) -> Any:
        return self.context.cast(self.builder, value[1], value[0], types.int64)

    def address(self, pointer: Typed, at: Typed) -> Any:
        return self.builder.gep(pointer[1], [self.index(at)], inbounds=True)

    def from_scalars(self, scalars: list[Any], kind: Vector) -> Any:
        if kind.is_complex:
            scalars = [part for z in scalars for part in self.members(z)]
        vector = kind.llvm(None)
        for position, scalar in enumerate(scalars):
            vector = self.builder.insert_element(vector, scalar, I32(position))
        return vector

    def fit(self, value: Typed, kind: Vector) -> Any:
        """Broadcast, widen or round a typed value to `kind`."""
        source, vector = value
        if not isinstance(source, Vector):
            one = Vector(kind.dtype, 1)
            scalar = self.context.cast(self.builder, vector, source, kind.dtype)
            return self.pick(self.from_scalars([scalar], one), [*range(one.size)] * kind.lanes)
        if source.real != kind.real:
            is_narrower = source.real.bitwidth < kind.real.bitwidth
            convert = self.builder.fpext if is_narrower else self.builder.fptrunc
            vector = convert(vector, ir.VectorType(kind.llvm.element, source.size))
        if kind.is_complex and not source.is_complex:
            order = [source.size if i % 2 else i // 2 for i in range(kind.size)]
            vector = self.pick(vector, order, vector.type(None))
        return vector

    def fma(self, a: ir.Value, b: ir.Value, c: ir.Value, kind: Vector) -> Any:
        name = f"llvm.fmuladd.v{kind.size}f{kind.real.bitwidth}"
        if not kind.is_complex:
            return self.call(name, kind.llvm, a, b, c)
        lanes = range(kind.size)
        # (a.re + i a.im) b = a.re b + a.im (i b)
        turned = self.pick(b, [i - 1 if i % 2 else kind.size + i + 1 for i in lanes], self.neg(b))
        c = self.call(name, kind.llvm, self.pick(a, [i & ~1 for i in lanes]), b, c)
        return self.call(name, kind.llvm, self.pick(a, [i | 1 for i in lanes]), turned, c)

    def neg(self, vector: ir.Value) -> Any:
        return self.builder.fneg(vector)

    def below(self, bounds: ir.Value, limit: ir.Value, kind: Vector) -> Any:
        """A mask of the parts of the lanes where `bounds < limit`."""
        mask = self.builder.icmp_signed("<", bounds, limit)
        return self.pick(mask, [i // 2 for i in range(kind.size)]) if kind.is_complex else mask

    def repeat(self, number: ir.Value, lanes: int) -> Any:
        narrow = self.builder.trunc(number, I32)
        one = self.builder.insert_element(ir.VectorType(I32, 1)(None), narrow, I32(0))
        return self.pick(one, [0] * lanes)

    def access(
        self, address: ir.Value, kind: Vector, count: ir.Value, stored: ir.Value | None = None
    ) -> Any:
        """Load a vector, or store `stored`, touching only the first `count` lanes."""
        builder, align = self.builder, kind.real.bitwidth // 8
        address = builder.bitcast(address, kind.llvm.as_pointer())
        suffix = f"v{kind.size}f{kind.real.bitwidth}.p0"
        loaded = self.variable(kind.llvm(None))
        whole = builder.icmp_signed(">=", count, I64(kind.lanes))
        with builder.if_else(whole, likely=True) as (full, partial):
            with full:
                if stored is None:
                    builder.store(builder.load(address, align=align), loaded)
                else:
                    builder.store(stored, address, align=align)
            with partial:
                lanes = ir.VectorType(I32, kind.lanes)(list(range(kind.lanes)))
                where = address, I32(align), self.below(lanes, self.repeat(count, kind.lanes), kind)
                if stored is None:
                    part = self.call(
                        f"llvm.masked.load.{suffix}", kind.llvm, *where, kind.llvm(None)
                    )
                    builder.store(part, loaded)
                else:
                    self.call(f"llvm.masked.store.{suffix}", ir.VoidType(), stored, *where)
        return builder.load(loaded) if stored is None else None


def operation(returns: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, result type, *typed values)` callable from kernels.

    `returns` maps the types of the arguments to the type of the result.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(
            context: Any, builder: ir.IRBuilder, call: Any, values: Sequence[ir.Value]
        ) -> Any:
            typed = zip(call.args, values, strict=True)
            return emit(Emitter(context, builder), call.return_type, *typed)

        def resolve(typing: object, *kinds: types.Type) -> Any:
            return returns(*kinds)(*kinds), generate

        parameters = list(signature(emit).parameters.values())[1:]
        resolve.__signature__ = signature(emit).replace(parameters=parameters)  # type: ignore[attr-defined]
        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(resolve)

    return decorate


def constant(kind: types.Type) -> int:
    """The value of an integer argument that must be known when compiling."""
    if not isinstance(kind, types.IntegerLiteral):
        raise RequireLiteralValue(f"expected a constant integer, not {kind}")
    return int(kind.literal_value)
