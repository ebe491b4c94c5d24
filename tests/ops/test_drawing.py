"""Drawing voxels, checked in the rendered pixels."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

RED, BLUE, WHITE = (1, 0, 0), (0, 0, 1), (1, 1, 1)


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


def colours_at(ax, *points):
    ax.figure.canvas.draw()
    pixels, points = np.asarray(ax.figure.canvas.buffer_rgba()), np.array(points, float)
    if points.shape[1] == 3:
        projected = np.pad(points, ((0, 0), (0, 1)), constant_values=1) @ ax.get_proj().T
        points = projected[:, :2] / projected[:, 3:]
    columns, rows = ax.transData.transform(points).astype(int).T
    return pixels[-1 - rows, columns, :3] / 255


def tensor(fe, feats, coords, dtype="float32", **options):
    return fe.SparseTensor(fe.array(feats, dtype), fe.array(coords), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_squares_have_the_place_size_and_colour_of_their_voxels(fe, pyplot, dtype):
    coords = [[1, -1, 0], [0, 0, 0], [1, 1, 1]]
    x = tensor(fe, [[9, 2], [0, 50], [0, 4]], coords, dtype, scale=(2, 3))
    ax = fe.draw_voxels(x, 1, sample=-1, cmap="bwr")
    seen = colours_at(ax, (-1.8, 2.8), (2.2, 3.2), (1, 1))
    assert_allclose(seen, [BLUE, RED, WHITE], atol=0.01)
    assert (ax.get_title(), ax.figure.axes[1].get_ylim()) == ("sample 1", (2, 4))


def test_cubes_show_only_outer_faces_and_hide_what_is_behind(fe, pyplot):
    x = tensor(fe, [0, 1, 0], [[0, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]], scale=2)
    ax = fe.draw_voxels(x, cmap="bwr")
    top, other_top, side = colours_at(ax, (1, 1, 4), (3, 1, 2), (1, 0, 3))
    assert_allclose([top, other_top, side], [RED, BLUE, (0.85, 0, 0)], atol=0.01)
    assert len(ax.collections[0].get_paths()) == 3 * 6 - 4


@pytest.mark.parametrize(
    ("frame", "title", "colour"), [(None, "frame 3", BLUE), (5, "frame 5", RED)]
)
def test_one_frame_of_four_axes(fe, pyplot, frame, title, colour):
    x = tensor(fe, [1, 0], [[0, 0, 0, 0, 5], [0, 0, 0, 0, 3]])
    ax = pyplot.figure().add_subplot(projection="3d")
    assert fe.draw_voxels(x, frame=frame, ax=ax, cmap="bwr", vmin=0, vmax=1, colorbar=False) is ax
    assert_allclose(colours_at(ax, (0.5, 0.5, 1)), [colour], atol=0.01)
    assert (ax.get_title(), ax.figure.axes) == (title, [ax])


def test_a_strip_with_values_that_are_not_finite(fe, pyplot):
    x = tensor(fe, [np.nan, np.inf, -np.inf, 1, 2], [[0, cell] for cell in range(5)])
    seen = colours_at(fe.draw_voxels(x, cmap="bwr"), *[(cell + 0.5, 0.5) for cell in range(5)])
    assert_allclose(seen, [[0.6] * 3, RED, BLUE, BLUE, RED], atol=0.01)


@pytest.mark.parametrize("axes", [2, 4])
def test_an_empty_sample_gives_empty_axes(fe, pyplot, axes):
    ax = fe.draw_voxels(tensor(fe, [1], [[1] * (1 + axes)]))
    ax.figure.canvas.draw()
    assert not any(each.get_paths() for each in ax.collections)


def test_bad_input_leaves_no_figure(fe, pyplot):
    x, flat = fe.sparse([1], [0, 0, 0, 0]), pyplot.figure().add_subplot()
    for error, message, options in [
        (TypeError, "x must be", {"x": x.feats}),
        (ValueError, "a channel to draw", {"x": x.replace(x.feats[:, :0])}),
        (ValueError, "distinct", {"x": fe.sparse([1, 2], [0] * 8)}),
        (ValueError, "channel", {"channel": 1}),
        (ValueError, "sample", {"sample": 1}),
        (ValueError, "fourth axis", {"frame": 0}),
        (ValueError, "vmin < vmax", {"vmin": 1, "vmax": 0}),
        (ValueError, 'with projection="3d"', {"ax": flat}),
        (TypeError, "matplotlib Axes", {"ax": flat.figure}),
    ]:
        with pytest.raises(error, match=message):
            fe.draw_voxels(**{"x": x} | options)
    assert len(pyplot.get_fignums()) == 1


def test_without_matplotlib_the_error_says_what_to_install(fe, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        fe.draw_voxels(fe.sparse([1], [0, 0, 0, 0]))
