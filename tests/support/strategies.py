"""Hypothesis strategies for sites and layer geometry."""

import numpy as np
from hypothesis import strategies as st


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@st.composite
def site_arrays(draw, low=-4, high=4, max_size=60, min_size=0):
    site = st.tuples(st.integers(0, 2), *[st.integers(low, high)] * 3)
    sites = draw(st.lists(site, min_size=min_size, max_size=max_size, unique=True))
    return np.array(sorted(sites) if draw(st.booleans()) else sites, np.int32).reshape(-1, 4)


def geometries():
    """A kernel, and the stride, dilation and padding as keyword arguments."""
    options = {
        "stride": st.just(1) | triples(1, 3),
        "dilation": st.just(1) | triples(1, 2),
        "padding": st.none() | triples(0, 2),
    }
    return st.tuples(triples(1, 4), st.fixed_dictionaries(options))


@st.composite
def layers_of_any_axes(draw, max_size=24):
    """Sites of one to four axes, and the keyword arguments of a box or cross layer for them."""
    axes, is_cross = draw(st.integers(1, 4)), draw(st.booleans())

    def sizes(values):
        return st.tuples(*[st.sampled_from(values)] * axes)

    site = st.tuples(st.integers(0, 1), *[st.integers(-2, 8 // axes - 1)] * axes)
    sites = draw(st.lists(site, min_size=1, max_size=max_size, unique=True))
    options = {
        "kernel_size": sizes((3, 1, 5) if is_cross else (3, 2, 1)),
        "stride": st.just((1,) * axes) | sizes((2, 1, 3)),
        "dilation": st.just((1,) * axes) | sizes((2, 1)),
        "padding": st.none() | sizes((0, 1, 2)),
        "kernel_shape": st.just("cross" if is_cross else "box"),
    }
    return np.array(sites, np.int32), draw(st.fixed_dictionaries(options))
