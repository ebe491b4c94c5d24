"""Small calls of a model, which show its steps and test the array code between them.

Layers report what they read, but `x.feats.mean(0)` cannot. So a corner of the scene is run twice,
with different voxels beyond the reach that was reported, and must give the same result.
"""

import functools

import numpy as np

from .._core.framework import Array, Framework
from .._core.plan_ops import HOST
from .blame import passing_values
from .keys import site_keys
from .outputs import Rows, agree
from .reach import Grid, Reach, Region, inside, on_grid
from .recording import refusal
from .scene import Scene

# Prime, so that no width or batch size is likely to pass for a number of rows.
_TRIAL_ROWS = 1009
BEYOND_REACH = "reads voxels beyond the reach of its sparse layers"


class Trial:
    """Making one runs the model on the voxels nearest a corner of the fullest sample."""

    def __init__(self, scene: Scene, max_voxels: int) -> None:
        self._scene, self._most, coords = scene, max_voxels, scene.columns.T
        self._is_own = coords[:, 0] == np.bincount(coords[:, 0]).argmax()
        own = np.flatnonzero(self._is_own)
        # A few of the rows give the corner, and a box that holds enough of them all.
        count, some = min(_TRIAL_ROWS, max_voxels), coords[_spaced(own, 64 * _TRIAL_ROWS)]
        corner = some[some.sum(1).argmin()].astype(np.int64)
        radius = int(np.sort(abs(some - corner).max(1))[:count][-1])
        box = tuple((cell - radius, cell + radius) for cell in corner.tolist())
        close = np.flatnonzero(inside(coords, box) & self._is_own)
        distances = abs(coords[close] - corner).max(1)
        self._nearest = close[np.argsort(distances, kind="stable")[:count]]
        self.rows = self._unsorted(self._nearest)
        with scene.runner.guarding_statistics():
            self.call = scene.call(self.rows, is_first=True)

    def check_locality(self, reach: Reach) -> None:
        scene, coords = self._scene, self._scene.columns.T
        for count in (len(self._nearest) // 4 + 1, 1):
            core = tuple(zip(*HOST.column_bounds(coords[self._nearest[:count]]), strict=True))
            is_needed = inside(coords, reach.needed(core))
            if (self._is_own & ~is_needed).any():
                break
        near = self.rows[is_needed[self.rows]]
        room = min(self._most - len(near), _TRIAL_ROWS // 2)
        far = [
            _spaced(np.flatnonzero(side & ~is_needed), most)
            for side, most in ((self._is_own, room - room // 4), (~self._is_own, room // 4))
        ]
        rows = self._unsorted(np.concatenate([near, *far]))

        alter = functools.partial(self._extreme_where, ~is_needed[rows])
        second = scene.call(rows, alter)
        second.recording.check_same_path(self.call.recording)
        outputs = zip(self.call.outputs, second.outputs, second.grids, strict=False)
        if second.grids != self.call.grids or not all(self._agree(*each, core) for each in outputs):
            parts = scene.part(self.rows), scene.part(rows, alter)
            layers = zip(*(passing_values(scene.runner, part) for part in parts), strict=False)
            culprits = (
                name
                for (name, ours, grid), (other_name, theirs, other_grid) in layers
                if (name, grid) == (other_name, other_grid)
                and not self._agree(ours, theirs, grid, core)
            )
            action = f"{BEYOND_REACH}, as a mean over all rows does"
            raise refusal(next(culprits, "The model"), action)

    def _extreme_where(self, is_far: np.ndarray, feats: Array) -> Array:
        """The scene's greatest or least features sway any statistic, and are valid inputs."""
        framework, every = self._scene.framework, self._scene.x.feats
        if not framework.is_floating(feats):
            return feats
        is_least = is_far & (np.arange(len(is_far)) % 4 == 0)
        for mask, op in ((is_far, "max"), (is_least, "min")):
            mask = framework.from_plan(mask.reshape(-1, *(1,) * (feats.ndim - 1)), feats)
            feats = framework.xp.where(mask, _extreme(framework, op, every), feats)
        return feats

    def _unsorted(self, rows: np.ndarray) -> np.ndarray:
        """Descending within each sample, which tells a model that sorts from one that does not."""
        coords = self._scene.coords[rows]
        return rows[np.lexsort([-site_keys(coords)[0], coords[:, 0]])]

    def _agree(self, first: Rows, second: Rows, grid: Grid, core: Region) -> bool:
        framework, cells = self._scene.framework, on_grid(core, grid, with_seam=True)
        ours, theirs = (
            each.taken(framework, np.flatnonzero(inside(each.coords, cells)))
            for each in (first, second)
        )
        is_coarse = self._scene.is_coarse(self.call)
        return agree(framework, ours, theirs, is_coarse) and agree(
            framework, theirs, ours, is_coarse
        )


def _extreme(framework: Framework, op: str, feats: Array) -> Array:
    """Over the rows. Reducing a narrow array is several times slower than a wide one."""
    if whole := len(feats) // 256 * 256:
        wide = feats[:whole].reshape((whole // 256, 256, *feats.shape[1:]))
        feats = framework.xp.concatenate([framework.reduce(op, wide, (0,)), feats[whole:]])
    return framework.reduce(op, feats, (0,))


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    """At most so many, from the first to the last."""
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(np.int64)]
