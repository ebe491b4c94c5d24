"""In an editable install, mypy and pyright see the framework's arrays and our tensor classes."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from support.processes import ROOT, run_python

pytestmark = pytest.mark.slow

# pyright's wrapper would otherwise ask the network for a newer version.
OFFLINE = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1", "PYRIGHT_PYTHON_GLOBAL_NODE": "0"}


@pytest.fixture
def python(tmp_path):
    """That of a new environment, with our editable wheel and then this one's packages."""
    for needed in ("torch", "mlx.core"):
        pytest.importorskip(needed)
    build = f"from hatchling.build import build_editable; print(build_editable({str(tmp_path)!r}))"
    wheel, home = tmp_path / run_python(build, cwd=ROOT), tmp_path / "environment"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths(
        "venv" if sys.version_info >= (3, 11) else "posix_prefix", {"base": home}
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(paths["purelib"])
    with open(f"{paths['purelib']}/others.pth", "w", encoding="utf-8") as file:
        file.write("\n".join(site.getsitepackages()))
    return shutil.which("python", path=paths["scripts"])


@pytest.mark.parametrize(
    "checker, option", [("mypy", "--python-executable"), ("pyright", "--pythonpath")]
)
def test_a_users_program(tmp_path, python, checker, option):
    program = (ROOT / "tests" / "support" / "typed_program.py").read_text(encoding="utf-8")
    # One line that must fail shows that the checker read the file and knows the types.
    program += "\nassert_type(s.SparseTensor().feats, int)\n"
    (tmp_path / "program.py").write_text(program, encoding="utf-8")
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MYPYPATH")}
    done = subprocess.run(
        [sys.executable, "-m", checker, option, python, "program.py"],
        cwd=tmp_path,
        env=environment | OFFLINE,
        capture_output=True,
        text=True,
    )
    errors = [line for line in done.stdout.splitlines() if " error: " in line]
    assert len(errors) == 1, done.stdout + done.stderr
    assert f"program.py:{len(program.splitlines())}:" in errors[0] and '"Tensor"' in errors[0]
