import pytest
from hypothesis import HealthCheck, settings

from frontends import FRONT_ENDS, INSTALLED
from sparse3d_shared import use_backend

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def front_end(name):
    if name not in INSTALLED:
        pytest.skip(f"{name} is not installed")
    return FRONT_ENDS[name]()


@pytest.fixture(params=list(FRONT_ENDS))
def fe(request):
    """Each front end."""
    return front_end(request.param)


@pytest.fixture
def both():
    return front_end("torch"), front_end("mlx")


@pytest.fixture(params=["portable", "cpu"])
def backend(request):
    """Each backend, forced."""
    with use_backend(request.param):
        yield request.param
