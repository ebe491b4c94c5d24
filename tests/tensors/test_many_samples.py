"""No operation for each sample, forward or backward."""

import io

import numpy as np
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

ROWS = 40_000
OPERATIONS = {
    "sum": lambda fe, x, values: x.sum(1),
    "mean": lambda fe, x, values: x.mean(1),
    "prod": lambda fe, x, values: x.prod(1),
    "std": lambda fe, x, values: x.std(1),
    "broadcast": lambda fe, x, values: (x * values).feats,
    "group norm": lambda fe, x, values: fe.SparseGroupNorm(1, 2)(x).feats,
}


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        # How often autograd detaches, and indexing slices a whole axis, depends on the release.
        is_idle = function.__name__.startswith(("detach.", "slice.")) and out.shape == args[0].shape
        self.count += not is_idle
        return out


def batch_of(fe, lengths, shuffled):
    rng, batch = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    coords = np.zeros((len(batch), 4), np.int32)
    coords[:, 0], coords[:, 1] = rng.permutation(batch) if shuffled else batch, range(len(batch))
    x = fe.sparse(rng.random((len(batch), 2)) + 0.5, coords, (len(lengths),), dtype="float64")
    return x, fe.array(rng.random((len(lengths), 2))), coords[:, 0]


def operation_count(fe, name, lengths):
    x, values, _ = batch_of(fe, lengths, False)

    def run():
        def forward(feats, values):
            return OPERATIONS[name](fe, x.replace(feats), values).sum() + values.sum()

        return fe.vjp(forward, [x.feats, values])

    if fe.name == "torch":
        with Counter() as counter:
            run()
        return counter.count
    graph = io.StringIO()
    fe.xp.export_to_dot(graph, *run()[1])
    return graph.getvalue().count("shape=rectangle")


@pytest.mark.parametrize("name", OPERATIONS)
def test_ten_thousand_samples_take_few_operations(fe, name):
    one = operation_count(fe, name, [ROWS])
    assert 0 < operation_count(fe, name, [4] * 10_000) <= 2 * one
    few, many = (operation_count(fe, name, np.arange(count) % 9) for count in (100, 10_000))
    assert many == few


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "lengths", [[3, 3, 0, 5], [*range(12), 0, 70, 3, 129]], ids=["few", "many"]
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_sample_gets_what_it_gets_alone(fe, name, lengths, shuffled):
    x, values, batch = batch_of(fe, lengths, shuffled)

    def results(x, values):
        def forward(feats, values):
            out = OPERATIONS[name](fe, x.replace(feats), values)
            return out * out + 0 * values.sum()

        out, grads = fe.vjp(forward, [x.feats, values])
        return [fe.numpy(each) for each in (out, *grads)]

    together = results(x, values)
    for sample in range(len(lengths)):
        alone, rows = results(x[sample], values[sample : sample + 1]), batch == sample
        places = rows if together[0].ndim == 2 else [sample], rows, [sample]
        for ours, place, theirs in zip(together, places, alone, strict=True):
            np.testing.assert_allclose(ours[place], theirs, rtol=1e-9, atol=1e-12)
