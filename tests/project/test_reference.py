"""The built reference shows every public name, with its arguments and docstring."""

import html
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ["sparse3d", "sparse3d_mlx", "sparse3d_shared"]


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """The text under each heading of the reference, by the dotted name that it documents."""
    for needed in ("mkdocstrings", "torch", "mlx.core"):
        pytest.importorskip(needed)
    site = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {}
    for page in (site / "reference").rglob("*.html"):
        parts = re.split(r'<h\d[^>]* id="(sparse3d[\w.]*)"[^>]*>', page.read_text(encoding="utf-8"))
        for path, markup in zip(parts[1::2], parts[2::2], strict=True):
            found[path] = html.unescape(re.sub(r"<[^>]*>", "", markup))
    return found


def public_objects(package):
    submodules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    for path in (package, *(f"{package}.{m.name}" for m in submodules if m.name[0] != "_")):
        module = importlib.import_module(path)
        for name in module.__all__:
            yield f"{path}.{name}", getattr(module, name)


def own_members(cls):
    """Methods and properties, inherited ones too, unless a framework defines them."""
    for name in dir(cls):
        member = getattr(cls, name, None)
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(getattr(function, "__func__", function)) and (
            function.__module__.startswith("sparse3d")
        )
        if is_ours and name[0] != "_" and name != "extra_repr":
            yield name, member


def shown_arguments(path, text):
    call = re.search(rf"\b{path.rpartition('.')[2]}\((.*?)\)\n", text, re.DOTALL)
    return call and re.findall(r"(?:^|,)\s*\**([A-Za-z_]\w*)", call[1])


def words(text):
    return "".join(re.findall(r"[A-Za-z]+", text))


def check_entry(entries, path, value):
    assert path in entries
    function = value.__init__ if inspect.isclass(value) else value
    if inspect.isfunction(function) or inspect.ismethod(function):
        arguments = inspect.signature(function).parameters
        expected = [name for name in arguments if name not in ("self", "_structure")]
        assert shown_arguments(path, entries[path]) == expected, path
    if not isinstance(value, str) and value.__doc__:
        assert words(value.__doc__.splitlines()[0]) in words(entries[path]), path


# One test, so that parallel workers do not each build the site.
def test_every_public_name_is_in_the_reference(entries):
    for package in PACKAGES:
        for path, value in public_objects(package):
            check_entry(entries, path, value)
            for name, member in own_members(value) if inspect.isclass(value) else ():
                check_entry(entries, f"{path}.{name}", member)
    assert {
        "sparse3d.SparseTensor._scale",
        "sparse3d.SparseTensor._shape",
        "sparse3d.SparseTensor.__getitem__",
        "sparse3d.compat.install",
        "sparse3d_mlx.MlxSparseLinear.__call__",
    } <= entries.keys()
    assert [path for path in entries if re.search(r"\._[a-z]\w*\.", path)] == []
