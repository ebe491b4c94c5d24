"""The first call on `cpu` meets Ctrl-C, a fork, and a cache that others have written."""

import os

import pytest

from support.processes import run_python

pytestmark = pytest.mark.slow

SEARCH = """
import numpy as np
from sparse3d_shared._backends.cpu import load_kernels, threads
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.sites import SiteSet

def search():
    index = SiteSet(HOST, np.int32([[0, 0, 0, 0], [0, 0, 0, 1]])).index
    geometry = KernelGeometry.submanifold((1, 1, 3))
    return load_kernels().search(threads.Threads(lambda: 1), index, index, geometry).tolist()

def cache_hits():
    from sparse3d_shared._backends.cpu import jobs, search
    return jobs.compiled(search._search_kernel, "3d").cache_hits
"""
TABLE = "[[-1, 0, 1], [0, 1, -1]]"


@pytest.mark.parametrize("module", ["numba.core.decorators", "numba.cpython.numbers"])
def test_ctrl_c_while_numba_loads_or_compiles(module):
    script = f"""
import _thread, time

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            _thread.interrupt_main()
            time.sleep(0.1)

sys.meta_path.insert(0, Interrupter())
try:
    search()
except KeyboardInterrupt:
    print("interrupted", search())
"""
    assert run_python(SEARCH + script) == f"interrupted {TABLE}"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
import multiprocessing, threading
load_kernels()
from sparse3d_shared._backends.cpu import jobs
from numba.core import event

class Started(event.Listener):
    flag = threading.Event()
    def on_start(self, _):
        self.flag.set()
    def on_end(self, _):
        pass

event.register("numba:run_pass", Started())
threading.Thread(target=search).start()
assert Started.flag.wait(60)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(search).get(100))
"""
    assert run_python(SEARCH + script, NUMBA_CACHE_DIR=tmp_path) == TABLE


def test_a_damaged_cache_is_replaced_and_another_cpu_has_files_of_its_own(tmp_path):
    def run(**environment):
        script = f"{SEARCH}\nprint(search(), cache_hits())"
        return run_python(script, NUMBA_CACHE_DIR=tmp_path, **environment)

    assert run() == f"{TABLE} 0"
    for suffix in ("nbc", "nbi"):
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(file.read_bytes()[:100])
        assert [run(), run()] == [f"{TABLE} 0", f"{TABLE} 1"]
    assert run(NUMBA_CPU_NAME="generic") == f"{TABLE} 0"
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
