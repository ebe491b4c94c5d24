"""Installing the torchsparse adapter in a test, and a plain statement of its convolutions."""

import importlib
import itertools
import math

import numpy as np
import torch

from sparse3d.compat import install
from sparse3d.compat._torchsparse import settings


def reset_settings():
    vars(settings.CURRENT).update(settings.initial_settings())


def installed(version):
    install("torchsparse", version=version)
    return importlib.import_module("torchsparse")


def tensor(ts, feats, cells, stride=1):
    """A tensor of the installed version, from (batch, x, y, z) cells in units of the stride."""
    coords = torch.as_tensor(cells, dtype=torch.int32).reshape(-1, 4)
    if ts.__version__ != "2.1.0":
        coords = torch.cat([coords[:, 1:] * stride, coords[:, :1]], 1)
    return ts.SparseTensor(feats, coords, stride)


def cells_of(ts, x):
    if ts.__version__ != "2.1.0":
        return torch.cat([x.C[:, 3:], x.C[:, :3] // torch.tensor(x.s)], 1).tolist()
    return x.C.tolist()


def line(ts, xs, values):
    return tensor(ts, torch.tensor(values).float()[:, None], [[0, x, 1, 1] for x in xs])


def ones(ts, *args, **kwargs):
    layer = ts.nn.Conv3d(1, 1, *args, **kwargs)
    torch.nn.init.ones_(layer.kernel)
    return layer


def values(x):
    return x.F.flatten().tolist()


def taps(kernel):
    if math.prod(kernel) % 2:
        return [np.array(tap[::-1]) for tap in itertools.product(*map(range, kernel[::-1]))]
    return [np.array(tap) for tap in itertools.product(*map(range, kernel))]


def planned(mode, cells, kernel, stride, padding):
    """The output cells, and each (output row, tap, input row), for a version or `kmap_mode`."""
    k, s, p = map(np.array, (kernel, stride, padding))
    centre, on_the_fly = (k - 1) // 2, mode == "hashmap_on_the_fly"
    if max(s) == 1:
        found, before = cells, centre * (k.prod() % 2) if on_the_fly else centre
    else:
        found, before = set(), p if on_the_fly else centre
        for (batch, *cell), tap in itertools.product(cells, taps(kernel)):
            steps = {"1.4": tap - centre, "2.0": tap - centre * (k % 2)}
            reached = np.array(cell) + steps.get(mode, p - tap)
            if not on_the_fly and ((s == 1) | (s == k)).all():
                rounded = np.trunc if mode == "2.0" else np.floor
                reached, is_kept = rounded(cell / s).astype(int) * s, True
            elif mode in steps:
                is_kept = (reached >= cells[:, 1:].min(0)).all()
            else:
                is_kept = ((reached >= 0) & (reached <= cells[:, 1:].max(0) + 2 * p - k + 1)).all()
            if is_kept and not (reached % s).any():
                found.add((batch, *reached // s))
        found = sorted(found)
    rows = {tuple(cell): row for row, cell in enumerate(cells)}
    pairs = [
        (row, number, rows.get((batch, *(np.array(cell) * s - before + tap))))
        for row, (batch, *cell) in enumerate(found)
        for number, tap in enumerate(taps(kernel))
    ]
    return [list(cell) for cell in found], [pair for pair in pairs if pair[2] is not None]


def multiplied(feats, layer, pairs, count, backwards=False):
    targets, numbers, sources = torch.tensor(pairs, dtype=torch.long).reshape(-1, 3).T
    if backwards:
        targets, sources = sources, targets
    products = torch.einsum("ni,nio->no", feats[sources], layer.kernel[numbers])
    return feats.new_zeros(count, layer.out_channels).index_add(0, targets, products) + layer.bias
