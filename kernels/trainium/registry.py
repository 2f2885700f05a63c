"""Short names for what a kernel unrolls, so that a launch costs the same however large that is."""

import hashlib
from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Item = TypeVar("Item")


class Registry(Generic[Item]):
    """A key is a hash of the contents, so it never comes to mean another item.

    Whoever launches with a key must hold its item.
    """

    def __init__(self) -> None:
        self._items: WeakValueDictionary[str, Item] = WeakValueDictionary()
        self._lock = Lock()  # Its setdefault is not atomic.

    def add(self, contents: object, make: Callable[[str], Item]) -> Item:
        """The one item for `contents`, which `make` builds from its key."""
        key = hashlib.blake2b(repr(contents).encode(), digest_size=16).hexdigest()
        with self._lock:
            return self._items.setdefault(key, make(key))

    def find(self, key: str) -> Item:
        return self._items[key]
