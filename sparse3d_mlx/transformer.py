"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from sparse3d_shared._layers import transformer

from ._attention import MlxSparseMultiHeadAttention
from ._forwarding import Forwarding
from ._parts import KIT

__all__ = [
    "MlxModulatedSparseTransformerBlock",
    "MlxModulatedSparseTransformerCrossBlock",
    "MlxSparseFeedForwardNet",
    "MlxSparseTransformerBlock",
    "MlxSparseTransformerCrossBlock",
]


class MlxSparseFeedForwardNet(transformer.FeedForwardBase, Forwarding):
    __doc__ = transformer.FeedForwardBase.__doc__
    _kit = KIT


class _Parts(transformer.BlockStages, Forwarding):
    _kit = KIT
    _attention_class = MlxSparseMultiHeadAttention
    _feed_forward_class = MlxSparseFeedForwardNet


class MlxSparseTransformerBlock(transformer.BlockBase, _Parts):
    __doc__ = transformer.BlockBase.__doc__


class MlxSparseTransformerCrossBlock(transformer.CrossBlockBase, _Parts):
    __doc__ = transformer.CrossBlockBase.__doc__


class MlxModulatedSparseTransformerBlock(transformer.ModulatedBlockBase, _Parts):
    __doc__ = transformer.ModulatedBlockBase.__doc__


class MlxModulatedSparseTransformerCrossBlock(transformer.ModulatedCrossBlockBase, _Parts):
    __doc__ = transformer.ModulatedCrossBlockBase.__doc__
