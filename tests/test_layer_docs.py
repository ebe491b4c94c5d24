"""The layer reference is current, and the layer benchmark runs."""

import runpy
import sys

import numpy as np
import torch

from benchmarks.workloads import sphere_shell
from tools import layer_reference


def test_the_reference_is_current():
    page = layer_reference.PAGE.read_text(encoding="utf-8")
    assert page == layer_reference.render(), "Run `python -m tools.layer_reference`."


def test_the_reference_has_every_layer():
    page, objects = layer_reference.render(), layer_reference.public_objects().items()
    layers = [name for name, v in objects if isinstance(v, type) and issubclass(v, torch.nn.Module)]
    assert "SparseUNet" in layers
    assert [name for name in layers if f"\n### {name}\n" not in page] == []


def test_the_layer_benchmark_runs(tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "tiny.npz", coords=sphere_shell(12))
    monkeypatch.setattr(sys, "argv", ["layers", str(tmp_path), "--channels", "8", "--rounds", "1"])
    runpy.run_module("benchmarks.layers", run_name="__main__")
    output = capsys.readouterr().out
    assert "| tiny | Upsample |" in output
    assert "| Depthwise, over full convolution | 3 |" in output
