"""What PyTorch's fused attention is handed on a GPU, seen through tensors that pose as on one."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparse3d._arrays.framework import TORCH

EFFICIENT, CUDNN = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION


def attend_on(device):
    posing = type("Posing", (torch.Tensor,), {"is_cpu": False, f"is_{device}": True})
    heads = torch.randn(2, 5, 3, 4).as_subclass(posing).swapaxes(1, 2)
    return TORCH.attend([(heads, heads, heads, None)] * 2)


def replace_kernel(monkeypatch, function):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", function)


def switches():
    names = "cudnn", "mem_efficient", "flash", "math"
    return {name for name in names if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()}


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_operands_are_copied_on_mps_alone(monkeypatch, device):
    replace_kernel(monkeypatch, lambda *operands: {a.is_contiguous() for a in operands[:3]})
    assert attend_on(device) == [{device == "mps"}] * 2


@pytest.mark.parametrize(
    "allowed, during",
    [
        ([CUDNN, EFFICIENT], {"mem_efficient"}),
        ([EFFICIENT], {"mem_efficient"}),
        ([CUDNN], {"cudnn"}),
    ],
)
def test_cudnn_is_off_while_another_kernel_can_serve(monkeypatch, allowed, during):
    replace_kernel(monkeypatch, lambda *_: switches())
    with sdpa_kernel(allowed):
        before = switches()
        assert attend_on("cuda") == [during] * 2
        assert switches() == before


def test_cudnn_is_back_after_an_error(monkeypatch):
    replace_kernel(monkeypatch, lambda *_: 1 / 0)
    with sdpa_kernel([CUDNN, EFFICIENT]):
        with pytest.raises(ZeroDivisionError):
            attend_on("cuda")
        assert "cudnn" in switches()
