"""Steps that slide a window: every kind of convolution, and pooling."""

import pickle

import numpy as np

from . import formulas
from .program import Step, require
from .sites import UNIT, KernelGeometry, Sites, child, is_near_limits

KEYS = (None, None, "a", ("b", 1))
SITE_RULES = ("covering", "covering", "minkowski")
FUNCTIONS = {
    "SparseConv3d": "sparse_conv3d",
    "SparseInverseConv3d": "sparse_inverse_conv3d",
    "SparseConvTranspose3d": "sparse_conv_transpose3d",
}
# These bound the reference's memory and time.
MAX_GATHERED, MAX_PRODUCTS = 5e6, 3e8


def with_parameters(layer, weight, bias=None):
    """The layer, using arrays whose gradients are being taken."""
    for name, value in {"weight": weight, "bias": bias}.items():
        if value is not None:
            delattr(layer, name)
            setattr(layer, name, value)
    return layer


def convolve(p):
    return _forward(p, p.tensor(), p.choice(p.geometries), p.choice(SITE_RULES))


def transpose(p):
    return _forward(p, p.tensor(), p.choice(p.geometries), "transposed")


def convolve_widely(p):
    """Windows that overlap little or leave gaps, with far more taps than neighbours."""
    geometry = KernelGeometry(p.triple(4, 4, 5, 7), p.triple(4, 5, 6), p.triple(0, 1), UNIT)
    rule = p.choice(["covering", "covering", "minkowski", "transposed"])
    return _forward(p, p.tensor(), geometry, rule, has_target=p.chance(0.2))


def convolve_onto(p):
    rule = p.choice([*SITE_RULES, "transposed", "transposed"])
    return _forward(p, p.tensor(), p.choice(p.geometries), rule, has_target=True)


def convolve_again(p):
    """A layer that equal coordinates have met, perhaps under another extent or link."""
    require(p.convolved)
    sites, geometry, rule = p.choice(p.convolved)
    x = p.tensor(lambda x: x.sites.equals(sites), lambda x: x.sites is not sites)
    return _forward(p, x, geometry, rule, has_target=p.chance(0.2))


def invert(p):
    x, rule, key = p.tensor(mostly=lambda x: x.sites.link), p.choice(SITE_RULES), p.choice(KEYS)
    link, geometry = x.sites.link, p.choice(p.geometries)
    if link and p.chance(0.85):
        geometry, key = link.geometry, p.choice([link.key, link.key, None, key])
    options = {"stride": geometry.stride, "dilation": geometry.dilation, "indice_key": key}
    y, scatters = None, True
    if geometry.stride == UNIT and (key is None or key not in _keys(x.sites)):
        y, geometry = x, geometry._replace(padding=None).padded(rule)
    elif (
        link
        and key in (None, link.key)
        and geometry._replace(padding=link.geometry.padding) == link.geometry
    ):
        scatters = link.rule != "transposed"
        y = x.on(link.parent, scale=x.scaled(geometry.stride, -1 if scatters else 1))
        geometry = link.geometry
    options["site_rule"] = rule
    return _step(p, "inverse", "SparseInverseConv3d", x, y, geometry, scatters, options)


def pool(p):
    x, geometry, rule, key = (
        p.tensor(),
        p.choice(p.geometries),
        p.choice(SITE_RULES),
        p.choice(KEYS),
    )
    op, name = p.choice([("max", "SparseMaxPool3d"), ("mean", "SparseAvgPool3d")])
    y = _output(p, x, rule, geometry, key)

    def call(fe, x):
        return getattr(fe, name)(*geometry, key, site_rule=rule)(x)

    step = Step(f"{op} pool", f"{geometry} {rule} {key}", call, [x], y, repeats_on_any_threads=True)
    if y is not None:
        require(len(y.sites) * geometry.taps * x.channels <= MAX_GATHERED)
        table = geometry.padded(rule).table(x.sites, y.sites)
        step.formula = formulas.reduction(
            op, (table >= 0).nonzero()[0], table[table >= 0], len(table)
        )
    return step


def _keys(sites):
    return [sites.link.key, *_keys(sites.link.parent)] if sites.link else []


def _output(p, x, rule, geometry, key):
    """The result on the rule's own sites, or None if they break a limit."""
    keeps_sites = rule == "minkowski" or (rule == "covering" and geometry.padding is None)
    if geometry.stride == UNIT and keeps_sites:
        return x
    require(len(x.sites) * geometry.taps <= 100 * p.max_rows)
    geometry = geometry.padded(rule)
    sites = child(x.sites, rule, geometry, key)
    if not sites.is_within_limits():
        return None
    require(len(sites) <= p.max_rows and not is_near_limits(x.sites, rule, geometry))
    return x.on(sites, scale=x.scaled(geometry.stride, -1 if rule == "transposed" else 1))


def _forward(p, x, geometry, rule, has_target=False):
    key, scatters = p.choice(KEYS), rule == "transposed"
    p.convolved.append((x.sites, geometry, rule))
    options = {name: getattr(geometry, name) for name in ("stride", "dilation", "padding")}
    options |= {"indice_key": key} | ({} if scatters else {"site_rule": rule})
    onto, kind = None, "onto"
    if not has_target:
        y = _output(p, x, rule, geometry, key)
        kind = "submanifold" if y is x else rule
    elif p.chance(0.7):
        onto = p.tensor(mostly=lambda y: y.sites.batch_size == x.sites.batch_size)
        y = x.on(onto.sites, scale=onto.scale)
        y = y if onto.sites.batch_size == x.sites.batch_size else None
    else:
        require(len(x.sites) * geometry.taps <= 100 * p.max_rows)
        reached = child(x.sites, rule, geometry.padded(rule)).coords
        onto = p.arrays.permutation(reached)[: p.randrange(p.max_rows)] + np.array([0, 0, 0, 1])
        sites = Sites(onto, x.sites.batch_size)
        require(sites.is_within_limits())
        y = x.on(sites, scale=x.scaled(geometry.stride, -1 if scatters else 1))
    name = "SparseConvTranspose3d" if scatters else "SparseConv3d"
    return _step(p, kind, name, x, y, geometry.padded(rule), scatters, options, onto)


def _step(p, kind, name, x, y, geometry, scatters, options, onto=None):
    groups = p.choice([1, 1, 1, x.channels, *(n for n in (2, 3) if x.channels % n == 0)])
    width = p.choice(p.widths)
    channels = groups * (p.choice([1, 1, 2]) if groups == x.channels > 1 else -(-width // groups))
    entries = max(len(x.sites), len(y.sites) if y else 0, 16) * geometry.taps
    require(entries * max(channels, x.channels) <= MAX_GATHERED)
    require(entries * channels * x.channels <= MAX_PRODUCTS * groups)
    inputs_first, as_module = name != "SparseConv3d", p.chance(0.3)
    first, last = (x.channels, channels) if inputs_first else (channels, x.channels)
    table = y and geometry.table(*((y.sites, x.sites) if scatters else (x.sites, y.sites)))
    taps_used = max(1, (table >= 0).sum() / max(len(y.sites), 1)) if y else 1
    scale = (taps_used * x.channels / groups) ** -0.5
    dtype, is_pickled = p.weight_dtype(x) if y else x.dtype, p.chance(0.3)
    parameters = [p.parameter((first, *geometry.kernel, last // groups), dtype, scale)]
    parameters += [p.parameter((channels,), dtype)] if p.chance(0.6) else []
    guides = [] if onto is None or isinstance(onto, np.ndarray) else [onto]

    def call(fe, x, *operands):
        target = {}
        if onto is not None:
            target = {"onto": operands[0] if guides else fe.array(onto)}
        weights = operands[len(guides) :]
        if not as_module:
            return getattr(fe, FUNCTIONS[name])(x, *weights, **options, groups=groups, **target)
        sizes = x.shape[1], channels, geometry.kernel
        layer = getattr(fe, name)(*sizes, bias=len(weights) == 2, **options, groups=groups)
        layer = pickle.loads(pickle.dumps(layer)) if is_pickled else layer
        return with_parameters(layer, *weights)(x, **target)

    layouts = [parameter.layout for parameter in parameters]
    details = f"{name} {geometry.kernel} {options} groups={groups} {layouts}"
    step = Step(kind, details, call, [x], parameters=parameters, guides=guides)
    step.lowers = step.repeats_on_any_threads = True
    if y is not None:
        step.result = y.but(channels=channels)
        step.formula = formulas.convolution(table, len(y.sites), groups, scatters, inputs_first)
    return step


STEPS = {
    convolve: 8,
    convolve_again: 12,
    transpose: 2,
    convolve_widely: 2,
    convolve_onto: 3,
    invert: 6,
    pool: 3,
}
