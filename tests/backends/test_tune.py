"""`sparse3d tune` on a backend with made-up settings and a made-up clock, and the stored file."""

import json
import os
import sys
import warnings
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse3d_shared import BackendWarning
from sparse3d_shared._backends.choice import BackendBroken, refusal
from sparse3d_shared._backends.cpu import settings as cpu_settings
from sparse3d_shared._backends.tuning import Setting, Tuning, Workload
from sparse3d_shared._cli import command, tune
from support.processes import run_python

SETTINGS = [
    Setting("block", 1, (2, 3), [Workload("gather", "float16", 2, 2)]),
    Setting("tile", None, ((4, 5), "wide"), [Workload("weight", "float32", 2, 2)]),
]
DEFAULTS = {"block": 1, "tile": None}


def fresh(device="a card", version="1.0"):
    """As a later process has it."""
    return Tuning("cpu", device, [SimpleNamespace(__name__="lib", __version__=version)], SETTINGS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSE3D_CACHE_DIR", str(tmp_path))
    return tmp_path


class Machine:
    """A backend and its clock. A value may have its `seconds`, and `quirks` that alter results."""

    def __init__(self, portable):
        self.portable, self.seconds, self.quirks, self.own = portable, {}, {}, fresh()

    def tuning(self, like):
        return self.own

    def gather_multiply(self, *operands):
        return self._result("block", self.portable.gather_multiply(*operands))

    def weight_gradient(self, *operands):
        return self._result("tile", self.portable.weight_gradient(*operands))

    def _result(self, name, right):
        self.last = self.own.values[name]
        return self.quirks.get(self.last, lambda right: right)(right)

    def time(self, run):
        run()
        return self.seconds.get(self.last, 1.0)


@pytest.fixture
def machine(fe, monkeypatch, capsys):
    package, monkey = fe.api.__name__, monkeypatch.setattr
    main, backends = import_module(f"{package}.__main__"), import_module(f"{package}._backends")
    machine = Machine(backends.PORTABLE)
    monkey(backends.cpu, "_instance", lambda: machine)
    monkey(tune, "BACKEND_NAMES", ["portable", "cpu"])
    monkey(tune, "_MOST_ROUNDS", 3)
    monkey(type(next(main._devices())), "seconds", lambda self, run: machine.time(run))

    def run(*arguments):
        machine.own = fresh()
        return main._main(["tune", *arguments]), "".join(capsys.readouterr())

    machine.tune = run
    return machine


def raising(error, cause=None):
    def quirk(right):
        raise error from cause

    return quirk


def test_later_runs_use_the_winners(machine, folder):
    machine.seconds = {2: 0.8, 3: 0.5, (4, 5): 0.9}
    status, report = machine.tune()
    assert status == 0 and "| block | 1 | 3 | 2.00x |" in report
    assert fresh().values == {"block": 3, "tile": (4, 5)}
    assert fresh("another card").values == DEFAULTS
    assert list(folder.iterdir()) == [fresh().path]

    machine.seconds = {2: 0.99}  # Within the noise.
    assert machine.tune("--only", "cpu/bl")[0] == 0
    assert fresh().values == {"block": 1, "tile": (4, 5)}


@pytest.mark.parametrize(
    ("quirk", "status", "words"),
    [
        (lambda right: right * 1.01, 1, "WRONG with 3"),
        (lambda right: right * np.nan, 1, "WRONG with 3"),
        (raising(RuntimeError("a crash")), 1, "FAILED: RuntimeError('a crash'), with 3"),
        (raising(refusal("cpu", "too big"), BackendBroken("too big")), 0, "| block | 1 | 2 |"),
    ],
)
def test_the_fastest_candidate_must_also_be_right(machine, quirk, status, words):
    machine.seconds, machine.quirks = {2: 0.8, 3: 0.1}, {3: quirk}
    actual, report = machine.tune("--only", "block")
    assert (actual, fresh().values["block"]) == (status, 2) and words in report


def test_a_very_slow_candidate_is_timed_once(machine):
    runs = []
    machine.seconds, machine.quirks = {3: 5.0}, {3: lambda right: runs.append(1) or right}
    assert machine.tune("--only", "block")[0] == 0
    assert len(runs) == 4  # Both directions, checked and then timed.


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (MemoryError(), 0)])
def test_an_unfinished_setting_loses_nothing(machine, error, status):
    fresh().path.write_text(fresh().text({"tile": "wide"}))
    machine.seconds, machine.quirks = {2: 0.5}, {(4, 5): raising(error)}
    assert machine.tune()[0] == status
    assert fresh().values == machine.own.values == {"block": 2, "tile": "wide"}


def test_a_full_disk_leaves_the_old_file(machine, folder, monkeypatch):
    fresh().path.write_text(fresh().text({"block": 3}))
    monkeypatch.setattr(os, "fsync", raising(OSError("No space left")))
    with pytest.raises(SystemExit, match="cannot store.*No space left"):
        machine.tune()
    assert fresh().values["block"] == 3 and list(folder.iterdir()) == [fresh().path]


def test_an_unwritable_folder_is_refused_before_the_work(machine, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("SPARSE3D_CACHE_DIR", str(folder / "file" / "below"))
    with pytest.raises(SystemExit, match="cannot store.*Set SPARSE3D_CACHE_DIR"):
        machine.tune()
    assert not hasattr(machine, "last") and fresh().values == DEFAULTS


def test_tuning_replaces_a_damaged_file(machine):
    fresh().path.write_text("{")
    with pytest.raises(SystemExit, match="a setting with 'nothing' in its name"):
        machine.tune("--only", "nothing")
    assert machine.tune()[0] == 0 and fresh().stored() == DEFAULTS


def read_twice(tuning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tuning.values is tuning.values
    return tuning.values, [each.category for each in caught]


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff\x00", b"[]", b"null", b"{}", fresh().text({}).encode()[:-1]),
        pytest.param(b"[" * 100_000, id="nested"),
        fresh("another card").text({"block": 2}).encode(),
        fresh().text([2]).encode(),
        *(fresh().text({"tile": "wide", "block": v}).encode() for v in (True, 2.0, "2", -2, [2])),
        fresh().text({"retired": 2}).encode(),
    ],
)
def test_a_damaged_file_gives_one_warning_and_the_defaults(content):
    fresh().path.write_bytes(content)
    assert read_twice(fresh()) == (DEFAULTS, [BackendWarning])


def test_other_versions_warn_and_keep_their_own_file():
    fresh().path.write_text(fresh().text({"block": 2}))
    newer = fresh(version="2.0")
    assert read_twice(newer) == (DEFAULTS, [BackendWarning])
    newer.path.write_text(newer.text({"block": 3}))
    assert [fresh(version=v).values["block"] for v in ("1.0", "2.0")] == [2, 3]


@given(st.none() | st.integers() | st.lists(st.integers(4, 5) | st.just(5.0), max_size=3))
def test_only_a_known_value_is_ever_read(value):
    fresh().path.write_text(fresh().text({"tile": value}))
    values, warned = read_twice(fresh())
    assert any(values["tile"] is each for each in SETTINGS[1].choices)
    assert bool(warned) == (json.dumps(values["tile"]) != json.dumps(value))


def test_without_a_framework_the_command_says_so(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sparse3d"])
    monkeypatch.setattr(command, "_FRONT_ENDS", {"not_installed": "sparse3d"})
    with pytest.raises(SystemExit, match="neither PyTorch nor MLX"):
        command.console_script()


@pytest.mark.slow
def test_the_command_needs_only_mlx():
    pytest.importorskip("mlx.core")
    script = """
        from sparse3d_shared._cli import command, self_check
        self_check.BACKEND_NAMES, self_check._LAYERS = ["portable"], [(2, 2, 1)]
        sys.argv = ["sparse3d", "--resolution", "2", "check"]
        sys.exit(command.console_script())
    """
    report = run_python(script, absent=["torch"])
    assert "8 voxels" in report and "| portable | float32 | right |" in report


@pytest.mark.parametrize(
    ("framework", "features", "timed"),
    [
        ("torch", {"avx2"}, ["float32"]),
        ("torch", {"avx512bf16"}, ["float32", "bfloat16"]),
        ("mlx.core", {"avx512bf16"}, []),
    ],
)
def test_matrix_products_without_hardware_are_not_timed(monkeypatch, framework, features, timed):
    monkeypatch.setattr(cpu_settings, "FEATURES", features)
    monkeypatch.setattr(cpu_settings, "sys", SimpleNamespace(platform="linux"))
    settings = cpu_settings.cpu_tuning(pytest.importorskip(framework)).settings
    precisions = "float32", "bfloat16"
    assert [each for each in precisions if settings[f"matmul/{each}"].workloads] == timed
