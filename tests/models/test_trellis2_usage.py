"""The models in half precision, quantized, differentiated and given unusual input."""

import copy
import pickle

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

from mlx import nn  # noqa: E402
from mlx.utils import tree_flatten  # noqa: E402

from sparse3d_mlx import trellis2  # noqa: E402
from sparse3d_mlx._autograd.feed_forward import fused_silu  # noqa: E402
from support.processes import ROOT  # noqa: E402
from support.trellis2_models import (  # noqa: E402
    ARRAYS,
    array,
    assert_close,
    disturbed,
    flow_inputs,
    new_model,
    publish_model,
    relative_error,
    tensor,
    values,
)

HALVES = pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.005), ("bfloat16", 0.04)])
WIDE_FLOW = {"model_channels": 64, "cond_channels": 64, "mlp_ratio": 2}


def voxels():
    return tensor("encode", "vertices"), tensor("encode", "intersected")


def guides():
    return [array(f"decode/out_subs_{level}") for level in range(2)]


# For each model, its inputs and the key of its recorded result.
CALLS = {
    "shape_encoder": (voxels, "encode/out_mean"),
    "texture_decoder": (lambda: (tensor("decode_guided"), guides()), "decode_guided/out_feats"),
    "texture_flow": (lambda: flow_inputs("flow_concat"), "flow_concat/out_feats"),
    "plain_flow": (lambda: flow_inputs("flow_defaults"), "flow_defaults/out_feats"),
    "structure_flow": (lambda: flow_inputs("structure_flow"), "structure_flow/out"),
    "structure_decoder": (lambda: [array("structure_decode/x")], "structure_decode/out"),
}


@HALVES
@pytest.mark.parametrize("name", CALLS)
def test_half_precision(load, name, dtype, bound):
    model, (inputs, expected), dtype = load(name), CALLS[name], getattr(mx, dtype)
    x, *others = inputs()
    for cast, given in ((model.convert_to, x), (model.set_dtype, x), (id, x.astype(dtype))):
        cast(dtype)
        out = model(given, *others)
        assert (model.dtype, out.dtype) == (dtype, given.dtype)
        assert 1e-5 < relative_error(out, expected) < bound


@HALVES
def test_a_half_precision_mesh_has_float32_vertices(load, dtype, bound):
    encoder, decoder = load("shape_encoder"), load("shape_decoder")
    decoder.set_dtype(getattr(mx, dtype))
    mesh, _ = decoder(encoder(*voxels()).astype(decoder.dtype))
    assert mesh.vertices.dtype == mx.float32
    assert_close(mesh.vertices, "decode_linked/out_vertices_0", bound / 4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["shape_encoder", "texture_decoder", "plain_flow", "structure_flow"]
)
def test_quantized(name, dtype):
    x, *others = CALLS[name][0]()
    if "flow" in name:
        model = new_model(name, **WIDE_FLOW)
        others[1] = mx.tile(others[1], 6)[..., :64]
    else:
        model = new_model(name, model_channels=[64, 64, 64])
    expected = disturbed(model)(x, *others)
    model.convert_to(dtype)
    nn.quantize(model, bits=8)
    left = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    assert len(left) == 2 and not any("block" in path for path in left)
    assert model.dtype == getattr(mx, dtype)
    assert 1e-5 < relative_error(model(x, *others), expected) < 0.04
    model.convert_to_fp32()
    assert relative_error(model(x, *others), expected) < 0.04


@pytest.mark.parametrize(
    "name", ["shape_encoder", "texture_decoder", "plain_flow", "structure_flow"]
)
def test_layers_too_narrow_to_quantize_stay_as_they_are(load, name):
    model, rounded, inputs = load(name), load(name), CALLS[name][0]()
    with pytest.raises(ValueError, match="bits"):
        nn.quantize(model, bits=7)
    with pytest.warns(UserWarning, match="stay unquantized.* group size, 64"):
        nn.quantize(model)
    quantized = {p for p, layer in model.named_modules() if isinstance(layer, nn.QuantizedLinear)}
    for path, layer in rounded.named_modules():
        if isinstance(layer, nn.Linear) and "." in path and layer.weight.shape[1] % 64 == 0:
            layer.weight = mx.dequantize(*mx.quantize(layer.weight))
            quantized.remove(path)
    assert not quantized
    assert_close(model(*inputs), rounded(*inputs))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_wide_block_gives_the_same_results_and_gradients_in_eval_mode(dtype):
    block, dtype = disturbed(trellis2.MlxSparseConvNeXtBlock3d(64)), getattr(mx, dtype)
    x = tensor("flow")
    x = x.replace(mx.random.normal((x.N, 64), dtype))
    block.set_dtype(dtype)

    def loss(parameters, feats):
        return block.update(parameters)(x.replace(feats)).feats.astype(mx.float32).square().sum()

    def results():
        parameters = block.parameters()
        grads = mx.grad(loss, (0, 1))(parameters, x.feats)
        return [block.update(parameters)(x), *(each for _, each in tree_flatten(grads))]

    evaluated = results()
    block.train()
    for fused, plain in zip(evaluated, results(), strict=True):
        assert relative_error(fused, plain) < 4 * max(mx.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("channels", [1, 2, 37, 64])
def test_silu_on_the_kernels(dtype, channels):
    dtype, rows = getattr(mx, dtype), (1 << 15) // channels + 1
    x = mx.linspace(-30, 30, rows * channels).reshape(channels, rows).T.astype(dtype)
    x[0, 0] = mx.nan
    wide = values(x).astype(np.float64)
    gate, eps = 1 / (1 + np.exp(-wide)), 4 * mx.finfo(dtype).eps
    (out,), (grad,) = mx.vjp(fused_silu, [x], [mx.ones_like(x)])
    np.testing.assert_allclose(values(out), wide * gate, eps, eps)
    for slope in (grad, mx.jvp(fused_silu, [x], [mx.ones_like(x)])[1][0]):
        np.testing.assert_allclose(values(slope), gate * (1 + wide * (1 - gate)), 0, 4 * eps)


@pytest.mark.parametrize("use_checkpoint", [False, True])
def test_the_vae_trains(load, use_checkpoint):
    args = {"block_args": [{"use_checkpoint": use_checkpoint}] * 3}
    vae = nn.Sequential(load("shape_encoder", **args), load("shape_decoder", **args)).train()
    vertices, flags = voxels()

    def loss():
        encoder, decoder = vae.layers
        meshes, duals, logits, true_subs, subs = decoder(encoder(vertices, flags), flags)
        assert [int(sub.sum()) for sub in true_subs] == [subs[1].N, vertices.N]
        assert len(meshes[0].vertices) == len(duals[0].feats) + len(meshes[0].faces) // 4
        terms = [meshes[0].vertices, logits.feats, *(sub.feats for sub in subs)]
        return sum(term.square().mean() for term in terms)

    before, grads = nn.value_and_grad(vae, loss)()
    flat, start = dict(tree_flatten(grads)), dict(tree_flatten(vae.parameters()))
    assert all(mx.abs(grad).max() > 0 for grad in flat.values())
    # A short step down the gradient lowers the loss by its length times the gradient's square.
    step = 0.002 * before / sum(grad.square().sum() for grad in flat.values())
    vae.load_weights([(key, start[key] - step * flat[key]) for key in flat])
    assert (1 - loss() / before).item() == pytest.approx(0.002, rel=0.05)


def test_a_posterior_draw_has_the_predicted_spread(load):
    mx.random.seed(0)
    z, mean, logvar = load("shape_encoder")(*voxels(), sample_posterior=True, return_raw=True)
    assert values((z.feats - mean) * mx.exp(-logvar / 2)).std() == pytest.approx(1, abs=0.15)


def test_a_decoder_that_keeps_no_voxel_gives_empty_meshes(load):
    decoder = load("shape_decoder")
    decoder.blocks[0][-1].to_subdiv.bias -= 1000
    meshes = decoder(tensor("decode"))
    assert [(mesh.vertices.shape, mesh.faces.shape) for mesh in meshes] == [((0, 3), (0, 3))] * 2


def test_resolution_scales_a_mesh_and_holes_are_filled_in_place(load):
    decoder = load("shape_decoder")
    decoder.set_resolution(32)
    mesh, _ = decoder(tensor("decode"))
    assert_close(2 * mesh.vertices + 0.5, "decode/out_vertices_0")
    mesh.fill_holes(1.0)
    assert len(mesh.faces) > len(ARRAYS["decode/out_faces_0"])


def test_the_manuals_pipeline(tmp_path):
    page, namespace = (ROOT / "docs" / "trellis2-mlx.md").read_text(encoding="utf-8"), {}
    exec(page.split("```python\n")[1].split("```")[0], namespace)
    roles = {
        "sparse_structure_flow_model": "structure_flow",
        "sparse_structure_decoder": "structure_decoder",
        "shape_slat_flow_model_512": "shape_flow",
        "tex_slat_flow_model_512": "texture_flow",
        "shape_slat_decoder": "shape_decoder",
        "tex_slat_decoder": "texture_decoder",
    }
    stems = {role: publish_model(tmp_path / role, name) for role, name in roles.items()}
    publish_model(stems["shape_slat_flow_model_512"], "shape_flow", resolution=4)
    settings = {}
    for stage in ("sparse_structure", "shape_slat", "tex_slat"):
        settings[f"{stage}_sampler"] = {"args": {"sigma_min": 1e-5}, "params": {"steps": 2}}
        settings[f"{stage}_normalization"] = {"mean": [0.1] * 4, "std": [2.0] * 4}
    mx.random.seed(0)
    mesh, colours = namespace["generate"](stems, settings, array("flow/cond")[:1])
    assert len(mesh.faces) > 0 and colours.shape == (1, 6)
    # Each voxel's vertex is within the margin of it.
    assert_close((mesh.vertices[: colours.N] + 0.5) * 16, colours.coords[:, 1:] + 0.5, 1)

    exec(page.split("```python\n")[2].split("```")[0], namespace)
    centres = trellis2.MlxMesh((colours.coords[:, 1:] + 0.5) / 16 - 0.5, mesh.faces)
    assert_close(namespace["vertex_attrs"](centres, colours, 16), colours)


def test_each_form_of_conditioning(load):
    model, (x, t, cond) = load("shape_flow"), flow_inputs("flow")
    ragged = model(x, t, [cond[0], cond[1, :2]])
    assert_close(ragged[0], model(x[0], t[:1], cond[:1]))
    assert_close(ragged[1], model(x[1], t[1:], cond[1:, :2]))
    repeated = model(x, t[mx.array([0, 0])], cond[mx.array([0, 0])])
    assert_close(model(x, t[:1], cond[:1]), repeated)
    assert_close(model(x, t[:1], [cond[0]]), repeated)


def test_only_the_sparse_flow_reads_rope_freq(load):
    out = load("structure_flow", rope_freq=[2, 10])(*flow_inputs("structure_flow"))
    assert_close(out, "structure_flow/out")
    out = load("shape_flow", rope_freq=[2, 10])(*flow_inputs("flow"))
    assert relative_error(out, "flow/out_feats") > 0.01


@pytest.mark.parametrize("initialization", ["vanilla", "scaled"])
def test_a_new_flow_model_predicts_no_motion(initialization):
    model = new_model("shape_flow", initialization=initialization)
    assert not values(model(*flow_inputs("flow"))).any()
    deviation = {"vanilla": 32**-0.5, "scaled": 320**-0.5}[initialization]
    assert values(model.blocks[0].self_attn.to_out.weight).std() == pytest.approx(deviation, 0.1)


@pytest.mark.parametrize("name", CALLS)
def test_pickles_and_copies(load, name):
    model, (inputs, expected) = load(name), CALLS[name]
    stored = pickle.dumps(model)
    assert b"trellis2._" not in stored
    for other in (pickle.loads(stored), copy.deepcopy(model)):
        assert_close(other(*inputs()), expected)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("shape_decoder", lambda m: m(tensor("encode", "vertices")), r"\(N, 4\) features"),
        ("shape_decoder", lambda m: m(array("decode/feats")), "x must be a sparse3d_mlx.MlxSparse"),
        ("shape_decoder", lambda m: m.train()(tensor("decode")), r"call model.eval\(\)"),
        ("shape_decoder", lambda m: m(tensor("decode"), guide_subs=guides()), "pred_subdiv=False"),
        ("shape_decoder", lambda m: m.upsample(tensor("decode"), 3), "from 0 to 2, got 3"),
        ("texture_decoder", lambda m: m(tensor("decode")), "Pass as guide_subs"),
        ("texture_decoder", lambda m: m(tensor("decode"), guides()[:1]), "must hold 2"),
        ("texture_decoder", lambda m: m(tensor("decode"), guides()[::-1]), "a row for each row"),
        ("texture_decoder", lambda m: m(tensor("decode"), return_subs=True), "pred_subdiv=True"),
        ("texture_decoder", lambda m: m.upsample(tensor("decode"), 1), "pred_subdiv=True"),
        ("shape_encoder", lambda m: m(*voxels()[::-1]), "vertices needs floating"),
        ("texture_flow", lambda m: m(*flow_inputs("flow")), r"concat_cond, must have \(N, 8\)"),
        ("shape_flow", lambda m: m(tensor("flow"), mx.ones(3), None), r"t must have shape \(2,\)"),
        ("shape_flow", lambda m: m(tensor("flow"), mx.ones(2), None), "cond must be a mlx"),
        ("shape_flow", lambda m: m(*flow_inputs("flow")[:2], mx.ones((5, 12))), r"\(2, L, 12\)"),
        ("shape_flow", lambda m: m.convert_to(mx.int8), "must be floating"),
        ("structure_flow", lambda m: m(mx.ones((1, 4, 2, 2, 2)), 0, 0), r"\(B, 4, 4, 4, 4\)"),
        ("structure_decoder", lambda m: m(mx.ones((1, 2, 2, 2, 4))), "channels first"),
    ],
)
def test_bad_calls(load, name, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(load(name))
