"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from dataclasses import replace

from sparse3d_shared._layers import transformer

from ._attention import MlxSparseMultiHeadAttention
from ._forwarding import Forwarding
from ._parts import PARTS

__all__ = [
    "MlxModulatedSparseTransformerBlock",
    "MlxModulatedSparseTransformerCrossBlock",
    "MlxSparseFeedForwardNet",
    "MlxSparseTransformerBlock",
    "MlxSparseTransformerCrossBlock",
]


class MlxSparseFeedForwardNet(transformer.FeedForwardBase, Forwarding):
    __doc__ = transformer.FeedForwardBase.__doc__
    _parts = PARTS


class _Block(transformer.BlockStages, Forwarding):
    _parts = replace(
        PARTS, attention=MlxSparseMultiHeadAttention, feed_forward=MlxSparseFeedForwardNet
    )


class MlxSparseTransformerBlock(transformer.BlockBase, _Block):
    __doc__ = transformer.BlockBase.__doc__


class MlxSparseTransformerCrossBlock(transformer.CrossBlockBase, _Block):
    __doc__ = transformer.CrossBlockBase.__doc__


class MlxModulatedSparseTransformerBlock(transformer.ModulatedBlockBase, _Block):
    __doc__ = transformer.ModulatedBlockBase.__doc__


class MlxModulatedSparseTransformerCrossBlock(transformer.ModulatedCrossBlockBase, _Block):
    __doc__ = transformer.ModulatedCrossBlockBase.__doc__
