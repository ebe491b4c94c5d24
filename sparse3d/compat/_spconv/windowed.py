"""What spconv's convolution and pooling layers share."""

import enum
from collections.abc import Hashable
from dataclasses import astuple
from typing import Any

import torch

from sparse3d_shared._core.checks import checked_int
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

from ..._tensors import SparseTensor
from .containers import SparseModule
from .sites import Sites, as_3d
from .tensor import IndiceData, SparseConvTensor, stored_geometry

# Names every native link, so that an inverse layer follows it at stride 1 too.
LINK = "spconv"
_VOXEL_COUNT = "max_num_voxels_during_training"


class ConvAlgo(enum.Enum):
    """Accepted and ignored: sparse3d chooses its own backend."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Windowed(SparseModule):
    """What convolution and pooling share: sizes as lists, and the record under `indice_key`."""

    subm = False

    def _configure(
        self, ndim: int, sizes: tuple[Any, ...], indice_key: Hashable, algo: Any, counts: bool
    ) -> None:
        self.ndim = checked_int("ndim", ndim, 1, 3)
        self.kernel_size, self.stride, self.padding, self.dilation = (
            size_list(name, size, ndim)
            for name, size in zip(
                ("kernel_size", "stride", "padding", "dilation"), sizes, strict=True
            )
        )
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.Native
        self.record_voxel_count = counts
        # Released pickles hold this name.
        self._window = KernelGeometry.strided(
            as_3d(self.kernel_size, 1),
            as_3d(self.stride, 1),
            as_3d(self.padding, 0),
            as_3d(self.dilation, 1),
        )
        if counts:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_window": astuple(self._window)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_window": stored_geometry(state["_window"])})

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _on_new_sites(
        self, x: SparseConvTensor, inputs: Sites, result: SparseTensor, kind: str
    ) -> SparseConvTensor:
        outputs = Sites.of_layer(result._sites, self.ndim)
        if self.record_voxel_count:
            self.get_buffer(_VOXEL_COUNT).clamp_(min=len(outputs.rows))
        record = IndiceData(kind, self._window, inputs, outputs)
        return self._recorded(x._moved(result.feats, outputs), record)

    def _recorded(self, out: SparseConvTensor, record: IndiceData) -> SparseConvTensor:
        if self.indice_key is None:
            return out
        known = out.indice_dict.get(self.indice_key)
        if known is None:
            out.indice_dict = out.indice_dict | {self.indice_key: record}
        elif not (known.kind == record.kind == "submanifold") or (
            (known.window.kernel, known.window.dilation)
            != (record.window.kernel, record.window.dilation)
        ):
            raise ValueError(
                f"indice_key {self.indice_key!r} already names a {known.kind} layer with kernel "
                f"{known.window.kernel[-self.ndim :]}. Only submanifold layers of equal kernel "
                "size and dilation may share a key; give this layer another."
            )
        return out


def size_list(name: str, size: Any, ndim: int) -> list[int]:
    size = size.tolist() if hasattr(size, "tolist") else size
    sizes = list(size) if isinstance(size, (list, tuple)) else [size] * ndim
    if len(sizes) != ndim:
        raise ValueError(f"{name} must be one int or {ndim}, got {size!r}.")
    return [checked_int(name, each, 0) for each in sizes]


def family(stem: str, base: type, **attributes: Any) -> dict[str, type]:
    """The 1D, 2D and 3D classes of a layer."""
    attributes["__module__"] = base.__module__
    classes = (type(f"{stem}{n}d", (base,), attributes | {"ndim": n}) for n in (1, 2, 3))
    return {each.__name__: each for each in classes}
