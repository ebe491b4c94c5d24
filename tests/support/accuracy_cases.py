"""Cases that every backend must pass, the emulated ones too."""

import numpy as np

GEOMETRIES = {
    "submanifold": (3, {}),
    "even": ((2, 4, 1), {}),
    "dilated": (3, {"dilation": (2, 1, 3)}),
    "five": (5, {}),
    "halving": (2, {"stride": 2}),
    "strided": (3, {"stride": 2, "padding": 1, "extent": (7, 6, 8)}),
    "growing": (3, {"padding": 1}),
    "pointwise": (1, {}),
}


def check_half_precision_accumulates_in_float32(fe, dtype):
    # In half precision, 4096 + 1 is 4096, and float16 overflows at 65504.
    x = fe.sparse([[4096, 60000], [1, 60000], [-4096, -60000]], [[0, 0, 0, z] for z in range(3)])
    weight = fe.array(np.eye(2)[:, None, None, None] * np.ones((1, 1, 1, 3, 1)), dtype)
    x = x.replace(fe.array(fe.numpy(x.feats), dtype))
    assert fe.list(fe.sparse_conv3d(x, weight))[2:4] == [1, fe.list(x)[1]]


def check_non_finite_values_reach_only_their_neighbours(fe, dtype):
    x = fe.sparse([np.nan, 1, 2, np.inf], [[0, 3 * n, 0, 0] for n in range(4)], dtype=dtype)
    y = fe.sparse_conv3d(x, fe.array(np.ones((1, 3, 3, 3, 1)), dtype))
    np.testing.assert_array_equal(fe.list(y), [np.nan, 1, 2, np.inf])
