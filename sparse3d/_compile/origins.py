"""What a graph knows of the sites that it makes: their links, batch size and scale.

A tensor that leaves the graph turns this into a site set and a scale when they are first needed.
"""

from fractions import Fraction
from typing import Any

import torch

from sparse3d_shared._core.checks import Sizes
from sparse3d_shared._geometry.site_rules import SiteRule
from sparse3d_shared._geometry.sites import Link, SiteSet
from sparse3d_shared._tensors.coordinates import Coordinates
from sparse3d_shared._tensors.storage import Scale

from .._arrays.framework import TORCH
from .._private import call_untraced
from . import site_operators
from .operators import snapshot
from .tracing import sites_of


class Root:
    """The coordinates that a graph was given, which have the batch size of all made from them."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.coordinates, self.snapshot = coordinates, snapshot(coordinates.traced_coords)

    def batch_size(self) -> int:
        given = self.coordinates
        if given.batch_size is not None:
            return given.batch_size
        return site_operators.samples(self.snapshot, given.axes, given.min_batch_size).shape[0]


class Origin:
    """How coordinates came from a root.

    Args:
        link: To the `Ancestor` that they were made from, if any.
        is_root: Whether they are the root's sites, with whatever link those have.
    """

    def __init__(self, root: Root, link: Link | None = None, is_root: bool = False) -> None:
        self.root, self.link, self.is_root = root, link, is_root

    def settle(self, coordinates: Coordinates) -> SiteSet | None:
        """Declare the batch size, and return the set that `coordinates` has unless edited since."""
        coordinates.batch_size = self.root.batch_size()
        if self.link is not None:
            parent: Any = self.link.parent
            sites = parent.sites().child(self.link.rule, self.link.indice_key)
        elif self.is_root:
            sites = self.root.coordinates.sites()
        else:
            return None
        if sites.batch_size != coordinates.batch_size:
            return None
        extent = coordinates.extent
        return sites if sites.extent == extent else sites.variant(extent, sites.link)


class Ancestor:
    """A layer's input sites, as they were then. It stands for the site set in a `Link`."""

    def __init__(self, coordinates: Coordinates) -> None:
        self.origin, self.axes = origin_of(coordinates), coordinates.axes
        self.link, self.extent = self.origin.link, coordinates.extent
        is_given = coordinates.origin is None
        self.snapshot = (
            self.origin.root.snapshot if is_given else snapshot(coordinates.traced_coords)
        )

    def restored(self) -> Coordinates:
        coords = site_operators.restore(self.snapshot, self.axes)
        return made_in_graph(coords, self.extent, self.origin)

    def sites(self) -> SiteSet:
        # The set that the graph used has the maps already.
        used, sites = sites_of(self.snapshot, self.axes), self.restored().sites()
        return sites.merged(used.variant(None, None)) if sites.same_sites(used) else sites


def origin_of(coordinates: Coordinates) -> Origin:
    origin = coordinates.origin
    return Origin(Root(coordinates), is_root=True) if origin is None else origin


def made_in_graph(coords: torch.Tensor, extent: Sizes | None, origin: Origin) -> Coordinates:
    coordinates = Coordinates(TORCH, coords, None, extent)
    coordinates.origin = origin
    return coordinates


def link_of(coordinates: Coordinates) -> Link | None:
    return None if coordinates.origin is None else coordinates.origin.link


def given_sites(coordinates: Coordinates) -> Coordinates | None:
    """The coordinates that the graph was given, if these are on their sites."""
    origin = coordinates.origin
    if origin is None:
        return coordinates
    return origin.root.coordinates if origin.is_root else None


def may_hide_link(coordinates: Coordinates) -> bool:
    """Whether the sites may have a link that was made before the graph began."""
    given = given_sites(coordinates)
    return given is not None and given._sites is not None and given._sites.link is not None


class PendingScale:
    """`base` times `over / under` on each axis. A compiler cannot follow fractions."""

    def __init__(self, base: Scale, over: list[int], under: list[int]) -> None:
        self.base, self.over, self.under = base, over, under

    def settled(self) -> Scale:
        return (
            call_untraced(self._product)
            if torch.compiler.is_dynamo_compiling()
            else self._product()
        )

    def _product(self) -> Scale:
        factors = zip(self.base, self.over, self.under, strict=True)
        return tuple(size * Fraction(over, under) for size, over, under in factors)


def rescaled(scale: Any, rule: SiteRule, undoes: bool) -> Any:
    """The scale after `rule`, or before it."""
    stride = rule.geometry.stride
    if not isinstance(scale, PendingScale):
        scale = PendingScale(scale, [1] * len(stride), [1] * len(stride))
    over, under = scale.over, scale.under
    if rule.refines == undoes:
        over = [size * step for size, step in zip(over, stride, strict=True)]
    else:
        under = [size * step for size, step in zip(under, stride, strict=True)]
    return scale.base if over == under else PendingScale(scale.base, over, under)
