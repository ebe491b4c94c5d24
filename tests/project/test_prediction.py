"""The example's predictor, on files as surveys deliver them."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

laspy = pytest.importorskip("laspy")
pyproj = pytest.importorskip("pyproj")
pytest.importorskip("matplotlib")

import torch  # noqa: E402
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct  # noqa: E402
from laspy.vlrs.vlrlist import VLRList  # noqa: E402

from benchmarks.prediction import write_copies  # noqa: E402
from examples.segmentation import blocks, data, generated, las, predict, runs  # noqa: E402
from examples.segmentation import train_torch as trainer  # noqa: E402
from examples.segmentation.units import metres_per_unit  # noqa: E402
from support.processes import ROOT  # noqa: E402

FOOT, US_FOOT = 0.3048, 1200 / 3937
SMALL = ["--widths", "8", "16", "--voxel-size", "1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    for seed in range(4):
        generated.write_tile(folder / f"scene{seed}.laz", seed, 16)
    generated.write_tile(folder / "wide.laz", 9, 40)
    return folder


@pytest.fixture(scope="module")
def model(folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    trainer.main([str(folder), str(run), *SMALL, "--steps", "40"])
    return run / "model.safetensors"


@pytest.fixture
def scan(folder):
    return laspy.read(folder / "wide.laz")


@pytest.fixture
def classify(model, tmp_path, monkeypatch):
    """From a scan, or a file, its classified copy."""
    monkeypatch.setattr(predict, "draw", lambda *_, path: path.touch())

    def run(scan, *options, weights=model, out="out.laz"):
        if isinstance(scan, laspy.LasData):
            scan.write(tmp_path / "in.las")
            scan = tmp_path / "in.las"
        predict.main([str(weights), str(scan), str(tmp_path / out), *options])
        return laspy.read(tmp_path / out)

    return run


def rescaled(scan, units, system=None, keys=None):
    """The same integers, so the same places, in other units."""
    header = laspy.LasHeader(point_format=6)
    header.scales = scan.header.scales / units
    if system:
        header.add_crs(pyproj.CRS(system))
    if keys:
        directory = GeoKeyDirectoryVlr()
        directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        directory.geo_keys_header.number_of_keys = len(keys)
        header.vlrs.append(directory)
    return laspy.LasData(header, laspy.PackedPointRecord(scan.points.array, header.point_format))


def agreement(first, second):
    return (np.asarray(first.classification) == np.asarray(second.classification)).mean()


@pytest.mark.parametrize(
    ("units", "system", "keys"),
    [
        ((US_FOOT,) * 3, "EPSG:2263", None),
        ((FOOT, FOOT, 1), "EPSG:2994+5703", None),
        ((1, 1, US_FOOT), "EPSG:26918+6360", None),
        ((US_FOOT, US_FOOT, 1), None, {1024: 1, 3072: 2263, 4099: 9001}),
        ((1, 1, US_FOOT), None, {1024: 1, 3072: 26918, 4096: 6360}),
        ((1, 1, 1), None, {1024: 1, 3072: 26918, 4096: 5103}),
        ((FOOT,) * 3, None, {1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}),
        ((US_FOOT,) * 3, None, {2048: 4269, 3072: 32767, 3076: 9003}),
        ((1, 1, FOOT), "EPSG:26918", {4099: 9002}),
    ],
)
def test_units_come_from_the_header(scan, tmp_path, units, system, keys):
    rescaled(scan, units, system, keys).write(tmp_path / "other.las")
    header = las.read_header(tmp_path / "other.las")
    assert_allclose(metres_per_unit("other.las", header), units, 1e-12)


@pytest.mark.parametrize(
    ("system", "keys", "problem"),
    [
        ("EPSG:2263+5715", None, "depths"),
        (None, {1024: 1, 3072: 26918, 4096: 6358}, "depths"),
        (None, {1024: 1, 3072: 32767, 3076: 32767}, "unit of its own"),
        (None, {1024: 3}, "earth-centred"),
    ],
)
def test_units_are_not_guessed_against_the_header(scan, system, keys, problem):
    with pytest.raises(SystemExit, match=problem):
        metres_per_unit("other.las", rescaled(scan, 1, system, keys).header)


@pytest.mark.parametrize("system", ["EPSG:3857", "EPSG:3857+5703", "EPSG:3395"])
@pytest.mark.parametrize("version", ["WKT1_GDAL", "WKT2_2019"])
def test_mercator_gives_lengths_on_the_ground(system, version):
    header, crs = laspy.LasHeader(point_format=6), pyproj.CRS(system)
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(crs.to_wkt(version)))
    header.mins = header.maxs = np.array([*pyproj.Proj(crs)(10, 60), 0])
    assert_allclose(metres_per_unit("oslo.las", header), [0.5, 0.5, 1], 0.005)


def with_doubles(scan, path, offset, values):
    scan.write(path)
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(np.array(values, "<f8").tobytes())
    return path


@pytest.mark.parametrize("scale", [0, np.nan])
def test_a_damaged_scale_is_named(scan, classify, tmp_path, scale):
    with pytest.raises(SystemExit, match=r"bad\.las.*scales"):
        classify(with_doubles(scan, tmp_path / "bad.las", 131, [scale] * 3))


def test_unset_bounds_still_give_the_ground(scan, tmp_path):
    scan.z = scan.xyz @ [0.2, 0, 1]
    path = with_doubles(scan, tmp_path / "unset.las", 179, [-1e308, 1e308] * 3)
    heights = data.as_tile("unset", data.read_scan(path)).points[:, 2]
    assert np.median(abs(heights[scan.classification == 2])) < 1


def test_feet_give_the_labels_of_metres(scan, classify):
    expected = classify(scan)
    assert agreement(expected, scan) > 0.9
    assert agreement(classify(rescaled(scan, (FOOT, FOOT, 1), "EPSG:2994+5703")), expected) > 0.999
    assert agreement(classify(rescaled(scan, FOOT), "--unit", "foot"), expected) > 0.999


@pytest.mark.parametrize("system", ["EPSG:4326", "EPSG:4269+5703", "EPSG:4978", None])
def test_degrees_are_refused(scan, classify, tmp_path, system):
    with pytest.raises(SystemExit, match="Project it"):
        classify(rescaled(scan, (1e5, 1e5, 1), system))
    assert [path.name for path in tmp_path.iterdir()] == ["in.las"]


def test_a_slope_changes_little(scan, classify):
    flat = classify(scan)
    scan.z = scan.xyz @ [0.2, -0.1, 1]
    assert agreement(classify(scan), scan) > agreement(flat, scan) - 0.01


def test_the_ground_is_found_under_a_wide_roof_and_above_false_echoes():
    rng, scan = np.random.default_rng(0), laspy.create(point_format=6)
    x, y = rng.uniform(0, 120, (2, 150_000))
    height = np.where((abs(x - 50) < 25) & (abs(y - 60) < 25), 9.0, 0)
    height[:20] = -30
    scan.x, scan.y, scan.z = x, y, height + 0.2 * x + 3 * np.sin(y / 40)
    scan.update_header()
    assert abs(data.as_tile("hall", scan).points[:, 2] - height).max() < 1.5


def test_blocks_and_chunks_leave_no_seam(scan, classify, model, monkeypatch):
    tile = data.as_tile("wide", scan)
    whole = runs.classify_points(predict.load_classifier("torch", model)[0], tile, 1.0)
    order = np.random.default_rng(0).permutation(len(whole))
    scan.points = scan.points[order]
    monkeypatch.setattr(las, "CHUNK", 7001)
    monkeypatch.setattr(blocks, "BLOCK_POINTS", 9000)
    calls, run = [], blocks.Blocks.classify
    monkeypatch.setattr(blocks.Blocks, "classify", lambda *args: calls.append(run(*args)))
    assert_array_equal(classify(scan).classification, np.array([2, 5, 6])[whole[order]])
    assert len(calls) > 5


@pytest.mark.parametrize("levels", [1, 2, 3, 4])
def test_the_margin_holds_all_that_the_model_sees(levels):
    widths, coords = [4] * levels, torch.zeros(200, 4, dtype=torch.int32)
    coords[:, 1] = torch.arange(-100, 100)
    model, feats = trainer.build_model(widths).eval(), torch.ones(200, 6, requires_grad=True)
    for parameter in model.parameters():
        parameter.data.fill_(0.1)
    cell = blocks.coarsest_voxel(widths)
    model(trainer.SparseTensor(feats, coords)).feats[100 : 100 + cell].sum().backward()
    seen = coords[feats.grad.any(1), 1]
    reach = max(-seen.min(), seen.max() - cell + 1)
    assert blocks.margin(widths) - 3 <= reach <= blocks.margin(widths)


def test_all_but_the_classes_is_preserved(scan, classify, tmp_path):
    scan.add_extra_dim(laspy.ExtraBytesParams("width", "i2", scales=[0.1], offsets=[0]))
    scan.width = scan.gps_time = np.arange(len(scan.points)) % 100
    scan.withheld = scan.intensity % 2
    scan.header.add_crs(pyproj.CRS("EPSG:2154"))
    scan.header.file_source_id, scan.header.system_identifier = 12, "Releve"
    scan.vlrs.append(laspy.VLR("ours", 1, "short", b"abc"))
    scan.evlrs = VLRList([laspy.VLR("ours", 2, "long", bytes(range(256)) * 300)])
    scan.classification[:] = 1
    scan.write(path := tmp_path / "rich.las")
    path.write_bytes(path.read_bytes().replace(b"Releve", "Relevé".encode("latin-1")))

    result = classify(path, out="out.las")
    before, after = (np.fromfile(each, np.uint8) for each in (path, tmp_path / "out.las"))
    classes = result.header.offset_to_point_data + 16 + 32 * np.arange(len(scan.points))
    assert_array_equal(np.flatnonzero(before != after), classes)
    compressed = classify(path)
    again = classify(tmp_path / "out.laz", out="again.laz")
    assert again.points == result.points
    assert compressed.header.are_points_compressed and compressed.points == result.points
    assert compressed.evlrs[0].record_data == scan.evlrs[0].record_data


def test_copc_loses_only_its_index(scan, classify):
    expected = classify(scan)
    scan.vlrs[:] = [laspy.VLR("copc", 1, "", bytes(160)), laspy.VLR("ours", 1, "", b"abc")]
    scan.evlrs = VLRList([laspy.VLR("copc", 1000, "", bytes(32)), laspy.VLR("ours", 2, "", b"d")])
    result = classify(scan)
    assert result.points == expected.points
    assert [record.user_id for record in (*result.vlrs, *result.evlrs)] == ["ours", "ours"]


def test_las_1_0(scan, classify, tmp_path):
    old = laspy.convert(scan, point_format_id=1, file_version="1.1")
    old.synthetic = old.intensity % 2
    old.write(path := tmp_path / "old.las")
    path.write_bytes(path.read_bytes()[:25] + b"\0" + path.read_bytes()[26:])
    assert laspy.read(path).header.version == "1.0"
    result = classify(path)
    assert agreement(result, classify(scan)) == 1
    assert_array_equal(result.synthetic, old.synthetic)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ([], None),
        (["intensity"], "no intensity,"),
        (["return_number", "number_of_returns"], "no return numbers,"),
        (["intensity", "return_number"], "no intensity or return numbers,"),
    ],
)
def test_missing_attributes_are_named(scan, classify, capsys, fields, named):
    for field in fields:
        scan[field] = np.zeros(len(scan.points), np.uint8)
    capsys.readouterr()
    classify(scan)
    errors = capsys.readouterr().err
    assert named in errors if named else errors == ""


@pytest.mark.parametrize(
    ("options", "kept"), [([], {7, 9, 17, 18}), (["--overwrite"], set()), (["--keep", "14"], {14})]
)
def test_marked_points_are_kept_unless_asked(scan, classify, options, kept):
    scan.classification[:6] = marks = [1, 7, 9, 14, 17, 18]
    for mark, code in zip(marks, classify(scan, *options).classification[:6], strict=True):
        assert code == mark if mark in kept else code in (2, 5, 6)


@pytest.mark.parametrize("count", [1, 3])
def test_a_few_points_of_noise(scan, classify, count):
    scan.points = scan.points[:count].copy()
    scan.classification[:] = 7
    assert list(classify(scan).classification) == [7] * count


def test_an_interruption_leaves_the_earlier_output(scan, classify, tmp_path, monkeypatch):
    classify(scan)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write = laspy.LasWriter.write_points

    def interrupted(writer, points):
        write(writer, points[:10])
        raise KeyboardInterrupt

    monkeypatch.setattr(laspy.LasWriter, "write_points", interrupted)
    with pytest.raises(KeyboardInterrupt):
        classify(tmp_path / "in.las")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It has no such signals.")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_nothing(folder, model, tmp_path, name):
    program = (
        f"import laspy, runpy, signal; signal.signal(signal.{name}, signal.SIG_DFL);"
        f"laspy.LasWriter.write_points = lambda *_: signal.raise_signal(signal.{name});"
        "runpy.run_module('examples.segmentation.predict', run_name='__main__')"
    )
    command = [sys.executable, "-c", program, model, folder / "scene0.laz", tmp_path / "out.laz"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 128 + getattr(signal, name), result.stderr
    assert "Traceback" not in result.stderr and not list(tmp_path.iterdir())


def save_again(model, path, metadata):
    network = trainer.build_model([8, 16])
    trainer.checkpoint.load_weights(network, model)
    trainer.checkpoint.save_weights(network, path, metadata)


def test_weights_that_name_no_heights_keep_their_inputs(scan, classify, model, tmp_path, capsys):
    weights = tmp_path / "first-release.safetensors"
    save_again(model, weights, {"widths": "[8, 16]", "voxel_size": "1.0"})
    scan.z = scan.xyz @ [0.2, 0, 1]
    points = scan.xyz - [*scan.xyz[:, :2].mean(0), np.percentile(scan.z, 1)]
    tile = data.as_tile("wide", scan, "lowest")
    assert_allclose(tile.points, points, 0, 1e-9)
    assert_allclose(tile.echoes[:, 0], scan.intensity / np.median(scan.intensity) - 1)
    expected = runs.classify_points(predict.load_classifier("torch", weights)[0], tile, 1.0)
    capsys.readouterr()
    assert_array_equal(
        classify(scan, weights=weights).classification, np.array([2, 5, 6])[expected]
    )
    assert "--heights terrain" in capsys.readouterr().err
    assert agreement(classify(scan, "--heights", "terrain", weights=weights), classify(scan)) == 1


def test_a_run_that_names_no_heights_resumes_as_it_began(folder, model, tmp_path):
    state = torch.load(model.with_name("progress-torch.pt"))
    del state["metadata"]["heights"]
    torch.save(state, tmp_path / "progress-torch.pt")
    save_again(model, tmp_path / model.name, state["metadata"])
    trainer.main([str(folder), str(tmp_path), *SMALL, "--steps", "41"])
    assert (
        json.loads(trainer.checkpoint.read_metadata(tmp_path / model.name)["heights"]) == "lowest"
    )


@pytest.mark.parametrize("copied", [3, 1])
def test_an_unclassified_tile_is_skipped(folder, scan, tmp_path, capsys, copied):
    for seed in range(copied):
        shutil.copy(folder / f"scene{seed}.laz", tmp_path)
    scan.classification[:] = 1
    scan.write(tmp_path / "unclassified.laz")
    laspy.create().write(tmp_path / "empty.las")
    with pytest.raises(SystemExit, match="has 1") if copied == 1 else contextlib.nullcontext():
        tiles, held_out = data.read_folder(tmp_path, None)
        assert [tile.name for tile in tiles + held_out] == [f"scene{n}.laz" for n in range(3)]
    assert f"Skipping {tmp_path / 'unclassified.laz'}" in capsys.readouterr().err


@pytest.mark.parametrize("is_scattered", [False, True])
def test_the_benchmark_repeats_each_point_once_a_copy(folder, tmp_path, is_scattered):
    source = laspy.read(folder / "scene0.laz")
    count = 4 * len(source.points)
    write_copies([folder / "scene0.laz"], count, is_scattered, tmp_path / "copies.las")
    copies = laspy.read(tmp_path / "copies.las")
    assert len(np.unique(copies.xyz, axis=0)) == 4 * len(np.unique(source.xyz, axis=0))
    assert_array_equal(np.sort(copies.Z), np.sort(source.Z).repeat(4))
