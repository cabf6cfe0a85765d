"""ONNX's own conformance cases, for each operator that millstone serves."""

import warnings

import node_layers
import node_routines
import numpy as np
from cases import Array, Suite
from node import Node, Unsupported
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

OPERATORS = node_routines.OPERATORS | node_layers.OPERATORS
# Their other outputs are statistics, indices, scores or copies of the cache, which millstone does not make.
FIRST_OUTPUT_ONLY = ("LayerNormalization", "MaxPool", "Attention")


def array(value: object) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def add_all(suite: Suite) -> None:
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        tests = load_model_tests(kind="node")
    found: dict[str, list[dict[str, object]]] = {operator: [] for operator in OPERATORS}
    for test in tests:
        assert test.model and test.data_sets
        step, *more = test.model.graph.node
        if more or step.op_type not in OPERATORS or "_expanded" in test.name:  # those spell out other operators
            continue
        ((inputs, outputs),) = test.data_sets
        values = {declared.name: array(value) for declared, value in zip(test.model.graph.input, inputs, strict=True)}
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in step.attribute}
        placed = {index: values[name] for index, name in enumerate(step.input) if name}
        node = Node(step.op_type, attributes, placed, list(map(array, outputs)), test.rtol, test.atol)
        case: dict[str, object] = {"name": test.name, "partial": step.op_type in FIRST_OUTPUT_ONLY and len(outputs) > 1}
        try:
            case["checks"] = {"Ok": OPERATORS[step.op_type](node)}
        except Unsupported as reason:
            case["checks"] = {"Err": str(reason)}
        found[step.op_type].append(case)
    suite.operators += [{"name": operator, "cases": cases} for operator, cases in found.items()]
