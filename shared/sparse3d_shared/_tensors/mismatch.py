"""What to tell a user who combines tensors on different sites."""

from .._geometry.sites import SiteSet


def different_sites(ours: SiteSet, theirs: SiteSet) -> ValueError:
    remedy = (
        "sparse_add(x, y) adds on the union of the sites, and sparse_union([x, y]) puts both there "
        "for anything else. To combine the rows as they are, use x.replace and y.feats."
    )
    if _are_strided_branches(ours, theirs):
        remedy = (
            "They come from layers of one stride whose windows reach different sites, as kernel 3 "
            "and kernel 1 do in a residual block. Call one convolution with onto= the other "
            f'branch\'s result, or build both with site_rule="minkowski". Otherwise, {remedy}'
        )
    return ValueError(
        "Sparse tensors combined row by row need the same coords in the same order; got different "
        f"ones ({len(ours)} rows in {ours.batch_size} samples, and {len(theirs)} in "
        f"{theirs.batch_size}). {remedy}"
    )


def _are_strided_branches(ours: SiteSet, theirs: SiteSet) -> bool:
    if ours.link is None or theirs.link is None:
        return False
    left, right = ours.link.rule, theirs.link.rule
    return left != right and left.scaling == right.scaling and max(left.scaling) > 1
