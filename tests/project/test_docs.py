"""The code in the README, the docs and the examples runs."""

import importlib.util
import re

import numpy as np
import pytest

from support.frontends import INSTALLED
from support.processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def can_export_onnx():
    from sparse3d._compile.attributes import TRACES_SITES

    return TRACES_SITES and importlib.util.find_spec("onnxruntime") is not None


def check_blocks(blocks, filename):
    """Runs the blocks in turn. They must build a tensor or a layer: an import shows nothing."""
    namespace = {}
    for block in blocks:
        exec(compile(block, filename, "exec"), namespace)
    kinds = {base for value in namespace.values() for base in type(value).__mro__}
    assert any(kind.__module__.startswith("sparse3d") for kind in kinds), "nothing is built"


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [block for block in python_blocks(page) if "mlx" in INSTALLED or "mlx" not in block]
    if not blocks:
        pytest.skip("mlx is not installed")
    if not importlib.util.find_spec("matplotlib"):
        blocks = [block for block in blocks if "draw_voxels" not in block]
    if any("export_onnx" in block for block in blocks) and not can_export_onnx():
        blocks = [block for block in blocks if "export_onnx" not in block]
        if not blocks:
            pytest.skip("export_onnx needs its extra and PyTorch 2.12")
    check_blocks(blocks, str(page))


def test_a_page_that_only_imports_fails():
    with pytest.raises(AssertionError, match="nothing is built"):
        check_blocks(["import sparse3d\nfrom sparse3d import SparseTensor, voxelize"], "page")


def test_every_python_block_is_found():
    """An indented fence, or one that says `py`, would never run."""
    texts = [page.read_text(encoding="utf-8") for page in PAGES]
    fences = sum(len(re.findall(r"(?i)(?:```|~~~) *py", text)) for text in texts)
    assert 0 < fences == sum(len(python_blocks(page)) for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def run_module(module, *arguments):
    script = f"""
        import runpy
        sys.argv[1:] = {list(map(str, arguments))}
        runpy.run_module({module!r}, run_name="__main__")
    """
    return run_python(script, cwd=ROOT)


@pytest.mark.slow
def test_demo_on_a_scan(tmp_path):
    pytest.importorskip("mlx.core")
    laspy = pytest.importorskip("laspy")
    scan = laspy.create()
    scan.x, scan.y, scan.z = np.random.default_rng(0).uniform(0, 10, (3, 2000))
    scan.write(tmp_path / "scan.laz")
    output = run_module("examples.demo", tmp_path / "scan.laz", "--voxel-size", 1)
    assert "2,000 points" in output
    assert output.count("backend cpu") == 2
    assert float(re.search(r"Largest difference: (\S+)", output)[1]) < 1e-5
