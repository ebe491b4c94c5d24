"""The first programs of the random campaign, and proof that its checks can fail."""

import pytest

from campaign.checking import check_program
from campaign.drawing import draw_program
from sparse3d_shared._geometry.neighbours import NeighbourMap
from support.frontends import Torch
from support.processes import run_python

PROGRAMS = 64
KINDS_OF_STEP = 40  # All of them, with refusals as one.


@pytest.mark.slow
def test_random_programs_match_the_reference_within_bounds():
    script = f"from campaign.__main__ import main; sys.exit(main(['--count', '{PROGRAMS}']))"
    *kinds, summary = run_python(script).splitlines()
    assert summary.startswith(f"{PROGRAMS} programs") and summary.endswith(": 0 failures")
    assert len(kinds) == KINDS_OF_STEP


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mirrored", "complaint"), [(True, "The features"), (False, "The gradient")]
)
def test_taps_in_the_wrong_order_are_found(monkeypatch, mirrored, complaint):
    gathering = NeighbourMap.gathering
    monkeypatch.setattr(NeighbourMap, "gathering", lambda self: (gathering(self)[0], mirrored))
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(PROGRAMS):
            check_program(Torch(), draw_program(seed))
