"""Neurons' sums and levels in Verilog, from truth tables wherever the inputs are narrow.

A table adds up six input bits at once. Under Yosys, sums of 4-bit weights then take a quarter
fewer lookup tables than a product for each input does.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hamtorch.circuits.counters import Counters, index_bits
from hamtorch.circuits.verilog_logic import (
    bit_range,
    literal,
    lookup_function,
    part_select,
    widened,
    wrapped,
)

# A neuron of up to this many input bits is one truth table. Beyond them, a sum is smaller.
MAX_TABLE_BITS = 8
# Those of a lookup table on an FPGA.
_PARTIAL_SUM_BITS = 6
# Tools recurse as deep as a chain of additions is long, so longer chains are bracketed.
_MAX_CHAIN = 64


class Input(NamedTuple):
    """One connection of a neuron."""

    weight: float
    source: int


class Sums:
    """Writes expressions over the wire `now`, and collects the `functions` that they call."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._bits = index_bits(len(counters.amounts))
        self._names: dict[tuple[int, ...], str] = {}
        self._tables: dict[tuple, tuple[int, ...]] = {}
        self.functions: list[str] = []

    def neurons(self) -> Iterator[list[Input]]:
        """Each neuron's inputs, by weight. Like weights then share a table, which is narrowest."""
        connections = self._counters.connections.nonzero()
        inputs = map(Input, connections.weights.tolist(), connections.sources.tolist())
        for fan_in in connections.counts.tolist():
            yield sorted(islice(inputs, fan_in))

    def fits_table(self, inputs: Sequence[Input]) -> bool:
        """Whether a neuron of these `inputs` is one truth table."""
        return len(inputs) * self._bits <= MAX_TABLE_BITS

    def level(self, inputs: Sequence[Input], cuts: Sequence[float], width: int) -> str:
        """The number of the ascending `cuts` that the sum of a few `inputs` passes."""
        levels = np.searchsorted(cuts, self.all_sums(inputs)).tolist()
        return self._look_up(levels, width, self._index(inputs))

    def sum(self, inputs: Sequence[Input]) -> tuple[int, str]:
        """The bits of the unsigned sum of `inputs`, whose weights are integers, and that sum."""
        width = self._width(inputs)
        group_size = _PARTIAL_SUM_BITS // self._bits
        if group_size < 2:
            terms = [self._product(input, width) for input in inputs]
        else:
            groups = (inputs[at : at + group_size] for at in range(0, len(inputs), group_size))
            terms = [self._partial_sum(group, width) for group in groups]
        while len(terms) > _MAX_CHAIN:
            chains = (terms[at : at + _MAX_CHAIN] for at in range(0, len(terms), _MAX_CHAIN))
            terms = [f"({' + '.join(chain)})" for chain in chains]
        return width, " + ".join(terms) or "1'd0"

    def all_sums(self, inputs: Sequence[Input]) -> tuple[int, ...]:
        """The unsigned sum at each index of their table. An unused one counts as the top level."""
        weights = tuple(input.weight for input in inputs)
        if weights not in self._tables:
            amounts = np.take(self._counters.amounts, range(2**self._bits), mode="clip")
            sums = np.zeros(1, int)
            for weight in weights:
                terms = abs(weight) * (amounts if weight > 0 else self._counters.top - amounts)
                sums = np.add.outer(sums, terms).ravel()
            self._tables[weights] = tuple(sums.tolist())
        return self._tables[weights]

    def _width(self, inputs: Sequence[Input]) -> int:
        largest = self._counters.top * sum(abs(int(input.weight)) for input in inputs)
        return index_bits(largest + 1)

    def _partial_sum(self, inputs: Sequence[Input], width: int) -> str:
        own_width = self._width(inputs)
        partial_sum = self._look_up(self.all_sums(inputs), own_width, self._index(inputs))
        return widened(partial_sum, own_width, width)

    def _product(self, input: Input, width: int) -> str:
        amounts, top = self._counters.amounts, self._counters.top
        amount_bits = top.bit_length()
        amount = self._index([input])
        if top >= len(amounts):
            unused = [top] * (2**self._bits - len(amounts))
            amount = self._look_up(amounts + unused, amount_bits, amount)
        if input.weight < 0:
            amount = f"({amount_bits}'d{top} - {amount})"
        return f"{width}'d{abs(int(input.weight))}*{widened(amount, amount_bits, width)}"

    def _index(self, inputs: Sequence[Input]) -> str:
        selects = [f"now[{part_select(input.source, self._bits)}]" for input in inputs]
        return selects[0] if len(selects) == 1 else f"{{{', '.join(selects)}}}"

    def _look_up(self, entries: Sequence[int], width: int, index: str) -> str:
        key = width, *entries
        if key not in self._names:
            self._names[key] = f"table{len(self._names)}"
            constants = [f"{width}'d{entry}" for entry in entries]
            self.functions += lookup_function(self._names[key], width, constants)
        return f"{self._names[key]}({index})"


def tied_share(counters: Counters, cuts: Tensor) -> float:
    """The share of truth tables' entries whose sum is within float32's rounding of a cut."""
    sums, tied, entries = Sums(counters), 0, 0
    for inputs, neuron_cuts in zip(sums.neurons(), cuts.numpy(), strict=True):
        table = np.array(sums.all_sums(inputs))
        gaps = np.abs(table[:, None] - neuron_cuts)
        tied += int((gaps < np.finfo(np.float32).eps * table.max()).sum())
        entries += len(table)
    return tied / entries


def threshold_logic(counters: Counters, cuts: Tensor, bits: int) -> list[str]:
    """Verilog in which each neuron's `bits` of `next` count the `cuts` that its sum passes.

    The cuts (neurons, thresholds) are on the unsigned sums. The weights must be integers, but in
    neurons that are truth tables.
    """
    max_sums = counters.max_sums()
    always_passed = (cuts < 0).sum(1)
    can_cross = (cuts >= 0) & (cuts < max_sums[:, None])
    if not can_cross.any():
        return [wrapped(f"assign next = {literal(always_passed, bits)};")]

    sums = Sums(counters)
    names_by_width = defaultdict(list)
    statements = []
    rows = zip(sums.neurons(), cuts.numpy(), can_cross.numpy(), always_passed.tolist(), strict=True)
    for neuron, (inputs, neuron_cuts, crossed, lowest) in enumerate(rows):
        if not crossed.any():
            level = f"{bits}'d{lowest}"
        elif sums.fits_table(inputs):
            level = sums.level(inputs, neuron_cuts, bits)
        else:
            width, expression = sums.sum(inputs)
            names_by_width[width].append(f"sum{neuron}")
            statements.append(f"sum{neuron} = {expression};")
            tests = (f"(sum{neuron} > {width}'d{cut})" for cut in neuron_cuts[crossed])
            terms = [widened(test, 1, bits) for test in tests]
            level = " + ".join([f"{bits}'d{lowest}", *terms] if lowest else terms)
        statements.append(f"decided[{part_select(neuron, bits)}] = {level};")
    declarations = [
        wrapped(f"reg {bit_range(width)}{', '.join(names)};")
        for width, names in sorted(names_by_width.items())
    ]
    # Icarus Verilog runs one block two to four times as fast as an assignment for each neuron.
    return [
        "  // Each table gives the level of a neuron of few inputs, or part of a wider one's sum.",
        "  // A negative weight counts down from the top level, so that no sum needs a sign.",
        *sums.functions,
        "",
        "  // A neuron's next level is the number of its thresholds that its sum passes. A tie",
        "  // does not pass. A neuron whose sum can cross none of them is a constant.",
        *declarations,
        f"  reg [{len(cuts) * bits - 1}:0] decided;",
        "  always @* begin",
        *(wrapped(statement, 2) for statement in statements),
        "  end",
        "  assign next = decided;",
    ]
