"""Runs the quick tests and the compilers' tests on other releases of PyTorch, on Linux."""

import subprocess
from pathlib import Path

from . import environments
from .environments import CONSTRAINTS, PYTEST, ROOT, TEST_PACKAGES

# Each release of PyTorch, a Python for it, and the Triton that its GPU builds install.
# Numba is pinned alike, so those on the Python of .venv share its compiled CPU kernels.
RELEASES = {
    "2.6": ("3.11", "3.2.0"),
    "2.8": ("3.11", "3.4.0"),
    "2.10": ("3.12", "3.6.0"),
    "2.14": ("3.13", "3.8.0"),
}
# Slow tests that run all the same, because compilers and tracers change most between releases.
COMPILER_TESTS = [
    "test_compile.py",
    "test_site_operators.py",
    "test_tracers.py",
    "test_kernels_compile",
]
SELECTION = ["-k", " or ".join(["not slow", *COMPILER_TESTS])]
PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "worksteal"]


def main(arguments: list[str] | None = None) -> None:
    parser = environments.argument_parser(__doc__)
    parser.add_argument(
        "--torch", action="append", choices=RELEASES, help="a release to test; all by default"
    )
    options, for_pytest = parser.parse_known_args(arguments)
    failed = []
    for release in options.torch or RELEASES:
        prefix = _prefix_with(release, options.folder.resolve() / f"torch-{release}")
        print("PyTorch {}, Python {}, Triton {}".format(release, *RELEASES[release]), flush=True)
        command = [str(prefix / "bin" / "python"), *PYTEST, *PARALLEL, *SELECTION, *for_pytest]
        variables = environments.pytest_environment(
            CONDA_PREFIX=str(prefix),  # conda-forge's Inductor looks for headers there.
            TRITON_HIP_LLD_PATH=str(prefix / "bin" / "ld.lld"),  # Older Tritons bring no linker.
        )
        if subprocess.run(command, cwd=ROOT, env=variables).returncode:
            failed.append(release)
    if failed:
        raise SystemExit(f"The tests failed on PyTorch {', '.join(failed)}.")


def _prefix_with(release: str, folder: Path) -> Path:
    prefix, packages = folder / "python", [*TEST_PACKAGES, "safetensors"]
    python, (version, triton) = prefix / "bin" / "python", RELEASES[release]
    programs = [f"python={version}", f"pytorch-cpu={release}", "lld", "pip"]
    with environments.building(folder, [programs, packages, triton]) as is_needed:
        if is_needed:
            environments.create(prefix, *programs)
            environments.pip_install(python, "--constraint", CONSTRAINTS, *packages)
            environments.pip_install(python, f"triton=={triton}")
    return prefix


if __name__ == "__main__":
    main()
