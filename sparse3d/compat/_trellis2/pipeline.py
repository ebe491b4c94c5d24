"""Changes to TRELLIS.2's own modules, made as each is imported, so that it needs no CUDA."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._cumesh import CuMesh
from .._importer import Adjustment
from .._redirect.patching import names_cuda


class _CudaMeans(TorchFunctionMode):
    """Sends `tensor.cuda()` and `tensor.to("cuda")` to a device, on this thread alone."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name == "cuda":
            return args[0].to(self.device)
        if name == "to" and len(args) > 1 and names_cuda(args[1]):
            args = (args[0], self.device, *args[2:])
        elif name == "to" and names_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": self.device}
        return func(*args, **kwargs)


def _redirect(owner: Any, name: str, device_of: Callable[[Any], torch.device]) -> None:
    """Keep a method on its object's device. A fork may lack the class or the method."""
    if (method := getattr(owner, name, None)) is None:
        return

    @functools.wraps(method)
    def redirected(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _CudaMeans(device_of(self)):
            return method(self, *args, **kwargs)

    setattr(owner, name, redirected)


def _redirect_to_model(module: ModuleType, *classes: str) -> None:
    for kind in filter(None, map(vars(module).get, classes)):
        _redirect(kind, "__call__", lambda self: next(self.model.parameters()).device)


def _adjust_meshes(module: Any) -> None:
    # The real CuMesh does need its tensors on the GPU.
    if getattr(vars(module).get("cumesh"), "CuMesh", None) is CuMesh:
        for name in ("fill_holes", "remove_faces", "simplify"):
            _redirect(module.Mesh, name, lambda self: self.device)


def _extract_features(self: Any, image: torch.Tensor) -> torch.Tensor:
    """DINOv3's tokens, with a plain norm for its last one.

    The original walks the model's layers, by names that later versions of transformers lack.
    """

    def plain_norm(norm: Any, inputs: Any, output: Any) -> torch.Tensor:
        return torch.nn.functional.layer_norm(inputs[0], inputs[0].shape[-1:])

    with self.model.norm.register_forward_hook(plain_norm):
        return self.model(image).last_hidden_state


def _adjust_extractors(module: Any) -> None:
    _redirect_to_model(module, "DinoV2FeatureExtractor", "DinoV3FeatureExtractor")
    if hasattr(module, "DinoV3FeatureExtractor"):
        module.DinoV3FeatureExtractor.extract_features = _extract_features


def _default_to_sdpa(config: Any) -> None:
    if config.BACKEND == "flash_attn" and os.environ.get("ATTN_BACKEND") != "flash_attn":
        config.BACKEND = "sdpa"
        # TRELLIS.2 has already printed its own choice.
        print("[ATTENTION] sparse3d changes the default backend to: sdpa")


ADJUSTMENTS: dict[str, Adjustment] = {
    "trellis2.modules.attention.config": _default_to_sdpa,
    "trellis2.modules.image_feature_extractor": _adjust_extractors,
    "trellis2.pipelines.rembg.BiRefNet": lambda module: _redirect_to_model(module, "BiRefNet"),
    "trellis2.representations.mesh.base": _adjust_meshes,
}
