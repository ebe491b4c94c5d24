"""Steps of attention. A tensor's features are the values; queries and keys are parameters."""

import numpy as np

from . import attention_formulas
from .attention_formulas import window_numbers
from .convolution_steps import with_parameters
from .program import Step, require

MAX_PAIRS = 300**2
# Powers of two, so that an angle is exact in float64 at any coordinate.
FREQUENCIES = ((1.0, 16.0), (0.5, 256.0))


def _attention(p, kind, details, queries, x, mask, attend):
    """`attend(fe, q, k, v)` gets tensors on the sites of `queries`, of `x` and of `x`."""
    heads = p.choice([n for n in (1, 2, 3, 4) if x.channels % n == 0])
    shape, scale = (heads, x.channels // heads), p.choice([1, 1, 1, 3, 300])
    parameters = [p.parameter((len(each.sites), *shape), x.dtype, scale) for each in (queries, x)]

    def call(fe, x, queries, q, k):
        v = x.feats.reshape((len(x.feats), *shape))
        y = attend(fe, queries.replace(q), x.replace(k), x.replace(v))
        return y.replace(y.feats.reshape((len(q), x.shape[1])))

    y = queries.but(channels=x.channels, dtype=x.dtype)
    step = Step(kind, f"{details} heads={heads} scale={scale}", call, [x], None, None, parameters)
    step.guides, step.lowers = [queries], True
    if mask is not None:
        require(mask.size <= MAX_PAIRS)
        step.result = y
        step.formula = attention_formulas.attention(mask, heads, p.lowered(x.dtype))
    return step


def _packed(fe, *tensors):
    return tensors[0].replace(fe.xp.stack([each.feats for each in tensors], 1))


def _same_sample(queries, keys):
    return queries.sites.coords[:, :1] == keys.sites.coords[:, 0]


def attend_to_self(p):
    x, is_packed = p.tensor(), p.chance(0.5)

    def attend(fe, *qkv):
        return fe.sparse_scaled_dot_product_attention(*([_packed(fe, *qkv)] if is_packed else qkv))

    return _attention(p, "attention", "", x, x, _same_sample(x, x), attend)


def attend_across(p):
    """Often from queries that have met other keys, since they keep their plan."""
    x = p.tensor()
    queries = p.tensor(mostly=lambda y: y.sites.batch_size == x.sites.batch_size)
    known = [y for y in p.live.values() if y.sites in p.attending and y.sites is not x.sites]
    queries = known[-1] if known and p.chance(0.7) else queries
    lengths = np.bincount(x.sites.coords[:, 0], minlength=x.sites.batch_size)
    is_grouped = (np.diff(x.sites.coords[:, 0]) >= 0).all()
    is_dense = is_grouped and len(set(lengths.tolist())) == 1 and p.chance(0.5)
    p.attending = [queries.sites]

    def attend(fe, q, k, v):
        kv = _packed(fe, k, v)
        if is_dense:
            kv = kv.feats.reshape((len(lengths), int(lengths[0]), *kv.feats.shape[1:]))
        return fe.sparse_scaled_dot_product_attention(q, kv)

    mask = _same_sample(queries, x) if x.sites.batch_size == queries.sites.batch_size else None
    return _attention(p, "cross attention", f"dense={is_dense}", queries, x, mask, attend)


def _window(p):
    return p.choice(p.factors), p.choice([(0, 0, 0), (0, 0, 0), (1, 1, 1), (1, 0, -3)])


def attend_in_windows(p):
    x, window = p.tensor(), _window(p)
    numbers, _ = window_numbers(x.sites, *window)

    def attend(fe, *qkv):
        return fe.sparse_windowed_scaled_dot_product_self_attention(_packed(fe, *qkv), *window)

    return _attention(p, "window attention", window, x, x, numbers[:, None] == numbers, attend)


def attend_across_windows(p):
    queries, x, ours, theirs = p.tensor(), p.tensor(), _window(p), _window(p)
    rows, samples = window_numbers(queries.sites, *ours)
    columns, their_samples = window_numbers(x.sites, *theirs)
    require(samples == their_samples or p.chance(0.1))

    def attend(fe, q, k, v):
        return fe.sparse_windowed_scaled_dot_product_cross_attention(
            q, _packed(fe, k, v), ours[0], theirs[0], ours[1], theirs[1]
        )

    mask = rows[:, None] == columns if samples == their_samples else None
    return _attention(p, "window cross attention", (ours, theirs), queries, x, mask, attend)


def rotate(p):
    x = p.tensor(lambda x: x.channels % 2 == 0)
    depth = p.choice([n for n in (2, 4, 8) if x.channels % n == 0])
    settings = depth, p.randint(1, 3), p.choice(FREQUENCIES)

    def call(fe, x):
        heads = x.replace(x.feats.reshape((len(x.feats), x.shape[1] // depth, depth)))
        y = fe.SparseRotaryPositionEmbedder(*settings)(heads)
        return y.replace(y.feats.reshape(x.feats.shape))

    formula = attention_formulas.rotation(x.sites.coords, *settings)
    return Step("rotary", f"{settings}", call, [x], x, formula)


def transform(p):
    """A whole block, on features of its own."""
    x, mode = p.tensor(), p.choice(["full", "windowed", "double_windowed"])
    require(len(x.sites) ** 2 <= MAX_PAIRS)
    (size, shift), frequencies = _window(p), p.choice([None, *FREQUENCIES])
    channels = p.choice([8, 12, 32])
    options = {"use_checkpoint": p.chance(0.6), "qk_rms_norm": p.chance(0.5), "attn_mode": mode}
    options |= {"use_rope": True, "rope_freq": frequencies} if frequencies else {}
    groups, order = [x.sites.coords[:, 0]] * 2, [0, 1]
    if mode == "windowed":
        options |= {"window_size": size, "shift_window": shift}
        groups = [window_numbers(x.sites, size, shift)[0]] * 2
    elif mode == "double_windowed":
        options["window_size"], order = 4, [1, 0]
        groups = [window_numbers(x.sites, (4, 4, 4), (n, n, n))[0] for n in (2, 0)]
    masks = np.stack([each[:, None] == each for each in groups])
    # No ties: a constant row or a zero head has a norm's huge slope.
    parameters = [p.parameter((len(x.sites), channels), "float64", ties=False)]
    parameters += [
        p.parameter((n * channels, channels), "float64", channels**-0.5, False)
        for n in (3, 1, 1, 1)
    ]

    def call(fe, x, feats, *weights):
        name = "SparseTransformerBlock" if fe.name == "torch" else "MlxSparseTransformerBlock"
        block = getattr(fe.api.transformer, name)(channels, 2, 1, **options)
        block.double() if fe.name == "torch" else block.set_dtype(feats.dtype)
        layers = block.attn.to_qkv, block.attn.to_out, block.mlp.mlp[0], block.mlp.mlp[2]
        for layer, weight in zip(layers, weights, strict=True):
            with_parameters(layer, weight, fe.xp.zeros_like(layer.bias))
        return block(x.replace(feats))

    y = x.but(channels=channels, dtype="float64")
    formula = attention_formulas.block(
        masks, x.sites.coords, frequencies, options["qk_rms_norm"], order
    )
    return Step("transformer block", f"{options}", call, [], y, formula, parameters, [x])


STEPS = {
    attend_to_self: 2,
    attend_across: 4,
    attend_in_windows: 4,
    attend_across_windows: 2,
    rotate: 2,
    transform: 2,
}
