"""The autograd functions that models call by hand. Each `apply` here is differentiable as it is."""

from collections.abc import Sequence
from typing import Any

import torch

from sparse3d_shared._geometry.row_maps import RowMap, offsets

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .._taps import multiply_taps
from .kernels import KernelGenerator, tap_order, window_of
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .maps import interpolation_rows, neighbours, reduce, weighted_pairs
from .site_lists import Place


class MinkowskiConvolutionFunction:
    _is_transpose = False

    @classmethod
    @untraced
    def apply(
        cls,
        input_features: torch.Tensor,
        kernel_weights: torch.Tensor,
        kernel_generator: KernelGenerator,
        convolution_mode: Any,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey | None,
        manager: CoordinateManager,
    ) -> torch.Tensor:
        """Convolve with a given kernel. An `out_key` that is unset becomes the output's."""
        window, transposed = window_of(kernel_generator), cls._is_transpose
        out_key = out_key or CoordinateMapKey(1 + manager.D)
        if not out_key.is_key_set():
            expands = kernel_generator.expand_coordinates
            out_key._become(manager._output_key(in_key, window, transposed, expands))
        manager._check_device(input_features)
        lists = manager._sites[in_key], manager._sites[out_key]
        pairs = neighbours(*lists, window, transposed, input_features)
        return multiply_taps(input_features, kernel_weights, None, pairs, tap_order(window))


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _is_transpose = True


class MinkowskiInterpolationFunction:
    @staticmethod
    @untraced
    def apply(
        input_features: torch.Tensor,
        tfield: torch.Tensor,
        in_key: CoordinateMapKey,
        manager: CoordinateManager,
    ) -> tuple[torch.Tensor, ...]:
        """The features at these points, then the site, point and weight of each corner read."""
        manager._check_device(input_features)
        sites = manager._sites[in_key]
        rows = interpolation_rows(sites, tfield)
        return reduce("sum", rows, input_features), *weighted_pairs(sites, rows, tfield.dtype)


@untraced
def _reduce_pairs(
    op: str,
    targets: torch.Tensor,
    sources: torch.Tensor,
    target_count: int,
    feats: torch.Tensor,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    if len({len(each) for each in (targets, sources, weights) if each is not None}) > 1:
        raise ValueError("The rows, columns and values must be equally many.")
    for indices, count in ((targets, target_count), (sources, len(feats))):
        if len(indices) and not 0 <= indices.min() <= indices.max() < count:
            raise ValueError(
                f"Indices from {int(indices.min())} to {int(indices.max())} must lie in a matrix "
                f"of {target_count} rows and {len(feats)} columns."
            )
    place = Place(feats.device, 1)
    ops, keys = place.ops, place.plan(targets.long())
    order = ops.sort(keys, target_count)[1]
    values = None if weights is None else ops.astype(place.plan(weights)[order], "float64")
    starts = offsets(ops, ops.bincount(keys, target_count))
    return reduce(op, RowMap(ops, starts, place.plan(sources)[order], len(feats), values), feats)


def spmm(
    rows: torch.Tensor,
    cols: torch.Tensor,
    vals: torch.Tensor,
    size: Sequence[int],
    mat: torch.Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> torch.Tensor:
    """A sparse matrix, given by its entries, times `mat`. Only `mat` gets a gradient."""
    return _reduce_pairs("sum", rows, cols, size[0], mat, TORCH.widened(vals).reshape(-1))


class MinkowskiSPMMFunction:
    apply = staticmethod(spmm)


class MinkowskiSPMMAverageFunction:
    @staticmethod
    def apply(
        rows: torch.Tensor,
        cols: torch.Tensor,
        size: Sequence[int],
        mat: torch.Tensor,
        cuda_spmm_alg: int = 1,
    ) -> torch.Tensor:
        return _reduce_pairs("avg", rows, cols, size[0], mat)


class MinkowskiDirectMaxPoolingFunction:
    @staticmethod
    def apply(
        in_map: torch.Tensor,
        out_map: torch.Tensor,
        in_feat: torch.Tensor,
        out_nrows: int,
        is_sorted: bool = False,
    ) -> torch.Tensor:
        return _reduce_pairs("max", out_map, in_map, out_nrows, in_feat)
