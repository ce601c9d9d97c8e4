"""The pieces of Verilog from which a circuit writes its step."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hamtorch.circuits.counters import index_bits

_LINE_LENGTH = 100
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


def widened(expression: str, width: int, new_width: int) -> str:
    """An `expression` of `width` bits, with zeros on top, as linters want of every operand."""
    return expression if width == new_width else f"{{{new_width - width}'d0, {expression}}}"


def read_as_now(register: str, width: int) -> list[str]:
    """The wire `now`, through which a step reads its `register`."""
    return [
        "  // Two inversions cost nothing, and stop Yosys copying the register into each table.",
        f"  wire [{width - 1}:0] now = ~(~{register});",
        "  // Linters know by this name that some inputs are meant to go unread.",
        "  wire unused = ^now;",
    ]


def lookup_function(name: str, width: int, entries: Sequence[str]) -> list[str]:
    """A function from an index to its entry. The commonest entry also serves unused indices.

    Yosys maps a `case` several times as fast as it does an index into a constant.
    """
    index_width = index_bits(len(entries))
    labels = defaultdict(list)
    for index, entry in enumerate(entries):
        labels[entry].append(f"{index_width}'d{index}")
    commonest = max(labels, key=lambda entry: len(labels[entry]))
    del labels[commonest]
    cases = [f"{', '.join(indices)}: {name} = {entry};" for entry, indices in labels.items()]
    return [
        f"  function {bit_range(width)}{name}(input {bit_range(index_width)}index);",
        "    case (index)",
        *(wrapped(case, 3) for case in [*cases, f"default: {name} = {commonest};"]),
        "    endcase",
        "  endfunction",
    ]


def knock_out(scores: Sequence[str], score_bits: int, beats: str, clocked: bool) -> list[str]:
    """A tree of comparators that drives `winner` with the index of the best of `scores`.

    `beats` is ">" or "<". If `clocked`, each round is a stage of registers.
    """
    bits = index_bits(len(scores))
    lines = ["  // A knock-out among the scores, in which a tie goes to the lower index."]

    def define(name: str, width: int, value: str) -> str:
        if clocked:
            lines.append(f"  reg {bit_range(width)}{name};")
            lines.append(f"  always @(posedge clk) {name} <= {value};")
        else:
            lines.append(f"  wire {bit_range(width)}{name} = {value};")
        return name

    if len(scores) == 1:
        lines.append(f"  wire unused_score = ^{scores[0]};")
    remaining = [(score, f"{bits}'d{index}") for index, score in enumerate(scores)]
    nodes = itertools.count()
    while len(remaining) > 1:
        winners = []
        for left, right in itertools.zip_longest(remaining[::2], remaining[1::2]):
            node, (score, index) = next(nodes), left
            if right is not None:
                lines.append(f"  wire upset{node} = {right[0]} {beats} {score};")
                score, index = (
                    f"upset{node} ? {new} : {old}" for new, old in zip(right, left, strict=True)
                )
            if len(remaining) > 2:
                score = define(f"best{node}", score_bits, score)
            winners.append((score, define(f"leader{node}", bits, index)))
        remaining = winners
    return [*lines, f"  wire {bit_range(bits)}winner = {remaining[0][1]};"]
