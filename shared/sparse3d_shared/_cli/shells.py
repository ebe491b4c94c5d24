"""Generated sites to time on, for the self-check and the benchmarks."""

import numpy as np


def sphere_shell(resolution: int) -> np.ndarray:
    """The sorted (0, x, y, z) voxels whose centres lie within 1.25 of a sphere's inner face."""
    squares = (np.arange(resolution) + 0.5 - resolution / 2) ** 2
    plane = squares[:, None] + squares[None, :]
    outer, inner = (resolution / 2) ** 2, (resolution / 2 - 1.25) ** 2
    slices = [np.argwhere((plane <= outer - x) & (plane >= inner - x)) for x in squares]
    xs = np.repeat(np.arange(resolution), [len(cells) for cells in slices])
    return np.column_stack([np.zeros_like(xs), xs, np.concatenate(slices)]).astype(np.int32)
