"""Exported networks in onnxruntime, beside spconv's CPU build. Every pass builds its maps."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch

import sparse3d
from benchmarks.measure import print_header, print_row, race
from benchmarks.networks import ADAPTER, Case, cases, check_rows, infer, parse_options, spconv_rival
from benchmarks.spconv_networks import calibrate


def exported(network: torch.nn.Module, example: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would take the cores from the next rival.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        sparse3d.export_onnx(network, example, path := Path(folder, "network.onnx"))
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


@torch.no_grad()
def exact(network: torch.nn.Module, scene: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The result in float64. In float32, its own rounding would count against the export."""
    x = scene.tensor(ADAPTER)
    y = copy.deepcopy(network).double()(x.replace_feature(x.features.double()))
    return y.indices, y.features


def race_runtimes(case: Case, rounds: int) -> list[float | None]:
    """The times of onnxruntime, sparse3d and spconv, and spconv's over onnxruntime's."""
    name, workload, build, scene = case
    network = build(ADAPTER)
    calibrate(network, scene.tensor(ADAPTER))
    session = exported(network, scene.tensor(ADAPTER))
    inputs = {"feats": scene.features.numpy(), "coords": scene.indices.numpy()}
    rivals: dict[str, Callable[[], Any]] = {
        "onnxruntime": partial(session.run, ["out_coords", "out_feats"], inputs),
        "sparse3d": partial(infer, network, ADAPTER, scene),
    }
    indices, features = map(torch.from_numpy, rivals["onnxruntime"]())
    check_rows(f"the exported {name} on {workload}", (indices, features), exact(network, scene))
    rivals |= spconv_rival(case, network)
    ms = {rival: 1e3 * seconds for rival, seconds in race(rivals, rounds).items()}
    gain = ms["spconv"] / ms["onnxruntime"] if "spconv" in ms else None
    return [ms["onnxruntime"], ms["sparse3d"], ms.get("spconv"), gain]


def main() -> None:
    options = parse_options(__doc__, ["Detector", "U-Net"])
    all_cases = list(cases(options))
    print(f"onnxruntime {onnxruntime.__version__}")
    print_header("Network", "Sites", "onnxruntime", "sparse3d", "spconv", "Speed-up over spconv")
    for case in all_cases:
        print_row(*case[:2], *race_runtimes(case, options.rounds))


if __name__ == "__main__":
    main()
