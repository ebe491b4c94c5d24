"""The TRELLIS adapter's classes, under the names that pickles use, which need no `install`."""

from ._trellis import PICKLED as _PICKLED

globals().update(_PICKLED)
__all__ = sorted(_PICKLED)
