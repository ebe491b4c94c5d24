"""One cache for each set of sorted sites, however often layers arrive at them.

A set's cache keeps the caches of the sets made from it, for the next pass. A loop that feeds a
layer its own output would chain them for ever, so sites that the family has already get its cache.
"""

import weakref
from collections.abc import Callable, Hashable

from .._core.cache import Cache
from .keys import SiteIndex


def derived_cache(
    origin: Cache, keeper: Cache, key: Hashable, build: Callable[[], SiteIndex]
) -> Cache:
    """The cache of the sorted sites that `build` makes from `origin`'s, with their "index".

    `keeper` remembers it under `key`: weakly if it is an older one, which may hold `keeper`.
    """
    kept = keeper.get(key)
    cache = kept() if isinstance(kept, weakref.ref) else kept
    if cache is not None:
        return cache
    index = build()
    family: weakref.WeakValueDictionary[int, Cache]
    family = origin.get_or_build("family", weakref.WeakValueDictionary)
    family[id(origin)] = origin
    for member in family.valuerefs():  # A copy, so other threads may add to the family.
        cache = member()
        if cache is not None and _same_rows(cache["index"], index):
            keeper[key] = member
            return cache
    keeper[key] = cache = Cache(index=index, family=family)
    family[id(cache)] = cache
    return cache


def _same_rows(known: SiteIndex, new: SiteIndex) -> bool:
    is_alike = known.order is None and len(known.keys) == len(new.keys)
    return is_alike and new.ops.equal(known.coords, new.coords)
