"""Combining tensors on different sites names a remedy, and the remedy works."""

import pytest

from support.fusing import cloud


def message_of(call):
    with pytest.raises(ValueError, match="same coords") as caught:
        call()
    return str(caught.value)


def test_a_plain_sum_names_sparse_add(fe):
    x, y = cloud(fe), cloud(fe, 1)
    message = message_of(lambda: x + y)
    assert "sparse_add" in message and "site_rule" not in message
    assert sum(fe.list(fe.sparse_add(x, y))) == pytest.approx(sum(fe.list(x) + fe.list(y)), 1e-4)


def test_a_strided_residual_block_names_onto_and_site_rule(fe):
    def branches(**options):
        return (fe.SparseConv3d(3, 3, kernel, 2, **options) for kernel in (3, 1))

    x, (main, shortcut) = cloud(fe), branches()
    y = fe.SparseConv3d(3, 3, 3)(fe.SparseBatchNorm(3)(main(x)))
    for message in (message_of(lambda: y + shortcut(x)), message_of(lambda: shortcut(x) + y)):
        assert "onto=" in message and 'site_rule="minkowski"' in message
    assert fe.list((y + shortcut(x, onto=y)).coords) == fe.list(y.coords)
    main, shortcut = branches(site_rule="minkowski")
    assert fe.list((main(x) + shortcut(x)).coords) == fe.list(main(x).coords)


def test_two_clouds_through_one_layer_are_no_residual_block(fe):
    layer = fe.SparseConv3d(3, 3, 3, 2)
    message = message_of(lambda: layer(cloud(fe)) + layer(cloud(fe, 1, rows=3)))
    assert "sparse_add" in message and "site_rule" not in message


def test_transposed_branches_have_no_site_rule(fe):
    x, (left, right) = cloud(fe), (fe.SparseConvTranspose3d(3, 3, size, 2) for size in (2, 1))
    message = message_of(lambda: left(x) + right(x))
    assert "onto=" in message and "site_rule" not in message


def test_a_shortcut_without_the_stride_names_the_scales(fe):
    x = cloud(fe)
    message = message_of(lambda: x + fe.SparseConv3d(3, 3, 3, 2)(x))
    assert "(1, 1, 1) and (2, 2, 2)" in message and "onto=" in message
