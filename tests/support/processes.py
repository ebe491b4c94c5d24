"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def child_environment(**variables):
    path = os.pathsep.join(str(ROOT / folder) for folder in ("", "shared", "tests"))
    variables = {"PYTHONPATH": path, "SPARSE3D_BACKEND": ""} | variables
    return os.environ | {key: str(value) for key, value in variables.items()}


def run_python(script, *, absent=(), cwd=None, timeout=300, **environment):
    """The script's output, with the `absent` packages made unimportable."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(absent)!r}))\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(script)],
        env=child_environment(**environment),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
