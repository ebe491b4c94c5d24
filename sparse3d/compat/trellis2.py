"""The TRELLIS.2 adapter's classes, under the names that pickles use, which need no `install`."""

from ._trellis2 import PICKLED as _PICKLED

globals().update(_PICKLED)
__all__ = sorted(_PICKLED)
