"""`utils`: a table of a model's layers."""

import contextlib
import functools
from typing import Any

from torch import nn


def summary(model: nn.Module, summary_input: Any) -> tuple[int, int]:
    """Run `model`, and print each call's output shape and own parameters.

    Returns the number of all parameters, and of the trainable ones.
    """

    def report(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        shape = list(output.shape) if hasattr(output, "shape") else type(output).__name__
        count = sum(each.numel() for each in layer.parameters(recurse=False))
        print(f"{name:<32} {type(layer).__name__:<40} {shape!s:>16} {count:>12,}")

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(functools.partial(report, name)))
        model(summary_input)
    total = sum(each.numel() for each in model.parameters())
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    print(f"{total:,} parameters, {trainable:,} of them trainable")
    return total, trainable
