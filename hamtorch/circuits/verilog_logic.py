"""The pieces of Verilog from which a circuit writes its step."""

import itertools
import textwrap
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hamtorch.circuits.counters import Counters, index_bits

_LINE_LENGTH = 100
# Tools recurse as deep as a chain of additions is long, so longer chains are bracketed.
_MAX_CHAIN = 64
# Some simulators cannot read one number of thousands of digits.
_MAX_LITERAL_BITS = 256


def literal(indices: Tensor, bits: int) -> str:
    """`indices` as one constant, with index i in bits [i*bits +: bits]."""
    all_bits = (indices.numpy()[:, None] >> np.arange(bits) & 1).astype(np.uint8).ravel()
    pieces = []
    for start in range(0, len(all_bits), _MAX_LITERAL_BITS):
        piece = all_bits[start : start + _MAX_LITERAL_BITS]
        number = int.from_bytes(np.packbits(piece, bitorder="little").tobytes(), "little")
        hex_digits = -(-len(piece) // 4)
        pieces.append(f"{len(piece)}'h{number:0{hex_digits}x}")
    return pieces[0] if len(pieces) == 1 else "{" + ", ".join(reversed(pieces)) + "}"


def wrapped(statement: str, indent: int = 1) -> str:
    """`statement` on as many lines as it needs."""
    margin = "  " * indent
    if len(margin) + len(statement) <= _LINE_LENGTH:
        return margin + statement
    return textwrap.fill(
        statement,
        _LINE_LENGTH,
        initial_indent=margin,
        subsequent_indent=margin + "    ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def bit_range(width: int) -> str:
    """What comes before a name in the declaration of a signal of this `width`."""
    return "" if width == 1 else f"[{width - 1}:0] "


def part_select(position: int, bits: int) -> str:
    """What selects one `position` of a vector that has this many `bits` for each."""
    return str(position) if bits == 1 else f"{position * bits} +: {bits}"


def level_indices(states: Tensor, levels: Tensor) -> Tensor:
    """The index among the ascending `levels` of each of `states`, which hold no other value."""
    # `searchsorted` takes no booleans.
    dtype = torch.promote_types(torch.promote_types(states.dtype, levels.dtype), torch.int8)
    return torch.searchsorted(levels.to(dtype), states.to("cpu", dtype).contiguous())


def lookup_function(name: str, index_width: int, width: int, entries: list[str]) -> list[str]:
    """A function from an index to its entry. The last entry also serves unused indices."""
    labels = [f"{index_width}'d{index}" for index in range(len(entries) - 1)] + ["default"]
    cases = [f"{label}: {name} = {entry};" for label, entry in zip(labels, entries, strict=True)]
    return [
        f"  function {bit_range(width)}{name}(input {bit_range(index_width)}index);",
        "    case (index)",
        *(wrapped(case, 3) for case in cases),
        "    endcase",
        "  endfunction",
    ]


def input_wires(counters: Counters, in_use: Tensor) -> list[str]:
    """The wires x<i> and n<i> that the neurons `in_use`, a mask (neurons,), read from `now`."""
    connections, amounts = counters
    top = counters.top
    bits = index_bits(len(amounts))
    width = top.bit_length()
    is_read = in_use[connections.targets()] & (connections.weights != 0)
    negated = set(connections.sources[is_read & (connections.weights < 0)].tolist())
    lines = [
        f"  // x<i> is the level at position i, from 0 to {top}.",
        f"  // A negative weight reads n<i> = {top} - x<i> instead, so that no sum needs a sign.",
    ]
    uneven = top >= len(amounts)
    if uneven:
        entries = [f"{width}'d{amount}" for amount in amounts]
        lines += lookup_function("amount", bits, width, entries)
    complement = "~" if top == 2**width - 1 else f"{width}'d{top} - "
    for position in connections.sources[is_read].unique().tolist():
        index = f"now[{part_select(position, bits)}]"
        wires = [f"x{position} = amount({index})" if uneven else f"x{position} = {index}"]
        if position in negated:
            wires.append(f"n{position} = {complement}x{position}")
        lines.append(f"  wire {bit_range(width)}{', '.join(wires)};")
    return lines


def sum_expressions(counters: Counters) -> Iterator[tuple[int, str]]:
    """For each neuron, the bits of its sum, and that sum as an expression over `input_wires`."""
    connections = counters.connections
    inputs = zip(connections.sources.tolist(), connections.weights.tolist(), strict=True)
    max_sums = counters.max_sums().tolist()
    for fan_in, max_sum in zip(connections.counts.tolist(), max_sums, strict=True):
        width = max_sum.bit_length()
        terms = []
        for source, weight in itertools.islice(inputs, fan_in):
            if weight != 0:
                wire = f"x{source}" if weight > 0 else f"n{source}"
                terms.append(wire if abs(weight) == 1 else f"{width}'d{abs(weight)}*{wire}")
        yield width, _bracketed_sum(terms)


def _bracketed_sum(terms: list[str]) -> str:
    while len(terms) > _MAX_CHAIN:
        groups = [terms[start : start + _MAX_CHAIN] for start in range(0, len(terms), _MAX_CHAIN)]
        terms = [f"({' + '.join(group)})" if len(group) > 1 else group[0] for group in groups]
    return " + ".join(terms)
