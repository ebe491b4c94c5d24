"""Whole models and sums, written once for real spconv and for the adapter."""

import importlib
import io

import torch
from torch import fx, nn

from benchmarks.spconv_networks import sorted_rows
from support.adapting import random_coords

SHAPE = [9, 8, 7]
FIELDS = "spatial_shape", "out_spatial_shape", "is_subm", "ksize", "stride", "padding", "dilation"


def library(submodule=""):
    return importlib.import_module(f"spconv.pytorch{submodule}")


def inputs(seed=0, count=120, shape=SHAPE):
    features = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return features, torch.from_numpy(random_coords(seed, count, shape))


def tensor(seed=0, count=120, shape=SHAPE):
    return library().SparseConvTensor(*inputs(seed, count, shape), shape, 2)


class Network(nn.Module):
    """Builds its own tensor, and uses every kind of layer."""

    def __init__(self, norm=None):
        super().__init__()
        s = library()
        self.stem = s.SparseSequential(
            s.SubMConv3d(3, 4, 3, indice_key="a"), (norm or s.SparseBatchNorm)(4), s.SparseReLU()
        )
        self.down = s.SparseConv3d(4, 4, 3, 2, 1, indice_key="b", record_voxel_count=True)
        self.up = s.SparseInverseConv3d(4, 4, 3, "b")
        self.branches = s.ConcatTable().add(s.Identity()).add(s.SubMConv3d(4, 4, 1))
        self.head = s.SparseSequential(
            s.AddTable(), s.SparseReLU(), s.SparseMaxPool3d(2), s.SparseConvTranspose3d(4, 2, 2, 2)
        )

    def forward(self, features, indices, batch_size):
        x = self.stem(library().SparseConvTensor(features, indices, SHAPE, batch_size))
        y = self.up(self.down(x))
        y = y.replace_feature(y.features.tanh()) + x
        return self.head(self.branches(y)).dense()


class LeafTracer(fx.Tracer):
    """What spconv's users write, since its layers cannot be entered."""

    def is_leaf_module(self, module, path):
        s = library()
        is_sparse = s.modules.is_spconv_module(module)
        is_container = isinstance(module, (s.SparseSequential, s.ConcatTable))
        return (is_sparse and not is_container) or super().is_leaf_module(module, path)


def graph_of(model):
    nodes = LeafTracer().trace(model).nodes
    return [(node.op, node.name, [each.name for each in node.all_input_nodes]) for node in nodes]


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def unpickled(data):
    return torch.load(io.BytesIO(data.numpy().tobytes()), weights_only=False)


def listed_pairs(record):
    """Each (tap, input row, output site) of `indice_pairs`, and `indice_pair_num`."""
    inputs, outputs = record.indice_pairs
    taps, places = (inputs >= 0).nonzero().T
    sites = record.out_indices[outputs[taps, places]].tolist()
    pairs = sorted(zip(taps.tolist(), inputs[taps, places].tolist(), sites, strict=True))
    return pairs, inputs >= 0, record.indice_pair_num


def pairs_of_every_kind():
    s, found = library(), []
    for shape in ([20], [7, 6], SHAPE, [4, 3, 4, 3]):
        features, indices = inputs(0, 30, shape)
        indices[-5:] = indices[:5]
        x, ndim = s.SparseConvTensor(features, indices, shape, 2), len(shape)
        kernel = [3, 1, 3, 3][:ndim]
        for kind, sizes in (
            ("SubMConv", (3, 1, kernel, 1, 0, 2)),
            ("SparseConv", (3, 1, 2, 2)),
            ("SparseConv", (3, 1, kernel, 2, 1)),
            ("SparseConvTranspose", (3, 1, kernel, 2, 1)),
            ("SparseMaxPool", (2,)),
        ):
            layer = getattr(s, f"{kind}{ndim}d")(*sizes, indice_key="a")
            found.append(listed_pairs(layer(x).indice_dict["a"]))
    return found


@torch.no_grad()
def results():
    """What both must agree on."""
    s, functional, ops = library(), library(".functional"), library(".ops")
    sums = {}
    for shape in ([40], [9, 8], SHAPE, [4, 3, 4, 3]):
        parts = [tensor(seed, 30 + seed, shape) for seed in range(3)]
        total = functional.sparse_add(*parts)
        sums[len(shape)] = total.indices, total.features
    x = tensor()
    coarse = s.SparseConv3d(3, 1, (3, 2, 1), (2, 1, 1), (1, 0, 0), indice_key="a")(x)
    record, sizes = coarse.indice_dict["a"], ([9, 8], [3, 2], [2, 3], [1, 0], [2, 1])
    generator = importlib.import_module("spconv.utils").Point2VoxelCPU2d
    points = importlib.import_module("cumm.tensorview").from_numpy(x.features.numpy())
    pillars = generator([0.5, 0.25], [-1, -2, 1, 1], 3, 20, 3).point_to_voxel(points)
    return {
        "sums": sums,
        "record": {name: getattr(record, name) for name in (*FIELDS, "indices")},
        "out_indices": sorted_rows(record.out_indices, record.out_indices),
        "sizes": [ops.get_conv_output_size(*sizes), ops.get_deconv_output_size(*sizes, [1, 0])],
        "scattered": s.core.scatter_nd(x.indices.long(), x.features, [2, *SHAPE, 3]),
        "pool base": s.pool.SparseMaxPool(3)(x.replace_feature(x.features.abs())).dense(),
        "pillars": [torch.from_numpy(part.numpy()) for part in pillars],
    }


@torch.no_grad()
def record(path):
    from cumm import tensorview

    torch.set_num_threads(1)
    network, rectified = Network(), library().SubMConv3d(3, 4, 3)
    rectified.act_type = tensorview.gemm.Activation.ReLU
    stored = {
        "output": network(*inputs(), 2),
        "network": pickled(network),
        "rectified": pickled(rectified),
        "tensor": pickled(network.stem(tensor())),
        "dense": network.stem(tensor()).dense(),
        "graphs": [graph_of(Network(norm)) for norm in (None, nn.BatchNorm1d)],
        "names": [name for name in vars(library()) if name[0] != "_"],
        "results": results(),
        "pairs": pairs_of_every_kind(),
    }
    torch.save(stored, path)
