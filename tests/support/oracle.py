"""References that share no code with the product, and the accuracy rule."""

import itertools

import numpy as np
import torch
from torch.nn import functional

from support.frontends import EPSILON


def triple(size):
    return tuple(size) if isinstance(size, (tuple, list)) else (size,) * 3


def random_sites(rng, count, extent=(7, 6, 8), batch_size=2):
    """Distinct (batch, x, y, z) rows in random order."""
    grid = (batch_size, *extent)
    cells = rng.choice(np.prod(grid), min(count, np.prod(grid)), replace=False)
    return np.stack(np.unravel_index(cells, grid), 1).astype(np.int32)


def line(*xs, axis=1):
    coords = np.zeros((len(xs), 4), np.int32)
    coords[:, axis] = xs
    return coords


class DenseConvolution:
    """A layer and its inverse as dense `conv3d` and `conv_transpose3d`, read at the sites."""

    def __init__(self, coords, kernel, stride=1, dilation=1, padding=None, extent=None, groups=1):
        kernel, stride, dilation = (np.array(triple(size)) for size in (kernel, stride, dilation))
        submanifold = padding is None and (stride == 1).all()
        if padding is None:
            padding = (kernel // 2 if submanifold else (kernel - 1) // 2) * dilation
        self.kernel, self.stride, self.dilation, self.groups = kernel, stride, dilation, groups
        self.padding, self.coords = np.array(triple(np.array(padding).tolist())), coords
        # The grid has a margin of whole strides, wide enough that no window with an input is cut.
        reach = kernel * dilation + self.padding
        self.out_shift = -(-(reach - coords[:, 1:].min(0, initial=0)) // stride)
        self.in_shift = self.out_shift * stride
        sizes = coords[:, 1:].max(0, initial=0) + self.in_shift + reach + stride + 1
        self.in_grid = (coords[:, 0].max(initial=0) + 1, *sizes)
        self.options = {"stride": stride, "padding": self.padding, "dilation": dilation}
        self.options = {key: value.tolist() for key, value in self.options.items()}

        ones = torch.ones(len(coords), 1, dtype=torch.float64)
        occupied = _densify(ones, coords, self.in_shift, self.in_grid)
        reached = functional.conv3d(occupied, ones.new_ones(1, 1, *kernel), **self.options)[:, 0]
        self.out_grid = reached.shape
        self.out_coords, self.out_extent = coords, extent
        if not submanifold:
            self.out_coords = reached.nonzero().numpy() - [0, *self.out_shift]
            if extent is not None:
                sizes = (
                    np.array(extent) + 2 * self.padding - dilation * (kernel - 1) - 1
                ) // stride
                self.out_extent = tuple(np.maximum(sizes + 1, 0).tolist())
                cells = self.out_coords[:, 1:]
                self.out_coords = self.out_coords[((cells >= 0) & (cells <= sizes)).all(1)]

    def forward(self, feats, weight, bias):
        dense = _densify(feats, self.coords, self.in_shift, self.in_grid)
        weight = weight.permute(0, 4, 1, 2, 3)
        out = functional.conv3d(dense, weight, bias, groups=self.groups, **self.options)
        return _read(out, self.out_coords, self.out_shift)

    def inverse(self, feats, weight, bias):
        dense = _densify(feats, self.out_coords, self.out_shift, self.out_grid)
        weight = weight.permute(0, 4, 1, 2, 3)
        out = functional.conv_transpose3d(dense, weight, bias, groups=self.groups, **self.options)
        return _read(out, self.coords, self.in_shift)

    def plain(self, inverse):
        """The same layer as a gather, product and scatter per tap, in its operands' precision."""
        table = brute_force_table(
            self.coords, self.out_coords, self.kernel, self.stride, self.padding, self.dilation
        )

        def layer(feats, weight, bias):
            out = feats.new_zeros(len(self.coords if inverse else self.out_coords), len(bias))
            for tap, column in enumerate(torch.from_numpy(table).T):
                targets = (column >= 0).nonzero()[:, 0]
                matrix = torch.block_diag(*weight.flatten(1, 3)[:, tap].chunk(self.groups))
                if inverse:
                    out = out.index_add(0, column[targets], feats[targets] @ matrix)
                else:
                    out = out.index_add(0, targets, feats[column[targets]] @ matrix.T)
            return out + bias

        return layer


def brute_force_table(sources, targets, kernel, stride, padding, dilation):
    rows = {tuple(site): row for row, site in enumerate(sources.tolist())}
    taps = np.array(list(itertools.product(*map(range, kernel))))
    table = np.full((len(targets), len(taps)), -1)
    for row, (batch, *cell) in enumerate(targets.tolist()):
        cells = np.array(cell) * stride - np.array(padding) + taps * dilation
        table[row] = [rows.get((batch, *each), -1) for each in cells.tolist()]
    return table


def _cells(coords, shift):
    return tuple(torch.from_numpy(coords + np.array([0, *shift])).T)


def _densify(feats, coords, shift, grid):
    dense = feats.new_zeros(*map(int, grid), feats.shape[1]).index_put(_cells(coords, shift), feats)
    return dense.permute(0, 4, 1, 2, 3)


def _read(dense, coords, shift):
    return dense.permute(0, 2, 3, 4, 1)[_cells(coords, shift)]


def rounded(values, dtype):
    """Float64 values that `dtype` holds exactly."""
    return torch.from_numpy(np.asarray(values)).to(getattr(torch, dtype)).double().numpy()


def value_and_grads(function, arrays, cotangent, dtype):
    dtype = getattr(torch, dtype)
    leaves = [torch.from_numpy(array).to(dtype).requires_grad_() for array in arrays]
    out = function(*leaves)
    grads = torch.autograd.grad(out, leaves, torch.from_numpy(cotangent).to(dtype))
    return [value.detach().double().numpy() for value in (out, *grads)]


def assert_accurate(name, actual, plain, reference, dtype):
    """At most twice the plain implementation's largest and mean error, plus one allowance."""
    assert actual.shape == reference.shape, name
    if reference.size == 0:
        return
    scale = np.sqrt(np.mean(reference**2)) or 1.0
    for measure in (np.max, np.mean):
        ours, theirs = (measure(np.abs(each - reference)) / scale for each in (actual, plain))
        assert ours <= 2 * theirs + EPSILON[dtype], f"{name}: {ours:.3g} against {theirs:.3g}"


def check_layer(fe, coords, channels, kernel, inverse=False, dtype="float32", seed=0, **geometry):
    """Hold a layer's sites, output and three gradients to the dense reference."""
    rng, (in_channels, out_channels) = np.random.default_rng(seed), channels
    dense = DenseConvolution(coords, kernel, **geometry)
    extent, groups = geometry.pop("extent", None), geometry.pop("groups", 1)
    x = fe.sparse(np.zeros(len(coords)), coords, spatial_shape=extent)
    ones = fe.array(np.ones((1, *triple(kernel), 1)), "float32")
    coarse = fe.sparse_conv3d(x, ones, indice_key="link", **geometry)
    np.testing.assert_array_equal(fe.numpy(coarse.coords), dense.out_coords)
    if extent is not None:
        assert tuple(coarse.spatial_shape) == tuple(dense.out_extent)

    source, first, last = x, out_channels, in_channels
    source_coords, target_coords = coords, dense.out_coords
    if inverse:
        source, first, last = coarse, last, first
        source_coords, target_coords = target_coords, source_coords
        geometry.pop("padding", None)
    shapes = [
        (len(source_coords), in_channels),
        (first, *triple(kernel), last // groups),
        (out_channels,),
        (len(target_coords), out_channels),
    ]
    *operands, cotangent = (rounded(rng.standard_normal(shape), dtype) for shape in shapes)

    def layer(feats, weight, bias):
        function = fe.sparse_inverse_conv3d if inverse else fe.sparse_conv3d
        y = function(
            source.replace(feats), weight, bias, indice_key="link", groups=groups, **geometry
        )
        np.testing.assert_array_equal(fe.numpy(y.coords), target_coords)
        return y.feats

    out, grads = fe.vjp(layer, [fe.array(a, dtype) for a in operands], fe.array(cotangent, dtype))
    exact = dense.inverse if inverse else dense.forward
    references = value_and_grads(exact, operands, cotangent, "float64")
    plains = value_and_grads(dense.plain(inverse), operands, cotangent, dtype)
    names = ["output", "input gradient", "weight gradient", "bias gradient"]
    for name, actual, plain, reference in zip(
        names, [out, *grads], plains, references, strict=True
    ):
        assert fe.dtype_name(actual) == dtype
        assert_accurate(name, fe.numpy(actual), plain, reference, dtype)


def check_against(fe, layer, dense, inverse, dtype):
    """Hold a layer of 4 to 6 channels in 2 groups to one direction of a dense reference."""
    rows = len(dense.coords), len(dense.out_coords)
    weight = (4, *dense.kernel, 3) if inverse else (6, *dense.kernel, 2)
    shapes, rng = (
        [(rows[inverse], 4), weight, (6,), (rows[not inverse], 6)],
        np.random.default_rng(0),
    )
    *operands, cotangent = (rounded(rng.standard_normal(shape), dtype) for shape in shapes)
    out, grads = fe.vjp(layer, [fe.array(a, dtype) for a in operands], fe.array(cotangent, dtype))
    exact = dense.inverse if inverse else dense.forward
    references = value_and_grads(exact, operands, cotangent, "float64")
    plains = value_and_grads(dense.plain(inverse), operands, cotangent, dtype)
    for number, results in enumerate(zip([out, *grads], plains, references, strict=True)):
        assert_accurate(f"result {number}", fe.numpy(results[0]), *results[1:], dtype)
