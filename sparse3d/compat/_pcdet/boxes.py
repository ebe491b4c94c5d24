"""OpenPCDet's functions on rows of (x, y, z, length, width, height, heading), run on the host.

Each writes into a tensor that its caller made, and returns 1 or the number of boxes kept.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..._arrays.bridge import from_numpy
from .rectangles import all_overlaps, area, over_union, paired_overlaps, survivors, turned

# How far outside a box's sides a point still counts as inside. The two originals differ.
_CPU_MARGIN, _GPU_MARGIN = 1e-2, 1e-5
_ENTRIES_PER_STEP = 1 << 20


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    return _tabulate(all_overlaps, boxes_a, boxes_b, out)


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    return _tabulate(_all_ious, boxes_a, boxes_b, out)


def boxes_aligned_overlap_bev(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    return _write(out, paired_overlaps(*_paired(boxes_a, boxes_b)))


def boxes_aligned_iou_bev(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
    a, b = _paired(boxes_a, boxes_b)
    return _write(out, over_union(paired_overlaps(a, b), area(a), area(b)))


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """`boxes` come best first. The rows that survive go to the front of `keep`."""
    return _suppress(_from_above(boxes), keep, threshold)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The same, with every heading taken as 0."""
    rectangles = _from_above(boxes)
    rectangles[:, 4] = 0
    return _suppress(rectangles, keep, threshold)


IOU3D_NMS = {
    "boxes_overlap_bev_gpu": boxes_overlap_bev,
    "boxes_iou_bev_gpu": boxes_iou_bev,
    "boxes_iou_bev_cpu": boxes_iou_bev,
    "boxes_aligned_overlap_bev_gpu": boxes_aligned_overlap_bev,
    "paired_boxes_overlap_bev_gpu": boxes_aligned_overlap_bev,
    "boxes_aligned_iou_bev_cpu": boxes_aligned_iou_bev,
    "nms_gpu": nms_gpu,
    "nms_normal_gpu": nms_normal_gpu,
}


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """`out[b, p]` becomes 1 if box b holds point p, and otherwise 0."""
    inside = np.zeros((len(boxes), len(points)), bool)
    for number, held in enumerate(_held_points(boxes, points, _CPU_MARGIN)):
        inside[number, held] = True
    return _write(out, inside)


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> int:
    """`out[sample, p]` becomes the first box that holds point p, if there is one."""
    if out.shape != points.shape[:2] or len(boxes) != len(points):
        raise ValueError(
            "boxes, points and the result must have shapes (B, N, 7), (B, P, 3) and (B, P); got "
            f"{tuple(boxes.shape)}, {tuple(points.shape)} and {tuple(out.shape)}."
        )
    owners = out.cpu().numpy().copy()
    for sample, row in enumerate(owners):
        held = list(_held_points(boxes[sample], points[sample], _GPU_MARGIN))
        for number in reversed(range(len(held))):
            row[held[number]] = number
    return _write(out, owners)


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """The evaluators' overlap of (x, y, length, width, clockwise angle) rows.

    `criterion` divides it by the union (-1), the query's area (0), the box's (1) or nothing.
    """
    a, b = (each.astype(np.float32) * np.array([1.0, 1, 1, 1, -1]) for each in (boxes, query_boxes))
    shared, first, second = all_overlaps(a, b), area(a)[:, None], area(b)
    divisor = {-1: first + second - shared, 0: second, 1: first}.get(criterion, 1)
    return np.divide(shared, divisor, out=shared, where=shared > 0).astype(np.float32)


def _rows(name: str, tensor: Tensor, columns: int) -> np.ndarray:
    if tensor.ndim != 2 or tensor.shape[1] != columns:
        raise ValueError(f"{name} must have shape (N, {columns}), got {tuple(tensor.shape)}.")
    return tensor.detach().cpu().double().numpy()


def _from_above(boxes: Tensor) -> np.ndarray:
    return _rows("boxes", boxes, 7).take([0, 1, 3, 4, 6], 1)


def _paired(boxes_a: Tensor, boxes_b: Tensor) -> tuple[np.ndarray, np.ndarray]:
    if len(boxes_a) != len(boxes_b):
        raise ValueError(
            f"Pairs need as many boxes on each side, got {len(boxes_a)} and {len(boxes_b)}."
        )
    return _from_above(boxes_a), _from_above(boxes_b)


def _all_ious(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return over_union(all_overlaps(a, b), area(a)[:, None], area(b))


def _tabulate(
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
    boxes_a: Tensor,
    boxes_b: Tensor,
    out: Tensor,
) -> int:
    """A few rows at a time, since the float64 temporaries are many times the table's size."""
    a, b = _from_above(boxes_a), _from_above(boxes_b)
    _check_fits(out, (len(a), len(b)))
    step = max(_ENTRIES_PER_STEP // max(len(b), 1), 1)
    for start in range(0, len(a), step):
        _write(out[start : start + step], measure(a[start : start + step], b))
    return 1


def _suppress(rectangles: np.ndarray, keep: Tensor, threshold: float) -> int:
    kept = survivors(rectangles, float(threshold))
    _write(keep[: len(kept)], kept)
    return len(kept)


def _held_points(boxes: Tensor, points: Tensor, margin: float) -> Iterator[np.ndarray]:
    """The rows of the points in each box."""
    xs, ys, zs = np.ascontiguousarray(_rows("points", points, 3).T)
    for x, y, z, length, width, height, heading in _rows("boxes", boxes, 7):
        reach_along, reach_across = length / 2 + margin, width / 2 + margin
        near = np.flatnonzero(np.abs(xs - x) < np.hypot(reach_along, reach_across))
        along, across = turned(xs[near] - x, ys[near] - y, -heading)
        within_sides = (np.abs(along) < reach_along) & (np.abs(across) < reach_across)
        yield near[within_sides & (np.abs(zs[near] - z) <= height / 2)]


def _check_fits(out: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(out.shape) not in (shape, (*shape, 1)):
        raise ValueError(f"The result has shape {shape}, but its tensor has {tuple(out.shape)}.")


def _write(out: Tensor, result: np.ndarray) -> int:
    _check_fits(out, result.shape)
    # Cast on the host, since MPS has no float64.
    out.detach().copy_(from_numpy(result, torch.device("cpu")).to(out.dtype).reshape(out.shape))
    return 1
