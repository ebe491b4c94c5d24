"""The MinkowskiEngine adapter against its rules, written out with dictionaries of coordinates."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparse3d.compat import minkowski as ME


@st.composite
def scenes(draw, most_axes=5):
    """Two tensors of one manager and a kernel. Sites may be negative, or off their stride."""
    axes = draw(st.integers(1, most_axes))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    is_cross, largest = draw(st.booleans()), 4 if axes < 4 else 2
    size = rng.choice([1, 3, 5], axes) if is_cross else rng.integers(1, largest + 1, axes)
    stride = size if draw(st.booleans()) else rng.integers(1, 4, axes)
    generator = ME.KernelGenerator(
        size, stride, rng.integers(1, 3, axes), region_type=int(is_cross), dimension=axes
    )

    def tensor(tensor_stride, manager):
        count, unit = draw(st.sampled_from([30, 30, 1, 0])), [tensor_stride, 1][rng.random() < 0.3]
        cells = rng.integers(-2, 2, (count, axes)) * unit
        coords = np.column_stack([rng.integers(0, rng.integers(1, 4), count), cells])
        feats = torch.from_numpy(rng.normal(size=(count, 2)))
        return ME.SparseTensor(feats, torch.from_numpy(coords), tensor_stride, None, manager)

    x = tensor(stride * rng.integers(1, 3, axes), None)
    target = tensor(rng.integers(1, 4, axes), x.coordinate_manager) if draw(st.booleans()) else None
    return x, target, generator


def offsets(generator, step):
    """Each tap's shift of (batch, *axes)."""
    sizes = generator.kernel_size
    if generator.region_type == ME.RegionType.HYPER_CUBE:
        ranges = [np.arange(k) - (k // 2) * (k % 2) for k in sizes]
        steps = [each[::-1] for each in itertools.product(*ranges[::-1])]
    else:
        steps = [np.zeros(len(sizes), int)]
        for unit, k in zip(np.eye(len(sizes), dtype=int), sizes, strict=True):
            steps += [unit * n for n in [*range(1, k // 2 + 1), *range(-(k // 2), 0)]]
    return [np.append(0, np.multiply(each, generator.kernel_dilation) * step) for each in steps]


def rows(x):
    return {tuple(site): row for row, site in enumerate(x.C.tolist())}


def cell(site, stride):
    return (site[0], *(np.array(site[1:]) // stride * stride).tolist())


def triples(x, y, generator, transposed):
    """(tap, input row, output row)."""
    read, readers = (y, x) if transposed else (x, y)
    known, shifts = rows(read), offsets(generator, read.tensor_stride)
    found = [
        (tap, known[tuple(site + shift)], row)
        for (site, row), (tap, shift) in itertools.product(rows(readers).items(), enumerate(shifts))
        if tuple(site + shift) in known
    ]
    return [(tap, row, source) for tap, source, row in found] if transposed else found


def reached(x, generator, step):
    return {tuple(site + shift) for site in rows(x) for shift in offsets(generator, step)}


@given(scenes(), st.booleans(), st.booleans())
def test_convolutions_and_their_gradients_follow_the_rule(scene, transposed, expands):
    x, target, generator = scene
    kind = ME.MinkowskiConvolutionTranspose if transposed else ME.MinkowskiConvolution
    options = {"kernel_generator": generator, "expand_coordinates": expands, "dimension": x.D}
    layer = kind(2, 3, bias=True, **options).double()
    if layer.use_mm:
        assert layer(x, target).coordinate_map_key == x.coordinate_map_key
        return
    y = layer(x.requires_grad_(), target)
    tensor_stride, stride = np.array(x.tensor_stride), generator.kernel_stride
    wanted = tensor_stride // stride if transposed else tensor_stride * stride
    if target is not None:
        assert y.coordinate_map_key == target.coordinate_map_key
    elif expands or (transposed and max(stride) > 1):
        sites = reached(x, generator, wanted if transposed else tensor_stride)
        assert set(rows(y)) == {each for each in sites if transposed or cell(each, wanted) == each}
    elif max(stride) > 1:
        assert list(rows(y)) == list(dict.fromkeys(cell(site, wanted) for site in rows(x)))
    assert target is not None or y.tensor_stride == wanted.tolist()
    assert len(rows(y)) == len(y)

    found = triples(x, y, generator, transposed)
    taps, inputs, outputs = torch.tensor(found, dtype=torch.long).reshape(-1, 3).T
    terms = torch.einsum("ni,nio->no", x.F[inputs], layer.kernel[taps])
    expected = terms.new_zeros(len(y), 3).index_add(0, outputs, terms) + layer.bias
    torch.testing.assert_close(y.F, expected)
    grads = [
        torch.autograd.grad(each.sin().sum(), [x.F, layer.kernel, layer.bias])
        for each in (y.F, expected)
    ]
    torch.testing.assert_close(*grads)

    keys = x.coordinate_map_key, y.coordinate_map_key
    settings = stride, generator.kernel_size, generator.kernel_dilation, generator.region_type
    pairs = x.coordinate_manager.kernel_map(*keys, *settings, is_transpose=transposed)
    listed = [(tap, *pair) for tap in pairs for pair in pairs[tap].T.tolist()]
    assert sorted(listed) == sorted(found)


@given(scenes(4), st.sampled_from(["SumPooling", "AvgPooling", "MaxPooling", "PoolingTranspose"]))
def test_pooling_follows_the_rule(scene, name):
    (x, target, generator), transposed = scene, name == "PoolingTranspose"
    y = getattr(ME, f"Minkowski{name}")(0, 0, kernel_generator=generator, dimension=x.D)(x, target)
    pairs = [pair for _, *pair in triples(x, y, generator, transposed)]
    if generator.kernel_size == generator.kernel_stride:
        fine, coarse = (y, x) if transposed else (x, y)
        holders = [rows(coarse).get(cell(site, coarse.tensor_stride)) for site in rows(fine)]
        pairs = [pair[:: -1 if transposed else 1] for pair in enumerate(holders)]
    for row, actual in enumerate(y.F):
        window = x.F[[source for source, to in pairs if to == row and source is not None]]
        if name == "MaxPooling":
            lowest = torch.full_like(actual, torch.finfo(x.dtype).min)
            expected = window.amax(0) if len(window) else lowest
        else:
            expected = window.sum(0) / (max(len(window), 1) if name == "AvgPooling" else 1)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("count", [0, 200])
@pytest.mark.parametrize("size, stride, tensor_stride", [(17, 8, 1), (33, 16, 2)])
def test_pooling_windows_may_exceed_the_limit_on_taps(size, stride, tensor_stride, count):
    cells = torch.from_numpy(np.random.default_rng(0).integers(-30, 30, (2, count, 3)))
    coords = ME.batched_coordinates(list(cells * tensor_stride))
    x = ME.SparseTensor(torch.randn(2 * count, 2).double(), coords, tensor_stride)
    y = ME.MinkowskiAvgPooling(size, stride, dimension=3)(x)
    apart = (y.C[:, None] - x.C).abs()
    inside = ((apart[..., 0] == 0) & (apart <= size // 2 * tensor_stride).all(2)).double()
    torch.testing.assert_close(y.F, inside @ x.F / inside.sum(1, keepdim=True).clamp(min=1))
    back = ME.MinkowskiPoolingTranspose(size, stride, dimension=3)(y)
    torch.testing.assert_close(back.F, inside.T @ y.F)


@given(scenes(4))
def test_interpolation_weighs_the_corners_that_exist(scene):
    x, stride = scene[0], np.array(scene[0].tensor_stride)
    rng = np.random.default_rng(len(x))
    queries = np.column_stack([rng.integers(0, 4, 12), rng.uniform(-2, 2, (12, x.D)) * stride])
    expected, known = torch.zeros(12, 2, dtype=x.dtype), rows(x)
    for row, (batch, *point) in enumerate(queries):
        for shift in itertools.product((0, 1), repeat=x.D):
            corner = (point // stride + shift) * stride
            if (batch, *corner) in known:
                weight = np.prod(1 - abs(point - corner) / stride)
                expected[row] += weight * x.F[known[(batch, *corner)]]
    layer = ME.MinkowskiInterpolation(return_kernel_map=True, return_weights=True)
    actual, (sites, points), weights = layer(x, torch.from_numpy(queries))
    torch.testing.assert_close(actual, expected)
    terms = x.F[sites] * weights[:, None]
    torch.testing.assert_close(torch.zeros_like(actual).index_add(0, points, terms), expected)


@pytest.mark.parametrize("library", [np, torch])
@given(st.lists(st.tuples(st.floats(-3, 3, width=16), st.integers(0, 1)), max_size=20))
def test_quantising_keeps_first_rows_and_agreed_labels(library, labelled):
    points = library.asarray([[x, 1] for x, _ in labelled], dtype=library.float32).reshape(-1, 2)
    labels = library.asarray([label for _, label in labelled], dtype=library.uint8)
    members = {}
    for row, (x, _) in enumerate(labelled):
        members.setdefault(x // 2, []).append(row)
    results = ME.sparse_quantize(points, points, labels, -1, True, True, quantization_size=2)
    assert all(isinstance(each, type(points)) for each in results)
    cells, feats, agreed, index, inverse = (each.tolist() for each in results)
    assert cells == [[x, 0] for x in members]
    assert index == [each[0] for each in members.values()] and feats == points[index].tolist()
    assert [cells[site][0] for site in inverse] == [x // 2 for x, _ in labelled]
    votes = [{labelled[row][1] for row in each} for each in members.values()]
    assert agreed == [min(each) if len(each) == 1 else -1 for each in votes]


def test_every_tap_reads_the_site_itself_at_tensor_stride_0():
    coords = torch.tensor([[0, 0, 0], [0, 0, 1], [1, 5, 5]])
    layer = ME.MinkowskiConvolution(2, 2, 3, dimension=2)
    x = layer(ME.SparseTensor(torch.randn(3, 2), coords), coords)
    torch.testing.assert_close(layer(x).F, x.F @ layer.kernel.sum(0))
    assert ME.MinkowskiGlobalSumPooling()(x).C.tolist() == [[0, 0, 0], [1, 0, 0]]


def test_generated_children_are_listed_parent_by_parent():
    x = ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 4, 0], [0, 0, 0]]), 2)
    y = ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 2, 2, dimension=2)(x)
    children = [[0, 0], [1, 0], [0, 1], [1, 1]]
    assert y.C.tolist() == [[0, parent + a, b] for parent in (4, 0) for a, b in children]


def test_a_cross_generates_in_the_order_of_its_taps():
    x = ME.SparseTensor(torch.ones(1, 1), torch.tensor([[0, 0, 0]]), 3)
    cross = ME.KernelGenerator(3, 3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(1, 1, kernel_generator=cross, dimension=2)
    assert layer(x).C[:, 1:].tolist() == [[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]


def test_an_octrees_encoder_and_decoder_list_each_level_alike():
    """Codecs sort a cloud in Morton order, and then match the two sides by row."""
    cells = torch.randint(-8, 8, (300, 3), generator=torch.Generator().manual_seed(0)).unique(dim=0)
    bits = torch.arange(4)[:, None]
    codes = (((cells[:, None] + 8) >> bits & 1) << (3 * bits + torch.arange(3))).sum((1, 2))
    coords = ME.batched_coordinates([cells[codes.argsort()]])
    fold = ME.MinkowskiConvolution(1, 8, 2, 2, dimension=3).requires_grad_(False)
    fold.kernel.copy_(torch.eye(8)[:, None])
    unfold = ME.MinkowskiGenerativeConvolutionTranspose(8, 1, 2, 2, dimension=3)
    for stride in (1, 2, 4):
        occupancy = fold(ME.SparseTensor(torch.ones(len(coords), 1), coords, stride))
        assert torch.equal(unfold(occupancy).C[occupancy.F.flatten() == 1], coords)
        coords = occupancy.C


@pytest.mark.parametrize("scaled, batch", [(19.999998, 20), (0.5, 1), (2.5, 3), (1.4, 1)])
def test_a_points_batch_index_is_rounded(scaled, batch):
    points = torch.tensor([[-1e-6, 0.0], [scaled, 0.0]])
    field = ME.TensorField(torch.tensor([[1.0], [3.0]]), points)
    x = field.sparse()
    assert x.C.tolist() == [[0, 0], [batch, 0]]
    pooled = ME.MinkowskiGlobalMaxPooling()(field)
    for each in (x.slice(field), x.interpolate(field), pooled):
        assert torch.equal(each.F, field.F)
