"""Cases that run alike on real spconv, in a process of its own, and on the adapter."""

import functools
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.networks import ADAPTER
from benchmarks.spconv_networks import Detector, UNet, sorted_rows
from support.adapting import random_coords
from support.processes import run_python

KINDS = ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv", "SparseMaxPool"]


def line(xs, values, size=8, spconv=ADAPTER):
    indices = torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32).reshape(-1, 4)
    features = torch.tensor(values, dtype=torch.float32)[:, None]
    return spconv.SparseConvTensor(features, indices, [size, 2, 2], 1)


def ones(kind, *args, spconv=ADAPTER, **kwargs):
    layer = getattr(spconv, kind)(1, 1, *args, bias=False, **kwargs)
    torch.nn.init.ones_(layer.weight)
    return layer


def values(x):
    return x.features.flatten().tolist()


def random_layer(seed, spconv, ndim=None):
    rng = np.random.default_rng(seed)
    kind, ndim, width = KINDS[seed % 5], ndim or 2 + seed // 5 % 2, int(rng.integers(1, 7))
    kernel = rng.choice([1, 3, 5] if kind == "SubMConv" else [1, 2, 3], ndim)
    kernel[rng.integers(ndim)] = 3
    stride, padding, dilation = (rng.integers(*r, ndim).tolist() for r in ((1, 4), (0, 2), (1, 3)))
    geometry, bias = (kernel.tolist(), stride, padding, dilation), bool(seed % 3)
    layer = getattr(spconv, f"{kind}{ndim}d")
    if kind == "SparseMaxPool":  # On positive values, since spconv clamps at zero.
        return spconv.SparseSequential(torch.nn.Sigmoid(), layer(*geometry))
    if kind != "SparseInverseConv":
        return layer(3, width, *geometry, bias=bias)
    down = getattr(spconv, f"SparseConv{ndim}d")(3, 4, *geometry, indice_key=seed)
    return spconv.SparseSequential(down, layer(4, width, geometry[0], seed, bias))


def pool_and_inverse(s):
    pool = s.SparseMaxPool3d(2, indice_key="p")
    return s.SparseSequential(torch.nn.Sigmoid(), pool, s.SparseInverseConv3d(3, 2, 2, "p"))


def named_sequence(s):
    sequence = s.SparseSequential(OrderedDict(a=s.SubMConv3d(3, 4, 3)), norm=s.SparseBatchNorm(4))
    sequence.add(s.ConcatTable().add(s.Identity()).add(s.SubMConv3d(4, 4, 1)))
    sequence.add(s.JoinTable(), "join")
    return sequence


# The number of axes, and a function from a module to a network.
CASES = {f"random {n}": (2 + n // 5 % 2, partial(random_layer, n)) for n in range(60)} | {
    "1x1": (3, lambda s: s.SubMConv3d(3, 5, 1, padding=1)),
    "1x1 square": (3, lambda s: s.SubMConv3d(3, 3, 1, stride=2)),
    "1x1 regular": (3, lambda s: s.SparseConv3d(3, 5, 1)),
    "1x1 strided": (3, lambda s: s.SparseConv3d(3, 5, 1, 2)),
    "1x1 transposed": (3, lambda s: s.SparseConvTranspose3d(3, 5, 1)),
    "1x1 inverse": (3, lambda s: s.SparseInverseConv3d(3, 5, 1, "none")),
    "1x1 2d": (2, lambda s: s.SubMConv2d(3, 5, 1)),
    "1d": (1, lambda s: s.SparseConv1d(3, 5, 3, 2, 1)),
    "counting": (3, lambda s: s.SparseConv3d(3, 5, 2, 2, record_voxel_count=True)),
    "pool and inverse": (3, pool_and_inverse),
    "named sequence": (3, named_sequence),
    "U-Net": (3, partial(UNet, inputs=3, classes=5, widths=(8, 12, 16))),
    "detector": (3, partial(Detector, inputs=3, widths=(8, 12, 16))),
}
CASES |= {f"4d {n}": (4, partial(random_layer, n, ndim=4)) for n in range(15)} | {
    "1x1 4d": (4, lambda s: s.SubMConv4d(3, 5, 1)),
}
GENERATORS = [([0.1, 0.2, 0.3], [-1, -2, 0, 1, 1, 0.9], 4, n, p) for n, p in ((999, 9), (50, 2))]


def case_input(spconv, ndim):
    shape = [[90], [17, 12], [11, 8, 9], [5, 6, 5, 7]][ndim - 1]
    indices = torch.from_numpy(random_coords(ndim, 150, shape))
    features = torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
    return spconv.SparseConvTensor(features, indices, np.array(shape), 2)


def points():
    cloud = np.random.default_rng(0).uniform(-1.2, 1.2, (3000, 4)).astype(np.float32)
    cloud[::3] = cloud[::3].round(1)  # On the borders of voxels.
    return cloud


@torch.no_grad()
def outcome(spconv, name, state=None):
    """The case's state dict and output, from the given weights or its own."""
    ndim, build = CASES[name]
    torch.manual_seed(len(spconv.SparseConvTensor.__module__))  # Differs between the two.
    network = build(spconv)
    if state is not None:
        network.load_state_dict(state)
    state = {key: value.clone() for key, value in network.state_dict().items()}
    out = network(case_input(spconv, ndim))
    last = [module for module in network.modules() if hasattr(module, "subm")][-1]
    rows = sorted_rows(out.indices, out.features)
    return {
        "state": state,
        "rows": rows,
        "order": out.indices if last.subm or getattr(last, "inverse", False) else None,
        "shape": [int(size) for size in out.spatial_shape],
        "dense": out.dense(),
        "channels last": out.dense(False),
    }


def record(folder):
    import spconv.pytorch as real
    from cumm import tensorview
    from spconv.pytorch.utils import PointToVoxel
    from spconv.utils import Point2VoxelCPU3d

    torch.set_num_threads(1)
    states, cloud = torch.load(Path(folder, "states.pt")), points()
    results = {
        "own weights": {name: outcome(real, name) for name in CASES},
        "our weights": {name: outcome(real, name, states[name]) for name in CASES},
        "voxels": [
            PointToVoxel(*each).generate_voxel_with_id(torch.from_numpy(cloud))
            for each in GENERATORS
        ],
        "cpu voxels": [],
    }
    for each in GENERATORS:
        generator = Point2VoxelCPU3d(*each)
        parts = generator.point_to_voxel(tensorview.from_numpy(cloud))
        results["cpu voxels"].append([torch.from_numpy(part.numpy()) for part in parts])
    torch.save(results, Path(folder, "results.pt"))


def require_spconv():
    if run_python("import importlib.util as u; print(bool(u.find_spec('spconv')))") == "False":
        pytest.skip("spconv is not installed")


def recorded_by(module):
    """What the `record` of a support module saves, in a process that imports real spconv."""
    require_spconv()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "results.pt"))
        run_python(f"from support import {module}; {module}.record({path!r})")
        return torch.load(path)


@functools.cache
def real_results():
    require_spconv()
    with tempfile.TemporaryDirectory() as folder:
        states = {name: outcome(ADAPTER, name)["state"] for name in CASES}
        torch.save(states, Path(folder, "states.pt"))
        run_python(f"from support import spconv_cases; spconv_cases.record({folder!r})")
        return torch.load(Path(folder, "results.pt"))
