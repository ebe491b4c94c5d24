"""Convolution with one channel in each group."""

import numpy as np
import pytest

from support.frontends import front_end
from support.oracle import (
    check_layer,
    random_sites,
)
from support.row_oracle import DTYPES, awkward_sites


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "channels", "kernel", "options"),
    [
        (0, 2, 3, {}),
        pytest.param(90, 64 + 16 + 4 + 3, 3, {}, marks=pytest.mark.slow),
        (90, 5, (2, 3, 1), {"stride": 2}),
        (90, 16, 2, {"stride": 2, "inverse": True}),
    ],
)
def test_depthwise(fe, rows, channels, kernel, options, dtype):
    sizes = (channels, channels)
    check_layer(fe, awkward_sites(rows), sizes, kernel, dtype=dtype, groups=channels, **options)


def test_depthwise_over_many_tasks():
    coords = random_sites(np.random.default_rng(0), 7000, (20, 20, 20))
    check_layer(front_end("torch"), coords, (3, 3), 3, groups=3)
