"""The stored form of site sets: plain values and framework arrays, and no class of ours."""

import dataclasses
from fractions import Fraction
from typing import Any

from .._core.framework import Array, Framework
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.site_rules import RULES
from .._geometry.sites import Link, SiteSet
from .coordinates import check_coords, int32_coords

FORMAT = 1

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
    link = sites.link
    return {
        "coords": framework.storable(sites.ops.copy(sites.coords), like),
        "batch_size": sites.batch_size,
        "extent": sites.extent,
        "user_entries": [
            (store_scale(scale), entries)
            for scale, entries in sites.user_entries.items()
            if entries
        ],
        "link": link
        and {
            "parent": store_sites(framework, link.parent, like),
            "rule": next(name for name, rule in RULES.items() if type(link.rule) is rule),
            "window": dataclasses.asdict(link.rule.geometry),
            "indice_key": link.indice_key,
        },
    }


def load_sites(framework: Framework, stored: dict[str, Any]) -> SiteSet:
    coords, link = stored["coords"], stored["link"]
    check_coords(framework, coords)
    if link is not None:
        rule = RULES[link["rule"]](KernelGeometry(**link["window"]))
        link = Link(load_sites(framework, link["parent"]), rule, link["indice_key"])
    ops = framework.plan_ops(coords)
    private = ops.copy(framework.to_plan(int32_coords(framework, coords)))
    sites = SiteSet(ops, private, stored["batch_size"], stored["extent"], link)
    sites.user_entries = {load_scale(scale): entries for scale, entries in stored["user_entries"]}
    return sites
