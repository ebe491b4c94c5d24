"""The scripts behind `make test-versions` and `make test-windows`. Nothing is installed here."""

import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from support.processes import ROOT
from tools import environments, versions, windows


@pytest.fixture
def micromamba(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program: program)


def is_built(folder, recipe):
    with environments.building(folder, recipe) as is_needed:
        return is_needed


@pytest.mark.parametrize(("script", "program"), [(versions, "micromamba"), (windows, "wine")])
def test_a_missing_program_is_named(tmp_path, monkeypatch, script, program):
    monkeypatch.setattr(shutil, "which", lambda program: None)
    with pytest.raises(SystemExit, match=f"needs `{program}`"):
        script.main(["--folder", str(tmp_path)])
    assert list(tmp_path.iterdir()) == []


def test_an_environment_is_rebuilt_after_a_failure_or_for_another_recipe(tmp_path, micromamba):
    folder = tmp_path / "environment"
    with pytest.raises(KeyboardInterrupt), environments.building(folder, "a"):
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert [is_built(folder, recipe) for recipe in "aabb"] == [True, False, True, False]
    assert not (folder / "half").exists()


def test_a_folder_of_the_users_is_not_replaced(tmp_path, micromamba):
    (tmp_path / "precious").touch()
    with pytest.raises(SystemExit, match="not made by this script"):
        is_built(tmp_path, "a")
    assert (tmp_path / "precious").exists()


def test_every_release_runs_and_any_failure_fails(monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(returncode=int("torch-2.8" in command[0]))

    monkeypatch.setattr(versions, "_prefix_with", lambda release, folder: folder)
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit, match=r"failed on PyTorch 2\.8\.$"):
        versions.main(["-x"])
    assert [command[-1] for command in commands] == ["-x"] * len(versions.RELEASES)


@pytest.mark.parametrize("name", versions.COMPILER_TESTS)
def test_the_slow_tests_that_run_on_every_release_exist(name):
    files = (ROOT / "tests").rglob("test_*.py")
    assert any(file.name == name or f"def {name}(" in file.read_text("utf-8") for file in files)


def test_the_environments_have_every_dependency():
    listed = re.search(
        r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    assert set(re.findall(r'"([\w-]+)[>=]', listed[1])) - set(environments.TEST_PACKAGES) == {
        "safetensors"  # Each script chooses its release.
    }
