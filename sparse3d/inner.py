"""The parts of a fused model, under the names that pickles use. Programs need not import it."""

from ._fusion.layer import fused_convolution
from ._fusion.model import blank_fused_model

__all__ = ["blank_fused_model", "fused_convolution"]
