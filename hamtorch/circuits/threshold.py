"""A layer of threshold neurons, of a memory or of a network, in each format."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, HardwareCost, OnnxStep, Table, connection_table
from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import FLOAT32_INTEGERS, bucketize, weighted_sums
from hamtorch.circuits.spiking import SpikingLayer, check_weight_count, weight_matrix
from hamtorch.circuits.verilog_sums import threshold_logic
from hamtorch.sparse.connections import Connections

# float64 holds every integer below this, and the halves between them.
FLOAT64_HALVES = 2**52
_FLOAT64_EPSILON = 2**-52
# Beside one for each connection, this allows for the roundings of folding in a scale and a bias.
_EXTRA_ROUNDINGS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class ThresholdCircuit(Circuit):
    """Neurons that give outputs[the number of their edges below the sum of weight × input].

    Attributes:
        links: The connections. Their scales and biases are already in `edges` and `cuts`.
        bits: The bits of a weight, or None if the weights are floating-point.
        pairs: For a quadratic layer, the two positions whose product is each input, (2, inputs).
        outputs: The neurons' levels, in float64.
        edges: Each neuron's thresholds on its sum, (neurons, len(outputs) - 1), in float64.
        unit: A power of two of which every sum over levels is a multiple.
        max_units: The most units that such a sum can hold; infinite if probes have no levels.
        cuts: The edges as integers: the most units in a sum that does not pass each. They come
            from the memory's own arithmetic, so ties fall as they do there. None if float64
            cannot count the units.
    """

    links: Connections
    bits: int | None
    pairs: Tensor | None
    outputs: Tensor
    edges: Tensor
    unit: float
    max_units: float
    cuts: Tensor | None

    @property
    def output_levels(self) -> Tensor:
        return self.outputs

    def csv_tables(self) -> dict[str, Table]:
        self._check_linear("CSV")
        thresholds = self.edges
        if self.bits is not None and self.cuts is not None and self.unit == 1:
            thresholds = self.cuts
        neurons = {"neuron": torch.arange(len(thresholds), device="cpu")}
        neurons |= {f"threshold_{index}": column for index, column in enumerate(thresholds.T)}
        connections = connection_table(self.links)
        return {"connections": connections, "neurons": neurons, "levels": {"level": self.outputs}}

    def nir_layers(self) -> list[SpikingLayer]:
        self._check_linear("NIR")
        levels = self.levels
        if levels is None or len(levels) != 2 or len(self.outputs) != 2:
            has = "continuous keys" if levels is None else max(len(levels), len(self.outputs))
            raise ValueError(
                f"a spike carries two levels, and this memory has {has}; for NIR, store it with "
                "levels=2"
            )
        check_weight_count(self.size * self.output_size, "export it to ONNX or Verilog")
        edges = self.edges if self.cuts is None else (self.cuts + 0.5) * self.unit
        # An input is low + (high - low) × spike.
        low, high = levels.values.tolist()
        weights = self.links.weights.double()
        threshold = (edges[:, 0] - low * self.links.row_sums(weights)) / (high - low)
        if torch.equal(weights, weights.round()):
            # Halfway between integer sums, neither rounding nor any rule for ties matters.
            threshold = threshold.floor() + 0.5
        return [SpikingLayer(weight_matrix(self.links, self.size), threshold)]

    def onnx_step(self, graph: Graph, rows: str) -> OnnxStep:
        exact_in_float32 = self.max_units < FLOAT32_INTEGERS and self.probe_dtype == torch.float32
        dtype = torch.float32 if exact_in_float32 else torch.float64
        edges = self.edges
        if self.cuts is not None:
            # An edge moves only if rounding has put it on the wrong side of a sum.
            below = torch.where(self.cuts < -self.max_units, -torch.inf, self.cuts * self.unit)
            above = torch.where(self.cuts < self.max_units, (self.cuts + 1) * self.unit, torch.inf)
            edges = edges.clamp(below, above.nextafter(below))

        inputs = graph.cast(rows, dtype)
        width = self.size
        if self.pairs is not None:
            first = graph("Gather", inputs, graph.constant(self.pairs[0]), axis=1)
            second = graph("Gather", inputs, graph.constant(self.pairs[1]), axis=1)
            inputs = graph("Mul", first, second)
            width = self.pairs.shape[1]
        sums = weighted_sums(graph, inputs, width, self.links, dtype)
        return OnnxStep(bucketize(graph, sums, edges, dtype, self.outputs, self.state_dtype))

    def verilog_step(self) -> list[str]:
        self._check_linear("Verilog")
        if self.bits is None:
            raise ValueError(
                "Verilog needs integer weights, and this memory's are floating-point; store it "
                "with bits= from 1 to 8"
            )
        integer_form = self._integer_form()
        if integer_form is None:
            raise ValueError(
                "Verilog adds integers, and those cannot match this memory's sums of fractions; "
                "store patterns of integers, such as the indices of a few levels"
            )
        counters, cuts = integer_form
        return threshold_logic(counters, cuts, index_bits(len(self.outputs)))

    def hardware_cost(self) -> HardwareCost:
        links = self.links
        if self.pairs is None:
            positions_read = links.sources
        else:
            positions_read = self.pairs[:, links.sources].flatten()
        weight_bits = self.bits or 8 * links.weights.itemsize
        accumulator_bits = None
        threshold_bits = 8 * self.edges.itemsize
        if (integer_form := self._integer_form()) is not None:
            counters, _ = integer_form
            accumulator_bits = int(counters.max_sums().max()).bit_length()
            # A threshold can also lie below every sum, which takes one more bit.
            threshold_bits = accumulator_bits + 1
        return HardwareCost(
            fan_ins=links.counts,
            positions_read=positions_read,
            symmetric=links.is_symmetric() if self.feeds_back and self.pairs is None else None,
            weight_bits=weight_bits,
            accumulator_bits=accumulator_bits,
            bits_by_part={
                "weights": len(links.weights) * weight_bits,
                "addresses": len(positions_read) * index_bits(self.size),
                "thresholds": self.edges.numel() * threshold_bits,
            },
        )

    def _check_linear(self, form: str) -> None:
        if self.pairs is not None:
            raise ValueError(f"{form} has no form for a quadratic layer; export it to ONNX")

    def _integer_form(self) -> tuple[Counters, Tensor] | None:
        """Counters and their thresholds that decide as these neurons do, or None if none can."""
        if self.bits is None or self.levels is None:
            return None
        values = self.levels.values.double()
        weight_sums = self.links.row_sums(self.links.weights.long())[:, None]
        return self._count_indices(values, weight_sums) or self._count_units(values, weight_sums)

    def _count_indices(self, values: Tensor, weight_sums: Tensor) -> tuple[Counters, Tensor] | None:
        """Counts level indices, if uneven spacing and rounding cannot carry a sum across an edge.

        Levels such as thirds are even only to within their rounding, and are many units apart.
        """
        links = self.links
        counters = Counters(links, list(range(len(values))))
        spacing = (values[-1] - values[0]) / counters.top
        offsets = values - values[0] - spacing * values.new_tensor(counters.amounts)
        l1_norms = links.row_sums(links.weights.double().abs())[:, None]
        biases = (links.bias / links.scale).abs()[:, None]
        magnitudes = l1_norms * values.abs().max() + self.edges.abs() + biases
        roundings = links.counts[:, None] + _EXTRA_ROUNDINGS
        error_bound = l1_norms * offsets.abs().max() + roundings * _FLOAT64_EPSILON * magnitudes

        edges = self.edges - values[0] * weight_sums
        lowest = counters.unsigned(((edges - error_bound) / spacing).floor())
        highest = counters.unsigned(((edges + error_bound) / spacing).floor())
        return (counters, lowest) if torch.equal(lowest, highest) else None

    def _count_units(self, values: Tensor, weight_sums: Tensor) -> tuple[Counters, Tensor] | None:
        """Counts the levels' greatest common step, which is exact at ties too."""
        if self.cuts is None:
            return None
        units = [int(value) for value in values / self.unit]
        offsets = [value - units[0] for value in units]
        spacing = math.gcd(*offsets)
        counters = Counters(self.links, [offset // spacing for offset in offsets])
        return counters, counters.unsigned((self.cuts.long() - units[0] * weight_sums) // spacing)


def common_unit(values: Tensor) -> float:
    """The largest power of two, up to 1, of which each of `values` is a multiple."""
    if torch.equal(values, values.round()):
        return 1.0
    mantissas, exponents = torch.frexp(values[values != 0].double())
    digits = (mantissas * 2**53).long()
    lowest_set_bits = digits & -digits
    return float(torch.ldexp(lowest_set_bits.double(), exponents.double() - 53).min())
