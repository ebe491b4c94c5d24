"""The base of the shared layer's pooling and resampling modules."""

from sparse3d_shared._layers.weightless import WeightlessBase

from ._layer import Layer
from ._parts import PARTS


class Weightless(WeightlessBase, Layer):
    _parts = PARTS

    def extra_repr(self) -> str:
        return self._describe()
