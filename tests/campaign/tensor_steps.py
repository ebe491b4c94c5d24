"""Steps that make, copy, store and edit tensors, or misuse them."""

import copy
import dataclasses
import importlib
import io
import itertools
import math
import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np

from support.frontends import INSTALLED

from .formulas import SAME, Formula, picking
from .program import DTYPES, Model, Step, require
from .sites import Sites, distinct


def source(p, sites, channels, dtype, scale=(1, 1, 1)):
    is_implied = sites.batch_size == sites.coords[:, 0].max(initial=-1) + 1
    shape = None if is_implied and p.chance(0.5) else (sites.batch_size,)
    coords = np.array(sites.coords, p.choice([np.int32, np.int64]), order=p.choice("CCF"))
    feats = p.parameter((len(sites), channels), dtype)

    def call(fe, feats):
        return fe.SparseTensor(
            feats, fe.array(coords), shape, spatial_shape=sites.extent, scale=scale
        )

    corners = [f(coords, 0).tolist() for f in (np.min, np.max)] if len(coords) else None
    details = f"B={sites.batch_size} extent={sites.extent} box={corners} {feats.layout}"
    y = Model(sites, channels, dtype, scale)
    return Step("new", details, call, [], y, SAME, [feats], repeats_on_any_threads=True)


def twin(p):
    """A tensor that shares nothing with another, on the same sites or on overlapping ones."""
    x = p.tensor()
    coords, extent = x.sites.coords, None
    if p.chance(0.3):
        coords = p.arrays.permutation(coords)[::2] + np.array([0, 0, p.randrange(2), 0])
    if coords.min(initial=0) >= 0 and p.chance(0.7):
        extent = tuple((coords[:, 1:].max(0, initial=0) + p.triple(1, 2, 4)).tolist())
    sites = Sites(coords, x.sites.batch_size, extent)
    require(sites.is_within_limits() and max(extent or [0]) <= 2**31)
    return source(p, sites, x.channels, x.dtype, x.scale if p.chance(0.8) else (1, 1, 1))


def lookalike(p):
    """As many rows and samples as another has, dealt out otherwise, for a cache to confuse."""
    x = p.tensor(lambda x: x.sites.batch_size > 1)
    coords = x.sites.coords.copy()
    for _ in range(1 + len(coords) // 4 if len(coords) else 0):
        row = p.randrange(len(coords))
        moved = np.array([p.randrange(x.sites.batch_size), *coords[row, 1:]])
        if not (coords == moved).all(1).any():
            coords[row] = moved
    sites = Sites(distinct(coords) if p.chance(0.8) else coords, x.sites.batch_size, x.sites.extent)
    return source(p, sites, x.channels, x.dtype, x.scale)


def declare_extent(p):
    """By adding zeros that declare one, so that one cache serves two extents."""
    x = p.tensor(
        lambda x: not x.sites.extent and x.sites.coords.min(initial=0) >= 0,
        lambda x: any(sites is x.sites for sites, *_ in p.convolved),
    )
    sites = dataclasses.replace(x.sites, extent=x.sites.spatial_shape)

    def call(fe, x):
        zeros = fe.xp.zeros_like(x.feats)
        return x + fe.SparseTensor(zeros, x.coords, x.shape, spatial_shape=sites.extent)

    return Step("declare extent", "", call, [x], x.but(sites=sites, array=object()), SAME)


def cast(p):
    x, dtype = p.tensor(), p.choice(DTYPES)
    return Step(
        "cast", "", lambda fe, x: x.to(getattr(fe.xp, dtype)), [x], x.but(dtype=dtype), SAME
    )


def replace_feats(p):
    x = p.tensor()
    formula = Formula(lambda x: x * -0.5, lambda _: lambda x: x * 0.5)
    return Step("replace", "", lambda fe, x: x.replace(x.feats * -0.5), [x], x, formula)


def clear_cache(p):
    def call(fe, x):
        y = copy.copy(x)
        y.clear_spatial_cache()
        return y

    x = p.tensor()
    y = x.on(Sites(x.sites.coords, x.sites.batch_size, x.sites.extent))
    return Step("clear cache", "", call, [x], y, SAME)


def change_coords(p):
    x, how = p.tensor(), p.choice(["replace coords", "assign coords", "edit coords"])
    coords, rows = x.sites.coords, np.arange(len(x.sites))
    if p.chance(0.5):
        coords = p.arrays.permutation(coords)
    else:
        coords = coords + np.array([0, *p.triple(-1, 0, 1)])
    if how == "replace coords" and p.chance(0.5):
        coords, rows = coords[: len(rows) // 2], rows[: len(rows) // 2]
    sites = Sites(coords, x.sites.batch_size, x.sites.extent)
    require(sites.is_within_limits() and not sites.equals(x.sites))
    require(not sites.extent or ((coords[:, 1:] >= 0) & (coords[:, 1:] < sites.extent)).all())

    def call(fe, x):
        len(x)  # A change that is undone before anything has noticed it would keep the link.
        y, new = copy.copy(x), fe.array(coords, "int32")
        if how == "replace coords":
            return x.replace(x.feats[: len(rows)], new)
        if how == "assign coords":
            y.coords = new
        else:
            x.coords[:] = new
        return y

    step = Step(how, "", call, [x], x.on(sites), picking(rows))
    if how == "edit coords":
        step.result, step.is_repeatable = x.but(sites=sites), False
        for y in [y for y in p.live.values() if y.family is x.family]:
            if y.array is x.array:
                p.live[y.name] = y.but(sites=sites)
            else:
                step.dropped.append(p.live.pop(y.name))
    return step


def _checkpoint(framework, verb):
    package, prefix = ("sparse3d", "") if framework == "torch" else ("sparse3d_mlx", "mlx_")
    return getattr(importlib.import_module(f"{package}.checkpoint"), f"{prefix}{verb}_tensor")


def _through_files(fe, x):
    """Through every other framework, and back."""
    route = [fe.name, *(name for name in INSTALLED if name != fe.name), fe.name]
    with tempfile.TemporaryDirectory() as folder:
        for writer, reader in itertools.pairwise(route):
            _checkpoint(writer, "save")(x, Path(folder, "x.safetensors"))
            x = _checkpoint(reader, "load")(Path(folder, "x.safetensors"))
    return x


def _pickled(fe, x):
    return pickle.loads(pickle.dumps(x))


def _sent(fe, x):
    """As to another process, which in PyTorch takes the maps along."""
    return pickle.loads(ForkingPickler.dumps(x.clone()))


def _saved_by_torch(fe, x):
    if fe.name != "torch":
        return _pickled(fe, x)
    file = io.BytesIO()
    fe.xp.save(x, file)
    return fe.xp.load(io.BytesIO(file.getvalue()), weights_only=True)


COPIES = {
    "clone": lambda fe, x: x.clone(),
    "deepcopy": lambda fe, x: copy.deepcopy(x),
    "pickle": _pickled,
    "send": _sent,
    "torch.save": _saved_by_torch,
    "save and load": _through_files,
}


def duplicate(p):
    x, how = p.tensor(), p.choice(list(COPIES))

    def call(fe, x):
        y = COPIES[how](fe, x.detach())
        assert y.dtype == x.dtype
        np.testing.assert_array_equal(fe.numpy(y.feats), fe.numpy(x.feats))
        return y.replace(x.feats)  # Back on the graph.

    return Step(how, "", call, [x], x.on(x.sites), SAME)


def through_dense(p):
    x = p.tensor(mostly=lambda x: x.sites.coords.min(initial=0) >= 0)
    sites, grid = x.sites, (x.sites.batch_size, *x.sites.spatial_shape)
    if sites.coords.min(initial=0) < 0 or math.prod(grid) * x.channels > 2**33:
        require(p.chance(0.3))
        return Step("dense", f"{grid}", lambda fe, x: x.to_dense(), [x])
    require(math.prod(max(size, 1) for size in grid) * x.channels < 10**6)
    mask = p.arrays.random(grid) < 5 / max(math.prod(grid), 1)  # A few cells that must hold zeros.
    mask[tuple(sites.coords.T)] = True
    coords = distinct(np.argwhere(mask))
    y = Model(Sites(coords, grid[0], grid[1:]), x.channels, x.dtype)

    def call(fe, x):
        return fe.SparseTensor.from_dense(x.to_dense(), fe.array(mask))

    return Step("dense", f"{grid}", call, [x], y, picking(sites.rows_of(coords)))


def misuse(p):
    """A refusal, which must leave every cache fit for the steps that follow."""
    x = p.tensor(lambda x: len(x.sites) > 1)
    fault = p.choice(["channels", "dtype", "duplicate", "negative batch", "rows"])
    dtype = p.choice([d for d in DTYPES if d != x.dtype]) if fault == "dtype" else x.dtype
    weight = p.parameter((2, 3, 3, 3, x.channels + (fault == "channels")), dtype)
    coords = x.sites.coords.copy()
    coords[-1] = coords[0] - np.array([x.sites.batch_size * (fault != "duplicate"), 0, 0, 0])

    def call(fe, x, weight):
        y = copy.copy(x)
        if fault == "rows":
            y.feats = x.feats[1:]
        elif fault in ("duplicate", "negative batch"):
            y.coords = fe.array(coords)
        return fe.sparse_conv3d(y, weight)

    return Step("misuse", fault, call, [x], parameters=[weight])


STEPS = {
    twin: 4,
    lookalike: 1,
    declare_extent: 5,
    cast: 1,
    replace_feats: 1,
    clear_cache: 1,
    change_coords: 5,
    duplicate: 3,
    through_dense: 2,
    misuse: 1,
}
