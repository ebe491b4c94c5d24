"""The MinkowskiEngine adapter's classes, under the names that pickles use, without `install`."""

from ._minkowski import PICKLED as _PICKLED

globals().update(_PICKLED)
__all__ = sorted(name for name in _PICKLED if not name.startswith("_"))
