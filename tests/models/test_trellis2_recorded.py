"""Every case recorded from TRELLIS.2's own models and sampler."""

import numpy as np
import pytest

mx = pytest.importorskip("mlx.core")

from sparse3d_mlx import trellis2  # noqa: E402
from support.trellis2_models import (  # noqa: E402
    ARRAYS,
    INDEX,
    array,
    assert_close,
    flow_inputs,
    tensor,
)

FLOWS = ["flow", "flow_concat", "flow_defaults", "structure_flow"]
SAMPLES = ["sample_shape", "sample_texture", "sample_structure"]
pytestmark = pytest.mark.usefixtures("backend")


def assert_equal(actual, key):
    np.testing.assert_array_equal(np.array(actual), ARRAYS[key], strict=True)


def encode(load):
    inputs = tensor("encode", "vertices"), tensor("encode", "intersected")
    return load("shape_encoder")(*inputs, return_raw=True)


def output_of(case):
    return f"{case}/out" if f"{case}/out" in ARRAYS else f"{case}/out_feats"


def test_no_case_is_left_out():
    others = {"encode", "decode", "decode_linked", "decode_guided", "structure_decode"}
    assert set(INDEX["cases"]) == {*FLOWS, *SAMPLES, *others}


def test_encode(load):
    latent, mean, logvar = encode(load)
    assert_equal(latent.coords, "encode/out_coords")
    assert_close(latent, "encode/out_mean")
    assert_close(mean, "encode/out_mean")
    assert_close(logvar, "encode/out_logvar")


@pytest.mark.parametrize("case", ["decode", "decode_linked"])
def test_decode(load, case):
    decoder = load("shape_decoder")
    latent = tensor(case) if case == "decode" else encode(load)[0]
    voxels = trellis2.MlxSparseUnetVaeDecoder.__call__(decoder, latent)
    assert_equal(voxels.coords, f"{case}/out_coords")
    assert_close(voxels, f"{case}/out_feats")
    first, second = decoder(latent)
    for number, mesh in enumerate([first, second]):
        assert_close(mesh.vertices, f"{case}/out_vertices_{number}")
        assert_equal(mesh.faces, f"{case}/out_faces_{number}")


def test_subdivisions_and_the_decoder_that_they_guide(load):
    decoder = load("shape_decoder")
    _, subs = decoder(tensor("decode"), return_subs=True)
    assert_close(subs[0], "decode/out_subs_0")
    assert_close(subs[1], "decode/out_subs_1")
    for levels, key in enumerate(["coords", "upsample_1", "out_coords"]):
        assert_equal(decoder.upsample(tensor("decode"), levels), f"decode/{key}")
    voxels = load("texture_decoder")(tensor("decode_guided"), guide_subs=subs)
    assert_equal(voxels.coords, "decode_guided/out_coords")
    assert_close(voxels, "decode_guided/out_feats")


@pytest.mark.parametrize("case", FLOWS)
def test_flow(load, case):
    assert_close(load(INDEX["cases"][case]["model"])(*flow_inputs(case)), output_of(case))


def test_structure_decode(load):
    assert_close(load("structure_decoder")(array("structure_decode/x")), "structure_decode/out")


@pytest.mark.parametrize("case", SAMPLES)
def test_sample(load, case):
    model, params = load(INDEX["cases"][case]["model"]), INDEX["cases"][case]["params"]
    noise = array(f"{case}/noise") if case == "sample_structure" else tensor(case, "noise")
    if case == "sample_texture":
        params = params | {"concat_cond": tensor(case, "concat_cond")}
    cond, sampler = array(f"{case}/cond"), trellis2.MlxFlowEulerGuidanceIntervalSampler(1e-5)
    result = sampler.sample(model, noise, cond, mx.zeros_like(cond), verbose=False, **params)
    assert_close(result.samples, output_of(case))
