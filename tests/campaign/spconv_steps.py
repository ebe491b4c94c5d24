"""Steps of the spconv adapter, whose tensors may hold a site more than once."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np

from . import formulas, spconv_rules
from .convolution_steps import with_parameters
from .formulas import SAME, Formula, picking
from .program import Model, Step, require
from .sites import UNIT, Sites, distinct


@dataclass(frozen=True, eq=False)
class SpconvModel(Model):
    """With under three axes, the leading ones of `sites` have one cell."""

    ndim: int = 3
    records: tuple = ()  # Each keyed layer's key, input sites, geometry, kind and output sites.

    @property
    def indices(self):
        return self.sites.coords[:, [0, *range(4 - self.ndim, 4)]]

    @property
    def shape(self):
        return list(self.sites.extent[-self.ndim :])

    @property
    def has_duplicates(self):
        return len(distinct(self.sites.coords)) < len(self.sites)


def _tensor(fe, feats, y, indices=None):
    indices = fe.array(y.indices, "int32") if indices is None else indices
    return fe.spconv.SparseConvTensor(feats, indices, y.shape, y.sites.batch_size)


def _details(y):
    return f"B={y.sites.batch_size} {y.shape} {y.indices.tolist() if len(y.sites) < 13 else ''}"


def source(p, y):
    feats = p.parameter((len(y.sites), y.channels), y.dtype)
    return Step("spconv new", _details(y), lambda fe, f: _tensor(fe, f, y), [], y, SAME, [feats])


def _layer(fe, x, name, *arguments, **options):
    return getattr(fe.spconv, f"{name}{x.ndim}d")(*arguments, **options)


def _sizes(x, geometry):
    names = "kernel_size", "stride", "padding", "dilation"
    return {name: list(size[-x.ndim :]) for name, size in zip(names, geometry, strict=True)}


def _convolution(p, name, x, y, pairs, options):
    channels, kernel = p.choice(p.widths), options["kernel_size"]
    scale = (x.channels * max(1, len(pairs[0]) / len(y.sites) if y else 1)) ** -0.5
    parameters = [p.parameter((channels, *kernel, x.channels), p.weight_dtype(x), scale)]
    parameters += [p.parameter((channels,), p.weight_dtype(x))] if p.chance(0.6) else []
    is_pickled = p.chance(0.2)

    def call(fe, tensor, *weights):
        layer = _layer(fe, x, name, x.channels, channels, bias=len(weights) == 2, **options)
        layer = pickle.loads(pickle.dumps(layer)) if is_pickled else layer
        return with_parameters(layer, *weights)(tensor)

    step = Step(f"spconv {name}", f"{options}", call, [x], parameters=parameters, lowers=True)
    if y is not None:
        is_pointwise = (
            set(kernel) == {1}
            and name != "SparseInverseConv"
            and (name == "SubMConv" or set(options["stride"]) == {1})
        )
        step.result = y.but(channels=channels)
        step.formula = spconv_rules.convolution(*pairs, len(y.sites), is_pointwise)._replace(
            rounds_once=not (x.has_duplicates or y.has_duplicates or is_pointwise)
        )
    return step


def submanifold(p):
    x, geometry = p.tensor(), p.choice(p.geometries)
    geometry = geometry._replace(kernel=tuple(size | 1 for size in geometry.kernel))
    key = p.choice([None, f"{len(x.sites)} {x.shape} {geometry.kernel} {geometry.dilation}"])
    pairs = spconv_rules.submanifold_pairs(x.sites, geometry)
    return _convolution(p, "SubMConv", x, x, pairs, _sizes(x, geometry) | {"indice_key": key})


def _onto_new_sites(p, x, geometry, transposes):
    """The result, the pairs and the layer's options."""
    sites = spconv_rules.output_sites(x.sites, geometry, transposes)
    require(0 < len(sites) <= p.max_rows)
    key = p.choice([None, *[f"layer {len(p.steps)}"] * 3])
    record = [(key, x.sites, geometry, transposes, sites)] if key else []
    y = x.on(sites, records=(*x.records, *record))
    pairs = spconv_rules.pairs(x.sites, sites, geometry, transposes)
    return y, pairs, _sizes(x, geometry) | {"indice_key": key}


def strided(p):
    x, geometry, transposes = p.tensor(), p.choice(p.geometries), p.chance(0.25)
    require(geometry.taps > 1 or geometry.stride != UNIT)
    name = "SparseConvTranspose" if transposes else "SparseConv"
    return _convolution(p, name, x, *_onto_new_sites(p, x, geometry, transposes))


def inverse(p):
    def undone(x):
        return [r for r in x.records if (len(r[4]), r[4].extent) == (len(x.sites), x.sites.extent)]

    x = p.tensor(mostly=undone)
    if not undone(x):
        options = {"kernel_size": [3] * x.ndim, "indice_key": "unknown"}
        return _convolution(p, "SparseInverseConv", x, None, None, options)
    key, sites, geometry, transposed, _ = p.choice(undone(x))
    require(geometry.taps > 1)
    options = {"kernel_size": list(geometry.kernel[-x.ndim :]), "indice_key": key}
    pairs = spconv_rules.pairs(x.sites, sites, geometry, not transposed)
    return _convolution(p, "SparseInverseConv", x, x.on(sites), pairs, options)


def pool(p):
    x, (op, name) = p.tensor(), p.choice([("max", "SparseMaxPool"), ("mean", "SparseAvgPool")])
    y, (targets, sources, _), options = _onto_new_sites(p, x, p.choice(p.geometries), False)
    formula = formulas.reduction("mean", targets, sources, len(y.sites))
    if op == "max":
        formula = spconv_rules.maximum(targets, sources, len(y.sites))

    def call(fe, tensor):
        return _layer(fe, x, name, **options)(tensor)

    return Step(f"spconv {name}", f"{options}", call, [x], y, formula)


def global_pool(p):
    x, (op, name) = p.tensor(), p.choice([("max", "Max"), ("mean", "Avg")])
    samples = x.sites.coords[:, 0].copy()
    pooled = formulas.reduction(op, samples, np.arange(len(samples)), x.sites.batch_size)
    _, firsts = np.unique(samples, return_index=True)
    y = x.on(Sites(x.sites.coords[firsts], x.sites.batch_size, x.sites.extent), records=())

    def call(fe, x):
        return _tensor(fe, getattr(fe.spconv, f"SparseGlobal{name}Pool")()(x)[samples[firsts]], y)

    def of_samples(pool):
        return lambda feats: pool(feats)[samples[firsts]]

    formula = Formula(of_samples(pooled.exact), lambda f: of_samples(pooled.bound(f)), False)
    return Step("spconv global pool", op, call, [x], y, formula)


def table(p):
    def outline(x):
        return len(x.sites), x.channels, x.shape, x.sites.batch_size

    x, name = p.tensor(), p.choice(["AddTable", "JoinTable"])
    y = p.tensor(lambda y: y.dtype == x.dtype, lambda y: outline(y) == outline(x))
    step = Step("spconv table", name, lambda fe, *xs: getattr(fe.spconv, name)()(list(xs)), [x, y])
    if outline(x) == outline(y):  # spconv does not compare the indices.
        require(x.channels <= 32)
        step.result, step.formula = x, Formula(lambda a, b: a + b)
        if name == "JoinTable":
            step.result, step.formula = x.but(channels=2 * x.channels), formulas.JOINED
    return step


def rebuild(p):
    """As models do, around the same indices or equal ones, and perhaps in a larger grid."""
    x, shares = p.tensor(), p.chance(0.5)
    extent = np.add(x.sites.extent, [0] * (3 - x.ndim) + [p.choice([0, 1, 3])] * x.ndim)
    sites = Sites(x.sites.coords, x.sites.batch_size + p.chance(0.2), tuple(extent.tolist()))
    y = x.on(sites, records=())

    def call(fe, x):
        return _tensor(fe, x.features, y, x.indices if shares else None)

    return Step("spconv rebuild", f"{_details(y)} shares={shares}", call, [x], y, SAME)


def change_indices(p):
    x, in_place = p.tensor(), p.chance(0.5)
    y = x.on(Sites(p.arrays.permutation(x.sites.coords), x.sites.batch_size, x.sites.extent))

    def call(fe, x):
        x, new = x.replace_feature(x.features), fe.array(y.indices, "int32")
        if in_place:
            x.indices = x.indices.clone()
            fe.spconv.SparseGlobalMaxPool()(x)  # So that the adapter knows this array.
            x.indices[:] = new
        else:
            x.indices = new
        return x

    return Step("spconv change indices", f"in_place={in_place}", call, [x], y, SAME)


def select(p):
    """Rows by number, some perhaps twice."""
    x = p.tensor()
    rows = p.arrays.integers(0, len(x.sites), p.randint(1, len(x.sites)))
    y = x.on(Sites(x.sites.coords[rows], x.sites.batch_size, x.sites.extent), records=())
    formula = picking(rows)._replace(rounds_once=False)
    require(np.bincount(rows).max() <= 4)  # PyTorch adds their gradients in half precision.

    def call(fe, x):
        return x.select_by_index(fe.fe.array(rows))

    return Step("spconv select", _details(y), call, [x], y, formula)


def duplicate(p):
    x, how = p.tensor(), p.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])

    def call(fe, x):
        y = how(x.replace_feature(x.features.detach()))
        assert y.features.equal(x.features)
        return y.replace_feature(x.features)

    return Step("spconv copy", "deepcopy" if how is copy.deepcopy else "pickle", call, [x], x, SAME)


def through_dense(p):
    """A cell holds the last of its rows, and gives each of them its gradient."""
    x = p.tensor(lambda x: np.prod(x.shape) < 10**4)
    last = x.sites.rows_of(x.sites.coords)
    rows = np.unique(last)
    y = x.on(Sites(x.sites.coords[rows], x.sites.batch_size, x.sites.extent), records=())
    total = formulas.reduction("sum", rows.searchsorted(last), np.arange(len(last)), len(rows))

    def call(fe, tensor):
        dense = tensor.dense()
        assert list(dense.shape) == [x.sites.batch_size, x.channels, *x.shape]
        assert dense.count_nonzero() == tensor.features[rows].count_nonzero()
        return _tensor(fe, dense.movedim(1, -1)[tuple(y.indices.T)], y)

    formula = Formula(lambda f: f.detach()[rows] + total.exact(f - f.detach()), total.bound)
    return Step("spconv dense", "", call, [x], y, formula)


LAYERS = {submanifold: 4, strided: 5, inverse: 4, pool: 2}
OTHERS = {
    global_pool: 1,
    table: 3,
    rebuild: 4,
    change_indices: 2,
    select: 1,
    duplicate: 2,
    through_dense: 1,
    (strided, duplicate, inverse): 1,
    (submanifold, rebuild, strided): 1,
}
