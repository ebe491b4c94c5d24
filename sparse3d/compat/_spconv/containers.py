"""spconv's containers, and its layers that ignore geometry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from ..._layer import Layer
from .leniency import warn_of_refusal
from .symbolic import Leaf, recorded_call
from .tensor import SparseConvTensor, check_tensor


class SparseModule(Layer):
    """The base of modules that `SparseSequential` gives the whole tensor."""

    _sparse_unique_name = ""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(nn.Sequential, SparseModule):
    """Runs sparse modules on the tensor, and others on its features unless there are none."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__(*args)
        for name, module in kwargs.items():
            self._add_new(module, name)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append a module, or replace the one with this name."""
        if name is None:
            self._add_new(module, str(len(self)))
        else:
            self.add_module(name, module)

    def _add_new(self, module: nn.Module, name: str) -> None:
        if name in self._modules:
            raise ValueError(f"The sequence already has a module named {name!r}. Choose another.")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module):
                input = module(input)
            elif isinstance(input, SparseConvTensor):
                if isinstance(rows := input.indices.shape[0], torch.SymInt) or rows:
                    input = input.replace_feature(module(input.features))
            elif isinstance(input, Proxy) and not self._has_leaves_for(input.tracer):
                input = with_features(input, module(features_in(input)))
            else:
                input = module(input)
        return input

    def _has_leaves_for(self, tracer: Any) -> bool:
        """Whether a tracer was written for spconv. Its passes expect a norm right after a layer."""
        leaves = (module for module in self.modules() if isinstance(module, Leaf))
        return any(tracer.is_leaf_module(each, tracer.path_of_module(each)) for each in leaves)


def features_in(x: Any) -> Any:
    """What a sequence gives a module that is not sparse."""
    if isinstance(x, Proxy):
        return recorded_call(features_in, x)
    return x.features if isinstance(x, SparseConvTensor) else x


def with_features(x: Any, features: Any) -> Any:
    """What a sequence makes of that module's result."""
    if isinstance(x, Proxy):
        return recorded_call(with_features, x, features)
    return x.replace_feature(features) if isinstance(x, SparseConvTensor) else features


class _OnFeatures(Leaf):
    def forward(self, input: Any) -> Any:
        return with_features(input, super().forward(features_in(input)))


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


class Identity(Layer, nn.Identity):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class ConcatTable(SparseModule):
    """The list of each child's output on one input."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]

    def input_spatial_size(self, out_size: Any) -> Any:
        first: Any = self._modules["0"]
        return first.input_spatial_size(out_size)


class Table(SparseModule, Leaf):
    """Makes one tensor from a list of them."""

    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class JoinTable(Table):
    """Joins the channels of tensors with the same rows."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _check_table("JoinTable", input, joins=True)
        return input[0].replace_feature(torch.cat([x.features for x in input], 1))


class AddTable(Table):
    """Adds tensors with the same rows."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _check_table("AddTable", input, joins=False)
        return sum(input[1:], input[0])


def _check_table(name: str, tensors: Sequence[SparseConvTensor], joins: bool) -> None:
    for x in tensors:
        check_tensor(x)
    if any(isinstance(x.indices.shape[0], torch.SymInt) for x in tensors):
        return  # A tracer has no counts to compare.
    sizes = [
        (*x.features.shape[1:], len(x.indices), tuple(map(int, x.spatial_shape)), x.batch_size)
        for x in tensors
    ]
    if len(sizes) > 1 and len(set(sizes)) == 1:
        return
    message = (
        f"{name} needs two or more tensors of equal (channels, rows, spatial_shape, batch_size), "
        f"got {sizes}."
    )
    if len({each[-3:] if joins else each for each in sizes}) != 1:
        raise ValueError(f"{message} Give it branches that keep the indices.")
    warn_of_refusal(message)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for path, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = path


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, _OnFeatures))
