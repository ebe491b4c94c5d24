"""The segmentation example, alone and on two local ranks, on small generated tiles."""

import importlib
import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from support.frontends import front_end
from support.processes import ROOT
from support.ranks.launching import free_port, run_together, torchrun

laspy = pytest.importorskip("laspy")
pytest.importorskip("matplotlib")

from examples.segmentation import data, generated, predict  # noqa: E402

SMALL = ["--widths", "8", "16", "--voxel-size", "1"]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    for seed in range(5):
        generated.write_tile(folder / f"scene{seed}.laz", seed, 16)
    return folder


def train(fe, tiles, out, *options):
    trainer = importlib.import_module(f"examples.segmentation.train_{fe.name}")
    trainer.main([str(tiles), str(out), *SMALL, *options])


@pytest.mark.slow
def test_training_learns_and_either_framework_predicts(fe, both, tiles, tmp_path, capsys):
    train(fe, tiles, tmp_path, "--steps", "60")
    assert float(re.search(r"building \S+; mean (\S+)", capsys.readouterr().out)[1]) > 0.85
    source, classes = tiles / "scene4.laz", []
    original = source.read_bytes()
    for other in both:
        out = tmp_path / f"{other.name}.laz"
        predict.main(
            [str(tmp_path / "model.safetensors"), str(source), str(out), "--framework", other.name]
        )
        assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        assert_array_equal(laspy.read(out).xyz, laspy.read(source).xyz)
        classes.append(np.asarray(laspy.read(out).classification))
    assert (classes[0] == classes[1]).mean() >= 0.999
    assert (classes[0] == laspy.read(source).classification).mean() > 0.9
    assert source.read_bytes() == original


@pytest.mark.slow
def test_a_resumed_run_ends_where_an_unbroken_one_does(fe, tiles, tmp_path, monkeypatch):
    options, batch, steps = ["--steps", "6", "--save-every", "3"], data.augmented_batch, []
    train(fe, tiles, tmp_path / "whole", *options)

    def interrupted_once(tiles, size, step):
        steps.append(step)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return batch(tiles, size, step)

    monkeypatch.setattr(data, "augmented_batch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        train(fe, tiles, tmp_path / "broken", *options)
    train(fe, tiles, tmp_path / "broken", *options)
    assert steps == [0, 1, 2, 3, 4, 3, 4, 5]
    whole, broken = (load_file(tmp_path / run / "model.safetensors") for run in ("whole", "broken"))
    for key, value in whole.items():
        assert_array_equal(broken[key], value, err_msg=key)
    with pytest.raises(SystemExit, match="widths"):
        train(fe, tiles, tmp_path / "broken", "--widths", "4")
    (progress,) = (tmp_path / "broken").glob("progress-*")
    for damaged in (b"", progress.read_bytes()[:200]):
        progress.write_bytes(damaged)
        with pytest.raises(SystemExit, match=f"Cannot resume from .*{progress.name}"):
            train(fe, tiles, tmp_path / "broken")


@pytest.mark.parametrize(
    "damage", ["no bytes", "text", "no points", "cut laz", "cut las", "absent"]
)
def test_a_bad_file_is_named(tiles, tmp_path, damage):
    path, scan = (
        tmp_path / ("bad.las" if damage == "cut las" else "bad.laz"),
        laspy.read(tiles / "scene0.laz"),
    )
    if damage == "no points":
        laspy.create().write(path)
    elif damage.startswith("cut"):
        scan.write(path)
        path.write_bytes(path.read_bytes()[: -100 * scan.point_format.size])
    elif damage != "absent":
        path.write_text("" if damage == "no bytes" else "x,y,z\n1,2,3\n")
    with pytest.raises(SystemExit, match=re.escape(str(path))):
        data.read_scan(path)


def test_the_predictor_never_overwrites_its_input(tiles, tmp_path):
    (tmp_path / "alias.laz").symlink_to(tiles / "scene0.laz")
    for out in (tiles / "scene0.laz", tmp_path / "alias.laz"):
        with pytest.raises(SystemExit, match="overwrite"):
            predict.main(["model.safetensors", str(tiles / "scene0.laz"), str(out)])


def test_iou_ignores_unlabelled_points():
    ious = data.class_ious(np.array([0, 0, 1, 1, 2]), np.array([0, 1, 1, 1, -1]))
    assert ious == {"ground": 1 / 2, "vegetation": 2 / 3}


@pytest.mark.slow
def test_ddp_and_fsdp_give_the_single_process_gradients(tiles):
    assert torchrun(ROOT / "tests/support/ranks/torch_rank.py", tiles).count("agrees") == 2


@pytest.mark.slow
def test_the_trainer_runs_under_torchrun(tiles, tmp_path):
    options = [*SMALL, "--steps", 3, "--batch-size", 1]
    output = torchrun("-m", "examples.segmentation.train_torch", tiles, tmp_path, *options)
    assert output.count("IoU") == 1
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
def test_two_mlx_ranks_average_to_the_single_process_gradients(tiles, tmp_path):
    front_end("mlx")
    hosts, script = (
        tmp_path / "hosts.json",
        [ROOT / "tests/support/ranks/mlx_rank.py", tiles, tmp_path],
    )
    hosts.write_text(json.dumps([[f"127.0.0.1:{free_port()}"] for _ in range(2)]))
    run_together((script, {}), *((script, {"MLX_RANK": n, "MLX_HOSTFILE": hosts}) for n in (0, 1)))
    expected = np.load(tmp_path / "0of1.npz")
    for rank in (0, 1):
        actual = np.load(tmp_path / f"{rank}of2.npz")
        assert expected.files and sorted(actual) == sorted(expected)
        for key, value in expected.items():
            assert_allclose(actual[key], value, 1e-4, 1e-6, equal_nan=False, err_msg=key)


def test_mlx_weights_dtype_and_freezing(tiles, tmp_path):
    fe = front_end("mlx")
    from mlx import optimizers

    from examples.segmentation import train_mlx

    batch = data.read_folder(tiles, None)[0][:1]
    model, other = train_mlx.build_model([4, 8]), train_mlx.build_model([4, 8])
    model.stem.freeze()
    before = fe.state(model)
    _, grads = fe.nn.value_and_grad(model, train_mlx.loss_of)(model, batch, 1.0)
    optimizers.SGD(0.1).update(model, grads)
    for key, value in fe.state(model).items():
        if key.endswith("weight"):
            assert (value == before[key]).all() == key.startswith("stem"), key

    model.save_weights(str(tmp_path / "weights.safetensors"))
    other.load_weights(str(tmp_path / "weights.safetensors"))
    voxels = data.voxelize(batch, 1.0)
    x = fe.sparse(voxels.feats, voxels.coords)
    expected = fe.numpy(model.eval()(x).feats)
    assert_array_equal(fe.numpy(other.eval()(x).feats), expected)
    other.set_dtype(fe.xp.float16)
    assert other(x.half()).dtype == fe.xp.float16
    assert_allclose(
        fe.numpy(other(x.half()).feats), expected, rtol=0, atol=4e-3 * abs(expected).max()
    )
