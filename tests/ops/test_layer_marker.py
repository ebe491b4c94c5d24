"""A sparse sequence knows the library's layers by their class, not by its package."""

import torch

from sparse3d_shared._layers.layer import SparseLayer


def test_every_public_module_is_marked(fe):
    base = torch.nn.Module if fe.name == "torch" else fe.nn.Module
    values = [getattr(api, name) for api in (fe.api, fe.api.transformer) for name in api.__all__]
    modules = [value for value in values if isinstance(value, type) and issubclass(value, base)]
    assert len(modules) > 25
    assert [module for module in modules if not issubclass(module, SparseLayer)] == []
