"""One of two gloo ranks. Its gradients must equal those of one process with the whole batch."""

import copy
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from examples.segmentation import data, train_torch

tiles, _ = data.read_folder(Path(sys.argv[1]), None)
torch.manual_seed(0)
model = train_torch.build_model([4, 8]).eval()


def gradients(model, tiles):
    model.zero_grad()
    train_torch.loss_of(model, tiles, 1.0).backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]


batches = [tiles[:3], tiles[:1]]  # Uneven, then nothing for the second rank.
expected = [gradients(model, batch) for batch in batches]

distributed.init_process_group("gloo")
synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).eval()
assert any(isinstance(module, nn.SyncBatchNorm) for module in synchronised.modules())
alone = data.voxelize(tiles[:1], 1.0)
assert_close(train_torch.logits(synchronised, alone), train_torch.logits(model, alone))

replicas = [
    nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=unused)
    for unused in (False, True)
]
if not torch.__version__.startswith("2.5."):  # There, PyTorch's own FSDP needs CUDA.
    sharded, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    # Inner units take and return sparse tensors, whose links must survive.
    for unit in (sharded.downs[0].conv, sharded.ups[0].conv, sharded.head, sharded):
        fsdp.fully_shard(unit, mesh=mesh)
    replicas.append(sharded)
for wrapped in replicas:
    for batch, wanted in zip(batches, expected, strict=True):
        assert_close(gradients(wrapped, batch), wanted, rtol=1e-4, atol=1e-6)
print(f"rank {distributed.get_rank()} agrees", flush=True)
distributed.destroy_process_group()
