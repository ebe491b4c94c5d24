"""Transformer blocks on sparse tensors, with TRELLIS.2's arguments and state keys."""

from sparse3d_shared import _transformer

from ._attention import MlxSparseMultiHeadAttention
from ._forwarding import Forwarding
from ._kit import KIT

__all__ = [
    "MlxModulatedSparseTransformerBlock",
    "MlxModulatedSparseTransformerCrossBlock",
    "MlxSparseFeedForwardNet",
    "MlxSparseTransformerBlock",
    "MlxSparseTransformerCrossBlock",
]


class MlxSparseFeedForwardNet(_transformer.FeedForwardBase, Forwarding):
    __doc__ = _transformer.FeedForwardBase.__doc__
    _kit = KIT


class _Parts(_transformer.BlockStages, Forwarding):
    _kit = KIT
    _attention_class = MlxSparseMultiHeadAttention
    _feed_forward_class = MlxSparseFeedForwardNet


class MlxSparseTransformerBlock(_transformer.BlockBase, _Parts):
    __doc__ = _transformer.BlockBase.__doc__


class MlxSparseTransformerCrossBlock(_transformer.CrossBlockBase, _Parts):
    __doc__ = _transformer.CrossBlockBase.__doc__


class MlxModulatedSparseTransformerBlock(_transformer.ModulatedBlockBase, _Parts):
    __doc__ = _transformer.ModulatedBlockBase.__doc__


class MlxModulatedSparseTransformerCrossBlock(_transformer.ModulatedCrossBlockBase, _Parts):
    __doc__ = _transformer.ModulatedCrossBlockBase.__doc__
