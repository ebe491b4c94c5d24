"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from dataclasses import replace

from sparse3d_shared._layers import transformer

from ._attention import SparseMultiHeadAttention
from ._layer import Layer
from ._parts import PARTS

__all__ = [
    "ModulatedSparseTransformerBlock",
    "ModulatedSparseTransformerCrossBlock",
    "SparseFeedForwardNet",
    "SparseTransformerBlock",
    "SparseTransformerCrossBlock",
]


class SparseFeedForwardNet(transformer.FeedForwardBase, Layer):
    __doc__ = transformer.FeedForwardBase.__doc__
    _parts = PARTS


class _Block(transformer.BlockStages, Layer):
    _parts = replace(PARTS, attention=SparseMultiHeadAttention, feed_forward=SparseFeedForwardNet)


class SparseTransformerBlock(transformer.BlockBase, _Block):
    __doc__ = transformer.BlockBase.__doc__


class SparseTransformerCrossBlock(transformer.CrossBlockBase, _Block):
    __doc__ = transformer.CrossBlockBase.__doc__


class ModulatedSparseTransformerBlock(transformer.ModulatedBlockBase, _Block):
    __doc__ = transformer.ModulatedBlockBase.__doc__


class ModulatedSparseTransformerCrossBlock(transformer.ModulatedCrossBlockBase, _Block):
    __doc__ = transformer.ModulatedCrossBlockBase.__doc__
