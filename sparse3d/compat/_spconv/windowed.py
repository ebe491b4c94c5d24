"""What spconv's convolution and pooling layers share."""

import enum
import functools
from collections.abc import Hashable
from typing import Any

import torch

from sparse3d_shared._core.checks import MAX_AXES, checked_int
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._ops.convolution import Convolution, Kind, describe

from ..._arrays.framework import TORCH
from ..._tensors import SparseTensor
from .containers import SparseModule
from .leniency import warn_of_refusal
from .sites import Shape, Sites, padded_axes
from .symbolic import Leaf
from .tensor import IndiceData, SparseConvTensor

# Names every native link, so that an inverse layer follows it at stride 1 too.
LINK = "spconv"
VOXEL_COUNT = "max_num_voxels_during_training"
_SIZES = "kernel_size", "stride", "padding", "dilation"


class ConvAlgo(enum.Enum):
    """Accepted and ignored: sparse3d chooses its own backend."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Windowed(SparseModule, Leaf):
    """What convolution and pooling share: sizes as lists, and the record under `indice_key`."""

    subm = False

    def _configure(
        self,
        ndim: int,
        sizes: tuple[Any, ...],
        indice_key: Hashable,
        algo: Any,
        counts: bool,
        device: Any = None,
    ) -> None:
        self.ndim = checked_int("ndim", ndim, 1, MAX_AXES)
        self.kernel_size, self.stride, self.padding, self.dilation = (
            size_list(name, size, ndim) for name, size in zip(_SIZES, sizes, strict=True)
        )
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.Native
        self.record_voxel_count = counts
        self._window  # noqa: B018
        if counts:
            self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))

    @property
    def _window(self) -> KernelGeometry:
        """From the sizes as they are now, since users may assign them."""
        ndim = self.ndim
        stride, padding = ([1] * ndim, [0] * ndim) if self.subm else (self.stride, self.padding)
        named = zip(_SIZES, (self.kernel_size, stride, padding, self.dilation), strict=True)
        lists = [
            size if type(size) is list else size_list(name, size, ndim) for name, size in named
        ]
        return _geometry(*map(tuple, lists))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 stored the geometry too.
        super().__setstate__({key: value for key, value in state.items() if key != "_window"})

    def get_max_num_voxels(self) -> torch.Tensor | None:
        return self._buffers.get(VOXEL_COUNT)

    def extra_repr(self) -> str:
        names = *_SIZES, "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _on_new_sites(
        self, x: SparseConvTensor, inputs: Sites, result: SparseTensor, kind: str
    ) -> SparseConvTensor:
        outputs = Sites.of_layer(result._sites, self.ndim)
        if 0 in outputs.shape:
            raise ValueError(
                f"spatial_shape {list(inputs.shape)} becomes {list(outputs.shape)} under "
                f"{Windowed.extra_repr(self)}. Enlarge spatial_shape or the padding."
            )
        if self.record_voxel_count and (count := self.get_max_num_voxels()) is not None:
            count.clamp_(min=len(outputs.rows))
        record = IndiceData(kind, self._window, inputs, outputs, result.device)
        return self._recorded(x._moved(result.feats, outputs), record)

    def _recorded(self, out: SparseConvTensor, record: IndiceData) -> SparseConvTensor:
        out.indice_dict = dict(out.indice_dict)
        if self.indice_key is None:
            return out
        known = out.indice_dict.get(self.indice_key)
        if known is None:
            out.indice_dict[self.indice_key] = record
        elif not (known.kind == record.kind == "submanifold") or (
            (known.window.kernel, known.window.dilation)
            != (record.window.kernel, record.window.dilation)
        ):
            raise ValueError(
                f"indice_key {self.indice_key!r} already names a {known.kind} layer with kernel "
                f"{known.window.kernel[-self.ndim :]}. Only submanifold layers of equal kernel "
                "size and dilation may share a key; give this layer another."
            )
        else:
            # Rows that the user added or removed get a map of their own.
            self._check_fit(known.inputs, record.inputs, counts_rows=record.inputs.from_layer)
        return out

    def _check_fit(self, known: Sites, given: Sites, counts_rows: bool = True) -> None:
        if known.shape != given.shape or (counts_rows and len(known.rows) != len(given.rows)):
            message = (
                f"indice_key {self.indice_key!r} is for {len(known.rows)} rows in spatial_shape "
                f"{list(known.shape)}, but the input has {len(given.rows)} in {list(given.shape)}. "
                "Give each level its own key, and undo layers in reverse order."
            )
            if known.shape != given.shape and not self.subm:
                raise ValueError(message)
            warn_of_refusal(message)


@functools.lru_cache(1024)
def _geometry(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> KernelGeometry:
    return KernelGeometry.strided(
        padded_axes(kernel, 1),
        padded_axes(stride, 1),
        padded_axes(padding, 0),
        padded_axes(dilation, 1),
    )


@functools.lru_cache(1024)
def described(kind: Kind, geometry: KernelGeometry, takes_padding: bool = True) -> Convolution:
    """The native layer with this geometry. Without its padding, it keeps or restores the sites."""
    padding, axes = geometry.padding if takes_padding else None, len(geometry.kernel)
    return describe(TORCH, kind, geometry.stride, geometry.dilation, padding, axes=axes)


def size_list(name: str, size: Any, ndim: int) -> list[int]:
    size = size.tolist() if hasattr(size, "tolist") else size
    if isinstance(size, (list, tuple)):  # spconv truncates the floats in a sequence.
        sizes = [int(each) if isinstance(each, float) else each for each in size]
    else:
        sizes = [size] * ndim
    if len(sizes) != ndim:
        raise ValueError(f"{name} must be one int or {ndim}, got {size!r}.")
    return [checked_int(name, each, 0) for each in sizes]


def family(stem: str, base: type, **attributes: Any) -> dict[str, type]:
    """The 1D to 4D classes of a layer."""
    attributes["__module__"] = base.__module__
    classes = (type(f"{stem}{n}d", (base,), attributes | {"ndim": n}) for n in (1, 2, 3, 4))
    return {each.__name__: each for each in classes}
