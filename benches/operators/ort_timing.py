"""Times ONNX Runtime's kernels alone.

The graph is optimised in full, and its answer checked. Then the nodes that change layouts are dropped, and the rest
repeat many times in one graph. The time of as many nodes that do nothing is taken off, and with it go Python's call
and the executor's own work.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort
import ort_graphs
from method import COLD_BYTES, SECONDS, median_seconds
from onnx import NodeProto, helper, numpy_helper
from ort_graphs import Graph, node
from problems import Array, Problem, aligned

OPSETS = {"": 23, ort_graphs.CONTRIB: 1, "com.microsoft.nchwc": 1}
RUN_SECONDS, MOST_REPEATS = 500e-6, 128


class Session:
    """With every input bound, and every output that shares an input's memory."""

    def __init__(self, graph: Graph, outputs: list[str], threads: int, optimised: Path | None = None) -> None:
        types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in graph.inputs.items()}
        used = {name for step in graph.nodes for name in step.input}
        definition = helper.make_graph(
            graph.nodes,
            "case",
            [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in graph.inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in (*outputs, *graph.shared)],
            [numpy_helper.from_array(array, name) for name, array in graph.constants.items() if name in used],
        )
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        model = helper.make_model(definition, opset_imports=opsets, ir_version=11)
        settings = ort.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        if optimised:
            settings.optimized_model_filepath = str(optimised)
        else:  # keeps the repeats; packing stays on
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = ort.InferenceSession(model.SerializeToString(), settings)
        self.binding = self.session.io_binding()
        self.values = {name: ort.OrtValue.ortvalue_from_numpy(aligned(array)) for name, array in graph.inputs.items()}
        for name, value in self.values.items():
            self.binding.bind_ortvalue_input(name, value)
        for name in outputs:
            self.binding.bind_output(name)
        for name, source in graph.shared.items():
            self.binding.bind_ortvalue_output(name, self.values[source])

    def run(self) -> None:
        self.session.run_with_iobinding(self.binding)

    def answer(self) -> Array:
        self.run()
        return np.array(self.binding.get_outputs()[0].numpy())


def optimise(graph: Graph, threads: int) -> tuple[Graph, Array]:
    """The graph that ONNX Runtime would run, and its answer."""
    with TemporaryDirectory() as folder:
        answer = Session(graph, ["y"], threads, Path(folder, "optimised.onnx")).answer()
        saved = onnx.load(Path(folder, "optimised.onnx")).graph
    constants = {constant.name: numpy_helper.to_array(constant) for constant in saved.initializer}
    return Graph(list(saved.node), graph.inputs, constants, graph.shared), answer


def without_reorders(graph: Graph) -> Graph:
    nodes, inputs = list(graph.nodes), graph.inputs
    if len(nodes) > 1 and nodes[0].op_type in ("ReorderInput", "Transpose"):
        (reordered,) = nodes[0].output
        inputs = {reordered: Session(Graph([nodes.pop(0)], inputs), [reordered], 1).answer()}
    if len(nodes) > 1 and nodes[-1].op_type in ("ReorderOutput", "Transpose"):
        nodes.pop()
    return Graph(nodes, inputs, graph.constants, graph.shared)


def repeated(graph: Graph, repeats: int, own_inputs: list[str], chained: bool) -> Graph:
    """Each repeat has a copy of `own_inputs`. A chain feeds each the last one's answer, which it may overwrite."""
    whole = Graph([], {name: array for name, array in graph.inputs.items() if name not in own_inputs}, graph.constants)
    own = [*own_inputs, *(name for step in graph.nodes for name in step.output)]
    for index in range(repeats):
        names = {name: f"{name}#{index}" for name in own} | ({"x": f"y#{index - 1}"} if chained and index else {})
        whole.inputs |= {names[name]: graph.inputs[name] for name in own_inputs}
        whole.shared |= {names[name]: names.get(source, source) for name, source in graph.shared.items()}
        for step in graph.nodes:
            whole.nodes.append(copy := NodeProto(op_type=step.op_type, domain=step.domain, attribute=step.attribute))
            copy.input.extend(names.get(name, name) for name in step.input)
            copy.output.extend(names[name] for name in step.output)
        if not chained or index == repeats - 1:  # memory is used again only after something has read it
            whole.nodes.append(node("Shape", whole.nodes[-1].output[0], "end" if index == repeats - 1 else f"s{index}"))
    return whole


def seconds_for(graph: Graph, repeats: int, problem: Problem, threads: int, total: float = SECONDS) -> float:
    whole = repeated(graph, repeats, ["k", "v"] if problem.case["cold"] else [], bool(problem.case["inplace"]))
    nothing = Graph([node("Shape", "x", f"y{index}") for index in range(len(whole.nodes))], {"x": np.zeros(1)})
    overhead = median_seconds(Session(nothing, ["y0"], 1).run, 0.002)
    return max(median_seconds(Session(whole, ["end"], threads).run, total) - overhead, 1e-9) / repeats


def measure(variant: str, problem: Problem, threads: int) -> tuple[float, float] | None:
    """As libraries.measure."""
    given = ort_graphs.graph(problem, variant)
    if not given or "bf16" in (problem.case.options.get("type"), problem.output_type):  # its Python API lacks bf16
        return None
    graph, answer = optimise(given, threads)
    graph = without_reorders(graph)
    if problem.case["cold"]:
        repeats = -(-COLD_BYTES // (graph.inputs["k"].nbytes + graph.inputs["v"].nbytes))
    else:
        repeats = int(np.clip(RUN_SECONDS / seconds_for(graph, 1, problem, threads, 0.002), 1, MOST_REPEATS))
        repeats = MOST_REPEATS if problem.case["inplace"] else repeats
    error = problem.error(given.unfold(answer).reshape(problem.wanted.shape))
    return seconds_for(graph, repeats, problem, threads), error
