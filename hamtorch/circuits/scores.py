"""A network's last layer, whose outputs are scores and not levels."""

from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import weighted_sums
from hamtorch.circuits.spiking import SpikingLayer, weight_matrix
from hamtorch.circuits.verilog_logic import bit_range, lookup_function, widened, wrapped
from hamtorch.circuits.verilog_sums import Sums

# The most scores that a file lists, one for each sum of each class.
_MAX_LISTED_SCORES = 2**20


class Scores(NamedTuple):
    """Each class scores gain × (sum of weight × amount) + offset.

    Attributes:
        counters: The connections, and the amounts that the levels of their inputs stand for.
        gain: (classes,), never negative, in float64.
        offset: (classes,), in float64.
        table: The model's own score at each unsigned sum, (sums, classes), so that ties fall as
            they do there. None if the sums are not integers, or are too many.
    """

    counters: Counters
    gain: Tensor
    offset: Tensor
    table: Tensor | None

    def onnx_scores(self, graph: Graph, rows: str, width: int, dtype: torch.dtype) -> str:
        """The scores (batch, classes) in `dtype`, of the amounts `rows` (batch, width)."""
        counters, table = self.counters, self.table
        if table is not None and table.numel() <= _MAX_LISTED_SCORES:
            rows = graph.cast(rows, torch.float32)
            sums = weighted_sums(graph, rows, width, counters.connections, torch.float32)
            starts = len(table) * torch.arange(len(self.gain), device="cpu") + counters.offsets()
            entries = graph("Add", graph.cast(sums, torch.long), graph.constant(starts))
            return graph("Gather", graph.constant(table.T.flatten(), dtype), entries)
        rows = graph.cast(rows, torch.float64)
        sums = weighted_sums(graph, rows, width, counters.connections, torch.float64)
        scaled = graph("Mul", sums, graph.constant(self.gain, torch.float64))
        return graph.cast(graph("Add", scaled, graph.constant(self.offset, torch.float64)), dtype)

    def nir_layers(self, width: int) -> list[SpikingLayer]:
        """The scores of `width` spikes. The gain comes last, so that equal sums stay equal."""
        has_gain = self.gain > 0
        offset_in_sums = torch.where(has_gain, self.offset / self.gain, 0)
        weight = weight_matrix(self.counters.connections, width)
        return [
            SpikingLayer(weight, -offset_in_sums, spikes=False),
            SpikingLayer(self.gain.diag(), torch.where(has_gain, 0, -self.offset), spikes=False),
        ]

    def verilog_stages(self) -> tuple[list[str], int]:
        """Two stages from `now` to the registers score<i>, and the bits of those.

        They hold integers that are in the order of the model's scores, ties included.
        """
        if self.table is None:
            raise ValueError(
                "the last layer's sums are too large; give it fewer bits or inputs, or inputs of "
                "small integer levels, such as (-3, -1, 1, 3)"
            )
        sums = Sums(self.counters)
        widths, expressions = zip(*map(sums.sum, sums.neurons()), strict=True)
        is_reached = torch.arange(len(self.table), device="cpu")[:, None] <= self._max_sums
        ranks = _ranks(self.table.double(), is_reached)
        shifted = self._shifted_sums(ranks, is_reached, widths)
        functions, scores, score_bits = self._listed_ranks(ranks) if shifted is None else shifted
        lines = [
            *sums.functions,
            *functions,
            *(f"  reg {bit_range(width)}sum{index};" for index, width in enumerate(widths)),
            *(f"  reg {bit_range(score_bits)}score{index};" for index in range(len(widths))),
            "  always @(posedge clk) begin",
            *(wrapped(f"sum{index} <= {total};", 2) for index, total in enumerate(expressions)),
            *(f"    score{index} <= {score};" for index, score in enumerate(scores)),
            "  end",
        ]
        return lines, score_bits

    @property
    def _max_sums(self) -> Tensor:
        return self.counters.max_sums()

    def _shifted_sums(
        self, ranks: Tensor, is_reached: Tensor, widths: tuple[int, ...]
    ) -> tuple[list[str], list[str], int] | None:
        """Scores of the form sum × 2^shift + constant, if those have the same `ranks`.

        With one gain for all classes, a score is sum + offset / gain. Of that quotient's fraction,
        only its rank among the others' matters.
        """
        if not self.gain.all():
            return None
        quotients = self.offset / self.gain - self.counters.offsets()
        quotients = quotients - quotients.min()
        fractions, fraction_ranks = quotients.frac().unique(return_inverse=True)
        shift = (len(fractions) - 1).bit_length()
        constants = quotients.floor() * 2**shift + fraction_ranks
        scores = torch.arange(len(ranks), device="cpu")[:, None] * 2**shift + constants
        if not torch.equal(_ranks(scores, is_reached), ranks):
            return None
        bits = max(int(scores[is_reached].max()).bit_length(), max(widths) + shift)
        zeros = f", {shift}'d0" if shift else ""
        terms = (
            widened(f"{{sum{i}{zeros}}}", width + shift, bits) for i, width in enumerate(widths)
        )
        pairs = zip(terms, constants.tolist(), strict=True)
        return [], [f"{term} + {bits}'d{int(constant)}" for term, constant in pairs], bits

    def _listed_ranks(self, ranks: Tensor) -> tuple[list[str], list[str], int]:
        """Scores from a table of each class's `ranks`."""
        counts = (self._max_sums + 1).tolist()
        if sum(counts) > _MAX_LISTED_SCORES:
            raise ValueError(
                f"the last layer's classes differ in scale, so its {sum(counts):,} scores must be "
                f"listed, past the limit of {_MAX_LISTED_SCORES:,}; give it fewer bits or inputs, "
                "or one scale, as sparsify(fresh=True) does if no normalisation follows"
            )
        bits = index_bits(int(ranks.max()) + 1)
        functions = []
        for index, count in enumerate(counts):
            entries = [f"{bits}'d{rank}" for rank in ranks[:count, index].tolist()]
            functions += lookup_function(f"rank{index}", bits, entries)
        return functions, [f"rank{index}(sum{index})" for index in range(len(counts))], bits


def _ranks(scores: Tensor, is_reached: Tensor) -> Tensor:
    """How many distinct scores lie below each of those that a sum can reach; 0 for the others."""
    _, ranks = scores[is_reached].unique(return_inverse=True)
    return ranks.new_zeros(scores.shape).masked_scatter_(is_reached, ranks)
