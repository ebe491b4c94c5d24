"""One output of the whole scene, from the rows that each piece owns."""

from typing import Any, NamedTuple

import numpy as np

from .._core.checks import Sizes
from .._core.plan_ops import HOST, inverse_permutation
from .._geometry.sites import SiteSet
from .._tensors.sparse import SparseBase
from .outputs import Rows, agree, ascends, leaves_of, ranks_in
from .reach import Region, inside, on_grid
from .recording import Order, refusal
from .scene import Call, Scene
from .trial import BEYOND_REACH, Trial


class Share(NamedTuple):
    """What one piece gives to one output."""

    owned: Rows
    seam: Rows  # Rows that a neighbour owns, and that both should have right.
    extent: Sizes | None


def shares_of(scene: Scene, call: Call, core: Region) -> list[Share]:
    shares = []
    for leaf, rows, grid in zip(leaves_of(call.result), call.outputs, call.grids, strict=True):
        is_owned = inside(rows.coords, on_grid(core, grid))
        is_seam = inside(rows.coords, on_grid(core, grid, with_seam=scene.is_exact)) & ~is_owned
        owned, seam = (
            rows.taken(scene.framework, np.flatnonzero(mask)).mapped(scene.runner.settled)
            for mask in (is_owned, is_seam)
        )
        shares.append(Share(owned, seam, leaf._sites.extent if hasattr(leaf, "_sites") else None))
    return shares


def join(scene: Scene, trial: Trial, number: int, shares: list[Share]) -> Any:
    """The output of this number. It empties `shares`, to free their memory early."""
    framework, like = scene.framework, leaves_of(trial.call.result)[number]
    parts = [share.owned for share in shares]
    keeps_rows = all(each.inputs is not None for each in [trial.call.outputs[number], *parts])
    lengths, extents = [len(part.coords) for part in parts], [share.extent for share in shares]
    whole = _concatenated(scene, parts, keeps_rows)
    seams = _concatenated(scene, [share.seam for share in shares], keeps_rows)
    del parts, shares[:]

    if whole.inputs is not None:
        order = inverse_permutation(HOST, whole.inputs)
    else:
        order = _order_of_one_pass(scene, trial, number, whole.coords, lengths)
    owners = (
        whole if seams.inputs is None else whole.taken(framework, order[np.unique(seams.inputs)])
    )
    if not agree(framework, seams, owners, scene.is_coarse(trial.call)):
        raise refusal("The model", f"{BEYOND_REACH} (two pieces differ where they meet)")

    feats = scene.runner.settled(
        framework.take(whole.feats, framework.from_plan(order, whole.feats))
    )
    if not isinstance(like, SparseBase):
        return feats
    ops = framework.plan_ops(feats)
    extent = None if None in extents else tuple(np.max(np.array(extents), 0).tolist())
    if keeps_rows and (ops, extent) == (scene.sites.ops, scene.sites.extent):
        return like._on(feats, scene.sites)
    coords = ops.adopt(whole.coords.take(order, 0))
    return like._on(feats, SiteSet(ops, coords, scene.sites.batch_size, extent))


def _concatenated(scene: Scene, parts: list[Rows], keeps_rows: bool) -> Rows:
    if len({tuple(part.feats.shape[1:]) for part in parts}) > 1:
        raise ValueError(
            "The model gives pieces different numbers of channels, so they cannot be joined."
        )
    feats = scene.runner.settled(scene.framework.xp.concatenate([part.feats for part in parts]))
    inputs: Any = [part.inputs for part in parts]
    coords = np.concatenate([part.coords for part in parts])
    return Rows(feats, coords, np.concatenate(inputs) if keeps_rows else None)


def _order_of_one_pass(
    scene: Scene, trial: Trial, number: int, coords: np.ndarray, lengths: list[int]
) -> np.ndarray:
    """By the first way of ordering rows that the trial and each piece bear out."""
    tried, inputs = trial.call.outputs[number].coords, scene.coords[trial.rows]
    for order in trial.call.recording.orders(trial.call.grids[number]):
        if ascends(ranks_in(order, tried, inputs), [len(tried)]):
            ranks = ranks_in(order, coords, scene.coords)
            if ranks is not None and ascends(ranks, lengths):
                return np.argsort(ranks, kind="stable")
    if scene.is_exact:
        raise refusal("The model", "orders its output's rows in a way of its own")
    return np.argsort(np.asarray(ranks_in(Order(is_sorted=True), coords, scene.coords)))
