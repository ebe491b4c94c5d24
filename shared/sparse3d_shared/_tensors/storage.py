"""The stored form of site sets: plain values and framework arrays, and no class of ours."""

import dataclasses
from fractions import Fraction
from typing import Any

from .._core.checks import check_batch_size, checked_int, checked_triple
from .._core.framework import Array, Framework
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.keys import Box
from .._geometry.site_rules import RULES
from .._geometry.sites import Link, SiteSet
from .coordinates import check_coords, int32_coords

FORMAT = 1
# A set holds its parent's record, and pickle and JSON recurse over that. After this many, the
# parent is named by _EARLIER, and stands last in the outermost record's list of that name.
_MOST_NESTED, _EARLIER = 64, "earlier"

Scale = tuple[Fraction, ...]


def check_format(state: dict[str, Any]) -> None:
    if state.get("format") != FORMAT:
        raise ValueError(
            f"This tensor was stored in format {state.get('format')!r}, and this version reads "
            f"format {FORMAT}. Upgrade sparse3d-conv."
        )


def store_scale(scale: Any) -> list[str]:
    return [str(factor) for factor in scale]


def load_scale(stored: list[str]) -> Scale:
    return tuple(Fraction(factor) for factor in stored)


def store_sites(framework: Framework, sites: SiteSet, like: Array) -> dict[str, Any]:
    """A set with its ancestors and user entries. Maps are left out and rebuilt when needed."""
    record: Any = None
    earlier, arrays = [], {}
    for depth, each in enumerate(sites.lineage()):
        if depth and depth % _MOST_NESTED == 0:
            earlier.append(record)
            record = _EARLIER
        if id(each.coords) not in arrays:  # Ancestors on the same sites share one array.
            arrays[id(each.coords)] = framework.storable(each.ops.copy(each.coords), like)
        record = _record(each, arrays[id(each.coords)], record)
    return record | {_EARLIER: earlier} if earlier else record


def _record(sites: SiteSet, coords: Array, parent: Any) -> dict[str, Any]:
    link = sites.link
    return {
        "coords": coords,
        "checksum": _checksum(sites),
        "batch_size": sites.batch_size,
        "extent": sites.extent,
        "user_entries": [
            (store_scale(scale), entries)
            for scale, entries in sites.user_entries.items()
            if entries
        ],
        "link": link
        and {
            "parent": parent,
            "rule": next(name for name, rule in RULES.items() if type(link.rule) is rule),
            "window": dataclasses.asdict(link.rule.geometry),
            "indice_key": link.indice_key,
        },
    }


def load_sites(framework: Framework, stored: dict[str, Any], trusted: bool = False) -> SiteSet:
    """Unless `trusted`, each link must lead to the stored sites: kernels index by it unchecked."""
    records, earlier = [stored], list(stored.get(_EARLIER, ()))
    while (link := records[-1]["link"]) is not None:
        records.append(earlier.pop() if link["parent"] == _EARLIER else link["parent"])
    sites: Any = None
    for record in reversed(records):
        sites = _loaded(framework, record, sites)
        if sites.link is not None and not trusted:
            _adopt_checked_child(sites, sites.link)
    return sites


def _loaded(framework: Framework, record: dict[str, Any], parent: SiteSet) -> SiteSet:
    coords, link, extent = record["coords"], record["link"], record["extent"]
    check_coords(framework, coords)
    batch_size = checked_int("The stored batch size", record["batch_size"], 0, 2**63)
    check_batch_size(batch_size)
    if extent is not None:
        extent = checked_triple("The stored spatial_shape", extent, 0, 2**63)
    if link is not None:
        sizes = (link["window"][name] for name in ("kernel", "stride", "padding", "dilation"))
        link = Link(parent, RULES[link["rule"]](KernelGeometry.strided(*sizes)), link["indice_key"])
    ops = framework.plan_ops(coords)
    private = ops.copy(framework.to_plan(int32_coords(framework, coords)))
    sites = SiteSet(ops, private, batch_size, extent, link)
    if "checksum" in record and record["checksum"] != _checksum(sites):
        raise ValueError(
            "The stored coordinates are damaged, or were not read yet, as in torch.save's legacy "
            "format. Copy the file again, or save it in the default format."
        )
    sites.user_entries = {load_scale(scale): entries for scale, entries in record["user_entries"]}
    return sites


def _checksum(sites: SiteSet) -> int:
    return int(sites.ops.astype(sites.coords, "int64").sum())


def _adopt_checked_child(sites: SiteSet, link: Link) -> None:
    child = _without_duplicates(link.parent).child(link.rule)
    if sites.ops != child.ops or not sites.same_sites(child):
        raise ValueError(
            "The stored sites are not the ones that the stored layer makes from its input's, so "
            "the tensor is damaged. Copy or save it again."
        )
    sites.coords, sites.cache = child.coords, child.cache


def _without_duplicates(sites: SiteSet) -> SiteSet:
    """An adapter's layer may have merged its input's duplicates. Native layers refuse them."""
    ops, (lows, highs) = sites.ops, sites.bounds()
    try:
        sites.index  # noqa: B018
    except ValueError:
        box = Box.spanning(sites.batch_size, lows[1:], highs[1:])
        coords = box.coords(ops, ops.distinct_keys(box.keys(ops, sites.coords)))
        return SiteSet(ops, coords, sites.batch_size, sites.extent)
    return sites
