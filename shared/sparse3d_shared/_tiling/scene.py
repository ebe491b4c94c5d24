"""A scene, and calls of a model on some of its rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.framework import Array
from .._core.plan_ops import HOST
from .._geometry.sites import SiteSet
from .._tensors.sparse import SparseBase
from .outputs import Rows, leaves_of, read_output
from .reach import Grid
from .recording import Recording
from .runner import Runner


class Call(NamedTuple):
    result: Any
    outputs: list[Rows]
    grids: list[Grid]
    recording: Recording


class Scene:
    def __init__(self, runner: Runner, x: SparseBase, is_exact: bool) -> None:
        self.runner, self.x, self.is_exact = runner, x, is_exact
        self.framework, self.sites = x._framework, x._sites
        self.sites.bounds()  # An error should name the scene's row, and not a piece's.
        self.coords: np.ndarray = HOST.adopt(self.sites.coords)
        self.columns = np.ascontiguousarray(self.coords.T)  # Several times faster to scan.

    def part(self, rows: np.ndarray, alter: Callable[[Array], Array] | None = None) -> SparseBase:
        """These rows, where they are: moving them would upset strides, extents and embeddings."""
        framework, sites, feats = self.framework, self.sites, self.x.feats
        feats = framework.take(framework.detached(feats), framework.from_plan(rows, feats))
        coords = sites.ops.adopt(self.coords.take(rows, 0))
        part = SiteSet(sites.ops, coords, sites.batch_size, sites.extent)
        return self.x._on(feats if alter is None else alter(feats), part)

    def call(
        self,
        rows: np.ndarray,
        alter: Callable[[Array], Array] | None = None,
        is_first: bool = False,
    ) -> Call:
        part = self.part(rows, alter)
        coords = HOST.adopt(part._sites.coords)
        recording = Recording(self.runner, part, self.is_exact, is_first)
        result = recording.run(part)
        read = [read_output(self.framework, x, recording, coords, rows) for x in leaves_of(result)]
        if not read:
            raise ValueError(f"The model must return a sparse tensor or an array, got {result!r}.")
        return Call(result, [each[0] for each in read], [each[1] for each in read], recording)

    def is_coarse(self, call: Call) -> bool:
        """Whether that call may have rounded to fewer digits than float32's."""
        return call.recording.saw_half_precision or self.runner.rounds_coarsely()
