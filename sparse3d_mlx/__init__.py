"""Sparse 3D tensors and convolutions for MLX."""

from sparse3d_shared import BackendWarning, __version__, use_backend
from sparse3d_shared._core.naming import publish_classes as _publish_classes

from . import checkpoint as checkpoint
from . import convert as convert
from . import transformer as transformer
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
    MlxSparseConv3d,
    MlxSparseConvTranspose3d,
    MlxSparseInverseConv3d,
    mlx_backend_name,
    mlx_sparse_conv3d,
    mlx_sparse_conv_transpose3d,
    mlx_sparse_inverse_conv3d,
)
from ._fusion.model import mlx_fuse
from ._norms import (
    MlxSparseGroupNorm,
    MlxSparseGroupNorm32,
    MlxSparseLayerNorm,
    MlxSparseLayerNorm32,
)
from ._points import mlx_devoxelize, mlx_grid_sample_3d, mlx_merge_duplicates, mlx_voxelize
from ._pointwise import (
    MlxSparseActivation,
    MlxSparseGELU,
    MlxSparseLinear,
    MlxSparseReLU,
    MlxSparseSiLU,
)
from ._pooling import (
    MlxSparseAvgPool3d,
    MlxSparseGlobalAvgPool,
    MlxSparseGlobalMaxPool,
    MlxSparseGlobalSumPool,
    MlxSparseMaxPool3d,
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

__all__ = [
    "BackendWarning",
    "MlxSparseActivation",
    "MlxSparseAvgPool3d",
    "MlxSparseBatchNorm",
    "MlxSparseChannel2Spatial",
    "MlxSparseConv3d",
    "MlxSparseConvTranspose3d",
    "MlxSparseDownsample",
    "MlxSparseGELU",
    "MlxSparseGlobalAvgPool",
    "MlxSparseGlobalMaxPool",
    "MlxSparseGlobalSumPool",
    "MlxSparseGroupNorm",
    "MlxSparseGroupNorm32",
    "MlxSparseInverseConv3d",
    "MlxSparseLayerNorm",
    "MlxSparseLayerNorm32",
    "MlxSparseLinear",
    "MlxSparseMaxPool3d",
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
    "mlx_backend_name",
    "mlx_devoxelize",
    "mlx_fuse",
    "mlx_grid_sample_3d",
    "mlx_merge_duplicates",
    "mlx_sparse_add",
    "mlx_sparse_cat",
    "mlx_sparse_conv3d",
    "mlx_sparse_conv_transpose3d",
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
    "use_backend",
]

_publish_classes(globals())
