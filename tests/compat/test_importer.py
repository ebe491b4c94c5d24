"""Provided modules behave as modules do, and say what they lack."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from types import SimpleNamespace

import pytest

from sparse3d.compat import _registry, install
from sparse3d.compat._importer import after_import, provide, unavailable


@pytest.fixture
def toy():
    provide("toy", {"toy": {"one": 1, "sub": len}, "toy.sub": unavailable("toy.sub", "knn")})
    return importlib.import_module("toy")


@pytest.fixture
def host(tmp_path, monkeypatch):
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / "__init__.py").write_text("from . import built, stage\nSEEN = stage.SIZE")
    (tmp_path / "host" / "stage.py").write_text("SIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    provide("host", {"host.built": {"VERSION": 3}})
    yield
    for name in ("host", "host.stage"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("import toy; toy.two", AttributeError),
        ("from toy import one, two", ImportError),
        ("import toy.two", ModuleNotFoundError),
        ("from toy.two import three", ModuleNotFoundError),
    ],
)
def test_a_missing_name_is_said_to_be_ours(toy, statement, error):
    with pytest.raises(error, match=r"sparse3d does not provide toy\.two"):
        exec(statement, {})


def test_probes_get_plain_answers(toy):
    assert not hasattr(toy, "two") and importlib.util.find_spec("toy.two") is None
    assert importlib.util.find_spec("toy.sub") and inspect.unwrap(toy) is toy
    exec("from toy import *", names := {})
    assert names.keys() == {"__builtins__", "one", "sub"} and names["sub"] is len


def test_an_unavailable_function_names_itself(toy):
    with pytest.raises(NotImplementedError, match=r"does not provide toy\.sub\.knn"):
        sys.modules["toy.sub"].knn(1, k=2)


def test_a_real_package_takes_submodules_and_adjustments(host):
    def double(module):
        module.SIZE *= 2

    after_import("host.stage", double), after_import("host.stage", double)
    package = importlib.import_module("host")
    assert (package.built.VERSION, package.SEEN) == (3, 2)
    assert inspect.getsource(package.stage).startswith("SIZE = 1")
    after_import("host.stage", lambda module: double(module))
    assert package.stage.SIZE == 4
    with pytest.raises(ModuleNotFoundError, match="No module named 'host.other'"):
        importlib.import_module("host.other")


def test_an_absent_host_is_named():
    install("trellis")
    with pytest.raises(ModuleNotFoundError, match="trellis itself, which is not on sys.path"):
        importlib.import_module("trellis.models")


def test_metadata_does_not_call_a_helper_complete():
    install("minkowski"), install("pointops")
    version = importlib.import_module("MinkowskiEngine").__version__
    assert importlib.metadata.version("MinkowskiEngine") == version
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("pointops")
    (owner,) = importlib.metadata.packages_distributions()["pointops"]
    assert importlib.metadata.version(owner) == "0"


def test_versions(monkeypatch):
    adapter = SimpleNamespace(modules=lambda version: {"toy": {"__version__": version}})
    monkeypatch.setitem(sys.modules, "sparse3d.compat._toy", adapter)
    monkeypatch.setitem(_registry.ADAPTERS, "toy", _registry.Adapter(("toy",), versions=("2", "1")))
    with pytest.raises(ValueError, match="version must be one of"):
        install("toy", version="3")
    with pytest.raises(ValueError, match="has one version"):
        install("trellis", version="1")
    install("toy", version="1"), install("toy", version="1")
    with pytest.raises(RuntimeError, match="toy 1 is installed already"):
        install("toy")
    assert importlib.import_module("toy").__version__ == "1"
