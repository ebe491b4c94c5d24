"""TRELLIS.2's decoder in MLX, beside a per-tap scatter-add and PyTorch. See docs/apple.md."""

import argparse
import functools
import importlib.util
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

import sparse3d_mlx as sp
from sparse3d_mlx._backends import portable
from sparse3d_shared._backends.host_search import search_on_host
from sparse3d_shared._backends.metal.settings import DEFAULT_LIMIT
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

from .decoder_model import (
    LATENT_CHANNELS,
    WIDTHS,
    Convolve,
    ScatterAdd,
    convolving_by,
    seeded_decoder,
    subdivisions,
)
from .measure import check, describe_machine, peak_growth, print_header, print_row, race
from .workloads import load_workloads, sphere_shell

Graph = Callable[[], Sequence[mx.array]]
MEASURES = ("counts", "memory", "maps", "time", "pytorch")


def operation_count(graph: Graph) -> int:
    """The nodes of the graph, including those that only make a view."""
    dot = io.StringIO()
    mx.export_to_dot(dot, *graph())
    return dot.getvalue().count("shape=rectangle")


def multiplication_count(graph: Graph) -> int:
    """Those that `portable` puts in the graph's gather-multiplies."""
    counts, multiply = [], portable._multiply

    def counting(block: mx.array, weight: mx.array) -> mx.array:
        counts.append(block.shape[1] * weight.size)
        return multiply(block, weight)

    with mock.patch.object(portable, "_multiply", counting):
        graph()
    return sum(counts)


def scratch_megabytes(graph: Graph) -> float:
    """Peak memory beyond the inputs, the outputs and the maps."""
    outputs = graph()  # Builds the maps, and computes nothing.
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(outputs)
    return (mx.get_peak_memory() - before - sum(out.nbytes for out in outputs)) / 1e6


def _random(*shape: int, dtype: mx.Dtype) -> mx.array:
    values = mx.random.normal(shape).astype(dtype)
    mx.eval(values)
    return values


class _Layer:
    """One convolution with the decoder's last width."""

    def __init__(self, coords: np.ndarray, dtype: mx.Dtype, width: int) -> None:
        self.x = sp.MlxSparseTensor(_random(len(coords), width, dtype=dtype), mx.array(coords))
        self.weight = _random(width, 3, 3, 3, width, dtype=dtype)
        self.bias = _random(width, dtype=dtype)

    def forward(self, convolve: Convolve) -> list[mx.array]:
        return [convolve(self.x, self.weight, self.bias).feats]

    def backward(self, convolve: Convolve) -> list[mx.array]:
        def layer(feats: mx.array, weight: mx.array) -> mx.array:
            return convolve(self.x.replace(feats), weight, self.bias).feats

        return mx.vjp(layer, [self.x.feats, self.weight], [self.x.feats])[1]


class _Network:
    def __init__(self, coords: np.ndarray, dtype: mx.Dtype, narrowing: int) -> None:
        coarsest, self.masks = subdivisions(coords)
        self.decoder = seeded_decoder(narrowing, dtype)
        feats = _random(len(coarsest), LATENT_CHANNELS, dtype=mx.float32)
        self.x = sp.MlxSparseTensor(feats, mx.array(coarsest))

    def forward(self, convolve: Convolve) -> list[mx.array]:
        with convolving_by(convolve):
            return [self.decoder(self.x, self.masks).feats]

    def decode_afresh(self) -> mx.array:
        """As a pipeline does: every map is built on the way."""
        feats = self.decoder(sp.MlxSparseTensor(self.x.feats, self.x.coords), self.masks).feats
        mx.eval(feats)
        return feats


def _rivals(run: Callable[[Convolve], list[mx.array]]) -> tuple[Graph, Graph]:
    return functools.partial(run, sp.mlx_sparse_conv3d), functools.partial(run, ScatterAdd())


def report_counts(name: str, subject: _Layer | _Network) -> None:
    baseline, useful = ScatterAdd(), []

    def counting(x: sp.MlxSparseTensor, weight: mx.array, bias: mx.array) -> sp.MlxSparseTensor:
        useful.append(sum(sources.size for sources, _ in baseline.pairs(x)) * weight.size // 27)
        return baseline(x, weight, bias)

    def skipping(x: sp.MlxSparseTensor, weight: mx.array, bias: mx.array) -> sp.MlxSparseTensor:
        return x.replace(mx.broadcast_to(x.feats[:, :1], (x.N, len(bias))))

    ours, theirs, none = (
        functools.partial(subject.forward, each)
        for each in (sp.mlx_sparse_conv3d, counting, skipping)
    )
    others = operation_count(none) if isinstance(subject, _Network) else 0
    operations = [(operation_count(graph) - others) for graph in (ours, theirs)]
    waste = multiplication_count(ours) / sum(useful)
    print_row(name, waste, 1.0, *(round(count / len(useful)) for count in operations))


def report_memory(coords: np.ndarray, dtype: mx.Dtype, narrowing: int, width: int) -> None:
    print_header("Scratch, MB", "Voxels", "portable", "Scatter-add")
    for copies in (1, 10):
        batch = np.concatenate([coords + np.array([n, 0, 0, 0], np.int32) for n in range(copies)])
        layer = _Layer(batch, dtype, width)
        for name, run in (
            (f"{width} channels, forward", layer.forward),
            (f"{width} channels, backward", layer.backward),
            ("Decoder, with its activations", _Network(batch, dtype, narrowing).forward),
        ):
            print_row(name, len(batch), *map(scratch_megabytes, _rivals(run)))


def report_maps(resolution: int, rounds: int) -> None:
    coarsest, masks = subdivisions(sphere_shell(resolution))

    def build(with_steps: bool) -> None:
        # Graphs are built and never evaluated, so this is the host's work alone.
        x = sp.MlxSparseTensor(mx.zeros((len(coarsest), 8**4)), mx.array(coarsest))
        for width, mask in zip(WIDTHS, [*masks, None], strict=True):
            table = x._sites.submanifold_map(KernelGeometry.submanifold(3), search_on_host).table
            if with_steps or width > DEFAULT_LIMIT:
                portable._runs(table, 1, width)
                if mask is not None:
                    portable._runs(table, 1, 4 * width)
            if mask is not None:
                with sp.use_backend("portable"):  # `cpu` would move the features at once.
                    x = sp.MlxSparseChannel2Spatial(2)(x, mask)

    print_header("Host time for all maps, s", "Voxels", "As for metal", "As for portable")
    with sp.use_backend("auto"):
        times = race({"metal": lambda: build(False), "portable": lambda: build(True)}, rounds)
    print_row(f"shell{resolution}", int(masks[-1].sum()), *times.values())


def report_time(network: _Network, rounds: int) -> None:
    ours, theirs = _rivals(network.forward)

    def run(graph: Graph, backend: str) -> None:
        with sp.use_backend(backend):
            mx.eval(graph())

    with sp.use_backend("auto"):
        chosen = sp.mlx_backend_name(network.x)
    rivals = {name: functools.partial(run, ours, name) for name in (chosen, "portable")}
    rivals["Scatter-add"] = functools.partial(run, theirs, "portable")
    times = race(rivals, rounds)
    print_header("Decoder", *times)
    print_row("Forward, s", *times.values())
    peaks = [_peak_megabytes(rival) for rival in rivals.values()]
    print_row("MLX's peak beyond the weights, MB", *peaks)


def _peak_megabytes(run: Callable[[], object]) -> float:
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    run()
    return (mx.get_peak_memory() - before) / 1e6


def report_pytorch(network: _Network, rounds: int) -> None:
    """Both frameworks on the CPU, reading the same weights in memory."""
    from .decoder_torch import decoding_in_pytorch

    rivals: dict[str, Callable[[], object]] = {
        "MLX": network.decode_afresh,
        "PyTorch": decoding_in_pytorch(network.decoder, network.x, network.masks),
    }
    # Half precision rounds after each of 40 blocks, and not at the same steps in both.
    tolerance = max(1e-4, 50 * mx.finfo(network.decoder.dtype).eps)
    check("The decoder", rivals["MLX"](), rivals["PyTorch"](), tolerance)
    times = race(rivals, rounds)
    print_header(f"Decoder on the CPU, to {int(network.masks[-1].sum())} voxels", *rivals, "Ratio")
    print_row("Forward with its maps, s", *times.values(), times["MLX"] / times["PyTorch"])
    growths = []
    for run in rivals.values():
        mx.clear_cache()
        growth = peak_growth(run)
        growths.append(None if growth is None else growth / 1e6)
    print_row("Peak resident memory beyond the weights, MB", *growths, None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds bust256.npz and street.npz")
    parser.add_argument("--narrow", type=int, default=1, choices=[1, 2, 4, 8, 16])
    parser.add_argument("--channels", type=int, default=WIDTHS[-1], help="of the single layer")
    parser.add_argument("--dtype", default="float16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--measures", nargs="+", default=MEASURES, choices=MEASURES)
    parser.add_argument("--resolution", type=int, default=192, help="of the shell, with no folder")
    parser.add_argument("--map-resolution", type=int, default=880, help="880: 3 million voxels")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    dtype = getattr(mx, options.dtype)
    workloads = {f"shell{options.resolution}": sphere_shell(options.resolution)}
    if options.folder is not None:
        workloads = load_workloads(options.folder, ["bust256", "street"])
    surface_name, surface = next(iter(workloads.items()))

    print(describe_machine("mlx", "numpy", "numba"))
    print(f"{options.dtype}; widths {[width // options.narrow for width in WIDTHS]}")
    with sp.use_backend("portable"):
        if "counts" in options.measures:
            waste, operations = "multiplications / useful", "operations per convolution"
            rivals = "portable", "Scatter-add"
            print_header("Input", *(f"{r}: {m}" for m in (waste, operations) for r in rivals))
            for name, coords in workloads.items():
                layer = _Layer(coords, dtype, options.channels)
                report_counts(f"{name}, {options.channels} channels", layer)
            report_counts(f"{surface_name}, decoder", _Network(surface, dtype, options.narrow))
        if "memory" in options.measures:
            report_memory(surface, dtype, options.narrow, options.channels)
    if "maps" in options.measures:
        report_maps(options.map_resolution, options.rounds)
    if "time" in options.measures:
        report_time(_Network(surface, dtype, options.narrow), options.rounds)
    if "pytorch" in options.measures:
        if importlib.util.find_spec("torch") is None:
            print("\nPyTorch is not installed, so the decoder is not compared with it.")
            return
        with mx.stream(mx.cpu):
            report_pytorch(_Network(surface, dtype, options.narrow), options.rounds)


if __name__ == "__main__":
    main()
