"""Rewrites bracketed lists and character drawings as tables."""

import re

from hamtorch.io.cells import Table
from hamtorch.io.options import ReadError, check_value_count

_GROUP = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_WRAPPING = re.compile(r"""\b(?:\w+\.)?(?:array|tensor)\(|dtype=[\w.]+|[\[\](){},;:='"]""")
# From the surest background to the surest ink. Of a drawing's two symbols, the later is 1.
_SYMBOLS = ".·_-□○░⬜oO+xX*%&@●■▓█⬛#"
_INKS = _SYMBOLS[_SYMBOLS.index("+") :] + "1"
_RULE = re.compile(r"([-=_~*+])\1*")
_SEPARATORS = re.compile(r"[\s,;]")
_SAMPLE = 20_000


def unbracketed(text: str) -> Table | None:
    """The innermost lists of `text` as rows, if they hold most of it, as Python and JSON print."""
    sample = text[:_SAMPLE] + "]"
    # One number in round brackets is no list.
    inner = _GROUP.findall(re.sub(r"\([\d.]+\)", "", sample) if "(" in sample else sample)
    if not inner or 2 * sum(map(_digits, inner)) <= _digits(sample):
        return None
    lines: list[tuple[int, str]] = []
    groups, end, number = list(_GROUP.finditer(text)), 0, 1
    for group in [*groups, None]:
        between = text[end : None if group is None else group.start()]
        if re.match(r"[\s,]*[\]}]|[ ,]*\n\s*\n", between):
            lines.append((number, ""))
        for offset, part in enumerate(between.split("\n")):
            if words := " ".join(_WRAPPING.sub(" ", part).split()):
                if words == "...":
                    raise ReadError(f"line {number + offset}: '...' stands for missing rows")
                lines.append((number + offset, words))
        if group is None:
            break
        number += between.count("\n")
        # Within a list, line ends only wrap. Within MATLAB's one matrix they end rows, as ; does.
        inside = re.sub("""[,'"]""", " ", group[1])
        flat = len(inside.partition(";")[0].split()) == 1
        matrix = not flat and (";" in inside or (len(groups) == 1 and "," not in group[1]))
        for offset, part in enumerate(inside.split("\n") if matrix else [inside.replace(";", " ")]):
            rows = ("\t".join(row.split()) for row in part.split(";"))
            lines += [(number + offset, row) for row in rows if row]
        lines += [(number, "")] * matrix
        number, end = number + group[1].count("\n"), group.end()
    return Table([line for _, line in lines], [number for number, _ in lines])


def undrawn(lines: list[str], shape: tuple[int, ...] | None) -> tuple[Table | None, str]:
    """A drawing in two symbols, or in one on spaces, as 0 and 1; and the symbols for those."""
    head = [line[:_SAMPLE] for line in lines[:200]]
    # Ones that touch, and leave gaps of several sizes, are no numbers.
    ones = {tuple(line.split()) for line in head if "1" in line and not line.strip("1 ")}
    alphabet = _SYMBOLS + "1" * (len(ones) > 1 and any("111" in "|".join(row) for row in ones))
    is_drawn = re.compile(rf"[{re.escape(alphabet)}?\s,;]+").fullmatch
    drawn = sum(len(_SEPARATORS.sub("", line)) for line in head if is_drawn(line))
    digits = (_digits(line) for line in head if not is_drawn(line))
    if not drawn or drawn <= (4 if "1" in alphabet else 1) * sum(digits):
        return None, ""
    rows = [line.rstrip() for line in lines if is_drawn(line)]
    # A rule may be of a third symbol, and one symbol alone on its line may name a letter.
    telling = [row for row in rows if len(row) > 1 and not _RULE.fullmatch(row)]
    used = {*_SEPARATORS.sub("", "".join(telling or rows))} - {"?"}
    symbols = "".join(sorted(used, key=alphabet.index))
    if len(symbols) > 2:
        raise ReadError(f"a character grid needs two symbols, but this one has {symbols!r}")
    if not symbols or ("1" in symbols and symbols != "1"):
        return None, ""
    spaced = len(symbols) == 1 and symbols in _INKS
    if len(symbols) == 1:
        symbols = f" {symbols}" if spaced else f"{symbols}#"
    allowed = symbols + "?"
    width = max((len(row) for row in rows if not row.strip(allowed)), default=0)
    width = max(width, shape[-1] if shape and len(shape) == 2 else 0)
    check_value_count(len(rows) * width, f"a drawing of {len(rows):,} x {width:,}")
    # A line of spaces is a blank row, unless nothing else divides the grids.
    keeps_blanks = spaced and (shape is not None or not all(map(is_drawn, lines[:-1])))
    bits = str.maketrans(symbols, "01")

    def rewritten(line: str) -> str:
        row = line.rstrip().ljust(width) if spaced else _SEPARATORS.sub("", line)
        is_row = line.strip() or (keeps_blanks and len(line) >= width)
        if is_row and len(row) > 1 and not row.strip(allowed):
            return "\t".join(row.translate(bits))
        return " ".join(line.split())

    return Table(list(map(rewritten, lines)), range(1, len(lines) + 1)), symbols


def _digits(text: str) -> int:
    return sum(map(text.count, "0123456789")) + text.count("rue") + text.count("alse")
