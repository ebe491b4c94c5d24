"""The cases of `spconv_cases` on rows that repeat sites, with their gradients."""

import functools

import torch

from benchmarks.spconv_networks import sorted_rows
from support.spconv_cases import CASES, case_input, recorded_by

NAMES = [name for name in CASES if not name.startswith("random") or int(name[7:]) < 30]


def crowded_input(spconv, ndim):
    """Sites with one to four rows. Some rows are equal, so that maxima tie."""
    x, generator = case_input(spconv, ndim), torch.Generator().manual_seed(1)
    again = torch.randint(60, (50,), generator=generator)
    fresh = torch.randn(40, 3, generator=generator)
    features = torch.cat([x.features, fresh, x.features[again[40:]]])
    indices, order = (
        torch.cat([x.indices, x.indices[again]]),
        torch.randperm(200, generator=generator),
    )
    return spconv.SparseConvTensor(
        features[order].requires_grad_(), indices[order], x.spatial_shape, 2
    )


def outcome(spconv, name, state=None):
    ndim, build = CASES[name]
    torch.manual_seed(0)
    network, x = build(spconv), crowded_input(spconv, ndim)
    if state is not None:
        network.load_state_dict(state)
    state = {key: value.clone() for key, value in network.state_dict().items()}
    out = network(x)
    dense, leaves = out.dense(), [x.features, *network.parameters()]
    last = [module for module in network.modules() if hasattr(module, "subm")][-1]
    is_ordered = len(out.indices) == len(x.indices) and (last.subm or getattr(last, "inverse", 0))
    rows = out.indices, out.features.detach()
    losses = out.features.sin().mean(0).sum(), dense.sin().sum() / len(out.indices)
    return {
        "state": state,
        "rows": rows if is_ordered else sorted_rows(*rows),
        "dense": dense.detach(),
        "gradients": [torch.autograd.grad(each, leaves, retain_graph=True) for each in losses],
    }


def record(path):
    import spconv.pytorch as real

    torch.set_num_threads(1)
    # Its backward pass asks for a CUDA stream that it never uses on the CPU.
    real.ops.get_current_stream = lambda: 0
    torch.save({name: outcome(real, name) for name in NAMES}, path)


@functools.cache
def real_results():
    return recorded_by("spconv_duplicates")
