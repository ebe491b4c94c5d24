"""The classes inside the layers, under the names that pickles use. Programs need not import it."""

from ._batch_norm import _BatchNorm as BatchNorm
from ._batch_norm import _FrozenKeys as FrozenKeys
from ._fusion.layer import fused_convolution
from ._fusion.model import blank_fused_model
from ._parts import _SiLU as SiLU
from ._pointwise import Linear, QQLinear, QuantizedLinear
from .trellis2._layers import UnquantizedLinear
from .trellis2._structure import ResBlock3d, UpsampleBlock3d

__all__ = [
    "BatchNorm",
    "FrozenKeys",
    "Linear",
    "QQLinear",
    "QuantizedLinear",
    "ResBlock3d",
    "SiLU",
    "UnquantizedLinear",
    "UpsampleBlock3d",
    "blank_fused_model",
    "fused_convolution",
]
