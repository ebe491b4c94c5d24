"""What passes between a model's modules, to find the first that differs between two calls."""

import itertools
import sys
from types import FrameType
from typing import Any

import numpy as np

from .._core.plan_ops import HOST
from .._layers.convolution import ConvSettings
from .._layers.weightless import WeightlessBase
from .._tensors.sparse import SparseBase
from .outputs import Rows
from .reach import Grid
from .recording import Recording
from .runner import Runner


def passing_values(runner: Runner, x: SparseBase) -> list[tuple[str, Rows, Grid]]:
    """What each module takes and returns, in turn, with the name of whoever computed it."""
    framework, found = x._framework, []
    recording = Recording(runner, x, is_exact=False, is_first=False)
    unseen: set[int] = set()  # Modules that may have been given a difference.

    def sites_of(value: Any) -> tuple[np.ndarray, Grid] | None:
        if isinstance(value, SparseBase):
            return HOST.adopt(value._sites.coords), recording.grid_of(value)
        is_array = isinstance(value, framework.array_type) and value.ndim
        return recording.latest_sites(value.shape[0]) if is_array else None

    # MLX's modules have no hooks, and a function does not show its modules.
    def on_event(frame: FrameType, event: str, value: Any) -> None:
        if event not in ("call", "return") or (module := runner.module_of(frame)) is None:
            return
        makers = runner.running_modules()
        if event == "call":
            arguments = frame.f_code.co_varnames[1 : frame.f_code.co_argcount]
            value = frame.f_locals.get(arguments[0]) if arguments else None
        if (sites := sites_of(value)) is None:
            if event == "call" and module is not makers[0]:
                unseen.add(id(module))
            return
        # A layer that reports its reach only passes on a difference in its halo.
        if event == "call" or isinstance(module, (ConvSettings, WeightlessBase)):
            makers = [each for each in makers if each is not module]
        makers = list(itertools.takewhile(lambda each: id(each) not in unseen, makers))
        # Taking the rows copies them, before any edit in place.
        rows = Rows(getattr(value, "feats", value), sites[0])
        copy = rows.taken(framework, np.arange(len(rows.coords)))
        found.append((runner.describe(makers), copy, sites[1]))

    earlier = sys.getprofile()
    if earlier is not None and not callable(earlier):  # cProfile's could not be put back.
        return []
    sys.setprofile(on_event)
    try:
        recording.run(x)
    finally:
        sys.setprofile(earlier)
    return found
