"""The parts inside models, under the names that pickles use. Programs need not import it."""

from ._fusion.layer import fused_convolution
from ._fusion.model import blank_fused_model
from ._linear import Linear

__all__ = ["Linear", "blank_fused_model", "fused_convolution"]
