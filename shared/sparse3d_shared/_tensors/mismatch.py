"""What to tell a user who combines tensors on different sites."""

from .._geometry.sites import Link, SiteSet
from .storage import Scale

_UNION = (
    "sparse_add(x, y) adds on the union of the sites, and sparse_union([x, y]) puts both there for "
    "anything else. To combine the rows as they are, use x.replace and y.feats."
)


def different_sites(ours: SiteSet, theirs: SiteSet, scales: tuple[Scale, Scale]) -> ValueError:
    return ValueError(
        "Sparse tensors combined row by row need the same coords in the same order; got different "
        f"ones ({len(ours)} rows in {ours.batch_size} samples, and {len(theirs)} in "
        f"{theirs.batch_size}). {_remedy(ours, theirs, scales)}"
    )


def _remedy(ours: SiteSet, theirs: SiteSet, scales: tuple[Scale, Scale]) -> str:
    if len(scales[0]) != len(scales[1]):
        return f"They have {len(scales[0])} and {len(scales[1])} spatial axes."
    if scales[0] != scales[1]:
        left, right = (", ".join(map(str, scale)) for scale in scales)
        return (
            f"Their scales differ too, ({left}) and ({right}). Bring one to the other's sites with "
            f"a strided or transposed convolution, called with onto=. At one scale, {_UNION}"
        )
    if ours.link is None or theirs.link is None or not _are_branches(ours.link, theirs.link):
        return _UNION
    rule = "" if ours.link.rule.refines else ', or build both with site_rule="minkowski"'
    return (
        "They come from two layers whose windows reach different sites, as kernel 3 and kernel 1 "
        "do in a strided residual block. Call one convolution with onto= the other branch's "
        f"result{rule}. Otherwise, {_UNION}"
    )


def _are_branches(left: Link, right: Link) -> bool:
    return left.rule != right.rule and left.parent.same_sites(right.parent)
