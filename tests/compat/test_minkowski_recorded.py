"""Every case that was recorded from MinkowskiEngine 0.5.4."""

import pytest

from sparse3d.compat import install
from support.recorded_layers import recorded_cases, replay


@pytest.mark.parametrize("name", recorded_cases("minkowski"))
def test_a_recorded_case_holds(name, backend):
    install("minkowski")
    replay("minkowski", name)
