"""The base of every module."""

from typing import TYPE_CHECKING, Any

from torch import nn

from sparse3d_shared._layers.layer import Forward, HasForward, SparseLayer


class Layer(nn.Module, SparseLayer):
    """A module that takes whole tensors. It comes before PyTorch's own class in the bases."""

    if TYPE_CHECKING:

        @property
        def __call__(self: HasForward[Forward]) -> Forward: ...  # type: ignore[override]


class Fusable:
    """An adapter's convolution layer. In a fused model, `_fused` is its `FusedConvolution`."""

    _fused: Any = None
