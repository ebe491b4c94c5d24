"""`mlx_load_model`, and the published configurations."""

import json
import math

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

from mlx.utils import tree_flatten  # noqa: E402

from sparse3d_mlx import trellis2  # noqa: E402
from sparse3d_mlx.checkpoint import mlx_save_weights  # noqa: E402
from sparse3d_mlx.trellis2 import mlx_load_model  # noqa: E402
from support.trellis2_models import (  # noqa: E402
    INDEX,
    array,
    assert_close,
    flow_inputs,
    publish_model,
    recorded_state,
)


def parameters(model):
    return dict(tree_flatten(model.parameters()))


@pytest.mark.parametrize("name", INDEX["models"])
def test_a_model_comes_in_eval_mode_with_the_files_keys(load, name):
    model = load(name)
    assert type(model).__name__ == "Mlx" + INDEX["models"][name]["name"]
    assert not any(module.training for module in model.modules())
    assert parameters(model).keys() == recorded_state(name).keys()
    assert {each.dtype for each in parameters(model).values()} == {mx.float32}


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_a_stem_with_dots_and_files_that_go_away(tmp_path, kind):
    stem = publish_model(tmp_path / "flow_1.3B.v2", "shape_flow")
    model = mlx_load_model(kind(stem))
    (tmp_path / "flow_1.3B.v2.safetensors").write_bytes(b"")
    assert_close(model(*flow_inputs("flow")), "flow/out_feats")


def test_linked_files_as_a_hubs_cache_has(tmp_path):
    publish_model(tmp_path / "model", "shape_flow")
    for suffix in ("json", "safetensors"):
        link = tmp_path / f"model.{suffix}"
        link.symlink_to(link.rename(tmp_path / f"blob{suffix}"))
    assert_close(mlx_load_model(tmp_path / "model")(*flow_inputs("flow")), "flow/out_feats")


def test_a_bfloat16_file_from_pytorch_with_its_position_buffer(tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    stem = publish_model(tmp_path / "model", "structure_flow", dtype="bfloat16")
    state = {key: torch.tensor(a).bfloat16() for key, a in recorded_state("structure_flow").items()}
    files.save_file(state | {"rope_phases": torch.ones(64, 8) * 1j}, f"{stem}.safetensors")
    model = mlx_load_model(stem)
    assert model.dtype == mx.bfloat16
    for key, loaded in parameters(model).items():
        is_product = key.startswith("blocks") and (".to_" in key or ".mlp." in key)
        assert loaded.dtype == (mx.bfloat16 if is_product else mx.float32), key
        np.testing.assert_array_equal(loaded.astype(mx.float32), state[key].float())
    assert mlx_load_model(stem, dtype="float32").dtype == mx.float32


@pytest.mark.parametrize("name", ["shape_encoder", "shape_decoder", "structure_decoder"])
def test_use_fp16_halves_only_the_blocks_products(load, name):
    model = load(name, use_fp16=True)
    for key, loaded in parameters(model).items():
        is_product = "block" in key and "norm" not in key
        assert loaded.dtype == (mx.float16 if is_product else mx.float32), key
    assert model.dtype == mx.float16
    model.convert_to_fp32()
    assert model.dtype == mx.float32


def test_dense_kernels_that_we_saved_are_not_turned_again(load, tmp_path):
    mlx_save_weights(load("structure_decoder"), tmp_path / "structure_decoder.safetensors")
    model = mlx_load_model(tmp_path / "structure_decoder")
    assert_close(model(array("structure_decode/x")), "structure_decode/out")


def test_dense_kernels_load_in_either_layout_whoever_wrote_them(load, tmp_path):
    model, stem = load("structure_decoder"), tmp_path / "structure_decoder"
    x, file = array("structure_decode/x"), f"{stem}.safetensors"
    model.save_weights(file)
    assert_close(mlx_load_model(stem)(x), "structure_decode/out")
    # As `sparse3d.checkpoint.save_weights` writes TRELLIS.2's own class: marked, channels first.
    mlx_save_weights(model, file)
    mark = mx.load(file, return_metadata=True)[1]
    state = {key: mx.array(each) for key, each in recorded_state("structure_decoder").items()}
    mx.save_safetensors(file, state, mark)
    assert_close(mlx_load_model(stem)(x), "structure_decode/out")


def test_each_faulty_key_is_named(tmp_path):
    state = recorded_state("shape_flow")
    del state["blocks.1.modulation"]
    state["rope_phases"] = state["out_layer.bias"]
    state["input_layer.weight"] = state["input_layer.weight"].T.copy()
    state["out_layer.bias"] = np.zeros(4, np.int32)
    with pytest.raises(ValueError, match="does not match the model") as error:
        mlx_load_model(publish_model(tmp_path / "model", "shape_flow", state))
    assert sorted(map(str.strip, str(error.value).splitlines()[1:])) == [
        "blocks.1.modulation: not in the file",
        "input_layer.weight: has shape (4, 32), but the model's has (32, 4)",
        "out_layer.bias: holds integers, but the model's is mlx.core.float32",
        "rope_phases: not in the model",
    ]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("structure_flow", {"patch_size": 2}, "unexpected keyword argument 'patch_size'"),
        ("shape_flow", {"dtype": "int8"}, "dtype must be one of"),
        ("shape_flow", {"pe_mode": "none"}, "pe_mode must be one of"),
        ("shape_flow", {"num_heads": 5}, "num_heads must divide"),
        ("shape_decoder", {"block_type": ["SparseResBlock3d"] * 3}, "got 'SparseResBlock3d'"),
        ("shape_decoder", {"up_block_type": ["SparseResBlockS2C3d"] * 2}, "up_block_type must"),
        ("shape_decoder", {"up_block_type": []}, "up_block_type needs 2 items"),
        ("shape_decoder", {"num_blocks": [1, 1]}, "an item for each level"),
        ("shape_decoder", {"model_channels": [12, 16, 8]}, "channels must be a multiple of 8"),
        ("shape_encoder", {"model_channels": [8, 24, 16]}, "divides 8 \\* channels"),
        ("shape_encoder", {"block_args": [{"depth": 1}] * 3}, "'depth'"),
        ("structure_decoder", {"channels": []}, "length of channels"),
    ],
)
def test_bad_arguments(tmp_path, name, args, message):
    with pytest.raises(ValueError, match=f"Cannot build the .*model.json.*{message}"):
        mlx_load_model(publish_model(tmp_path / "model", name, **args))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"name": "SLatEncoder", "args": {}}), "'SLatFlowModel'.*got 'SLatEncoder'"),
        (json.dumps({"name": "SLatFlowModel", "args": {}}), "missing 6 required"),
        (json.dumps({"models": {}}), "must hold a model's"),
        ("[]", "must hold a model's"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_configurations(tmp_path, text, message):
    stem = publish_model(tmp_path / "model", "shape_flow")
    stem.with_suffix(".json").write_text(text)
    with pytest.raises(ValueError, match=message):
        mlx_load_model(stem)


def test_bad_files(tmp_path):
    weights = publish_model(tmp_path / "model", "shape_flow").with_suffix(".safetensors")
    with pytest.raises(FileNotFoundError, match="without a suffix"):
        mlx_load_model(weights)
    with pytest.raises(TypeError, match="stem must be"):
        mlx_load_model(None)
    weights.write_bytes(weights.read_bytes()[:-2])
    with pytest.raises(ValueError, match="truncated"):
        mlx_load_model(tmp_path / "model")
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="model.safetensors does not exist"):
        mlx_load_model(tmp_path / "model")


WIDTHS, BLOCKS = [1024, 512, 256, 128, 64], [4, 16, 8, 4, 0]
NEXT, ARGS = ["SparseConvNeXtBlock3d"] * 5, [{}] * 5
UP = WIDTHS, 32, BLOCKS, NEXT, ["SparseResBlockC2S3d"] * 4, ARGS
DOWN = WIDTHS[::-1], 32, BLOCKS[::-1], NEXT, ["SparseResBlockS2C3d"] * 4, ARGS
FLOW = {"num_blocks": 30, "num_heads": 12, "mlp_ratio": 5.3334, "pe_mode": "rope"}
FLOW |= {"share_mod": True, "qk_rms_norm": True, "qk_rms_norm_cross": True, "dtype": "bfloat16"}


# The counts are those of TRELLIS.2's own classes.
@pytest.mark.parametrize(
    ("name", "args", "kwargs", "arrays", "numbers"),
    [
        ("FlexiDualGridVaeEncoder", DOWN, {}, 284, 354_385_392),
        ("FlexiDualGridVaeDecoder", (512, *UP), {}, 292, 474_231_463),
        ("SparseUnetVaeDecoder", (6, *UP), {"pred_subdiv": False}, 284, 474_216_006),
        ("ElasticSLatFlowModel", (32, 64, 1536, 1024, 32), FLOW, 640, 1_292_302_880),
        ("SparseStructureFlowModel", (16, 8, 1536, 1024, 8), FLOW, 640, 1_292_179_976),
        ("SparseStructureDecoder", (1, 8, 2, [512, 128, 32]), {}, 74, 73_671_201),
    ],
)
def test_published_sizes_build_without_computing_weights(name, args, kwargs, arrays, numbers):
    before = mx.get_active_memory()
    built = parameters(getattr(trellis2, f"Mlx{name}")(*args, **kwargs))
    assert mx.get_active_memory() - before < 10e6
    assert (len(built), sum(math.prod(each.shape) for each in built.values())) == (arrays, numbers)
