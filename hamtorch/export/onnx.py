"""A memory or a network as one ONNX file, for any batch size."""

import json
from pathlib import Path

import torch
from torch import nn

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.onnx_graph import Graph, Port
from hamtorch.circuits.onnx_steps import nearest_levels
from hamtorch.export.folding import circuit_of
from hamtorch.export.writing import optional_package
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath, check_writable, write_files

_INTEGERS: Port = (torch.long, ["batch"])
_FLAGS: Port = (torch.bool, ["batch"])
_FLAG: Port = (torch.bool, [])


def export_onnx(
    memory: nn.Module, path: StrPath, *, max_steps: int = 50, overwrite: bool = False
) -> Path:
    """Write a memory's synchronous recall, or a network, as one ONNX file. Needs `onnx`.

    A memory's input is `probes`, and the first output is `state`. An associative memory's loop also
    gives `steps` and `converged`. A hidden memory gives `pattern` and `doubtful`, by its whole
    rule: the fuller search, records or its `metric`; or the pruned search, if its `widen` is False.

    A network's input is `input`, which holds the model's own values. It gives the model's outputs
    as `scores`, and the index of the largest as `label`.

    Args:
        memory: An associative or a hidden memory; or a network, as for `export_verilog`.
        path: The file to write.
        max_steps: As for `recall`. With 1, an associative memory's graph has no loop.
        overwrite: Whether to replace a file that exists.

    Returns:
        The path of the file.

    Shape:
        `probes`: (batch, *shape). `state`: (batch, *output_shape). `input` and `scores`: (batch,
        features). The other outputs: (batch,).

    Raises:
        ValueError: If it has no form in ONNX, or needs more than 2 GB there.
        FileExistsError: If the file exists, and `overwrite` is False.
        ModuleNotFoundError: If `onnx` is not installed.

    Example:
        >>> import tempfile
        >>> import hamtorch as ham
        >>> import onnx
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, -1]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model = onnx.load(ham.export_onnx(memory, f"{folder}/memory.onnx"))
        >>> [output.name for output in model.graph.output]
        ['state', 'steps', 'converged']
    """
    graph = Graph(optional_package("onnx"))
    max_steps = check_integer("max_steps", max_steps, 1, 2**62)
    path = check_writable(path, overwrite=overwrite)
    circuit = circuit_of(memory)

    names = circuit.onnx_names
    probes = graph.input(names.probes, (circuit.probe_dtype, ["batch", *circuit.shape]))
    rows = graph("Flatten", probes)
    # This is 0 for a finite probe and NaN for any other, which the thresholds would hide.
    zero_or_nan = graph("ReduceSum", graph("Sub", rows, rows), graph.constant([1]))
    if circuit.rounds_probes and circuit.levels is not None:
        rows = nearest_levels(graph, rows, circuit.levels, circuit.probe_dtype)
    if circuit.iterates and max_steps > 1:
        state, steps, converged = _settle(graph, rows, circuit, max_steps)
        other_outputs = {"steps": (steps, _INTEGERS), "converged": (converged, _FLAGS)}
    else:
        state, pattern, doubtful = circuit.onnx_step(graph, rows)
        other_outputs = {} if pattern is None else {names.pattern: (pattern, _INTEGERS)}
        if doubtful is not None:
            is_finite = graph("Equal", zero_or_nan, graph.constant(0, circuit.probe_dtype))
            not_finite = graph("Reshape", graph("Not", is_finite), graph.constant([-1]))
            other_outputs["doubtful"] = graph("Or", doubtful, not_finite), _FLAGS
    if circuit.state_dtype.is_floating_point:
        state = graph("Sub", state, graph.cast(zero_or_nan, circuit.state_dtype))
    state = graph("Reshape", state, graph.constant([-1, *circuit.output_shape]))

    state_port: Port = (circuit.state_dtype, ["batch", *circuit.output_shape])
    pattern_names = getattr(memory, "names", None)
    metadata = {} if pattern_names is None else {"names": json.dumps(pattern_names)}
    outputs = {names.state: (state, state_port), **other_outputs}
    write_files({path: graph.to_bytes(outputs, metadata)})
    return path


def _settle(graph: Graph, rows: str, circuit: Circuit, max_steps: int) -> tuple[str, str, str]:
    """The state, steps and converged of `maths.dynamics.settle`, as a loop."""
    states: Port = (circuit.probe_dtype, ["batch", circuit.size])
    limit = graph.constant(max_steps)
    zero = graph.constant(0)

    # A loop's body takes its iteration and its condition, and then the values that it carries.
    body = graph.loop_body()
    iteration = body.input("turn", (torch.long, []))
    body.input("going", _FLAG)
    previous = body.input("earlier", states)
    state = body.input("present", states)
    steps = body.input("changes", _INTEGERS)
    body.input("fixed", _FLAGS)

    def rows_equal(first: str, second: str) -> str:
        gaps = body("Abs", body("Sub", first, second))
        distance = body("ReduceSum", gaps, graph.constant([1]), keepdims=0)
        return body("Equal", distance, graph.constant(0, circuit.probe_dtype))

    next_state = circuit.onnx_step(body, state).state
    is_fixed = rows_equal(next_state, state)
    # A 2-cycle is finished too, once an even number of steps is left.
    steps_left = body("Sub", limit, iteration)
    is_even = body("Equal", body("Mod", steps_left, graph.constant(2)), zero)
    is_finished = body("Or", is_fixed, body("And", is_even, rows_equal(next_state, previous)))
    unfinished = body("ReduceSum", body.cast(body("Not", is_finished), torch.float32), keepdims=0)
    condition = body("Greater", unfinished, graph.constant(0, torch.float32))
    next_steps = body("Add", steps, body.cast(body("Not", is_fixed), torch.long))
    body_outputs = {
        "still_going": (condition, _FLAG),
        "next_earlier": (state, states),
        "next_present": (next_state, states),
        "next_changes": (next_steps, _INTEGERS),
        "next_fixed": (is_fixed, _FLAGS),
    }

    no_steps = graph("Expand", zero, graph("Shape", rows, end=1))
    true = graph.constant(True, torch.bool)
    initial = [rows, rows, no_steps, graph.cast(no_steps, torch.bool)]
    # One iteration more than the steps tests whether the last state is a fixed point.
    iterations = graph.constant(max_steps + 1)
    end, _, steps, converged = graph.node(
        "Loop", len(initial), iterations, true, *initial, body=body.to_proto(body_outputs)
    )
    return end, graph("Where", converged, steps, limit), converged
