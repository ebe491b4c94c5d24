"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from torch import nn

from sparse3d_shared import _transformer

from ._attention import SparseMultiHeadAttention
from ._kit import KIT

__all__ = [
    "ModulatedSparseTransformerBlock",
    "ModulatedSparseTransformerCrossBlock",
    "SparseFeedForwardNet",
    "SparseTransformerBlock",
    "SparseTransformerCrossBlock",
]


class SparseFeedForwardNet(_transformer.FeedForwardBase, nn.Module):
    __doc__ = _transformer.FeedForwardBase.__doc__
    _kit = KIT


class _Parts(_transformer.BlockStages, nn.Module):
    _kit = KIT
    _attention_class = SparseMultiHeadAttention
    _feed_forward_class = SparseFeedForwardNet


class SparseTransformerBlock(_transformer.BlockBase, _Parts):
    __doc__ = _transformer.BlockBase.__doc__


class SparseTransformerCrossBlock(_transformer.CrossBlockBase, _Parts):
    __doc__ = _transformer.CrossBlockBase.__doc__


class ModulatedSparseTransformerBlock(_transformer.ModulatedBlockBase, _Parts):
    __doc__ = _transformer.ModulatedBlockBase.__doc__


class ModulatedSparseTransformerCrossBlock(_transformer.ModulatedCrossBlockBase, _Parts):
    __doc__ = _transformer.ModulatedCrossBlockBase.__doc__
