"""The samplers, on models whose flow is known."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

mx = pytest.importorskip("mlx.core")

from sparse3d_mlx import MlxSparseTensor, trellis2  # noqa: E402
from support.trellis2_models import assert_close, tensor  # noqa: E402

PLAIN = trellis2.MlxFlowEulerSampler(0.0)
GUIDED = trellis2.MlxFlowEulerGuidanceIntervalSampler(1e-5)
NOISE = mx.array(np.random.default_rng(0).normal(size=(2, 3, 4)), mx.float32)


def towards(x, t, cond):
    return (x - cond) / (t[0] / 1000)


def constant(x, t, cond):
    return x * 0 + cond


@given(steps=st.integers(1, 9), rescale_t=st.floats(0.3, 6))
def test_a_straight_flow_is_followed_exactly(steps, rescale_t):
    result = PLAIN.sample(towards, NOISE, 2.0, steps, rescale_t, False)
    assert len(result.pred_x_t) == len(result["pred_x_0"]) == steps
    for end in [result.samples, result.pred_x_t[-1], *result.pred_x_0]:
        assert_close(end, mx.full(NOISE.shape, 2.0))


@pytest.mark.parametrize(("strength", "calls"), [(0, 4), (1, 4), (2.5, 8)])
def test_guidance_runs_only_the_passes_that_it_needs(strength, calls):
    times = []

    def model(x, t, cond):
        times.append(t.tolist())
        return constant(x, t, cond)

    sampler = trellis2.MlxFlowEulerCfgSampler(1e-5)
    result = sampler.sample(model, NOISE, 3.0, 1.0, 4, 1.0, strength, False)
    assert_close(result.samples, NOISE - (1 + 2 * strength))
    assert (len(times), times[0], times[-1]) == (calls, [1000, 1000], [250, 250])


def test_an_interval_includes_its_ends():
    result = GUIDED.sample(constant, NOISE, 1.0, 0.0, 4, 1.0, 5.0, (0.5, 0.75), False)
    assert_close(result.samples, NOISE - (1 + 5 + 5 + 1) / 4)


def test_rescaling_a_constant_or_an_empty_sample_gives_no_nan():
    x = MlxSparseTensor(mx.zeros((1, 4)), mx.array([[1, 0, 0, 0]]))
    result = GUIDED.sample(constant, x, 1.0, 0.0, 2, verbose=False, guidance_rescale=0.5)
    assert_close(result.samples, mx.full((1, 4), -3.0))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_samples_keep_the_noises_dtype_and_sites(dtype):
    x = tensor("flow").astype(dtype)
    result = GUIDED.sample(constant, x, 1.0, 0.0, 2, verbose=False, guidance_rescale=0.5)
    assert result.samples.dtype == dtype
    assert_close(result.samples - x, mx.full(x.feats.shape, -3.0), 0.1)


def test_the_progress_bar(capsys):
    GUIDED.sample(constant, NOISE, 1.0, 0.0, steps=3, verbose=False)
    assert capsys.readouterr().err == ""
    GUIDED.sample(constant, NOISE, 1.0, 0.0, steps=3, tqdm_desc="Shape")
    shown = capsys.readouterr().err
    assert "Shape: 100%" in shown and "3/3" in shown


def test_each_pass_is_computed_before_the_next_begins():
    def model(x, t, cond):
        pending.append(mx.get_peak_memory() - start)
        mx.reset_peak_memory()
        return x + mx.arange(1 << 18, dtype=mx.float32).min()

    mx.reset_peak_memory()
    pending, start = [], mx.get_active_memory()
    GUIDED.sample(model, NOISE, 1.0, 0.0, steps=2, verbose=False)
    assert [size > 1 << 19 for size in pending] == [False, True, True, True]


def test_a_result_pickles_and_names_what_it_has():
    result = pickle.loads(pickle.dumps(PLAIN.sample_once(constant, NOISE, 1.0, 0.75, 4.0)))
    assert_close(result.pred_x_prev, NOISE - 1)
    with pytest.raises(AttributeError, match="has pred_x_prev, pred_x_0"):
        result.samples  # noqa: B018


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be"),
        ({"rescale_t": 0}, ValueError, "rescale_t must be"),
        ({"guidance_interval": (1.0, 0.6)}, ValueError, "guidance_interval must be"),
        ({"guidance_strenght": 2}, TypeError, "guidance_strenght"),
        ({"noise": np.zeros((1, 2))}, TypeError, "The noise must be a mlx.core.array"),
        ({"model": lambda x, t, cond: x[:, :1]}, ValueError, "shape of the model's result"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"model": constant, "noise": NOISE, "cond": 1.0, "neg_cond": 0.0, "verbose": False}
    with pytest.raises(error, match=message):
        GUIDED.sample(**arguments | changes)
