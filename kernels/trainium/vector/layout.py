"""The solvers' vectors as Trainium holds them: the columns of an array that ends in zero rows."""

from ...arrays import Array
from ..hardware import PARTITIONS, PHYSICAL_CORES

MAX_VECTORS = 2048
"""A vector kernel's tile has this many elements in a partition, and at least one of each vector."""

ROW_MULTIPLE = PARTITIONS * PHYSICAL_CORES


def padded_length(n: int) -> int:
    """Whole tiles for both cores, with at least one zero for the padding of a matrix to gather."""
    return (n // ROW_MULTIPLE + 1) * ROW_MULTIPLE


class PaddedVectors:
    """k vectors of length `n`. Our kernels return new arrays, so `set` takes a result."""

    def __init__(self, n: int, array: Array) -> None:
        self.n, self.k = n, array.shape[1]
        self.array = array

    def __len__(self) -> int:
        return self.k

    def set(self, array: Array) -> None:
        self.array = array


class BasisMember(PaddedVectors):
    """Vectors that stay in their place in `stack`, where one kernel can reach the whole basis."""

    def __init__(self, n: int, stack: Array, index: int) -> None:
        rows = padded_length(n)
        super().__init__(n, stack[index * rows : (index + 1) * rows])
        self.stack = stack

    def set(self, array: Array) -> None:
        self.array[...] = array
