"""An associative memory as a circuit of threshold neurons, and that circuit in each format."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, HardwareCost, OnnxStep, Table, ports_of
from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import FLOAT32_INTEGERS, bucketize, weighted_sums
from hamtorch.circuits.spiking import SpikingLayer, check_weight_count, weight_matrix
from hamtorch.circuits.verilog_logic import (
    bit_range,
    input_wires,
    literal,
    part_select,
    sum_expressions,
    wrapped,
)
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.quadratic import QuadraticLayer
from hamtorch.sparse.connections import Connections

# float64 holds every integer below this, and the halves between them.
_FLOAT64_HALVES = 2**52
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
        links = self.links
        thresholds = self.edges
        if self.bits is not None and self.cuts is not None and self.unit == 1:
            thresholds = self.cuts
        neurons = {"neuron": torch.arange(len(thresholds), device="cpu")}
        neurons |= {f"threshold_{index}": column for index, column in enumerate(thresholds.T)}
        connections = {"source": links.sources, "target": links.targets(), "weight": links.weights}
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
                "with bits=8, 4, 2 or 1"
            )
        integer_form = self._integer_form()
        if integer_form is None:
            raise ValueError(
                "Verilog adds integers, and those cannot match this memory's sums of fractions; "
                "store patterns of integers, such as the indices of a few levels"
            )
        counters, cuts = integer_form
        return _threshold_logic(counters, cuts, index_bits(len(self.outputs)))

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


def to_circuit(memory: AssociativeMemory) -> ThresholdCircuit:
    """The circuit of `memory`, with its scales and biases folded into thresholds."""
    layer = memory.layer
    output_levels = memory.threshold.stairs.to("cpu").to(torch.float64)
    ports = ports_of(memory, output_levels.values)
    pairs = None
    if isinstance(layer, QuadraticLayer):
        links, pairs = _pair_connections(layer)
    else:
        links = layer.connection_list().to("cpu")
    links.check(memory.size if pairs is None else pairs.shape[1])
    scale = links.scale.double()
    bias = links.bias.double()

    weight_unit = _common_unit(links.weights)
    unit = weight_unit
    max_units = math.inf
    cuts = None
    if ports["levels"] is not None:
        values = ports["levels"].values.double()
        value_unit = _common_unit(values)
        unit = weight_unit * value_unit**layer.order
        max_input = float(values.abs().max() / value_unit) ** layer.order
        integer_weights = links.weights.double() / weight_unit
        max_units = max_input * float(links.row_sums(integer_weights.abs()).max())
        if max_units < _FLOAT64_HALVES:
            integer_links = links._replace(weights=integer_weights, scale=scale * unit)
            cuts = integer_links.cuts(output_levels.thresholds, max_input)
    return ThresholdCircuit(
        **ports,
        iterates=ports["feeds_back"],
        links=links,
        bits=layer.bits,
        pairs=pairs,
        outputs=output_levels.values,
        edges=(output_levels.thresholds - bias[:, None]) / scale[:, None],
        unit=unit,
        max_units=max_units,
        cuts=cuts,
    )


def _pair_connections(layer: QuadraticLayer) -> tuple[Connections, Tensor]:
    """Connections from the pairs in use, with weights that stand for both orders of a pair."""
    links = layer.feature_connections().to("cpu")
    used, sources = links.sources.long().unique(return_inverse=True)
    pairs = torch.triu_indices(layer.in_features, layer.in_features, 1, device="cpu")
    return links._replace(sources=sources, weights=2 * links.weights), pairs[:, used]


def _common_unit(values: Tensor) -> float:
    """The largest power of two, up to 1, of which each of `values` is a multiple."""
    if torch.equal(values, values.round()):
        return 1.0
    mantissas, exponents = torch.frexp(values[values != 0].double())
    digits = (mantissas * 2**53).long()
    lowest_set_bits = digits & -digits
    return float(torch.ldexp(lowest_set_bits.double(), exponents.double() - 53).min())


def _threshold_logic(counters: Counters, cuts: Tensor, bits: int) -> list[str]:
    """Verilog in which each neuron's `bits` of `next` count the `cuts` that its sum passes."""
    max_sums = counters.max_sums()
    varies = ((cuts >= 0) & (cuts < max_sums[:, None])).any(1)
    if not varies.any():
        return [wrapped(f"assign next = {literal((cuts < 0).sum(1), bits)};")]

    sums_by_width = defaultdict(list)
    statements = []
    for neuron, (width, expression) in enumerate(sum_expressions(counters)):
        neuron_cuts = cuts[neuron].tolist()
        max_sum = int(max_sums[neuron])
        terms = [f"(sum{neuron} > {width}'d{cut})" for cut in neuron_cuts if 0 <= cut < max_sum]
        if terms:
            sums_by_width[width].append(f"sum{neuron}")
            statements.append(f"sum{neuron} = {expression};")
        always_passed = neuron_cuts.count(-1)
        if always_passed or not terms:
            terms.insert(0, f"{bits}'d{always_passed}")
        statements.append(f"decided[{part_select(neuron, bits)}] = {' + '.join(terms)};")
    declarations = [
        wrapped(f"reg {bit_range(width)}{', '.join(names)};")
        for width, names in sorted(sums_by_width.items())
    ]
    # Icarus Verilog runs one block two to four times as fast as an assignment for each neuron.
    return [
        *input_wires(counters, varies),
        "",
        "  // Each sum is just wide enough for its largest value.",
        *declarations,
        "",
        "  // A neuron's next level is the number of its thresholds that its sum passes. A tie",
        "  // does not pass. A neuron whose sum can cross none of them is a constant.",
        f"  reg [{len(cuts) * bits - 1}:0] decided;",
        "  always @* begin",
        *(wrapped(statement, 2) for statement in statements),
        "  end",
        "  assign next = decided;",
    ]
