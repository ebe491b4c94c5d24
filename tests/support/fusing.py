"""Networks given as programs, for both frameworks, and a record of what the kernels were given."""

import collections
import contextlib
import importlib

import numpy as np

from support.adapting import random_coords

WIDTH = 3


def cloud(fe, seed=0, rows=30, batch_size=2, channels=WIDTH, dtype="float32"):
    feats = np.random.default_rng(seed).normal(size=(rows, channels))
    coords = random_coords(seed, rows, (4, 4, 4), batch_size)
    return fe.sparse(feats, coords, (batch_size,), dtype=dtype)


def network(fe, forward, seed=0, **layers):
    """A module with these children, random statistics, and `forward(self, ...)` as its call."""
    base, entry = (fe.xp.nn.Module, "forward") if fe.name == "torch" else (fe.nn.Module, "__call__")
    model = type("Network", (base,), {entry: forward})()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return randomised(fe, model, seed)


def randomised(fe, model, seed=0):
    """In eval mode, with a state that depends on its keys and not on the framework."""
    rng, state = np.random.default_rng(seed), fe.state(model)
    for key, old in sorted(state.items()):
        if old.dtype.kind == "f" and old.ndim > 1:
            state[key] = rng.normal(size=old.shape) * 2 / np.sqrt(old[0].size)
        elif old.dtype.kind == "f":
            state[key] = rng.uniform(0.5 if "var" in key else -1.5, 1.5, old.shape)
    return fe.load(model, state).eval()


def assert_agree(fe, actual, expected, tolerance=1e-5):
    """Results of any nesting: of the same ordinary types, and equal relative to their largest."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_agree(fe, list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_agree(fe, *pair, tolerance)
    elif hasattr(expected, "feats"):
        assert_agree(
            fe, (actual.feats, actual.coords), (expected.feats, expected.coords), tolerance
        )
    elif hasattr(expected, "features"):
        pairs = [(each.features, each.indices) for each in (actual, expected)]
        assert_agree(fe, *pairs, tolerance)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        actual, expected = fe.numpy(actual), fe.numpy(expected)
        assert np.abs(actual - expected).max(initial=0) <= tolerance * np.abs(expected).max(
            initial=0
        )


@contextlib.contextmanager
def fused_work(fe):
    """Counts products, and the steps that they took on. In PyTorch, also stock operations left."""
    layer = importlib.import_module(f"{fe.api.__name__}._fusion.layer")
    multiply, counts, inside = layer.multiply_fused, collections.Counter(), []

    def counted(framework, backend, sources, frozen, neighbours, epilogue):
        steps = {"sum": epilogue.residual is not None, "join": len(sources) > 1}
        counts.update(["product", *(name for name, is_taken in steps.items() if is_taken)])
        counts.update({epilogue.activation} - {"identity"})
        inside.append(True)
        try:
            return multiply(framework, backend, sources, frozen, neighbours, epilogue)
        finally:
            inside.pop()

    layer.multiply_fused = counted
    try:
        with _stock_operations(counts, inside) if fe.name == "torch" else _mlx_norms(counts):
            yield counts
    finally:
        layer.multiply_fused = multiply


def _stock_operations(counts, inside):
    from torch.utils._python_dispatch import TorchDispatchMode

    names = {"relu", "silu", "leaky_relu", "add", "cat"}

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name, out = func.__name__.partition(".")[0].strip("_"), func(*args, **kwargs or {})
            if "batch_norm" in name:
                counts["stock norm"] += 1
            elif name in names and not inside and out.is_floating_point():
                counts[f"stock {name}"] += 1
            return out

    return Counting()


@contextlib.contextmanager
def _mlx_norms(counts):
    import mlx.core as mx

    rsqrt = mx.rsqrt  # Each kind of batch norm calls it once.

    def counted(values):
        counts["stock norm"] += 1
        return rsqrt(values)

    mx.rsqrt = counted
    try:
        yield
    finally:
        mx.rsqrt = rsqrt


def work_of(fe, fused, *args):
    with fused_work(fe) as counts:
        fused(*args)
    return dict(counts)
