"""Keeping lists by key, no longer than a layer can still arrive at them."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from sparse3d_shared._core.checks import Sizes

from .keys import CoordinateMapKey
from .site_lists import PointList, SiteList

Listed = TypeVar("Listed", SiteList, PointList)


class Family(dict[Sizes, Any]):
    """The lists of one name, by tensor stride."""


class Shelf(Generic[Listed]):
    """Lists by key. Those with a name that it made up last only while a key has that name.

    MinkowskiEngine keeps them all, so a manager that outlives a step grows with every step.
    """

    def __init__(self) -> None:
        self._named: dict[str, Family] = {}
        self._made_up: weakref.WeakValueDictionary[str, Family] = weakref.WeakValueDictionary()
        self._serial = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made_up": dict(self._made_up)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made_up=weakref.WeakValueDictionary(state["_made_up"]))

    def __getitem__(self, key: CoordinateMapKey) -> Listed:
        if not isinstance(key, CoordinateMapKey):
            raise TypeError(f"The key must be a CoordinateMapKey, got {key!r}.")
        stride, name = key._value or ((), "")
        family = self._family(name)
        if family is None or stride not in family:
            raise ValueError(
                f"This coordinate manager has no {key}. A key belongs to the manager that made it."
            )
        return family[stride]

    def find(self, stride: Sizes, name: str) -> CoordinateMapKey | None:
        family = self._family(name)
        if family is None or stride not in family:
            return None
        return CoordinateMapKey._in_family(stride, name, family)

    def keys_at(self, stride: Sizes) -> list[CoordinateMapKey]:
        keys = (key for key in self if self[key].stride == stride)
        return sorted(keys, key=CoordinateMapKey.get_key)

    def add(self, listed: Listed, name: str, is_fresh: bool = False) -> CoordinateMapKey:
        """Keep a list under `name`; under a made-up one if that is taken, or if it `is_fresh`."""
        family = self._family(name)
        if is_fresh or (family is not None and listed.stride in family):
            self._serial += 1
            name = f"{name}#{self._serial}"
            family = self._made_up[name] = Family()
        elif family is None:
            family = self._named[name] = Family()
        family[listed.stride] = listed
        return CoordinateMapKey._in_family(listed.stride, name, family)

    def __iter__(self) -> Iterator[CoordinateMapKey]:
        for name, family in [*self._named.items(), *self._made_up.items()]:
            for stride in family:
                yield CoordinateMapKey._in_family(stride, name, family)

    def _family(self, name: str) -> Family | None:
        family = self._named.get(name)
        return self._made_up.get(name) if family is None else family
