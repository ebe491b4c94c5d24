"""Choosing a backend, and the CPU kernels under threads, forks and awkward installs."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sparse3d
from sparse3d_shared._backends.cpu.threads import OpenMPThreads
from support.frontends import FRONT_ENDS, INSTALLED
from support.oracle import line, random_sites
from support.processes import ROOT, run_python

# Prints the backend and the result for the line of three voxels, after one big threaded layer.
SCRIPT = """
import numpy as np
from support import frontends
fe = frontends.{}()
def work():
    block = fe.SparseTensor.full((0, 0, 0, 15, 15, 15), (1, 16), 1.0)
    weight = fe.array(np.ones((16, 3, 3, 3, 16)), "float32")
    return float(fe.numpy(fe.sparse_conv3d(block, weight).feats).max())
x = fe.sparse([1, 2, 4], [[0, n, 0, 0] for n in range(3)])
"""


@pytest.fixture(params=INSTALLED)
def fe(request):
    """Each front end on the CPU, whichever device the other tests use."""
    return FRONT_ENDS[request.param]()


def script(fe, rest):
    return SCRIPT.format(type(fe).__name__) + rest


def test_cpu_is_the_default_and_either_can_be_forced(fe, monkeypatch):
    x = fe.sparse([1], line(0))
    monkeypatch.delenv("SPARSE3D_BACKEND", raising=False)
    assert fe.backend_name(x) == "cpu"
    monkeypatch.setenv("SPARSE3D_BACKEND", "portable")
    with fe.use_backend("cpu"):
        assert fe.backend_name(x) == "cpu"
    assert fe.backend_name(x) == "portable"
    monkeypatch.setenv("SPARSE3D_BACKEND", "fast")
    with pytest.raises(ValueError, match="SPARSE3D_BACKEND must be one of"):
        fe.backend_name(x)


@pytest.mark.slow
def test_without_numba_and_the_other_framework(fe):
    rest = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(work(), work(), fe.backend_name(x))
print([(w.category.__name__, "Numba" in str(w.message)) for w in caught])
with fe.use_backend("cpu"):
    try:
        work()
    except ValueError as error:
        print("forced" in str(error))
"""
    other = "mlx" if fe.name == "torch" else "torch"
    output = run_python(script(fe, rest), absent=["numba", "llvmlite", other])
    assert output.splitlines() == ["432.0 432.0 portable", "[('BackendWarning', True)]", "True"]


@pytest.mark.slow
def test_without_the_other_framework_or_a_compiler(fe):
    rest = """
for layer in (fe.SparseReLU(), fe.SparseSiLU(), fe.SparseGELU(), fe.SparseBatchNorm(1)):
    fe.list(layer(x))
print(work(), fe.backend_name(x))
"""
    other = "mlx" if fe.name == "torch" else "torch"
    assert run_python(script(fe, rest), absent=[other], PATH="") == "432.0 cpu"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_after_the_parent_has_convolved():
    forking = """
import multiprocessing, torch, sparse3d
torch.set_num_threads(2)
# Small enough for PyTorch's own operations to stay serial: its OpenMP hangs after a fork.
block = sparse3d.SparseTensor.full((0, 0, 0, 11, 11, 11), (1, 16), 1.0)
weight = torch.ones(16, 3, 3, 3, 16)
def work(_):
    block.clear_spatial_cache()
    return float(sparse3d.sparse_conv3d(block, weight).feats.numpy().max())
work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(work, range(2)).get(60))
loader = torch.utils.data.DataLoader(
    range(2), collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=60
)
print(list(loader), work(0))
"""
    assert run_python(forking).splitlines() == ["[432.0, 432.0]", "[432.0, 432.0] 432.0"]


def test_several_threads_share_one_tensor(fe):
    rng = np.random.default_rng(0)
    feats, coords = rng.standard_normal((5000, 16)), random_sites(rng, 5000, (20, 20, 20))
    x, weight = (
        fe.sparse(feats, coords),
        fe.array(rng.standard_normal((16, 3, 3, 3, 16)), "float32"),
    )
    (
        fe.list(x),
        fe.list(weight),
        fe.list(x.coords),
    )  # MLX evaluates an array on the thread that made it.

    def work(x):
        return fe.numpy(
            fe.sparse_conv3d(fe.sparse_conv3d(x, weight), weight, stride=2).feats
        ).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, [x] * 16)) == {work(fe.sparse(feats, coords))}


def test_thread_count_follows_pytorch_and_changes_no_bit(monkeypatch):
    rng, requested, run = np.random.default_rng(0), [], OpenMPThreads.run
    monkeypatch.setattr(OpenMPThreads, "run", lambda *args: (requested.append(args[2]), run(*args)))
    coords = torch.from_numpy(random_sites(rng, 20000, (30, 30, 30)))
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(20000, 8), (8, 3, 3, 3, 8)]]
    results, original = set(), torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            requested.clear()
            with sparse3d.use_backend("cpu"):
                y = sparse3d.sparse_conv3d(
                    sparse3d.SparseTensor(leaves[0], coords), leaves[1]
                ).feats
            grads = torch.autograd.grad(y, leaves, y)
            results.add(b"".join(each.detach().numpy().tobytes() for each in (y, *grads)))
            assert max(requested, default=1) == threads  # One thread is not asked for.
    finally:
        torch.set_num_threads(original)
    assert len(results) == 1


KERNELS = """
import numpy as np, sparse3d_shared
from sparse3d_shared._backends.cpu import jobs, load_kernels, search, threads
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
index = SiteSet(HOST, np.int32([[0, 0, 0, 0], [0, 0, 0, 1]])).index
geometry = KernelGeometry.submanifold((1, 1, 3))
table = load_kernels().search(threads.Threads(lambda: 1), index, index, geometry)
hits = jobs.compiled(search._search_kernel, "3d").cache_hits
print(table.tolist(), hits, sparse3d_shared.__file__)
"""


@pytest.mark.slow
def test_compiled_code_is_cached_and_no_cache_folder_is_needed(tmp_path):
    package = tmp_path / "sparse3d_shared"
    shutil.copytree(
        ROOT / "shared" / package.name, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # Files where the folders would go block writing even for root, which permissions do not.
    blocked = package / "_backends" / "cpu" / "__pycache__"
    blocked.touch()

    def cache_hits(home):
        # On Windows, no variable moves the user's cache folder.
        moved = f"""
from numba.misc import appdirs
appdirs.user_cache_dir = lambda *args, **kwargs: {str(home / "numba")!r}
"""
        output = run_python(moved + KERNELS, cwd=tmp_path, NUMBA_CACHE_DIR="")
        assert output.startswith("[[-1, 0, 1], [0, 1, -1]]")
        assert str(package) in output
        return int(output.split()[-2])

    assert [cache_hits(blocked), cache_hits(tmp_path), cache_hits(tmp_path)] == [0, 0, 1]


@pytest.mark.slow
def test_kernels_stay_in_bounds_and_run_on_a_baseline_cpu(tmp_path):
    checks = """
import numpy as np
from support import frontends, oracle
coords = oracle.random_sites(np.random.default_rng(0), 150)
for channels in [(1, 1), (19, 7), (270, 133)]:
    oracle.check_layer(frontends.Torch(), coords, channels, 3, dtype="float16")
oracle.check_layer(frontends.Torch(), coords, (6, 4), 2, True, stride=2, dilation=2, groups=2)
print("passed")
"""
    options = {"NUMBA_BOUNDSCHECK": 1, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": tmp_path}
    assert run_python(checks, SPARSE3D_BACKEND="cpu", **options) == "passed"
