"""Small models whose layers change the sites, for compilers and exporters."""

import numpy as np
import torch
from torch import nn

import sparse3d as s

WIDTH = 4


class Model(nn.Module):
    """`function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def cloud(rows, seed=0, side=7, samples=(0, 2), low=-3, axes=3):
    """Features and unsorted coords. By default some are negative, and sample 1 is empty."""
    rng = np.random.default_rng(seed)
    cells = rng.choice(len(samples) * side**axes, rows, replace=False)
    sample, *rest = np.unravel_index(cells, (len(samples), *[side] * axes))
    coords = np.stack([np.array(samples)[sample], *(each + low for each in rest)], 1)
    feats = rng.standard_normal((rows, WIDTH), np.float32)
    return torch.from_numpy(feats), torch.from_numpy(coords.astype(np.int32))


def conv(*args, **options):
    return s.SparseConv3d(WIDTH, WIDTH, *args, **options)


def inverse(*args, **options):
    return s.SparseInverseConv3d(WIDTH, WIDTH, *args, **options)


def transposed(*args, **options):
    return s.SparseConvTranspose3d(WIDTH, WIDTH, *args, **options)


def _pruned_and_undone(x, down, up, onto_array):
    coarse = down(x)
    kept = s.sparse_prune(coarse, coarse.coords[:, 1] % 2 == 0)
    return onto_array(up(kept, onto=x) + x, onto=coarse.coords)


def _pooled_samples(x, down, norm, instance, *pools):
    x = s.sparse_prune(x, x.coords[:, 0] == 0)  # The last sample stays, though it is empty.
    y = down(x)
    return torch.cat([pool(each(y)) for pool, each in zip(pools, (norm, norm, instance))], 1)  # noqa: B905


MODELS = {
    "unet": lambda: s.SparseUNet(WIDTH, 2, (3, 4)),
    "windows": lambda: s.SparseSequential(
        conv(3, 2, groups=2),
        s.SparseBatchNorm(WIDTH, momentum=None),
        s.SparseMaxPool3d(3, 2, 1),
        s.SparseAvgPool3d(3, 1, None),
        inverse(3, 2),
        transposed((2, 3, 1), (2, 1, 1), dilation=(1, 2, 1)),
        s.SparseLayerNorm(WIDTH),
    ),
    "links": lambda: s.SparseSequential(
        conv(3, 1, padding=0, indice_key="grown", kernel_shape="cross"),
        transposed(2, 2),
        conv(2, site_rule="minkowski"),
        inverse(2, 2),
        inverse(3, indice_key="unused"),
        inverse(3, indice_key="grown", kernel_shape="cross"),
    ),
    "branches": lambda: Model(
        lambda x, a, b, up: up(a(x) + b(x)) * x,
        conv(2, 2, site_rule="minkowski"),
        conv(1, 2, site_rule="minkowski"),
        inverse(2, 2),
    ),
    "pruning": lambda: Model(_pruned_and_undone, conv(2, 2), inverse(2, 2), conv(3, 2)),
    "samples": lambda: Model(
        _pooled_samples,
        conv(2, 2),
        s.SparseGroupNorm(2, WIDTH),
        s.SparseInstanceNorm(WIDTH),
        s.SparseGlobalSumPool(),
        s.SparseGlobalAvgPool(),
        s.SparseGlobalMaxPool(),
    ),
}


def arrays_of(out):
    return (out.feats, out.coords) if isinstance(out, s.SparseTensor) else (out,)


class OnArrays(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, feats, coords):
        return arrays_of(self.model(s.SparseTensor(feats, coords, **self.options)))
