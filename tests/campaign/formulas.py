"""Each step's features in float64, and how large its terms are. Shares no code with the product."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


class Formula(NamedTuple):
    """`exact(*operands)` gives a step's features.

    Rounding errors are proportional to the terms of a sum, which may cancel. `bound(*operands)`
    gives a function of the operands' absolute values, whose result and gradients add up those
    terms' sizes. None means `exact` itself, as for any sum of products.
    """

    exact: Callable
    bound: Callable | None = None
    rounds_once: bool = True  # Whether half precision is kept out of the steps in between.
    is_curved: bool = False  # Unless linear, or piecewise so, in each operand.


SAME = Formula(lambda feats: feats)
JOINED = Formula(lambda *feats: torch.hstack(feats))


def take(feats, rows):
    """The given rows, with zeros for -1."""
    return torch.cat([feats, feats.new_zeros(1, *feats.shape[1:])])[torch.as_tensor(rows)]


def picking(rows):
    return Formula(lambda feats: take(feats, rows))


def blend(rows, weights):
    """For each row of both arrays, the weighted sum of the rows that it names."""
    weights = torch.from_numpy(weights)[:, :, None]
    return Formula(lambda feats: (take(feats, rows) * weights).sum(1))


def convolution(table, rows, groups, scatters, inputs_first):
    """With `scatters`, the table has a row for each input, and names outputs."""

    def exact(feats, weight, bias=0):
        weight = weight.flatten(1, 3).unflatten(0, (groups, -1))
        weight = weight.transpose(1, 3) if inputs_first else weight
        feats = feats.unflatten(1, (groups, weight.shape[3]))
        if not scatters:
            return torch.einsum("nkgi,goki->ngo", take(feats, table), weight).flatten(1) + bias
        terms = torch.einsum("ngi,goki->nkgo", feats, weight).flatten(2).flatten(0, 1)
        targets = torch.as_tensor(table % (rows + 1)).flatten()
        return terms.new_zeros(rows + 1, terms.shape[1]).index_add(0, targets, terms)[:-1] + bias

    return Formula(exact)


def reduction(op, targets, sources, rows):
    """The "sum", "mean" or "max" of the sources paired with each target. Ties share evenly."""
    targets, sources = torch.as_tensor(targets), torch.as_tensor(sources)

    def total(terms):
        return terms.new_zeros(rows, terms.shape[1]).index_add(0, targets, terms)

    def linear(feats):
        terms = feats.detach()[sources]
        shares = torch.ones_like(terms)
        if op == "max":
            greatest = np.full((rows, terms.shape[1]), -np.inf)
            np.maximum.at(greatest, targets.numpy(), terms.numpy())
            shares = shares * (terms == torch.from_numpy(greatest)[targets])
        if op != "sum":
            shares = shares / total(shares)[targets]
        return lambda values: total(values[sources] * shares)

    return Formula(lambda feats: linear(feats)(feats), linear)


def normalisation(groups, eps):
    """`groups` numbers each feature, and those with one number share their statistics."""
    groups = torch.as_tensor(np.array(groups))
    counts = torch.bincount(groups.flatten())

    def rough_mean(values):
        sums = values.new_zeros(len(counts)).index_add(0, groups.flatten(), values.flatten())
        return sums[groups] / counts[groups]

    def mean(values):
        # Added one by one, half a million terms lose more digits than the product may.
        rough = rough_mean(values).detach()
        return rough + rough_mean(values - rough)

    def scale(feats):
        return (mean((feats - mean(feats)) ** 2) + eps) ** -0.5

    def bound(feats, *_):
        factor = scale(feats)
        size = (feats.abs() + mean(feats.abs())) * factor
        return lambda x, weight, bias: (
            (x + mean(x) + size * mean(size * x)) * factor * weight + bias
        )

    def exact(x, weight, bias):
        return (x - mean(x)) * scale(x) * weight + bias

    return Formula(exact, bound, rounds_once=False, is_curved=True)


def _gate(gate):
    return Formula(
        lambda x: x * gate(x), lambda _: lambda x: 2 * x, rounds_once=False, is_curved=True
    )


ACTIVATIONS = {
    "SparseReLU": Formula(lambda x: x * (x > 0), lambda _: lambda x: x),
    "SparseSiLU": _gate(lambda x: 1 / (1 + torch.exp(-x))),
    "SparseGELU": _gate(lambda x: (1 + torch.erf(x / 2**0.5)) / 2),
}
