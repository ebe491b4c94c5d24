"""Placing another library's state dict in a native model, for both frameworks."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.checks import check_choice, type_name
from .._geometry.kernel_geometry import KernelGeometry
from .._layers.convolution import ConvSettings
from .._ops.convolution import rule_of
from .layouts import SOURCES, Unplaceable, canonical_weight
from .model_state import ModelState, listed
from .storage import Storage

Rename = Mapping[str, str] | Callable[[str], str] | None


@dataclass(frozen=True)
class ConversionReport:
    """What became of each key.

    Attributes:
        placed: The model's key for each source key that was loaded.
        unplaced: The reason for each source key that was not.
        missing: The model's keys that got no value.
    """

    placed: dict[str, str]
    unplaced: dict[str, str]
    missing: list[str]


class Converter:
    def __init__(self, storage: Storage, module: Any, source: str) -> None:
        self._model, self._source = ModelState(storage, module), source
        check_choice("source", source, SOURCES)

    def _to_numpy(self, value: Any) -> np.ndarray:
        """The values of a PyTorch tensor, even where PyTorch is not the framework in use."""
        if hasattr(value, "detach") and hasattr(value, "numpy"):
            value = value.detach().cpu()
            is_narrow = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if is_narrow else value).numpy()
        if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind not in "biuf":
            raise Unplaceable(f"is a {type_name(value)}, not an array of numbers")
        return np.asarray(value)

    def load(self, state: Mapping[str, Any], rename: Rename, strict: bool) -> ConversionReport:
        if not isinstance(state, Mapping):
            raise TypeError(f"state_dict must be a dict of arrays, got {type_name(state)}.")
        model, claims = self._model, defaultdict(list)
        for key in state:
            renamed = rename.get(key, key) if isinstance(rename, Mapping) else key
            claims[self._own_key(rename(key) if callable(rename) else renamed)].append(key)
        arrays, placed = {}, {}
        unplaced: dict[str, str] = {}
        for own_key, keys in claims.items():
            try:
                if len(keys) > 1:
                    raise Unplaceable(f"{' and '.join(keys)} both lead to {own_key}")
                arrays[own_key] = self._converted(own_key, state[keys[0]])
                placed[keys[0]] = own_key
            except Unplaceable as reason:
                unplaced |= dict.fromkeys(keys, str(reason))
        missing = [key for key in model.arrays if key not in arrays]
        if strict and (unplaced or missing):
            faults = [f"{key}: {reason}" for key, reason in unplaced.items()]
            faults += [f"{key}: not in the state dict" for key in missing if key not in claims]
            raise ValueError(
                f"The {self._source} state dict does not match the model, which is unchanged. "
                f"Pass rename to map keys, or strict=False to load the rest.{listed(faults)}"
            )
        if cautions := [text for key in arrays if (text := self._caution(key))]:
            warnings.warn(
                f"These layers will not give {self._source}'s outputs:{listed(cautions)}",
                stacklevel=3,
            )
        model.assign(arrays)
        return ConversionReport(placed, unplaced, missing)

    def _own_key(self, key: str) -> str:
        """The model's name for a key, where the libraries name or nest a layer's arrays apart."""
        *path, name = str(key).split(".")
        options = [[*path, name], [*path, "bn", name]]
        # MinkowskiLinear, MinkowskiBatchNorm and TRELLIS's convolutions wrap a child.
        for owner in [path, path[:-1]] if path[-1:] in (["linear"], ["bn"], ["conv"]) else [path]:
            is_convolution = isinstance(self._model.layers.get(".".join(owner)), ConvSettings)
            options.append([*owner, "weight" if is_convolution and name == "kernel" else name])
        keys = (".".join(option) for option in options)
        return next((own for own in keys if own in self._model.arrays), key)

    def _converted(self, key: str, value: Any) -> Any:
        model = self._model
        if key not in model.arrays:
            raise Unplaceable("not in the model")
        path, _, name = key.rpartition(".")
        layer, array = model.layers.get(path), self._to_numpy(model.storage.readable(value))
        if name == "weight" and isinstance(layer, ConvSettings):
            array = self._convolution_weight(layer, array)
        elif name == "weight":
            array = model.storage.other_weight(layer, array)
        elif isinstance(layer, ConvSettings) and array.shape == (1, layer.out_channels):
            array = array[0]  # MinkowskiEngine's bias.
        if fault := model.misfit(key, array.shape, array.dtype.kind == "f"):
            raise Unplaceable(fault)
        return model.framework.from_plan(np.array(array, order="C"), model.framework.xp.zeros((0,)))

    def _convolution_weight(self, layer: ConvSettings, stored: np.ndarray) -> np.ndarray:
        kind, is_single = layer._kind, max(layer.kernel_size) == 1
        if layer.groups != 1:
            raise Unplaceable(f"the layer has {layer.groups} groups, and {self._source} has one")
        if layer.kernel_shape != "box":
            raise Unplaceable("the layer has a cross-shaped kernel, and only boxes are converted")
        if self._source == "torchsparse" and layer._axes != 3:
            raise Unplaceable(f"the layer is {layer._axes}D, and torchsparse's are 3D")
        if "spconv" in self._source and kind == "inverse" and is_single and max(layer.stride) > 1:
            raise Unplaceable("spconv's 1x1 inverse layer keeps its sites, so needs stride=1 here")
        shape, is_pointwise = layer._weight_shape(False), is_single and max(layer.stride) == 1
        weight = canonical_weight(self._source, stored, shape, is_pointwise)
        return weight if kind == "forward" else weight.swapaxes(0, -1)

    def _caution(self, key: str) -> str | None:
        """Why the right weights would still give other outputs, if the layer's geometry would."""
        path, _, name = key.rpartition(".")
        layer = self._model.layers.get(path)
        if name != "weight" or not isinstance(layer, ConvSettings) or "spconv" in self._source:
            return None
        if self._source == "torchsparse" and max(layer.dilation) > 1:
            return f"{key}: torchsparse ignores dilation; use dilation=1"
        remedy = _geometry_remedy(layer, self._source)
        return remedy and f"{key}: build the layer with {remedy}"


def _geometry_remedy(layer: ConvSettings, source: str) -> str | None:
    """The arguments that a layer lacks to have the sites and padding it has in `source`."""
    kind, kernel, stride, dilation = layer._kind, layer.kernel_size, layer.stride, layer.dilation
    unit, unpadded = (1,) * len(kernel), (0,) * len(kernel)
    wanted = KernelGeometry.minkowski(kernel, stride, dilation).padding
    if kind == "transposed":
        agrees = KernelGeometry.strided(kernel, stride, layer.padding, dilation).padding == wanted
        return None if agrees or source == "torchsparse" else f"padding={wanted}"
    if kind == "inverse" and stride != unit:  # It follows the layer that it undoes.
        return None
    geometry = rule_of(layer._convolution(), tuple(kernel)).geometry
    floors = layer.site_rule == "minkowski"
    tiles = (kernel, geometry.padding, dilation) == (stride, unpadded, unit)
    if source == "torchsparse" and stride != unit:
        return "site_rule='covering' and its own padding" if floors and not tiles else None
    remedy = "site_rule='minkowski' and the default padding"
    if source == "torchsparse" and geometry.taps % 2 == 0 and wanted != unpadded:
        wanted, remedy = unpadded, "site_rule='minkowski' and padding=0"
    same_sites = floors or tiles or (stride == unit and layer.padding is None)
    return None if same_sites and geometry.padding == wanted else remedy
