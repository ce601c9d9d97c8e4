"""Rewrites bracketed lists and character drawings as plain numbered lines of values."""

import re
from collections import Counter

from hamtorch.io.cells import Word

Lines = list[tuple[int, str]]

_GROUP = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_WRAPPING = re.compile(r"""\b(?:\w+\.)?(?:array|tensor)\(|dtype=[\w.]+|[\[\](){},;:='"]""")
# From the surest background to the surest ink. Of a drawing's two symbols, the later is 1.
_SYMBOLS = ".·_-□○░⬜oO+xX*%&@●■▓█⬛#"
_INKS = _SYMBOLS[_SYMBOLS.index("+") :]
_DRAWN = re.compile(rf"[{re.escape(_SYMBOLS)}?\s,;]+")
_SEPARATORS = re.compile(r"[\s,;]")
_SAMPLE = 20_000


def unbracketed(text: str) -> Lines | None:
    """The innermost lists of `text` as rows, if they hold most of it, as Python and JSON print."""
    sample = text[:_SAMPLE] + "]"
    if 2 * sum(map(_digits, _GROUP.findall(sample))) <= _digits(sample):
        return None
    lines: Lines = []
    groups, end, number = list(_GROUP.finditer(text)), 0, 1
    for group in [*groups, None]:
        between = text[end : None if group is None else group.start()]
        if re.match(r"[\s,]*[\]}]|[ ,]*\r?\n\s*\n", between):
            lines.append((number, ""))
        for offset, part in enumerate(between.split("\n")):
            if words := " ".join(_WRAPPING.sub(" ", part).split()):
                if words == "...":
                    raise ValueError(f"line {number + offset}: '...' stands for missing rows")
                # A stray number may be a label or a value, so it is left for the table to refuse.
                named = any(map(str.isalpha, words)) or ":" in part or words.startswith("#")
                lines.append((number + offset, Word(words) if named else words))
        if group is None:
            break
        number += between.count("\n")
        # Within a list, line ends only wrap. Within MATLAB's one matrix they end rows, as ; does.
        inside = re.sub("""[,'"]""", " ", group[1])
        flat = len(inside.partition(";")[0].split()) == 1
        matrix = not flat and (";" in inside or (len(groups) == 1 and "," not in group[1]))
        for offset, part in enumerate(inside.split("\n") if matrix else [inside.replace(";", " ")]):
            rows = (" ".join(row.split()) for row in part.split(";"))
            lines += [(number + offset, row) for row in rows if row]
        lines += [(number, "")] * matrix
        number, end = number + group[1].count("\n"), group.end()
    return lines


def undrawn(lines: Lines, shape: tuple[int, ...] | None) -> tuple[Lines, str]:
    """A drawing in two symbols as rows of 0 and 1, and those symbols. Other text is unchanged."""
    head = [line for _, line in lines[:200]]
    drawn = [_SEPARATORS.sub("", line) for line in head if _DRAWN.fullmatch(line)]
    if not drawn or sum(map(len, drawn)) <= sum(_digits(line[:_SAMPLE]) for line in head):
        return lines, ""
    rows = [line.rstrip() for _, line in lines if _DRAWN.fullmatch(line)]
    # One symbol alone on its line may be the name of a letter.
    used = set(_SEPARATORS.sub("", "".join(row for row in rows if len(row) > 1))) - {"?"}
    symbols = "".join(sorted(used, key=_SYMBOLS.index))
    if len(symbols) > 2:
        raise ValueError(f"a character grid needs two symbols, but this one has {symbols!r}")
    if not symbols:
        return lines, ""
    spaced = len(symbols) == 1 and symbols in _INKS
    if len(symbols) == 1:
        symbols = f" {symbols}" if spaced else f"{symbols}#"
    width = max(*map(len, rows), shape[-1] if shape and len(shape) == 2 else 0)
    digits = str.maketrans(symbols, "01")

    def rewritten(line: str) -> str:
        row = line.rstrip().ljust(width) if spaced else _SEPARATORS.sub("", line)
        if not line.strip():
            return ""
        if len(row) > 1 and Counter(row).keys() <= {*symbols, "?"}:
            return " ".join(row.translate(digits))
        return Word(line.strip())

    return [(number, rewritten(line)) for number, line in lines], symbols


def _digits(text: str) -> int:
    return sum(map(text.count, "0123456789")) + text.count("rue") + text.count("alse")
