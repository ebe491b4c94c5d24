"""Where derived geometry is kept."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Cache(dict[Hashable, Any]):
    def get_or_build(self, key: Hashable, build: Callable[[], Value]) -> Value:
        # No lock, which a fork could inherit held: racing threads build twice and keep one.
        try:
            return self[key]
        except KeyError:
            pass
        return self.setdefault(key, build())
