"""Cases that the campaign leaves out until the library is mended."""

from .program import require


def without_known_faults(step, autocast, penalty):
    """Refuse the step, or return the penalty that it may have."""
    if step.result is None:
        return penalty
    if step.kind.endswith("attention"):
        depth = step.parameters[0].values.shape[2]
        # Where no query has a key, autocast's result stays in float32.
        keys, queries = (set(x.sites.coords[:, 0]) for x in step.inputs + step.guides)
        require(keys & queries or not autocast or step.result.dtype != "float32")
    elif step.kind == "transformer block":
        depth = step.result.channels // 2
    else:
        return penalty
    # MLX's attention takes 1 / sqrt(depth) as a float32, so float64 results have eight digits.
    if depth in (1, 4, 16, 64):
        return penalty
    require(step.result.dtype != "float64")
    return None  # It would run in float64.
