"""A new pickle names only public paths, and opens in a process that has installed no adapter."""

import importlib
import io
import pickle

import pytest
import torch

from sparse3d.convert import ConversionReport
from support.frontends import INSTALLED
from support.processes import ROOT, run_python
from support.released_pickles import MODELS, load, outputs

RELEASE = ROOT / "tests" / "stored" / "release-0.1.0"
NAMES = [name for name in MODELS if name.endswith(".pt") or "mlx" in INSTALLED]


def private_paths(data):
    found = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("sparse3d"):
                found.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    assert found
    return {
        f"{module}.{name}"
        for module, name in found
        if "._" in module or name not in importlib.import_module(module).__all__
    }


def test_the_scan_finds_a_private_path():
    found = private_paths((RELEASE / "report.pickle").read_bytes())
    assert found == {"sparse3d_shared._conversion.ConversionReport"}


def test_a_conversion_report():
    assert not private_paths(pickle.dumps(ConversionReport({}, {}, [])))


@pytest.mark.parametrize("name", NAMES)
def test_released_objects_pickled_again(name):
    cases = load(RELEASE / name)
    outputs(cases)  # A call must leave nothing private behind either.
    assert not private_paths(pickle.dumps(cases))


@pytest.mark.slow
def test_fresh_objects_in_another_process(tmp_path):
    run_python(f"""
        from pathlib import Path
        import pickle, torch
        from safetensors.numpy import save_file
        from support.released_pickles import MODELS, outputs
        for name in {NAMES}:
            with torch.no_grad():
                cases = MODELS[name]()
            path = Path({str(tmp_path)!r}, name)
            path.write_bytes(pickle.dumps(cases))
            save_file(outputs(cases), path.with_suffix(".safetensors"))
    """)
    run_python(f"""
        from pathlib import Path
        import pickle, sys
        from numpy.testing import assert_equal
        from safetensors.numpy import load_file
        from support.released_pickles import outputs
        for name in {NAMES}:
            path = Path({str(tmp_path)!r}, name)
            cases = pickle.loads(path.read_bytes())
            assert_equal(outputs(cases), load_file(path.with_suffix(".safetensors")))
        assert not {{"spconv", "trellis", "trellis2"}} & sys.modules.keys()
    """)
    for name in NAMES:
        assert not private_paths((tmp_path / name).read_bytes()), name


@pytest.mark.parametrize("module", ["sparse3d.compat._trellis", "sparse3d.compat.trellis"])
def test_a_trellis_tensor_opens_as_weights_under_either_path(monkeypatch, module):
    cls, file = importlib.import_module(module).SparseTensor, io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(cls, "__module__", module)
        torch.save(cls(torch.ones(1, 2), torch.zeros(1, 4, dtype=torch.int32)), file)
    assert module.encode() in file.getvalue()
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) is cls
