"""Train a SparseUNet on LiDAR tiles in MLX. Also runs under mlx.launch."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten
from tqdm import trange

from examples.segmentation import data, runs
from sparse3d_mlx import MlxSparseTensor, MlxSparseUNet, checkpoint, mlx_apply_in_tiles


def build_model(widths: list[int]) -> MlxSparseUNet:
    return MlxSparseUNet(data.FEATURES, len(data.CLASSES), widths)


def as_tensor(voxels: data.Voxels) -> MlxSparseTensor:
    return MlxSparseTensor(mx.array(voxels.feats), mx.array(voxels.coords))


def logits(model: nn.Module, voxels: data.Voxels) -> mx.array:
    return model(as_tensor(voxels)).feats


def classifier(model: nn.Module, max_voxels: int = runs.MAX_VOXELS) -> runs.Classifier:
    def classify(voxels: data.Voxels) -> np.ndarray:
        out = mlx_apply_in_tiles(model.eval(), as_tensor(voxels), max_voxels)
        return np.array(out.feats.argmax(1))

    return classify


def loss_of(model: nn.Module, tiles: list[data.Tile], voxel_size: float) -> mx.array:
    """This rank's share of the cross-entropy over all labelled points of the batch."""
    world = mx.distributed.init()
    voxels = data.voxelize(tiles[world.rank() :: world.size()], voxel_size)
    scores = logits(model, voxels)
    if len(scores) == 0:  # A rank with no tile; logsumexp refuses empty arrays.
        return scores.sum()
    log_odds = scores - mx.logsumexp(scores, 1, keepdims=True)
    total = -(log_odds * mx.array(voxels.class_counts)).sum()
    # Gradients are averaged over ranks, which hold different numbers of points, or none.
    return total * world.size() / sum(int((tile.labels != data.IGNORED).sum()) for tile in tiles)


def main(arguments: list[str] | None = None) -> None:
    options, is_first_rank = (
        runs.parse_options(__doc__, arguments),
        mx.distributed.init().rank() == 0,
    )
    tiles, held_out = runs.read_tiles(options)
    mx.random.seed(0)
    model = build_model(options.widths)
    optimizer = optimizers.AdamW(0.0, weight_decay=runs.WEIGHT_DECAY, bias_correction=True)
    progress: Path = options.out / "progress-mlx.safetensors"
    done, metadata = 0, runs.model_metadata(options)
    if progress.exists():
        with runs.resuming(progress):
            stored: Any = mx.load(str(progress), return_metadata=True)
            runs.check_resumable(stored[1], options)
            state = tree_unflatten(list(stored[0].items()))
            model.update(state["model"])
            optimizer.state = state["optimizer"]
            done = optimizer.step.item()

    loss_and_grads = nn.value_and_grad(model, loss_of)
    bar = trange(done, options.steps, initial=done, total=options.steps, disable=not is_first_rank)
    for step in bar:
        optimizer.learning_rate = runs.learning_rate(options, step)
        batch = data.augmented_batch(tiles, options.batch_size, step)
        loss, grads = loss_and_grads(model, batch, options.voxel_size)
        optimizer.update(model, nn.average_gradients(grads))
        state = {"model": model.parameters(), "optimizer": optimizer.state}
        mx.eval(state)
        bar.set_postfix(loss=loss.item(), refresh=False)
        if is_first_rank and runs.is_saving_step(options, step + 1):
            checkpoint.mlx_save_weights(model, options.out / "model.safetensors", metadata)
            with runs.replacing(progress) as draft:
                mx.save_safetensors(str(draft), dict(tree_flatten(state)), metadata)
    if is_first_rank:
        runs.report(classifier(model), held_out, options.voxel_size)


if __name__ == "__main__":
    main()
