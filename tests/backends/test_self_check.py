"""`python -m sparse3d` and `python -m sparse3d_mlx`."""

import runpy
import sys
from importlib import import_module

import pytest

from sparse3d_shared._backends.choice import BackendBroken, BackendFaulty
from sparse3d_shared._backends.cpu.backend import CpuBackend
from sparse3d_shared._cli import self_check


@pytest.fixture
def run(fe, monkeypatch, capsys):
    """Runs the command, and returns its exit status and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["", "--resolution", "6", *arguments])
        monkeypatch.delitem(sys.modules, f"{fe.api.__name__}.__main__", raising=False)
        with pytest.raises(SystemExit) as exit:
            runpy.run_module(fe.api.__name__, run_name="__main__")
        return exit.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def cpu(fe, monkeypatch):
    """The `cpu` backend's module, with a check small enough to repeat."""
    monkeypatch.setattr(self_check, "_LAYERS", [(4, 6, 2)])
    return import_module(f"{fe.api.__name__}._backends.cpu")


@pytest.mark.slow
def test_a_sound_install_passes(fe, run):
    status, report = run()
    assert status == 0, report
    assert f"sparse3d {fe.api.__version__}" in report
    assert "the backend chosen is cpu" in report
    for name in ("portable", "cpu"):
        for dtype in ("float32", "float16", "bfloat16"):
            assert f"| {name} | {dtype} | right |" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("product", "named"), [("gather_multiply", "output"), ("weight_gradient", "weight gradient")]
)
def test_a_slightly_wrong_result_fails(run, cpu, monkeypatch, product, named):
    right = getattr(CpuBackend, product)
    monkeypatch.setattr(CpuBackend, product, lambda *operands: right(*operands) * 1.00001)
    status, report = run()
    assert status == 1
    assert f"| cpu | float32 | WRONG: {named} of 4 to 6 channels" in report
    assert "| portable | float32 | right |" in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "status", "result"),
    [
        (RuntimeError("a crash"), 1, "FAILED"),
        (BackendFaulty("a first run differs"), 1, "FAILED"),
        (BackendBroken("Numba did not load"), 0, "unavailable"),
    ],
)
def test_a_backend_that_cannot_run(run, cpu, monkeypatch, error, status, result):
    def load():
        raise error

    monkeypatch.setattr(cpu, "_instance", load)
    actual, report = run()
    assert actual == status
    assert f"| cpu | float32 | {result}: " in report
    assert str(error) in report


def test_a_bad_resolution(run):
    status, report = run("--resolution", "0")
    assert status == 2
    assert "from 2 to 512, got 0" in report
