"""Pointcept's pointops, which it imports whatever the model. None of its functions is provided."""

from .._importer import Modules, unavailable

_FUNCTIONS = (
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
)


def modules() -> Modules:
    return {"pointops": unavailable("pointops", *_FUNCTIONS)}
