"""The mesh functions within what an Apple GPU allows, met on a CPU."""

from support.apple_limits import apple_limits  # noqa: F401
from support.meshes import assert_same_meshes, there_and_back


def test_the_frameworks_agree(both):
    assert_same_meshes(*map(there_and_back, both))
