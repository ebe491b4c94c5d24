"""torch_cluster's grid, on which PyTorch Geometric's `voxel_grid` rests. The rest only imports."""

from torch import Tensor

from .._importer import Modules, named, unavailable

_UNAVAILABLE = (
    "fps",
    "graclus_cluster",
    "knn",
    "knn_graph",
    "nearest",
    "neighbor_sampler",
    "radius",
    "radius_graph",
    "random_walk",
)


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Each point's cell in a grid from `start` to `end`, numbered along the first axis first."""
    if len(pos) == 0:
        return pos.new_zeros(0).long()
    points = pos.unsqueeze(-1).flatten(1)
    start = points.amin(0) if start is None else start
    end = points.amax(0) if end is None else end
    if not size.numel() == start.numel() == end.numel() == points.shape[1]:
        raise ValueError(
            f"size, start and end need one number for each of the {points.shape[1]} axes; got "
            f"{size.numel()}, {start.numel()} and {end.numel()}."
        )
    counts = ((end - start) / size).long().flatten() + 1
    return (((points - start) / size).long() * (counts.cumprod(0) // counts)).sum(1)


def modules() -> Modules:
    functions = named(grid_cluster) | unavailable("torch_cluster", *_UNAVAILABLE)
    return {"torch_cluster": functions | {"__version__": "1.6.3"}}
