"""Networks of layers."""

from typing import Any

from mlx import nn

from sparse3d_shared._layers.layer import SparseLayer
from sparse3d_shared._layers.sequential import SequenceBase, named_layers
from sparse3d_shared._layers.unet import UNetBase

from ._forwarding import Forwarding
from ._parts import PARTS
from ._pointwise import on_feats
from ._tensors import MlxSparseTensor


class MlxSparseModule(nn.Module, SparseLayer):
    """A base that makes `MlxSparseSequential` hand a module the whole tensor."""


class MlxSparseSequential(nn.Module, SparseLayer, SequenceBase):
    """Sparse layers on the tensor, and ordinary ones on its features.

    See `sparse3d.SparseSequential`. Parameter paths have no `layers.`, unlike `nn.Sequential`'s.
    """

    _sample_norms = (nn.GroupNorm, nn.InstanceNorm)
    _prefix = "MlxSparse"

    def __init__(self, *layers: nn.Module | dict[str, nn.Module]) -> None:
        super().__init__()
        for name, layer in named_layers(layers, nn.Module).items():
            self[name] = layer

    def __call__(self, input: Any) -> Any:
        return self._run_in_sequence((layer for _, layer in self._named()), input)

    def _on_feats(self, x: Any, layer: Any) -> Any:
        return on_feats(x, layer)

    # By position too, since `load_weights` turns numbered paths into lists.
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return super().__getitem__(key)
        if isinstance(key, slice):
            return MlxSparseSequential(dict(self._named()[key]))
        return self._named()[key][1]

    def __setitem__(self, key: Any, layer: Any) -> None:
        super().__setitem__(key if isinstance(key, str) else self._named()[key][0], layer)

    def _named(self) -> list[tuple[str, nn.Module]]:
        return [(name, layer) for name, layer in self.items() if isinstance(layer, nn.Module)]


class MlxSparseUNet(UNetBase[MlxSparseTensor], Forwarding):
    __doc__ = UNetBase.__doc__
    _parts = PARTS
