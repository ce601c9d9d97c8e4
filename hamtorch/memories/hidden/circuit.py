"""A hidden memory as a winner-take-all circuit, and that circuit in each format."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, HardwareCost, OnnxStep, Table, ports_of
from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_tracing import Value
from hamtorch.circuits.spiking import SpikingLayer, check_weight_count, weight_matrix
from hamtorch.circuits.verilog_logic import (
    bit_range,
    knock_out,
    level_indices,
    literal,
    lookup_function,
    widened,
    wrapped,
)
from hamtorch.circuits.verilog_sums import Sums
from hamtorch.maths.matching import Coding
from hamtorch.maths.row_index import RowIndex
from hamtorch.memories.hidden import onnx
from hamtorch.nn.hidden import HiddenMemory, readout_connections
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.search import Search


@dataclass(frozen=True, eq=False, kw_only=True)
class WinnerTakeAllCircuit(Circuit):
    """Hidden neurons, of which the winner gives its row of `readout`. See `maths/matching.py`.

    That is the pruned search. Only ONNX goes on to the rest of `sparse/search.py`.

    Attributes:
        sources: The positions that each neuron reads, (neurons, fan_in).
        codes: The code that it expects at each.
        coding: How values become codes.
        shortlist: How many of the best neurons are compared with the probe at every position.
        keys: What they are compared by, (neurons, size).
        readout: (neurons, output_size).
        widen: Whether the memory searches past these neurons.
        metric: The measure by which it then finds the nearest pattern, or None.
        fields: The keys' `records.fields_of`, if they are matched as records; or None.
    """

    sources: Tensor
    codes: Tensor
    coding: Coding
    shortlist: int
    keys: Tensor
    readout: Tensor
    widen: bool
    metric: str | None
    fields: Tensor | None

    @property
    def chip_note(self) -> str:
        note = "This export holds the pruned search alone, as in recall(widen=False)."
        if self.metric is not None:
            return f"{note} It leaves out the memory's {self.metric} metric."
        return f"{note} It leaves out the fuller search." if self.widen else note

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
        mismatches = onnx.mismatch_connections(self.sources, self.codes)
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
        readout = Value.table(graph, self.readout, self.state_dtype)
        keys = readout if self.feeds_back else Value.table(graph, self.keys)
        layer = HiddenLayer(self.sources, self.coding.weights(self.codes), keys, self.coding)
        codes = self.coding.encode(keys)
        # A memory's own numbers for its outputs are too large for float64. Without the sum,
        # ONNX Runtime tries to drop the table's cast, which only a loop would read.
        groups = Value.table(graph, RowIndex(self.readout).groups) + 1
        search = Search(layer, codes, groups, self.fields, self.shortlist, self.metric)
        probes = Value.of(graph, rows, self.keys.new_zeros(1, self.size, dtype=self.probe_dtype))
        winner, doubtful = onnx.match(probes, search, self.widen)
        state = cast(Value, readout[winner]).onnx_name(self.state_dtype)
        return OnnxStep(state, winner.onnx_name(), doubtful.onnx_name())

    def verilog_step(self) -> list[str]:
        self._check_two_levels("Verilog")
        mismatches = onnx.mismatch_connections(self.sources, self.codes)
        sums = Sums(Counters(mismatches._replace(weights=mismatches.weights.long()), [0, 1]))
        bits = self._score_bits
        names = [f"wrong{neuron}" for neuron in range(len(self.readout))]
        scores = [
            wrapped(f"wire {bit_range(bits)}{name} = {widened(total, width, bits)};")
            for name, (width, total) in zip(names, map(sums.sum, sums.neurons()), strict=True)
        ]
        levels = self.output_levels
        level_bits = index_bits(len(levels))
        entries = [literal(row, level_bits) for row in level_indices(self.readout, levels)]
        readout = lookup_function("readout", self.output_size * level_bits, entries)
        return [
            "  // Each table counts the mismatches among a few positions.",
            *sums.functions,
            "",
            "  // Each hidden neuron counts the positions of its own that differ from its pattern.",
            *scores,
            "",
            *knock_out(names, bits, "<", clocked=False),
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


def to_circuit(memory: HiddenMemory) -> WinnerTakeAllCircuit:
    """The circuit of `memory`, with its weights rounded to codes."""
    low, gain, top = memory.coding
    fields = memory._search().fields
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
        widen=memory.widen,
        metric=memory.metric,
        fields=None if fields is None else fields.cpu(),
    )


def _entry_table(rows: Tensor, heading: str) -> Table:
    """Every entry of `rows`, whose row is its target and whose column is its source."""
    indices = torch.arange(rows.numel(), device="cpu")
    width = rows.shape[1]
    return {"source": indices % width, "target": indices // width, heading: rows.flatten()}
