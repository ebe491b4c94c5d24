"""`FlopCounterMode` counts two operations for each weight and each neighbour that exists."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sparse3d
from sparse3d import SparseConv3d, SparseTensor
from support.oracle import brute_force_table, random_sites


def cloud(device="cpu", extent=(6, 6, 6)):
    coords = torch.from_numpy(random_sites(np.random.default_rng(0), 60, extent))
    return SparseTensor(torch.ones(60, 4), coords).to(device)


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def pairs(x, y, kernel=3, stride=1, padding=1):
    sources, targets = (each.coords.cpu().numpy() for each in (x, y))
    return int((brute_force_table(sources, targets, (kernel,) * 3, stride, padding, 1) >= 0).sum())


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"), [(3, 1, 1), (1, 1, 1), (3, 2, 2), (3, 1, 4), (8, 8, 1)]
)
def test_forward_and_backward(backend, device, kernel, stride, groups):
    x = cloud(device, (40, 40, 40) if kernel == 8 else (6, 6, 6))
    down = SparseConv3d(4, 8, kernel, stride, groups=groups).to(device)
    up = sparse3d.SparseInverseConv3d(8, 4, kernel, stride, groups=groups).to(device)
    one = 2 * pairs(x, down(x), kernel, stride, (kernel - 1) // 2) * 4 * 8 // groups
    with torch.no_grad():
        assert flops(lambda: down(x)) == one
    assert flops(lambda: down(x).feats.sum().backward()) == 2 * one
    x.feats.requires_grad_()
    assert flops(lambda: up(down(x)).feats.sum().backward()) == 6 * one


def test_a_full_grid_counts_as_dense_convolution(backend):
    x, dense = SparseTensor.from_dense(torch.ones(2, 4, 5, 5, 5)), torch.nn.Conv3d(4, 6, 3)
    expected = flops(lambda: dense(x.to_dense()))
    assert flops(lambda: SparseConv3d(4, 6, 3, padding=0)(x)) == expected > 0


def test_each_module_gets_its_own_count(backend):
    x = cloud()
    net = sparse3d.SparseSequential(SparseConv3d(4, 8, 3), sparse3d.SparseLinear(8, 2))
    with FlopCounterMode(display=False) as counter:
        net(x)
    counts = {name: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    assert counts["SparseSequential.0"] == 2 * pairs(x, x) * 4 * 8
    assert counts["SparseSequential.1"] == 2 * 60 * 8 * 2
    assert counts["Global"] == counts["SparseSequential.0"] + counts["SparseSequential.1"]


def test_meta_autocast_and_fused_models_count_the_same(backend):
    x, net = cloud(), sparse3d.SparseSequential(SparseConv3d(4, 8, 3), sparse3d.SparseReLU())
    expected, fused = 2 * pairs(x, x) * 4 * 8, sparse3d.fuse(net, x)
    assert flops(lambda: fused(x)) == expected
    with torch.autocast("cpu"):
        assert flops(lambda: net(x)) == expected
    assert flops(lambda: net.to("meta")(x.to("meta"))) == expected
