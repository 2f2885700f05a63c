"""Short names for what a kernel unrolls, so that a launch costs the same however large that is."""

import hashlib
from functools import cached_property
from threading import Lock
from typing import Any, Self, cast
from weakref import WeakValueDictionary

_plans: WeakValueDictionary[str, Any] = WeakValueDictionary()
_lock = Lock()  # Its setdefault is not atomic.


class Keyed:
    """A frozen dataclass that a kernel is traced for, and finds by its `key`."""

    @cached_property
    def key(self) -> str:
        """A hash of the fields, so it never comes to mean another plan."""
        return hashlib.blake2b(repr(self).encode(), digest_size=16).hexdigest()

    def registered(self) -> Self:
        """The one plan with these fields. Whoever launches with its key must hold it."""
        with _lock:
            return cast(Self, _plans.setdefault(self.key, self))

    @classmethod
    def find(cls, key: str) -> Self:
        return cast(Self, _plans[key])
