"""One MLX rank, alone or of two. It saves the averaged gradients of two batches."""

import sys
from pathlib import Path

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from examples.segmentation import data, train_mlx

world = mx.distributed.init()
tiles, _ = data.read_folder(Path(sys.argv[1]), None)
mx.random.seed(0)
model = train_mlx.build_model([4, 8]).eval()
step = nn.value_and_grad(model, train_mlx.loss_of)
# Uneven, then nothing for the second rank.
grads = [nn.average_gradients(step(model, batch, 1.0)[1]) for batch in (tiles[:3], tiles[:1])]
mx.savez(f"{sys.argv[2]}/{world.rank()}of{world.size()}.npz", **dict(tree_flatten(grads)))
