"""Whole objects as a release pickled them, with the outputs that it gave.

With `tests` on the path, `python -m support.released_pickles FOLDER` writes a set. Give each
release a new folder in `stored/`. Never write an old one again: its worth is that old code made it.
"""

import dataclasses
import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from sparse3d.compat import install
from sparse3d.convert import load_foreign_weights
from support.adapting import random_coords
from support.frontends import Mlx, Torch, mlx_name

ROWS, WIDTH, SIDE = 12, 8, 4
COORDS = np.unique(random_coords(0, ROWS, (SIDE,) * 3), axis=0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def transformer_cases(fe, find, x):
    context, mod = fe.array(normal(2, 3, 4)), fe.array(normal(2, WIDTH))
    sizes = {"num_heads": 2, "mlp_ratio": 1, "qk_rms_norm": True}
    windowed = sizes | {"attn_mode": "windowed", "window_size": 2}
    return [
        (find("SparseFeedForwardNet")(WIDTH, 1), x),
        (find("SparseTransformerBlock")(WIDTH, **windowed), x),
        (find("SparseTransformerCrossBlock")(WIDTH, 4, **sizes), x, context),
        (find("ModulatedSparseTransformerBlock")(WIDTH, **sizes), x, mod),
        (find("ModulatedSparseTransformerCrossBlock")(WIDTH, 4, **sizes), x, mod, context),
    ]


def native_cases(fe):
    """Each case is a module, then its arguments."""
    x, nn = fe.sparse(normal(ROWS, WIDTH), COORDS), torch.nn if fe.name == "torch" else fe.nn
    heads, chain = x.replace(fe.array(normal(ROWS, 2, 6))), fe.SparseSequential
    down = fe.SparseConv3d(WIDTH, 2, 2, 2, indice_key="down")
    layers = [
        fe.SparseConv3d(WIDTH, 2, 3, dilation=(1, 2, 1), groups=2),
        fe.SparseConv3d(WIDTH, 2, 2, 2, site_rule="minkowski"),
        chain(down, fe.SparseInverseConv3d(2, 2, 2, 2, indice_key="down")),
        fe.SparseConvTranspose3d(WIDTH, 2, 2, 2),
        chain(fe.SparseDownsample(2, "max"), fe.SparseUpsample(2)),
        chain(fe.SparseSpatial2Channel(2), fe.SparseChannel2Spatial(2)),
        fe.SparseMaxPool3d(2),
        fe.SparseAvgPool3d(3, 2, 1),
        fe.SparseGlobalAvgPool(),
        fe.SparseGlobalMaxPool(),
        fe.SparseGlobalSumPool(),
        fe.SparseBatchNorm(WIDTH),
        fe.SparseGroupNorm(2, WIDTH),
        fe.SparseGroupNorm32(2, WIDTH),
        fe.SparseLayerNorm(WIDTH),
        fe.SparseLayerNorm32(WIDTH),
        fe.SparseLinear(WIDTH, 2),
        fe.SparseReLU(),
        fe.SparseSiLU(),
        fe.SparseGELU("tanh"),
        fe.SparseActivation(nn.Identity()),
        fe.SparseMultiHeadAttention(WIDTH, 1, use_rope=True, qk_rms_norm=True),
        fe.SparseUNet(WIDTH, 2, (2, 3), stem_kernel_size=1),
    ]

    def find(name):
        return getattr(fe.api.transformer, name if fe.name == "torch" else mlx_name(name))

    return [
        *((layer, x) for layer in layers),
        (fe.SparseInverseConv3d(2, 2, 2, 2, indice_key="down"), down(x)),
        (fe.SparseMultiHeadRMSNorm(6, 2), heads),
        (fe.SparseRotaryPositionEmbedder(6), heads),
        *transformer_cases(fe, find, x),
    ]


def spconv_cases():
    install("spconv")
    sp, cases = importlib.import_module("spconv.pytorch"), []
    for ndim in (1, 2, 3):
        indices = torch.from_numpy(np.unique(COORDS[:, : 1 + ndim], axis=0))
        x = sp.SparseConvTensor(torch.tensor(normal(len(indices), 2)), indices, [SIDE] * ndim, 2)

        def layer(stem, *args, ndim=ndim, **options):
            return getattr(sp, f"{stem}{ndim}d")(*args, **options)

        encoder = sp.SparseSequential(
            layer("SubMConv", 2, 2, 3, indice_key="same", algo=sp.ConvAlgo.MaskImplicitGemm),
            layer("SparseConv", 2, 2, 3, 2, 1, indice_key="down"),
        )
        decoder = sp.SparseSequential(
            layer("SparseInverseConv", 2, 2, 3, "down"),
            layer("SubMConv", 2, 2, 3, indice_key="same"),
        )
        cases += [
            (encoder, x),
            (decoder, encoder(x)),  # The tensor holds what its keys name.
            (layer("SparseConvTranspose", 2, 2, 2, 2), x),
            (layer("SparseMaxPool", 2, indice_key="pool", record_voxel_count=True), x),
            (layer("SparseAvgPool", 2), x),
        ]
    layers = [
        sp.SparseConvolution(3, 2, 2, 1),
        sp.SparseSequential(sp.SparseBatchNorm(2), sp.SparseReLU(), sp.SparseIdentity()),
        sp.SparseSyncBatchNorm(2),
        sp.SparseSequential(sp.Identity(), sp.RemoveGrid(), sp.ToDense()),
        sp.ConcatTable().add(sp.Identity()).add(sp.SparseReLU()),
        sp.SparseGlobalMaxPool(),
        sp.SparseGlobalAvgPool(),
    ]
    return [
        *cases,
        *((each, x) for each in layers),
        (sp.AddTable(), [x, x]),
        (sp.JoinTable(), [x, x]),
    ]


def trellis_cases(library):
    install(library)
    sp, cases = importlib.import_module(f"{library}.modules.sparse"), []
    x = sp.SparseTensor(torch.tensor(normal(ROWS, WIDTH)), torch.from_numpy(COORDS))
    is_first = library == "trellis"
    for backend in ("flex_gemm", "spconv", "torchsparse"):
        (sp.set_backend if is_first else sp.config.set_conv_backend)(backend)
        cases.append((sp.SparseConv3d(WIDTH, 2, 3), x))
        if backend != "torchsparse":
            down = sp.SparseConv3d(WIDTH, 2, 2, 2, indice_key="down")
            up = sp.SparseInverseConv3d(2, 2, 2, 2, indice_key="down")
            cases.append((torch.nn.Sequential(down, up), x))
    layers = [sp.SparseDownsample(2), sp.SparseMultiHeadAttention(WIDTH, 2)]
    layers += [sp.SparseSubdivide()] if is_first else []
    blocks = transformer_cases(Torch(), lambda name: getattr(sp.transformer, name), x)
    return [*cases, *((layer, x) for layer in layers), *blocks]


# The cases of each file. PyTorch's users save with `torch.save`, and MLX's with `pickle`.
MODELS = {
    "torch.pt": lambda: native_cases(Torch()),
    "mlx.pickle": lambda: native_cases(Mlx()),
    "spconv.pt": spconv_cases,
    "trellis.pt": lambda: trellis_cases("trellis"),
    "trellis2.pt": lambda: trellis_cases("trellis2"),
}


def load(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def outputs(cases):
    """Every array that the cases give, under a name that says which."""
    arrays = {}
    for number, (module, *arguments) in enumerate(cases):
        with torch.no_grad():
            results = module(*arguments)
        for place, result in enumerate(results if isinstance(results, list) else [results]):
            names = [n for n in ("feats", "coords", "features", "indices") if hasattr(result, n)]
            is_dense = len(names) < 2  # A PyTorch tensor has a method called `indices`.
            fields = {"dense": result} if is_dense else {n: getattr(result, n) for n in names}
            for name, array in fields.items():
                key = f"{number} {type(module).__name__} {place} {name}"
                arrays[key] = np.array(array.tolist(), "i4" if name in names[1:] else "f4")
    return arrays


def _randomise(fe, module):
    """A norm's first state changes nothing, so losing it would not show."""
    rng, state = np.random.default_rng(0), fe.state(module)
    for key, value in state.items():
        if value.dtype.kind == "f":
            state[key] = value + rng.uniform(0, 0.2, value.shape)
    (fe.load(module, state) if state else module).eval()


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    Mlx().xp.random.seed(0)
    for name, make in MODELS.items():
        path, fe = folder / name, Torch() if name.endswith(".pt") else Mlx()
        with torch.no_grad():
            cases = make()
        for module, *_ in cases:
            _randomise(fe, module)
        save_file(outputs(cases), path.with_suffix(".safetensors"))
        if fe.name == "torch":
            torch.save(cases, path)
        else:
            path.write_bytes(pickle.dumps(cases, 4))
    foreign = {"weight": normal(1, 3, 3, 3, 1), "extra": normal(1)}
    report = load_foreign_weights(Torch().SparseConv3d(1, 1, 3), foreign, "spconv2.3", strict=False)
    (folder / "report.pickle").write_bytes(pickle.dumps((report, dataclasses.asdict(report)), 4))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
