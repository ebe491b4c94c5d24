"""`fuse`, and PyTorch's side of a fused model."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from sparse3d_shared._core.checks import type_name
from sparse3d_shared._core.naming import publish
from sparse3d_shared._fusion.copying import copy_with_closures
from sparse3d_shared._fusion.layer import FusedLayer
from sparse3d_shared._fusion.model import FusedModel, fused_copy, refusal
from sparse3d_shared._layers.convolution import ConvSettings

from .._layer import Fusable
from .._private import edit_count, is_plain_call
from .layer import FusedConvolution

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, /, *example_args: Any, **example_kwargs: Any) -> Model:
    """A copy of `model` for inference, whose convolutions do the work of the layers around them.

    Batch norm is folded into weights that are packed once. A residual sum and a ReLU, leaky ReLU or
    SiLU run in the kernel's last step, and a join of channels is read where its parts are. The
    example shows where that pays; the copy is right for any other input too.

    Args:
        model: Any module that can be deep-copied. It is left as it is.
        example_args: The arguments of one typical call, which runs on copies of them.
        example_kwargs: That call's keyword arguments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type_name(model)}.")

    def run_example(rehearsal: nn.Module) -> None:
        args, kwargs = _clone((example_args, example_kwargs))
        state = itertools.chain(rehearsal.parameters(), rehearsal.buffers())
        gpus = {tensor.device for tensor in state if not (tensor.is_cpu or tensor.is_meta)}
        kind = next((gpu.type for gpu in gpus), "cuda")
        with torch.random.fork_rng(list(gpus), device_type=kind), torch.no_grad():
            rehearsal(*args, **kwargs)

    with torch.inference_mode(False):  # Or edits of the copy's weights would not be counted.
        fused = fused_copy(model, _FusedModule, _clone, _attach_layers, run_example)
    for parameter in fused.parameters():
        parameter.requires_grad = False
    return fused


def blank_fused_model(unfused: type) -> Any:
    """An empty fused model of this class, for a pickle to fill."""
    return _FusedModule._blank(unfused)


publish("sparse3d.inner", {"blank_fused_model": blank_fused_model})


class _FusedModule(FusedModel, nn.Module):
    _entry = "forward"
    _rebuild = staticmethod(blank_fused_model)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise refusal("requires_grad_()")
        return super().requires_grad_(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """After a move or a cast, no memory should stay behind."""
        self._forget_weights()
        with torch.inference_mode(False):
            return super()._apply(*args, **kwargs)

    def _forget_weights(self) -> None:
        for module in self.modules():
            for member in vars(module).values():
                if isinstance(member, FusedLayer):
                    member.forget_weights()

    def _notice_trained_norms(self) -> None:
        """PyTorch counts no edit of running statistics, but does count one of the batches."""
        counters = (module._buffers.get("num_batches_tracked") for module in self.modules())
        edits = [edit_count(each) for each in counters if not (each is None or each.is_inference())]
        if edits != vars(self).setdefault("_norm_edits", edits):
            self._forget_weights()
            self._norm_edits = edits

    def _run_fused(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_plain_call():
            self._notice_trained_norms()
            return super()._run_fused(run, *args, **kwargs)
        return run(self, *args, **kwargs)  # A compiler or tracer gets the plain layers.


def _attach_layers(model: nn.Module) -> list[FusedLayer]:
    layers: list[FusedLayer] = []
    for module in model.modules():
        # Weights that are computed for each call would be folded for each call.
        is_computed = parametrize.is_parametrized(module) or "weight" in vars(module)
        if isinstance(module, (ConvSettings, Fusable)) and not is_computed:
            layers.append(FusedConvolution())
            vars(module)["_fused" if isinstance(module, Fusable) else "_convolve"] = layers[-1]
    return layers


def _clone(value: Any) -> Any:
    with _Detaching():
        return copy_with_closures(value, (nn.Module, torch.Tensor))


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that a training step computed, which it would refuse."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
