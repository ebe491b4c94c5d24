"""What programs written for MinkowskiEngine do around its layers."""

import copy
import gc
import importlib
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from sparse3d.compat import install
from sparse3d.compat import minkowski as ME
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.sites import SiteSet
from support.adapting import random_coords

Mode = ME.SparseTensorQuantizationMode


def scene(seed=0, device="cpu", **options):
    coords = torch.from_numpy(random_coords(seed, 60, (8, 8, 8)))
    return ME.SparseTensor(torch.randn(60, 2), coords, device=device, **options)


def on_a_line(*sites, **options):
    """From (batch, x, feature) rows."""
    values = torch.tensor(sites, dtype=torch.float32)
    return ME.SparseTensor(values[:, 2:], values[:, :2], **options)


class Network(ME.MinkowskiNetwork):
    def __init__(self):
        super().__init__(3)
        self.block = ME.BasicBlock(2, 2, dimension=3)
        self.down = nn.Sequential(
            ME.MinkowskiConvolution(2, 4, 2, 2, dimension=3),
            ME.MinkowskiInstanceNorm(4),
            ME.MinkowskiMaxPooling(3, dimension=3),
            ME.MinkowskiChannelwiseConvolution(4, 3, bias=True, dimension=3),
        )
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(4, 2, 2, 2, dimension=3)
        self.head = ME.MinkowskiConvolution(2, 2, 1, bias=True, dimension=3)
        self.activation = ME.gelu

    def forward(self, x):
        grown = self.up(self.down(self.block(x)))
        kept = ME.MinkowskiPruning()(grown, grown.C[:, 1] < 6) + x
        gated = ME.MinkowskiBroadcastMultiplication()(kept, ME.MinkowskiGlobalPooling()(kept))
        return self.activation(self.head(gated))


def test_the_paths_that_projects_import_lead_to_the_same_objects():
    install("minkowski")
    package = importlib.import_module("MinkowskiEngine")
    for path, name in [
        ("MinkowskiEngine.MinkowskiOps", "SparseTensor"),
        ("MinkowskiEngine.MinkowskiPooling", "MinkowskiAvgPooling"),
        ("MinkowskiEngine.MinkowskiConvolution", "MinkowskiConvolution"),
        ("MinkowskiEngine.MinkowskiNetwork", "MinkowskiNetwork"),
        ("MinkowskiEngineBackend._C", "ConvolutionMode"),
        ("MinkowskiSparseTensor", "SparseTensor"),
    ]:
        assert getattr(importlib.import_module(path), name) is getattr(package, name)
        assert getattr(package, name) is getattr(ME, name)
    assert package.modules.resnet_block.Bottleneck.expansion == 4
    with pytest.raises(AttributeError, match="does not provide MinkowskiEngine.MinkowskiAvgUnp"):
        package.MinkowskiAvgUnpooling  # noqa: B018


@pytest.mark.parametrize("shares", [False, True], ids=["own manager", "shared manager"])
@pytest.mark.parametrize("holds_input", [False, True], ids=["streamed", "held"])
def test_training_keeps_no_earlier_steps_geometry(shares, holds_input):
    network, counts = Network(), []
    first = scene()
    manager = first.coordinate_manager if shares else None
    gc.collect()
    gc.disable()
    try:
        for step in range(8):
            x = first if holds_input else scene(step, coordinate_manager=manager)
            network(x).F.sum().backward()
            if step in (3, 7):
                kinds = SiteSet, NeighbourTable, ME.CoordinateManager
                counts.append(sum(type(each) in kinds for each in gc.get_objects()))
    finally:
        gc.enable()
    assert 0 < counts[1] <= counts[0]


def test_a_key_alone_keeps_its_sites_and_their_coarser_ones():
    x = on_a_line((0, 0, 1))
    manager = x.coordinate_manager
    key, _ = manager.insert_and_map(torch.tensor([[0, 5], [0, 4], [0, 2]]))
    coarse = manager.stride(key, 2).get_key()
    assert manager.get_coordinates(ME.CoordinateMapKey(*coarse)).tolist() == [[0, 4], [0, 2]]
    assert [each.tolist() for each in manager.stride_map(key, manager.stride(key, 2))] == [
        [0, 1, 2],
        [0, 0, 1],
    ]
    union = ME.CoordinateMapKey(2)
    maps = manager.union_map([key, x.coordinate_map_key], union)
    assert maps[1].tolist() == [[0], [3]] and manager.size(union) == 4


def test_a_u_net_searches_once_for_each_map(searches):
    x = scene()
    down = ME.MinkowskiConvolution(2, 2, 2, 2, dimension=3)
    up = ME.MinkowskiConvolutionTranspose(2, 2, 2, 2, dimension=3)
    block = ME.BasicBlock(2, 2, dimension=3)
    block(up(block(down(block(x)))))
    assert [each.kernel[0] for each in searches] == [3, 2, 3]


def test_a_whole_model_and_its_tensors_survive_pickling():
    network, x, file = Network().eval(), scene(), io.BytesIO()
    torch.save(network, file)
    assert b"compat._minkowski" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.no_grad():
        y = network(x)
        for x_again, y_again in (pickle.loads(pickle.dumps((x, y))), copy.deepcopy((x, y))):
            assert torch.equal(loaded(x_again).F, y.F) and torch.equal(y_again.C, y.C)
            assert torch.equal((y_again + x_again).F, (y + x).F)


def test_autocast_runs_convolutions_in_its_dtype(device):
    network, x = Network().to(device), scene(device=device)
    expected = network(x).F
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert network.block.conv1(x).dtype == network.head(x).dtype == torch.bfloat16
        actual = network(x).F
    actual.float().sum().backward()
    assert all(each.grad.dtype == torch.float32 for each in network.parameters())
    torch.testing.assert_close(actual.float(), expected, atol=0.02, rtol=0.02)


def test_a_device_gives_the_cpus_result(device):
    network, x = Network(), scene()
    y, moved = network(x), network.to(device)(ME.SparseTensor(x.F, x.C, device=device))
    assert moved.C.device == moved.F.device == moved.decomposition_permutations[0].device
    assert torch.equal(moved.C.cpu(), y.C)
    torch.testing.assert_close(moved.F.cpu(), y.F, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_compiled_model_follows_new_coordinates():
    network = Network().eval()
    compiled = torch.compile(network, backend="eager")
    for x in (scene(0), scene(1)):
        torch.testing.assert_close(compiled(x).F, network(x).F)


def test_converting_batch_norms_keeps_their_state_and_mode():
    network, x = Network(), scene()
    network(x)
    expected, weight = network.eval()(x).F, network.block.norm1.bn.weight
    keys = list(network.state_dict())
    converted = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(network)
    norm = converted.block.norm1
    assert type(norm) is ME.MinkowskiSyncBatchNorm and type(norm.bn) is nn.SyncBatchNorm
    assert norm.bn.weight is weight and list(converted.state_dict()) == keys
    assert torch.equal(converted(x).F, expected)
    alone = ME.MinkowskiSyncBatchNorm(2)(x).F
    torch.testing.assert_close(alone, ME.MinkowskiBatchNorm(2)(x).F)


def test_kernels_are_drawn_by_minkowskis_fans():
    for kind, channels in ((ME.MinkowskiConvolution, 8), (ME.MinkowskiConvolutionTranspose, 32)):
        layer = kind(8, 32, 3, dimension=3)
        assert 0.99 < layer.kernel.abs().max() * (27 * channels) ** 0.5 <= 1
        assert isinstance(layer, ME.MinkowskiConvolution) == (channels == 8)
    for shape, fan in (((27, 8, 32), 27 * 32), ((8, 32), 8)):
        torch.manual_seed(0)
        drawn = ME.kaiming_normal_(nn.Parameter(torch.empty(shape)), 0, "fan_out", "relu")
        torch.manual_seed(0)
        torch.testing.assert_close(drawn, torch.randn(shape) * (2 / fan) ** 0.5)


def test_samples_may_be_absent_pruned_away_or_added_later():
    x = on_a_line((2, 0, 1), (0, 0, 2), (2, 1, 4))
    pool = ME.MinkowskiGlobalSumPooling()
    assert [each.tolist() for each in x.decomposition_permutations] == [[1], [], [0, 2]]
    assert pool(x).C.tolist() == [[0, 0], [2, 0]] and pool(x).F.tolist() == [[2], [5]]
    pruned = ME.MinkowskiPruning()(x, x.C[:, 0] == 0)
    assert [len(each) for each in pruned.decomposed_features] == [1, 0, 0]
    assert pool(pruned).F.tolist() == [[2], [0]]
    later = on_a_line((3, 0, 8), coordinate_manager=x.coordinate_manager)
    assert pool(later).F.tolist() == [[0], [0], [8]]


def test_an_empty_tensor_goes_through_a_network():
    x = scene()
    empty = ME.MinkowskiPruning()(x, torch.zeros(60, dtype=torch.bool))
    y = Network().eval()(empty)
    assert y.shape == (0, 2) and y.C.shape == (0, 4)
    assert not empty.dense(shape=(2, 2, 3, 3, 3))[0].any()


def test_editing_coordinates_changes_no_layer():
    coords = torch.tensor([[0, 0], [0, 1]], dtype=torch.int32)
    x, pool = ME.SparseTensor(torch.ones(2, 1), coords), ME.MinkowskiSumPooling(3, dimension=1)
    coords[1, 1] = 7
    x.C[1, 1] = 9
    assert pool(x).F.tolist() == [[2], [2]] and pool(x).C.tolist() == [[0, 0], [0, 1]]


def test_tensors_share_the_global_manager_until_it_is_cleared():
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        a, b = on_a_line((0, 0, 1)), on_a_line((0, 1, 2), (0, 0, 4))
        assert (a + b).F.tolist() == [[5], [2]]
        ME.clear_global_coordinate_manager()
        with pytest.raises(ValueError, match="must share a coordinate manager"):
            a + on_a_line((0, 0, 1))
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))
        ME.clear_global_coordinate_manager()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(Mode.RANDOM_SUBSAMPLE, -1), (Mode.UNWEIGHTED_AVERAGE, -2), (Mode.UNWEIGHTED_SUM, -4)],
)
def test_a_field_merges_onto_a_given_key(mode, expected):
    points = torch.tensor([[0, 2.5], [0, 9], [0, 3.5]])
    field = ME.TensorField(torch.tensor([[-1.0], [7], [-3]]), points, quantization_mode=mode)
    key, _ = field.coordinate_manager.insert_and_map(torch.tensor([[0, 0], [0, 2]]), 2)
    x = ME.MinkowskiLeakyReLU(1)(field).sparse(coordinate_map_key=key)
    assert x.F.tolist() == [[0], [expected]]
    pairs = x.coordinate_manager.field_to_sparse_map(field.coordinate_key, key)
    assert [each.tolist() for each in pairs] == [[1, 1], [0, 2]]
    with pytest.raises(ValueError, match="1 of the field's points lie in no cell"):
        x.slice(field)


def test_dense_and_sparse_forms_agree():
    x = on_a_line((0, -2, 1), (1, 4, 2), tensor_stride=2)
    coo, low, _ = x.sparse()
    dense = x.dense(min_coordinate=torch.IntTensor([-2]))[0]
    assert torch.equal(coo.to_dense().movedim(-1, 1), dense) and low.tolist() == [[-1]]
    assert ME.to_sparse(coo.to_dense(), "BXC").C.tolist() == [[0, 0], [1, 3]]


def test_collation_stops_at_its_limit(caplog):
    sample = np.array([[-0.5], [1.5]]), np.ones((2, 1)), 3
    collate = pickle.loads(pickle.dumps(ME.SparseCollation(limit_numpoints=5)))
    coords, feats, labels = collate([sample] * 3)
    assert coords.tolist() == [[0, -1], [0, 1], [1, -1], [1, 1]] and len(feats) == 4
    assert labels == [3, 3] and "2 of 3 samples" in caplog.text


def conv(*arguments, **options):
    return ME.MinkowskiConvolution(*arguments, dimension=3, **options)


def attach(feats, x):
    return ME.SparseTensor(feats, None, 1, x.coordinate_map_key, x.coordinate_manager)


BAD = {
    "59 rows, but their coordinates have 60": lambda x: conv(2, 2, 3)(attach(x.F[1:], x)),
    r"must have shape \(60, 3\)": lambda x: conv(3, 2, 3)(x),
    "kernel is torch.float64": lambda x: conv(2, 2, 3).double()(x),
    "must be a MinkowskiEngine SparseTensor": lambda x: conv(2, 2, 3)(x.F),
    "has dimension 2": lambda x: ME.MinkowskiAvgPooling(2, dimension=2)(x),
    "dimension must be an int": lambda x: ME.MinkowskiConvolution(2, 2, 3),
    "kernel_size must be from 1": lambda x: conv(2, 2),
    "has 4913 taps": lambda x: conv(2, 2, 17)(x),
    "in up to 4913 windows": lambda x: ME.MinkowskiAvgPooling(17, dimension=3)(x),
    "must divide": lambda x: ME.MinkowskiPoolingTranspose(2, 2, dimension=3)(x),
    "custom or hybrid": lambda x: ME.KernelGenerator(3, axis_types=[0, 0, 1], dimension=3),
    "odd kernel_size": lambda x: ME.KernelGenerator(2, region_type=1, dimension=3),
    "share a coordinate manager": lambda x: conv(2, 2, 3)(x, scene()),
    "has no CoordinateMapKey": lambda x: conv(2, 2, 3)(x, ME.CoordinateMapKey([1, 1, 1], "a")),
    "same coordinate_map_key": lambda x: ME.cat(x, conv(2, 2, 2, 2)(x)),
    "mask must be 60 bools": lambda x: ME.MinkowskiPruning()(x, torch.arange(60)),
    "must be finite": lambda x: ME.SparseTensor(x.F, x.C / 0),
    "must fit in int32": lambda x: ME.SparseTensor(x.F, x.C.long() << 32),
    "must not be negative": lambda x: ME.SparseTensor(x.F, x.C - 1),
    "does not merge": lambda x: ME.SparseTensor(x.F, x.C // 4, quantization_mode=Mode(3)),
    "needs either coordinates": lambda x: ME.SparseTensor(x.F),
    "negative indices": lambda x: x.dense(min_coordinate=torch.IntTensor([1, 1, 1])),
    "outside the sizes": lambda x: x.dense(shape=(2, 2, 4, 4, 4)),
    "quantization_size": lambda x: ME.sparse_quantize(x.C, quantization_size=0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_an_error_that_explains_it(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        BAD[message](scene())


@pytest.mark.parametrize("kind", [ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose])
def test_a_layers_function_takes_another_kernel_and_sets_the_key(kind):
    x, layer, key = scene(tensor_stride=2), kind(2, 3, 3, 2, dimension=3), ME.CoordinateMapKey(4)
    settings = layer.kernel_generator, layer.convolution_mode, x.coordinate_map_key
    feats = layer.conv.apply(x.F, 2 * layer.kernel, *settings, key, x.coordinate_manager)
    torch.testing.assert_close(feats, 2 * layer(x).F)
    assert key == layer(x).coordinate_map_key
    region, _, taps = layer.kernel_generator.get_kernel(x.tensor_stride, False)
    assert (region, taps) == (ME.RegionType.HYPER_CUBE, 27)


def test_listed_pairs_are_summed_averaged_and_pooled():
    rows, cols, size = torch.tensor([2, 0, 2]), torch.tensor([0, 1, 1]), (3, 2)
    feats = torch.tensor([[-1.0], [-3.0]], requires_grad=True)
    sums = ME.MinkowskiSPMMFunction().apply(
        rows, cols, torch.tensor([[1.0], [2], [3]]), size, feats
    )
    assert sums.tolist() == [[-6], [0], [-10]]
    assert torch.autograd.grad(sums.sum(), feats)[0].tolist() == [[1], [5]]
    assert ME.MinkowskiSPMMAverageFunction.apply(rows, cols, size, feats).T.tolist() == [
        [-3, 0, -2]
    ]
    assert ME.MinkowskiDirectMaxPoolingFunction.apply(cols, rows, feats, 3)[2] == -1
    with pytest.raises(ValueError, match="must lie in a matrix"):
        ME.MinkowskiSPMMAverageFunction.apply(cols, rows, size, feats)


def test_a_tensor_rebuilt_from_its_coordinates_still_slices():
    field = ME.TensorField(
        torch.tensor([[1.0], [2], [4]]), torch.tensor([[0, 0.5], [0, -1], [0, 0]])
    )
    x = field.sparse()
    assert ME.SparseTensor(x.F, x.C).slice(field).F.tolist() == [[2.5], [2], [2.5]]


def test_the_inner_manager_lists_the_keys_at_a_stride():
    x = scene()
    kept = ME.MinkowskiPruning()(x, x.F[:, 0] > 0)
    ME.MinkowskiMaxPooling(2, 2, dimension=3)(x)
    keys = x.coordinate_manager._manager.get_coordinate_map_keys([1, 1, 1])
    assert keys == [x.coordinate_map_key, kept.coordinate_map_key]
    assert keys[1] == ME.CoordinateMapKey([1, 1, 1], "pruned")


def test_a_manager_voxelises_a_field_and_gives_the_maps():
    field = ME.TensorField(torch.ones(3, 1), torch.tensor([[0, 2.5], [0, -0.5], [0, 3.5]]))
    manager = field.coordinate_manager
    key, maps = manager.field_to_sparse_insert_and_map(field.coordinate_field_map_key, [2])
    assert manager.get_coordinates(key).tolist() == [[0, 2], [0, -2]]
    assert [each.tolist() for each in maps] == [[0, 1], [0, 1, 0]]


def test_a_model_may_pass_an_inverse_mapping_on_to_its_output():
    x = on_a_line((0, 4, 1), (0, 2, 2), (0, 4, 3))
    y = ME.relu(x)
    y.inverse_mapping = x.inverse_mapping
    assert y.slice(y).F.flatten().tolist() == [1, 2, 1]


def test_the_base_of_pooling_takes_its_mode_as_an_argument():
    layer = ME.MinkowskiPoolingBase(2, 2, 1, None, False, ME.PoolingMode.LOCAL_MAX_POOLING, 1)
    assert layer(on_a_line((0, 0, 1), (0, 1, 5))).F.tolist() == [[5]]


def test_squeeze_and_excitation_gates_each_sample():
    install("minkowski")
    layer = importlib.import_module("MinkowskiEngine.modules.senet_block").SELayer(2, 2)
    x, state = scene(), layer.state_dict()
    for feats, gated in zip(x.decomposed_features, layer(x).decomposed_features, strict=True):
        hidden = (state["fc.0.linear.weight"] @ feats.mean(0) + state["fc.0.linear.bias"]).relu()
        gate = (state["fc.2.linear.weight"] @ hidden + state["fc.2.linear.bias"]).sigmoid()
        torch.testing.assert_close(gated, feats * gate)


def test_a_summary_counts_parameters_and_leaves_no_hooks(capsys):
    install("minkowski")
    summary = importlib.import_module("MinkowskiEngine").utils.summary
    model = nn.Sequential(ME.MinkowskiConvolution(2, 3, 3, dimension=3), ME.MinkowskiLinear(3, 1))
    model[1].requires_grad_(False)
    assert summary(model, scene()) == (166, 162)
    assert "[60, 3] 162" in " ".join(capsys.readouterr().out.split())
    model(scene())
    assert not capsys.readouterr().out
