"""A model as a program of plain `feats` and `coords`, whatever kind of tensor it takes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparse3d_shared._core.checks import MAX_ROWS, type_name

from .._compile import layers as in_graph
from .._compile import site_operators as operators
from .._compile.batch_norm import OnAnyRows
from .._compile.tracing import is_traced
from .._private import assert_in_graph, assume, recording_as
from .._tensors import SparseTensor, VarLenTensor
from ..compat._spconv.graph import RECORDED_FORMS
from ..compat._spconv.tensor import SparseConvTensor


@operators.operator("with_unknown_rows", "Tensor array")
def _with_unknown_rows(array: torch.Tensor) -> torch.Tensor:
    return array.clone(memory_format=torch.contiguous_format)


@operators.operator("provided", "Tensor array, Tensor condition")
def _provided(array: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
    assert_in_graph(condition, "An assertion of the model failed.")
    return array.clone(memory_format=torch.contiguous_format)


_with_unknown_rows.register_fake(
    lambda array: array.new_empty((operators.unknown_size(MAX_ROWS), *array.shape[1:]))
)
_provided.register_fake(lambda array, _: array.new_empty(array.shape))


class _Assertions(TorchFunctionMode):
    """Collects them, since the ONNX exporter drops whatever no output depends on."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is assert_in_graph:
            return self.conditions.append(args[0].reshape(()))
        return func(*args, **(kwargs or {}))


def arrays_of(example: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(example, SparseTensor):
        return example.feats, example.coords
    if isinstance(example, SparseConvTensor):
        return example.features, example.indices
    if isinstance(example, (tuple, list)) and len(example) == 2:
        return arrays_of(SparseTensor(*example))
    raise TypeError(
        "example must be a SparseTensor, the spconv adapter's SparseConvTensor, or the pair "
        f"(feats, coords) for a model that takes those; got {type_name(example)}."
    )


class OnArrays(nn.Module):
    """Returns each array of the model's result, under its name in the file."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self.example, self.training = model, example, False

    def forward(self, feats: torch.Tensor, coords: torch.Tensor) -> dict[str, torch.Tensor]:
        if not is_traced():
            return _named(self.model(*self._arguments(feats, coords)))
        # With no row count to go by, a model that branches on one fails and is not frozen.
        feats, coords = _with_unknown_rows(feats), _with_unknown_rows(coords)
        assume(feats.shape[0] == coords.shape[0])
        with _Assertions() as assertions, OnAnyRows(), recording_as(RECORDED_FORMS):
            named = _named(self.model(*self._arguments(feats, coords)))
        if assertions.conditions:
            first, holds = (
                next(iter(named)),
                functools.reduce(torch.logical_and, assertions.conditions),
            )
            named[first] = _provided(named[first], holds)
        return named

    def _arguments(self, feats: torch.Tensor, coords: torch.Tensor) -> tuple[Any, ...]:
        example = self.example
        if isinstance(example, SparseConvTensor):
            count = operators.samples(coords, coords.shape[1] - 1, 1).shape[0]
            return (SparseConvTensor(feats, coords, example.spatial_shape, count),)
        if not isinstance(example, SparseTensor):
            return feats, coords
        extent = example._coordinates.extent
        if extent is not None and is_traced():
            in_graph.check_sites(coords, extent, None)
        return (type(example)(feats, coords, spatial_shape=extent, scale=example._scale),)


def _named(result: Any) -> dict[str, torch.Tensor]:
    named: dict[str, torch.Tensor] = {}
    for kind, array in _arrays_in(result):
        earlier = sum(name.startswith(kind) for name in named)
        named[f"{kind}_{earlier}" if earlier else kind] = array
    if not named:
        raise TypeError(f"The model must return a tensor or some, got {type_name(result)}.")
    return named


def _arrays_in(result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, (SparseTensor, SparseConvTensor)):
        feats, coords = arrays_of(result)
        yield from (("out_feats", feats), ("out_coords", coords.int()))
    elif isinstance(result, VarLenTensor):
        yield "out_feats", result.feats
    elif isinstance(result, torch.Tensor):
        is_coords = result.dtype == torch.int32 and result.ndim == 2
        yield "out_coords" if is_coords else "out_feats", result
    elif isinstance(result, (tuple, list, Mapping)):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from _arrays_in(item)
    elif not (result is None or isinstance(result, (int, float, str, torch.SymInt))):
        raise TypeError(
            f"The model returns a {type_name(result)}. Return tensors, or lists or dicts of them."
        )


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def naming_layers(model: nn.Module) -> Iterator[None]:
    """Turn an exporter's error into one that names the layer at fault."""
    try:
        yield
    except Exception as error:
        path, reason = _fault(model, error)
        where = f"the layer {path!r}" if path else "the model's own forward"
        raise NotImplementedError(
            f"export_onnx cannot export {where} ({type(model.get_submodule(path)).__name__}). "
            "It covers convolution, pooling, pruning, norms and PyTorch's operations on features, "
            "with no branch or int() on their values and no branch or len() on their rows. "
            f"The exporter said: {reason}"
        ) from error


def _fault(model: nn.Module, error: BaseException) -> tuple[str, str]:
    """The path of the innermost module that was being traced or translated, and the first cause."""
    paths, path = {id(module): name for name, module in model.named_modules()}, ""
    while True:
        traceback = error.__traceback__
        while traceback is not None:
            values, traceback = traceback.tb_frame.f_locals, traceback.tb_next
            path = paths.get(id(values.get("self")), path)
            if isinstance(node := values.get("node"), torch.fx.Node):
                called = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
                inner = (name.removeprefix("model.") for name in reversed(called))
                path = next((name for name in inner if name in paths.values()), path)
        if error.__cause__ is None:
            return path, str(error).strip().partition("\n")[0]
        error = error.__cause__
