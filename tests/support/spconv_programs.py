"""Small programs, valid or not, that must end alike on real spconv and on the adapter."""

import functools
import warnings
from types import SimpleNamespace

import torch

from benchmarks.spconv_networks import sorted_rows
from support import spconv_cases


def kit(spconv, utils, activation):
    """What a program is given: one library's names, and tensors and layers made from them."""

    def layer(kind, *args, **kwargs):
        made = getattr(spconv, kind)(1, 1, *args, bias=False, **kwargs)
        made.weight.data.view(-1).copy_(torch.arange(made.weight.numel()) % 5 + 1)
        return made

    line = functools.partial(spconv_cases.line, spconv=spconv)
    return SimpleNamespace(
        **vars(spconv) | {"utils": utils},
        act=activation,
        layer=layer,
        line=line,
        x=lambda: line([0, 1, 2, 5], [1, -2, 4, -8]),
        subm=lambda kernel=3, key=None, **more: layer("SubMConv3d", kernel, indice_key=key, **more),
        down=lambda key=None, **more: layer("SparseConv3d", 2, 2, indice_key=key, **more),
        up=lambda key, kernel=2: layer("SparseInverseConv3d", kernel, key),
        spread=lambda key=None: layer("SparseConvTranspose3d", 2, 2, indice_key=key),
    )


def chain(s, *layers):
    return s.SparseSequential(*layers)(s.x())


def assigned(thing, **settings):
    for name, value in settings.items():
        setattr(thing, name, value)
    return thing


def loaded(layer, **state):
    layer.load_state_dict(state)
    return layer.state_dict()


def general(s, **settings):
    layer = s.conv.SparseConvolution(3, 1, 1, bias=False, **settings)
    torch.nn.init.ones_(layer.weight)
    return layer


def first_rows(x, count):
    return assigned(x.replace_feature(x.features[:count]), indices=x.indices[:count])


def tensor(s, features=(2, 1), indices=(2, 4), shape=(2, 2, 2), batch_size=1):
    cells = torch.zeros(indices, dtype=torch.int32)
    return s.SparseConvTensor(torch.ones(features), cells, shape, batch_size).features


def added_twice(s):
    sequence = s.SparseSequential(a=s.down())
    sequence.add(s.subm(), "a")
    return sequence(s.x())


def counted(s):
    layer = s.SparseConv3d(1, 1, 2, 2, 0, 1, 1, False, None, None, None, True, False, "name")
    layer(s.x())
    return layer.get_max_num_voxels(), layer.name == "name", layer.is_inverseable()


def edited_output(s):
    x = s.down("a")(s.x())
    out = s.subm()(x)
    out.indice_dict.clear()
    x.replace_feature(x.features).spatial_shape[0] = 99
    return s.up("a")(x)


def voxelised(s, points):
    return s.utils.PointToVoxel(*spconv_cases.GENERATORS[0]).generate_voxel_with_id(points)


def gathered(s, *ids):
    return s.utils.gather_features_by_pc_voxel_id(torch.eye(2), torch.tensor(ids), 7)


def tables(name):
    def joining(other):
        return lambda s: getattr(s, name)()([s.x(), *other(s)])

    refused = {
        "rows": lambda s: [s.line([3], [10])],
        "shapes": lambda s: [assigned(s.x(), spatial_shape=[9, 2, 2])],
        "batch sizes": lambda s: [assigned(s.x(), batch_size=2)],
        "channels": lambda s: [s.x().replace_feature(torch.ones(4, 2))],
        "kinds": lambda s: [torch.ones(4, 1)],
        "nothing": lambda s: [],
    }
    return {f"{name}: {what}": joining(other) for what, other in refused.items()}


ACCEPTED = {
    "AddTable of three": lambda s: s.AddTable()([s.x(), s.x(), s.subm()(s.x())]),
    "JoinTable on other indices": lambda s: s.JoinTable()([s.x(), s.line([3, 4, 6, 7], [1] * 4)]),
    "a broadcast sum": lambda s: s.x() + s.line([3], [10]) + torch.ones(1),
    "an inverse of a transposed layer": lambda s: chain(s, s.spread("a"), s.up("a")),
    "an inverse of an overlapping transposed layer": lambda s: chain(
        s, s.layer("SparseConvTranspose3d", 3, 2, 1, 2, indice_key="a"), s.subm(), s.up("a", 3)
    ),
    "a key shared across a level": lambda s: chain(
        s, s.subm(3, "a"), s.down("b"), s.up("b"), s.subm(3, "a")
    ),
    "a 1x1 layer on a used key": lambda s: chain(s, s.down("a"), s.subm(1, "a")),
    "a 2D 1x1 layer on three axes": lambda s: s.layer("SubMConv2d", 1)(s.x()),
    "a submanifold stride of 0": lambda s: s.subm(stride=0)(s.x()),
    "float sizes": lambda s: s.subm([3.0, 1.0, 1.0])(s.x()),
    "output_padding": lambda s: general(s, stride=2, padding=1, transposed=True, output_padding=1)(
        s.line([0, 7], [1, 2])
    ),
    "output_padding, not transposed": lambda s: general(s, padding=1, output_padding=1)(s.x()),
    "an assigned stride": lambda s: assigned(s.down(), stride=[1, 1, 1])(s.x()),
    "an assigned padding": lambda s: assigned(s.down(), padding=[1, 0, 0])(s.x()),
    "an assigned dilation": lambda s: assigned(s.subm(), dilation=[2, 1, 1])(s.x()),
    "an assigned pool size": lambda s: assigned(s.SparseMaxPool3d(2), kernel_size=[3, 1, 1])(
        s.line([0, 2, 3], [1, 4, 2])
    ),
    "add_input": lambda s: s.subm()(s.x(), s.x()),
    "add_input on a 1x1 layer": lambda s: s.subm(1)(s.x(), s.x()),
    "act_type on a 1x1 layer": lambda s: assigned(s.subm(1), act_type=s.act.ReLU).eval()(s.x()),
    "no voxel count to load": lambda s: loaded(
        s.down(record_voxel_count=True), weight=torch.ones(1, 2, 2, 2, 1)
    ),
    "a voxel count asked for late": lambda s: assigned(s.down(), record_voxel_count=True)(s.x()),
    "every argument by position": counted,
    "a module replaced by name": added_twice,
    "an edited output": edited_output,
    "every voxel outside the windows": lambda s: s.down()(s.line([8], [1], 9)),
    "float64 points": lambda s: voxelised(s, torch.from_numpy(spconv_cases.points()).double()),
    "voxel ids": lambda s: gathered(s, 1, -1, -2, 0),
}
REFUSED = {
    **tables("AddTable"),
    **tables("JoinTable"),
    "a number added": lambda s: s.x() + 1,
    "no samples": lambda s: tensor(s, (0, 1), (0, 4), batch_size=0),
    "features of three axes": lambda s: tensor(s, features=(2, 1, 1)),
    "a shape of two axes": lambda s: tensor(s, shape=(2, 2)),
    "features replaced by a vector": lambda s: s.x().replace_feature(torch.ones(4)),
    "features replaced by an array": lambda s: s.x().replace_feature([[1.0]] * 4),
    "features assigned": lambda s: assigned(s.x(), features=torch.ones(4, 1)),
    "other channels": lambda s: s.SubMConv3d(2, 2, 3)(s.x()),
    "other channels, 1x1": lambda s: s.SubMConv3d(2, 2, 1)(s.x()),
    "another dtype": lambda s: s.subm().double()(s.x()),
    "groups": lambda s: s.SubMConv3d(2, 2, 3, groups=2),
    "an even submanifold kernel": lambda s: s.subm(2)(s.x()),
    "a padded 1x1 layer": lambda s: s.SparseConv3d(1, 1, 1, padding=1),
    "an output shape of zero": lambda s: s.layer("SparseConv3d", 3)(s.x()),
    "a pool's output shape of zero": lambda s: s.SparseMaxPool3d(3, 1)(s.x()),
    "integer points": lambda s: voxelised(s, torch.ones(1, 4).int()),
    "points of another width": lambda s: voxelised(s, torch.ones(1, 5)),
    "a key for two kernels": lambda s: chain(s, s.subm(3, "a"), s.subm(5, "a")),
    "a key for two dilations": lambda s: chain(s, s.subm(3, "a"), s.subm(3, "a", dilation=2)),
    "a key for two levels": lambda s: chain(s, s.subm(3, "a"), s.down(), s.subm(3, "a")),
    "a key for grown sites": lambda s: chain(
        s, s.subm(3, "a"), s.layer("SparseConv3d", 3, 1, 1), s.subm(3, "a")
    ),
    "a strided key, submanifold": lambda s: chain(s, s.down("a"), s.subm(3, "a")),
    "a submanifold key, strided": lambda s: chain(s, s.subm(3, "a"), s.down("a")),
    "a key for two pools": lambda s: chain(s, *[s.SparseMaxPool3d(1, indice_key="a")] * 2),
    "an inverse with no key": lambda s: chain(s, s.down(), s.up(None)),
    "an inverse with an unknown key": lambda s: chain(s, s.down("a"), s.up("b")),
    "an inverse of a submanifold layer": lambda s: chain(s, s.subm(3, "a"), s.up("a", 3)),
    "an inverse with another kernel": lambda s: chain(s, s.down("a"), s.up("a", 3)),
    "an inverse at another level": lambda s: chain(s, s.down("a"), s.up("a"), s.up("a")),
    "an inverse of fewer rows": lambda s: s.up("a")(first_rows(s.down("a")(s.x()), 1)),
    "act_type in training": lambda s: assigned(s.subm(), act_type=s.act.ReLU)(s.x()),
    "a 1x1 layer built with act_type": lambda s: general(s, kernel_size=1, act_type=s.act.ReLU),
    "a voxel count that a pool lacks": lambda s: loaded(
        s.SparseMaxPool3d(2, record_voxel_count=True)
    ),
    "a name taken by a position": lambda s: s.SparseSequential(s.subm(), **{"0": s.subm()}),
    "a voxel id past the end": lambda s: gathered(s, 2),
}


def result(program, s):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "As in spconv")
        out = program(s)
    if isinstance(out, s.SparseConvTensor):
        return sorted_rows(out.indices, out.features), out.spatial_shape
    return out


def record(path):
    import spconv.pytorch as real
    from cumm import tensorview
    from spconv.pytorch import utils

    torch.set_num_threads(1)
    s = kit(real, utils, tensorview.gemm.Activation)
    results = {name: result(program, s) for name, program in ACCEPTED.items()}
    for name, program in REFUSED.items():
        try:
            program(s)
        except Exception as error:
            results[name] = repr(error)
    torch.save(results, path)


@functools.cache
def real_results():
    """Each valid program's result, and each other one's error."""
    return spconv_cases.recorded_by("spconv_programs")
