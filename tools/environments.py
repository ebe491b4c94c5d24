"""Python environments from conda-forge, for running the tests on other versions and systems."""

import argparse
import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONSTRAINTS = ROOT / "constraints.txt"
TEST_PACKAGES = ["numpy", "numba", "platformdirs", "tqdm", "hypothesis", "pytest", "pytest-xdist"]

# The summary lists failures alone, since every test of MLX is skipped.
PYTEST = ["-m", "pytest", "-rfE"]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    default = ROOT / "build" / "environments"
    parser.add_argument("--folder", type=Path, default=default, help="where environments are kept")
    return parser


def require(program: str, remedy: str) -> None:
    if shutil.which(program) is None:
        raise SystemExit(f"This needs `{program}`, which is not on the PATH. {remedy}")


def run(*command: str | Path, env: dict[str, str] | None = None) -> None:
    if subprocess.run(command, env=env).returncode:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")


@contextlib.contextmanager
def building(folder: Path, recipe: object) -> Iterator[bool]:
    """Whether `folder` must be built: it is missing, unfinished, or from another recipe."""
    stamp, wanted = folder / "recipe.txt", f"{recipe}\n{CONSTRAINTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        yield False
        return
    require("micromamba", "Install it from conda-forge or your system's package manager.")
    print(f"Building {folder}", flush=True)
    if stamp.exists():
        shutil.rmtree(folder)
    elif folder.exists():
        raise SystemExit(f"{folder} was not made by this script. Move it, or give --folder.")
    folder.mkdir(parents=True)
    stamp.touch()
    yield True
    stamp.write_text(wanted)


def create(prefix: Path, *arguments: str) -> None:
    channel = "--override-channels", "--channel", "conda-forge"
    run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, *arguments)


def pip_install(python: str | Path, *arguments: str | Path) -> None:
    run(python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore", *arguments)


def pytest_environment(**variables: str) -> dict[str, str]:
    # Idle OpenMP threads must sleep, or the test processes would spin against each other.
    own = {"OMP_WAIT_POLICY": "passive", "PYTHONNOUSERSITE": "1", "PYTHONPATH": ""}
    return os.environ | own | variables
