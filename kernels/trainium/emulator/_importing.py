"""Two ways to give code the emulator when it asks for `nki`."""

import builtins
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec, resolve_name
from types import ModuleType
from typing import Any

from . import nki

_NKI_MODULES = {"nki": nki, "nki.isa": nki.isa, "nki.language": nki.language}


@contextmanager
def installed() -> Iterator[None]:
    """Make `import nki` give the emulator, in every thread, until the block ends.

    What was imported inside the block stays usable after it. A real `nki` that had been imported
    before is put back.

    Examples
    --------
    >>> from sparsekit.kernels.trainium import emulator
    >>> with emulator.installed():
    ...     import nki
    ...     import nki.isa as nisa
    ...     import nki.language as nl
    >>> @nki.jit
    ... def double(x):
    ...     tile = nl.ndarray(x.shape, x.dtype, nl.sbuf)
    ...     out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    ...     nisa.dma_copy(dst=tile, src=x)
    ...     nisa.tensor_scalar(dst=tile, data=tile, op0=nl.multiply, operand0=2.0)
    ...     nisa.dma_copy(dst=out, src=tile)
    ...     return out
    >>> import numpy as np
    >>> nki.simulate(double)(np.ones((128, 2), np.float32))[0]
    array([2., 2.], dtype=float32)
    """
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_nki(name)}
    sys.modules.update(_NKI_MODULES)
    try:
        yield
    finally:
        for name in _NKI_MODULES:
            sys.modules.pop(name, None)
        sys.modules.update(hidden)


def private_copies(names: Collection[str]) -> dict[str, ModuleType]:
    """New copies of the named modules, which import the emulator for `nki`, and each other.

    `sys.modules` is left alone, so the same source can also be imported against a real `nki`.
    """
    copies: dict[str, ModuleType] = {}

    def redirect(name: str, scope: Any, local: Any, fromlist: Any, level: int) -> ModuleType:
        absolute = resolve_name("." * level + name, scope["__package__"])
        if _is_nki(absolute):
            return _NKI_MODULES[name if fromlist else "nki"]
        if absolute in names:
            return copy(absolute)
        return builtins.__import__(name, scope, local, fromlist, level)

    def copy(name: str) -> ModuleType:
        if name not in copies:
            spec = find_spec(name)
            if spec is None or spec.loader is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            copies[name] = module = module_from_spec(spec)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirect}
            spec.loader.exec_module(module)
        return copies[name]

    return {name: copy(name) for name in names}


def _is_nki(name: str) -> bool:
    return name.partition(".")[0] == "nki"
