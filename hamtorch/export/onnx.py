"""A memory as one ONNX file, for any batch size."""

import json
from pathlib import Path

import torch

from hamtorch.circuits.circuit import Circuit
from hamtorch.circuits.onnx_graph import Graph, Port
from hamtorch.circuits.onnx_steps import nearest_levels, step
from hamtorch.export.folding import circuit_of
from hamtorch.nn.base import Memory
from hamtorch.support.checks import check_integer
from hamtorch.support.files import StrPath, check_writable, write_files

_COUNTS: Port = (torch.long, ["batch"])
_FLAGS: Port = (torch.bool, ["batch"])


def export_onnx(
    memory: Memory, path: StrPath, *, max_steps: int = 50, overwrite: bool = False
) -> Path:
    """Write the synchronous recall of `memory` as one ONNX file. Needs the package `onnx`.

    The input is `probes`, (batch, *shape), and the first output is `state`. A graph with a loop
    also gives `steps` and `converged`, and a hidden memory gives `pattern`. The graph computes in
    float32 wherever that is exact, and otherwise in float64.

    Args:
        memory: Of any kind.
        path: The file to write.
        max_steps: As for `recall`. With 1, the graph is one step and has no loop.
        overwrite: Whether to replace a file that exists.
    """
    graph, max_steps = Graph(), check_integer("max_steps", max_steps, 1, 2**62)
    path, circuit = check_writable(path, overwrite=overwrite), circuit_of(memory)
    dtype = circuit.probe_dtype
    rows = graph("Flatten", graph.input("probes", (dtype, ["batch", *circuit.shape])))
    # This is 0 for a finite probe and NaN for any other, which the staircase would hide.
    poison = graph("ReduceSum", graph("Sub", rows, rows), graph.constant([1]))
    if circuit.rounds_probes and circuit.levels is not None:
        rows = nearest_levels(graph, rows, circuit.levels, dtype)
    if circuit.iterates and max_steps > 1:
        state, steps, converged = _settle(graph, rows, circuit, max_steps)
        more = {"steps": (steps, _COUNTS), "converged": (converged, _FLAGS)}
    else:
        state, pattern = step(circuit, graph, rows)
        more = {} if pattern is None else {"pattern": (pattern, _COUNTS)}
    if circuit.state_dtype.is_floating_point:
        state = graph("Sub", state, graph.cast(poison, circuit.state_dtype))
    state = graph("Reshape", state, graph.constant([-1, *circuit.output_shape]))
    states: Port = (circuit.state_dtype, ["batch", *circuit.output_shape])
    metadata = {} if memory.names is None else {"names": json.dumps(memory.names)}
    write_files({path: graph.file({"state": (state, states), **more}, metadata)})
    return path


def _settle(graph: Graph, rows: str, circuit: Circuit, max_steps: int) -> tuple[str, str, str]:
    """The state, steps and converged of `maths.dynamics.settle`, as a loop."""
    states: Port = (circuit.probe_dtype, ["batch", circuit.size])
    flag: Port = (torch.bool, [])
    body, limit, zero = Graph(graph), graph.constant(max_steps), graph.constant(0)
    turn, _ = body.input("turn", (torch.long, [])), body.input("going", flag)
    earlier, state = body.input("earlier", states), body.input("present", states)
    steps, _ = body.input("changes", _COUNTS), body.input("fixed", _FLAGS)

    def same(first: str, second: str) -> str:
        gap = body("ReduceL1", body("Sub", first, second), axes=[1], keepdims=0)
        return body("Equal", gap, graph.constant(0, circuit.probe_dtype))

    following = step(circuit, body, state).state
    fixed, left = same(following, state), body("Sub", limit, turn)
    # A 2-cycle is finished too, once an even number of steps is left.
    even = body("Equal", body("Mod", left, graph.constant(2)), zero)
    finished = body("Or", fixed, body("And", even, same(following, earlier)))
    busy = body("ReduceSum", body.cast(body("Not", finished), torch.long), keepdims=0)
    carried = {
        "still_going": (body("Greater", busy, zero), flag),
        "next_earlier": (state, states),
        "next_present": (following, states),
        "next_changes": (body("Add", steps, body.cast(body("Not", fixed), torch.long)), _COUNTS),
        "next_fixed": (fixed, _FLAGS),
    }
    none = graph("Expand", zero, graph("Shape", rows, end=1))
    starts = graph.constant(True, torch.bool), rows, rows, none, graph.cast(none, torch.bool)
    # One turn more than the steps tests whether the last state is a fixed point.
    turns = graph.constant(max_steps + 1)
    end, _, steps, fixed = graph.several("Loop", 4, turns, *starts, body=body.finished(carried))
    return end, graph("Where", fixed, steps, limit), fixed
