"""Steps of resampling, normalisation and the layers that treat each row alone."""

import numpy as np

from . import formulas
from .convolution_steps import with_parameters
from .formulas import Formula, take
from .program import Step, require
from .sites import FLOORING, UNIT, KernelGeometry, blocks, child, subdivided

EPS = 0.25  # Large, or a few equal rows would magnify rounding errors until any result passed.


def _block_geometry(factor):
    return KernelGeometry(factor, factor, (0, 0, 0), UNIT)


def coarsen(p):
    x, factor, mode = p.tensor(), p.choice(p.factors), p.choice(["mean", "max", "space to channel"])
    geometry = _block_geometry(factor)
    sites = child(
        x.sites, "space to channel" if mode == "space to channel" else "downsample", geometry
    )
    y, (parents, slots) = x.on(sites, scale=x.scaled(factor, 1)), blocks(x.sites, sites, factor)
    children = np.full((len(sites), geometry.taps), -1)
    children[parents, slots] = np.arange(len(parents))

    def call(fe, x):
        layer = (
            fe.SparseSpatial2Channel(factor)
            if mode == "space to channel"
            else fe.SparseDownsample(factor, mode)
        )
        y = layer(x)
        np.testing.assert_array_equal(fe.numpy(y.get_spatial_cache("subdivision")), children >= 0)
        return y

    if mode != "space to channel":
        formula = formulas.reduction(mode, parents, np.arange(len(parents)), len(sites))
        return Step("downsample", f"{factor} {mode}", call, [x], y, formula)
    y = y.but(channels=x.channels * geometry.taps)
    require(y.channels <= 300)
    formula = Formula(lambda feats: take(feats, children).flatten(1))
    return Step("spatial to channel", f"{factor}", call, [x], y, formula)


def refine(p):
    has_mask, from_channels = p.chance(0.5), p.chance(0.5)
    x = p.tensor(mostly=lambda x: has_mask or (x.sites.link and x.sites.link.rule in FLOORING))
    link = x.sites.link
    factor = link.geometry.stride if link and p.chance(0.8) else p.choice(p.factors)
    geometry, as_tensor = _block_geometry(factor), p.chance(0.5)
    # One of two with as many children, so that the plan kept for the latest is reused or replaced.
    mask = np.random.default_rng(0).random((len(x.sites), geometry.taps)) < 0.3
    mask = np.roll(mask, p.choice([0, 1]))

    def call(fe, x):
        layer = (fe.SparseChannel2Spatial if from_channels else fe.SparseUpsample)(factor)
        if not has_mask:
            return layer(x)
        return layer(x, x.replace(fe.array(mask)) if as_tensor else fe.array(mask))

    kind = "channel to spatial" if from_channels else "upsample"
    step = Step(kind, f"{factor} mask={has_mask}", call, [x])
    if from_channels and x.channels % geometry.taps:
        require(p.chance(0.1))
        return step
    undone = ["space to channel" if from_channels else "downsample"] if has_mask else FLOORING
    if link and link.geometry == geometry and link.rule in undone:
        sites = link.parent
    elif has_mask:
        sites = subdivided(x.sites, factor, mask)
        if abs(sites.coords).max(initial=0) > 2**31:
            return step
        require(len(sites) <= p.max_rows and sites.is_within_limits())
    else:
        return step
    parents, slots = blocks(sites, x.sites, factor)
    step.result, step.formula = x.on(sites, scale=x.scaled(factor, -1)), formulas.picking(parents)
    if from_channels:
        step.result = step.result.but(channels=x.channels // geometry.taps)
        step.formula = Formula(
            lambda feats: feats.unflatten(1, (geometry.taps, -1))[parents, slots]
        )
    return step


def normalise(p):
    x, kind, training = p.tensor(), p.choice(["batch", "group", "layer"]), p.chance(0.8)
    count = p.choice([n for n in (1, 2, 3, x.channels) if x.channels % n == 0])
    rows, columns = np.indices((len(x.sites), x.channels))
    in_samples = x.sites.coords[:, :1] * count + columns // (x.channels // count)
    formula = formulas.normalisation(
        {"batch": columns, "group": in_samples, "layer": rows}[kind], EPS
    )
    if kind == "batch" and (len(x.sites) < 2 or not training):
        formula = Formula(lambda x, weight, bias: x / (1 + EPS) ** 0.5 * weight + bias, None, False)
    suffix = p.choice(["", "32"])

    def call(fe, x, weight, bias):
        if kind == "batch":
            layer = fe.SparseBatchNorm(len(weight), EPS)
            layer.train(training)
            (layer.to if fe.name == "torch" else layer.set_dtype)(weight.dtype)
            with_parameters(layer.bn, weight, bias)
            return layer(x)
        sizes = (count, len(weight)) if kind == "group" else (len(weight),)
        layer = getattr(fe, f"Sparse{kind.title()}Norm{suffix}")(*sizes, EPS)
        return with_parameters(layer, weight, bias)(x)

    # As a module's own are. With a strided weight, PyTorch's batch norm has a wrong gradient.
    dtype = p.weight_dtype(x)
    parameters = [
        p.parameter((x.channels,), dtype, 0.5)._replace(layout="contiguous") for _ in "wb"
    ]
    return Step(f"{kind} norm", f"{suffix} {count} {training}", call, [x], x, formula, parameters)


def activate(p):
    x, name = p.tensor(), p.choice(list(formulas.ACTIVATIONS))
    formula = formulas.ACTIVATIONS[name]
    return Step("activation", name, lambda fe, x: getattr(fe, name)()(x), [x], x, formula)


def project(p):
    x, width = p.tensor(), p.choice(p.widths)
    weight = p.parameter((width, x.channels), p.weight_dtype(x), x.channels**-0.5)

    def call(fe, x, weight):
        return with_parameters(fe.SparseLinear(weight.shape[1], width, bias=False), weight)(x)

    formula = Formula(lambda x, weight: x @ weight.T, None, False)
    return Step("linear", "", call, [x], x.but(channels=width), formula, [weight], lowers=True)


def add_global_pool(p):
    x, (op, name) = p.tensor(), p.choice([("max", "Max"), ("mean", "Avg"), ("sum", "Sum")])
    samples = x.sites.coords[:, 0].copy()
    pooled = formulas.reduction(op, samples, np.arange(len(samples)), x.sites.batch_size)
    factor = 2.0**-6 if op == "sum" else 1

    def call(fe, x):
        return x + getattr(fe, f"SparseGlobal{name}Pool")()(x) * factor

    def added(pool):
        return lambda feats: feats + pool(feats)[samples] * factor

    formula = Formula(added(pooled.exact), lambda feats: added(pooled.bound(feats)), False)
    return Step("global pool", op, call, [x], x, formula)


def add_sample_reduction(p):
    x, op = p.tensor(), p.choice(["sum", "mean"])
    samples = x.sites.coords[:, 0].copy()
    pooled = formulas.reduction(op, samples, np.arange(len(samples)), x.sites.batch_size)
    # As large as the features, or their rounding would hide an error in it.
    terms = int(np.bincount(samples).max(initial=1)) * x.channels
    factor = 2.0 ** -terms.bit_length() if op == "sum" else 1
    require(op == "mean" or x.dtype != "float16")  # Which a long sum would overflow.

    def call(fe, x):
        return x + x.reduce(op, 1, keepdim=True) * factor

    def added(feats):
        return feats + getattr(pooled.exact(feats), op)(1, keepdim=True)[samples] * factor

    return Step("sample reduction", op, call, [x], x, Formula(added, None, False))


STEPS = {
    coarsen: 4,
    refine: 6,
    normalise: 3,
    activate: 1,
    project: 1,
    add_global_pool: 1,
    add_sample_reduction: 2,
}
