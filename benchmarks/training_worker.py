"""One side of `benchmarks.training`: takes a step for each line of input, and prints its loss.

It imports nothing of the benchmarks and only released names, so it runs on any checkout.
"""

import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

RATE, WEIGHT_DECAY = 1e-3, 0.01


def initial_weights(parameters: Iterable[tuple[str, Any]]) -> dict[str, np.ndarray]:
    """The convolutions' parameters, alike in every framework."""

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        return (values / np.prod(shape[1:]) ** 0.5).astype(np.float32)

    return {name: drawn(name, tuple(each.shape)) for name, each in parameters if ".bn." not in name}


def torch_step(batch: dict[str, np.ndarray], *sizes: Any) -> Callable[[], float]:
    import torch

    from sparse3d import SparseTensor, SparseUNet

    model = SparseUNet(*sizes)
    weights = initial_weights(model.named_parameters())
    model.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()}, strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=WEIGHT_DECAY)

    def step() -> float:
        feats, coords, shares = (torch.tensor(batch[key]) for key in ("feats", "coords", "shares"))
        loss = -(model(SparseTensor(feats, coords)).feats.log_softmax(1) * shares).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def mlx_step(batch: dict[str, np.ndarray], *sizes: Any) -> Callable[[], float]:
    import mlx.core as mx
    from mlx import nn, optimizers
    from mlx.utils import tree_flatten

    from sparse3d_mlx import MlxSparseTensor, MlxSparseUNet

    mx.set_default_device(mx.Device(mx.cpu))
    model = MlxSparseUNet(*sizes)
    weights = initial_weights(dict(tree_flatten(model.parameters())).items())
    model.load_weights([(name, mx.array(w)) for name, w in weights.items()], strict=False)
    optimizer = optimizers.AdamW(RATE, weight_decay=WEIGHT_DECAY, bias_correction=True)

    def loss_of() -> mx.array:
        feats, coords, shares = (mx.array(batch[key]) for key in ("feats", "coords", "shares"))
        scores = model(MlxSparseTensor(feats, coords)).feats
        return -((scores - mx.logsumexp(scores, 1, keepdims=True)) * shares).sum(1).sum()

    def step() -> float:
        loss, grads = nn.value_and_grad(model, loss_of)()
        optimizer.update(model, grads)
        mx.eval(model.parameters(), optimizer.state, loss)
        return float(loss)

    return step


def main() -> None:
    import sparse3d_shared

    framework, file, *widths = sys.argv[1:]
    batch = dict(np.load(file))
    sizes = batch["feats"].shape[1], batch["shares"].shape[1], [int(each) for each in widths]
    step = {"PyTorch": torch_step, "MLX": mlx_step}[framework](batch, *sizes)
    print(sparse3d_shared.__file__, flush=True)
    for _ in sys.stdin:
        print(step(), flush=True)


if __name__ == "__main__":
    main()
