"""TRELLIS's convolutions on its spconv and torchsparse backends, whose weights sit in `conv`."""

import dataclasses
import sys
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import nn

from sparse3d_shared._core.checks import check_choice
from sparse3d_shared._core.naming import publish
from sparse3d_shared._geometry.sites import Link, SiteSet
from sparse3d_shared._io.layouts import torchsparse_weight
from sparse3d_shared._layers.convolution import ConvSettings, initial_bound
from sparse3d_shared._ops.convolution import describe

from .. import _convolution as native
from .._arrays.framework import TORCH
from .._compile.tracing import is_traced, untraced
from .._layer import Fusable, Layer
from .._tensors import SparseTensor
from ._spconv.convolution import SparseConvolution
from ._spconv.duplicates import convolve_in_graph, distinct, duplicates_of, spread, summed

_UNIT = (1, 1, 1)
_WEIGHT_KEYS = {"flex_gemm": "weight", "spconv": "conv.weight", "torchsparse": "conv.kernel"}


def require_3d(x: SparseTensor) -> None:
    if (axes := x._coordinates.axes) != 3:
        raise ValueError(
            f"TRELLIS's layers are 3D and need coords of shape (N, 4), but x is {axes}D, with "
            f"(N, {1 + axes}). The columns are (batch, x, y, z)."
        )


class _SpconvWeights(SparseConvolution):
    """spconv's layer, on native tensors."""

    def forward(self, x: Any) -> Any:  # type: ignore[override]
        SparseTensor._check_instance("x", x)
        require_3d(x)
        out = self._unfused(x)
        return out._with_feats(self._activated(out.feats))

    def _unfused(self, x: SparseTensor) -> SparseTensor:
        if self.conv1x1:
            return x.replace(self.pointwise(x.feats))
        if self.subm and is_traced():
            return x._with_feats(convolve_in_graph(x, self.weight, self.bias, self.dilation))
        return self._convolve(x)

    @untraced
    def _convolve(self, x: SparseTensor) -> SparseTensor:
        if self.subm:
            return x._with_feats(self._on_same_sites(x, self.weight))
        sites = x._sites
        if self.inverse:
            if sites.link is None:
                raise ValueError("An inverse convolution must follow a strided one; x has none.")
            return self._follow(x, sites.link)
        # TRELLIS gives spconv the grid that just holds the sites, which clips the output.
        sites = sites.variant(sites.spatial_shape, sites.link)
        conv = describe(TORCH, "forward", self.stride, self.dilation, self.padding)
        x = summed(x._on(x.feats, sites))
        out = self._product(x, self.weight, conv, self.indice_key)
        return _linked_to(sites, out) if duplicates_of(sites) else out

    def _follow(self, x: SparseTensor, link: Link) -> SparseTensor:
        # As in spconv, the stride and dilation are those of the layer that is undone.
        undone, weight, rows = link.rule.geometry, self.weight.swapaxes(0, 4), link.parent
        conv = describe(TORCH, "inverse", undone.stride, undone.dilation)
        if not duplicates_of(rows):
            return self._product(x, weight, conv, self.indice_key)
        x = _linked_to(distinct(rows), x)
        out = self._product(x, weight, conv, self.indice_key)
        return out._on(spread(out.feats, rows), rows)


def _linked_to(parent: SiteSet, x: SparseTensor) -> SparseTensor:
    """A strided layer's output, with another set for the inverse layer to return to."""
    sites = x._sites
    link = sites.link and dataclasses.replace(sites.link, parent=parent)
    return x._on(x.feats, sites.variant(sites.extent, link))


class _TorchsparseWeights(Layer, Fusable):
    """torchsparse's submanifold layer: `kernel` is (taps, C_in, C_out), or (C_in, C_out)."""

    def __init__(self, layer: ConvSettings, bias: bool) -> None:
        super().__init__()
        self.kernel_size, shape = layer.kernel_size, layer._weight_shape(inverse=False)
        self._bound, taps = initial_bound(shape), torch.Size(self.kernel_size).numel()
        if not taps % 2 or (layer.stride, layer.dilation, layer.padding) != (_UNIT, _UNIT, None):
            raise NotImplementedError(
                "On the 'torchsparse' backend, stride, dilation, padding and an even kernel_size "
                "are not supported. Use the 'spconv' backend."
            )
        kernel = torch.empty(taps, layer.in_channels, layer.out_channels).squeeze(0)
        self.kernel = nn.Parameter(kernel)
        self.bias = nn.Parameter(torch.empty(shape[0])) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -self._bound, self._bound)

    def forward(self, x: SparseTensor) -> SparseTensor:
        weight = torchsparse_weight(torch, self.kernel, self.kernel_size)
        run = native.convolve if self._fused is None else self._fused
        return run(x, weight, self.bias, describe(TORCH, "forward"))


WEIGHTS = {"SpconvWeights": _SpconvWeights, "TorchsparseWeights": _TorchsparseWeights}
publish("sparse3d.compat.trellis", WEIGHTS)


class ByBackend(native._Convolution):
    """Mixed into a native layer, gives it the state keys of the backend chosen when it is built."""

    _setting: ClassVar[tuple[str, str]]  # The module and the variable that name the backend.
    indice_key: Hashable

    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        module, variable = self._setting
        backend = getattr(sys.modules[module], variable)
        check_choice(variable, backend, ["none", *_WEIGHT_KEYS])
        if backend in ("none", "flex_gemm"):
            super()._make_parameters(bias, inverse)
        elif self.kernel_shape != "box":
            raise NotImplementedError(f"The {backend!r} backend has only box-shaped kernels.")
        elif backend == "spconv":
            self.conv: _SpconvWeights | _TorchsparseWeights = _SpconvWeights(
                3,
                self.in_channels,
                self.out_channels,
                self.kernel_size,
                _UNIT if inverse else self.stride,
                self.padding or 0,
                self.dilation,
                self.groups,
                bias,
                subm=not inverse and self.stride == _UNIT and self.padding is None,
                inverse=inverse,
                indice_key=self.indice_key,
            )
        elif inverse:
            raise NotImplementedError("SparseInverseConv3d needs a backend other than torchsparse.")
        else:
            self.conv = _TorchsparseWeights(self, bias)

    def forward(self, x: SparseTensor, *args: Any, **kwargs: Any) -> SparseTensor:
        run = self.conv if "conv" in self._modules else super().forward
        return run(x, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # TRELLIS.2 loads with strict=False, which would leave these weights random in silence.
        found = {name: key for name, key in _WEIGHT_KEYS.items() if prefix + key in state_dict}
        if found and not found.values() & dict(self.named_parameters()).keys():
            backend, key = found.popitem()
            args[-1].append(  # PyTorch raises these messages even when it is not strict.
                f"{prefix}{key} was saved on the {backend!r} backend. Set "
                f"{'.'.join(self._setting)} to that before building the model."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def reset_parameters(self) -> None:
        if "conv" in self._modules:
            self.conv.reset_parameters()
        else:
            super().reset_parameters()

    def extra_repr(self) -> str:
        return "" if "conv" in self._modules else super().extra_repr()
