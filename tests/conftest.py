import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from sparse3d_shared import use_backend
from sparse3d_shared._geometry.neighbours import NeighbourTable
from support.frontends import DEVICE, INTERPRETED, ON_GPU, ON_METAL, front_end

pytest.register_assert_rewrite("support.accuracy_cases")

# Neither the tests nor the processes that they start see what the user has tuned.
_NOTHING_TUNED = tempfile.TemporaryDirectory(prefix="sparse3d-")
os.environ["SPARSE3D_CACHE_DIR"] = _NOTHING_TUNED.name

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Without a GPU, test_triton.py runs the kernels' tests in a process with Triton's interpreter.
collect_ignore = [] if ON_GPU else ["backends/test_gpu.py"]
collect_ignore += [] if ON_GPU or INTERPRETED else ["backends/test_triton_kernels.py"]
if INTERPRETED:
    from support.interpreting import imitate_a_gpu

    imitate_a_gpu()


def pytest_collection_modifyitems(items):
    """Marks `gpu` what `fe` has not: whole files, and tests that ask for `device`."""
    for item in items:
        if item.path.name in ("test_gpu.py", "test_triton_kernels.py") or (
            "device" in item.fixturenames
        ):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(
    params=[
        pytest.param("torch", marks=pytest.mark.gpu),
        pytest.param("mlx", marks=[pytest.mark.gpu] if ON_METAL else []),
    ]
)
def fe(request):
    """Each front end, PyTorch's on the device under test."""
    return front_end(request.param, DEVICE)


@pytest.fixture
def both(device):
    return front_end("torch", device), front_end("mlx")


@pytest.fixture
def device():
    """The device under test, for tests that make PyTorch tensors themselves."""
    return DEVICE


@pytest.fixture
def allow_tf32():
    """A function that turns PyTorch's switch on for the rest of the test."""
    torch = front_end("torch").xp
    yield lambda: torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=["portable", "fast" if ON_GPU or ON_METAL or INTERPRETED else "cpu"])
def backend(request):
    """Each backend, forced. The fast one is the GPU's in a test marked `gpu`, else `cpu`."""
    name = request.param
    if name == "fast":
        on_device = "metal" if ON_METAL else "triton"
        name = on_device if request.node.get_closest_marker("gpu") else "cpu"
    with use_backend(name):
        yield name


@pytest.fixture
def searches(monkeypatch):
    """The kernel geometries of the tables built so far."""
    geometries, between = [], NeighbourTable.between

    def counted(sources, targets, geometry, search):
        geometries.append(geometry)
        return between(sources, targets, geometry, search)

    monkeypatch.setattr(NeighbourTable, "between", counted)
    return geometries
