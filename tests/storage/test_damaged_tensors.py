"""A stored tensor is checked as strictly as a new one, its link too, before a kernel sees it."""

import io
import pickle

import pytest

from support.frontends import front_end
from support.oracle import line


def moved(fe, record):
    coords = fe.numpy(record["coords"])
    coords[0, 1] += 40
    record["coords"] = fe.array(coords)
    del record["checksum"]  # As in the first release's files.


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
    "an infinite scale": lambda fe, state: state.update(scale=["1/0", "1", "1"]),
    "an unknown rule": lambda fe, state: state["sites"]["link"].update(rule="other"),
    "a link to itself": lambda fe, state: state["sites"]["link"].update(parent=state["sites"]),
    "a lost parent": lambda fe, state: state["sites"]["link"].update(parent="earlier"),
    "the row count": lambda fe, state: state.update(feats=state["feats"][1:]),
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


def test_the_legacy_format_of_torch_save_gives_no_wrong_sites():
    torch, fe, file = pytest.importorskip("torch"), front_end("torch", "cpu"), io.BytesIO()
    x = fe.sparse([1, 2, 4], line(10**9, 10**9 + 7, 10**9 + 5))
    torch.save(x, file, _use_new_zipfile_serialization=False)
    try:  # It fills arrays only after unpickling, so they hold whatever their memory did.
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    except ValueError as error:
        assert "legacy format" in str(error)
    else:
        assert loaded.coords.equal(x.coords)


def test_a_link_to_an_adapters_duplicates_opens(fe):
    coarse = fe.SparseDownsample(2)(fe.sparse([1, 2], line(0, 5)))
    state, twin = coarse.__getstate__(), object.__new__(type(coarse))
    parent = state["sites"]["link"]["parent"]
    parent.update(coords=fe.array(line(0, 5, 0)))
    twin.__setstate__(state)
    assert fe.list(fe.SparseUpsample(2)(pickle.loads(pickle.dumps(twin)))) == [1, 2, 1]


@pytest.mark.parametrize(("links", "version"), [(63, 1), (64, 2)])
def test_only_what_the_first_release_cannot_read_has_a_new_format(fe, links, version):
    x = fe.sparse([1], line(0))
    for _ in range(links):
        x = fe.SparseDownsample(1)(x)
    state, twin = x.__getstate__(), object.__new__(type(x))
    assert (state["format"], "earlier" in state["sites"]) == (version, version == 2)
    twin.__setstate__(state)
    assert len(twin._sites.lineage()) == links + 1
