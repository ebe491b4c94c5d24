"""A fused model under MLX's transforms, and its stand-ins in a model's own code."""

import copy
import pickle

import pytest

from support.frontends import front_end
from support.fusing import WIDTH, assert_agree, cloud, network, work_of

mx = pytest.importorskip("mlx.core")
fe = front_end("mlx")


def usual(self, y, x):
    return self.relu(x + self.norm(y))


def model_of(function):
    def forward(self, x, function=function):
        return function(self, self.conv(x), x)

    conv, norm = fe.SparseConv3d(WIDTH, WIDTH, 3), fe.SparseBatchNorm(WIDTH)
    return network(fe, forward, conv=conv, norm=norm, relu=fe.SparseReLU())


def assigns(self, y, x):
    normalised = self.norm(y)
    y.feats = x.feats
    return self.relu(normalised + y), y


SURPRISES = {
    "features by hand": lambda self, y, x: y.replace(mx.maximum(self.norm.bn(y.feats), 0)),
    "assignment": assigns,
    "numbers and arrays": lambda self, y, x: (1 + self.norm(y), y + x.feats),
    "methods": lambda self, y, x: (self.norm(y)[1], y.coords, y.half(), -y),
    "its class": lambda self, y, x: (type(y)(x.feats, x.coords), type(y)._cat([x, y], 0)),
    "copies": lambda self, y, x: (copy.copy(self.norm(y)), pickle.loads(pickle.dumps(y))),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_whatever_else_the_model_does(name):
    model, x = model_of(SURPRISES[name]), cloud(fe, 1)
    for example in (usual, SURPRISES[name]):
        assert_agree(fe, fe.fuse(model, cloud(fe), example)(x), model(x))


def test_a_sum_on_other_sites_is_refused():
    fused = fe.fuse(model_of(usual), cloud(fe))
    assert work_of(fe, fused, cloud(fe)) == {"product": 1, "sum": 1, "relu": 1}
    with pytest.raises(ValueError, match="same coords"):
        fused(cloud(fe), lambda self, y, x: y + cloud(fe, 1))


def test_vmap():
    model, x = model_of(usual), cloud(fe)
    fused, stack = fe.fuse(model, x), mx.stack([x.feats, x.feats * 2])
    actual = mx.vmap(lambda feats: fused(x.replace(feats)).feats)(stack)
    assert_agree(fe, actual, mx.stack([model(x).feats, model(x * 2).feats]))
