"""The packages of point operations, which projects import whether or not a model calls them."""

import importlib

import pytest
import torch

from sparse3d import compat
from sparse3d.compat._pointnet2 import furthest_point_sampling
from sparse3d.compat._torch_cluster import grid_cluster


@pytest.mark.parametrize(
    ("package", "name"),
    [("pointops", "knn_query"), ("torch_cluster", "fps"), ("pointnet2._ext", "ball_query")],
)
def test_a_function_imports_and_names_itself_when_called(package, name):
    compat.install(package.partition(".")[0])
    function = getattr(importlib.import_module(package), name)
    with pytest.raises(NotImplementedError, match=f"{package}.{name}"):
        function(torch.zeros(3, 3))


def test_grid_cells_are_numbered_along_the_first_axis_first():
    points, size = torch.tensor([[1.0, 1], [6, 1], [1, 4], [6.5, 7]]), torch.tensor([2.0, 3])
    assert grid_cluster(points, size).tolist() == [0, 2, 3, 8]
    assert grid_cluster(points, size, torch.zeros(2), torch.full([2], 9)).tolist() == [0, 3, 5, 13]
    assert grid_cluster(points[:, 0], size[:1]).tolist() == [0, 2, 0, 2]
    assert grid_cluster(points[:0], size).tolist() == []
    with pytest.raises(ValueError, match="each of the 2 axes"):
        grid_cluster(points, size[:1])


def sampled_by_threads(points, count, threads):
    """Each thread keeps its first furthest point; then the upper half folds onto the lower."""
    gaps, chosen = [1e10 if point.any() else -1 for point in points], [0]
    while len(chosen) < count:
        gaps = list(map(min, gaps, (points - points[chosen[-1]]).square().sum(1).tolist()))
        best = [max(range(t, len(points), threads), key=gaps.__getitem__) for t in range(threads)]
        while half := len(best) // 2:
            best = [max(best[t], best[t + half], key=gaps.__getitem__) for t in range(half)]
        chosen += best
    return chosen


@pytest.mark.parametrize(("rows", "threads"), [(1, 1), (7, 4), (100, 64), (1100, 512)])
def test_furthest_voxels_tie_as_in_the_cuda_kernel(rows, threads):
    points = torch.randint(0, 4, (2, rows, 3)).float()
    chosen = furthest_point_sampling(points, 12)
    assert chosen.dtype == torch.int32
    assert chosen.tolist() == [sampled_by_threads(each, 12, threads) for each in points]
