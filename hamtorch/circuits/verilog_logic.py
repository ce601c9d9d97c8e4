"""The logic of one step in Verilog: from the register `now` to the wire `next`."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from functools import singledispatch

import numpy as np
import torch
from torch import Tensor

from hamtorch.circuits.circuit import Circuit, Lookup, Network
from hamtorch.circuits.counters import Counters, counted, index_bits

_LINE = 100
_CHAIN = 64
# Some simulators cannot read one number of thousands of digits.
_LITERAL_DIGITS = 64


@singledispatch
def step_logic(circuit: Circuit) -> list[str]:
    """The lines that drive `next`."""
    raise NotImplementedError


def literal(indices: Tensor, bits: int) -> str:
    """`indices` as one constant, with index i in bits [i*bits +: bits]."""
    planes = (indices.numpy()[:, None] >> np.arange(bits) & 1).astype(np.uint8).ravel()
    pieces = []
    for first in range(0, len(planes), 4 * _LITERAL_DIGITS):
        piece = planes[first : first + 4 * _LITERAL_DIGITS]
        number = int.from_bytes(np.packbits(piece, bitorder="little").tobytes(), "little")
        pieces.append(f"{len(piece)}'h{number:0{-(-len(piece) // 4)}x}")
    return pieces[0] if len(pieces) == 1 else "{" + ", ".join(reversed(pieces)) + "}"


def wrapped(statement: str, indent: int = 1) -> str:
    """`statement` on as many lines as it needs."""
    margin = "  " * indent
    if len(margin) + len(statement) <= _LINE:
        return margin + statement
    return textwrap.fill(
        statement,
        _LINE,
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_on_hyphens=False,
        break_long_words=False,
    )


@step_logic.register
def _network_logic(network: Network) -> list[str]:
    network.check_linear("Verilog")
    if network.bits is None:
        raise ValueError(
            "Verilog needs whole weights, and this memory's are floating-point; store it with "
            "bits=8, 4, 2 or 1"
        )
    if (found := counted(network)) is None:
        raise ValueError(
            "Verilog adds whole numbers, and those cannot match this memory's sums of fractions; "
            "store patterns of whole numbers, such as the indices of a few levels"
        )
    counters, cuts = found
    bits, totals = index_bits(len(network.outputs)), counters.totals()
    varies = ((cuts >= 0) & (cuts < totals[:, None])).any(1)
    if not varies.any():
        return [wrapped(f"assign next = {literal((cuts < 0).sum(1), bits)};")]
    sums_by_width, body = defaultdict(list), []
    rows = zip(_sums(counters), totals.tolist(), cuts.tolist(), strict=True)
    for neuron, ((width, terms), total, own) in enumerate(rows):
        passes = [f"(sum{neuron} > {width}'d{cut})" for cut in own if 0 <= cut < total]
        if passes:
            sums_by_width[width].append(f"sum{neuron}")
            body.append(f"sum{neuron} = {terms};")
        if (passed := own.count(-1)) or not passes:
            passes.insert(0, f"{bits}'d{passed}")
        body.append(f"decided[{_slice(neuron, bits)}] = {' + '.join(passes)};")
    # Icarus Verilog runs one block two to four times as fast as an assignment for each neuron.
    return [
        *_inputs(counters, varies),
        "",
        "  // Each sum is just wide enough for its largest value.",
        *(
            wrapped(f"reg {_range(width)}{', '.join(names)};")
            for width, names in sorted(sums_by_width.items())
        ),
        "",
        "  // A neuron's next level is the number of its thresholds that its sum passes. A tie",
        "  // does not pass. A neuron whose sum can cross none of them is a constant.",
        f"  reg [{len(cuts) * bits - 1}:0] decided;",
        "  always @* begin",
        *(wrapped(statement, 2) for statement in body),
        "  end",
        "  assign next = decided;",
    ]


@step_logic.register
def _lookup_logic(lookup: Lookup) -> list[str]:
    lookup.check_two_levels("Verilog")
    counters, count = Counters(lookup.mismatches(), [0, 1]), len(lookup.readout)
    lines = _inputs(counters, torch.ones(count, dtype=torch.bool, device="cpu"))
    lines += [
        "",
        "  // Each hidden neuron counts the positions of its own that differ from its pattern.",
    ]
    for neuron, (width, terms) in enumerate(_sums(counters)):
        lines.append(wrapped(f"wire {_range(width)}wrong{neuron} = {terms};"))

    lines += [
        "",
        "  // A knock-out among them. The fewest wrong wins, and a tie goes to the lower index.",
    ]
    bits, duels = index_bits(count), itertools.count()
    players = [(f"wrong{neuron}", f"{bits}'d{neuron}") for neuron in range(count)]
    while len(players) > 1:
        winners = []
        for (score, index), (rival, its_index) in zip(players[::2], players[1::2], strict=False):
            duel = next(duels)
            lines += [
                f"  wire upset{duel} = {rival} < {score};",
                f"  wire {_range(width)}least{duel} = upset{duel} ? {rival} : {score};",
                f"  wire {_range(bits)}best{duel} = upset{duel} ? {its_index} : {index};",
            ]
            winners.append((f"least{duel}", f"best{duel}"))
        players = winners + players[2 * len(winners) :]
    lines.append(f"  wire {_range(bits)}winner = {players[0][1]};")

    levels = lookup.output_levels
    level_bits = index_bits(len(levels))
    rows = level_indices(lookup.readout, levels)
    return [
        *lines,
        "",
        "  // The winner's readout.",
        *_table(
            "readout",
            bits,
            lookup.output_size * level_bits,
            [literal(row, level_bits) for row in rows],
        ),
        "  assign next = readout(winner);",
    ]


def level_indices(states: Tensor, levels: Tensor) -> Tensor:
    """The place among the ascending `levels` of each of `states`, which hold no other value."""
    dtype = torch.promote_types(torch.promote_types(states.dtype, levels.dtype), torch.int8)
    return torch.searchsorted(levels.to(dtype), states.to("cpu", dtype).contiguous())


def _inputs(counters: Counters, in_use: Tensor) -> list[str]:
    """The wires that the neurons `in_use` read."""
    links, amounts, top = counters.links, counters.amounts, counters.top
    bits, width = index_bits(len(amounts)), top.bit_length()
    read = in_use[links.targets()] & (links.weights != 0)
    negated = set(links.sources[read & (links.weights < 0)].tolist())
    lines = [
        f"  // x<i> is the level at position i, from 0 to {top}.",
        f"  // A negative weight reads n<i> = {top} - x<i> instead, so that no sum needs a sign.",
    ]
    if uneven := top >= len(amounts):
        lines += _table("amount", bits, width, [f"{width}'d{amount}" for amount in amounts])
    for position in links.sources[read].unique().tolist():
        index = f"now[{_slice(position, bits)}]"
        wires = [f"x{position} = " + (f"amount({index})" if uneven else index)]
        if position in negated:
            rest = "~" if top == 2**width - 1 else f"{width}'d{top} - "
            wires.append(f"n{position} = {rest}x{position}")
        lines.append(f"  wire {_range(width)}{', '.join(wires)};")
    return lines


def _sums(counters: Counters) -> Iterator[tuple[int, str]]:
    """Each neuron's width in bits, and the expression of its sum."""
    links = counters.links
    pairs = zip(links.sources.tolist(), links.weights.tolist(), strict=True)
    for count, total in zip(links.counts.tolist(), counters.totals().tolist(), strict=True):
        width = total.bit_length()
        terms = [
            ("" if abs(weight) == 1 else f"{width}'d{abs(weight)}*") + f"{'nx'[weight > 0]}{source}"
            for source, weight in itertools.islice(pairs, count)
            if weight
        ]
        yield width, _added(terms)


def _added(terms: list[str]) -> str:
    """The sum of `terms` in brackets, since tools recurse as deep as a chain is long."""
    while len(terms) > _CHAIN:
        groups = (terms[first : first + _CHAIN] for first in range(0, len(terms), _CHAIN))
        terms = [f"({' + '.join(group)})" if group[1:] else group[0] for group in groups]
    return " + ".join(terms)


def _table(name: str, bits: int, width: int, entries: list[str]) -> list[str]:
    """A function from an index to its entry. The last entry also serves unused indices."""
    labels = [*(f"{bits}'d{index}" for index in range(len(entries) - 1)), "default"]
    return [
        f"  function {_range(width)}{name}(input {_range(bits)}index);",
        "    case (index)",
        *(
            wrapped(f"{label}: {name} = {entry};", 3)
            for label, entry in zip(labels, entries, strict=True)
        ),
        "    endcase",
        "  endfunction",
    ]


def _range(width: int) -> str:
    return "" if width == 1 else f"[{width - 1}:0] "


def _slice(position: int, bits: int) -> str:
    return str(position) if bits == 1 else f"{position * bits} +: {bits}"
