"""No released name, argument, order or default changes."""

import json

import pytest

from support.frontends import INSTALLED
from support.processes import ROOT, run_python
from support.released_interface import breaks, describe


@pytest.mark.slow
def test_every_released_call_still_fits():
    script = """
        import json
        from support.released_interface import interface
        print(json.dumps(interface()))
    """
    current = json.loads(run_python(script))
    records = list((ROOT / "tests" / "stored").glob("release-*/interface.json"))
    assert records
    for record in records:
        released = json.loads(record.read_text(encoding="utf-8"))
        if "mlx" not in INSTALLED:
            released = {name: each for name, each in released.items() if "_mlx" not in name}
        assert list(breaks(released, current)) == []


@pytest.mark.parametrize(
    ("old", "new", "is_safe"),
    [
        ("a, b=1, *, c=2", "a, b=1, d=0, *, e=0, c=2", True),
        ("a, *, c=2", "a, c=2", True),
        ("a, *rest, **more", "a, *others, b=1, **options", True),
        ("a, b", "b, a", False),
        ("a, b", "a, c", False),
        ("a, b=1", "a, b=2", False),
        ("a, b=1", "a, b", False),
        ("a, b=1", "a", False),
        ("a, b=1", "a, c=0, b=1", False),
        ("a, b=1", "a, *, b=1", False),
        ("a", "a, /", False),
        ("a", "a, b", False),
        ("a", "a, *, b", False),
        ("*, a=1", "*, a=2", False),
        ("*rest", "a=1, *rest", False),
        ("a, **more", "a", False),
    ],
)
def test_which_changes_to_a_signature_count(old, new, is_safe):
    released, current = ({"f": describe(eval(f"lambda {each}: 0"))} for each in (old, new))
    assert (not list(breaks(released, current))) == is_safe


def test_lost_names_members_and_setters_count():
    released = {"A": {"x": "settable attribute", "y": "operator"}, "B": "A", "C": {}}
    current = {"A": released["A"] | {"z": []}, "B": {"x": "attribute"}, "D": {}}
    assert list(breaks(released, current)) == [
        "B x: settable attribute became attribute",
        "B has lost y",
        "C is gone",
    ]
