"""The mesh example and benchmark."""

import importlib
import sys

import numpy as np
import pytest

trimesh = pytest.importorskip("trimesh")


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    trimesh.creation.icosphere(2, 3.0).apply_translation([7e5, 0, 0]).export("ball.obj")

    def main(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        importlib.import_module(module).main()

    return main


def test_the_example_returns_the_mesh_and_draws_it(run, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    run("examples.meshes", "ball.obj", "--grid-size", "16", "--output", "back.obj")
    radii = np.linalg.norm(trimesh.load("back.obj").vertices - [7e5, 0, 0], axis=1)
    assert 2.9 < radii.min() <= radii.max() < 3.05
    panels = np.array_split(image.imread(tmp_path / "mesh.png")[..., 0] < 1, 3, axis=1)
    before, voxels, after = (panel.mean() for panel in panels)
    assert 0.4 < before < voxels and after == pytest.approx(before, rel=0.03)


@pytest.mark.parametrize("name", ["absent.obj", "points.obj", "broken.glb"])
def test_the_example_names_a_file_that_it_cannot_use(run, tmp_path, name):
    pytest.importorskip("matplotlib")
    (tmp_path / "points.obj").write_text("v 0 0 0\nv 1 0 0\n", encoding="utf-8")
    (tmp_path / "broken.glb").write_bytes(b"not a mesh")
    with pytest.raises(SystemExit, match=name):
        run("examples.meshes", name)


def test_the_benchmark_runs_and_stops_at_a_wrong_result(run, fe, capsys, monkeypatch):
    arguments = ["ball.obj", "--sizes", "16", "24", "--rounds", "1"] + ["--mlx"] * (
        fe.name == "mlx"
    )
    run("benchmarks.meshes", *arguments)
    assert "| ball.obj | To a mesh, holes filled | 24 |" in capsys.readouterr().out
    name = "mlx_fill_holes" if fe.name == "mlx" else "fill_holes"
    monkeypatch.setattr(fe.api, name, lambda vertices, faces: (vertices, faces[::2]))
    with pytest.raises(SystemExit, match="Wrong result"):
        run("benchmarks.meshes", *arguments)
