"""Train a SparseUNet on LiDAR tiles in PyTorch. Also runs under torchrun."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from tqdm import trange

from examples.segmentation import data, runs
from sparse3d import SparseTensor, SparseUNet, apply_in_tiles, checkpoint


def build_model(widths: list[int]) -> SparseUNet:
    return SparseUNet(data.FEATURES, len(data.CLASSES), widths)


def as_tensor(model: torch.nn.Module, voxels: data.Voxels) -> SparseTensor:
    x = SparseTensor(torch.from_numpy(voxels.feats), torch.from_numpy(voxels.coords))
    return x.to(next(model.parameters()).device)


def logits(model: torch.nn.Module, voxels: data.Voxels) -> torch.Tensor:
    return model(as_tensor(model, voxels)).feats


def classifier(model: torch.nn.Module, max_voxels: int = runs.MAX_VOXELS) -> runs.Classifier:
    def classify(voxels: data.Voxels) -> np.ndarray:
        # Only the first rank classifies, so it cannot share the pieces.
        out = apply_in_tiles(model.eval(), as_tensor(model, voxels), max_voxels, distributed=False)
        return out.feats.argmax(1).cpu().numpy()

    return classify


def loss_of(model: torch.nn.Module, tiles: list[data.Tile], voxel_size: float) -> torch.Tensor:
    """This rank's share of the cross-entropy over all labelled points of the batch."""
    rank, ranks = 0, 1
    if distributed.is_initialized():
        rank, ranks = distributed.get_rank(), distributed.get_world_size()
    voxels = data.voxelize(tiles[rank::ranks], voxel_size)
    log_odds = logits(model, voxels).log_softmax(1)
    total = -(log_odds * torch.from_numpy(voxels.class_counts).to(log_odds.device)).sum()
    # Gradients are averaged over ranks, which hold different numbers of points, or none.
    return total * ranks / sum(int((tile.labels != data.IGNORED).sum()) for tile in tiles)


def train(options: argparse.Namespace, device: torch.device, is_first_rank: bool) -> None:
    tiles, held_out = runs.read_tiles(options)
    torch.manual_seed(0)
    model = build_model(options.widths).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=runs.WEIGHT_DECAY)
    progress: Path = options.out / "progress-torch.pt"
    done, metadata = 0, runs.model_metadata(options)
    if progress.exists():
        with runs.resuming(progress):
            state = torch.load(progress, device, weights_only=True)
            runs.check_resumable(state["metadata"], options)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            done = state["done"]
    replica: torch.nn.Module = model
    if distributed.is_initialized():
        replica = torch.nn.parallel.DistributedDataParallel(model)

    bar = trange(done, options.steps, initial=done, total=options.steps, disable=not is_first_rank)
    for step in bar:
        optimizer.param_groups[0]["lr"] = runs.learning_rate(options, step)
        batch = data.augmented_batch(tiles, options.batch_size, step)
        loss = loss_of(replica, batch, options.voxel_size)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bar.set_postfix(loss=loss.item(), refresh=False)
        if is_first_rank and runs.is_saving_step(options, step + 1):
            checkpoint.save_weights(model, options.out / "model.safetensors", metadata)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with runs.replacing(progress) as draft:
                torch.save(state | {"done": step + 1, "metadata": metadata}, draft)
    if is_first_rank:
        runs.report(classifier(model), held_out, options.voxel_size)


def main(arguments: list[str] | None = None) -> None:
    options, has_gpu = runs.parse_options(__doc__, arguments), torch.cuda.is_available()
    if not distributed.is_torchelastic_launched():
        return train(options, torch.device("cuda" if has_gpu else "cpu"), True)
    device = torch.device(f"cuda:{distributed.get_node_local_rank()}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if has_gpu else "gloo")
    try:
        train(options, device, distributed.get_rank() == 0)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
