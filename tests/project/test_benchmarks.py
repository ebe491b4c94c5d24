"""The CPU benchmarks run on tiny inputs, and stop at a wrong result. No time is checked."""

import importlib
import math
import multiprocessing
import sys
import time

import numpy as np
import pytest

import sparse3d
from benchmarks.baselines import HAS_SPCONV
from benchmarks.budget import Budget
from benchmarks.measure import peak_growth
from benchmarks.workloads import sphere_shell
from sparse3d._compile.attributes import TRACES_SITES
from support.processes import ROOT, run_python

LAYER, NETWORK = "--channels 8", "--only tiny --widths 4 8"
EXPECTED_ROWS = {
    "cpu": (LAYER, "| tiny | 8 |"),
    "rate": (LAYER, "| tiny | 8 |"),
    "half": (LAYER, "\n| Forward and backward, bfloat16 |"),
    "scale": (LAYER, "| Two clusters a million cells apart |"),
    "dimensions": ("--frames 2", "| tiny | cpu | cross |"),
    "latency": ("", "| Of a later process |"),
    "layers": (LAYER, "| tiny | Upsample |"),
    "adapters": (NETWORK, "| MinkowskiEngine | Deep U-Net | tiny | Inference |"),
    "redirect": (NETWORK, "| Detector | tiny | Inference |"),
    "networks": (NETWORK, "| Training step | Sites |"),
    "tiles": ("--widths 4 --voxels 2000 --max-voxels 1200", "| tiny |"),
    "training": (NETWORK, "| tiny | PyTorch |"),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")


@pytest.fixture
def arguments(tmp_path):
    np.savez(tmp_path / "tiny.npz", coords=sphere_shell(12).astype(np.int16))
    return lambda name: [name, str(tmp_path), "--rounds", "1", *EXPECTED_ROWS[name][0].split()]


def test_the_generated_shell_is_the_stated_one():
    assert len(sphere_shell(64)) == 15192


@pytest.mark.slow
def test_each_benchmark_runs(arguments):
    # In a process of its own, since some import the real spconv.
    script = f"""
        import importlib, os
        from benchmarks import latency, rate
        rate.DENSE_SIDE, latency.CALLS = 64, 2
        first = latency.first_convolution  # With the suite's cache, to spare a compilation.
        latency.first_convolution = lambda _: first(os.environ.get("NUMBA_CACHE_DIR", ""))
        for sys.argv in {[arguments(name) for name in EXPECTED_ROWS]}:
            print("<report>")
            importlib.import_module("benchmarks." + sys.argv[0]).main()
    """
    reports = dict(
        zip(EXPECTED_ROWS, run_python(script, cwd=ROOT).split("<report>")[1:], strict=True)
    )
    assert [name for name, (_, row) in EXPECTED_ROWS.items() if row not in reports[name]] == []
    (row,) = (line for line in reports["networks"].splitlines() if "| tiny, shuffled |" in line)
    assert any(map(str.isdigit, row.split("|")[5])) == HAS_SPCONV


@pytest.mark.slow
def test_the_onnx_benchmark_runs():
    pytest.importorskip("onnxruntime")
    if not TRACES_SITES:
        pytest.skip("export_onnx needs PyTorch 2.12")
    script = """
        from benchmarks import onnx_runtime
        sys.argv[1:] = "--networks Detector --widths 4 --resolution 12 --rounds 1".split()
        onnx_runtime.main()
    """
    assert "| Detector | shell12 |" in run_python(script, cwd=ROOT)


@pytest.mark.parametrize("name", ["rate", "half", "scale"])
def test_a_wrong_result_stops_a_benchmark(name, arguments, monkeypatch):
    convolve = sparse3d.sparse_conv3d
    monkeypatch.setattr(sparse3d, "sparse_conv3d", lambda x, w: convolve(x, w.flip(1)))
    monkeypatch.setattr(sys, "argv", arguments(name))
    with pytest.raises(SystemExit, match="Wrong result"):
        importlib.import_module(f"benchmarks.{name}").main()


def test_the_gpu_benchmark_names_what_it_has_no_time_for(capsys):
    importlib.import_module("benchmarks.gpu").main(
        ["--device", "cpu", "--shells", "3:4", "--minutes", "0"]
    )
    output = capsys.readouterr().out
    assert "left out: shell3 with 4 channels" in output and "left out: the size check" in output


@pytest.mark.slow
def test_preparation_is_cut_short_by_a_budget_and_hides_no_error():
    assert Budget(math.inf).prepare(time.sleep, [(0,)]) == []
    assert Budget(0.01).prepare(time.sleep, [(3600,)] * 3) == [(3600,)] * 3
    assert multiprocessing.active_children() == []
    with pytest.raises(ValueError, match="non-negative"):
        Budget(math.inf).prepare(time.sleep, [(-1,)])


@pytest.mark.slow
@on_linux
def test_every_limit_refuses_under_a_memory_cap():
    output = run_python("from benchmarks import limits; limits.main()", cwd=ROOT)
    assert "| Rows of a tensor |" in output


@on_linux
def test_peak_growth_sees_memory_that_is_freed_again():
    assert 60 << 20 < peak_growth(lambda: np.ones(64 << 20, np.uint8).sum()) < 80 << 20
