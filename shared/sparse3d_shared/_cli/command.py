"""The command line: its arguments, and the frameworks that it serves."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence

from . import run, self_check
from .devices import FrontEnd, print_machine

_FRONT_ENDS = {"torch": "sparse3d", "mlx": "sparse3d_mlx"}
_INTERRUPTED = 130


def console_script() -> int:
    """`sparse3d`. It starts here, since importing a front end fails without its framework."""
    return main("sparse3d", _installed_front_ends, None)


def main(
    program: str, load_front_ends: Callable[[], Sequence[FrontEnd]], argv: Sequence[str] | None
) -> int:
    """Returns the exit status: 1 if anything is wrong or fails."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":
        return run.main(program, argv[1:])
    parser = _parser(program)
    options = parser.parse_args(argv)
    if options.command == "run":
        parser.error("run must come first")
    if not 2 <= options.resolution <= 512:
        parser.error(f"--resolution must be from 2 to 512, got {options.resolution}")
    try:
        front_ends = load_front_ends()
        print_machine(front_ends)
        devices = (device for each in front_ends for device in each.devices())
        if options.command == "tune":
            from .tune import tune  # Checking a machine should work even without tqdm.

            return tune(devices, options.only)
        return self_check.check(devices, options.resolution)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return _INTERRUPTED


def _parser(program: str) -> argparse.ArgumentParser:
    description = "Check or tune the backends, or run a project. With no command, it checks."
    parser = argparse.ArgumentParser(program, description=description)
    commands = parser.add_subparsers(dest="command", title="commands")

    def add_command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")

    check = add_command("check", "check and time every backend")
    # A default of the command's own would overwrite a value given before it.
    for each, default in ((parser, 96), (check, argparse.SUPPRESS)):
        each.add_argument(
            "--resolution",
            type=int,
            default=default,
            help="the diameter of the sphere that the check times (default: 96)",
        )
    tune = add_command("tune", "find the fastest settings, and store them for later runs")
    tune.add_argument(
        "--only",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="tune the settings with one of these in their name, such as triton/ or /half/",
    )
    commands.add_parser("run", help=run.PURPOSE)
    return parser


def _installed_front_ends() -> list[FrontEnd]:
    names = [name for needed, name in _FRONT_ENDS.items() if importlib.util.find_spec(needed)]
    if not names:
        raise SystemExit(
            "sparse3d finds neither PyTorch nor MLX. Install it with the extra [torch] or [mlx]."
        )
    return [importlib.import_module(f"{name}.__main__")._FRONT_END for name in names]
