"""The stored form of site sets: plain values and framework arrays, and no class of ours."""

from fractions import Fraction
from typing import Any

from .._core.checks import (
    check_batch_size,
    check_choice,
    check_same_axes,
    checked_int,
    checked_sizes,
)
from .._core.framework import Array, Framework
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.merges import merge_if_repeated
from .._geometry.site_rules import RULES, SiteRule, Spreading
from .._geometry.sites import Link, SiteSet
from .coordinates import check_coords, int32_coords

FORMAT = 1
# A set holds its parent's record, and pickle and JSON recurse over that. After this many, the
# parent is named by _EARLIER, and stands last in the outermost record's list of that name.
# That list is all that the long format adds, so other tensors stay readable by the first release.
_LONG_FORMAT = 2
_MOST_NESTED, _EARLIER = 64, "earlier"
# Sites that are not 3D, or a link with one of the options below, which earlier readers would miss.
_WIDE_FORMAT = 3
_RULE_OPTIONS = frozenset({"is_cross", "output_padding"})
_WINDOW = ("kernel", "stride", "padding", "dilation")

Scale = tuple[Fraction, ...]


def format_of(stored_sites: dict[str, Any]) -> int:
    links = (record["link"] or {} for record in _records(stored_sites))
    if stored_sites["coords"].shape[1] != 4 or any(_RULE_OPTIONS & link.keys() for link in links):
        return _WIDE_FORMAT
    return _LONG_FORMAT if _EARLIER in stored_sites else FORMAT


def check_format(state: dict[str, Any]) -> None:
    if state.get("format") not in (FORMAT, _LONG_FORMAT, _WIDE_FORMAT):
        raise ValueError(
            f"This tensor was stored in format {state.get('format')!r}, and this version reads "
            f"formats {FORMAT} to {_WIDE_FORMAT}. Upgrade sparse3d-conv."
        )


def store_scale(scale: Any) -> list[str]:
    return [str(factor) for factor in scale]


def load_scale(stored: list[str]) -> Scale:
    try:
        return tuple(Fraction(factor) for factor in stored)
    except ArithmeticError as error:
        raise ValueError(f"The stored scale must hold finite numbers, got {stored}.") from error


def store_sites(
    framework: Framework, sites: SiteSet, like: Array, trusted: bool = False
) -> dict[str, Any]:
    """A set with its ancestors and user entries. Maps are left out and rebuilt when needed.

    Unless `trusted`, each array has a checksum.
    """
    record: Any = None
    earlier, arrays = [], {}
    for depth, each in enumerate(sites.lineage()):
        if depth and depth % _MOST_NESTED == 0:
            earlier.append(record)
            record = _EARLIER
        if id(each.coords) not in arrays:  # Ancestors on the same sites share one array.
            stored = {"coords": framework.storable(each.ops.copy(each.coords), like)}
            arrays[id(each.coords)] = stored if trusted else stored | {"checksum": _checksum(each)}
        record = arrays[id(each.coords)] | _record(each, record)
    return record | {_EARLIER: earlier} if earlier else record


def _record(sites: SiteSet, parent: Any) -> dict[str, Any]:
    link = sites.link
    return {
        "batch_size": sites.batch_size,
        "extent": sites.extent,
        "user_entries": [
            (store_scale(scale), entries)
            for scale, entries in sites.user_entries.items()
            if entries
        ],
        "link": link
        and {"parent": parent, **_stored_rule(link.rule), "indice_key": link.indice_key},
    }


def _stored_rule(rule: SiteRule) -> dict[str, Any]:
    stored: dict[str, Any] = {
        "rule": next(name for name, kind in RULES.items() if type(rule) is kind),
        "window": {name: getattr(rule.geometry, name) for name in _WINDOW},
    }
    if rule.geometry.is_cross:
        stored["is_cross"] = True
    if isinstance(rule, Spreading) and rule.output_padding:
        stored["output_padding"] = rule.output_padding
    return stored


def _loaded_rule(link: dict[str, Any], axes: int) -> SiteRule:
    check_choice("The stored rule", link["rule"], tuple(RULES))
    kernel, stride, padding, dilation = (link["window"][name] for name in _WINDOW)
    kernel = checked_sizes("The stored kernel_size", kernel, axes)
    geometry = KernelGeometry.strided(kernel, stride, padding, dilation, bool(link.get("is_cross")))
    if link["rule"] == "spreading" and "output_padding" in link:
        added = checked_sizes("The stored output_padding", link["output_padding"], axes, 0)
        return Spreading(geometry, added)
    return RULES[link["rule"]](geometry)


def load_sites(framework: Framework, stored: dict[str, Any], trusted: bool = False) -> SiteSet:
    """Unless `trusted`, each link must lead to the stored sites: kernels index by it unchecked."""
    sites: Any = None
    arrays: dict[int, SiteSet] = {}
    for record in _records(stored):
        if id(record["coords"]) not in arrays:
            arrays[id(record["coords"])] = _loaded_coords(framework, record)
        sites = _loaded(record, arrays[id(record["coords"])], sites)
        if sites.link is not None and not trusted:
            _adopt_checked_child(sites, sites.link)
    return sites


def _records(stored: dict[str, Any]) -> list[dict[str, Any]]:
    """Each set's record, earliest first."""
    record, records, earlier = stored, {id(stored): stored}, list(stored.get(_EARLIER, ()))
    while (link := record["link"]) is not None:
        record = earlier.pop() if link["parent"] == _EARLIER and earlier else link["parent"]
        if not isinstance(record, dict) or id(record) in records:
            raise ValueError("A stored link leads to no earlier sites. Copy or save it again.")
        records[id(record)] = record
    return list(records.values())[::-1]


def _loaded_coords(framework: Framework, record: dict[str, Any]) -> SiteSet:
    coords = record["coords"]
    check_coords(framework, coords)
    ops = framework.plan_ops(coords)
    sites = SiteSet(ops, ops.copy(framework.to_plan(int32_coords(framework, coords))))
    if "checksum" in record and record["checksum"] != _checksum(sites):
        raise ValueError(
            "The stored coordinates are damaged, or were not read yet, as in torch.save's legacy "
            "format. Copy the file again, or save it in the default format."
        )
    return sites


def _loaded(record: dict[str, Any], rows: SiteSet, parent: SiteSet) -> SiteSet:
    link, extent = record["link"], record["extent"]
    batch_size = checked_int("The stored batch size", record["batch_size"], 0, 2**63)
    check_batch_size(batch_size)
    if extent is not None:
        extent = checked_sizes("The stored spatial_shape", extent, rows.axes, 0, 2**63)
    if link is not None:
        check_same_axes("A stored link", [parent.axes, rows.axes])
        link = Link(parent, _loaded_rule(link, rows.axes), link["indice_key"])
    sites = SiteSet(rows.ops, rows.coords, batch_size, extent, link)
    sites.user_entries = {load_scale(scale): entries for scale, entries in record["user_entries"]}
    return sites


def _checksum(sites: SiteSet) -> int:
    return int(sites.ops.astype(sites.coords, "int64").sum())


def _adopt_checked_child(sites: SiteSet, link: Link) -> None:
    parent = link.parent
    if merge := merge_if_repeated(parent):
        parent = merge.sites.variant(parent.extent, None)
    child = parent.child(link.rule)
    if sites.ops != child.ops or not sites.same_sites(child):
        raise ValueError(
            "The stored sites are not the ones that the stored layer makes from its input's, so "
            "the tensor is damaged. Copy or save it again."
        )
    sites.coords, sites.cache = child.coords, child.cache
