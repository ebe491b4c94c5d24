"""Sparse 3D tensors and convolutions for MLX."""

from sparse3d_shared import BackendWarning, __version__, use_backend
from sparse3d_shared._core.naming import publish_classes as _publish_classes

from . import checkpoint as checkpoint
from . import convert as convert
from . import data as data
from . import transformer as transformer
from . import trellis2 as trellis2
from ._attention import (
    MlxSparseMultiHeadAttention,
    MlxSparseMultiHeadRMSNorm,
    MlxSparseRotaryPositionEmbedder,
    mlx_sparse_scaled_dot_product_attention,
    mlx_sparse_windowed_scaled_dot_product_cross_attention,
    mlx_sparse_windowed_scaled_dot_product_self_attention,
)
from ._batch_norm import MlxSparseBatchNorm
from ._composition import MlxSparseModule, MlxSparseSequential, MlxSparseUNet
from ._convolution import (
    MlxSparseConv1d,
    MlxSparseConv2d,
    MlxSparseConv3d,
    MlxSparseConv4d,
    MlxSparseConvTranspose1d,
    MlxSparseConvTranspose2d,
    MlxSparseConvTranspose3d,
    MlxSparseConvTranspose4d,
    MlxSparseInverseConv1d,
    MlxSparseInverseConv2d,
    MlxSparseInverseConv3d,
    MlxSparseInverseConv4d,
    mlx_backend_name,
    mlx_sparse_conv3d,
    mlx_sparse_conv_transpose3d,
    mlx_sparse_inverse_conv3d,
)
from ._dimensions import (
    MlxSparseCollapse,
    mlx_sparse_collapse,
    mlx_sparse_conv,
    mlx_sparse_conv_transpose,
    mlx_sparse_inverse_conv,
)
from ._drawing import mlx_draw_voxels
from ._fusion.model import mlx_fuse
from ._initialisation import mlx_conv_fans, mlx_kaiming_normal_, mlx_kaiming_uniform_
from ._meshes import mlx_fill_holes, mlx_mesh_to_voxels, mlx_voxels_to_mesh
from ._norms import (
    MlxSparseGroupNorm,
    MlxSparseGroupNorm32,
    MlxSparseInstanceNorm,
    MlxSparseLayerNorm,
    MlxSparseLayerNorm32,
)
from ._points import mlx_devoxelize, mlx_grid_sample_3d, mlx_merge_duplicates, mlx_voxelize
from ._pointwise import (
    MlxSparseActivation,
    MlxSparseDropout,
    MlxSparseGELU,
    MlxSparseLeakyReLU,
    MlxSparseLinear,
    MlxSparseReLU,
    MlxSparseSiLU,
)
from ._pooling import (
    MlxSparseAvgPool1d,
    MlxSparseAvgPool2d,
    MlxSparseAvgPool3d,
    MlxSparseAvgPool4d,
    MlxSparseGlobalAvgPool,
    MlxSparseGlobalMaxPool,
    MlxSparseGlobalSumPool,
    MlxSparseMaxPool1d,
    MlxSparseMaxPool2d,
    MlxSparseMaxPool3d,
    MlxSparseMaxPool4d,
)
from ._resampling import (
    MlxSparseChannel2Spatial,
    MlxSparseDownsample,
    MlxSparseSpatial2Channel,
    MlxSparseUpsample,
)
from ._sets import (
    mlx_sparse_add,
    mlx_sparse_lookup,
    mlx_sparse_prune,
    mlx_sparse_sort,
    mlx_sparse_union,
)
from ._tensors import (
    MlxSparseTensor,
    MlxVarLenTensor,
    mlx_sparse_cat,
    mlx_sparse_unbind,
    mlx_varlen_cat,
    mlx_varlen_unbind,
)
from ._tiling import mlx_apply_in_tiles

__all__ = [
    "BackendWarning",
    "MlxSparseActivation",
    "MlxSparseAvgPool1d",
    "MlxSparseAvgPool2d",
    "MlxSparseAvgPool3d",
    "MlxSparseAvgPool4d",
    "MlxSparseBatchNorm",
    "MlxSparseChannel2Spatial",
    "MlxSparseCollapse",
    "MlxSparseConv1d",
    "MlxSparseConv2d",
    "MlxSparseConv3d",
    "MlxSparseConv4d",
    "MlxSparseConvTranspose1d",
    "MlxSparseConvTranspose2d",
    "MlxSparseConvTranspose3d",
    "MlxSparseConvTranspose4d",
    "MlxSparseDownsample",
    "MlxSparseDropout",
    "MlxSparseGELU",
    "MlxSparseGlobalAvgPool",
    "MlxSparseGlobalMaxPool",
    "MlxSparseGlobalSumPool",
    "MlxSparseGroupNorm",
    "MlxSparseGroupNorm32",
    "MlxSparseInstanceNorm",
    "MlxSparseInverseConv1d",
    "MlxSparseInverseConv2d",
    "MlxSparseInverseConv3d",
    "MlxSparseInverseConv4d",
    "MlxSparseLayerNorm",
    "MlxSparseLayerNorm32",
    "MlxSparseLeakyReLU",
    "MlxSparseLinear",
    "MlxSparseMaxPool1d",
    "MlxSparseMaxPool2d",
    "MlxSparseMaxPool3d",
    "MlxSparseMaxPool4d",
    "MlxSparseModule",
    "MlxSparseMultiHeadAttention",
    "MlxSparseMultiHeadRMSNorm",
    "MlxSparseReLU",
    "MlxSparseRotaryPositionEmbedder",
    "MlxSparseSequential",
    "MlxSparseSiLU",
    "MlxSparseSpatial2Channel",
    "MlxSparseTensor",
    "MlxSparseUNet",
    "MlxSparseUpsample",
    "MlxVarLenTensor",
    "__version__",
    "mlx_apply_in_tiles",
    "mlx_backend_name",
    "mlx_conv_fans",
    "mlx_devoxelize",
    "mlx_draw_voxels",
    "mlx_fill_holes",
    "mlx_fuse",
    "mlx_grid_sample_3d",
    "mlx_kaiming_normal_",
    "mlx_kaiming_uniform_",
    "mlx_merge_duplicates",
    "mlx_mesh_to_voxels",
    "mlx_sparse_add",
    "mlx_sparse_cat",
    "mlx_sparse_collapse",
    "mlx_sparse_conv",
    "mlx_sparse_conv3d",
    "mlx_sparse_conv_transpose",
    "mlx_sparse_conv_transpose3d",
    "mlx_sparse_inverse_conv",
    "mlx_sparse_inverse_conv3d",
    "mlx_sparse_lookup",
    "mlx_sparse_prune",
    "mlx_sparse_scaled_dot_product_attention",
    "mlx_sparse_sort",
    "mlx_sparse_unbind",
    "mlx_sparse_union",
    "mlx_sparse_windowed_scaled_dot_product_cross_attention",
    "mlx_sparse_windowed_scaled_dot_product_self_attention",
    "mlx_varlen_cat",
    "mlx_varlen_unbind",
    "mlx_voxelize",
    "mlx_voxels_to_mesh",
    "use_backend",
]

_publish_classes(globals())
