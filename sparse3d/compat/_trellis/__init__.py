"""`trellis.modules.sparse`: where the first TRELLIS differs from the native layers."""

import dataclasses
import enum
import inspect
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import sparse3d
from sparse3d_shared._core.naming import publish
from sparse3d_shared._geometry.samples import Samples
from sparse3d_shared._tensors.sample_math import take_repeatedly

from ... import transformer
from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from ..._layer import Layer
from .._importer import Modules, named, setter, under
from .._spconv.duplicates import to_dense
from .._trellis_convolution import WEIGHTS, ByBackend
from .._trellis_modules import attention_setting, chosen, common_modules, natives, with_packages

_PACKAGE = "trellis.modules.sparse"


class SparseTensor(sparse3d.SparseTensor):
    """Also takes a `layout`, which is checked and then derived from the coordinates as usual."""

    def __init__(
        self,
        feats: Any = None,
        coords: torch.Tensor | None = None,
        shape: Sequence[int] | None = None,
        layout: Sequence[slice] | None = None,
        **options: Any,
    ) -> None:
        if shape is None and layout is not None:
            shape = (len(layout),)
        super().__init__(feats, coords, shape, **options)
        if layout is not None:
            lengths = Samples.from_layout(layout, len(self.feats)).lengths
            if lengths != self._samples.lengths:
                raise ValueError(
                    f"layout has samples of {lengths[:8]} rows, but coords has "
                    f"{self._samples.lengths[:8]}. Leave layout out."
                )

    @untraced
    def dense(self) -> torch.Tensor:
        return to_dense(self)


def sparse_batch_broadcast(input: sparse3d.SparseTensor, other: torch.Tensor) -> torch.Tensor:
    """An array like `input.feats` in which each row is `other[its sample]`."""
    feats, rows = input.feats, take_repeatedly(TORCH, other, input.batch_broadcast_map)
    rows = rows.reshape(len(rows), *(1,) * (feats.ndim - rows.ndim), *rows.shape[1:])
    return rows.to(feats.dtype).expand_as(feats).contiguous()


def sparse_batch_op(
    input: sparse3d.SparseTensor, other: torch.Tensor, op: Callable[..., torch.Tensor] = torch.add
) -> sparse3d.SparseTensor:
    return input.replace(op(input.feats, sparse_batch_broadcast(input, other)))


class SparseConv3d(ByBackend, sparse3d.SparseConv3d):
    _setting = _PACKAGE, "BACKEND"


class SparseInverseConv3d(ByBackend, sparse3d.SparseInverseConv3d):
    _setting = _PACKAGE, "BACKEND"


class SparseDownsample(sparse3d.SparseDownsample):
    """The sum of a block over its count plus one, which version 1's weights were trained with."""

    def __init__(self, factor: Any) -> None:
        super().__init__(factor)

    def forward(self, x: sparse3d.SparseTensor) -> sparse3d.SparseTensor:
        mean = super().forward(x)
        counts = mean.get_spatial_cache("subdivision").sum(1).reshape(-1, *(1,) * (x.ndim - 1))
        wide = mean._framework.widened(mean.feats)
        return mean.replace((wide * counts / (counts + 1)).to(x.dtype))


class SparseSubdivide(Layer):
    """Copies each voxel to its eight children, z fastest."""

    def forward(self, x: sparse3d.SparseTensor) -> sparse3d.SparseTensor:
        sparse3d.SparseTensor._check_instance("x", x)
        parents, feats = x.coords.long()[:, None], x.feats[:, None]
        corners = parents.new_tensor(list(itertools.product([0], *[(0, 1)] * 3)))
        coords = (parents * parents.new_tensor([1, 2, 2, 2]) + corners).flatten(0, 1)
        feats = feats.expand(-1, 8, *feats.shape[2:]).flatten(0, 1)
        return type(x)(feats, coords, x.shape, scale=[size / 2 for size in x._scale])


class SerializeMode(enum.Enum):
    Z_ORDER = 0
    Z_ORDER_TRANSPOSED = 1
    HILBERT = 2
    HILBERT_TRANSPOSED = 3


def sparse_serialized_scaled_dot_product_self_attention(*args: Any, **kwargs: Any) -> Any:
    raise _unsupported("Serialized attention")


def _unsupported(option: str) -> NotImplementedError:
    return NotImplementedError(f"{option} is not supported. No released TRELLIS model uses it.")


def _with_old_arguments(native: Any) -> Any:
    """A subclass of an attention module or block that takes version 1's arguments."""
    parameters = []
    for parameter in inspect.signature(native).parameters.values():
        if parameter.name == "shift_window":
            for name in ("shift_sequence", "shift_window", "serialize_mode"):
                parameters.append(parameter.replace(name=name, annotation=parameter.empty))
        elif parameter.name != "rope_freq":
            parameters.append(parameter)
    signature = inspect.Signature(parameters)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        settings = signature.bind(*args, **kwargs).arguments
        if settings.get("attn_mode") == "serialized":
            raise _unsupported("attn_mode='serialized'")
        if settings.get("use_rope"):
            raise _unsupported("use_rope=True")
        unused = {name: settings.pop(name, None) for name in ("shift_sequence", "serialize_mode")}
        native.__init__(self, **settings)
        vars(self).update(unused)
        if settings.get("share_mod"):  # Version 1 adds no parameter to a shared modulation.
            del self.modulation
            self.modulation = 0

    namespace = {"__init__": __init__, "__module__": __name__, "__signature__": signature}
    if native._parts.attention is not None:
        namespace["_parts"] = dataclasses.replace(native._parts, attention=_attention_of_block)
    return type(native.__name__, (native,), namespace)


def _attention_of_block(rope_freq: Any = None, **settings: Any) -> nn.Module:
    return SparseMultiHeadAttention(**settings)


SparseMultiHeadAttention = _with_old_arguments(sparse3d.SparseMultiHeadAttention)
SparseTransformerBlock = _with_old_arguments(transformer.SparseTransformerBlock)
SparseTransformerCrossBlock = _with_old_arguments(transformer.SparseTransformerCrossBlock)
ModulatedSparseTransformerBlock = _with_old_arguments(transformer.ModulatedSparseTransformerBlock)
ModulatedSparseTransformerCrossBlock = _with_old_arguments(
    transformer.ModulatedSparseTransformerCrossBlock
)
_BLOCKS = (
    SparseTransformerBlock,
    SparseTransformerCrossBlock,
    ModulatedSparseTransformerBlock,
    ModulatedSparseTransformerCrossBlock,
)

PICKLED = WEIGHTS | named(
    SparseTensor,
    SparseConv3d,
    SparseInverseConv3d,
    SparseDownsample,
    SparseSubdivide,
    SerializeMode,
    SparseMultiHeadAttention,
    *_BLOCKS,
)
publish("sparse3d.compat.trellis", PICKLED)


class _ReleasedTensor:
    """Allows `torch.load` the private path that release 0.1.0 stored, on PyTorch 2.5 too."""

    def __new__(cls) -> Any:
        return object.__new__(SparseTensor)


_ReleasedTensor.__name__ = _ReleasedTensor.__qualname__ = "SparseTensor"
torch.serialization.add_safe_globals([SparseTensor, _ReleasedTensor])


def modules() -> Modules:
    sparse = with_packages(
        common_modules()
        | {
            "basic": named(SparseTensor, sparse_batch_broadcast, sparse_batch_op)
            | natives("sparse_cat", "sparse_unbind"),
            "conv": named(SparseConv3d, SparseInverseConv3d),
            "spatial": named(SparseDownsample, sparse3d.SparseUpsample, SparseSubdivide),
            "attention.serialized_attn": {"SerializeModes": list(SerializeMode)}
            | named(SerializeMode, sparse_serialized_scaled_dot_product_self_attention),
            "attention.windowed_attn": natives("sparse_windowed_scaled_dot_product_self_attention"),
            "attention.modules": named(SparseMultiHeadAttention, sparse3d.SparseMultiHeadRMSNorm),
            "transformer.blocks": named(transformer.SparseFeedForwardNet, *_BLOCKS[:2]),
            "transformer.modulated": named(*_BLOCKS[2:]),
        }
    )
    sparse[""] |= {
        "BACKEND": chosen(["SPARSE_BACKEND"], ["torchsparse"], "spconv"),
        "ATTN": attention_setting(),
        "DEBUG": os.environ.get("SPARSE_DEBUG") == "1",
        "set_backend": setter(_PACKAGE, "BACKEND"),
        "set_attn": setter(_PACKAGE, "ATTN"),
        "set_debug": setter(_PACKAGE, "DEBUG"),
    }
    return under(_PACKAGE, sparse)
