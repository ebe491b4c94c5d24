"""Reading a published checkpoint: NAME.json beside NAME.safetensors."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from sparse3d_shared._core.checks import check_choice, type_name
from sparse3d_shared._io.checkpoint import FilePath, is_ours, read_any_header
from sparse3d_shared._io.model_state import ModelState, listed

from .._storage import STORAGE
from ._dual_grid import MlxFlexiDualGridVaeDecoder, MlxFlexiDualGridVaeEncoder
from ._flow import MlxElasticSLatFlowModel, MlxSLatFlowModel, MlxSparseStructureFlowModel
from ._layers import Model
from ._structure import MlxSparseStructureDecoder
from ._vae import MlxSparseUnetVaeDecoder, MlxSparseUnetVaeEncoder

_MODELS = {
    kind.__name__.removeprefix("Mlx"): kind
    for kind in (
        MlxElasticSLatFlowModel,
        MlxFlexiDualGridVaeDecoder,
        MlxFlexiDualGridVaeEncoder,
        MlxSLatFlowModel,
        MlxSparseStructureDecoder,
        MlxSparseStructureFlowModel,
        MlxSparseUnetVaeDecoder,
        MlxSparseUnetVaeEncoder,
    )
}
# What PyTorch's dense flow model may store beside its weights. Ours computes them.
_POSITION_BUFFERS = ("rope_phases", "pos_emb")


def mlx_load_model(stem: FilePath, **kwargs: Any) -> Any:
    """The model in TRELLIS.2's files `stem.json` and `stem.safetensors`, in eval mode.

    Every key and shape must match. As in TRELLIS.2, the configuration decides the dtypes.

    Args:
        stem: The files' path on this machine, without their suffixes.
        **kwargs: Replace the configuration's arguments, as `dtype="float32"` does.
    """
    if not isinstance(stem, (str, os.PathLike)):
        raise TypeError(f"stem must be a string or a Path, got {type_name(stem)}.")
    config, weights = (Path(f"{os.fspath(stem)}.{suffix}") for suffix in ("json", "safetensors"))
    for file in (config, weights):
        if not file.is_file():
            raise FileNotFoundError(
                f"{file} does not exist. stem must be the path of NAME.json and NAME.safetensors, "
                "without a suffix. Download both first."
            )
    model = _build(config, kwargs)
    state, stored = ModelState(STORAGE, model), _read_weights(weights, model)
    if faults := state.faults(stored):
        raise ValueError(f"{weights} does not match the model in {config}.{listed(faults, 20)}")
    while stored:  # One by one, so that an array in the file's dtype is freed once it is cast.
        key, array = stored.popitem()
        state.assign({key: array})
    return model.eval()


def _build(path: Path, overrides: dict[str, Any]) -> Model:
    """The model, whose random weights are never computed."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not (isinstance(config, dict) and "name" in config and isinstance(config.get("args"), dict)):
        raise ValueError(f'{path} must hold a model\'s "name" and a dict of its "args".')
    check_choice(f"The name in {path}", config["name"], tuple(_MODELS))
    try:
        return _MODELS[config["name"]](**config["args"] | overrides)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot build the {config['name']} of {path}: {error}") from error


def _read_weights(path: Path, model: Model) -> dict[str, mx.array]:
    """The arrays in the model's layouts. Each is read when it is evaluated."""
    header = read_any_header(path)
    stored = cast(dict[str, mx.array], mx.load(str(path)))
    if isinstance(model, MlxSparseStructureFlowModel):
        return {key: array for key, array in stored.items() if key not in _POSITION_BUFFERS}
    if isinstance(model, MlxSparseStructureDecoder) and _has_channels_first(stored, header):
        return {
            key: mx.contiguous(mx.moveaxis(array, 1, -1)) if array.ndim == 5 else array
            for key, array in stored.items()
        }
    return stored


def _has_channels_first(stored: dict[str, mx.array], header: Mapping[str, str]) -> bool:
    """Whether the kernels are PyTorch's. With 3 inputs to each, only the file's writer tells."""
    for array in stored.values():
        if array.ndim == 5 and array.shape[1] != array.shape[4]:
            return array.shape[4] == 3
    return not is_ours(header)
