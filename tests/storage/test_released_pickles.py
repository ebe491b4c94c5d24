"""Whole objects that a release pickled still open, and give what they gave then."""

import dataclasses
import json

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from sparse3d.convert import ConversionReport
from support.frontends import front_end
from support.processes import ROOT
from support.released_pickles import MODELS, load, outputs

pytestmark = pytest.mark.parametrize(
    "release", sorted((ROOT / "tests" / "stored").glob("release-*")), ids=lambda path: path.name
)


@pytest.mark.parametrize("name", MODELS)
def test_models_give_their_recorded_outputs(release, name):
    front_end("torch" if name.endswith(".pt") else "mlx")
    expected = load_file((release / name).with_suffix(".safetensors"))
    actual = outputs(load(release / name))
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        if values.dtype.kind == "i":
            assert_array_equal(actual[key], values, key)
        else:  # Another CPU sums float32 in another order.
            assert_allclose(actual[key], values, 0, 2e-5 * abs(values).max(), err_msg=key)


def test_every_native_module_is_stored(release, fe):
    cases = load(release / ("torch.pt" if fe.name == "torch" else "mlx.pickle"))
    modules = [module for model, *_ in cases for module in model.modules()]
    stored = {base.__name__ for module in modules for base in type(module).__mro__}
    interface = json.loads((release / "interface.json").read_text(encoding="utf-8"))
    layers = {
        name.rpartition(".")[2]
        for name, members in interface.items()
        if name.startswith(f"{fe.api.__name__}.") and {"forward", "__call__"} & set(members)
    }
    assert len(layers) > 25 and layers <= stored


def test_a_conversion_report_keeps_its_fields(release):
    report, fields = load(release / "report.pickle")
    assert type(report) is ConversionReport
    assert all(fields.values()) and fields.items() <= dataclasses.asdict(report).items()
