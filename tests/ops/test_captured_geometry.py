"""The backward pass belongs to the forward pass that ran, whatever became of the tensors since."""

import importlib

import numpy as np
import pytest

from support.oracle import random_sites


def assign(fe, x):
    x.coords = fe.array(fe.numpy(x.coords)[::-1])


def edit(fe, x):
    x.coords[:] = fe.array(fe.numpy(x.coords)[::-1])


def shorten(fe, x):
    x.data = {"feats": x.feats[:3], "coords": x.coords[:3]}


@pytest.mark.parametrize("change", [assign, edit, shorten])
@pytest.mark.parametrize("changed", ["x", "context"])
def test_a_recomputed_block(fe, changed, change):
    module = importlib.import_module(f"{fe.api.__name__}.transformer")
    kind = getattr(module, ("Mlx" if fe.name == "mlx" else "") + "SparseTransformerCrossBlock")
    block = kind(12, 12, 2, attn_mode="windowed", window_size=3, use_checkpoint=True, use_rope=True)
    block = block.to(fe.device) if fe.name == "torch" else block
    rng = np.random.default_rng(0)
    coords = random_sites(rng, 40)
    feats = [fe.array(rng.standard_normal((len(coords), 12)), "float32") for _ in range(3)]

    def gradients(change):
        def forward(*arrays):
            x, context = (fe.SparseTensor(array, fe.array(coords)) for array in arrays)
            out = block(x, context).feats
            change(fe, x if changed == "x" else context)
            return out

        return [fe.list(grad) for grad in fe.vjp(forward, feats[:2], feats[2])[1]]

    assert gradients(change) == gradients(lambda fe, x: None)
