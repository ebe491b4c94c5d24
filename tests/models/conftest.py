import pytest


@pytest.fixture
def load(tmp_path):
    """A recorded model, through its files."""
    from sparse3d_mlx.trellis2 import mlx_load_model
    from support.trellis2_models import publish_model

    return lambda name, **args: mlx_load_model(publish_model(tmp_path / name, name), **args)
