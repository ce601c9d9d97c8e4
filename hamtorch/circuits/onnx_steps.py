"""One step of each kind of circuit, as ONNX operators on rows (batch, size)."""

from collections.abc import Callable
from functools import partial, reduce, singledispatch
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.maths.matching import DETAIL_WEIGHT, FLAT_RUN, STEPS_PER_CODE, Coding
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.connections import Connections

_FLOAT32_WHOLE = 2**24
# Gathering costs as much as a dense product of this many weights, and this many a connection.
_GATHER_START, _GATHER_COST = 2**20, 50
# Gathering this many connections at a time keeps the work in the cache.
_BLOCK_CONNECTIONS = 2**11
_MOST_BLOCKS = 256
_BLOCK_KEYS = 8


class Step(NamedTuple):
    """The next state (batch, output size), and the index of the pattern if the step finds one."""

    state: str
    pattern: str | None = None


@singledispatch
def step(circuit: Circuit, graph: Graph, rows: str) -> Step:
    """Add one step on `rows`, which are in the circuit's `probe_dtype`."""
    raise NotImplementedError


def nearest_levels(graph: Graph, rows: str, levels: Levels, dtype: torch.dtype) -> str:
    """Each of `rows` at its nearest level."""
    values = levels.values.double()
    return _staircase(graph, rows, midpoints(values)[None], dtype, values, dtype)


@step.register
def _network_step(network: Network, graph: Graph, rows: str) -> Step:
    narrow = network.reach < _FLOAT32_WHOLE and network.probe_dtype == torch.float32
    dtype, edges = torch.float32 if narrow else torch.float64, network.edges
    if (cuts := network.cuts) is not None:
        # An edge moves only if rounding has put it on the wrong side of a sum.
        low = torch.where(cuts < -network.reach, -torch.inf, cuts * network.grain)
        high = torch.where(cuts < network.reach, (cuts + 1) * network.grain, torch.inf)
        edges = edges.clamp(low, high.nextafter(low))
    inputs, width = graph.cast(rows, dtype), network.size
    if network.pairs is not None:
        both = (graph("Gather", inputs, graph.constant(each), axis=1) for each in network.pairs)
        inputs, width = graph("Mul", *both), network.pairs.shape[1]
    sums = _sums(graph, inputs, width, network.links, dtype)
    return Step(_staircase(graph, sums, edges, dtype, network.outputs, network.state_dtype))


@step.register
def _lookup_step(lookup: Lookup, graph: Graph, rows: str) -> Step:
    if lookup.shortlist == 1:
        winner = graph("ArgMin", _scores(graph, rows, lookup), axis=1, keepdims=0)
    else:
        # Among equals, ArgMin and TopK take the lower index.
        length = graph.constant([lookup.shortlist])
        few = graph.several("TopK", 2, _scores(graph, rows, lookup), length, largest=0)[1]
        winner = _nearest(graph, rows, few, lookup)
    return Step(graph("Gather", graph.constant(lookup.readout, lookup.state_dtype), winner), winner)


def _sums(graph: Graph, rows: str, width: int, links: Connections, dtype: torch.dtype) -> str:
    """Each neuron's sum of weight × input, (batch, neurons)."""
    neurons = len(links.counts)
    if neurons * width <= _GATHER_START + _GATHER_COST * len(links.sources):
        matrix = links.weights.new_zeros(width, neurons, dtype=dtype)
        matrix.index_put_((links.sources.long(), links.targets()), links.weights.to(dtype), True)
        return graph("MatMul", rows, graph.constant(matrix, dtype))
    # Neurons of like fan-in share a block, so that padding them to one length costs little.
    order, columns, parts = links.counts.argsort(stable=True), graph("Transpose", rows), []
    for some in _blocks(order, links.counts[order].clamp_min(1)):
        block = links.of_neurons(some)
        kept = torch.arange(max(1, int(block.counts.max())), device="cpu") < block.counts[:, None]
        sources, weights = (
            each.new_zeros(kept.shape).masked_scatter_(kept, each)
            for each in (block.sources, block.weights)
        )
        inputs = graph("Gather", columns, graph.constant(sources))
        parts.append(graph("MatMul", graph.constant(weights[:, None], dtype), inputs))
    sums = graph("Squeeze", graph("Concat", *parts, axis=0), graph.constant([1]))
    return graph("Transpose", graph("Gather", sums, graph.constant(order.argsort())))


def _blocks(neurons: Tensor, fan_ins: Tensor) -> tuple[Tensor, ...]:
    """`neurons` in runs of about equally many connections."""
    length = max(_BLOCK_CONNECTIONS, int(fan_ins.sum()) // _MOST_BLOCKS)
    return neurons.split((fan_ins.cumsum(0) // length).unique(return_counts=True)[1].tolist())


def _staircase(
    graph: Graph,
    sums: str,
    edges: Tensor,
    dtype: torch.dtype,
    outputs: Tensor,
    output_dtype: torch.dtype,
) -> str:
    """outputs[the number of `edges` (columns or 1, few) below each of `sums`], by bisection."""
    # Rounded down, an edge is passed by the same values of `dtype` as before.
    rounded = edges.to(dtype)
    edges = torch.where(rounded > edges, rounded.nextafter(rounded.new_tensor(-torch.inf)), rounded)
    if len(outputs) == 2 and output_dtype.is_floating_point:
        above = graph("Greater", sums, graph.constant(edges[:, 0], dtype))
        low, high = (graph.constant(each, output_dtype) for each in outputs)
        return graph("Where", above, high, low)
    rounds = edges.shape[1].bit_length()
    padded = torch.nn.functional.pad(edges, (1, 2**rounds - edges.shape[1] - 1), value=torch.inf)
    flat = graph.constant(padded.flatten(), dtype)
    place = first = graph.constant(2**rounds * torch.arange(len(edges), device="cpu"))
    for power in reversed(range(rounds)):
        trial = graph("Add", place, graph.constant(2**power))
        place = graph("Where", graph("Greater", sums, graph("Gather", flat, trial)), trial, place)
    return graph("Gather", graph.constant(outputs, output_dtype), graph("Sub", place, first))


def _scores(graph: Graph, rows: str, lookup: Lookup) -> str:
    """Each hidden neuron's score, (batch, neurons)."""
    coding, (count, fan_in) = lookup.coding, lookup.sources.shape
    dtype = torch.float32 if fan_in * coding.cap < _FLOAT32_WHOLE else torch.float64
    if lookup.levels is not None and coding.top == 1:
        links, middle = lookup.mismatches(), midpoints(lookup.levels.values.double())[None]
        bits = middle.new_tensor([0, 1])
        codes = _staircase(graph, rows, middle, lookup.probe_dtype, bits, dtype)
        sums = _sums(graph, codes, lookup.size, links, dtype)
        return graph("Add", sums, graph.constant(links.bias, dtype))
    wide = _comparing_dtype(lookup)
    low, gain, half = (graph.constant(each, wide) for each in (coding.low, coding.gain, 0.5))
    scaled = graph("Mul", graph("Sub", graph.cast(rows, wide), low), gain)
    codes = graph.cast(graph("Ceil", graph("Sub", scaled, half)), dtype)
    zero, top, cap = (graph.constant(each, dtype) for each in (0, coding.top, coding.cap))
    columns, parts = graph("Transpose", graph("Clip", codes, zero, top)), []
    ones, neurons = graph.constant([1] * fan_in, dtype), torch.arange(count, device="cpu")
    for some in _blocks(neurons, torch.full_like(neurons, fan_in)):
        seen = graph("Gather", columns, graph.constant(lookup.sources[some]))
        gaps = graph("Abs", graph("Sub", seen, graph.constant(lookup.codes[some, :, None], dtype)))
        parts.append(graph("MatMul", ones, graph("Clip", gaps, zero, cap)))
    return graph("Transpose", graph("Concat", *parts, axis=0))


def _nearest(graph: Graph, rows: str, few: str, lookup: Lookup) -> str:
    """Of each probe's `few` neurons, the one whose key is nearest at all positions, (batch,)."""
    dtype, coding = _comparing_dtype(lookup), lookup.coding
    values = graph("Unsqueeze", graph.cast(rows, dtype), graph.constant([1]))
    detail = _detail(graph, values, lookup.size, dtype) if coding.top > 1 else None
    errors_from, keys = _errors(graph, values, coding, dtype), graph.constant(lookup.keys, dtype)
    parts = []
    for first in range(0, lookup.shortlist, _BLOCK_KEYS):
        some = _sliced(graph, few, 1, first, _BLOCK_KEYS)
        errors = errors_from(graph("Gather", keys, some))
        errors = graph.cast(errors if detail is None else graph("Mul", errors, detail), torch.long)
        parts.append(graph("ReduceSum", errors, graph.constant([2]), keepdims=0))
    count = graph.constant(len(lookup.keys))
    ranks = graph("Add", graph("Mul", graph("Concat", *parts, axis=1), count), few)
    return graph("Mod", graph("ReduceMin", ranks, axes=[1], keepdims=0), count)


def _errors(graph: Graph, values: str, coding: Coding, dtype: torch.dtype) -> Callable[[str], str]:
    """A function from keys to their capped distances from `values`, in integer steps."""
    limits = [graph.constant(each, dtype) for each in (0, 2 * STEPS_PER_CODE * coding.cap)]
    gain = graph.constant(STEPS_PER_CODE * coding.gain, dtype)
    if dtype == torch.float64:

        def errors(keys: str) -> str:
            return graph("Ceil", graph("Mul", graph("Abs", graph("Sub", values, keys)), gain))
    else:
        # A value minus a key could round. The whole numbers on either side of the value cannot.
        above, below = (graph(way, graph("Mul", values, gain)) for way in ("Ceil", "Floor"))

        def errors(keys: str) -> str:
            whole = graph("Mul", keys, gain)
            return graph("Max", graph("Sub", above, whole), graph("Sub", whole, below))

    return lambda keys: graph("Clip", errors(keys), *limits)


def _detail(graph: Graph, values: str, size: int, dtype: torch.dtype) -> str:
    """The weight of each of `values` (batch, 1, size): less if it ends a run of equal ones."""
    padding = graph.constant([0, 0, FLAT_RUN - 1, 0, 0, 0]), graph.constant(torch.nan, dtype)
    padded = graph("Pad", values, *padding)
    equal = (
        graph("Equal", values, _sliced(graph, padded, 2, at, size)) for at in range(FLAT_RUN - 1)
    )
    flat = reduce(partial(graph, "And"), equal)
    return graph("Where", flat, graph.constant(1, dtype), graph.constant(DETAIL_WEIGHT, dtype))


def _sliced(graph: Graph, value: str, axis: int, first: int, length: int) -> str:
    return graph(
        "Slice", value, *(graph.constant([each]) for each in (first, first + length, axis))
    )


def _comparing_dtype(lookup: Lookup) -> torch.dtype:
    """float32 if the keys are their own codes, as bytes are; else float64, as the memory uses."""
    low, gain, _ = lookup.coding
    whole = not lookup.keys.is_floating_point() or torch.equal(lookup.keys, lookup.keys.round())
    plain = whole and (low == 0).all() and (gain == 1).all() and lookup.probe_dtype == torch.float32
    return torch.float32 if plain else torch.float64
