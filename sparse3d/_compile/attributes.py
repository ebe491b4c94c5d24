"""Keeping the tensor classes in one graph on PyTorch before 2.12, by naming their attributes.

Those compilers cannot trace any use of `__dict__`, and they pass over property setters.
"""

from typing import Any

import torch

from sparse3d_shared._tensors.varlen import VarLenBase

from .._private import break_graph

_RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])
TRACES_TENSORS = _RELEASE >= (2, 6)
TRACES_SITES = _RELEASE >= (2, 12)
_UPGRADE = "PyTorch 2.5 cannot keep sparse3d's tensors in one graph. Upgrade it, or omit fullgraph."
_ATTRIBUTES = ("_feats", "_own_samples", "_coordinates", "_scale_factors")


def make_traceable(cls: Any) -> None:
    """Adapt a tensor class, if the compiler needs it."""
    if _RELEASE >= (2, 12):
        return
    if cls._with_feats is VarLenBase._with_feats:
        cls._with_feats = _copy_by_name if TRACES_TENSORS else _copy_between_graphs
    if TRACES_TENSORS:
        # PyTorch 2.6 cannot return an object whose class it got from `type`.
        cls._class, cls._attributes = cls, _ATTRIBUTES
        cls._setters = {
            name: member.fset
            for name in dir(cls)
            if isinstance(member := getattr(cls, name, None), property)
        }
        if cls.__setattr__ is object.__setattr__:
            cls.__setattr__ = _assign


def _copy_between_graphs(self: Any, feats: torch.Tensor) -> Any:
    break_graph(_UPGRADE)
    return VarLenBase._with_feats(self, feats)


def _copy_by_name(self: Any, feats: torch.Tensor) -> Any:
    twin = object.__new__(self._class)
    if not torch.compiler.is_dynamo_compiling():
        twin.__dict__.update(self.__dict__, _feats=feats)
        return twin
    for name in self._attributes:
        if hasattr(self, name):
            setattr(twin, name, getattr(self, name))
    twin._feats = feats
    return twin


def _assign(self: Any, name: str, value: Any) -> None:
    setter = self._setters.get(name)
    if setter is not None and torch.compiler.is_dynamo_compiling():
        setter(self, value)
        return
    super(VarLenBase, self).__setattr__(name, value)
    if setter is None and name not in self._attributes:
        # A user's or a subclass's own attribute, which copies must carry too.
        super(VarLenBase, self).__setattr__("_attributes", (*self._attributes, name))
