"""The solvers' vectors, the rows of a (k, n) tensor, and a launch for each of their steps.

With one right-hand side, the launches of a Gram-Schmidt step may take a `counter` on the device of
how many steps of the cycle are done, so that they serve for every step. `substitute` advances it.
Members that the step has not reached then take no part, and their results are undefined.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from ...interface import FusedSteps, Steps, Term
from ...runtime.torch_internals import copy_each
from .. import tiles
from ..krylov.graphs import CAN_RECORD, Replay, Reports
from ..launching import ceil_div, launch, power_of_two
from . import kernels as vector

LARGEST_TRIANGLE: Final = 64
"""The side of the largest `inverse` that one program's registers hold."""


class CudaSteps(Steps[Tensor, Tensor]):
    """The part of the back end that the solvers iterate with."""

    steps_per_read = 4
    _device: torch.device

    def adopt(self, rows: Array) -> Tensor:
        return self.to_device(rows)

    def fetch(self, vectors: Tensor) -> np.ndarray:
        return self.to_host(vectors)

    def zeros(self, k: int, n: int, dtype: np.dtype) -> Tensor:
        return torch.zeros((k, n), dtype=getattr(torch, dtype.name), device=self._device)

    def basis(self, size: int, k: int, n: int, dtype: np.dtype) -> Any:
        # Members start on a cache line, so that all are read by the same wide loads.
        room = ceil_div(k * n, 16) * 16
        members = torch.empty((size, room), dtype=getattr(torch, dtype.name), device=self._device)
        return members[:, : k * n].unflatten(1, (k, n))

    def clear(self, vectors: Tensor, index: int) -> None:
        vectors[index].zero_()

    def run(self, steps: Iterator[Sequence[Tensor]], count: int) -> list[list[Any]]:
        reports = Reports(list(islice(steps, count)))
        return reports.read(reports.joined)

    def replay(self, steps: Iterator[Sequence[Tensor]], period: int) -> FusedSteps | None:
        return Replay(steps, period, self._device) if CAN_RECORD else None

    def carry(self, old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        copy_each(old, new)
        return old

    def ratio(self, numerator: Tensor | float, denominator: Tensor) -> Tensor:
        top = _scalars(numerator, denominator)
        if denominator.is_complex() or (top is not None and top.is_complex()):
            vanishes = denominator.abs() < torch.finfo(denominator.dtype).tiny
            return torch.where(vanishes, 0, numerator / denominator)
        out = denominator.new_empty(denominator.shape)
        pointers = top, denominator.contiguous(), out
        launch(vector.ratio, out.shape[0], self._device, pointers, (), (), warps=1)
        return out

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        sums = new_partials(x, x.dtype)
        sweep(vector.dot, (), (x, y, sums))
        return sums.sum(1)

    def axpby(self, out: Tensor, *terms: Term[Tensor, Tensor], norm: bool = False) -> Tensor | None:
        operands: list[Tensor | None] = [None] * 6
        for at, (coefficient, vectors) in enumerate(terms):
            operands[2 * at : 2 * at + 2] = _scalars(coefficient, out), vectors
        sums = new_partials(out, out.dtype.to_real()) if norm else None
        sweep(vector.axpby, (sums,), (out, *operands))
        return None if sums is None else sums.sum(1)

    def scale_rows(
        self, diagonal: Tensor, x: Tensor, out: Tensor, against: Tensor | None = None
    ) -> Tensor | None:
        sums = None if against is None else new_partials(x, out.dtype)
        sweep(vector.scale_rows, (), (x, diagonal, out, against, sums))
        return None if sums is None else sums.sum(1)

    def cg_residual(
        self, r: Tensor, q: Tensor, alpha: Tensor, diagonal: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        sums = new_partials(r, r.dtype.to_real(), 1 if diagonal is None else 2)
        sweep(vector.cg_residual, (sums,), (r, q, _scalars(alpha, r), diagonal))
        totals = sums.sum(2)
        return totals[0], totals[-1]

    def cg_direction(
        self, x: Tensor, p: Tensor, z: Tensor, alpha: Tensor, beta: Tensor, diagonal: Tensor | None
    ) -> None:
        sweep(vector.cg_direction, (), (x, p, z, _scalars(alpha, x), _scalars(beta, x), diagonal))

    def project(self, basis: Any, count: int) -> Tensor:
        return project(basis, basis[count], count)

    def substitute(self, inverse: Tensor, products: Tensor) -> Any:
        if inverse.shape[1] > LARGEST_TRIANGLE:
            with torch.autocast(self._device.type, enabled=False):
                return super().substitute(inverse, products)
        return substitute(inverse, products)

    def accumulate(self, out: Tensor, basis: Any, weights: Tensor) -> Tensor:
        return accumulate(out, basis, resolved(weights).contiguous(), 1).sum(1)


def _scalars(coefficient: Tensor | float, vectors: Tensor) -> Tensor | None:
    """A coefficient for each of `vectors` as kernels read it, or None for 1."""
    if isinstance(coefficient, Tensor):
        return resolved(coefficient).contiguous()
    return None if coefficient == 1 else vectors.new_full(vectors.shape[:1], coefficient)


def resolved(tensor: Tensor) -> Tensor:
    """Torch conjugates and negates lazily, by a flag that kernels do not see."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def sweep(kernel: object, pointers: Sequence[Any], arrays: Sequence[Any], *constants: int) -> None:
    """Launch `kernel` over all the chunks of the first of `arrays`, which is (k, n)."""
    k, n = arrays[0].shape
    chunk, device = tiles.chunk(n), arrays[0].device
    launch(kernel, k * ceil_div(n, chunk), device, pointers, arrays, (*constants, n, chunk))


def sum_partials(partials: Tensor) -> Tensor:
    """`partials.sum(-1)` for contiguous partials. Torch's kernel is slow for rows this short."""
    sums, count = partials.new_empty(partials.shape[:-1]), partials.shape[-1]
    chunk, warps = (1024, 4) if count <= 1024 else (8192, 16)
    launch(
        vector.sum_partials, sums.numel(), sums.device, (), (partials, sums), (count, chunk), warps
    )
    return sums


def new_partials(vectors: Tensor, dtype: torch.dtype, *leading: int) -> Tensor:
    """Room for each chunk's share of a sum over each vector."""
    k, n = vectors.shape
    return vectors.new_empty((*leading, k, ceil_div(n, tiles.chunk(n))), dtype=dtype)


def project(basis: Tensor, new: Tensor, count: int, counter: Tensor | None = None) -> Tensor:
    """The inner products of `count` members with the last of them and with `new`."""
    _, k, n = basis.shape
    chunk, warps, share = tiles.projection_tile(k * n, count, basis.element_size())
    chunks = ceil_div(n, chunk)
    sums = basis.new_empty((k, count, 2, chunks))
    programs = k * chunks * ceil_div(count, share)
    constants = basis.stride(0), count, share, n, chunk
    launch(vector.project, programs, basis.device, (counter,), (basis, new, sums), constants, warps)
    return sum_partials(sums)


def substitute(inverse: Tensor, products: Tensor, counter: Tensor | None = None) -> Tensor:
    """The coefficients that go with `products`. It adds a row to `inverse`."""
    (k, count, _), size = products.shape, inverse.shape[1]
    out = products.new_empty((k, count))
    constants = count, size, power_of_two(size, 32, LARGEST_TRIANGLE)
    launch(vector.substitute, k, out.device, (counter,), (inverse, products, out), constants)
    return out


def accumulate(
    out: Tensor, basis: Tensor, weights: Tensor, sign: int, counter: Tensor | None = None
) -> Tensor:
    """`out += sign Σ weights[:, j] · basis[j]`, returning the partials of `‖out‖²`."""
    k, n = out.shape
    chunk, warps = tiles.accumulation_tile(n)
    sums = out.new_empty((k, ceil_div(n, chunk)), dtype=out.dtype.to_real())
    arrays, constants = (out, basis, weights), (basis.stride(0), weights.shape[1], sign, n, chunk)
    launch(vector.accumulate, sums.numel(), out.device, (counter, sums), arrays, constants, warps)
    return sums
