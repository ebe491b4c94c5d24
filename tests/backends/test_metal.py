"""The Metal source through each front end's own launch code: on a Mac's GPU, or else as C++."""

import io
import types
import warnings
from importlib import import_module

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparse3d_shared import BackendWarning, use_backend
from sparse3d_shared._backends import choice
from sparse3d_shared._backends import first_run as _first_run
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight
from sparse3d_shared._backends.metal import backend, kernels
from sparse3d_shared._cli import self_check
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap, offsets
from support.accuracy_cases import (
    GEOMETRIES,
    check_half_precision_accumulates_in_float32,
    check_non_finite_values_reach_only_their_neighbours,
)
from support.frontends import EPSILON, ON_METAL, front_end
from support.fusing import assert_agree, cloud, randomised
from support.metal_emulation import COMPILER, Emulator, emulate_mlx, emulate_torch
from support.oracle import check_layer, line, random_sites, rounded
from support.row_oracle import check_reduction
from support.strategies import geometries, site_arrays

pytestmark = [pytest.mark.slow, *([pytest.mark.gpu] if ON_METAL else [])]

EMULATE = {"torch": emulate_torch, "mlx": emulate_mlx}


@pytest.fixture(params=list(EMULATE))
def fe(request):
    """The emulator works on CPU tensors, whichever device the other tests use."""
    return front_end(request.param, "mps" if ON_METAL else "cpu")


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if COMPILER is None:
        pytest.skip("the emulator needs Linux and g++")
    return Emulator(tmp_path_factory.mktemp("metal"))


@pytest.fixture
def gpu(request, fe, monkeypatch):
    """The GPU or the emulator, with its `launches`. The backend is chosen automatically."""
    if ON_METAL:
        device, kind = types.SimpleNamespace(launches=[]), part_of(fe, "_backends.metal")._Gpu

        def noted(self, launch, *operands, dispatch=kind.dispatch):
            device.launches.append(launch.grid)
            return dispatch(self, launch, *operands)

        monkeypatch.setattr(kind, "dispatch", noted)
    else:
        device = request.getfixturevalue("emulator")
        EMULATE[fe.name](device, monkeypatch)
        device.launches.clear()
    with use_backend("auto"):
        yield device


@pytest.fixture
def metal(gpu):
    with use_backend("metal"):
        yield gpu


@pytest.fixture
def first_run(emulator, gpu, monkeypatch):
    monkeypatch.setattr(_first_run, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())


def part_of(fe, name):
    return import_module(f"{fe.api.__name__}.{name}")


def backend_for(fe, dtype="float32"):
    return part_of(fe, "_backends").backend_for(fe.array([[0]], dtype))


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


def test_the_cut_over_to_matmul_is_tuned(fe, metal):
    x, weight = (
        fe.sparse(np.ones((1, 65)), line(0)),
        fe.array(np.ones((65, 1, 1, 1, 65)), "float32"),
    )
    tuning = backend_for(fe).tuning(x.feats)
    for product, expected in [("gather", 1), ("weight", 2)]:
        with tuning.trying(f"widest kernel/{product}/float32", 64):
            metal.launches.clear()
            _, grads = fe.vjp(
                lambda feats, weight: fe.sparse_conv3d(x.replace(feats), weight).feats,
                [x.feats, weight],
                x.feats,
            )
        assert (fe.list(grads[0]), len(metal.launches)) == ([65] * 65, expected)


ACTIVATIONS = {
    "identity": lambda sums: sums,
    "relu": lambda sums: np.maximum(sums, 0),
    "leaky_relu": lambda sums: np.where(sums < 0, -0.3 * sums, sums),
    "silu": lambda sums: sums / (1 + np.exp(-sums)),
}


def check_fused(fe, widths, group_out, activation, dtype="float32", groups=1, rows=(70, 9)):
    """Against float64, with a NaN in the first target's residual. Returns a way to repeat it."""
    rng, width, mirrored = np.random.default_rng(0), groups * group_out, len(widths) == 2
    entries = rng.integers(-rows[1], max(rows[1], 1), (rows[0], 3)).clip(-1, rows[1] - 1)
    shapes = [(groups, group_out, 3, sum(widths) // groups), (width,), (rows[0], width)]
    shapes += [(rows[1], each) for each in widths]
    weight, bias, residual, *sources = (rounded(rng.standard_normal(s), dtype) for s in shapes)
    residual[:1, 0] = np.nan
    feats = np.concatenate([np.hstack(sources), np.zeros((1, sum(widths)))])
    gathered = feats[entries[:, ::-1] if mirrored else entries].reshape(rows[0], 3, groups, -1)
    sums = np.einsum("tkgi,goki->tgo", gathered, weight).reshape(-1, width) + bias + residual
    expected = ACTIVATIONS[activation](sums)

    operands = (
        tuple(fe.array(each, dtype) for each in sources),
        FrozenWeight(fe.array(weight, dtype), fe.array(bias, dtype)),
        NeighbourTable(HOST, entries.astype(np.int32), rows[1]),
        mirrored,
        Epilogue(fe.array(residual.T, dtype).T, activation, -0.3),
    )
    out = backend_for(fe, dtype).fused_multiply(*operands)
    assert fe.dtype_name(out) == dtype
    # Half precision is rounded once, at the very end.
    rounding = 0 if dtype == "float32" else EPSILON[dtype] / 2
    np.testing.assert_allclose(fe.numpy(out), expected, rounding, 1e-6 * np.nanmax(abs(sums)))
    np.testing.assert_array_equal(fe.numpy(operands[-1].residual), residual)
    return lambda: backend_for(fe, dtype).fused_multiply(*operands)


@pytest.mark.parametrize(
    ("widths", "group_out", "activation", "options"),
    [
        ((5,), 7, "relu", {}),
        ((36, 7), 66, "silu", {}),
        ((8, 3, 6), 33, "leaky_relu", {"dtype": "float16"}),
        ((3, 6), 5, "identity", {"dtype": "bfloat16"}),
        ((8, 12), 9, "silu", {"groups": 2}),
        ((4, 2), 1, "leaky_relu", {"groups": 6}),
        ((200, 60), 257, "silu", {"rows": (3, 2)}),
        ((4, 4), 3, "relu", {"rows": (3, 0)}),
    ],
)
def test_the_fused_product(fe, metal, widths, group_out, activation, options):
    check_fused(fe, widths, group_out, activation, **options)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_residual_spans_several_launches(fe, metal, monkeypatch, groups):
    backend_for(fe)
    monkeypatch.setattr(kernels, "_LAUNCH_ELEMENTS", 1)
    metal.launches.clear()
    check_fused(fe, (4, 4), 2, "relu", groups=groups)
    assert len(metal.launches) == 2


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_a_fused_call_joins_packs_and_uploads_nothing(fe, metal, monkeypatch):
    again = check_fused(fe, (8, 3), 5, "relu")
    monkeypatch.setattr(kernels, "_LAUNCH_ELEMENTS", 1)  # Launches of other sizes.
    monkeypatch.delattr(fe.xp, "concatenate")
    monkeypatch.delattr(backend.MetalBackend, "_packed")
    monkeypatch.setattr(part_of(fe, "_arrays.framework").TORCH, "from_plan", None)
    assert again().shape == (70, 5)


def test_a_fused_network_runs_its_last_steps_in_the_kernels(fe, metal, monkeypatch):
    model, x = randomised(fe, fe.SparseUNet(3, 2, (4, 8))), cloud(fe)
    fused, fusions, sizes = fe.fuse(model, x), [], kernels.Fusion.sizes
    expected = model(x)
    monkeypatch.setattr(kernels.Fusion, "sizes", lambda self: fusions.append(self) or sizes(self))
    assert_agree(fe, fused(x), expected)
    assert any(each.has_residual and each.activation == "relu" for each in fusions)
    assert any(each.more_channels for each in fusions)


def reducing(fe, op, matrix):
    """The reduction that a (targets, sources) matrix stands for."""
    targets, sources = np.nonzero(matrix)
    weights = matrix[targets, sources] if matrix.dtype != bool else None
    rows = RowMap(HOST, offsets(HOST, (matrix != 0).sum(1)), sources, matrix.shape[1], weights)
    return lambda feats: part_of(fe, "_autograd.row_reduce").reduce_rows(op, rows, feats)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_row_reductions(fe, metal, monkeypatch, dtype):
    backend_for(fe, dtype)
    monkeypatch.setattr(kernels, "_BLOCK_ELEMENTS", 300)
    rng = np.random.default_rng(0)
    mask = rng.random((23, 17)) < np.linspace(0, 0.6, 23)[:, None]
    weighted = mask * rng.random(mask.shape)
    for op, matrix, launches in [("sum", mask, 2), ("sum", weighted, 2), ("max", mask, 4)]:
        metal.launches.clear()
        check_reduction(fe, reducing(fe, op, matrix), matrix, op, dtype, channels=37)
        assert len(metal.launches) == launches


@pytest.mark.parametrize("op", ["sum", "max"])
def test_long_lists_are_reduced_in_runs(fe, metal, op):
    mask = np.arange(600) < np.array([600, 0, 257, 1])[:, None]
    check_reduction(fe, reducing(fe, op, mask), mask, op, "float16")


def test_a_max_keeps_nan_and_infinity_and_shares_ties(fe, metal):
    x = fe.sparse([np.nan, 1, 1, np.nan, -np.inf, 2, 2], line(0, 1, 2, 3, 4, 6, 7))
    pool = fe.SparseMaxPool3d(2)
    out, (grad,) = fe.vjp(lambda feats: pool(x.replace(feats)).feats, [x.feats])
    np.testing.assert_array_equal(fe.list(out), [np.nan, np.nan, -np.inf, 2])
    assert fe.list(grad)[4:] == [1, 0.5, 0.5]


def test_reducing_nothing(fe, metal):
    for shape in [(0, 3), (3, 0), (3, 3)]:
        nothing = np.zeros(shape, bool)
        check_reduction(fe, reducing(fe, "sum", nothing), nothing)


def test_float64_is_passed_over(fe, gpu):
    assert fe.backend_name(fe.sparse([1], line(0), dtype="float64")) == "portable"


@given(st.integers(1, 3_000_000), *[st.sampled_from([1, 3, 64, 256])] * 3)
def test_launches_are_short_and_cover_each_row_once(rows, groups, group_in, group_out):
    problem = kernels.Problem(rows // groups + 1, 27, groups, group_in, group_out)
    for launches in (
        list(problem.gather_launches(problem.strips("gather"), False, kernels.Fusion())),
        list(problem.gradient_launches(problem.strips("gradient"))),
    ):
        ends = [launch.rows.stop for launch in launches]
        assert [launch.rows.start for launch in launches] + [problem.rows] == [0, *ends]
        assert max(np.diff([0, *ends])) * 27 * groups * group_in * group_out <= 2**35


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_pytorch_ends_a_command_before_it_grows_long(fe, emulator, metal, monkeypatch):
    x, layer = fe.sparse([1], line(0)), fe.ones_layer("SparseConv3d", 3)
    layer(x)
    monkeypatch.setattr("sparse3d._backends.metal.LAUNCH_WORK", 27 * 32 * 32)
    metal.launches.clear()
    for _ in range(9):
        layer(x)
    assert [n for n, each in enumerate(metal.launches) if each == "wait"] == [0, 5, 10]


@pytest.mark.parametrize("transform", ["compile", "checkpoint", "vmap"])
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
        y = fe.sparse_conv3d(x.replace(feats), weight)
        return fe.SparseMaxPool3d(2)(y).feats.square().sum()

    def vmap(loss):
        return lambda feats, weight: mx.vmap(lambda each: loss(each, weight))(feats[None]).sum()

    module._built.cache_clear()
    monkeypatch.setattr(module, "_is_on_gpu", lambda: True)
    monkeypatch.setattr(_first_run, "_faults", verdicts)
    graph, step = (
        io.StringIO(),
        mx.grad((vmap if transform == "vmap" else getattr(mx, transform))(loss), (0, 1)),
    )

    def trace(feats, weight):
        mx.export_to_dot(graph, *step(feats, weight))
        return -feats

    with use_backend("metal"):
        mx.export_function(lambda record: None, trace, x.feats, mx.ones((2, 3, 3, 3, 2)))
    assert graph.getvalue().count("CustomKernel") >= 6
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


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_the_first_run_checks_fusion_and_reductions(fe, metal, monkeypatch):
    chosen, like = backend_for(fe), fe.array([[0]], "float32")
    reduce_launch = backend.reduce_launch
    monkeypatch.setattr(backend, "reduce_launch", lambda *a: reduce_launch(*a[:-1], False))
    monkeypatch.setattr(backend, "STRIP_COUNTS", ())
    assert "'sum' reduction differs" in chosen._fault(like)
    monkeypatch.setattr(backend, "STRIP_COUNTS", (0,))
    monkeypatch.setattr(kernels, "_ACTIVATIONS", ("identity", "leaky_relu"))
    monkeypatch.setattr(backend, "product_fault", lambda *operands: None)
    assert "fused product differs" in chosen._fault(like)


def test_a_wrong_shape_never_reaches_a_kernel(fe, metal):
    x, weight = fe.sparse([1, 2], line(0, 1)), fe.array(np.ones((1, 1, 27, 1)), "float32")
    chosen = backend_for(fe)
    table = x._sites.submanifold_map(KernelGeometry.submanifold(3), chosen.search).table
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        chosen.gather_multiply(x.feats[:1], weight, None, table, False)
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        chosen.weight_gradient(x.feats[:1], x.feats, table, 1)
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        frozen, epilogue = FrozenWeight(weight, None), Epilogue(x.feats[:1])
        chosen.fused_multiply((x.feats,), frozen, table, False, epilogue)
    with pytest.raises(ValueError, match=r"shape \(2, 1\), got \(1, 1\)"):
        chosen.reduce_rows("sum", RowMap.of_table(table), x.feats[:1])


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
def test_an_old_pytorch_warns(fe, first_run, monkeypatch):
    monkeypatch.delattr(fe.xp.mps, "compile_shader")
    with pytest.warns(BackendWarning, match="upgrade"):
        assert fe.backend_name(fe.sparse([1], line(0))) == "portable"


@pytest.mark.parametrize("fe", ["torch"], indirect=True)
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("held_row < rows && column < columns", "held_row < rows", "AddressSanitizer"),
        ("      threadgroup_barrier(mem_flags::mem_threadgroup);\n    }", "}", "differs"),
        ("if (count == 0) {", "if (count == 0 || simd_group_id == 3) {", "missed a barrier"),
        (
            "scratch[ROWS * PRODUCT_PITCH]",
            "scratch[4 * ROWS * PRODUCT_PITCH]",
            "threadgroup memory",
        ),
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
