"""TRELLIS.2's models and samplers, with its arguments, calls and state keys."""

from sparse3d_shared._core.naming import publish_classes as _publish_classes

from ._blocks import MlxSparseConvNeXtBlock3d, MlxSparseResBlockC2S3d, MlxSparseResBlockS2C3d
from ._dual_grid import MlxFlexiDualGridVaeDecoder, MlxFlexiDualGridVaeEncoder, MlxMesh
from ._embedding import MlxTimestepEmbedder
from ._flow import MlxElasticSLatFlowModel, MlxSLatFlowModel, MlxSparseStructureFlowModel
from ._loading import mlx_load_model
from ._samplers import (
    MlxFlowEulerCfgSampler,
    MlxFlowEulerGuidanceIntervalSampler,
    MlxFlowEulerSampler,
    MlxSamplerResult,
)
from ._structure import MlxSparseStructureDecoder
from ._vae import MlxSparseUnetVaeDecoder, MlxSparseUnetVaeEncoder

__all__ = [
    "MlxElasticSLatFlowModel",
    "MlxFlexiDualGridVaeDecoder",
    "MlxFlexiDualGridVaeEncoder",
    "MlxFlowEulerCfgSampler",
    "MlxFlowEulerGuidanceIntervalSampler",
    "MlxFlowEulerSampler",
    "MlxMesh",
    "MlxSLatFlowModel",
    "MlxSamplerResult",
    "MlxSparseConvNeXtBlock3d",
    "MlxSparseResBlockC2S3d",
    "MlxSparseResBlockS2C3d",
    "MlxSparseStructureDecoder",
    "MlxSparseStructureFlowModel",
    "MlxSparseUnetVaeDecoder",
    "MlxSparseUnetVaeEncoder",
    "MlxTimestepEmbedder",
    "mlx_load_model",
]

_publish_classes(globals())
