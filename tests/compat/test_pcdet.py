"""OpenPCDet's box functions against polygon clipping in exact fractions."""

import importlib
import math
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d import compat
from sparse3d.compat._pcdet import boxes, rectangles


def box(x=0.0, y=0.0, length=4.0, width=2.0, heading=0.0):
    return [x, y, 0.0, length, width, 1.0, heading]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def outline(row):
    x, y, _, length, width, _ = map(Fraction, row[:6])
    cos, sin = Fraction(math.cos(row[6])), Fraction(math.sin(row[6]))
    corners = [(u * length / 2, v * width / 2) for u, v in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    return [(x + u * cos - v * sin, y + u * sin + v * cos) for u, v in corners]


def exact_overlap(a, b):
    polygon = outline(a)
    for (x0, y0), (x1, y1) in edges(outline(b)):
        clipped = []
        for p, q in edges(polygon):
            here, there = ((x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) for x, y in (p, q))
            if here >= 0:
                clipped.append(p)
            if here * there < 0:
                clipped.append(
                    [s + (t - s) * here / (here - there) for s, t in zip(p, q, strict=True)]
                )
        polygon = clipped
    return float(sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(polygon)) / 2)


def table(function, a, b, dtype=torch.float32):
    out = torch.full((len(a), len(b)), -1, dtype=dtype)
    assert (
        function(*(torch.as_tensor(each, dtype=dtype).reshape(-1, 7) for each in (a, b)), out) == 1
    )
    return out


def kept(function, rows, threshold):
    keep = torch.full([len(rows)], -1)
    return keep[: function(torch.as_tensor(rows).reshape(-1, 7), keep, threshold)].tolist()


def crowd(count):
    return torch.rand(count, 7) * torch.tensor([20, 20, 1, 4, 2, 1, 7]) + 0.2


# Halves and eighths of a turn make edges and corners coincide.
places = st.integers(-4, 4).map(lambda n: n / 2) | st.floats(-2, 2, width=32)
sizes = st.integers(1, 6).map(lambda n: n / 2) | st.floats(2**-10, 4, width=32)
turns = st.builds(
    lambda n, off: n * math.pi / 4 + off, st.integers(-8, 8), st.sampled_from([0, 1e-15, 1e-8])
)
rows = st.builds(box, places, places, sizes, sizes, turns | st.floats(-7, 7, width=32))


@settings(max_examples=200)
@given(rows, rows)
def test_overlap_matches_exact_clipping(a, b):
    actual = table(boxes.boxes_overlap_bev, [a, b], [b, a], torch.float64)
    assert actual.diagonal().tolist() == pytest.approx([exact_overlap(a, b)] * 2, abs=1e-13)
    assert [actual[0, 1], actual[1, 0]] == pytest.approx([a[3] * a[4], b[3] * b[4]], rel=1e-14)


@pytest.mark.parametrize(
    ("other", "iou"),
    [
        (box(), 1),
        (box(heading=math.pi), 1),
        (box(length=2, width=4, heading=math.pi / 2), 1),
        (box(heading=math.pi / 2), 1 / 3),
        (box(x=2), 1 / 3),
        (box(length=1, width=1, heading=1), 1 / 8),
        (box(x=4), 0),
        (box(x=4, y=2), 0),
        (box(x=3, y=2, heading=-0.8), 0),
        (box(width=0), 0),
        (box(length=-1), 0),
        (box(length=math.inf), 0),
        (box(heading=math.nan), 0),
    ],
)
@pytest.mark.filterwarnings("error")
def test_special_cases_in_every_form(other, iou):
    expected = pytest.approx(iou, rel=1e-6, abs=0)
    assert table(boxes.boxes_iou_bev, [box()], [other]).item() == expected
    a, b, out = torch.tensor([other]), torch.tensor([box()]), torch.full((1, 1), -1.0)
    boxes.boxes_aligned_iou_bev(a, b, out)
    assert out.item() == expected
    boxes.boxes_aligned_overlap_bev(a, b, out)
    assert out.item() == table(boxes.boxes_overlap_bev, [other], [box()]).item()
    assert kept(boxes.nms_gpu, [box(), other], 0) == ([0] if iou else [0, 1])


def test_steps_do_not_change_a_table(monkeypatch):
    a, b = crowd(60), crowd(50)
    out = torch.empty(3000, 1)
    boxes.boxes_aligned_overlap_bev(a.repeat_interleave(50, 0), b.repeat(60, 1), out)
    monkeypatch.setattr(rectangles, "_PAIRS_PER_STEP", 7)
    monkeypatch.setattr(rectangles, "_TESTS_PER_STEP", 350)
    monkeypatch.setattr(boxes, "_ENTRIES_PER_STEP", 1150)
    assert out.count_nonzero() > 30
    assert torch.equal(table(boxes.boxes_overlap_bev, a, b), out.reshape(60, 50))


def test_a_large_table_needs_less_scratch_than_its_own_size(monkeypatch):
    monkeypatch.setattr(boxes, "_ENTRIES_PER_STEP", 1 << 14)
    rows, out = torch.tensor([box(x=5.0 * n) for n in range(1000)]), torch.empty(1000, 1000)
    tracemalloc.start()
    boxes.boxes_iou_bev(rows, rows, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(out, torch.eye(1000))
    assert peak < out.nbytes


@pytest.mark.parametrize("threshold", [-1, 0, 0.1, 0.5, 1])
def test_suppression_is_greedy(threshold):
    rows = crowd(400)
    upright = rows * torch.tensor([1, 1, 1, 1, 1, 1, 0])
    for function, seen_as in ((boxes.nms_gpu, rows), (boxes.nms_normal_gpu, upright)):
        clashes, expected = (table(boxes.boxes_iou_bev, seen_as, seen_as) > threshold).numpy(), []
        for row in range(len(rows)):
            expected += [] if clashes[expected, row].any() else [row]
        assert kept(function, rows, threshold) == expected


def test_an_iou_equal_to_the_threshold_does_not_suppress():
    assert kept(boxes.nms_gpu, [box(length=10), box(length=7), box(length=8)], 0.7) == [0, 1]


def test_no_boxes_and_bad_shapes():
    assert kept(boxes.nms_gpu, [], 0.5) == []
    assert table(boxes.boxes_iou_bev, [], [box()]).shape == (0, 1)
    assert table(boxes.boxes_iou_bev, [box()], []).shape == (1, 0)
    with pytest.raises(ValueError, match=r"shape \(N, 7\)"):
        boxes.nms_gpu(torch.ones(2, 9), torch.zeros(2).long(), 0.5)
    with pytest.raises(ValueError, match="The result has shape"):
        boxes.boxes_iou_bev(crowd(2), crowd(3), torch.zeros(3, 2))
    with pytest.raises(ValueError, match="as many boxes"):
        boxes.boxes_aligned_iou_bev(crowd(1), crowd(3), torch.zeros(3, 1))


def test_points_in_boxes_keep_each_originals_margin():
    rows = torch.tensor([box(heading=math.pi / 4), box()])
    points = torch.tensor(
        [[1.3, 1.3, 0.5], [1.3, -1.3, 0], [0, 0, 0], [2.005, 0, 0], [0, 0, 0.501]]
    )
    inside, owners = torch.zeros(2, 5, dtype=torch.int32), torch.full((2, 5), -1, dtype=torch.int32)
    boxes.points_in_boxes_cpu(rows, points, inside)
    assert inside.tolist() == [[1, 0, 1, 0, 0], [0, 0, 1, 1, 0]]
    boxes.points_in_boxes_gpu(torch.stack([rows, rows.flip(0)]), points.expand(2, 5, 3), owners)
    assert owners.tolist() == [[0, -1, 0, -1, -1], [1, -1, 0, -1, -1]]


def test_the_evaluators_angles_are_clockwise():
    a, b = np.array([[0, 0, 4, 2, 0.5]]), np.array([[1, -1, 3, 1, 0.25]])
    shared = exact_overlap(box(heading=-0.5), box(1, -1, 3, 1, -0.25))
    for criterion, divisor in ((-1, 11 - shared), (0, 3), (1, 8), (2, 1)):
        assert boxes.rotate_iou_gpu_eval(a, b, criterion).item() == pytest.approx(shared / divisor)


def write_packages(root, sources):
    for folder, source in sources.items():
        (root / folder).mkdir(parents=True)
        (root / folder / "__init__.py").write_text(source)


@pytest.mark.parametrize(
    ("folder", "script"),
    [("repo", "x.py"), ("repo/tools", "x.py"), (".", "repo/tools/demo.py"), (".", "repo/demo.py")],
)
def test_an_unbuilt_checkout_imports_from_within(tmp_path, monkeypatch, folder, script):
    sources = {
        "pcdet": "from .version import __version__",
        "pcdet/ops/iou3d_nms": "from . import iou3d_nms_cuda",
        "pcdet/ops/bev_pool": "from . import bev_pool_ext",
        "tools": "",
    }
    write_packages(tmp_path / "repo", sources)
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / script), raising=False)
    compat.install("pcdet")
    assert importlib.import_module("pcdet").__version__.startswith("0.6.0")
    assert importlib.import_module("pcdet.ops.iou3d_nms").iou3d_nms_cuda.nms_gpu is boxes.nms_gpu
    with pytest.raises(NotImplementedError, match="bev_pool_ext.bev_pool_forward"):
        importlib.import_module("pcdet.ops.bev_pool").bev_pool_ext.bev_pool_forward()


def test_an_installed_pcdet_wins_over_the_checkout(tmp_path, monkeypatch):
    write_packages(tmp_path, {"pcdet": "", "site/pcdet": "INSTALLED = True"})
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    path = list(sys.path)
    compat.install("pcdet")
    assert importlib.import_module("pcdet").INSTALLED
    assert sys.path == path


def test_centerpoint_gets_the_same_extension(tmp_path, monkeypatch):
    source = "from det3d.ops.iou3d_nms import iou3d_nms_cuda"
    write_packages(tmp_path, {"det3d": "", "det3d/ops/iou3d_nms": source})
    monkeypatch.syspath_prepend(tmp_path)
    compat.install("det3d")
    extension = importlib.import_module("det3d.ops.iou3d_nms").iou3d_nms_cuda
    assert kept(extension.nms_gpu, [box(), box(x=0.1), box(x=9)], 0.5) == [0, 2]
