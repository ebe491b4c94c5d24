"""Points as callers give them: one array with a batch column, or a list of clouds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._core.checks import MAX_AXES, check_batch_size, check_row_count
from .._core.framework import Array, Framework
from .._core.plan_ops import PlanArray, PlanOps
from .._geometry.samples import sample_of_rows
from .._geometry.sites import check_batch_indices
from .._tensors.coordinates import int32_coords


@dataclass(frozen=True, eq=False)
class Clouds:
    """Checked (P, D) points, and the sample of each."""

    framework: Framework
    points: Any  # The framework's array, or NumPy's.
    batch: PlanArray | None
    lengths: list[int] | None  # Of the clouds, if they came as a list.

    @classmethod
    def checked(cls, framework: Framework, points: Any, batch: Any) -> "Clouds":
        lengths = None
        if isinstance(points, (list, tuple)):
            if batch is not None:
                raise ValueError("Each cloud in a list is one sample. Leave batch out.")
            check_batch_size(len(points))
            points, lengths = _joined(framework, "points", points, keeps_dtype=False)
        framework.owner(points).check_array("points", points)
        if points.ndim != 2 or not 1 <= points.shape[1] <= MAX_AXES:
            raise ValueError(
                f"points must have shape (N, 3), or (N, D) for 1 to {MAX_AXES} axes; got "
                f"{tuple(points.shape)}. Pass several clouds as a list."
            )
        check_row_count("points", points.shape[0])
        if lengths is not None:
            batch = sample_of_rows(lengths)
        elif batch is not None:
            batch = _batch_column(framework, batch, points.shape[0])
        return cls(framework, points, batch, lengths)

    def __len__(self) -> int:
        return self.points.shape[0]

    @property
    def axes(self) -> int:
        return self.points.shape[1]

    @property
    def is_float32(self) -> bool:
        return self.points.dtype == self.framework.owner(self.points).xp.float32

    def values(self, ops: PlanOps, name: str = "points") -> PlanArray:
        """The points in float64, once they are found finite. May share their memory."""
        owner = self.framework.owner(self.points)
        values = ops.astype(ops.adopt(owner.to_plan(owner.widened(self.points))), "float64")
        if len(values):
            lows, highs = ops.column_bounds(values)
            if not all(map(math.isfinite, lows + highs)):
                row = int(ops.nonzero(~ops.xp.isfinite(values).all(1))[0])
                raise ValueError(
                    f"{name} must be finite, but row {row} is {values[row].tolist()}. "
                    "Drop such rows first."
                )
        return values

    def samples(self, ops: PlanOps) -> PlanArray:
        """Each point's sample, as a fresh int64 array."""
        samples = ops.full((len(self),), 0)
        if self.batch is not None:
            samples[:] = ops.adopt(self.batch)
        return samples

    def check_fit(self, name: str, axes: int, batch_size: int) -> None:
        """Refuse points that cannot belong to the tensor of this name."""
        if self.axes != axes:
            raise ValueError(
                f"points must have a column for each axis of {name}, shape (N, {axes}); got "
                f"{tuple(self.points.shape)}."
            )
        if self.lengths is not None and len(self.lengths) != batch_size:
            raise ValueError(
                f"{name} has {batch_size} samples, so points must list as many clouds; got "
                f"{len(self.lengths)}."
            )
        if self.batch is None and batch_size > 1:
            raise ValueError(
                f"{name} has {batch_size} samples, so batch must give each point's; got None. "
                "Or pass a list of clouds."
            )
        if self.batch is not None and len(self):
            check_batch_indices(int(self.batch.min()), int(self.batch.max()), batch_size)

    def joined_feats(self, feats: Any) -> Any:
        """One array, if `feats` is a list with an array for each cloud."""
        if self.lengths is None or not isinstance(feats, (list, tuple)):
            return feats
        feats, lengths = _joined(self.framework, "feats", feats, keeps_dtype=True)
        if lengths != self.lengths:
            raise ValueError(
                f"feats must have a row for each point of each cloud, {self.lengths}; got "
                f"{lengths}."
            )
        return feats


def _joined(
    framework: Framework, name: str, arrays: Sequence[Any], keeps_dtype: bool
) -> tuple[Array, list[int]]:
    """The rows of all arrays, and how many each has. Empty ones have no say in the dtype."""
    if len(arrays) == 0:
        raise ValueError(f"{name} must list at least one array, got none. It may have no rows.")
    owner = framework.owner(arrays[0])
    for array in arrays:
        owner.check_array(f"Each item of {name}", array)
        owner.check_same_device(f"An item of {name}", array, "the first", arrays[0])
        if array.ndim == 0 or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"The items of {name} may differ only in their number of rows, got shapes "
                f"{tuple(arrays[0].shape)} and {tuple(array.shape)}."
            )
    filled = [array for array in arrays if array.shape[0]] or arrays[:1]
    dtypes = sorted({str(array.dtype) for array in filled})
    if len(dtypes) > 1 and (keeps_dtype or not all(map(owner.is_floating, filled))):
        raise TypeError(f"The items of {name} must have one dtype, got {dtypes}. Cast them.")
    alike = [array if array.shape[0] else owner.astype(array, filled[0].dtype) for array in arrays]
    return owner.xp.concatenate(alike), [array.shape[0] for array in arrays]


def _batch_column(framework: Framework, batch: Any, rows: int) -> PlanArray:
    framework = framework.owner(batch)
    framework.check_array("batch", batch)
    if not framework.is_integer(batch) or tuple(batch.shape) != (rows,):
        raise ValueError(
            f"batch must hold one integer per point, shape ({rows},); "
            f"got {batch.dtype} of shape {tuple(batch.shape)}."
        )
    remedy = "Number the samples from 0."
    return framework.to_plan(int32_coords(framework, batch[:, None], "batch", remedy))[:, 0]
