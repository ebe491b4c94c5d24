"""`redirect_cuda`. The meta device stands for a target that is not the CPU."""

import copy
import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import sparse3d
from sparse3d.compat import _redirect, redirect_cuda
from sparse3d.compat._redirect import runtime

CUDA = ["cuda", "cuda:1", torch.device("cuda"), torch.device("cuda", 3), 0, np.int64(1)]
MAKERS = [
    lambda d: torch.ones(2).cuda(d, non_blocking=True),
    lambda d: torch.ones(2).to(d, torch.float16),
    lambda d: torch.ones(2).to(device=d, non_blocking=True),
    lambda d: torch.tensor([1, 2], device=d),
    lambda d: torch.as_tensor([1.0], device=d),
    lambda d: torch.arange(3, device=d),
    lambda d: torch.randn_like(torch.ones(2), device=d),
    lambda d: torch.normal(0, 1, (2,), device=d),
    lambda d: torch.fft.fftfreq(4, device=d),
    lambda d: torch.ones(2).new_full((1,), 3, device=d),
    lambda d: nn.Linear(1, 1, device=d).weight,
    lambda d: nn.Linear(1, 1).to(d).weight,
    lambda d: nn.BatchNorm1d(1).cuda(d).running_var,
    lambda d: nn.LazyLinear(1).cuda(d).weight,
    lambda d: torch.cuda.FloatTensor(2, 3).zero_(),
    lambda d: torch.ones(2).type(torch.cuda.LongTensor),
    lambda d: torch.ones(2).type("torch.cuda.IntTensor"),
    lambda d: nn.DataParallel(nn.Linear(1, 1), [d])(torch.ones(1)),
    lambda d: sparse3d.SparseTensor.full((0, 0, 0, 1, 1, 1), (1, 2), 1.0).cuda(d).feats,
]


@pytest.fixture
def on_cpu():
    with redirect_cuda("cpu"):
        yield


@pytest.mark.parametrize("target", ["cpu", "meta"])
def test_every_spelling_reaches_the_target(target):
    with redirect_cuda(target):
        assert {make(device).device.type for make in MAKERS for device in CUDA} == {target}
        assert torch.ones(1).is_cpu and torch.ones(1, device="cpu").to("cpu").is_cpu
        with torch.device("cuda"):
            assert torch.ones(1).device.type == target
        with torch.device("meta"):
            assert torch.ones(1).is_meta


def test_undoing_restores_everything_in_any_order():
    def attributes():
        return [vars(owner).get(name) for owner, name, _ in _redirect._patches()]

    before = attributes()
    first, second = redirect_cuda("cpu"), redirect_cuda("meta")
    kept = torch.zeros
    torch.cuda.set_device(3)
    first.undo(), first.undo()
    assert torch.ones(1).cuda().is_meta
    with pytest.raises(KeyError), redirect_cuda("cpu"):
        assert torch.ones(1).cuda().is_cpu
        raise KeyError
    assert kept(1, device="cuda").is_meta
    second.undo()
    assert all(a is b for a, b in zip(before, attributes(), strict=True))
    with redirect_cuda("cpu"):
        assert torch.cuda.current_device() == 0
    if not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError)):
            kept(1, device="cuda")


@pytest.mark.parametrize("device", ["gpu", "cuda:1", "xpu:99", "hip", 0, None])
def test_a_bad_device_changes_nothing(device):
    zeros = torch.zeros
    with pytest.raises((ValueError, TypeError), match="device"):
        redirect_cuda(device)
    assert torch.zeros is zeros


TO_CARD = [
    lambda x: x.cuda(),
    lambda x: x.to("cuda:0", torch.float32),
    lambda x: x.to(device=0),
    lambda x: x.type(torch.cuda.FloatTensor),
    lambda x: torch.as_tensor(x, device="cuda"),
    lambda x: torch.asarray(x, device="cuda"),
]
TO_HOST = [lambda x: x.cpu(), lambda x: x.to("cpu"), lambda x: x.to(device="cpu")]


@given(st.lists(st.sampled_from(TO_CARD + TO_HOST), min_size=1, max_size=6))
def test_a_move_across_copies_and_one_within_the_card_does_not(moves):
    with redirect_cuda("cpu"):
        x, was_on_card = torch.ones(2), False
        for move in moves:
            y, is_on_card = move(x.view(2)), move in TO_CARD
            if was_on_card or is_on_card:
                assert (y.data_ptr() == x.data_ptr()) == (was_on_card and is_on_card)
            x, was_on_card = y, is_on_card
        assert x.tolist() == [1, 1]


def test_an_array_survives_edits_on_the_card(on_cpu):
    array = np.ones(2, np.float32)
    torch.from_numpy(array).cuda().add_(1)
    torch.as_tensor(array, device="cuda").add_(1)
    torch.cuda.FloatTensor(array).add_(1)
    nn.DataParallel(nn.Hardtanh(0, 0.5, inplace=True))(torch.from_numpy(array))
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("move", [lambda m: m.cuda(), lambda m: m.to("cuda"), lambda m: m.to(0)])
def test_a_snapshot_of_weights_stays_as_it_was(on_cpu, move):
    model = move(nn.BatchNorm1d(1))
    assert model.weight.cuda() is model.weight and model.running_var.cuda() is model.running_var
    best = {key: value.cpu() for key, value in model.state_dict().items()}
    model.weight.data.add_(1)
    model.running_var.cpu().numpy()[:] = 7
    assert best["weight"] == best["running_var"] == model.running_var == 1


def test_moves_and_autograd(on_cpu):
    model = nn.Module()
    # On CUDA this is no parameter, so the project's checkpoints have no such key.
    model.lost = nn.Parameter(torch.ones(1)).cuda()
    model.kept = nn.Parameter(torch.ones(1, device="cuda")).cuda()
    assert list(model.state_dict()) == ["kept"]
    leaf = (torch.ones(1).cuda() * 2).requires_grad_().cuda()
    (leaf * 3).cuda().cpu().backward()
    assert leaf.grad == 3
    assert torch.func.vmap(lambda row: row.cuda().cpu())(torch.ones(2)).sum() == 2
    assert torch.eye(2).to_sparse().cuda().cpu().is_sparse


def test_other_threads_and_backward(on_cpu):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, grad: grad * torch.cuda.FloatTensor([2]))

    x = torch.ones(1, requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Doubling.apply(x.cuda()).backward()).result()
    assert x.grad == 2


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_legacy_types(on_cpu):
    x = torch.cuda.IntTensor([1, 2])
    assert x.dtype == torch.int32 and x.tolist() == [1, 2] and x.type() == "torch.IntTensor"
    assert isinstance(x, torch.cuda.IntTensor) and not isinstance(x, torch.cuda.FloatTensor)
    assert torch.cuda.DoubleTensor(torch.Size([2, 3])).shape == (2, 3)
    assert x.type(dtype=torch.float64).dtype == torch.float64
    try:
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        assert torch.ones(1).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def saved_on_cuda(value):
    plain, edited = io.BytesIO(), io.BytesIO()
    torch.save(value, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(edited, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:5"))
    assert b"cuda:5" in edited.getvalue()
    return io.BytesIO(edited.getvalue())


@pytest.mark.parametrize(
    "location",
    [None, "cuda", torch.device("cuda:0"), {"cuda:5": "cuda:0"}, lambda storage, _: storage.cuda()],
)
def test_checkpoints(on_cpu, location):
    weight = torch.arange(4.0)
    assert_close(torch.load(saved_on_cuda(weight), location, weights_only=True), weight)


def test_safetensors(on_cpu, tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "a")
    assert safetensors.torch.load_file(tmp_path / "a", "cuda")["a"].tolist() == [1, 1]


def test_random_numbers(on_cpu):
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(copy.deepcopy(generator).get_state(), generator.get_state())
    expected = torch.rand(3, device="cuda", generator=generator)
    torch.cuda.manual_seed_all(3)
    state = torch.cuda.get_rng_state()
    assert torch.equal(torch.rand(3, device="cuda"), expected)
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(3, device="cuda")
    assert torch.equal(torch.rand(3, device="cuda"), expected)


def test_random_states_of_no_card_or_of_a_real_one(on_cpu):
    before = torch.get_rng_state()
    torch.cuda.set_rng_state_all([])
    with pytest.warns(UserWarning, match="not restored"):
        torch.cuda.set_rng_state_all([torch.zeros(16, dtype=torch.uint8)])
    assert torch.equal(torch.get_rng_state(), before)


def test_attention_limited_to_cuda_s_kernels(on_cpu):
    x = torch.arange(16.0).reshape(1, 1, 2, 8) / 16
    with attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION):
        out = nn.functional.scaled_dot_product_attention(x, x, x)
    assert_close(out, (x @ x.mT / 8**0.5).softmax(-1) @ x)


def test_mixed_precision_is_float32_on_a_cpu(on_cpu):
    layer, x = nn.Linear(2, 2), torch.full((1, 2), 6e4, dtype=torch.float16)
    expected = layer(x.float()).square().sum()
    gradient = torch.autograd.grad(expected, layer.weight)[0]
    scaler, optimiser = torch.amp.GradScaler(), torch.optim.SGD(layer.parameters(), 0.1)
    with torch.autocast("cuda"):
        loss = checkpoint(layer, x, use_reentrant=False).square().sum()
        cloud = sparse3d.SparseTensor.full((0, 0, 0, 1, 1, 1), (1, 2), 1.0).half()
        assert sparse3d.SparseConv3d(2, 2, 1)(cloud).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert not torch.is_autocast_enabled("cpu")
    scaler.scale(loss).backward()
    scaler.unscale_(optimiser)
    assert_close((loss, layer.weight.grad), (expected, gradient))
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16


@given(st.lists(st.integers(-3, 40), max_size=50), st.integers(2, 30))
def test_a_histogram_of_labels_counts_each_class(labels, classes):
    x = torch.tensor(labels, dtype=torch.int32)
    with redirect_cuda("cpu"):
        counts = torch.histc(x, bins=classes, min=0, max=classes - 1)
        assert counts.dtype == torch.int32
        assert counts.tolist() == [labels.count(label) for label in range(classes)]
        assert x.histc(4).tolist() == x.float().histc(4).tolist()


@pytest.mark.filterwarnings("error")
def test_a_loader_does_not_pin(on_cpu):
    assert list(torch.utils.data.DataLoader([1, 2], pin_memory=True)) == [1, 2]


def test_the_runtime(on_cpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    torch.cuda.set_device("cuda:1")
    assert (torch.cuda.current_device(), torch.cuda.device_count()) == (1, 2)
    assert torch.device("cuda", torch.ones(1).cuda().get_device()).index == 1
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(end)
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream := torch.cuda.Stream()):
        x = torch.zeros(1, pin_memory=True).pin_memory().cuda()
        x.record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record(), torch.cuda.synchronize(), torch.cuda.empty_cache()
    assert start.elapsed_time(end) > 0 and isinstance(stream, torch.cuda.Stream)
    assert torch.cuda.max_memory_allocated() == 0 < torch.cuda.get_device_properties(0).total_memory


def ask(module, question="torch.cuda.is_available(), torch.cuda.device_count()"):
    return eval(question, {"torch": torch, "__name__": module})


def test_another_gpu_is_hidden_unless_it_is_the_target(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    owner, name, replacement = runtime._hidden_unless_target(torch.backends.mps, "mps")
    question = "torch.backends.mps.is_available()"
    with redirect_cuda("cpu"), monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        assert not ask("accelerate", question) and ask("torch.any", question)
        patch.setattr(runtime.Target, "device", torch.device("mps"))
        assert ask("accelerate", question)


def test_whoever_loads_kernels_hears_the_truth():
    truth = ask("train")
    with redirect_cuda("cpu"):
        assert ask("train")[0] is ask("mmengine.device")[0] is True
        assert ask("sparse3d.any") == ask("torch.any") == ask("xformers.ops") == truth
        x = sparse3d.SparseTensor.full((0, 0, 0, 1, 1, 1), (1, 2), 1.0).cuda()
        assert not x.feats.is_cuda and sparse3d.backend_name(x) != "triton"


def padded(x):
    return torch.cat([x, torch.zeros(2, device=x.device), x.new_ones(1)]).to(torch.float64)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_fx_and_pickle(on_cpu):
    assert torch.jit.script(padded)(torch.ones(1)).tolist() == [1, 0, 0, 1]
    traced = torch.fx.symbolic_trace(lambda x: x.cuda() + torch.ones_like(x, device="cuda"))
    assert traced(torch.ones(1)) == 2
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


@pytest.mark.slow
def test_the_compiler_needs_no_break():
    def hard_coded(x):
        with torch.autocast("cuda", enabled=False):
            y = x.cuda() + torch.ones(1, device="cuda") + x.new_ones(1, device="cuda")
        return padded(y.to("cuda:0")) if torch.cuda.is_available() else padded(y)

    with redirect_cuda("cpu"):
        compiled = torch.compile(hard_coded, backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(1)).tolist() == [3, 0, 0, 1]
    assert torch.compile(padded, backend="aot_eager", fullgraph=True)(torch.ones(1)).sum() == 2
