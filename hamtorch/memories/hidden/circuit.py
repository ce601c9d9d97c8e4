"""A hidden memory as a winner-take-all circuit, and that circuit in each format."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, HardwareCost, OnnxStep, Table, ports_of
from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import FLOAT32_INTEGERS, bucketize, neuron_blocks, weighted_sums
from hamtorch.circuits.spiking import SpikingLayer, check_weight_count, weight_matrix
from hamtorch.circuits.verilog_logic import (
    bit_range,
    input_wires,
    level_indices,
    literal,
    lookup_function,
    sum_expressions,
    wrapped,
)
from hamtorch.maths.matching import DETAIL_WEIGHT, FLAT_RUN, STEPS_PER_CODE, Coding
from hamtorch.nn.hidden import HiddenMemory, readout_connections
from hamtorch.patterns.levels import midpoints
from hamtorch.sparse.connections import Connections

# ONNX compares this many shortlisted keys at a time, which bounds its (batch, keys, size) values.
_BLOCK_KEYS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class WinnerTakeAllCircuit(Circuit):
    """Hidden neurons, of which the winner gives its row of `readout`. See `maths/matching.py`.

    Attributes:
        sources: The positions that each neuron reads, (neurons, fan_in).
        codes: The code that it expects at each.
        coding: How values become codes.
        shortlist: How many of the best neurons are compared with the probe at every position.
        keys: What they are compared by, (neurons, size).
        readout: (neurons, output_size).
    """

    sources: Tensor
    codes: Tensor
    coding: Coding
    shortlist: int
    keys: Tensor
    readout: Tensor

    @property
    def output_levels(self) -> Tensor:
        if self.feeds_back and self.levels is not None:
            return self.levels.values
        return self.readout.unique()

    def csv_tables(self) -> dict[str, Table]:
        coding = self.coding
        rule = {"top": coding.top, "cap": coding.cap, "shortlist": self.shortlist}
        commonest = self.readout.mode(0).values
        neurons, outputs = (self.readout != commonest).nonzero(as_tuple=True)
        values = self.readout[neurons, outputs]
        tables = {
            "connections": _entry_table(self.codes, "code") | {"source": self.sources.flatten()},
            "inputs": {
                "input": torch.arange(self.size, device="cpu"),
                "low": coding.low.expand(self.size),
                "gain": coding.gain.expand(self.size),
            },
            "rule": {name: torch.tensor([value], device="cpu") for name, value in rule.items()},
            "outputs": {"output": torch.arange(self.output_size, device="cpu"), "usual": commonest},
            "readout": {"source": neurons, "target": outputs, "value": values},
        }
        if self._needs_keys:
            tables["keys"] = _entry_table(self.keys, "value")
        return tables

    def nir_layers(self) -> list[SpikingLayer]:
        """A round robin: a neuron judges each pair of patterns, and the winner beats all others."""
        self._check_two_levels("NIR")
        count = len(self.readout)
        pairs = math.comb(count, 2)
        advice = "store fewer patterns, or export it to Verilog"
        check_weight_count(pairs * (self.size + count), advice)
        mismatches = self._mismatch_connections()
        weight = weight_matrix(mismatches, self.size)
        if count == 1:
            layers = [SpikingLayer(0 * weight, weight.new_full((1,), -0.5))]
        else:
            # A judge spikes if its second pattern has fewer mismatches, so the first wins a tie.
            first, second = torch.triu_indices(count, count, 1, device="cpu")
            margins = mismatches.bias[second] - mismatches.bias[first] + 0.5
            judges = SpikingLayer(weight[first] - weight[second], margins)
            # Pattern i wins if its i judges against earlier patterns spike, and no other does.
            votes = weight.new_zeros(count, pairs)
            judge_indices = torch.arange(pairs, device="cpu")
            votes[first, judge_indices] = -1
            votes[second, judge_indices] = 1
            layers = [judges, SpikingLayer(votes, torch.arange(count, device="cpu") - 0.5)]
        levels = self.output_levels
        if len(levels) == 2:
            is_upper = (self.readout == levels[1]).T.contiguous()
            layers.append(SpikingLayer(is_upper, weight.new_full((self.output_size,), 0.5)))
        return layers

    def onnx_step(self, graph: Graph, rows: str) -> OnnxStep:
        # Among equals, ArgMin and TopK take the lower index.
        if self.shortlist == 1:
            winner = graph("ArgMin", self._onnx_scores(graph, rows), axis=1, keepdims=0)
        else:
            length = graph.constant([self.shortlist])
            _, candidates = graph.node("TopK", 2, self._onnx_scores(graph, rows), length, largest=0)
            winner = self._onnx_nearest(graph, rows, candidates)
        state = graph("Gather", graph.constant(self.readout, self.state_dtype), winner)
        return OnnxStep(state, winner)

    def verilog_step(self) -> list[str]:
        self._check_two_levels("Verilog")
        count = len(self.readout)
        counters = Counters(self._mismatch_connections(), [0, 1])
        scores = [
            wrapped(f"wire {bit_range(width)}wrong{neuron} = {expression};")
            for neuron, (width, expression) in enumerate(sum_expressions(counters))
        ]
        levels = self.output_levels
        level_bits = index_bits(len(levels))
        entries = [literal(row, level_bits) for row in level_indices(self.readout, levels)]
        readout = lookup_function(
            "readout", index_bits(count), self.output_size * level_bits, entries
        )
        return [
            *input_wires(counters, torch.ones(count, dtype=torch.bool, device="cpu")),
            "",
            "  // Each hidden neuron counts the positions of its own that differ from its pattern.",
            *scores,
            "",
            *_argmin_tree(count, self._score_bits),
            "",
            "  // The winner's readout.",
            *readout,
            "  assign next = readout(winner);",
        ]

    def hardware_cost(self) -> HardwareCost:
        count, fan_in = self.sources.shape
        weight_bits = self.coding.top.bit_length()
        bits_by_part = {
            "weights": count * fan_in * weight_bits,
            "addresses": count * fan_in * index_bits(self.size),
            "readout": self._readout_bits(),
        }
        if self._needs_keys:
            key_bits = (
                8 * self.keys.itemsize if self.levels is None else index_bits(len(self.levels))
            )
            bits_by_part["keys"] = self.keys.numel() * key_bits
        return HardwareCost(
            fan_ins=torch.full((count,), fan_in, device="cpu"),
            positions_read=self.sources.flatten(),
            symmetric=None,
            weight_bits=weight_bits,
            accumulator_bits=self._score_bits,
            bits_by_part=bits_by_part,
        )

    @property
    def _needs_keys(self) -> bool:
        """Whether the shortlist is checked against keys that the readout does not hold."""
        return self.shortlist > 1 and not self.feeds_back

    @property
    def _score_bits(self) -> int:
        return (self.sources.shape[1] * self.coding.cap).bit_length()

    def _readout_bits(self) -> int:
        """The bits of every value or, if fewer, of the commonest values and the exceptions."""
        if self.readout.is_floating_point() and self.levels is None and self.feeds_back:
            value_bits = 8 * self.readout.itemsize
        else:
            value_bits = index_bits(len(self.output_levels))
        exception_bits = index_bits(self.output_size) + value_bits
        sparse = self.output_size * value_bits + readout_connections(self.readout) * exception_bits
        return min(sparse, self.readout.numel() * value_bits)

    def _check_two_levels(self, form: str) -> None:
        """Raise unless the winner is simply the neuron with the fewest mismatches."""
        if self.coding.top != 1:
            has = "continuous values" if self.levels is None else f"{len(self.levels)} levels"
            raise ValueError(
                f"{form} takes a hidden memory of two levels, and this one has {has}; store it "
                "with levels=2, or export it to ONNX"
            )
        if self.shortlist != 1:
            raise ValueError(f"{form} needs memory.shortlist to be 1, got {self.shortlist}")

    def _mismatch_connections(self) -> Connections:
        """For two levels: weights of ±1 whose sum over codes, plus the bias, is each score."""
        codes = self.codes.long()
        mask = torch.ones_like(codes, dtype=torch.bool)
        return Connections.from_rows(1 - 2 * codes, mask, bias=codes.sum(1), columns=self.sources)

    def _onnx_scores(self, graph: Graph, rows: str) -> str:
        """`maths.matching.scores`: each hidden neuron's, (batch, neurons)."""
        coding = self.coding
        count, fan_in = self.sources.shape
        dtype = torch.float32 if fan_in * coding.cap < FLOAT32_INTEGERS else torch.float64
        if self.levels is not None and coding.top == 1:
            mismatches = self._mismatch_connections()
            middle = midpoints(self.levels.values.double())[None]
            bits = bucketize(
                graph, rows, middle, self.probe_dtype, middle.new_tensor([0, 1]), dtype
            )
            sums = weighted_sums(graph, bits, self.size, mismatches, dtype)
            return graph("Add", sums, graph.constant(mismatches.bias, dtype))

        value_dtype = self._onnx_value_dtype()
        low = graph.constant(coding.low, value_dtype)
        gain = graph.constant(coding.gain, value_dtype)
        half = graph.constant(0.5, value_dtype)
        scaled = graph("Mul", graph("Sub", graph.cast(rows, value_dtype), low), gain)
        codes = graph.cast(graph("Ceil", graph("Sub", scaled, half)), dtype)
        zero = graph.constant(0, dtype)
        top = graph.constant(coding.top, dtype)
        cap = graph.constant(coding.cap, dtype)
        columns = graph("Transpose", graph("Clip", codes, zero, top))

        ones = graph.constant([1] * fan_in, dtype)
        neurons = torch.arange(count, device="cpu")
        block_scores = []
        for block in neuron_blocks(neurons, torch.full_like(neurons, fan_in)):
            inputs = graph("Gather", columns, graph.constant(self.sources[block]))
            expected = graph.constant(self.codes[block, :, None], dtype)
            gaps = graph("Abs", graph("Sub", inputs, expected))
            block_scores.append(graph("MatMul", ones, graph("Clip", gaps, zero, cap)))
        return graph("Transpose", graph("Concat", *block_scores, axis=0))

    def _onnx_nearest(self, graph: Graph, rows: str, candidates: str) -> str:
        """`maths.matching.nearest`: the winner (batch,) among `candidates` (batch, shortlist)."""
        dtype = self._onnx_value_dtype()
        values = graph("Unsqueeze", graph.cast(rows, dtype), graph.constant([1]))
        weights = None
        if self.coding.top > 1:
            weights = _onnx_position_weights(graph, values, self.size, dtype)
        errors_from = _onnx_error_function(graph, values, self.coding, dtype)
        keys = graph.constant(self.keys, dtype)
        block_sums = []
        for start in range(0, self.shortlist, _BLOCK_KEYS):
            block = graph.slice(candidates, 1, start, _BLOCK_KEYS)
            errors = errors_from(graph("Gather", keys, block))
            if weights is not None:
                errors = graph("Mul", errors, weights)
            errors = graph.cast(errors, torch.long)
            block_sums.append(graph("ReduceSum", errors, graph.constant([2]), keepdims=0))
        # One number holds the sum and the neuron, so that a tie goes to the lower index.
        count = graph.constant(len(self.keys))
        ranks = graph("Add", graph("Mul", graph("Concat", *block_sums, axis=1), count), candidates)
        return graph("Mod", graph("ReduceMin", ranks, axes=[1], keepdims=0), count)

    def _onnx_value_dtype(self) -> torch.dtype:
        """float32 if the keys are their own codes, as bytes are; else float64, as in the memory."""
        integer_keys = not self.keys.is_floating_point() or torch.equal(
            self.keys, self.keys.round()
        )
        if integer_keys and self.coding.is_identity and self.probe_dtype == torch.float32:
            return torch.float32
        return torch.float64


def to_circuit(memory: HiddenMemory) -> WinnerTakeAllCircuit:
    """The circuit of `memory`, with its weights rounded to codes."""
    low, gain, top = memory.coding
    readout = memory.outputs.cpu().reshape(memory.count, -1)
    return WinnerTakeAllCircuit(
        **ports_of(memory, readout),
        iterates=False,
        sources=memory.sources.cpu().long(),
        codes=memory.codes.cpu(),
        coding=Coding(low.cpu().double(), gain.cpu().double(), top),
        shortlist=memory.shortlist,
        keys=memory.patterns.cpu().flatten(1),
        readout=readout,
    )


def _entry_table(rows: Tensor, heading: str) -> Table:
    """Every entry of `rows`, whose row is its target and whose column is its source."""
    indices = torch.arange(rows.numel(), device="cpu")
    width = rows.shape[1]
    return {"source": indices % width, "target": indices // width, heading: rows.flatten()}


def _argmin_tree(count: int, score_bits: int) -> list[str]:
    """Verilog for a tree of comparators, which drives `winner` from the wires wrong<i>."""
    bits = index_bits(count)
    # The expressions for the score and the index of each neuron that is still in.
    remaining = [(f"wrong{neuron}", f"{bits}'d{neuron}") for neuron in range(count)]
    lines = [
        "  // A knock-out among them. The fewest wrong wins, and a tie goes to the lower index."
    ]
    node = 0
    while len(remaining) > 1:
        winners = []
        for left, right in zip(remaining[::2], remaining[1::2], strict=False):
            left_score, left_index = left
            right_score, right_index = right
            upset = f"upset{node}"
            score = f"{upset} ? {right_score} : {left_score}"
            index = f"{upset} ? {right_index} : {left_index}"
            lines += [
                f"  wire {upset} = {right_score} < {left_score};",
                f"  wire {bit_range(score_bits)}least{node} = {score};",
                f"  wire {bit_range(bits)}best{node} = {index};",
            ]
            winners.append((f"least{node}", f"best{node}"))
            node += 1
        remaining = winners + remaining[2 * len(winners) :]
    _, winner = remaining[0]
    return [*lines, f"  wire {bit_range(bits)}winner = {winner};"]


def _onnx_error_function(
    graph: Graph, values: str, coding: Coding, dtype: torch.dtype
) -> Callable[[str], str]:
    """A function from keys to their capped errors from `values`, in `STEPS_PER_CODE` to a code."""
    zero = graph.constant(0, dtype)
    cap = graph.constant(2 * STEPS_PER_CODE * coding.cap, dtype)
    gain = graph.constant(STEPS_PER_CODE * coding.gain, dtype)
    if dtype == torch.float64:

        def errors(keys: str) -> str:
            return graph("Ceil", graph("Mul", graph("Abs", graph("Sub", values, keys)), gain))
    else:
        # A value minus a key could round. The integers on either side of the value cannot.
        above = graph("Ceil", graph("Mul", values, gain))
        below = graph("Floor", graph("Mul", values, gain))

        def errors(keys: str) -> str:
            steps = graph("Mul", keys, gain)
            return graph("Max", graph("Sub", above, steps), graph("Sub", steps, below))

    return lambda keys: graph("Clip", errors(keys), zero, cap)


def _onnx_position_weights(graph: Graph, values: str, size: int, dtype: torch.dtype) -> str:
    """The weight of each of `values` (batch, 1, size): less if it ends a run of equal ones."""
    pads = graph.constant([0, 0, FLAT_RUN - 1, 0, 0, 0])
    padded = graph("Pad", values, pads, graph.constant(torch.nan, dtype))
    is_flat = graph("Equal", values, graph.slice(padded, 2, 0, size))
    for offset in range(1, FLAT_RUN - 1):
        is_flat = graph(
            "And", is_flat, graph("Equal", values, graph.slice(padded, 2, offset, size))
        )
    return graph("Where", is_flat, graph.constant(1, dtype), graph.constant(DETAIL_WEIGHT, dtype))
