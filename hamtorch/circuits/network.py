"""A feed-forward network as a chain of circuits, and that chain in each format."""

import textwrap
from dataclasses import dataclass

import torch

from hamtorch.circuits.circuit import Circuit, OnnxNames, OnnxStep, Table, connection_table
from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import bucketize
from hamtorch.circuits.scores import Scores
from hamtorch.circuits.spiking import SpikingLayer, check_weight_count
from hamtorch.circuits.threshold import ThresholdCircuit
from hamtorch.circuits.verilog_logic import knock_out, read_as_now
from hamtorch.circuits.verilog_sums import MAX_TABLE_BITS, threshold_logic, tied_share
from hamtorch.patterns.levels import Levels

# The registers of the input, of the classes' sums and of their scores.
_FIXED_STAGES = 3
# By chance, under one float32 sum in a million is within rounding of a threshold.
_MAX_TIED_SHARE = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkCircuit(Circuit):
    """Layers of threshold neurons, and then a score for each class.

    Between layers, each level stands for an integer from 0 up, its amount.

    Attributes:
        input: The thresholds on the model's input, and the amount for each interval.
        layers: The hidden layers, by their names in the model.
        scores: The last layer.
        scores_name: Its name.
    """

    input: Levels
    layers: dict[str, ThresholdCircuit]
    scores: Scores
    scores_name: str

    onnx_names = OnnxNames("input", "scores", "label")

    @property
    def latency(self) -> int:
        """The rising edges from an input to its label, in Verilog."""
        return _FIXED_STAGES + len(self.layers) + index_bits(self.output_size)

    def csv_tables(self) -> dict[str, Table]:
        tables = {
            "input_thresholds": {"threshold": self.input.thresholds},
            "input_levels": {"level": self.input.values},
        }
        sizes = torch.tensor([layer.output_size for layer in self.layers.values()], device="cpu")
        tables["layers"] = {"layer": torch.arange(len(sizes), device="cpu"), "neurons": sizes}
        for index, layer in enumerate(self.layers.values()):
            tables |= {f"layer{index}_{name}": table for name, table in layer.csv_tables().items()}
        counters, gain, offset, _ = self.scores
        neurons = {"neuron": torch.arange(len(gain), device="cpu"), "gain": gain, "offset": offset}
        return tables | {
            "output_connections": connection_table(counters.connections),
            "output_neurons": neurons,
        }

    def nir_layers(self) -> list[SpikingLayer]:
        layers = self.layers.values()
        most_levels = max([len(self.input), *(len(layer.outputs) for layer in layers)])
        if most_levels > 2:
            raise ValueError(
                f"a spike carries two levels, and this model has {most_levels}; for NIR, give "
                "each MultilevelThreshold two"
            )
        weight_count = sum(layer.size * layer.output_size for layer in layers)
        weight_count += (self._scored_size + self.output_size) * self.output_size
        check_weight_count(weight_count, "export it to ONNX or Verilog")
        hidden = [spiking for layer in layers for spiking in layer.nir_layers()]
        return hidden + self.scores.nir_layers(self._scored_size)

    def onnx_step(self, graph: Graph, rows: str) -> OnnxStep:
        thresholds, amounts = self.input.thresholds[None], self.input.values
        rows = bucketize(graph, rows, thresholds, self.probe_dtype, amounts, amounts.dtype)
        for layer in self.layers.values():
            rows = layer.onnx_step(graph, rows).state
        scores = self.scores.onnx_scores(graph, rows, self._scored_size, self.state_dtype)
        return OnnxStep(scores, graph("ArgMax", scores, axis=1, keepdims=0))

    def verilog_pipeline(self) -> list[str]:
        """The pipeline from the input `x` to the output `label`, on the clock `clk`."""
        if self.output_size < 2:
            raise ValueError(
                "Verilog gives the index of the largest output, so it needs two; for a yes or no, "
                "train two outputs with cross_entropy"
            )
        if self.scores.counters.connections.weights.is_floating_point():
            raise _needs_integers(self.scores_name, "it is the last")
        width = self.size * index_bits(len(self.input))
        lines = [f"  reg [{width - 1}:0] stage0;", "  always @(posedge clk) stage0 <= x;"]
        for index, (name, layer) in enumerate(self.layers.items()):
            next_width = layer.output_size * index_bits(len(layer.outputs))
            logic = [
                f"  wire [{next_width - 1}:0] next;",
                *_layer_logic(name, layer),
                f"  always @(posedge clk) stage{index + 1} <= next;",
            ]
            lines += ["", f"  reg [{next_width - 1}:0] stage{index + 1};"]
            lines += _scope(f"layer{index}", f"stage{index}", width, logic)
            width = next_width
        logic, score_bits = self.scores.verilog_stages()
        scores = [f"score{index}" for index in range(self.output_size)]
        logic += [*knock_out(scores, score_bits, ">", clocked=True), "  assign label = winner;"]
        return [*lines, "", *_scope("classes", f"stage{len(self.layers)}", width, logic)]

    @property
    def _scored_size(self) -> int:
        """The inputs of the last layer."""
        return next(reversed(self.layers.values())).output_size if self.layers else self.size


def _layer_logic(name: str, layer: ThresholdCircuit) -> list[str]:
    """The layer's step. Truth tables need no integer weights."""
    if layer.bits is not None:
        return layer.verilog_step()
    assert layer.levels is not None
    counters = Counters(layer.links, layer.levels.values.long().tolist())
    input_bits = int(layer.links.counts.max()) * index_bits(len(layer.levels))
    if input_bits > MAX_TABLE_BITS:
        reason = f"a neuron reads {input_bits:,} bits, where a truth table takes {MAX_TABLE_BITS}"
        raise _needs_integers(name, reason)
    cuts = layer.edges + counters.offsets()[:, None]
    if tied_share(counters, cuts) > _MAX_TIED_SHARE:
        raise _needs_integers(name, "its sums fall on its thresholds, where rounding decides")
    return threshold_logic(counters, cuts, index_bits(len(layer.outputs)))


def _needs_integers(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Verilog needs integer sums in the layer {name!r}, as {reason}; give it few-bit weights, "
        "by sparsify(..., bits=4) or its compact(bits=4), and inputs of small integer levels"
    )


def _scope(name: str, register: str, width: int, logic: list[str]) -> list[str]:
    """`logic` in a scope of its own, in which `now` is that `register`."""
    lines = "\n".join([*read_as_now(register, width), *logic])
    return [f"  generate if (1) begin : {name}", textwrap.indent(lines, "  "), "  end endgenerate"]
