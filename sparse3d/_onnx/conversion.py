"""From a module of plain arrays to an ONNX model.

PyTorch's exporter translates the operations on features. For each of sparse3d's operators it
writes a marker, which `Lowering` then replaces.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnxscript
import torch
from onnx import helper
from onnxscript import ir

from sparse3d_shared._version import __version__

from .graph import Value
from .lowering import OPERATORS, Lowering

_OPSET = 18
_IR_VERSION = 8  # The oldest that has this operator set, so that older runtimes open the file.
_DOMAIN = "sparse3d"
_TYPES = [f"tensor({name})" for name in ("float", "double", "float16", "int32", "int64", "bool")]


class _Call(NamedTuple):
    name: str
    arguments: Sequence[Any]


@contextlib.contextmanager
def _without_exporter_notices() -> Iterator[None]:
    """Hide what PyTorch says of its own internals on every export. Other warnings get through."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in record.getMessage()

    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_relevant)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_relevant)


@_without_exporter_notices()
def converted(
    module: torch.nn.Module, arrays: Sequence[torch.Tensor], names: list[str]
) -> onnx.ModelProto:
    # An exporter takes fewer than two rows for a fixed number. It reads no values.
    inputs = tuple(each.new_empty((8, *each.shape[1:])) for each in arrays)
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, inputs, dynamic_shapes=(rows, rows), strict=False)
    calls: list[_Call] = []
    markers = {
        getattr(torch.ops.sparse3d, name).default: _marker(name, calls) for name in OPERATORS
    }
    exported: Any = torch.onnx.export(
        program,
        input_names=["feats", "coords"],
        output_names=names,
        opset_version=_OPSET,
        custom_translation_table=markers,
        dynamo=True,
        optimize=False,  # Runtimes do that themselves.
        verbose=False,
    )
    model = exported.model_proto
    _replace_markers(model.graph, calls)
    return _tidied(model)


def _marker(name: str, calls: list[_Call]) -> Callable[..., Any]:
    def translate(*arguments):  # type: ignore[no-untyped-def]  # The exporter would read them.
        arrays = [each for each in arguments if isinstance(each, ir.Value)]
        schema, kinds = onnx.defs.OpSchema, [f"T{n}" for n in range(len(arrays) + 1)]
        described = schema(
            "Call",
            _DOMAIN,
            1,
            inputs=[schema.FormalParameter(kind.lower(), kind) for kind in kinds[1:]],
            outputs=[schema.FormalParameter("result", kinds[0])],
            type_constraints=[(kind, _TYPES, "") for kind in kinds],
            attributes=[schema.Attribute("number", schema.AttrType.INT, "")],
        )
        calls.append(_Call(name, arguments))
        marker = onnxscript.values.Op(onnxscript.values.Opset(_DOMAIN, 1), "Call", described)
        return marker(*arrays, number=len(calls) - 1)

    return translate


def _replace_markers(graph: onnx.GraphProto, calls: list[_Call]) -> None:
    lowering = Lowering()
    results: dict[str, Value] = {}

    def value(argument: Any, names: list[str]) -> Any:
        if not isinstance(argument, ir.Value):
            return argument
        name = names.pop(0)
        known = results.get(name) or Value(lowering.graph, name, int(argument.dtype or 0))
        lowering.shapes[known.name] = list(argument.shape or ())
        return known

    for node in graph.node:
        if node.domain != _DOMAIN:
            lowering.graph.nodes.append(node)
            continue
        call, names = calls[node.attribute[0].i], list(node.input)
        result = getattr(lowering, call.name)(*[value(each, names) for each in call.arguments])
        results[node.output[0]] = result
        lowering.graph.nodes.append(helper.make_node("Identity", [result.name], node.output))
    nodes = lowering.graph.nodes
    del graph.node[:]
    graph.node.extend(nodes)


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without what nothing uses, the exporter's notes on source files, or its names for sizes."""
    graph = model.graph
    # Runtimes reuse a buffer for sizes of one name, which a wrong input might not give them.
    del graph.value_info[:]
    del graph.metadata_props[:]
    for each in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        del each.metadata_props[:]
    for each in graph.input:
        each.type.tensor_type.shape.dim[0].dim_param = f"{each.name}_rows"
    for each in graph.output:
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if size.dim_param:
                size.dim_param = f"{each.name}_{axis or 'rows'}"
    onnxscript.optimizer.remove_unused_nodes(model)
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", _OPSET))
    model.ir_version, model.producer_name, model.producer_version = (
        _IR_VERSION,
        _DOMAIN,
        __version__,
    )
    onnx.checker.check_model(model)
    return model
