"""`apply_in_tiles`, for both frameworks."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from .._core.checks import checked_int, checked_sizes
from .._core.plan_ops import HOST
from .._core.tracing import untraced
from .._tensors.sparse import SparseBase
from .joining import Share, join, shares_of
from .outputs import map_leaves
from .pieces import Piece, plan_pieces
from .reach import Reach
from .recording import refusal
from .runner import Ranks, Runner
from .scene import Scene
from .trial import Trial


@untraced
def apply_in_tiles(
    x: SparseBase, runner: Runner, max_voxels: int, halo: Any, progress: bool, ranks: Ranks | None
) -> Any:
    max_voxels = checked_int("max_voxels", max_voxels, 1, 2**63)
    if halo is not None:
        halo = checked_sizes("halo", halo, x._sites.axes, minimum=0)
    runner.check_eval(runner.model)
    scene = Scene(runner, x, is_exact=halo is None)
    if ranks is not None and len(set(ranks.gather((_fingerprint(scene), max_voxels, halo)))) > 1:
        raise ValueError(
            "Ranks share the pieces of one scene, but they have different x, max_voxels or halo. "
            "Pass distributed=False to run a scene of its own on each."
        )
    if len(scene.coords) == 0:
        with runner.guarding_statistics():
            return runner(x)

    trial = Trial(scene, max_voxels)
    reach = Reach(trial.call.recording.steps, trial.call.grids, halo)
    if scene.is_exact:
        trial.check_locality(reach)
    keeps_rows = all(output.inputs is not None for output in trial.call.outputs)
    pieces = plan_pieces(scene.columns.T, reach, max_voxels, keeps_rows)

    by_output: list[list[Share]] = [[] for _ in trial.call.outputs]
    is_shown = progress and (ranks is None or ranks.rank == 0)
    results = _run_pieces(scene, trial, pieces, ranks)
    for shares in tqdm(results, total=len(pieces), unit="piece", disable=not is_shown):
        for kept, share in zip(by_output, shares, strict=True):
            kept.append(share)
    joined = (join(scene, trial, number, shares) for number, shares in enumerate(by_output))
    return map_leaves(lambda _: next(joined), trial.call.result)


def _run_piece(scene: Scene, trial: Trial, piece: Piece) -> list[Share]:
    call = scene.call(piece.rows)
    if call.grids != trial.call.grids:
        raise refusal("The model", "returns other outputs for some pieces than for others")
    if scene.is_exact:
        call.recording.check_same_path(trial.call.recording)
    return shares_of(scene, call, piece.core)


def _run_pieces(
    scene: Scene, trial: Trial, pieces: Sequence[Piece], ranks: Ranks | None
) -> Iterator[list[Share]]:
    """Every piece's result, on every rank."""
    if ranks is None:
        yield from (_run_piece(scene, trial, piece) for piece in pieces)
        return
    # Ranks wait for each other after each round, so a round's pieces should be alike.
    pieces = sorted(pieces, key=lambda piece: -len(piece.rows))
    for start in range(0, len(pieces), ranks.count):
        own = pieces[start + ranks.rank : start + ranks.rank + 1]
        try:
            results = [_run_piece(scene, trial, piece) for piece in own]
        except Exception as error:  # The other ranks would wait for ever.
            ranks.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, theirs in enumerate(ranks.gather(results)):
            if isinstance(theirs, str):
                raise RuntimeError(f"Rank {rank} failed on its piece, with {theirs}")
            yield from theirs


def _fingerprint(scene: Scene) -> tuple[Any, ...]:
    framework, feats = scene.framework, scene.x.feats
    some = framework.widened(framework.detached(feats)[:: len(scene.coords) // 4096 + 1])
    arrays = scene.coords, HOST.adopt(framework.to_plan(some))
    return tuple(feats.shape), *(zlib.crc32(np.ascontiguousarray(each).data) for each in arrays)
