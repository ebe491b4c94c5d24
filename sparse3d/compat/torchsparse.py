"""The torchsparse adapter's classes, under the names that pickles use, which need no `install`."""

from ._torchsparse import PICKLED as _PICKLED

globals().update(_PICKLED)
__all__ = sorted(_PICKLED)
