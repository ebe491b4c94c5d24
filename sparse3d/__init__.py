"""Sparse 3D tensors and convolutions for PyTorch."""

from sparse3d_shared import BackendWarning, __version__, use_backend
from sparse3d_shared._core.naming import publish_classes as _publish_classes

from . import checkpoint as checkpoint
from . import compat as compat
from . import convert as convert
from . import data as data
from . import transformer as transformer
from ._attention import (
    SparseMultiHeadAttention,
    SparseMultiHeadRMSNorm,
    SparseRotaryPositionEmbedder,
    sparse_scaled_dot_product_attention,
    sparse_windowed_scaled_dot_product_cross_attention,
    sparse_windowed_scaled_dot_product_self_attention,
)
from ._batch_norm import SparseBatchNorm
from ._composition import SparseModule, SparseSequential, SparseUNet
from ._convolution import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    backend_name,
    sparse_conv3d,
    sparse_conv_transpose3d,
    sparse_inverse_conv3d,
)
from ._dimensions import (
    SparseCollapse,
    sparse_collapse,
    sparse_conv,
    sparse_conv_transpose,
    sparse_inverse_conv,
)
from ._drawing import draw_voxels
from ._fusion.model import fuse
from ._initialisation import conv_fans, kaiming_normal_, kaiming_uniform_
from ._meshes import fill_holes, mesh_to_voxels, voxels_to_mesh
from ._norms import (
    SparseGroupNorm,
    SparseGroupNorm32,
    SparseInstanceNorm,
    SparseLayerNorm,
    SparseLayerNorm32,
)
from ._onnx.export import export_onnx
from ._points import devoxelize, grid_sample_3d, merge_duplicates, voxelize
from ._pointwise import (
    SparseActivation,
    SparseDropout,
    SparseGELU,
    SparseLeakyReLU,
    SparseLinear,
    SparseReLU,
    SparseSiLU,
)
from ._pooling import (
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseAvgPool4d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseGlobalSumPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from ._resampling import (
    SparseChannel2Spatial,
    SparseDownsample,
    SparseSpatial2Channel,
    SparseUpsample,
)
from ._sets import sparse_add, sparse_lookup, sparse_prune, sparse_sort, sparse_union
from ._tensors import (
    SparseTensor,
    VarLenTensor,
    sparse_cat,
    sparse_unbind,
    varlen_cat,
    varlen_unbind,
)
from ._tiling import apply_in_tiles

__all__ = [
    "BackendWarning",
    "SparseActivation",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseAvgPool4d",
    "SparseBatchNorm",
    "SparseChannel2Spatial",
    "SparseCollapse",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseDownsample",
    "SparseDropout",
    "SparseGELU",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseGlobalSumPool",
    "SparseGroupNorm",
    "SparseGroupNorm32",
    "SparseInstanceNorm",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseLayerNorm",
    "SparseLayerNorm32",
    "SparseLeakyReLU",
    "SparseLinear",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseMultiHeadAttention",
    "SparseMultiHeadRMSNorm",
    "SparseReLU",
    "SparseRotaryPositionEmbedder",
    "SparseSequential",
    "SparseSiLU",
    "SparseSpatial2Channel",
    "SparseTensor",
    "SparseUNet",
    "SparseUpsample",
    "VarLenTensor",
    "__version__",
    "apply_in_tiles",
    "backend_name",
    "conv_fans",
    "devoxelize",
    "draw_voxels",
    "export_onnx",
    "fill_holes",
    "fuse",
    "grid_sample_3d",
    "kaiming_normal_",
    "kaiming_uniform_",
    "merge_duplicates",
    "mesh_to_voxels",
    "sparse_add",
    "sparse_cat",
    "sparse_collapse",
    "sparse_conv",
    "sparse_conv3d",
    "sparse_conv_transpose",
    "sparse_conv_transpose3d",
    "sparse_inverse_conv",
    "sparse_inverse_conv3d",
    "sparse_lookup",
    "sparse_prune",
    "sparse_scaled_dot_product_attention",
    "sparse_sort",
    "sparse_unbind",
    "sparse_union",
    "sparse_windowed_scaled_dot_product_cross_attention",
    "sparse_windowed_scaled_dot_product_self_attention",
    "use_backend",
    "varlen_cat",
    "varlen_unbind",
    "voxelize",
    "voxels_to_mesh",
]

_publish_classes(globals())
