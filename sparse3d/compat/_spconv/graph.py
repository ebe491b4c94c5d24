"""spconv's layers as operators, for inference on distinct indices. ONNX export records these."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.site_rules import Covering, SiteRule

from ..._compile import layers as in_graph
from ..._compile.site_operators import pool_between, product_between, window_of
from .convolution import SparseConvolution, _UndilatedSpreading
from .pooling import SparseGlobalMaxOrAvgPool, _Pool
from .tensor import SparseConvTensor
from .windowed import Windowed, size_list


class _Record(NamedTuple):
    """What an `indice_key` names, under spconv's names where it has them."""

    geometry: KernelGeometry
    refines: bool
    indices: torch.Tensor
    spatial_shape: list[int]


def _geometry(layer: Windowed) -> KernelGeometry:
    """The layer's window, without the axes that an eager call adds."""
    window = layer._window
    sizes = window.kernel, window.stride, window.padding, window.dilation
    kernel, stride, padding, dilation = (each[-layer.ndim :] for each in sizes)
    if layer.subm:
        return KernelGeometry.submanifold(kernel, dilation)
    return KernelGeometry(kernel, stride, padding, dilation)


def _indices(x: SparseConvTensor) -> torch.Tensor:
    in_graph.check_sites(x.indices, x._checked_grid()[0], x.batch_size)
    return x.indices


def _on_new_sites(layer: Windowed, x: SparseConvTensor, rule: SiteRule) -> SparseConvTensor:
    """The layer's output, which still has the input's features."""
    out, shape = x.shadow_copy(), x._checked_grid()[0]
    out.indices, extent = in_graph.sites_after(_indices(x), rule, shape)
    out.spatial_shape = list(extent)
    if layer.indice_key is not None:
        record: Any = _Record(rule.geometry, rule.refines, x.indices, list(shape))
        out.indice_dict = x.indice_dict | {layer.indice_key: record}
    return out


def _convolve(layer: SparseConvolution, x: SparseConvTensor) -> SparseConvTensor:
    geometry, backwards, out = _geometry(layer), layer.transposed, x.shadow_copy()
    if layer.inverse:
        record: Any = x.indice_dict[layer.indice_key]
        geometry, backwards = record.geometry, not record.refines
        out.indices, out.spatial_shape = record.indices, list(record.spatial_shape)
    elif layer.transposed:
        more = tuple(size_list("output_padding", layer.output_padding, layer.ndim))
        out = _on_new_sites(layer, x, _UndilatedSpreading(geometry, more))
    elif not layer.subm:
        out = _on_new_sites(layer, x, Covering(geometry))
    weight = layer.weight.reshape(1, layer.out_channels, geometry.taps, layer.in_channels)
    sides = (out.indices, _indices(x)) if backwards else (_indices(x), out.indices)
    where = *sides, *window_of(geometry), backwards
    return out.replace_feature(product_between(x.features, weight, layer.bias, *where))


def _pool(layer: _Pool, input: SparseConvTensor) -> SparseConvTensor:
    geometry = _geometry(layer)
    out = _on_new_sites(layer, input, Covering(geometry))
    where = input.indices, out.indices, *window_of(geometry)
    return out.replace_feature(pool_between(input.features, layer._op, *where))


def _pool_samples(layer: SparseGlobalMaxOrAvgPool, input: SparseConvTensor) -> torch.Tensor:
    op = "mean" if layer.is_mean else "max"
    return in_graph.pool_samples(input.features, op, _indices(input), input.batch_size)


def _dense(x: SparseConvTensor, channels_first: bool = True) -> torch.Tensor:
    grid = in_graph.dense(x.features, x.indices, x.batch_size, x._checked_grid()[0])
    return (grid.movedim(-1, 1) if channels_first else grid).contiguous()


_UNTRACED: dict[Any, Callable[..., Any]] = {
    SparseConvolution._over_windows: _convolve,
    _Pool.forward: _pool,
    SparseGlobalMaxOrAvgPool.forward: _pool_samples,
    SparseConvTensor.dense: _dense,
}
RECORDED_FORMS = {shield.__wrapped__: form for shield, form in _UNTRACED.items()}
