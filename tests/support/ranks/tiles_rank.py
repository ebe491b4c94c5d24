"""One of two gloo ranks, which share the pieces of a scene."""

import pytest
import torch
from torch import distributed

from support.frontends import front_end
from support.tiling import check_tiles, scene, terrain

fe = front_end("torch")
distributed.init_process_group("gloo")
rank, x = distributed.get_rank(), scene(fe, terrain(40))
torch.manual_seed(0)
TRIALS = 2

for layer in (fe.SparseConv3d(4, 4, 3).eval(), fe.SparseConv3d(4, 4, 3, 2).eval()):
    for max_voxels in (400, 1000):
        alone = check_tiles(fe, layer, x, max_voxels, distributed=False)[TRIALS:]
        shares = [None, None]
        distributed.all_gather_object(shares, check_tiles(fe, layer, x, max_voxels)[TRIALS:])
        assert sorted(shares[0] + shares[1]) == sorted(alone)
        assert len(shares[0]) - len(shares[1]) in (0, 1)
assert torch.equal(fe.apply_in_tiles(abs, x, 10**6).feats, abs(x.feats))  # One rank idles.

with pytest.raises(ValueError, match="different x"):
    fe.apply_in_tiles(layer, x + rank, 800)

calls = []


def failing(piece):
    calls.append(piece)
    if rank == 1 and len(calls) > TRIALS:
        raise MemoryError("none left")
    return piece


with pytest.raises(MemoryError if rank else RuntimeError, match="none left"):
    fe.apply_in_tiles(failing, x, 800)
print(f"rank {rank} agrees", flush=True)
distributed.destroy_process_group()
