"""What only a real GPU can show. Collected when SPARSE3D_TEST_DEVICE names one."""

import numpy as np
import pytest
import torch

import sparse3d
from benchmarks.workloads import sphere_shell
from sparse3d._arrays.framework import TORCH
from sparse3d._backends import PORTABLE, backend_for
from sparse3d._compile import operators
from sparse3d_shared._backends.fused_product import Epilogue, FrozenWeight, apply_epilogue
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from support.frontends import DEVICE, Torch
from support.oracle import assert_accurate, check_layer, line, random_sites
from support.processes import run_python

fe = Torch(DEVICE)


@pytest.fixture
def network(device):
    return torch.nn.Sequential(
        sparse3d.SparseConv3d(16, 32, 3),
        sparse3d.SparseConv3d(32, 32, 3, 2),
        sparse3d.SparseInverseConv3d(32, 16, 3, 2),
    ).to(device)


def shell(resolution, channels, dtype="float32"):
    coords = sphere_shell(resolution)
    feats = np.random.default_rng(0).integers(-1, 2, (len(coords), channels))
    return fe.sparse(feats, coords, dtype=dtype)


def test_triton_is_the_default(monkeypatch):
    monkeypatch.delenv("SPARSE3D_BACKEND", raising=False)
    for dtype in ("float16", "bfloat16", "float32"):
        assert fe.backend_name(fe.sparse([1], line(0), dtype=dtype)) == "triton"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("channels", [(32, 64), (128, 96), (256, 512)])
def test_wide_layers(backend, device, channels, dtype):
    coords = random_sites(np.random.default_rng(0), 300, (5, 6, 6))
    check_layer(fe, coords, channels, 3, dtype=dtype)


@pytest.mark.parametrize(("dtype", "tf32"), [("float16", False), ("float32", True)])
@pytest.mark.parametrize(
    ("resolution", "channels", "groups"), [(300, 64, 1), (64, 256, 1), (64, 128, 1), (64, 64, 64)]
)
def test_a_full_card_equals_portable(allow_tf32, resolution, channels, groups, dtype, tf32):
    # Sums of small integers are exact, and both backends round them once.
    if tf32:
        allow_tf32()
    x, rng = shell(resolution, channels, dtype), np.random.default_rng(1)
    operands = [
        x.feats,
        fe.array(rng.integers(-1, 2, (channels, 3, 3, 3, channels // groups)), dtype),
    ]
    cotangent = fe.array(rng.integers(-1, 2, x.feats.shape), dtype)

    def run(name, cast):
        def layer(feats, weight):
            return fe.sparse_conv3d(x.replace(feats), weight, groups=groups).feats

        with sparse3d.use_backend(name):
            out, grads = fe.vjp(layer, [each.to(cast) for each in operands], cotangent.to(cast))
        return [each.to(x.dtype) for each in (out, *grads)]

    torch.testing.assert_close(
        run("triton", x.dtype), run("portable", torch.float32), rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "tf32"])
@pytest.mark.parametrize(
    ("resolution", "widths", "outs"), [(128, (96, 32), 96), (8, (256, 128), 256), (64, (24,), 20)]
)
def test_fused_products_equal_portables(allow_tf32, resolution, widths, outs, dtype):
    if dtype == "tf32":
        allow_tf32()
    dtype, rng = dtype.replace("tf32", "float32"), np.random.default_rng(1)
    x = shell(resolution, sum(widths), dtype)
    shapes = (1, outs, 27, sum(widths)), (outs,), (len(x.feats), outs)
    weight, bias, residual = (fe.array(rng.integers(-1, 2, shape), dtype) for shape in shapes)
    with sparse3d.use_backend("triton"):
        ours, epilogue = backend_for(x.feats), Epilogue(residual, "leaky_relu", 0.25)
    table = x._sites.submanifold_map(KernelGeometry.submanifold(3), ours.search).table
    sources, frozen = x.feats.split(widths, 1), FrozenWeight(weight, bias)
    product = PORTABLE.gather_multiply(x.feats.float(), weight, bias, table, False)
    expected = apply_epilogue(TORCH, product, epilogue).to(x.dtype)
    assert ours.fused_multiply(sources, frozen, table, False, epilogue).equal(expected)


def test_tuning_one_tile(tmp_path):
    script = """
        from sparse3d.__main__ import _main
        sys.exit(_main(["tune", "--only", "gather/half/256"]))
    """
    assert "| gather/half/256 |" in run_python(script, SPARSE3D_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.glob("triton-*.json"))) >= 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_cached_map_never_waits(backend, network, dtype):
    x = shell(24, 16, dtype)
    network.to(x.dtype)
    network(x).feats.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        network(x).feats.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_current_stream(backend, network):
    x, stream = shell(24, 16), torch.cuda.Stream()
    expected, feats = network(x).feats, torch.zeros_like(x.feats)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # A kernel on any other stream would read the zeros.
        out = network(x.replace(feats.copy_(x.feats))).feats
    stream.synchronize()
    assert out.equal(expected)


def test_a_tensor_moved_with_a_warm_cache():
    x, layer = fe.sparse([1, 2, 4], line(0, 1, 2)), fe.ones_layer("SparseConv3d", 3)
    for device in (DEVICE, "cpu", DEVICE):
        x = x.to(device)
        y = layer.to(device)(x)
        assert (fe.list(y), y.coords.device) == ([3, 7, 6], x.device)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu_while_the_first_is_current(backend, device):
    second = Torch("cuda:1")
    x, layer = second.sparse([1, 2, 4], line(0, 1, 2)), second.ones_layer("SparseConv3d", 3)
    with torch.cuda.device(0):
        out, (grad,) = second.vjp(lambda feats: layer(x.replace(feats)).feats, [x.feats])
        assert torch.cuda.current_device() == 0
    assert (fe.list(out), fe.list(grad), out.device.index) == ([3, 7, 6], [2, 3, 2], 1)


def test_a_layer_left_behind():
    with pytest.raises(ValueError, match="weight is on cpu but feats is on cuda"):
        sparse3d.SparseConv3d(1, 1, 3)(fe.sparse([1], line(0)))


def test_fresh_tensors_leave_no_memory_behind(backend, network):
    held = []
    for _ in range(20):
        network(shell(24, 16)).feats.sum().backward()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[1]


def test_without_triton():
    script = """
        import warnings
        from support import frontends, oracle
        fe = frontends.Torch(frontends.DEVICE)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                y = fe.ones_layer("SparseConv3d", 3)(fe.sparse([1, 2, 4], oracle.line(0, 1, 2)))
        print(fe.list(y), sum(each.category is fe.BackendWarning for each in caught))
    """
    assert run_python(script, absent=["triton"]) == "[3.0, 7.0, 6.0] 1"


def attention_by_formula(qkv, groups):
    """Softmax attention within each group of rows, in the precision of `qkv`."""
    query, key, value = qkv.permute(1, 2, 0, 3)
    scores = query @ key.mT / query.shape[-1] ** 0.5
    return (scores.where(groups[:, None] == groups, -torch.inf).softmax(-1) @ value).swapaxes(0, 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("window", [8, None])
def test_attention_at_a_real_size(window, dtype):
    coords, rng = sphere_shell(56), np.random.default_rng(0)
    x = fe.sparse(rng.standard_normal((len(coords), 3, 2, 64)), coords, dtype=dtype)
    cotangent = fe.array(rng.standard_normal((len(coords), 2, 64)), dtype)
    groups = fe.array(coords[:, 1:] // (window or 100) @ [10_000, 100, 1])

    def ours(qkv):
        if window is None:
            return fe.sparse_scaled_dot_product_attention(x.replace(qkv)).feats
        return fe.sparse_windowed_scaled_dot_product_self_attention(x.replace(qkv), window).feats

    def by_formula(qkv):
        return attention_by_formula(qkv, groups)

    results = []
    for function, cast in ((ours, x.dtype), (by_formula, x.dtype), (by_formula, torch.float64)):
        out, (grad,) = fe.vjp(function, [x.feats.to(cast)], cotangent.to(cast))
        results.append((fe.numpy(out), fe.numpy(grad)))
    for name, *arrays in zip(["output", "gradient"], *results, strict=True):
        assert_accurate(name, *arrays, dtype)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_follows_new_sites_of_the_same_size(device, mode):
    torch.compiler.reset()
    model = torch.nn.Sequential(
        sparse3d.SparseConv3d(16, 32, 3), sparse3d.SparseReLU(), sparse3d.SparseConv3d(32, 16, 3)
    ).to(device)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for seed in range(5):  # CUDA graphs warm up, record, and only then replay.
        rng, results = np.random.default_rng(seed), []
        x = fe.sparse(rng.standard_normal((500, 16)), random_sites(rng, 500, (8, 8, 8)))
        for function in (compiled, model):
            torch.compiler.cudagraph_mark_step_begin()
            out, grads = fe.vjp(lambda feats, f=function, x=x: f(x.replace(feats)).feats, [x.feats])
            results.append([each.clone() for each in (out, *grads)])
        torch.testing.assert_close(*results)


def test_an_older_pytorch_may_not_capture_the_operators(monkeypatch):
    monkeypatch.setattr(operators, "_CAN_OPT_OUT", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    x = fe.sparse([1], line(0))
    with pytest.raises(RuntimeError, match="would freeze a neighbour map"):
        weight, sizes = x.feats.view(1, 1, 1, 1), [1, 1, 1]
        operators.submanifold_product(x.feats, weight, None, x.coords, sizes, sizes, False)


def test_a_step_on_cached_maps_replays_from_a_cuda_graph(network):
    x, graph, stream = shell(24, 16), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    leaves = [x.feats.requires_grad_(), *network.parameters()]

    def step():
        out = network(x).feats
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    x.feats.detach().normal_()
    graph.replay()
    torch.testing.assert_close(replayed, step(), rtol=0, atol=0)
