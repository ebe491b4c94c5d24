"""Exported files run in onnxruntime, on clouds that they were not exported with."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import sparse3d as s
from benchmarks.networks import ADAPTER as spconv
from sparse3d._compile.attributes import TRACES_SITES
from support.site_models import MODELS, WIDTH, Model, OnArrays, arrays_of, cloud, conv, inverse

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRACES_SITES, reason="Needs PyTorch 2.12")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(model, example, folder):
    s.export_onnx(model, example, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda feats, coords: session.run(None, {"feats": feats.numpy(), "coords": coords.numpy()})


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs.detach(), rtol=1e-5, atol=2e-5)


def warmed(model):
    """With statistics in its norms that are not the first ones."""
    model(s.SparseTensor(*cloud(60, 5)))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_right_on_any_cloud(name, tmp_path):
    model = warmed(MODELS[name]())
    run = exported(model, s.SparseTensor(*cloud(40)), tmp_path)
    assert model.training
    model.eval()

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(
        rows=st.sampled_from([0, 1, 2, 17, 64, 127]),
        low=st.sampled_from([-3, 0, -(2**29), 2**29]),
        samples=st.sampled_from([(0,), (1,), (0, 1, 5)]),
        is_sorted=st.booleans(),
    )
    def check(rows, low, samples, is_sorted):
        feats, coords = cloud(rows, rows, samples=samples, low=low)
        coords = coords.unique(dim=0) if is_sorted and rows else coords
        assert_same(run(feats, coords), arrays_of(model(s.SparseTensor(feats, coords))))

    check()
