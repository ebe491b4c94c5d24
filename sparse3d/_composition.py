"""Networks of layers."""

from collections import OrderedDict
from typing import Any

from torch import nn

from sparse3d_shared._layers.sequential import SequenceBase, named_layers
from sparse3d_shared._layers.unet import UNetBase

from ._compile.batch_norm import OnAnyRows, has_unknown_rows
from ._layer import Layer
from ._parts import PARTS
from ._tensors import SparseTensor


class SparseModule(Layer):
    """A base that makes `SparseSequential` hand a module the whole tensor.

    Only a module that contains no sparse layer needs it.
    """

    def __init__(self) -> None:
        super().__init__()


class SparseSequential(Layer, nn.Sequential, SequenceBase):
    """Layers in turn: sparse ones on the tensor, and ordinary ones on its features.

    A module is sparse if it, or any module inside it, is one of this library's or derives from one.
    Once a layer returns a plain array, as global pooling does, the later ones get that.

    Args:
        layers: Modules, at the parameter paths 0, 1, ...; or one dict of named modules.
    """

    _sample_norms = (nn.GroupNorm, nn.InstanceNorm1d, nn.LazyInstanceNorm1d)
    _prefix = "Sparse"

    def __init__(self, *layers: nn.Module | dict[str, nn.Module]) -> None:
        super().__init__(OrderedDict(named_layers(layers, nn.Module)))

    def forward(self, input: Any) -> Any:
        return self._run_in_sequence(self, input)

    def _on_feats(self, x: Any, layer: Any) -> Any:
        if not has_unknown_rows(x.feats):
            return super()._on_feats(x, layer)
        with OnAnyRows():
            return super()._on_feats(x, layer)

    # PyTorch's own operators return a plain `nn.Sequential`.
    def __add__(self, other: nn.Sequential) -> "SparseSequential":
        return SparseSequential(*super().__add__(other))

    def __mul__(self, other: int) -> "SparseSequential":
        return SparseSequential(*super().__mul__(other))


class SparseUNet(UNetBase[SparseTensor], Layer):
    __doc__ = UNetBase.__doc__
    _parts = PARTS
