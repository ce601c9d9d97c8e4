"""Rewrites bracketed lists, character drawings and strings of digits as tables."""

import re
from collections import Counter
from dataclasses import replace
from itertools import islice

from hamtorch.io.cells import Table, is_number
from hamtorch.io.options import Options, ReadError, check_value_count

DRAWING, DIGIT_STRINGS = "character grids", "digit strings"
_GROUP = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
# Such as (5), `cell (12, 40)` or x[3].
_NO_LIST = re.compile(r"\([\d.]+\)|(?<=\w) ?\([^()[]*\)|(?<=\w)\[\d+\]")
_WRAPPING = re.compile(r"""\b(?:\w+\.)?(?:array|tensor)\(|dtype=[\w.]+|[\[\](){},;:='"]""")
# From the surest background to the surest ink. Of a drawing's two symbols, the later is 1.
_SYMBOLS = ".·_-□○░⬜oO+xX*%&@●■▓█⬛#"
_INKS = _SYMBOLS[_SYMBOLS.index("+") :] + "1"
_RULE = re.compile(r"([-=_~*+])\1*")
_SEPARATORS = re.compile(r"[\s,;]")
_DIGIT_STRING = re.compile(r"[0-9?]{2,}")
_SAMPLE = 20_000


def from_brackets(text: str) -> Table | None:
    """The innermost lists of `text` as rows, if they hold most of it, as Python and JSON print."""
    sample = text[:_SAMPLE] + "]"
    inner = _GROUP.findall(_NO_LIST.sub("", sample)) if _GROUP.search(sample) else []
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
        if matrix:
            lines.append((number, ""))
        number, end = number + group[1].count("\n"), group.end()
    return Table(
        [line for _, line in lines], [number for number, _ in lines], notation="bracketed lists"
    )


def from_drawing(lines: list[str], shape: tuple[int, ...] | None) -> tuple[Table | None, str]:
    """A drawing in two symbols, or in one on spaces, as 0 and 1; and the symbols for those."""
    head = [line[:_SAMPLE] for line in lines[:200]]
    # Ones that touch, and leave gaps of several sizes, are no numbers.
    ones = {tuple(line.split()) for line in head if "1" in line and not line.strip("1 ")}
    are_ink = len(ones) > 1 and any("111" in "|".join(row) for row in ones)
    alphabet = _SYMBOLS + "1" if are_ink else _SYMBOLS
    is_drawn = re.compile(rf"[{re.escape(alphabet)}?\s,;]+").fullmatch
    drawn = sum(len(_SEPARATORS.sub("", line)) for line in head if is_drawn(line))
    digits = (_digits(line) for line in head if not is_drawn(line))
    if not drawn or drawn <= (4 if are_ink else 1) * sum(digits):
        return None, ""
    rows = [line.rstrip() for line in lines if is_drawn(line)]
    # A rule may be of a third symbol, and one symbol alone on its line may name a letter.
    mixed = [row for row in rows if len(row) > 1 and not _RULE.fullmatch(row)]
    used = {*_SEPARATORS.sub("", "".join(mixed or rows))} - {"?"}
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

    return Table(list(map(rewritten, lines)), range(1, len(lines) + 1), notation=DRAWING), symbols


def with_digits_split(table: Table, options: Options) -> Table:
    """`table` with a cell for each digit, if its values are such as 0110, which is no number."""
    if table.notation or options.pattern_size == 1 or options.label_column == "none":
        return table
    rows = []
    for row in range(min(len(table.lines), 200)):
        cells = (cell for cell in table.filled(row) if is_number(cell) or "?" in cell)
        # A string has a few labels beside it at most.
        if len(numerals := list(islice(cells, 4))) > 3:
            return table
        if numerals:
            rows.append(sorted(numerals, key=len))
    strings = [
        longest
        for *others, longest in rows
        if _DIGIT_STRING.fullmatch(longest) and all(len(cell) < len(longest) for cell in others)
    ]
    if 2 * len(strings) <= len(rows):
        return table
    length, count = Counter(map(len, strings)).most_common(1)[0]
    are_bits = not "".join(strings).strip("01?")
    is_padded = any(string[0] == "0" or "?" in string for string in strings)
    # Round amounts are also written in 0 and 1, but their lengths vary.
    is_long = count == len(strings) and length > (7 if are_bits else 19)
    is_no_number = is_long or (are_bits and is_padded and length > 2)
    has_labels = 2 * sum(len(numerals) > 1 for numerals in rows) > len(rows)
    # A column that is as long as a pattern is one pattern of numbers.
    fits_shape = length in options.widths and (are_bits or count not in options.widths)
    in_grids = "" in table.lines[1 : len(rows)] and (are_bits or is_padded) and not options.count
    if not (is_no_number or ((fits_shape or in_grids) and not has_labels)):
        return table
    if has_labels and options.label_column is None:
        raise ReadError(
            f"{strings[0][:24]} could be a string of digits beside a label, or one number",
            'give label_column="first" or "last" for the label, or label_column="none"',
        )
    mark = re.escape(table.delimiter)
    string = re.compile(rf"(?<![^{mark} ])[0-9?]{{{length // 2 + 1},}}(?![^{mark} ])")
    lines = [string.sub(lambda match: table.delimiter.join(match[0]), line) for line in table.lines]
    return replace(table, lines=lines, notation=DIGIT_STRINGS)


def _digits(text: str) -> int:
    return sum(map(text.count, "0123456789")) + text.count("rue") + text.count("alse")
