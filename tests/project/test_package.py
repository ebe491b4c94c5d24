"""The built wheel is pure Python, complete, and runs outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support.processes import ROOT, run_python

PACKAGES = {"sparse3d": ROOT, "sparse3d_mlx": ROOT, "sparse3d_shared": ROOT / "shared"}


@pytest.mark.slow
def test_wheel(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, source, ignore=litter)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("sparse3d_conv-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info" not in name}
        archive.extractall(site)
    assert shipped == {
        file.relative_to(root).as_posix()
        for package, root in PACKAGES.items()
        for file in (root / package).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    script = """
        import sparse3d, sparse3d_shared
        x = sparse3d.SparseTensor.full((0, 0, 0, 1, 1, 1), (1, 2), 1.0)
        print(sparse3d.SparseConv3d(2, 5, 3)(x).feats.shape)
        print(sparse3d.__file__, sparse3d_shared.__file__)
    """
    output = run_python(script, cwd=site, SPARSE3D_BACKEND="portable")
    assert output.startswith("torch.Size([8, 5])")
    assert output.count(str(site)) == 2


@pytest.mark.parametrize("package", ["sparse3d", "sparse3d_mlx"])
def test_a_plain_import_brings_every_public_submodule(package):
    pytest.importorskip("mlx" if package.endswith("mlx") else "torch")
    script = f"""
        import pkgutil, {package} as package
        names = [each.name for each in pkgutil.iter_modules(package.__path__)]
        print([name for name in names if name[0] != "_" and not hasattr(package, name)])
    """
    assert run_python(script).strip() in ("[]", "['inner']")  # Only pickles need that one.
