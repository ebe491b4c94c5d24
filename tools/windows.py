"""Runs the quick tests on Windows builds of Python, PyTorch and Numba, under Wine."""

import shutil
import subprocess
import sys
from pathlib import Path

from . import environments
from .environments import CONSTRAINTS, PYTEST, ROOT, TEST_PACKAGES

PYTHON = "3.11"
# pip reads requirements' markers as this system's, so those that differ on Windows are named here.
PACKAGES = [*TEST_PACKAGES, "colorama"]
TORCH_NEEDS = [
    "filelock",
    "fsspec",
    "jinja2",
    "networkx",
    "setuptools",
    "sympy",
    "typing-extensions",
]
# Later releases do not load under Wine 8.
SAFETENSORS = "safetensors==0.4.3"


def main(arguments: list[str] | None = None) -> None:
    options, for_pytest = environments.argument_parser(__doc__).parse_known_args(arguments)
    environments.require("wine", "On Debian and Ubuntu: apt-get install wine wine64")
    folder = options.folder.resolve() / "windows"
    variables = environments.pytest_environment(
        WINEPREFIX=str(folder / "wine"),
        WINEDEBUG="-all",
        # Microsoft's C runtime, as on Windows, and no offer to download Mono or Gecko.
        WINEDLLOVERRIDES="ucrtbase,msvcp140,vcruntime140=n,b;mscoree,mshtml=",
        WINEPATH=f"Z:{folder / 'python' / 'Library' / 'bin'}",
        # Intel's OpenMP asks for a processor topology that Wine does not give.
        KMP_AFFINITY="disabled",
        # Compiled files are kept, since starting is slow, but apart from those for Linux.
        PYTHONDONTWRITEBYTECODE="",
        PYTHONPYCACHEPREFIX=f"Z:{folder / 'bytecode'}",
        NUMBA_CACHE_DIR=f"Z:{folder / 'numba'}",
        PYTHONUNBUFFERED="1",
    )
    with environments.building(folder, [PYTHON, PACKAGES, TORCH_NEEDS, SAFETENSORS]) as is_needed:
        if is_needed:
            _install(folder / "python")
            environments.run("wine", "winecfg", "-v", "win10", env=variables)
    python = str(folder / "python" / "python.exe")
    command = ["wine", python, *PYTEST, "-m", "not slow", *for_pytest]
    raise SystemExit(_run_through_pipes(command, variables))


def _install(prefix: Path) -> None:
    environments.create(prefix, "--platform", "win-64", f"python={PYTHON}")
    # It holds only pip, laid out for Linux, and Wine would take it for `Lib`.
    shutil.rmtree(prefix / "lib")
    wheels: list[str | Path] = [
        *("--target", prefix / "Lib" / "site-packages", "--upgrade", "--no-compile"),
        *("--platform", "win_amd64", "--only-binary", ":all:"),
        *("--python-version", PYTHON),
    ]
    pinned = "--constraint", CONSTRAINTS
    environments.pip_install(sys.executable, *wheels, *pinned, *PACKAGES, *TORCH_NEEDS)
    environments.pip_install(sys.executable, *wheels, *pinned, "--no-deps", "torch")
    environments.pip_install(sys.executable, *wheels, SAFETENSORS)


def _run_through_pipes(command: list[str], variables: dict[str, str]) -> int:
    """Python does not start under Wine when a standard stream is a file."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
    ) as process:
        while process.stdout and (output := process.stdout.read1()):  # type: ignore[attr-defined]
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
    return process.returncode


if __name__ == "__main__":
    main()
