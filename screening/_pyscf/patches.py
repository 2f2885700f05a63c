"""Carrying over to a copy the functions that add-ons have assigned to an object.

`mom_occ`, `dynamic_level_shift` and the like close over the object that they patch. On a copy they
would go on reading the original, whose orbitals and energies never change.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from pyscf import lib


def carry_over(original: Any, copy: Any) -> None:
    """Make the patches on `copy` refer to it, wherever they referred to `original`."""
    for name, value in vars(original).items():
        # PySCF's own parts, such as a wrapped scanner, are objects that it copies or shares itself.
        if callable(value) and not isinstance(value, lib.StreamObject):
            vars(copy)[name] = _Rebinding(original, copy, name).of(value)


class _Rebinding:
    def __init__(self, original: Any, copy: Any, name: str) -> None:
        self._original, self._name = original, name
        self._done: dict[int, Any] = {id(original): copy}

    def of(self, value: object) -> Any:
        """`value` itself, if it does not lead to the original."""
        if id(value) not in self._done:
            self._done[id(value)] = value  # A function may refer to itself.
            self._done[id(value)] = self._rebound(value)
        return self._done[id(value)]

    def _rebound(self, value: object) -> Any:
        if isinstance(value, MethodType):
            parts = self.of(value.__func__), self.of(value.__self__)
            return value if _same(parts, (value.__func__, value.__self__)) else MethodType(*parts)
        if isinstance(value, partial):
            keywords = {name: self.of(each) for name, each in value.keywords.items()}
            return partial(self.of(value.func), *map(self.of, value.args), **keywords)
        if isinstance(value, FunctionType):
            return self._function(value)
        held = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        self._refuse_if_among(held, f"an object ({type(value).__name__}) that refers to it")
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        named = [function.__globals__.get(name) for name in _names(function.__code__)]
        self._refuse_if_among(named, "a function that reads the object from a global variable")
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        keywords = function.__kwdefaults__ or {}
        new_cells, new_defaults = tuple(map(self._cell, cells)), tuple(map(self.of, defaults))
        new_keywords = {name: self.of(value) for name, value in keywords.items()}
        old = *cells, *defaults, *keywords.values()
        if _same(old, (*new_cells, *new_defaults, *new_keywords.values())):
            return function
        new = FunctionType(function.__code__, function.__globals__, None, new_defaults, new_cells)
        new.__kwdefaults__, new.__dict__ = new_keywords, vars(function)
        return new

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # The variable has no value yet.
            if (value := self.of(cell.cell_contents)) is not cell.cell_contents:
                return CellType(value)
        return cell

    def _refuse_if_among(self, values: Any, what: str) -> None:
        owners = (each.__self__ if isinstance(each, MethodType) else each for each in values)
        if any(owner is self._original for owner in owners):
            raise NotImplementedError(
                f"cannot accelerate this object: its {self._name} uses {what}, and would go on "
                f"reading the original instead of the copy. Assign {self._name} after accelerate"
            )


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _same(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return all(a is b for a, b in zip(old, new, strict=True))
