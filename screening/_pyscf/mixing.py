"""Unmixing and pickling the classes that PySCF makes at run time."""

from typing import Any

from pyscf import lib


def without(instance: Any, mixin: type) -> Any:
    """A shallow copy, whose class lacks `mixin`."""
    return lib.view(instance, lib.drop_class(type(instance), mixin))


def reduce_mixed(instance: Any, protocol: object) -> tuple[Any, ...]:
    """A mixin's `__reduce_ex__`. Pickle finds classes by name, and a mixed one has none."""
    return _blank, (_recipe(type(instance)),), instance.__getstate__()


def _recipe(cls: type) -> Any:
    """A class that can be imported, or the name and the recipes of the bases of a mixed one."""
    if vars(cls).get("__name_mixin__") != cls.__name__ or len(cls.__bases__) < 2:
        return cls
    return cls.__name__, tuple(_recipe(base) for base in cls.__bases__)


def _mixed(recipe: Any) -> Any:
    if isinstance(recipe, type):
        return recipe
    name, bases = recipe
    return lib.make_class(tuple(map(_mixed, bases)), name)


def _blank(recipe: Any) -> Any:
    return object.__new__(_mixed(recipe))
