"""A fused copy in either framework: its results, what it fuses, and what it refuses."""

import contextlib
import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparse3d_shared._backends.fused_product import FrozenWeight
from sparse3d_shared._fusion import folding
from support.adapting import assert_same_state
from support.frontends import EPSILON
from support.fusing import WIDTH, assert_agree, cloud, network, randomised, work_of


def unet(fe, seed=0):
    return randomised(fe, fe.SparseUNet(WIDTH, 2, (4, 6)), seed)


def unit(fe, forward, **norm_options):
    conv, norm = fe.SparseConv3d(WIDTH, WIDTH, 3), fe.SparseBatchNorm(WIDTH, **norm_options)
    return network(fe, forward, conv=conv, norm=norm, relu=fe.SparseReLU())


def no_grad(fe):
    return fe.xp.no_grad() if fe.name == "torch" else contextlib.nullcontext()


def residual(self, x):
    return self.relu(self.norm(self.conv(x)) + x)


def test_a_unet_is_fused_whole_and_right_for_other_clouds(fe, backend):
    model = unet(fe)
    fused = fe.fuse(model, cloud(fe))
    for x in (cloud(fe, 1, 90, 3), cloud(fe, 2, 1), cloud(fe, 3, 0)):
        assert_agree(fe, fused(x), model(x))
    assert work_of(fe, fused, cloud(fe)) == {"product": 11, "relu": 9, "sum": 3, "join": 2}


def test_ordinary_modules_in_a_sequence(fe):
    nn = fe.xp.nn if fe.name == "torch" else fe.nn
    norm = nn.BatchNorm1d if fe.name == "torch" else nn.BatchNorm
    model = fe.SparseSequential(
        *(fe.SparseConv3d(WIDTH, 4, 2, 2), norm(4), fe.SparseSiLU()),
        *(fe.SparseConv3d(4, 4, 3, groups=2), norm(4, affine=False), fe.SparseReLU()),
        *(fe.SparseInverseConv3d(4, 6, 2, 2, groups=2), norm(6)),
        *(fe.SparseConvTranspose3d(6, 2, 2, 2), norm(2)),
    )
    model, x = randomised(fe, model), cloud(fe, 1)
    fused = fe.fuse(model, cloud(fe))
    assert_agree(fe, fused(x), model(x))
    assert work_of(fe, fused, x) == {"product": 4, "silu": 1, "relu": 1}
    model[2] = nn.LeakyReLU(0.25)
    leaky = fe.fuse(model, x)
    model[2] = fe.SparseActivation(lambda feats: fe.xp.maximum(feats, feats * 0.25))
    assert_agree(fe, leaky(x), model(x))
    assert work_of(fe, leaky, x)["leaky_relu"] == 1


STEPS = ["conv"] * 3 + ["norm", "relu", "sum"] * 2 + ["silu", "join", "edit", "double"]
programs = st.lists(
    st.tuples(
        st.sampled_from(STEPS), st.integers(0, 1), *[st.sampled_from([1, 1, 1, 2, 3, 4])] * 2
    ),
    min_size=2,
    max_size=10,
)


def interpreter(fe):
    """A network that runs a program. Its layers are shared, and its operands are recent values."""

    def forward(self, x, program):
        values = [x, self.conv0(x)]
        for step, number, *distances in program:
            a, b = (values[-min(distance, len(values))] for distance in distances)
            if step == "edit":
                feats = a.feats
                feats *= -2
            elif step == "join":
                values.append(self.wide(fe.sparse_cat([a, b], 1)))
            elif step in ("sum", "double"):
                values.append(a + (b if step == "sum" else a * 2))
            else:
                values.append(getattr(self, f"{step}{number}")(a))
        return values[-1], values[min(len(program) // 2, len(values)) - 1]

    layers = {"wide": fe.SparseConv3d(2 * WIDTH, WIDTH, 1)}
    for number in range(2):
        layers[f"conv{number}"] = fe.SparseConv3d(WIDTH, WIDTH, (3, 1, 3), bias=bool(number))
        layers[f"norm{number}"] = fe.SparseBatchNorm(WIDTH, affine=bool(number))
        layers[f"relu{number}"], layers[f"silu{number}"] = fe.SparseReLU(), fe.SparseSiLU()
    return network(fe, forward, **layers)


# As an example, it makes each convolution wait for three steps. Its sums are with the input.
PATIENT = [(step, 0, 1, 99) for step in ["norm", "sum", "relu"]]
PATIENT += [
    (step, 1, 1, 99) for first in ("conv", "join") for step in (first, "norm", "sum", "relu")
]


def test_a_program_can_be_fused_whole(fe):
    fused = fe.fuse(interpreter(fe), cloud(fe), PATIENT)
    assert work_of(fe, fused, cloud(fe), PATIENT) == {"product": 3, "sum": 3, "relu": 3, "join": 1}


@pytest.mark.slow
@given(programs, programs)
def test_any_network_is_right_whatever_the_example_did(both, example, program):
    results = []
    for fe in both:
        model = interpreter(fe)
        with no_grad(fe):
            expected = model(cloud(fe, 1), program)
        for taught in (program, example, PATIENT):
            actual = fe.fuse(model, cloud(fe, rows=4), taught)(cloud(fe, 1), program)
            assert_agree(fe, actual, expected)
        results.append(fe.numpy(actual[0].feats))
    assert np.abs(results[0] - results[1]).max() <= 1e-5 * np.abs(results[0]).max()


def test_a_result_with_two_readers_is_computed_once(fe):
    def forward(self, x):
        y = self.norm(self.conv(x))
        self.kept = self.relu(y)
        return {"plain": y}

    model, x = unit(fe, forward), cloud(fe, 1)
    fused = fe.fuse(model, cloud(fe))
    assert not hasattr(fused, "kept")
    assert_agree(fe, (fused(x), fused.kept), (model(x), model.kept))
    work = work_of(fe, fused, x)
    assert (work["product"], work.get("relu"), work.get("stock norm")) == (1, None, None)


@pytest.mark.parametrize("edited", ["input", "residual"])
def test_an_operand_edited_while_a_convolution_waits(fe, edited):
    def forward(self, x, edits):
        x = x * 1
        other = x * 2
        y = self.norm(self.conv(x)) + other
        if edits:
            feats = (x if edited == "input" else other).feats
            feats *= 5
        return self.relu(y), x, other

    model, x = unit(fe, forward), cloud(fe)
    fused = fe.fuse(model, x, False)
    with no_grad(fe):
        assert_agree(fe, fused(x, True), model(x, True))
    assert work_of(fe, fused, x, True) == {"product": 1, "sum": 1, "relu": 1}


def test_a_broadcast_residual_and_batch_statistics_stay_unfused(fe):
    def forward(self, x, width):
        return self.relu(self.conv(x) + x.replace(x.feats[:, :width]))

    model, x = unit(fe, forward), cloud(fe)
    assert_agree(fe, fe.fuse(model, x, WIDTH)(x, 1), model(x, 1))
    model = unit(fe, residual, track_running_stats=False)
    assert_agree(fe, fe.fuse(model, cloud(fe, 1))(x), model(x))


@pytest.mark.parametrize(("mean", "is_folded"), [(10, True), (1e4, False)])
def test_a_large_running_mean(fe, mean, is_folded):
    model, x = unit(fe, residual), cloud(fe)
    means = {key: np.full(WIDTH, mean) for key in ("conv.bias", "norm.bn.running_mean")}
    fused = fe.fuse(fe.load(model, fe.state(model) | means), x)
    assert_agree(fe, fused(x), model(x))
    assert ("stock norm" not in work_of(fe, fused, x)) == is_folded


def cast(fe, model, dtype):
    dtype = getattr(fe.xp, dtype)
    model.to(dtype) if fe.name == "torch" else model.set_dtype(dtype)
    return model


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_copy_is_cast_like_the_model(fe, dtype):
    model, x = unit(fe, residual), cloud(fe, dtype=dtype)
    fused = fe.fuse(model, cloud(fe))
    fused(cloud(fe))
    assert_agree(fe, cast(fe, fused, dtype)(x), cast(fe, model, dtype)(x), 4 * EPSILON[dtype])
    assert work_of(fe, fused, x) == {"product": 1, "sum": 1, "relu": 1}


def test_weights_that_would_overflow_half_precision_are_not_folded(fe):
    model, x = unit(fe, lambda self, x: self.norm(self.conv(x))), cloud(fe, dtype="float16") * 1e-3
    state = fe.state(model)
    state["conv.weight"] *= 2e3
    state |= {key: np.zeros(WIDTH) for key in ("norm.bn.running_var", "norm.bn.running_mean")}
    model = cast(fe, fe.load(model, state), "float16")
    assert np.isfinite(fe.numpy(model(x).feats)).all()
    assert_agree(fe, fe.fuse(model, x)(x), model(x), 4 * EPSILON["float16"])


@pytest.mark.parametrize(
    "part", ["conv.weight", "conv.bias", "norm.bn.running_var", "norm.bn.bias"]
)
def test_new_weights_are_folded_again(fe, part):
    model, x = unit(fe, residual), cloud(fe)
    fused = fe.fuse(model, x)
    fused(x)
    state = fe.state(model)
    state[part] *= 3
    assert_agree(fe, fe.load(fused, state)(x), fe.load(model, state)(x))
    for each in (fused, model):
        with no_grad(fe):
            each.conv.weight[0] = 1
    assert_agree(fe, fused(x), model(x))


def test_the_model_the_example_and_the_generators_are_left_alone(fe):
    def draw():
        own = fe.xp.rand(1) if fe.name == "torch" else fe.xp.random.uniform(shape=(1,))
        return random.random(), np.random.rand(), own.item()

    def seed():
        own = fe.xp.manual_seed if fe.name == "torch" else fe.xp.random.seed
        for function in (random.seed, np.random.seed, own):
            function(7)

    def forward(self, batch):
        x = batch.pop("x")
        x.feats *= 1 + sum(draw())
        return residual(self, x)

    model, batch = unit(fe, forward).train(), {"x": cloud(fe)}
    state = fe.state(model)
    seed()
    expected = draw()
    seed()
    fused = fe.fuse(model, batch=batch)
    assert draw() == expected
    assert model.training and model.norm.bn.training and not fused.norm.bn.training
    assert_same_state(fe.state(model), state)
    assert_same_state(fe.state(fused), state)
    assert_agree(fe, batch, {"x": cloud(fe)}, 0)


def test_the_copy_keeps_its_class_and_can_be_stored(fe):
    model, x = unet(fe), cloud(fe)
    fused = fe.fuse(model, x)
    assert isinstance(fused, type(model)) and fused.widths == (4, 6)
    expected, work, data = fused(x), work_of(fe, fused, x), pickle.dumps(fused)
    assert b"._fusion" not in data and len(data) < 1.2 * len(pickle.dumps(model))
    for twin in (copy.deepcopy(fused), pickle.loads(data), fe.fuse(fused, x)):
        assert type(twin) is type(fused)
        assert_agree(fe, twin(x), expected, 0)
        assert work_of(fe, twin, x) == work
    assert_agree(fe, fused.stem.conv(x), model.stem.conv(x))


def test_training_is_refused(fe):
    x = cloud(fe)
    fused = fe.fuse(unit(fe, residual), x)
    with pytest.raises(RuntimeError, match="for inference.*train()"):
        fused.train()
    with pytest.raises(RuntimeError, match="for inference"):
        fe.vjp(lambda feats: fused(x.replace(feats)).feats, [x.feats])
    with pytest.raises(RuntimeError, match="for inference"):
        if fe.name == "torch":
            fused.conv.requires_grad_()
        fe.parameter_grads(fused, lambda: fused(x).feats.sum())
    fused = fe.fuse(fused, x)
    fused.norm.train()
    with pytest.raises(RuntimeError, match="batch norm in training mode"):
        fused(x)


def test_bad_input_gets_the_errors_of_the_model(fe):
    fused = fe.fuse(unit(fe, residual), cloud(fe))
    fused(cloud(fe))
    with pytest.raises(ValueError, match=r"feats must have shape \(N, 3\).*\(30, 5\)"):
        fused(cloud(fe, channels=5))
    with pytest.raises(TypeError, match="float16"):
        fused(cloud(fe, dtype="float16"))
    with pytest.raises(TypeError, match="x must be a"):
        fused(cloud(fe).feats)
    with pytest.raises(TypeError, match="model must be"):
        fe.fuse(residual, cloud(fe))


def test_an_error_midway_loses_nothing(fe):
    def forward(self, x, kept, fails=True):
        y = self.conv(x)
        if fails:
            kept.append(y)
            raise KeyError
        return self.relu(self.norm(y))

    model, x, kept = unit(fe, forward), cloud(fe), []
    fused = fe.fuse(model, x, [], False)
    with pytest.raises(KeyError):
        fused(x, kept)
    assert_agree(fe, kept[0] * 1, model.conv(x))
    assert_agree(fe, (fused.conv(x), fused(x, [], False)), (model.conv(x), model(x, [], False)))


def test_a_call_keeps_nothing_alive(fe):
    fused, x = fe.fuse(unet(fe), cloud(fe)), cloud(fe, 1)
    gc.disable()
    try:
        y = fused(x)
        references = [weakref.ref(each) for each in (x.feats, x._sites, y.feats, fused)]
        del x, y
        assert [reference() is None for reference in references] == [True] * 3 + [False]
        del fused
        assert fe.name == "mlx" or references[3]() is None  # MLX's own helpers make cycles.
    finally:
        gc.enable()


def test_threads_share_one_copy(fe):
    model = unet(fe)
    fused = fe.fuse(model, cloud(fe))
    if fe.name == "mlx":  # Another thread cannot evaluate this one's arrays.
        fe.xp.eval(fused.parameters())

    def run(each, seed):
        return fe.numpy(each(cloud(fe, seed, 20 + seed)).feats)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [fused] * 8, range(8)))
    for seed, actual in enumerate(results):
        expected = run(model, seed)
        assert np.abs(actual - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_are_frozen_once(fe, dtype, monkeypatch):
    made = []
    monkeypatch.setattr(folding, "FrozenWeight", lambda *a: made.append(a) or FrozenWeight(*a))
    fused = fe.fuse(cast(fe, unet(fe), dtype), cloud(fe, dtype=dtype))
    made.clear()
    for rows in (30, 1, 50):
        fused(cloud(fe, rows, rows, dtype=dtype))
    assert len(made) == 11


def test_statistics_that_keep_changing(fe):
    model, x = unit(fe, residual), cloud(fe)
    fused = fe.fuse(model, x)
    for _ in range(10):
        for each in (fused, model):
            each.norm.bn.running_mean += 0.1
        assert_agree(fe, fused(x), model(x))
    assert work_of(fe, fused, x)["stock norm"] == 1


def test_closures_follow_the_copy(fe):
    model, x, calls = unit(fe, lambda self, x: self.run(x)), cloud(fe), []
    norm = model.norm

    def inner(x):
        calls.append(len(x.feats))
        return norm(model.conv(x))

    model.run = lambda x: inner(x)
    expected, before = model(x), fe.state(model)
    fused = fe.fuse(model.train(), x)
    np.testing.assert_equal(fe.state(model), before)
    randomised(fe, model, seed=1)
    assert_agree(fe, fused(x), expected)
    assert calls == [30] * 3
