"""Bad input and the limits: a clear error, at the stated time, with the inputs untouched."""

import itertools

import numpy as np
import pytest

from sparse3d_shared._geometry import site_rules
from support.oracle import line


def ones(fe, *shape, dtype="float32"):
    return fe.array(np.ones(shape), dtype)


def conv(fe, x, **options):
    return fe.sparse_conv3d(x, ones(fe, 1, 3, 3, 3, 1), **options)


@pytest.mark.parametrize("dtype", ["int64", "int16", "uint8", "uint32"])
def test_other_integer_coordinates_work(fe, backend, dtype):
    x = fe.SparseTensor(ones(fe, 2, 1), fe.array(line(0, 1).astype(dtype)))
    assert fe.list(conv(fe, x)) == [2, 2]
    assert fe.dtype_name(x.coords) == "int32"


@pytest.mark.parametrize(
    ("feats", "coords", "options", "error", "message"),
    [
        ((2, 1), np.zeros((2, 4), "f4"), {}, TypeError, "integers.*float32.*voxelize"),
        ((2, 1), np.zeros((2, 4), bool), {}, TypeError, "integers"),
        ((2, 1), np.zeros((2, 1), "i4"), {}, ValueError, r"1 to 4 axes, got \(2, 1\)"),
        ((2, 1), np.zeros((2, 6), "i4"), {}, ValueError, r"1 to 4 axes, got \(2, 6\)"),
        ((3, 1), line(0, 1), {}, ValueError, "3 rows but coords has 2"),
        ((), line(0), {}, ValueError, "scalar"),
        ((1, 1), line(0), {"spatial_shape": (4, 4)}, ValueError, "spatial_shape"),
        ((1, 1), line(0), {"spatial_shape": (4, 4, 1.5)}, TypeError, "spatial_shape"),
        ((1, 1), line(0), {"shape": 3}, TypeError, "shape"),
        ((1, 1), line(0), {"shape": (2**20 + 1, 1)}, ValueError, r"2\^20"),
        ((1, 1), line(0), {"scale": 0}, ValueError, "scale"),
        ((1, 1), line(0), {"scale": np.inf}, ValueError, "scale"),
    ],
)
def test_errors_at_construction(fe, feats, coords, options, error, message):
    with pytest.raises(error, match=message):
        fe.SparseTensor(ones(fe, *feats), fe.array(coords), **options)


@pytest.mark.parametrize(
    ("coords", "options", "message"),
    [
        ([[-1, 0, 0, 0]], {}, "negative, got -1"),
        ([[2, 0, 0, 0]], {"shape": (2, 1)}, "index 2 .* size 2"),
        ([[0, 0, 4, 0]], {"spatial_shape": (4, 4, 4)}, r"\(0, 0, 4, 0\).*\(4, 4, 4\)"),
        ([[0, -1, 0, 0]], {"spatial_shape": (4, 4, 4)}, "outside"),
        ([[0, 2**31, 0, 0]], {}, "int32.*2147483648"),
        ([[2**20, 0, 0, 0]], {}, r"2\^20"),
        ([[0, 0, 0, 0], [3, 2**20 - 1, 2**20 - 1, 2**20 - 1]], {}, r"2\^62"),
    ],
)
def test_errors_at_first_use_of_geometry(fe, backend, coords, options, message):
    x = fe.SparseTensor(ones(fe, len(coords), 1), fe.array(coords, "int64"), **options)
    for stride in (1, 1, 2):
        with pytest.raises(ValueError, match=message):
            conv(fe, x, stride=stride)


def test_row_limit():
    torch, sparse3d = pytest.importorskip("torch"), pytest.importorskip("sparse3d")
    with pytest.raises(ValueError, match=r"2\^31"):
        sparse3d.SparseTensor(
            torch.ones(1, 1).expand(2**31, 1), torch.ones(1, 4).int().expand(2**31, 4)
        )


def test_too_many_output_rows_are_refused_before_they_are_made(fe):
    rows = 2**19
    x = fe.sparse(np.ones(rows), np.arange(rows)[:, None] * [0, 0, 0, 1])
    with pytest.raises(ValueError, match=r"2147483648 rows.*2\^31"):
        fe.SparseConvTranspose3d(1, 1, 16, stride=16)(x)


def test_the_early_row_count_never_exceeds_the_true_one(fe, monkeypatch):
    counts = []
    monkeypatch.setattr(site_rules, "MAX_ROWS", 0)
    monkeypatch.setattr(site_rules, "check_row_count", lambda _, n: counts.append(n))
    x = fe.SparseTensor(ones(fe, 3, 1), fe.array(line(0, 1, 3), "int32"), spatial_shape=(4, 2, 2))
    for kernel, stride, dilation, padding in itertools.product((1, 2, 5), (1, 4), (1, 2), (0, 1)):
        counts.clear()
        rows = len(fe.SparseConvTranspose3d(1, 1, kernel, stride, dilation, padding)(x).feats)
        assert max(counts, default=0) == rows


def test_output_coordinates_must_fit(fe):
    with pytest.raises(ValueError, match="int32"):
        conv(fe, fe.sparse([1], line(2**31 - 1)), padding=1)


def test_dense_limits(fe):
    with pytest.raises(ValueError, match=r"2\^33"):
        fe.sparse([1], [[0, 2048, 2048, 2048]]).to_dense()
    with pytest.raises(ValueError, match=r"2\^33"):
        fe.VarLenTensor(ones(fe, 1, 8)).to_dense(2**31 - 1)
    with pytest.raises(ValueError, match="non-negative.*Subtract"):
        fe.sparse([1], line(-1)).to_dense()
    with pytest.raises(ValueError, match="merge_duplicates"):
        fe.sparse([1, 2], line(1, 1)).to_dense()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kernel_size": 17}, ValueError, "4913 taps.*4096"),
        ({"kernel_size": 0}, ValueError, "kernel_size"),
        ({"kernel_size": (3, 3)}, ValueError, "kernel_size"),
        ({"kernel_size": 3.0}, TypeError, "kernel_size"),
        ({"stride": 0}, ValueError, "stride"),
        ({"dilation": True}, TypeError, "dilation"),
        ({"padding": -1}, ValueError, "padding"),
        ({"padding": "same"}, TypeError, "padding"),
        ({"in_channels": 0}, ValueError, "in_channels"),
        ({"groups": 3}, ValueError, "groups"),
    ],
)
def test_layer_arguments(fe, arguments, error, message):
    with pytest.raises(error, match=message):
        fe.SparseConv3d(**{"in_channels": 2, "out_channels": 2, "kernel_size": 3} | arguments)


def test_operands(fe, backend):
    x, weight = fe.sparse(np.ones((1, 2)), line(0)), ones(fe, 4, 3, 3, 3, 2)
    for layer in (fe.SparseConv3d(3, 4, 3), fe.SparseLinear(3, 4), fe.SparseBatchNorm(3)):
        with pytest.raises(ValueError, match=r"3.*\(1, 2\)"):
            layer(x)
        with pytest.raises(TypeError, match="x must be a"):
            layer(x.feats)
    with pytest.raises(ValueError, match=r"\(N, 2\)"):
        fe.sparse_conv3d(x.reshape(2, 1), weight)
    with pytest.raises(ValueError, match="weight must have shape"):
        fe.sparse_conv3d(x, weight[0])
    with pytest.raises(ValueError, match=r"bias must have shape \(4,\)"):
        fe.sparse_conv3d(x, weight, ones(fe, 1))
    with pytest.raises(TypeError, match="float32 but feats is .*float16"):
        fe.sparse_conv3d(x.half(), weight)
    with pytest.raises(TypeError, match="int32"):
        fe.sparse_conv3d(x.replace(ones(fe, 1, 2, dtype="int32")), weight)
    x.feats = ones(fe, 5, 2)
    with pytest.raises(ValueError, match="5 rows but coords has 1"):
        fe.sparse_conv3d(x, weight)


def test_mixed_frameworks_are_named(both):
    for ours, theirs in (both, both[::-1]):
        x, foreign = ours.sparse([1], line(0)), theirs.sparse([1], line(0))
        for attempt in (
            lambda: ours.SparseTensor(x.feats, foreign.coords),  # noqa: B023
            lambda: ours.sparse_conv3d(x, ones(theirs, 1, 1, 1, 1, 1)),  # noqa: B023
            lambda: x + foreign,  # noqa: B023
        ):
            with pytest.raises(TypeError, match="torch.*mlx|mlx.*torch"):
                attempt()
        with pytest.raises(TypeError, match="MlxSparseTensor"):
            conv(ours, foreign)


def test_inverse_checks_its_link(fe):
    x = fe.sparse([1, 2], line(0, 5))

    def up(x, kernel=3, **options):
        return fe.ones_layer("SparseInverseConv3d", kernel, **options)(x)

    coarse = conv(fe, x, stride=2, indice_key="a")
    with pytest.raises(ValueError, match="no link"):
        up(x, stride=2)
    for options in ({"kernel": 2, "stride": 2}, {"stride": 3}, {"stride": 2, "dilation": 2}):
        with pytest.raises(ValueError, match="must repeat"):
            up(coarse, **options)
    with pytest.raises(ValueError, match="'b'.*'a'"):
        up(coarse, stride=2, indice_key="b")
    grown = conv(fe, x, padding=1, indice_key="grow")
    with pytest.raises(ValueError, match="reverse order"):
        up(conv(fe, grown, stride=2), indice_key="grow")
    assert len(up(grown).feats) == len(up(grown, indice_key="other").feats) == 54
    assert len(up(grown, indice_key="grow").feats) == 2


def test_inputs_are_never_modified(fe, backend):
    coords = [[1, 5, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]]
    x, weight = fe.sparse([1, 2, 4], coords), ones(fe, 1, 3, 3, 3, 1)
    fe.sparse_inverse_conv3d(fe.sparse_conv3d(x, weight, stride=2), weight, stride=2)
    fe.sparse_cat([x, x[1]], 0)
    fe.SparseTensor.from_tensor_list([x.feats], [x.coords])
    assert (fe.list(x), fe.numpy(x.coords).tolist()) == ([1, 2, 4], coords)
    assert fe.list(weight) == [1] * 27


@pytest.mark.parametrize(
    ("layer", "arguments"),
    [
        ("SparseGroupNorm", (2, 6)),
        ("SparseLayerNorm", (6,)),
        ("SparseLayerNorm32", (6,)),
        ("SparseBatchNorm", (6,)),
        ("SparseMultiHeadRMSNorm", (6, 6)),
        ("SparseRotaryPositionEmbedder", (6,)),
    ],
)
def test_integer_features_are_refused_and_not_truncated(fe, layer, arguments):
    x = fe.sparse(np.ones((2, 6, 6)), line(0, 1), dtype="int32")
    with pytest.raises(TypeError, match="floating-point.*int32"):
        getattr(fe, layer)(*arguments)(x)


@pytest.mark.parametrize("layer", ["SparseLinear", "SparseLayerNorm", "SparseBatchNorm"])
def test_a_pytorch_layer_of_another_dtype_names_both(layer):
    torch, sparse3d = pytest.importorskip("torch"), pytest.importorskip("sparse3d")
    module = getattr(sparse3d, layer)(*[2] * (2 if layer == "SparseLinear" else 1))
    with pytest.raises(TypeError, match="float32 but feats is torch.float64"):
        module(sparse3d.VarLenTensor(torch.ones(3, 2).double()))


@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32")])
def test_the_cpu_kernels_refuse_mixed_dtypes(dtypes):
    torch, sparse3d = pytest.importorskip("torch"), pytest.importorskip("sparse3d")
    left, right = (torch.ones(27, 1, dtype=getattr(torch, dtype)) for dtype in dtypes)
    where = torch.from_numpy(line(*range(27))), [3] * 3, [1] * 3
    with sparse3d.use_backend("cpu"):
        with pytest.raises(TypeError, match="one floating dtype"):
            torch.ops.sparse3d.gather_multiply(left, right.view(1, 1, 27, 1), None, *where, False)
        with pytest.raises(TypeError, match="one floating dtype"):
            torch.ops.sparse3d.weight_gradient(left, right, *where, 1)


def test_attention_settings_are_checked_and_are_no_parameters(fe):
    options = {"attn_mode": "windowed", "window_size": fe.array([2, 2, 2])}
    assert len(fe.state(fe.SparseMultiHeadAttention(4, 2, **options))) == 4
    with pytest.raises(ValueError, match="shift_window"):
        fe.SparseMultiHeadAttention(4, 2, shift_window=(1, 1), **options)
    x = fe.sparse(np.ones((2, 4)), line(0, 1))
    with pytest.raises(ValueError, match=r"context .* \(B, L, 4\)"):
        fe.SparseMultiHeadAttention(4, 2, type="cross")(x, x.feats)


@pytest.mark.parametrize(
    ("layer", "argument", "name"),
    [
        ("SparseBatchNorm", 0, "num_features"),
        ("SparseLayerNorm", (2, 0), "normalized_shape"),
        ("SparseGELU", "erf", "approximate"),
    ],
)
def test_both_frameworks_check_the_same_arguments(fe, layer, argument, name):
    with pytest.raises(ValueError, match=name):
        getattr(fe, layer)(argument)


def test_a_huge_batch_index_is_named(fe):
    with pytest.raises(ValueError, match="batch must fit.*Number the samples"):
        fe.voxelize(np.zeros((1, 3)), None, 1, batch=np.array([2**40]))
