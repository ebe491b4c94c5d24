"""Full, cross and windowed attention, on a front end's fused kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._core.checks import INT32_MIN, checked_sizes, type_name
from .._core.framework import Array, Framework, cached_array
from .._core.listening import report_unbounded, report_windows
from .._core.tracing import untraced
from .._tensors.sparse import SparseBase
from .._tensors.varlen import VarLenBase, feats_of, like
from .attention_plan import Groups, plan_attention, sample_groups, window_groups

_FORMS = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}


@untraced
def full_attention(framework: Framework, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    names = _FORMS.get(len(args) + len(kwargs), ())
    if not names or set(kwargs) != set(names[len(args) :]):
        raise TypeError(
            f"Attention takes (qkv), (q, kv) or (q, k, v); got {len(args)} positional arguments "
            f"and the keywords {sorted(kwargs)}."
        )
    operands = dict(zip(names, args, strict=False)) | dict(kwargs)
    query, key, value = (
        part for name in names for part in _unpacked(framework, name, operands[name])
    )
    query_side, key_side = operands[names[0]], operands[names[min(1, len(names) - 1)]]
    if len(query_side) != len(key_side):
        raise ValueError(
            f"Queries and keys need one batch size, got {len(query_side)} and {len(key_side)}."
        )
    if isinstance(key_side, SparseBase):
        report_unbounded("attends to a whole sample")
    if "v" in operands:
        _check_same_rows(key_side, operands["v"])
    out = _attend(framework, query, key, value, _groups(query_side), _groups(key_side))
    if isinstance(query_side, VarLenBase):
        return query_side.replace(out)
    return out.reshape((*query_side.shape[:2], *out.shape[1:]))


@untraced
def windowed_self_attention(
    framework: Framework, qkv: Any, window_size: Any, shift_window: Any
) -> Any:
    windows = _windows("qkv", qkv, window_size, shift_window)
    query, key, value = _unpacked(framework, "qkv", qkv)
    return qkv.replace(_attend(framework, query, key, value, windows, windows))


@untraced
def windowed_cross_attention(
    framework: Framework, q: Any, kv: Any, q_size: Any, kv_size: Any, q_shift: Any, kv_shift: Any
) -> Any:
    report_unbounded("pairs windows by their rank in a whole sample")
    queries, keys = _windows("q", q, q_size, q_shift), _windows("kv", kv, kv_size, kv_shift)
    if not np.array_equal(np.asarray(queries.sample_of_group), np.asarray(keys.sample_of_group)):
        raise ValueError(
            "q and kv need the same number of non-empty windows in each sample; in all they have "
            f"{len(queries.lengths)} and {len(keys.lengths)}. Choose window sizes and shifts that "
            "cover the same space."
        )
    (query,), (key, value) = _unpacked(framework, "q", q), _unpacked(framework, "kv", kv)
    return q.replace(_attend(framework, query, key, value, queries, keys))


def _unpacked(framework: Framework, name: str, operand: Any) -> list[Array]:
    """The (T, H, D) arrays in an operand: one for each letter of its name."""
    feats, packed = feats_of(operand), len(name) > 1
    framework.check_array(name, feats)
    framework.check_floating(f"Attention's {name}", feats)
    leading = ["T"] if isinstance(operand, VarLenBase) else ["B", "L"]
    if feats.ndim != len(leading) + packed + 2 or (packed and feats.shape[-3] != len(name)):
        axes = ", ".join([*leading, *([str(len(name))] if packed else []), "H", "D"])
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(feats.shape)}.")
    if len(leading) == 2:
        feats = feats.reshape((feats.shape[0] * feats.shape[1], *feats.shape[2:]))
    return list(framework.xp.moveaxis(feats, 1, 0)) if packed else [feats]


def _check_same_rows(key: Any, value: Any) -> None:
    if isinstance(key, VarLenBase) and isinstance(value, VarLenBase):
        key._aligned(value)
    elif type(key) is not type(value) or key.shape[:2] != value.shape[:2]:
        raise ValueError(
            f"k and v must be of one kind and hold the same rows, got {type_name(key)} of shape "
            f"{tuple(key.shape)} and {type_name(value)} of shape {tuple(value.shape)}."
        )


def _groups(operand: Any) -> Groups:
    if isinstance(operand, VarLenBase):
        return sample_groups(operand._samples)
    return Groups(np.full(operand.shape[0], operand.shape[1], np.int64))


def _windows(name: str, x: Any, size: Any, shift: Any) -> Groups:
    if not isinstance(x, SparseBase):
        raise TypeError(f"Windows need coords, so {name} must be sparse; got {type_name(x)}.")
    sites = x._sites
    shift = checked_sizes("shift_window", 0 if shift is None else shift, sites.axes, INT32_MIN)
    size = checked_sizes("window_size", size, sites.axes)
    report_windows(x, size, shift)
    return window_groups(sites, size, shift)


def _attend(
    framework: Framework, query: Array, key: Array, value: Array, queries: Groups, keys: Groups
) -> Array:
    xp = framework.xp
    framework.check_same_device("The keys' array", key, "the queries'", query)
    if key.shape[1:] != query.shape[1:] or value.shape[1] != query.shape[1]:
        raise ValueError(
            "Queries, keys and values need the same heads, and the first two the same depth; got "
            f"(H, D) = {', '.join(str(tuple(each.shape[1:])) for each in (query, key, value))}."
        )
    plan, row_shape = plan_attention(queries, keys), tuple(value.shape[1:])
    if not plan.batches:
        # Sums over nothing keep the operands in the graph, so their gradients are zeros, not None.
        nothing = query[:0].sum() + key[:0].sum() + value[:0].sum()
        probe = framework.zeros((1, 1, 1, 8), value)  # Shows the dtype that autocast would give.
        dtype = framework.attend([(probe, probe, probe, None)])[0].dtype
        zeros = framework.zeros((query.shape[0], *row_shape), value)
        return framework.astype(zeros + nothing, dtype)

    def on_device(name: str, array: Any) -> Array:
        return None if array is None else cached_array(framework, plan, name, query, lambda: array)

    def batched(feats: Array, rows: Array | None, lengths: list[int]) -> list[Array]:
        feats = feats if rows is None else framework.take(feats, rows)
        shapes = [
            (batch.groups, length) for batch, length in zip(plan.batches, lengths, strict=True)
        ]
        parts = framework.split(feats, [groups * length for groups, length in shapes])
        return [
            part.reshape((*shape, *feats.shape[1:])).swapaxes(1, 2)
            for part, shape in zip(parts, shapes, strict=True)
        ]

    key_rows, key_lengths = on_device("keys", plan.key_rows), [b.key_length for b in plan.batches]
    operands = zip(
        batched(
            query, on_device("queries", plan.query_rows), [b.query_length for b in plan.batches]
        ),
        batched(key, key_rows, key_lengths),
        batched(value, key_rows, key_lengths),
        (on_device(f"mask {number}", batch.key_mask) for number, batch in enumerate(plan.batches)),
        strict=True,
    )
    outs = [
        out.swapaxes(1, 2).reshape((-1, *row_shape)) for out in framework.attend(list(operands))
    ]
    if plan.slot_of_query is None:
        return outs[0] if len(outs) == 1 else xp.concatenate(outs)
    slots = xp.concatenate([*outs, framework.zeros((1, *row_shape), outs[0])])
    return framework.take(slots, on_device("slots", plan.slot_of_query))


def rms_normalise(framework: Framework, x: Any, gamma: Array) -> Any:
    """`x / max(|x|, 1e-12) * gamma * sqrt(D)` along the last axis, in float32 at least."""
    feats = feats_of(x)
    framework.check_array("x", feats)
    framework.check_floating("This layer", feats)
    if tuple(feats.shape[-2:]) != tuple(gamma.shape):
        raise ValueError(f"x must end in (H, D) = {tuple(gamma.shape)}, got {tuple(feats.shape)}.")
    values = framework.widened(feats)
    squares = framework.xp.sum(values * values, axis=-1, keepdims=True)
    unit = values * framework.xp.rsqrt(framework.xp.clip(squares, 1e-24, None))
    scale = framework.widened(gamma) * gamma.shape[1] ** 0.5
    return like(x, framework.astype(unit * framework.shared(scale, unit), feats.dtype))


@untraced
def rotate(
    framework: Framework, x: Any, head_dim: int, axes: int, frequencies: tuple[float, float]
) -> Any:
    """Rotary embedding: each adjacent channel pair turns by a coordinate times a frequency."""
    if not isinstance(x, SparseBase):
        raise TypeError(f"Rotary embedding needs coords, so a sparse tensor; got {type_name(x)}.")
    x._check_channels(-1, head_dim)
    framework.check_floating("This layer", x.feats)
    feats, sites = x.feats, x._sites
    # TRELLIS lets a 3D tensor turn by its leading axes alone.
    if axes != sites.axes and not axes < sites.axes == 3:
        raise ValueError(
            f"This rotary embedding is {axes}D, but the tensor is {sites.axes}D. "
            f"Use a SparseRotaryPositionEmbedder with dim={sites.axes}; in an attention layer, "
            "assign it to `rope`."
        )
    ops, xp, precision = sites.ops, framework.xp, "float64" if feats.itemsize == 8 else "float32"

    def build() -> Any:
        count, (first, base) = head_dim // 2 // axes, frequencies
        rates = first / base ** (np.arange(count) / max(count, 1))
        # In float32, the angle of a coordinate in the millions is off by a good part of a turn.
        cells = ops.astype(sites.coords[:, 1 : 1 + axes], "float64")
        angles = ops.full((len(sites), head_dim // 2), 0, "float64")
        turning = cells[:, :, None] * ops.adopt(rates)
        angles[:, : axes * count] = turning.reshape(len(sites), axes * count)
        return ops.xp.stack([ops.astype(f(angles), precision) for f in (ops.xp.cos, ops.xp.sin)])

    name = f"rotary {head_dim, axes, frequencies, precision}"
    phases = cached_array(framework, sites, name, feats, build)
    cos, sin = phases.reshape((2, len(sites), *(1,) * (feats.ndim - 2), head_dim // 2))
    pairs = framework.widened(feats).reshape((*feats.shape[:-1], head_dim // 2, 2))
    even, odd = xp.moveaxis(pairs, -1, 0)
    turned = xp.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return x.replace(framework.astype(turned.reshape(feats.shape), feats.dtype))
