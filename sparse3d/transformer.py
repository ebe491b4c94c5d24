"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from torch import nn

from sparse3d_shared._layers import transformer

from ._attention import SparseMultiHeadAttention
from ._parts import PARTS

__all__ = [
    "ModulatedSparseTransformerBlock",
    "ModulatedSparseTransformerCrossBlock",
    "SparseFeedForwardNet",
    "SparseTransformerBlock",
    "SparseTransformerCrossBlock",
]


class SparseFeedForwardNet(transformer.FeedForwardBase, nn.Module):
    __doc__ = transformer.FeedForwardBase.__doc__
    _parts = PARTS


class _Block(transformer.BlockStages, nn.Module):
    _parts = PARTS
    _attention_class = SparseMultiHeadAttention
    _feed_forward_class = SparseFeedForwardNet


class SparseTransformerBlock(transformer.BlockBase, _Block):
    __doc__ = transformer.BlockBase.__doc__


class SparseTransformerCrossBlock(transformer.CrossBlockBase, _Block):
    __doc__ = transformer.CrossBlockBase.__doc__


class ModulatedSparseTransformerBlock(transformer.ModulatedBlockBase, _Block):
    __doc__ = transformer.ModulatedBlockBase.__doc__


class ModulatedSparseTransformerCrossBlock(transformer.ModulatedCrossBlockBase, _Block):
    __doc__ = transformer.ModulatedCrossBlockBase.__doc__
