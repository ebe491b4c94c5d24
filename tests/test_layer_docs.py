"""The layer reference is current."""

import torch

from tools import layer_reference


def test_the_reference_is_current():
    page = layer_reference.PAGE.read_text(encoding="utf-8")
    assert page == layer_reference.render(), "Run `python -m tools.layer_reference`."


def test_the_reference_has_every_layer():
    page, objects = layer_reference.render(), layer_reference.public_objects().items()
    layers = [name for name, v in objects if isinstance(v, type) and issubclass(v, torch.nn.Module)]
    assert "SparseUNet" in layers
    assert [name for name in layers if f"\n### {name}\n" not in page] == []
