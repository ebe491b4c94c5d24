"""What a cached `triton` layer costs the host, beside Triton's own launch. Needs no GPU.

The tensors are on the CPU, and a stub driver accepts each launch and runs nothing.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import sparse3d
from sparse3d import _backends, _triton
from sparse3d._arrays.framework import TORCH
from sparse3d._private import edit_count
from sparse3d._triton import products

from .gpu_stub import stub_driver
from .measure import describe_machine, print_header, print_row, race
from .workloads import sphere_shell


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=300, help="in each round")
    options = parser.parse_args(arguments)
    print(describe_machine("torch", "triton"))
    torch.set_num_threads(1)
    layer, coords = sparse3d.SparseConv3d(32, 32, 3).half(), torch.from_numpy(sphere_shell(4))
    x = sparse3d.SparseTensor(torch.zeros(len(coords), 32, dtype=torch.float16), coords)
    with torch.no_grad(), stub_driver() as launches:
        with sparse3d.use_backend("portable"):
            layer(x)  # Builds the map.
        with _triton_on_the_cpu():
            launch = _last_launch(lambda: layer(x))
            runs = {"Triton's launch": launch, "The layer": lambda: layer(x)}
            before, counts = launches.value, [python_calls(run) for run in runs.values()]
            if launches.value != before + len(runs):
                raise SystemExit("Wrong result: each call should launch one kernel.")
            bursts = {name: _repeated(run, options.calls) for name, run in runs.items()}
            seconds = [each / options.calls for each in race(bursts, options.rounds).values()]
    print_header("32 channels, float16, map cached", "Python calls", "µs", "Over the launch")
    for name, count, each in zip(runs, counts, seconds, strict=True):
        print_row(name, count, each * 1e6, each / seconds[0])


@contextlib.contextmanager
def _triton_on_the_cpu() -> Iterator[None]:
    """Chosen, and its coords watched, as on a card.

    The checks on first use pass, since no kernel's result exists.
    """
    with (
        mock.patch.object(type(TORCH), "version", staticmethod(edit_count)),
        mock.patch.object(_triton, "is_interpreting", lambda: True),
        mock.patch("sparse3d._triton.first_run._wrong_plan", return_value=None),
        mock.patch("sparse3d._backends.triton.product_fault", return_value=None),
        mock.patch.object(_backends, "_LOADERS", _backends._CUDA_LOADERS),
    ):
        yield


def _last_launch(run: Callable[[], Any]) -> Callable[[], Any]:
    with mock.patch.object(products, "launch", wraps=products.launch) as launch:
        run()
    (kernel, programs, *arguments), constants = launch.call_args
    return lambda: kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)


def _repeated(run: Callable[[], Any], calls: int) -> Callable[[], None]:
    def burst() -> None:
        for _ in range(calls):
            run()

    return burst


def python_calls(run: Callable[[], Any]) -> int:
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
    return events.count("call") - 1


if __name__ == "__main__":
    main()
