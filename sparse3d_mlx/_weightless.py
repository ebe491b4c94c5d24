"""The base of the shared layer's pooling and resampling modules."""

from sparse3d_shared._layers.weightless import WeightlessBase

from ._forwarding import Forwarding
from ._parts import PARTS


class Weightless(WeightlessBase, Forwarding):
    _parts = PARTS

    def _extra_repr(self) -> str:
        return self._describe()
