"""The real Metal source, run as C++ through each front end's own launch code."""

import io
import warnings
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d_shared import BackendWarning, use_backend
from sparse3d_shared._backends import choice
from sparse3d_shared._backends import first_run as _first_run
from sparse3d_shared._backends.metal import backend, kernels
from sparse3d_shared._cli import self_check
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from support.accuracy_cases import (
    GEOMETRIES,
    check_half_precision_accumulates_in_float32,
    check_non_finite_values_reach_only_their_neighbours,
)
from support.frontends import front_end
from support.metal_emulation import COMPILER, Emulator, emulate_mlx, emulate_torch
from support.oracle import check_layer, line, random_sites
from support.strategies import geometries, site_arrays

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(COMPILER is None, reason="the emulator needs Linux and g++"),
]

EMULATE = {"torch": emulate_torch, "mlx": emulate_mlx}


@pytest.fixture(params=list(EMULATE))
def fe(request):
    """The emulator works on CPU tensors, whichever device the other tests use."""
    return front_end(request.param)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("metal"))


@pytest.fixture
def gpu(fe, emulator, monkeypatch):
    """The emulator, as the front end's GPU. The backend is chosen automatically."""
    EMULATE[fe.name](emulator, monkeypatch)
    emulator.launches.clear()
    with use_backend("auto"):
        yield emulator


@pytest.fixture
def metal(gpu):
    with use_backend("metal"):
        yield gpu


@pytest.fixture
def first_run(gpu, monkeypatch):
    monkeypatch.setattr(_first_run, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())


def edit_source(monkeypatch, stem, old, new):
    read = kernels._read
    assert old in read(stem)
    monkeypatch.setattr(
        kernels, "_read", lambda name: read(name).replace(old, new) if name == stem else read(name)
    )


def sites(count, extent=(4, 4, 4)):
    return random_sites(np.random.default_rng(count), count, extent)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_layers(fe, metal, name):
    kernel, geometry = GEOMETRIES[name]
    for inverse in (False, True):
        check_layer(fe, sites(70), (11, 7), kernel, inverse, **geometry)
    assert metal.launches


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_kernel_in_every_precision(fe, metal, dtype):
    for channels, groups in [((19, 7), 1), ((35, 66), 1), ((5, 5), 5)]:
        check_layer(fe, sites(70), channels, (3, 1, 3), dtype=dtype, groups=groups)
    check_non_finite_values_reach_only_their_neighbours(fe, dtype)
    if dtype != "float32":
        check_half_precision_accumulates_in_float32(fe, dtype)


@pytest.mark.parametrize(
    ("rows", "channels"),
    [(1, (1, 1)), (2, (3, 17)), (128, (32, 32)), (65, (64, 64)), (20, (300, 5)), (9, (65, 130))],
)
def test_sizes_around_the_tiles(fe, metal, rows, channels):
    check_layer(fe, sites(rows), channels, (1, 3, 3))


@pytest.mark.parametrize(("channels", "groups"), [((6, 40), 2), ((18, 27), 3), ((66, 68), 2)])
def test_groups(fe, metal, channels, groups):
    check_layer(fe, sites(70), channels, (3, 1, 2), groups=groups)
    check_layer(fe, sites(70), channels, 2, True, groups=groups, stride=2)


@pytest.mark.parametrize(("groups", "row_work"), [(1, 3 * 32 * 32), (3, 3 * 3 * 16)])
def test_several_splits_and_launches(fe, metal, monkeypatch, groups, row_work):
    monkeypatch.setattr(kernels, "_TILED_SPLIT_ROWS", 600)
    monkeypatch.setattr(kernels, "LAUNCH_WORK", 1250 * row_work)
    check_layer(fe, sites(1500, (12, 12, 12)), (3, 3), (1, 1, 3), groups=groups)
    assert len(metal.launches) >= 6


@settings(max_examples=10)
@given(site_arrays(), geometries(), st.booleans())
def test_any_sites_and_geometry(fe, metal, coords, geometry, inverse):
    check_layer(fe, coords, (2, 3), geometry[0], inverse, **geometry[1])


def test_no_rows(fe, metal):
    check_layer(fe, line(), (2, 3), 3)
    check_layer(fe, line(7), (2, 3), 3, True, stride=2, padding=0, extent=(8, 8, 8))


def test_strided_operands(fe, metal):
    x = fe.sparse([[1, 0], [2, 0], [4, 0]], line(0, 1, 2))
    weight = fe.xp.broadcast_to(fe.array([1], "float32"), (1, 3, 3, 3, 1))
    assert fe.list(fe.sparse_conv3d(x.replace(x.feats[:, :1]), weight)) == [3, 7, 6]


def test_the_widest_layers_go_to_matmul(fe, metal):
    x = fe.sparse(np.ones((1, 257)), line(0))
    assert fe.backend_name(x) == "metal"
    metal.launches.clear()
    y = fe.sparse_conv3d(x, fe.array(np.ones((257, 1, 1, 1, 257)), "float32"))
    assert (fe.list(y), metal.launches) == ([257] * 257, [])


def test_float64_is_passed_over(fe, gpu):
    assert fe.backend_name(fe.sparse([1], line(0), dtype="float64")) == "portable"


@given(st.integers(1, 3_000_000), *[st.sampled_from([1, 3, 64, 256])] * 3)
def test_launches_are_short_and_cover_each_row_once(rows, groups, group_in, group_out):
    problem = kernels.Problem(rows // groups + 1, 27, groups, group_in, group_out)
    for launches in (
        list(problem.gather_launches(problem.strips("gather"), False)),
        list(problem.gradient_launches(problem.strips("gradient"))),
    ):
        ends = [launch.rows.stop for launch in launches]
        assert [launch.rows.start for launch in launches] + [problem.rows] == [0, *ends]
        assert max(np.diff([0, *ends])) * 27 * groups * group_in * group_out <= 2**35


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_pytorch_ends_a_command_before_it_grows_long(fe, metal, monkeypatch):
    x, layer = fe.sparse([1], line(0)), fe.ones_layer("SparseConv3d", 3)
    layer(x)
    monkeypatch.setattr("sparse3d._backends.metal.LAUNCH_WORK", 27 * 32 * 32)
    metal.launches.clear()
    for _ in range(9):
        layer(x)
    assert [n for n, each in enumerate(metal.launches) if each == "wait"] == [0, 5, 10]


@pytest.mark.parametrize("transform", ["compile", "checkpoint"])
def test_mlx_transformations_keep_the_kernels(emulator, monkeypatch, transform):
    """No kernel can run on a traced array here, so the graph is read instead."""
    fe = front_end("mlx")
    mx, x = fe.xp, fe.sparse(np.ones((9, 2)), line(*range(9)))
    with monkeypatch.context() as patch, use_backend("auto"):
        patch.setattr(_first_run, "_faults", {})
        module = emulate_mlx(emulator, patch)
        names = []
        mx.compile(lambda feats: names.append(fe.backend_name(x.replace(feats))) or feats)(x.feats)
        verdicts = _first_run._faults
    assert names == ["metal"]  # The first-run guard works inside a trace.

    def loss(feats, weight):
        return fe.sparse_conv3d(x.replace(feats), weight).feats.square().sum()

    module._built.cache_clear()
    monkeypatch.setattr(module, "_is_on_gpu", lambda: True)
    monkeypatch.setattr(_first_run, "_faults", verdicts)
    graph, step = io.StringIO(), mx.grad(getattr(mx, transform)(loss), (0, 1))

    def trace(feats, weight):
        mx.export_to_dot(graph, *step(feats, weight))
        return -feats

    with use_backend("metal"):
        mx.export_function(lambda record: None, trace, x.feats, mx.ones((2, 3, 3, 3, 2)))
    assert graph.getvalue().count("CustomKernel") >= 3
    assert "Matmul" not in graph.getvalue()


@pytest.mark.parametrize(
    ("stem", "old", "new", "reason"),
    [
        ("gather_direct", "float sum = 0.0f;", "misspelt;", "(?s)first run failed.*misspelt"),
        ("gradient_direct", "float sum = 0.0f;", "float sum = 1.0f;", "weight gradient differs"),
    ],
)
def test_a_broken_kernel_warns_once_and_falls_back(
    fe, first_run, monkeypatch, stem, old, new, reason
):
    edit_source(monkeypatch, stem, old, new)
    x, layer = fe.sparse([1, 2, 4], line(0, 1, 2)), fe.ones_layer("SparseConv3d", 3)
    with pytest.warns(BackendWarning, match=reason):
        assert fe.list(layer(x)) == [3, 7, 6]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fe.backend_name(x) == "portable"
    with use_backend("metal"), pytest.raises(ValueError, match=reason):
        layer(x)


def test_maps_without_numba_warn_once(fe, metal, monkeypatch):
    def broken():
        raise choice.BackendBroken("Numba did not load")

    for module in ("host_search", "metal.backend"):
        monkeypatch.setattr(f"sparse3d_shared._backends.{module}.load_kernels", broken)
    backend._warn_without_numba.cache_clear()
    layer = fe.ones_layer("SparseConv3d", 3)
    with pytest.warns(BackendWarning, match="neighbour maps") as caught:
        for _ in range(2):
            assert fe.list(layer(fe.sparse([1, 2, 4], line(0, 1, 2)))) == [3, 7, 6]
    assert len(caught) == 1


def test_a_wrong_shape_never_reaches_a_kernel(fe, metal):
    x, weight = fe.sparse([1, 2], line(0, 1)), fe.array(np.ones((1, 1, 27, 1)), "float32")
    chosen = import_module(f"{fe.api.__name__}._backends").backend_for(x.feats)
    table = x._sites.submanifold_map(KernelGeometry.submanifold(3), chosen.search).table
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        chosen.gather_multiply(x.feats[:1], weight, None, table, False)
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        chosen.weight_gradient(x.feats[:1], x.feats, table, 1)


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_an_old_pytorch_warns(fe, first_run, monkeypatch):
    monkeypatch.delattr(fe.xp.mps, "compile_shader")
    with pytest.warns(BackendWarning, match="upgrade"):
        assert fe.backend_name(fe.sparse([1], line(0))) == "portable"


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("if (column < columns) {", "if (column <= columns) {", "AddressSanitizer"),
        ("      threadgroup_barrier(mem_flags::mem_threadgroup);\n    }", "}", "differs"),
        ("if (count == 0) {", "if (count == 0 || simd_group_id == 3) {", "missed a barrier"),
        ("sums[ROWS * SUM_PITCH]", "sums[4 * ROWS * SUM_PITCH]", "threadgroup memory"),
    ],
)
def test_the_emulator_catches(fe, first_run, monkeypatch, old, new, reason):
    edit_source(monkeypatch, "gather_tiled", old, new)
    with use_backend("metal"), pytest.raises(ValueError, match=reason):
        fe.backend_name(fe.sparse([1], line(0)))


def test_the_self_check_covers_the_kernels(fe, gpu, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "BACKEND_NAMES", ["metal"])
    monkeypatch.setattr(self_check, "_TOLERANCES", {"float16": self_check._TOLERANCES["float16"]})
    monkeypatch.setattr(self_check, "_LAYERS", [(12, 12, 12)])
    assert import_module(f"{fe.api.__name__}.__main__")._main(["--resolution", "3"]) == 0
    report = capsys.readouterr().out
    assert "the backend chosen is metal" in report
    assert "| metal | float16 | right |" in report
