"""Triton's interpreter, which stands in for a GPU in tests."""

from typing import Any

import triton

INTERPRETED: bool = triton.knobs.runtime.interpret
"""Whether `TRITON_INTERPRET=1` has Triton run the kernels in NumPy, on tensors in host memory."""


def _mend_loop_bounds() -> None:
    """Triton 3.6 takes `int()` of an array of one element, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_loop_bounds()
