"""The shape VAE, whose voxels hold a mesh's dual vertices and crossing flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from sparse3d_shared._core.checks import checked_int

from .._arrays.framework import MLX
from .._meshes import mlx_fill_holes, mlx_voxels_to_mesh
from .._tensors import MlxSparseTensor, mlx_sparse_cat
from ._layers import check_input
from ._vae import BlockArgs, MlxSparseUnetVaeDecoder, MlxSparseUnetVaeEncoder

_BOUNDS = (-0.5, 0.5)


@dataclass(eq=False)
class MlxMesh:
    """A decoded mesh, in the box from -0.5 to 0.5. Its faces are not wound consistently.

    Args:
        vertices: (V, 3) float32 positions.
        faces: (F, 3) int32 rows of `vertices`.
    """

    vertices: mx.array
    faces: mx.array

    def fill_holes(self, max_hole_perimeter: float = 3e-2) -> None:
        """Close the holes with a shorter perimeter, in place."""
        self.vertices, self.faces = mlx_fill_holes(self.vertices, self.faces, max_hole_perimeter)


class MlxFlexiDualGridVaeEncoder(MlxSparseUnetVaeEncoder):
    """`MlxSparseUnetVaeEncoder` for a mesh's voxels."""

    def __init__(
        self,
        model_channels: Sequence[int],
        latent_channels: int,
        num_blocks: Sequence[int],
        block_type: Sequence[str],
        down_block_type: Sequence[str],
        block_args: BlockArgs,
        use_fp16: bool = False,
    ) -> None:
        levels = model_channels, latent_channels, num_blocks, block_type, down_block_type
        super().__init__(6, *levels, block_args, use_fp16)

    def __call__(  # type: ignore[override]
        self,
        vertices: MlxSparseTensor,
        intersected: MlxSparseTensor,
        sample_posterior: bool = False,
        return_raw: bool = False,
    ) -> Any:
        """Encode (N, 3) dual vertices, in voxel units from each voxel's corner, and their flags."""
        check_input("vertices", vertices, 3)
        MlxSparseTensor._check_instance("intersected", intersected)
        flags = intersected.astype(vertices.dtype)
        check_input("intersected", flags, 3)
        x = mlx_sparse_cat([vertices, flags]) - 0.5
        return super().__call__(x, sample_posterior, return_raw)


class MlxFlexiDualGridVaeDecoder(MlxSparseUnetVaeDecoder):
    """`MlxSparseUnetVaeDecoder` that ends in a mesh for each sample.

    `resolution` is the side of the finest grid: 16 times the latent's, in the published model.
    A vertex may leave its voxel by `voxel_margin`.
    """

    def __init__(
        self,
        resolution: int,
        model_channels: Sequence[int],
        latent_channels: int,
        num_blocks: Sequence[int],
        block_type: Sequence[str],
        up_block_type: Sequence[str],
        block_args: BlockArgs,
        voxel_margin: float = 0.5,
        use_fp16: bool = False,
    ) -> None:
        levels = model_channels, latent_channels, num_blocks, block_type, up_block_type
        super().__init__(7, *levels, block_args, use_fp16)
        self.voxel_margin = voxel_margin
        self.set_resolution(resolution)

    def set_resolution(self, resolution: int) -> None:
        """Say how many of the finest voxels span the box."""
        self.resolution = checked_int("resolution", resolution)

    def __call__(  # type: ignore[override]
        self,
        x: MlxSparseTensor,
        gt_intersected: MlxSparseTensor | None = None,
        *,
        guide_subs: None = None,
        return_subs: bool = False,
    ) -> Any:
        """A list of `MlxMesh`; with `return_subs`, also the texture decoder's `guide_subs`.

        Training mode takes the true flags. It returns differentiable meshes, the dual vertices,
        the flags' logits, the true subdivisions and their logits.
        """
        if self.training and gt_intersected is None:
            raise ValueError(
                "In training mode this decoder needs the true flags, gt_intersected. "
                "To decode with its own, call model.eval() first."
            )
        h, true_subs, subs = self._decode(x, guide_subs, return_subs)
        feats, margin = MLX.widened(h.feats), self.voxel_margin
        vertices = h.replace((1 + 2 * margin) * mx.sigmoid(feats[:, :3]) - margin)
        logits, weights = h.replace(feats[:, 3:6]), h.replace(mx.logaddexp(feats[:, 6:], 0))
        if not self.training or gt_intersected is None:
            meshes = self._meshes(vertices, logits.replace(logits.feats > 0), weights)
            return (meshes, subs) if return_subs else meshes
        MlxSparseTensor._check_instance("gt_intersected", gt_intersected)
        vertices._aligned(gt_intersected)
        return self._meshes(vertices, gt_intersected, weights), vertices, logits, true_subs, subs

    def _meshes(self, *voxels: Any) -> list[MlxMesh]:
        """From the dual vertices, flags and split weights."""
        feats, coords = zip(*(each.to_tensor_list() for each in voxels), strict=True)
        meshes = []
        for sites, duals, flags, weights in zip(coords[0], *feats, strict=True):
            grid = sites[:, 1:], duals, flags, self.resolution, _BOUNDS
            meshes.append(
                MlxMesh(*mlx_voxels_to_mesh(*grid, split_weight=weights, train=self.training))
            )
        return meshes
