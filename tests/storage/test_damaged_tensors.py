"""A stored tensor is checked as strictly as a new one, its link too, before a kernel sees it."""

import pytest

from support.oracle import line


def moved(fe, record):
    coords = fe.numpy(record["coords"])
    coords[0, 1] += 40
    record["coords"] = fe.array(coords)


DAMAGE = {
    "a parent's site": lambda fe, state: moved(fe, state["sites"]["link"]["parent"]),
    "a grandparent's site": lambda fe, state: moved(
        fe, state["sites"]["link"]["parent"]["link"]["parent"]
    ),
    "its own site": lambda fe, state: moved(fe, state["sites"]),
    "the rule": lambda fe, state: state["sites"]["link"].update(rule="spreading"),
    "the stride": lambda fe, state: state["sites"]["link"]["window"].update(stride=(9, 2, 2)),
    "a zero stride": lambda fe, state: state["sites"]["link"]["window"].update(stride=(0, 2, 2)),
    "a parent's batch": lambda fe, state: state["sites"]["link"]["parent"].update(batch_size=3),
    "the batch size": lambda fe, state: state["sites"].update(batch_size=-1),
    "the extent": lambda fe, state: state["sites"].update(extent=(4, 4)),
    "the scale": lambda fe, state: state.update(scale=["0", "1", "1"]),
    "the features": lambda fe, state: state.update(feats=state["feats"].sum()),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_on_loading(fe, name):
    layer = fe.SparseDownsample(2)
    x = layer(layer(fe.sparse([1, 2, 4, 8], line(0, 1, 5, 12))))
    state, twin = x.__getstate__(), object.__new__(type(x))
    twin.__setstate__(state)
    assert fe.list(fe.SparseUpsample(2)(twin)) == [1.5, 4, 8]
    DAMAGE[name](fe, state)
    with pytest.raises(ValueError):
        twin.__setstate__(state)
