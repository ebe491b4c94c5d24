"""pointops and torch_cluster, which projects import whether or not a model calls them."""

import importlib

import pytest
import torch

from sparse3d import compat
from sparse3d.compat._torch_cluster import grid_cluster


@pytest.mark.parametrize(("package", "name"), [("pointops", "knn_query"), ("torch_cluster", "fps")])
def test_a_function_imports_and_names_itself_when_called(package, name):
    compat.install(package)
    function = getattr(importlib.import_module(package), name)
    with pytest.raises(NotImplementedError, match=f"{package}.{name}"):
        function(torch.zeros(3, 3))


def test_grid_cells_are_numbered_along_the_first_axis_first():
    points, size = torch.tensor([[1.0, 1], [6, 1], [1, 4], [6.5, 7]]), torch.tensor([2.0, 3])
    assert grid_cluster(points, size).tolist() == [0, 2, 3, 8]
    assert grid_cluster(points, size, torch.zeros(2), torch.full([2], 9)).tolist() == [0, 3, 5, 13]
    assert grid_cluster(points[:, 0], size[:1]).tolist() == [0, 2, 0, 2]
    with pytest.raises(ValueError, match="each of the 2 axes"):
        grid_cluster(points, size[:1])
