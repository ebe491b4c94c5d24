"""`sparse3d run`: start a program with a `sitecustomize` that installs the adapters.

The program gets a fresh Python, so its arguments, path, tracebacks and exit are Python's own, and
every worker and rank that it starts inherits the same set-up from the environment.
"""

import argparse
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PURPOSE = "run a program written for spconv, MinkowskiEngine, torchsparse or TRELLIS"
_OPTIONS_WITH_VALUES = "--device", "--torchsparse"


def main(program: str, argv: Sequence[str]) -> int:
    parser = _parser(program)
    ours, theirs = _split(argv)
    options = parser.parse_args(ours)
    if theirs in ([], ["-m"], ["-c"]):
        parser.error("give a script, or -m and a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep the adapters from loading")
    package = importlib.util.find_spec("sparse3d")
    if package is None or package.origin is None or not importlib.util.find_spec("torch"):
        parser.error("it needs PyTorch. Install sparse3d with the extra [torch]")
    startup = str(Path(package.origin).parent / "compat" / "_startup")
    path = [entry for entry in [os.environ.get("PYTHONPATH")] if entry]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([startup, *path])}
    environment.pop("SPARSE3D_RUN_REPORTED", None)
    if options.torchsparse:
        environment["SPARSE3D_RUN_TORCHSPARSE"] = options.torchsparse
    if options.device:
        environment |= _device_variables(parser, options.device)
    command = _command(theirs)
    if sys.platform == "win32":  # There, exec returns to the shell while the program runs.
        return subprocess.call(command, env=environment)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a shell would inherit.
    os.execve(command[0], command, environment)


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"{program} run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | -c CODE | COMMAND) [its arguments]",
        description=f"{PURPOSE[0].upper()}{PURPOSE[1:]}, unchanged. "
        "A COMMAND is one on the PATH that starts Python, such as torchrun.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--device",
        help="where the program's CUDA goes: cpu, mps, xpu, cuda or cuda:N "
        "(default: cuda if there is one, or else cpu)",
    )
    parser.add_argument(
        "--torchsparse",
        choices=("2.1", "2.0", "1.4"),
        help="the version of torchsparse that the program was written for (default: 2.1)",
    )
    return parser


def _split(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own, which argparse must not see."""
    end = 0
    while end < len(argv) and re.match(r"--.|-[^-mc]", argv[end]):
        end += 2 if argv[end] in _OPTIONS_WITH_VALUES else 1
    theirs = list(argv[end:])
    return list(argv[:end]), theirs[1:] if theirs[:1] == ["--"] else theirs


def _device_variables(parser: argparse.ArgumentParser, device: str) -> dict[str, str]:
    if not re.fullmatch(r"(cpu|mps|xpu|cuda)(:\d+)?", device):
        parser.error(f"--device must be cpu, mps, xpu, cuda or cuda:N, got {device!r}")
    if not device.startswith("cuda:"):
        return {"SPARSE3D_RUN_DEVICE": device}
    card = device.removeprefix("cuda:")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
        if int(card) >= len(visible.split(",")):
            parser.error(f"--device is {device}, but CUDA_VISIBLE_DEVICES is {visible!r}")
        card = visible.split(",")[int(card)]
    return {"SPARSE3D_RUN_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": card}


def _command(theirs: list[str]) -> list[str]:
    first = theirs[0]
    if not (first.startswith("-") or first.endswith(".py") or os.path.exists(first)):
        # This Python's own commands come first, even if its environment is not activated.
        folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if found := shutil.which(first, path=folders):
            return [found, *theirs[1:]]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *flags, *unbuffered, *theirs]
