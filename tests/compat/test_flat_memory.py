"""Training loops keep no earlier batch's geometry, in any adapter."""

import gc
import importlib

import pytest
import torch
from torch import nn

from benchmarks.networks import ADAPTER as spconv
from sparse3d.compat import install
from sparse3d.compat._trellis2 import flex_gemm
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.sites import SiteSet
from support.adapting import random_coords

pytestmark = pytest.mark.filterwarnings("ignore:indices has duplicate")
SHAPE = (8, 8, 8)


def on_spconv(first):
    network = spconv.SparseSequential(
        first,
        spconv.SubMConv3d(2, 2, 3, indice_key="same"),
        spconv.SparseConv3d(2, 2, 2, 2, indice_key="down"),
        spconv.SparseInverseConv3d(2, 2, 2, "down"),
        spconv.SparseMaxPool3d(2),
    )

    def step(feats, coords, previous):
        x = spconv.SparseConvTensor(feats, coords, SHAPE, 2)
        out = network(x)
        return out.features, (x, out)

    return step


def on_trellis(library):
    install(library)
    sp = importlib.import_module(f"{library}.modules.sparse")
    layers = sp.SparseConv3d(2, 2, 1), sp.SparseConv3d(2, 2, 3), sp.SparseDownsample(2)
    network = nn.Sequential(*layers, sp.SparseConv3d(2, 2, 3), sp.SparseUpsample(2))

    def step(feats, coords, previous):
        x = sp.SparseTensor(feats, coords)
        out = network(x)
        return out.feats, (x, out)

    return step


def on_torchsparse(version):
    install("torchsparse", version=version)
    ts = importlib.import_module("torchsparse")
    conv = ts.nn.Conv3d
    network = nn.Sequential(conv(2, 2), conv(2, 2, 2, 2), conv(2, 2, 2, 2, transposed=True))

    def step(feats, coords, previous):
        x = ts.SparseTensor(feats, coords)
        out = network(x)
        return out.F, (x, out)

    return step


def on_flex_gemm(feats, coords, cache):
    weight = torch.ones(2, 3, 3, 3, 2, requires_grad=True)
    return flex_gemm.sparse_submanifold_conv3d(feats, coords, (2, 2, *SHAPE), weight, None, cache)


def with_duplicates(step):
    return lambda feats, coords, previous: step(feats, coords // 2, previous)


LOOPS = {
    "spconv, a norm first": lambda: on_spconv(nn.BatchNorm1d(2)),
    "spconv, 1x1 first": lambda: on_spconv(spconv.SubMConv3d(2, 2, 1)),
    "spconv, 3x3 first": lambda: on_spconv(spconv.SubMConv3d(2, 2, 3)),
    "spconv, duplicates": lambda: with_duplicates(on_spconv(nn.BatchNorm1d(2))),
    "trellis": lambda: on_trellis("trellis"),
    "trellis2": lambda: on_trellis("trellis2"),
    "torchsparse 2.1": lambda: on_torchsparse("2.1"),
    "torchsparse 1.4": lambda: on_torchsparse("1.4"),
    "flex_gemm": lambda: on_flex_gemm,
}


def geometry_count():
    return sum(type(each) in (SiteSet, NeighbourTable) for each in gc.get_objects())


@pytest.mark.slow
@pytest.mark.parametrize("keeps_indices", [False, True], ids=["streamed", "held"])
@pytest.mark.parametrize("name", LOOPS)
def test_batches_of_one_size_are_freed_without_the_collector(name, keeps_indices):
    step, previous, held, counts = LOOPS[name](), None, [], []
    gc.collect()
    gc.disable()
    try:
        for batch in range(20):
            coords = torch.from_numpy(random_coords(batch, 60, SHAPE))
            held += [coords] * keeps_indices
            out, previous = step(torch.randn(60, 2), coords, previous)
            out.sum().backward()
            if batch in (11, 19):
                counts.append(geometry_count())
    finally:
        gc.enable()
    assert counts[1] <= counts[0]
