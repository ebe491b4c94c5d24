"""Attention in float64, over a mask of all pairs of rows. Shares no code with the product."""

import numpy as np
import torch

from .formulas import Formula


def window_numbers(sites, size, shift):
    """Each row's place among the sorted non-empty windows, and each window's sample."""
    cells = list(map(tuple, ((sites.coords + np.array([0, *shift])) // (1, *size)).tolist()))
    windows = sorted(set(cells))
    return np.array([windows.index(cell) for cell in cells], int), [w[0] for w in windows]


def _logits(q, k):
    return torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5


def _shares(q, k, mask):
    """(H, queries, keys), with zeros for a query that has no keys."""
    has_keys = mask.any(-1, keepdim=True)
    return _logits(q, k).masked_fill(~mask & has_keys, -torch.inf).softmax(2) * has_keys


def _mixed(shares, v):
    return torch.einsum("hij,jhd->ihd", shares, v).flatten(1)


def attention(mask, heads, dtype):
    """Of (keys, H * D) values, (queries, H, D) queries and (keys, H, D) keys."""
    mask, limits = torch.from_numpy(mask), torch.finfo(getattr(torch, dtype))
    # A logit's error is relative to its terms, which half precision adds in float32.
    sensitivity = min(1, 2**-19 / limits.eps)

    def exact(v, q, k):
        return _mixed(_shares(q, k, mask), v.unflatten(1, (heads, -1)))

    def bound(v, q, k):
        shares, sizes = _shares(q, k, mask), _logits(q.abs(), k.abs())

        def with_mean(logits):
            return logits + (shares * logits).sum(2, keepdim=True)

        weights = shares * (1 + sensitivity * with_mean(sizes)) + limits.smallest_normal * mask

        def terms(v, q, k):
            slopes = with_mean(_logits(q, k) - sizes)  # Zeros, there for their gradients.
            return _mixed(weights * (1 + slopes), v.unflatten(1, (heads, -1)))

        return terms

    return Formula(exact, bound, rounds_once=False, is_curved=True)


def _turned(feats, cos, sin):
    even, odd = feats[..., 0::2], feats[..., 1::2]
    return torch.stack([even * cos + odd * sin[0], even * sin[1] + odd * cos], -1).flatten(2)


def _phases(coords, depth, axes, frequencies):
    count, angles = depth // 2 // axes, np.zeros((len(coords), 1, depth // 2))
    for axis, j in np.ndindex(axes, count):
        rate = frequencies[0] / frequencies[1] ** (j / count)
        angles[:, 0, axis * count + j] = coords[:, 1 + axis] * rate
    cos, sin = torch.from_numpy(np.cos(angles)), torch.from_numpy(np.sin(angles))
    return cos, torch.stack([-sin, sin])


def rotation(coords, depth, axes, frequencies):
    cos, sin = _phases(coords, depth, axes, frequencies)

    def turn(cos, sin):
        return lambda feats: _turned(feats.unflatten(1, (-1, depth)), cos, sin).flatten(1)

    return Formula(turn(cos, sin), lambda _: turn(cos.abs(), sin.abs()), rounds_once=False)


def block(masks, coords, frequencies, has_rms_norm, order):
    """A transformer block without biases. `masks` is (H, N, N), and `order` moves the heads."""
    masks = torch.from_numpy(masks)

    def normalised(x):
        centred = x - x.mean(1, keepdim=True)
        return centred / (centred.square().mean(1, keepdim=True) + 1e-6).sqrt()

    def exact(x, to_qkv, to_out, widen, narrow):
        q, k, v = (normalised(x) @ to_qkv.T).unflatten(1, (3, len(masks), -1)).unbind(1)
        if has_rms_norm:
            q, k = (each / each.square().mean(2, keepdim=True).sqrt() for each in (q, k))
        if frequencies:
            phases = _phases(coords, q.shape[2], 3, frequencies)
            q, k = _turned(q, *phases), _turned(k, *phases)
        x = x + _mixed(_shares(q, k, masks)[order], v[:, order]) @ to_out.T
        h = normalised(x) @ widen.T
        h = h * (1 + torch.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2
        return x + h @ narrow.T

    def bound(x, *_):
        # Every operand reaches every result. That is coarse, so a block runs only in float64.
        return lambda *sizes: sum(size.sum() for size in sizes).expand(x.shape)

    return Formula(exact, bound, rounds_once=False, is_curved=True)
