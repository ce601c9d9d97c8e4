"""The parts of a step that circuits share, as ONNX operators on rows (batch, size)."""

import torch
from torch import Tensor

from hamtorch.circuits.onnx_graph import Graph
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.connections import Connections, padded_rows

# float32 holds every integer below this.
FLOAT32_INTEGERS = 2**24
# Gathering costs as much as a dense product of _GATHER_OVERHEAD weights, and _GATHER_COST more for
# each connection.
_GATHER_OVERHEAD = 2**20
_GATHER_COST = 50
# Gathering this many connections at a time keeps the work in the cache.
_BLOCK_CONNECTIONS = 2**11
# Each block adds nodes, so a large network gets larger blocks, and about this many of them.
_MAX_BLOCKS = 256


def weighted_sums(
    graph: Graph, rows: str, width: int, connections: Connections, dtype: torch.dtype
) -> str:
    """Each neuron's sum of weight × input, (batch, neurons), for `rows` (batch, width)."""
    neurons = len(connections.counts)
    if neurons * width <= _GATHER_OVERHEAD + _GATHER_COST * len(connections.sources):
        matrix = connections.weights.new_zeros(width, neurons, dtype=dtype)
        entries = connections.sources.long(), connections.targets()
        matrix.index_put_(entries, connections.weights.to(dtype), accumulate=True)
        return graph("MatMul", rows, graph.constant(matrix, dtype))

    # Neurons of like fan-in share a block, so that padding them to one length costs little.
    order = connections.counts.argsort(stable=True)
    columns = graph("Transpose", rows)
    block_sums = []
    for block_neurons in neuron_blocks(order, connections.counts[order].clamp_min(1)):
        block = connections.of_neurons(block_neurons)
        sources, _ = padded_rows(block, block.sources)
        weights, _ = padded_rows(block, block.weights)
        inputs = graph("Gather", columns, graph.constant(sources))
        block_sums.append(graph("MatMul", graph.constant(weights[:, None], dtype), inputs))
    sums = graph("Squeeze", graph("Concat", *block_sums, axis=0), graph.constant([1]))
    return graph("Transpose", graph("Gather", sums, graph.constant(order.argsort())))


def neuron_blocks(neurons: Tensor, fan_ins: Tensor) -> tuple[Tensor, ...]:
    """`neurons` in runs of about equally many connections."""
    block_connections = max(_BLOCK_CONNECTIONS, int(fan_ins.sum()) // _MAX_BLOCKS)
    _, lengths = (fan_ins.cumsum(0) // block_connections).unique(return_counts=True)
    return neurons.split(lengths.tolist())


def bucketize(
    graph: Graph,
    values: str,
    thresholds: Tensor,
    dtype: torch.dtype,
    outputs: Tensor,
    output_dtype: torch.dtype,
) -> str:
    """outputs[the number of `thresholds` below each of `values`], by binary search.

    Shape:
        `values`: (batch, columns), in `dtype`. `thresholds`: (columns or 1, len(outputs) - 1).
        Output: (batch, columns), in `output_dtype`.
    """
    # Rounded down, a threshold is passed by the same values of `dtype` as before.
    rounded = thresholds.to(dtype)
    next_lower = rounded.nextafter(rounded.new_tensor(-torch.inf))
    thresholds = torch.where(rounded > thresholds, next_lower, rounded)
    if len(outputs) == 2 and output_dtype.is_floating_point:
        above = graph("Greater", values, graph.constant(thresholds[:, 0], dtype))
        low = graph.constant(outputs[0], output_dtype)
        high = graph.constant(outputs[1], output_dtype)
        return graph("Where", above, high, low)

    # Each column's thresholds start at entry 1 of a row whose length is a power of two.
    columns, count = thresholds.shape
    rounds = count.bit_length()
    padded = torch.nn.functional.pad(thresholds, (1, 2**rounds - count - 1), value=torch.inf)
    table = graph.constant(padded.flatten(), dtype)
    row_starts = graph.constant(2**rounds * torch.arange(columns, device="cpu"))
    index = row_starts
    for power in reversed(range(rounds)):
        trial = graph("Add", index, graph.constant(2**power))
        index = graph(
            "Where", graph("Greater", values, graph("Gather", table, trial)), trial, index
        )
    return graph("Gather", graph.constant(outputs, output_dtype), graph("Sub", index, row_starts))


def nearest_levels(graph: Graph, rows: str, levels: Levels, dtype: torch.dtype) -> str:
    """Each value of `rows` at its nearest level."""
    values = levels.values.double()
    return bucketize(graph, rows, midpoints(values)[None], dtype, values, dtype)
