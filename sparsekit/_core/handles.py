"""Names for our objects, for torch's custom operators, which take only tensors and numbers.

A compiled graph would specialise on a number. A tensor is one of its inputs, so another object
compiles nothing.
"""

import os
import random
import sys
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import ref

import numpy as np

Owner = TypeVar("Owner")

# Keys are random, so that a graph taken to another process finds nothing, and not something else.
_keys = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keys.seed)


class Handles(Generic[Owner]):
    """The living objects of one `kind`, such as "an Operator", by their keys."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._owners: dict[int, ref[Owner]] = {}  # A WeakValueDictionary is slow for decoding.

    def new(self, owner: Owner) -> Any:
        """A tensor that names `owner`, and does not keep it alive. Torch must be loaded."""
        torch = sys.modules["torch"]
        if torch.is_inference_mode_enabled():  # Autograd must be able to save it later.
            with torch.inference_mode(False):
                return self.new(owner)
        key = _keys.getrandbits(63)
        self._owners[key] = ref(owner, partial(self._owners.pop, key))
        handle = torch.from_numpy(np.array([key], np.int64))
        handle.key = key  # Reading the tensor is slower, and a dispatch mode would see it.
        return handle

    def find(self, handle: Any) -> Owner:
        """What a handle names, or a copy of one."""
        key = handle.key if hasattr(handle, "key") else handle.tolist()[0]
        if (found := self._owners.get(key)) is None or (owner := found()) is None:
            raise RuntimeError(
                f"a compiled or saved graph uses {self._kind} that no longer exists; keep a "
                "reference to it for as long as the graph runs, its backward pass included"
            )
        return owner
