"""A user's program, for type checkers to read. It is never run."""

import mlx.core as mx
import torch
from typing_extensions import assert_type

import sparse3d as s
import sparse3d_mlx as m


class Labelled(s.SparseConv3d):
    """Its call follows its own `forward`, not its base's."""

    def forward(self, x: s.SparseTensor, label: str) -> tuple[s.SparseTensor, str]:  # type: ignore
        return super().forward(x), label


class Scores(s.SparseModule):
    def forward(self, x: s.SparseTensor) -> torch.Tensor:
        return x.feats


def with_pytorch(array: torch.Tensor) -> None:
    x, rows = s.SparseTensor(array, array), s.VarLenTensor(array)
    assert_type(x.feats, torch.Tensor)
    assert_type(x.coords, torch.Tensor)
    assert_type(x.to_dense(), torch.Tensor)
    assert_type(rows.feats, torch.Tensor)
    assert_type(rows.mean(1), torch.Tensor)
    assert_type(2 * x.replace(array)[0].half() + x, s.SparseTensor)
    assert_type(s.SparseTensor.from_dense(array), s.SparseTensor)
    assert_type(s.SparseConv3d(2, 2, 3)(x), s.SparseTensor)
    assert_type(s.SparseConvTranspose3d(2, 2, 3)(x, onto=x), s.SparseTensor)
    assert_type(s.SparseInverseConv3d(2, 2, 3)(x).feats, torch.Tensor)
    assert_type(s.SparseMaxPool3d(2)(x), s.SparseTensor)
    assert_type(s.SparseUpsample(2)(x), s.SparseTensor)
    assert_type(s.SparseGlobalAvgPool()(x), torch.Tensor)
    assert_type(s.SparseLinear(2, 2)(rows), s.VarLenTensor)
    assert_type(s.SparseReLU()(x), s.SparseTensor)
    assert_type(s.SparseBatchNorm(2)(x), s.SparseTensor)
    assert_type(s.SparseLayerNorm32(2)(x), s.SparseTensor)
    assert_type(s.SparseUNet(2, 2)(x), s.SparseTensor)
    assert_type(s.SparseMultiHeadAttention(2, 1)(x), s.SparseTensor)
    assert_type(s.SparseMultiHeadAttention(2, 1)(array), torch.Tensor)
    assert_type(s.SparseRotaryPositionEmbedder(6)(x, x)[1], s.SparseTensor)
    assert_type(s.transformer.ModulatedSparseTransformerBlock(2, 1)(x, array), s.SparseTensor)
    assert_type(Labelled(2, 2, 3)(x, "chair"), tuple[s.SparseTensor, str])
    assert_type(Scores()(x), torch.Tensor)
    layers = [s.SparseConv3d(2, 2, 3), s.SparseReLU(), s.SparseMaxPool3d(2)]
    torch.nn.Sequential(*layers)


def with_mlx(array: mx.array) -> None:
    x, rows = m.MlxSparseTensor(array, array), m.MlxVarLenTensor(array)
    assert_type(x.feats, mx.array)
    assert_type(x.coords, mx.array)
    assert_type(rows.feats, mx.array)
    assert_type(2 * x.replace(array)[0].half() + x, m.MlxSparseTensor)
    assert_type(m.MlxSparseConv3d(2, 2, 3)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseConvTranspose3d(2, 2, 3)(x, onto=x), m.MlxSparseTensor)
    assert_type(m.MlxSparseInverseConv3d(2, 2, 3)(x).feats, mx.array)
    assert_type(m.MlxSparseMaxPool3d(2)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseUpsample(2)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseGlobalAvgPool()(x), mx.array)
    assert_type(m.MlxSparseLinear(2, 2)(rows), m.MlxVarLenTensor)
    assert_type(m.MlxSparseReLU()(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseBatchNorm(2)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseLayerNorm32(2)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseUNet(2, 2)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseMultiHeadAttention(2, 1)(x), m.MlxSparseTensor)
    assert_type(m.MlxSparseMultiHeadAttention(2, 1)(array), mx.array)
    assert_type(m.MlxSparseRotaryPositionEmbedder(6)(x, x)[1], m.MlxSparseTensor)
    assert_type(m.transformer.MlxModulatedSparseTransformerBlock(2, 1)(x, array), m.MlxSparseTensor)
