"""Taking the entries of a CSR row in whole chunks, so that no branch depends on its exact length.

A loop that ends with its row is mispredicted once a row, which on a mesh is half of a product's
time. A row's last chunk instead runs on into the next rows, and the row's sum is picked from that
chunk's running sums. The result is the same to the last bit.
"""

from typing import Any, Final

from llvmlite import ir
from numba import types

from ...runtime.emit import I64, Emitter, Kind, Typed, operation
from ...runtime.jit import Pointer, inlined

CHUNK: Final = 8
_SAMPLE: Final = 32


@inlined
def shortest_chunked(indptr: Pointer, first: int, last: int, tasks: int) -> int:
    """The length from which a task's rows are worth taking in chunks.

    Short rows waste much of theirs. That does not pay if the CPU can predict their lengths: where
    those seldom change, or the matrix is small enough to be learnt by heart.
    """
    changes = 0
    for row in range(first + 1, min(first + _SAMPLE, last) if tasks > 1 else 0):
        changes += indptr[row + 1] - indptr[row] != indptr[row] - indptr[row - 1]
    return 1 if 4 * changes > _SAMPLE else 2 * CHUNK


@operation(lambda pointer: pointer)
def running_sums(e: Emitter, kind: Kind, pointer: Typed) -> Any:
    """Room on the stack for a chunk of `pointer`'s elements."""
    room = ir.ArrayType(e.context.get_data_type(kind.dtype), CHUNK)
    return e.builder.bitcast(e.variable(room(ir.Undefined)), pointer[1].type)


@operation(lambda indices, at, extent: types.boolean)
def any_outside(e: Emitter, kind: Kind, indices: Typed, at: Typed, extent: Typed) -> Any:
    """Whether any of `indices[at : at + CHUNK]` is `outside`, in one comparison."""
    builder, index = e.builder, ir.IntType(indices[0].dtype.bitwidth)
    vector, flags = ir.VectorType(index, CHUNK), ir.IntType(CHUNK)
    chunk = builder.load(builder.bitcast(e.address(indices, at), vector.as_pointer()), align=1)
    # An extent that the indices' type cannot hold must not wrap around.
    limit = e.call("llvm.umin.i64", I64, e.index(extent), I64(1 << (index.width - 1)))
    one = builder.insert_element(vector(None), builder.trunc(limit, index), I64(0))
    beyond = builder.icmp_unsigned(">=", chunk, e.pick(one, [0] * CHUNK))
    return builder.icmp_unsigned("!=", builder.bitcast(beyond, flags), flags(0))
