"""Steps that choose, reorder or combine the rows of tensors."""

import operator

import numpy as np
import torch

from .formulas import Formula, picking, take
from .program import Step, require
from .sites import Sites, distinct, largest_extent


def _rows_of(x, rows):
    return x.on(Sites(x.sites.coords[rows], x.sites.batch_size, x.sites.extent))


def _is_alike(x, y):
    return (x.channels, x.dtype) == (y.channels, y.dtype)


def prune(p):
    x, as_tensor = p.tensor(), p.chance(0.5)
    mask = p.arrays.random(len(x.sites)) < p.choice([0, 0.5, 0.5, 0.8, 0.8, 1])
    rows = mask.nonzero()[0]

    def call(fe, x):
        return fe.sparse_prune(
            x, x.replace(fe.array(mask[:, None])) if as_tensor else fe.array(mask)
        )

    return Step("prune", "", call, [x], _rows_of(x, rows), picking(rows))


def sort(p):
    x = p.tensor()
    rows = x.sites.rows_of(distinct(x.sites.coords))
    y = x.but(array=object()) if (np.diff(rows) > 0).all() else _rows_of(x, rows)
    return Step("sort", "", lambda fe, x: fe.sparse_sort(x), [x], y, picking(rows))


def select(p):
    x = p.tensor()
    samples = np.arange(x.sites.batch_size)
    indices = [slice(None), slice(p.randrange(2), None, p.choice([1, 2, -1]))]
    if len(samples):
        indices += [p.randrange(-len(samples), len(samples)), p.choices(samples.tolist(), k=3)]
        indices += [[p.chance(0.7) for _ in samples]]
    index = p.choice(indices)
    parts = [(x.sites.coords[:, 0] == n).nonzero()[0] for n in np.atleast_1d(samples[index])]
    rows = np.concatenate([samples[:0], *parts])
    coords = x.sites.coords[rows]
    coords[:, 0] = [number for number, part in enumerate(parts) for _ in part]
    y = x.on(Sites(coords, len(parts), x.sites.extent))
    require(len(coords) <= p.max_rows and y.sites.is_within_limits())
    return Step("select", f"{index}", lambda fe, x: x[index], [x], y, picking(rows))


def join(p):
    x = p.tensor()
    y = p.tensor(lambda y: _is_alike(x, y), lambda y: y.scale == x.scale)
    step = Step("join", "", lambda fe, x, y: fe.sparse_cat([x, y], 0), [x, y])
    if x.scale == y.scale:
        ours, theirs = x.sites, y.sites
        coords = np.concatenate([ours.coords, theirs.coords + np.array([ours.batch_size, 0, 0, 0])])
        sites = Sites(coords, ours.batch_size + theirs.batch_size, largest_extent([ours, theirs]))
        require(len(sites) <= p.max_rows and sites.is_within_limits())
        step.result, step.formula = x.on(sites), Formula(lambda *feats: torch.cat(feats))
    return step


def unite(p):
    x = p.tensor()

    def fits(y):
        return (y.scale, y.sites.batch_size) == (x.scale, x.sites.batch_size)

    others = [p.tensor(lambda y: y.dtype == x.dtype, fits) for _ in range(p.choice([1, 1, 2]))]
    inputs, adds = [x, *others], len(others) == 1 and _is_alike(x, others[0])

    def call(fe, *inputs):
        return fe.sparse_add(*inputs) if adds else fe.sparse_cat(fe.sparse_union(inputs), 1)

    step = Step("sparse_add" if adds else "union", "", call, inputs)
    if all(map(fits, others)):
        all_sites = [each.sites for each in inputs]
        coords = distinct(np.concatenate([sites.coords for sites in all_sites]))
        sites = Sites(coords, x.sites.batch_size, largest_extent(all_sites))
        channels = x.channels if adds else sum(each.channels for each in inputs)
        require(len(sites) <= p.max_rows and channels <= 300 and sites.is_within_limits())
        rows = [each.rows_of(coords) for each in all_sites]
        combine = sum if adds else torch.hstack
        step.result = x.on(sites, channels=channels)
        step.formula = Formula(lambda *feats: combine(list(map(take, feats, rows))))
    return step


def combine(p):
    """Arithmetic, or joining features. Either merges caches, extents and links."""
    x = p.tensor()
    y = p.tensor(
        lambda y: y.dtype == x.dtype,
        lambda y: y.sites.equals(x.sites) and (y.sites is not x.sites or p.chance(0.3)),
    )
    op = p.choice([operator.add, operator.sub, operator.mul]) if _is_alike(x, y) else None
    channels = x.channels if op else x.channels + y.channels
    require(channels <= 300)
    # Products of products would overflow float16.
    require(op is not operator.mul or all(step.details != "mul" for step in p.steps))

    def call(fe, x, y):
        return op(x, y) if op else fe.sparse_cat([x, y], 1)

    step = Step("arithmetic" if op else "feature cat", op.__name__ if op else "", call, [x, y])
    ours, theirs = x.sites, y.sites
    if ours.equals(theirs):
        sites = Sites(
            ours.coords, ours.batch_size, ours.extent or theirs.extent, ours.link or theirs.link
        )
        scale = y.scale if theirs.link and not ours.link else x.scale
        step.result = x.but(sites=sites, scale=scale, channels=channels, array=object())
        bound = (lambda *_: operator.add) if op is operator.sub else None
        step.formula = Formula(op or (lambda *feats: torch.hstack(feats)), bound)
    return step


STEPS = {prune: 1, sort: 1, select: 2, join: 1, unite: 3, combine: 14}
