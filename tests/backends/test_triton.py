"""The `triton` backend without a GPU: its interpreter, its compiler, and its tables.

SPARSE3D_TEST_TRITON may name a folder with another Triton release, to be used instead.
"""

import importlib.util
import itertools
import os
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sparse3d import _triton
from sparse3d._backends import portable
from sparse3d._triton import cards
from sparse3d._triton.tiles import choose_tile
from sparse3d_shared._backends.choice import BackendBroken
from support.frontends import Torch
from support.oracle import check_layer, line, random_sites
from support.processes import ROOT, run_python

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
RELEASE = os.environ.get("SPARSE3D_TEST_TRITON")

KERNEL_TESTS = "tests/backends/test_triton_kernels.py"
INTERPRETED_TESTS = {
    "layers": [KERNEL_TESTS, "-k", "test_layers"],
    "guards": [KERNEL_TESTS, "-k", "fault or verdict or first_use"],
    "plans and sums": [KERNEL_TESTS, "-k", "not (test_layers or fault or verdict or first_use)"],
    "stated cases": [
        "tests/ops/test_accuracy.py::test_half_precision_accumulates_in_float32[fast-torch-float16]",
        "tests/ops/test_accuracy.py::test_non_finite_values_reach_only_their_neighbours[fast-torch-float16]",
        *(
            f"tests/ops/test_cases.py::test_{name}[fast-torch]"
            for name in ("empty", "border", "non_contiguous", "row_order", "weight_layout")
        ),
    ],
}


def run_with_triton(script, **environment):
    if RELEASE:
        folder = os.path.abspath(RELEASE)
        choice = f"sys.path.insert(0, {folder!r}); import triton\n"
        script = f"{choice}assert triton.__file__.startswith({folder!r})\n{script}"
    return run_python(script, cwd=ROOT, SPARSE3D_TEST_DEVICE="cpu", **environment)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("part", INTERPRETED_TESTS)
def test_kernels_in_the_interpreter(part):
    tests = INTERPRETED_TESTS[part]
    script = f"import pytest; sys.exit(pytest.main(['-q', '-p', 'no:cacheprovider', *{tests}]))"
    assert "skipped" not in run_with_triton(script, TRITON_INTERPRET=1)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    "architecture", ["sm_80", "sm_90", "sm_100", "sm_120", "gfx942", "gfx1100"]
)
def test_kernels_compile(architecture):
    is_blackwell = architecture in ("sm_100", "sm_120")
    if is_blackwell and not RELEASE and metadata.version("triton").startswith("3.2."):
        pytest.skip("Triton 3.2 is older than this card")
    script = f"from support.compiling import check_target; check_target({architecture!r})"
    assert run_with_triton(f"{script}; print('compiled')", TRITON_INTERPRET=0) == "compiled"


@pytest.mark.slow
@needs_triton
def test_the_real_launcher_accepts_every_kernel():
    script = "from support.launching import check_launches; check_launches(); print('launched')"
    assert run_with_triton(script, TRITON_INTERPRET=0) == "launched"


@pytest.mark.slow
@needs_triton
def test_the_benchmark_of_host_time_runs():
    script = "from benchmarks import gpu_host; gpu_host.main(['--rounds', '1', '--calls', '1'])"
    assert "| The layer |" in run_with_triton(script, TRITON_INTERPRET=0)


@pytest.mark.slow
@needs_triton
def test_the_gpu_benchmark_runs():
    script = """
from support import interpreting; interpreting.imitate_a_gpu()
from benchmarks import gpu
gpu.main(["--device", "cpu", "--shells", "3:4", "--rounds", "1", "--size-rows", "30"])
"""
    output = run_with_triton(script, TRITON_INTERPRET=1, SPARSE3D_BACKEND="triton")
    assert "| shell3 | 4 |" in output and "right to the last row" in output


@pytest.mark.parametrize(
    ("hip", "properties", "outcome"),
    [
        (None, {"major": 7, "minor": 0}, "the GPU is sm_70"),
        (None, {"major": 7, "minor": 5}, "the GPU is sm_75"),
        ("6.4", {"major": 9, "minor": 0, "gcnArchName": "gfx906:xnack-"}, "the GPU is gfx906"),
        (None, {"major": 12, "minor": 0}, "Triton was asked for"),
        ("6.4", {"gcnArchName": "gfx942:sramecc+:xnack-"}, "Triton was asked for"),
    ],
)
def test_the_architecture_is_checked_before_triton_loads(monkeypatch, hip, properties, outcome):
    properties = SimpleNamespace(multi_processor_count=80, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(_triton, "card_of", cards.card_of.__wrapped__)
    monkeypatch.setattr(_triton, "_import_planner", lambda: "Triton was asked for")
    with pytest.raises(BackendBroken, match=outcome):
        _triton.load_planner(torch.device("cuda", 0))


@pytest.mark.slow
def test_forcing_it_without_a_gpu_or_without_triton_raises():
    script = """
        import os
        from support import frontends
        fe = frontends.Torch()
        for os.environ["TRITON_INTERPRET"] in "01":
            try:
                fe.backend_name(fe.sparse([1], [0, 0, 0, 0]))
            except ValueError as error:
                print(error)
    """
    on_cpu, absent = run_python(script, absent=["triton"], SPARSE3D_BACKEND="triton").splitlines()
    assert "the tensor is on cpu" in on_cpu and "Triton did not load" in absent


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "gfx942", "gfx1201"])
def test_every_layer_has_a_tile_that_is_not_mostly_padding(architecture):
    card, widths = cards.Card(architecture, 1), [1, 16, 17, 48, 96, 160, 192, 384, 1000, 4096]
    for precision, ins, outs in itertools.product(["half", "tf32", "float32"], widths, widths):
        gather, weight = (choose_tile(card, p, precision, ins, outs) for p in ("gather", "weight"))
        assert 128 % weight.depth == 0  # Pairs are read unmasked, in runs of 128.
        for channels, block in [
            *((outs, block) for block in (gather.columns, weight.rows)),
            *((ins, block) for block in (gather.depth, weight.columns)),
        ]:
            assert block >= 16 and -channels % block < max(16, channels)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_portable_as_it_runs_on_tensor_cores(monkeypatch, dtype):
    monkeypatch.setattr(portable, "_uses_im2col", lambda feats, groups: feats.itemsize == 2)
    monkeypatch.setattr(portable, "_IM2COL_ELEMENTS", 20_000)
    fe, coords = Torch(), random_sites(np.random.default_rng(0), 200)
    with fe.use_backend("portable"):
        check_layer(fe, coords, (19, 7), 3, dtype=dtype)
        check_layer(fe, coords, (19, 7), 3, True, dtype, stride=2)
        check_layer(fe, line(7), (2, 3), 3, True, dtype, stride=2, padding=0, extent=(8, 8, 8))
