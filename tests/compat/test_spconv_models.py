"""spconv's sums, its own pickles, torch.fx, and what frameworks do to its classes."""

import copy
import functools
import importlib
import pickle

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from sparse3d.compat import install
from support import spconv_models
from support.spconv_cases import line, ones, recorded_by, values
from support.spconv_models import LeafTracer, Network, inputs, library, tensor, unpickled


@functools.cache
def real():
    return recorded_by("spconv_models")


@pytest.fixture(autouse=True)
def spconv(fresh_imports):
    install("spconv")
    return library()


@pytest.mark.slow
def test_functions_and_records_match_real_spconv():
    assert_close(spconv_models.results(), real()["results"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:indices has duplicate")
def test_pairs_match_real_spconv():
    for ours, theirs in zip(spconv_models.pairs_of_every_kind(), real()["pairs"], strict=True):
        assert ours[0] == theirs[0]
        assert_close(ours[1:], theirs[1:])


@pytest.mark.parametrize("kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d"])
@pytest.mark.parametrize("count", [0, 40])
def test_gathering_by_the_pairs_gives_the_layer(spconv, kind, count):
    x = tensor(count=count)
    layer = getattr(spconv, kind)(3, 2, (3, 1, 3), 2, 1, bias=False, indice_key="a")
    out, weight = layer(x), layer.weight.flatten(1, 3)
    record, padded = out.indice_dict["a"], nn.functional.pad(x.features, (0, 0, 0, 1))
    assert_close(torch.einsum("kni,oki->no", padded[record.pair_fwd], weight), out.features)
    assert torch.equal(pickle.loads(pickle.dumps(record)).indice_pairs, record.indice_pairs)
    taps, rows = (record.pair_bwd >= 0).nonzero().T
    assert len(rows) == (record.pair_fwd >= 0).sum()
    assert record.pair_fwd[taps, record.pair_bwd[taps, rows]].tolist() == rows.tolist()


@pytest.mark.slow
def test_every_name_of_spconv_s_package_is_there(spconv):
    its_imports = {"platform", "Path", "Union", "np", "torch"}
    its_machinery = {"constants", "cppcore", "hash"}
    assert set(real()["names"]) - set(vars(spconv)) == its_imports | its_machinery


@pytest.mark.slow
def test_what_spconv_pickled_opens(spconv):
    network = unpickled(real()["network"])
    for model in (network, pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        model.load_state_dict(network.state_dict())
        assert_close(model(*inputs(), 2), real()["output"], atol=1e-4, rtol=0)
    rectified = pickle.loads(pickle.dumps(unpickled(real()["rectified"]))).eval()
    assert rectified(tensor()).features.min() == 0
    x = unpickled(real()["tensor"])
    assert_close(x.dense(), real()["dense"])
    assert spconv.SubMConv3d(4, 1, 3, indice_key="a")(x).features.shape == (120, 1)


def test_a_pickle_with_an_older_layout_is_refused(spconv):
    layer = spconv.SubMConv3d(2, 4, 3)
    layer.weight = nn.Parameter(torch.zeros(3, 3, 3, 4, 2))
    with pytest.raises(ValueError, match=r"before spconv 2\.2"):
        pickle.loads(pickle.dumps(layer))


@pytest.mark.slow
def test_a_tracer_written_for_spconv_gets_spconv_s_graph():
    graphs = [spconv_models.graph_of(Network(norm)) for norm in (None, nn.BatchNorm1d)]
    assert graphs == real()["graphs"]


@pytest.mark.parametrize(
    ("tracer", "norm"), [(fx.Tracer, None), (fx.Tracer, nn.BatchNorm1d), (LeafTracer, None)]
)
def test_a_traced_model_follows_its_input(tracer, norm):
    network, calls = Network(norm), []
    network.down.register_forward_hook(lambda *_: calls.append(1))
    traced = fx.GraphModule(network, tracer().trace(network))
    for seed in (1, 2):
        assert_close(traced(*inputs(seed), 2), network(*inputs(seed), 2))
    assert len(calls) == 4


def test_functions_and_dense_layers_are_traced_and_pickled(spconv):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers = spconv.SubMConv3d(3, 2, 3), nn.Tanh(), spconv.ToDense(), nn.Flatten()
            self.layers = spconv.SparseSequential(*layers)

        def forward(self, x, grid):
            other = spconv.SparseConvTensor.from_dense(grid)
            return self.layers(spconv.functional.sparse_add(x, other))

    model, arguments = Model(), (tensor(1), tensor(2).dense(False))
    assert_close(
        pickle.loads(pickle.dumps(fx.symbolic_trace(model)))(*arguments), model(*arguments)
    )


@pytest.mark.filterwarnings("ignore:indices has duplicate")
def test_sums_have_gradients_and_keep_the_keys_of_a_tensor_with_every_site(spconv):
    add = spconv.functional.sparse_add
    coarse = ones("SparseConv3d", 2, 2, indice_key="a")(line([4, 0], [1, 2], 16))
    inside, outside = (line([x, x], [10, 20]) for x in (2, 1))
    for each in (inside, outside):
        each.spatial_shape = coarse.spatial_shape
        each.features.requires_grad_()
    out = ones("SparseInverseConv3d", 2, "a")(add(coarse, inside.select_by_index([0])))
    assert values(out) == [11, 2] and add(coarse, outside).indice_dict == {}
    assert torch.autograd.grad(out.features.sum(), inside.features)[0].tolist() == [[1], [0]]
    assert values(add(coarse, outside)) == [2, 30, 1]
    assert values(spconv.tables.AddTableMisaligned()([coarse, outside])) == [2, 20, 1]
    with pytest.raises(ValueError, match="equal .channels, spatial_shape"):
        add(coarse, line([0], [1]))


def test_a_framework_may_replace_how_every_sparse_module_loads(spconv, monkeypatch):
    """mmdetection3d converts the layout of old checkpoints so."""
    seen = []
    monkeypatch.setattr(spconv.SparseModule, "_version", 2)
    monkeypatch.setattr(
        spconv.SparseModule,
        "_load_from_state_dict",
        lambda self, state, prefix, metadata, *rest: seen.append((prefix, metadata["version"])),
    )
    model = spconv.SparseSequential(spconv.SubMConv4d(1, 1, 3), nn.BatchNorm1d(1))
    model.load_state_dict(model.state_dict())
    assert seen == [("", 2), ("0.", 2)]


def test_missing_names_explain_themselves():
    package = importlib.import_module("spconv")
    with pytest.raises(AttributeError, match=r"spconv 1\.x"):
        package.SubMConv3d  # noqa: B018
    with pytest.raises(AttributeError, match=r"provide spconv\.other\.$"):
        package.other  # noqa: B018
    with pytest.raises(NotImplementedError, match="rbbox_iou"):
        package.utils.rbbox_iou()


def test_what_models_copy_between_tensors_is_carried(spconv):
    x, layer = line([0], [1]), spconv.SparseSequential(a=ones("SparseConv3d", 2, 2, indice_key=0))
    assert (x.thrust_allocator, x.int8_scale, x.is_quantized) == (None, None, False)
    x.int8_scale = 0.5
    out = layer(x)
    assert out.int8_scale == 0.5 and out._timer.get_all_pair_time() == {}
    spconv.assign_name_for_sparse_modules(layer)
    assert layer.a._sparse_unique_name == "a"
    with pytest.raises(AttributeError, match="no masks"):
        out.indice_dict[0].masks  # noqa: B018
