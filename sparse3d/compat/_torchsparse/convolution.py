"""`conv3d` of each version. As in torchsparse, dilation only tells entries of `kmaps` apart."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import torch

from sparse3d_shared._core.checks import Sizes, check_choice, checked_sizes
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

from ..._compile.tracing import untraced
from . import outputs
from .settings import CURRENT, DOWNSAMPLE_MODES, modes_of
from .sites import KernelMap, Sites, read_sites, remember, sites_at, sites_of
from .sizes import centre_of, make_ntuple
from .tensors import SparseTensor, SparseTensor14, Voxels, check_tensor

_ONES = 1, 1, 1


class _Sizes(NamedTuple):
    kernel: Sizes
    stride: Sizes
    dilation: Sizes

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == _ONES

    def coarser(self, stride: Sizes) -> Sizes:
        return tuple(t * s for t, s in zip(stride, self.stride, strict=True))

    def finer(self, stride: Sizes) -> Sizes:
        return tuple(t // s for t, s in zip(stride, self.stride, strict=True))


def _sizes(*given: Any) -> _Sizes:
    return _checked(*(make_ntuple(size, 3) for size in given))


@functools.lru_cache(1024)
def _checked(*sizes: Sizes) -> _Sizes:
    names = "kernel_size", "stride", "dilation"
    return _Sizes(*(checked_sizes(*pair, 3) for pair in zip(names, sizes, strict=True)))


def conv3d_14(
    input: SparseTensor14,
    weight: torch.Tensor,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
) -> SparseTensor14:
    return _convolve_14(input, weight, bias, (kernel_size, stride, dilation), transposed, False)


def conv3d_20(
    input: SparseTensor14,
    weight: torch.Tensor,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    transposed: bool = False,
    epsilon: float = 0.0,
    mm_thresh: int = 0,
    kmap_mode: str = "hashmap",
) -> SparseTensor14:
    """`epsilon` and `mm_thresh` only choose among torchsparse's kernels."""
    check_choice("kmap_mode", kmap_mode, ("hashmap",))
    return _convolve_14(input, weight, bias, (kernel_size, stride, dilation), transposed, True)


@untraced
def _convolve_14(
    x: SparseTensor14, weight: torch.Tensor, bias: Any, given: Any, transposed: bool, is_20: bool
) -> SparseTensor14:
    check_tensor(x, SparseTensor14)
    sizes = _sizes(*given)
    if sizes.is_pointwise:
        out = _pointwise(x, weight, bias)
    elif transposed:
        out = _undo(x, weight, bias, sizes)
    else:
        sites = sites_of(x)
        kmap = _known(x, sites, sizes) or _map_14(x, sites, sizes, is_20)
        out = _forward(x, weight, bias, sizes, kmap)
    out.cmaps.setdefault(out.stride, out.coords)
    return out


def _map_14(x: SparseTensor14, sites: Sites, sizes: _Sizes, is_20: bool) -> KernelMap:
    (kernel, stride, _), coarser = sizes, sizes.coarser(x.stride)
    if kernel == _ONES:
        raise ValueError(f"Before torchsparse 2.1, kernel_size 1 needs stride 1, got {stride}.")
    if sizes.dilation != _ONES and not is_20:
        warnings.warn(
            "As in release 1.4.0 of torchsparse, dilation has no effect. Some later commits under "
            "that version number apply it.",
            stacklevel=2,
        )
    if stride == _ONES:
        targets = sites
    elif coarser in x.cmaps and not is_20:
        targets = sites_at(x, x.cmaps[coarser].to(x.coords.device), coarser)
    else:
        targets = Sites(outputs.coarse_sites_14(sites.distinct, kernel, stride, is_20), coarser)
    return KernelMap(sites, targets, (kernel, stride, centre_of(kernel)))


@untraced
def conv3d(
    input: SparseTensor,
    weight: torch.Tensor,
    kernel_size: Any,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    config: Any = None,
    transposed: bool = False,
    generative: bool = False,
    training: bool = False,
) -> SparseTensor:
    check_tensor(input, SparseTensor)
    sizes, cmaps = _sizes(kernel_size, stride, dilation), input._caches.cmaps
    if sizes.is_pointwise:
        out = _pointwise(input, weight, bias)
    elif transposed and generative:
        out = _generate(input, weight, bias, sizes, padding, modes_of(config))
    elif transposed:
        out = _undo(input, weight, bias, sizes)
        out.spatial_range = cmaps[out.stride][1] if out.stride in cmaps else None
    else:
        sites = sites_of(input)
        kmap = _known(input, sites, sizes) or _map(input, sites, sizes, padding, modes_of(config))
        out = _forward(input, weight, bias, sizes, kmap)
        out.spatial_range = kmap.spatial_range
    cmaps.setdefault(out.stride, (out.coords, out.spatial_range))
    return out


def _map(
    x: SparseTensor, sites: Sites, sizes: _Sizes, padding: Any, modes: tuple[str, str]
) -> KernelMap:
    (kernel, stride, _), on_the_fly = sizes, modes[0] == "hashmap_on_the_fly"
    window = KernelGeometry.strided(kernel, stride, make_ntuple(padding, 3))
    new_range, before = outputs.range_after(x.spatial_range, window), centre_of(kernel)
    if stride != _ONES:
        targets = Sites(outputs.coarse_sites(sites.distinct, window, new_range, modes), None)
        before = window.padding if on_the_fly else before
    else:
        targets = sites
        before = (0, 0, 0) if on_the_fly and math.prod(kernel) % 2 == 0 else before
        if (
            on_the_fly
            and not CURRENT.allow_negative_coordinates
            and min(sites.rows.bounds()[0]) < 0
        ):
            warnings.warn(
                "coords has negative values. In its default mode torchsparse 2.1 then loses some "
                "neighbours, which are all read here. Strided layers drop those rows in both.",
                stacklevel=2,
            )
    return KernelMap(sites, targets, (kernel, stride, before), new_range)


def _pointwise(x: Voxels, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    matrix = weight.squeeze(0) if weight.ndim == 3 else weight
    if matrix.ndim != 2 or x.feats.shape[-1] != len(matrix):
        raise ValueError(
            f"With kernel_size 1, kernel must be (C_in, C_out) and feats (N, C_in); got "
            f"{tuple(weight.shape)} and {tuple(x.feats.shape)}."
        )
    return x._with_feats(torch.nn.functional.linear(x.feats, matrix.T, bias))


def _known(x: Voxels, sites: Sites, sizes: _Sizes) -> KernelMap | None:
    """An earlier layer's map from these sites. As in torchsparse, its padding and mode hold."""
    kmap = x._maps.get((x.stride, *sizes))
    return kmap if isinstance(kmap, KernelMap) and kmap.inputs is sites else None


def _forward(x: Voxels, weight: torch.Tensor, bias: Any, sizes: _Sizes, kmap: KernelMap) -> Any:
    feats = kmap.multiply(x.feats, weight, bias)
    x._maps[(x.stride, *sizes)] = kmap
    if sizes.stride == _ONES:
        return x._with_feats(feats)
    return _moved(x, feats, kmap.outputs, sizes.coarser(x.stride))


def _undo(x: Voxels, weight: torch.Tensor, bias: Any, sizes: _Sizes) -> Any:
    finer = sizes.finer(x.stride)
    kmap, sites = x._maps.get((finer, *sizes)), sites_of(x)
    if not isinstance(kmap, KernelMap):
        raise ValueError(
            f"A transposed layer undoes an earlier one from stride {finer} with kernel_size "
            f"{sizes.kernel}, stride {sizes.stride} and dilation {sizes.dilation}, but the input's "
            "caches hold none. A new tensor needs those of the one that it was made from."
        )
    if kmap.outputs is not sites:  # The rows or their device have changed since.
        fine = kmap.inputs
        if fine.rows.ops != sites.rows.ops:
            fine = read_sites(fine.coords(x.feats), fine.unit)
        kmap = KernelMap(fine, sites, kmap.window)
    return _moved(x, kmap.multiply(x.feats, weight, bias, backwards=True), kmap.inputs, finer)


def _generate(
    x: SparseTensor,
    weight: torch.Tensor,
    bias: Any,
    sizes: _Sizes,
    padding: Any,
    modes: tuple[str, str],
) -> SparseTensor:
    """A forward layer over the inputs at their finer places, in the range of a strided one."""
    (kernel, stride, _), sites = sizes, sites_of(x)
    window = KernelGeometry.strided(kernel, stride, make_ntuple(padding, 3))
    new_range = outputs.range_after(x.spatial_range, window)
    if new_range is None or modes[0] != "hashmap":
        raise ValueError(
            "A generative layer needs a spatial_range and kmap_mode 'hashmap', got "
            f"{x.spatial_range} and {modes[0]!r}."
        )
    targets = Sites(outputs.generated_sites(sites.distinct, kernel, stride, new_range), None)
    sources = Sites(outputs.scaled_sites(sites.rows, stride), None)
    kmap = KernelMap(sources, targets, (kernel, _ONES, centre_of(kernel)))
    feats = kmap.multiply(x.feats, weight, bias)
    x._caches.kmaps = {}
    out = _moved(x, feats, targets, sizes.finer(x.stride))
    out.spatial_range = new_range
    out._caches.cmaps[out.stride] = out.coords, new_range
    return out


def _moved(x: Voxels, feats: torch.Tensor, sites: Sites, stride: Sizes) -> Any:
    out = x._with_feats(feats)
    out.coords, out.stride = sites.coords(feats), stride
    remember(x, sites, stride)
    return out


@untraced
def spdownsample_14(
    coords: torch.Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    tensor_stride: Any = 1,
    *,
    is_20: bool = False,
) -> torch.Tensor:
    sizes, unit = _sizes(kernel_size, stride, 1), make_ntuple(tensor_stride, 3)
    coarse = outputs.coarse_sites_14(read_sites(coords, unit).distinct, *sizes[:2], is_20)
    return Sites(coarse, sizes.coarser(unit)).coords(coords)


@untraced
def spdownsample(
    _coords: torch.Tensor,
    stride: Any = 2,
    kernel_size: Any = 2,
    padding: Any = 0,
    spatial_range: Any = None,
    downsample_mode: str = DOWNSAMPLE_MODES[0],
) -> torch.Tensor:
    """The sites of the "hashmap" mode. `spatial_range` is the output's."""
    sizes = _sizes(kernel_size, stride, 1)
    window = KernelGeometry.strided(sizes.kernel, sizes.stride, make_ntuple(padding, 3))
    modes = modes_of({"kmap_mode": "hashmap", "downsample_mode": downsample_mode})
    coarse = outputs.coarse_sites(read_sites(_coords, None).distinct, window, spatial_range, modes)
    return Sites(coarse, None).coords(_coords)
