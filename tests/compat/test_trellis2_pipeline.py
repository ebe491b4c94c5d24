"""What `install("trellis2")` changes in TRELLIS.2's own modules, on a stand-in for them."""

import importlib
import json
import re
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import sparse3d
from sparse3d.compat import install
from support.meshes import recorded_mesh, sheet
from support.processes import ROOT

MODULES = {
    "modules/attention/config": """
import os
BACKEND = os.environ.get("ATTN_BACKEND", "flash_attn")
""",
    "modules/image_feature_extractor": """
class DinoV2FeatureExtractor:
    def __call__(self, image):
        return image.cuda(), image.to(device="cuda:0", dtype=float), image.to("cpu")

class DinoV3FeatureExtractor:
    def extract_features(self, image):
        return self.model.layer

    def __call__(self, image):
        return self.extract_features(image.cuda())
""",
    "pipelines/rembg/BiRefNet": """
class BiRefNet:
    def __call__(self, image):
        return image.to("cuda")
""",
    "representations/mesh/base": """
import cumesh

class Mesh:
    device = "cpu"

    def fill_holes(self, limit):
        mesh = cumesh.CuMesh()
        mesh.init(self.vertices.cuda(), self.faces.cuda())
        mesh.get_edges()
        mesh.fill_holes(limit)
        self.vertices, self.faces = mesh.read()
""",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        path = tmp_path / "trellis2" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ATTN_BACKEND", raising=False)

    def installed(name):
        install("trellis2")
        return importlib.import_module(f"trellis2.{name}")

    return installed


@pytest.mark.parametrize("chosen", [None, "flash_attn", "naive"])
def test_dense_attention_defaults_to_sdpa(load, monkeypatch, chosen):
    if chosen:
        monkeypatch.setenv("ATTN_BACKEND", chosen)
    assert (chosen or "sdpa") == load("modules.attention.config").BACKEND


def test_cuda_means_the_models_device_within_its_call_alone(load):
    original, image = torch.Tensor.cuda, torch.zeros(2)
    extractor = load("modules.image_feature_extractor").DinoV2FeatureExtractor()
    remover = load("pipelines.rembg.BiRefNet").BiRefNet()
    extractor.model = remover.model = torch.nn.Linear(1, 1, device="meta")
    results = *extractor(image), remover(image)
    assert [each.device.type for each in results] == ["meta", "meta", "cpu", "meta"]
    assert results[1].dtype == torch.float64
    with pytest.raises(AttributeError):
        remover(None)
    assert torch.Tensor.cuda is original and not torch.overrides.has_torch_function((image,))


class Backbone(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(4, eps=3)

    def forward(self, image):
        return SimpleNamespace(last_hidden_state=self.norm(image.exp()))


def test_the_extractor_ends_in_a_plain_norm_and_leaves_the_model_as_it_was(load):
    extractor, image = (
        load("modules.image_feature_extractor").DinoV3FeatureExtractor(),
        torch.eye(4),
    )
    extractor.model = Backbone()
    before = extractor.model(image).last_hidden_state
    assert torch.equal(extractor(image), torch.nn.functional.layer_norm(image.exp(), (4,)))
    assert torch.equal(extractor.model(image).last_hidden_state, before)


def test_a_mesh_fills_its_holes_on_its_own_device(load):
    mesh = load("representations.mesh.base").Mesh()
    mesh.vertices, mesh.faces = map(torch.from_numpy, sheet(1))
    mesh.fill_holes(5)
    assert len(mesh.faces) == 6 and mesh.faces.is_cpu


@pytest.mark.parametrize(("cards", "is_imported"), [(0, False), (1, False), (0, True)])
def test_a_real_cumesh_is_kept_if_it_can_run(load, tmp_path, monkeypatch, cards, is_imported):
    (tmp_path / "cumesh.py").write_text("CuMesh = 'real'", encoding="utf-8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    real = ModuleType("cumesh")
    real.CuMesh = "real"
    monkeypatch.setitem(sys.modules, "cumesh", real)  # Also forgets whichever is imported.
    if not is_imported:
        del sys.modules["cumesh"]
    base = load("representations.mesh.base")
    assert (base.cumesh.CuMesh == "real") == bool(cards or is_imported)
    assert hasattr(base.Mesh.fill_holes, "__wrapped__") == (base.cumesh.CuMesh != "real")


PAGE = (ROOT / "docs/migrating/trellis2.md").read_text(encoding="utf-8")


def test_to_glb_points_to_the_recipe():
    install("trellis2")
    with pytest.raises(NotImplementedError, match="docs/migrating/trellis2.md") as raised:
        importlib.import_module("o_voxel").postprocess.to_glb(vertices=None, remesh=True)
    heading = re.search('"(.*)"', str(raised.value))[1]
    assert f"\n## {heading}\n" in PAGE


def test_the_recipe_writes_a_coloured_two_sided_glb(tmp_path):
    trimesh = pytest.importorskip("trimesh")
    vertices, faces = sparse3d.voxels_to_mesh(*sparse3d.mesh_to_voxels(*recorded_mesh("box"), 8))
    attrs = torch.tensor([0.5, 1.2, 0, 0.25, 0.75, 1]).repeat(len(vertices), 1)
    attrs[:, 2] = vertices[:, 2] > 0
    layout = {"base_color": slice(0, 3), "metallic": slice(3, 4), "roughness": slice(4, 5)}
    mesh = SimpleNamespace(
        vertices=vertices, faces=faces, layout=layout, query_vertex_attrs=lambda: attrs
    )
    namespace = {}
    exec(re.search(r"^def export_glb.*?(?=^```)", PAGE, re.M | re.S)[0], namespace)
    namespace["export_glb"](mesh, tmp_path / "model.glb")

    read = trimesh.load(tmp_path / "model.glb", process=False).to_geometry()
    assert np.array_equal(read.faces, faces) and np.allclose(read.vertices[:, 1], vertices[:, 2])
    data = (tmp_path / "model.glb").read_bytes()
    header = json.loads(data[20 : 20 + int.from_bytes(data[12:16], "little")])
    (primitive,), (material,) = header["meshes"][0]["primitives"], header["materials"]
    assert material["doubleSided"] and material["pbrMetallicRoughness"]["metallicFactor"] == 0.25
    colours = header["accessors"][primitive["attributes"]["COLOR_0"]]
    assert (colours["min"], colours["max"]) == ([55, 255, 0, 255], [55, 255, 255, 255])
