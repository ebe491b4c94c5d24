"""Which threads run the CPU kernels, and how many."""

import ctypes
import os
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse3d._private import EXTENSION_FILE
from sparse3d_shared._backends.cpu import threads

CORES = 64


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS uses the pool")
@pytest.mark.parametrize("count", [2, 5, 3])
def test_pytorch_lends_its_threads(count):
    calls = []
    record = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda argument: calls.append((threading.get_native_id(), argument))
    )
    # It has no `work`, which the pool would call.
    job = SimpleNamespace(function_address=ctypes.cast(record, ctypes.c_void_p), address=1 << 40)
    threads.OpenMPThreads(lambda: count, EXTENSION_FILE).run(job, 2)
    assert len(calls) == len(set(calls)) == count
    assert {argument for _, argument in calls} == {1 << 40}


def thread_count(files, own="0::/\n", requested=""):
    """The default count on a large machine whose control groups hold these files."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, text in (files | {"own": own}).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        patch.setenv("OMP_NUM_THREADS", requested)
        patch.setattr(os, "sched_getaffinity", lambda _: range(CORES), raising=False)
        patch.setattr(threads, "_CGROUPS", Path(folder))
        patch.setattr(threads, "_OWN_CGROUPS", Path(folder, "own"))
        patch.setattr(threads, "_core_quotas", threads._core_quotas.__wrapped__)
        return threads.default_thread_count()


@given(st.integers(1000, 10**7), st.integers(1000, 10**6))
def test_the_count_is_the_least_that_uses_a_containers_quota(quota, period):
    count = thread_count({"cpu.max": f"{quota} {period}\n"})
    assert (count - 1) * period < min(quota, CORES * period) <= count * period
    version_1 = {"cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": f"{period}\n"}
    assert thread_count(version_1, own="4:cpu,cpuacct:/docker/1f\n") == count


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"cpu.max": "max 100000\n"},
        {"cpu.max": "100000 0\n"},
        {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"},
        {"cpu/cpu.cfs_quota_us": "100000\n"},
    ],
)
def test_with_no_quota_every_core_is_used(files):
    assert thread_count(files) == CORES


def test_the_tightest_enclosing_group_decides_unless_the_user_does():
    files = {"a/cpu.max": "300 100", "a/b/cpu.max": "800 100", "other/cpu.max": "100 100"}
    assert thread_count(files, own="0::/a/b\n") == 3
    assert thread_count(files, own="0::/a/b\n", requested="7") == 7
