"""spconv's sites and pairs, row by row. Shares no code with the product."""

import itertools
from collections import defaultdict

import numpy as np
import torch

from .formulas import Formula
from .sites import UNIT, Sites, child


def output_sites(sites, geometry, transposes):
    if not transposes:
        made = child(sites, "covering", geometry)
        return Sites(made.coords, made.batch_size, made.extent)
    coords = child(Sites(sites.coords, sites.batch_size), "transposed", geometry).coords
    # spconv leaves dilation out of this shape.
    extent = child(sites, "transposed", geometry._replace(dilation=UNIT)).extent
    inside = ((coords[:, 1:] >= 0) & (coords[:, 1:] < extent)).all(1)
    return Sites(coords[inside], sites.batch_size, extent)


def pairs(inputs, outputs, geometry, transposes):
    """The output rows, input rows and taps. Every row of a repeated site takes part."""
    readers, read = (inputs, outputs) if transposes else (outputs, inputs)
    rows, found = defaultdict(list), []
    for row, site in enumerate(read.coords.tolist()):
        rows[tuple(site)].append(row)
    for tap, offset in enumerate(itertools.product(*map(range, geometry.kernel))):
        shift = np.multiply(offset, geometry.dilation) - geometry.padding
        cells = readers.coords * (1, *geometry.stride) + (0, *shift)
        found += [(i, j, tap) for i, cell in enumerate(cells.tolist()) for j in rows[tuple(cell)]]
    reader, source, taps = np.array(found, np.int64).reshape(-1, 3).T
    return (source, reader, taps) if transposes else (reader, source, taps)


def submanifold_pairs(sites, geometry):
    """Each row has its own centre tap.

    Each row finds the first row at the sites of its later taps, and the earlier taps are those
    pairs reversed.
    """
    geometry = geometry._replace(stride=UNIT, padding=None).padded("covering")
    targets, sources, taps = pairs(sites, sites, geometry, False)
    is_first = np.zeros(len(sites), bool)
    is_first[np.unique(sites.coords, axis=0, return_index=True)[1]] = True
    centre = geometry.taps // 2
    kept = np.select(
        [taps < centre, taps > centre], [is_first[targets], is_first[sources]], targets == sources
    )
    return targets[kept], sources[kept], taps[kept]


def maximum(targets, sources, rows):
    """Each of the rows that tie gets the whole gradient."""

    def linear(feats):
        feats = feats.detach()
        greatest = feats.new_zeros(rows, feats.shape[1])
        at = torch.tensor(targets)[:, None].expand(-1, feats.shape[1])
        greatest.scatter_reduce_(0, at, feats[sources], "amax", include_self=False)
        ties = feats[sources] == greatest[targets]

        return greatest, lambda x: torch.zeros_like(greatest).scatter_add(0, at, x[sources] * ties)

    def exact(feats):
        greatest, total = linear(feats)
        return greatest + total(feats - feats.detach())

    return Formula(exact, lambda feats: linear(feats)[1])


def convolution(targets, sources, taps, rows, is_pointwise):
    targets, sources, taps = (torch.tensor(each) for each in (targets, sources, taps))

    def exact(feats, weight, bias=0):
        weight = weight.flatten(1, -2)
        if is_pointwise:  # spconv reads the same memory as (C_in, C_out).
            weight = weight.reshape(weight.shape[::-1]).transpose(0, 2)
        terms = torch.einsum("ni,oki->nko", feats, weight)[sources, taps]
        return terms.new_zeros(rows, len(weight)).index_add(0, targets, terms) + bias

    return Formula(exact)
