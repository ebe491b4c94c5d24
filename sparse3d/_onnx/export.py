"""The public function."""

import importlib.util
from typing import Any

import torch
from torch import nn

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._io.drafts import FilePath, draft_of

from .._compile.attributes import TRACES_SITES
from .._tensors import SparseTensor

_PACKAGES = "onnx", "onnxruntime", "onnxscript"


def export_onnx(model: nn.Module, example: Any, path: FilePath) -> None:
    """Write the model, in eval mode, as one file of standard ONNX operators.

    The file takes float32 `feats` and int32 `coords`, with any number of rows and samples, and
    finds the neighbours itself. A sparse result becomes `out_feats` and `out_coords`, and a plain
    one `out_feats`. The file is run in onnxruntime on another cloud, and saved only if it agrees
    with the model. Needs the `onnx` extra and PyTorch 2.12.

    Args:
        model: Native or spconv layers, with any operations on features between them.
        example: A `SparseTensor` or `SparseConvTensor` that the model takes, whose declared
            `spatial_shape` the file keeps; or `(feats, coords)` for a model that takes those.
        path: The file to write.

    Raises:
        NotImplementedError: Names a layer that cannot be exported.
    """
    _check_installation()
    from .capture import OnArrays, arrays_of, evaluating, naming_layers
    from .checking import check_file, other_cloud
    from .conversion import converted

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type_name(model)}.")
    feats, coords = arrays_of(example)
    _check_example(feats, coords)
    module = OnArrays(model, example)
    with draft_of(path) as draft, evaluating(model):
        cloud = other_cloud(feats, coords, keeps_samples=isinstance(example, (tuple, list)))
        # The model's own errors come first, and as they are.
        names = list(module(*(each.clone() for each in cloud)))
        with naming_layers(model):
            graph = converted(module, cloud, names)
        content = graph.SerializeToString()
        check_file(content, module, *cloud)
        draft.write_bytes(content)


def _check_installation() -> None:
    if not TRACES_SITES:
        raise RuntimeError(f"export_onnx needs PyTorch 2.12 or later, got {torch.__version__}.")
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ImportError(f"export_onnx needs the onnx extra: pip install {' '.join(missing)}")


def _check_example(feats: torch.Tensor, coords: torch.Tensor) -> None:
    if feats.dtype != torch.float32:
        raise TypeError(
            f"The example's features must be float32, got {feats.dtype}. Call float() on them and "
            "on the model."
        )
    if len(feats) == 0:
        raise ValueError("The example has no rows, which would leave nothing to check the file on.")
    SparseTensor(feats, coords)._sites.index  # noqa: B018  Refuses duplicates, as the file will.
