"""Tells a table's columns of values from its labels, row numbers, totals and notes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hamtorch.io.cells import Table, counts_from, is_number, is_word
from hamtorch.io.options import Options, ReadError
from hamtorch.patterns.frames import plain_heading

LABEL_HEADING = re.compile(
    r"(?i)(label|name|target|file_?(name)?)s?|class|category|digit|letter|species|outcome|cluster"
)
INDEX_HEADING = re.compile(r"(?i)#|(.+[ _])?id|index|row|unnamed: 0(\.\d+)?")
TOTAL = re.compile(
    r"(?i)(grand |sub|row[ _]?)?(total[se]?|sum)|mean|average|avg"
    r"|summe|gesamt|somme|somma|suma|totaal|итого|合计|合計|mittelwert|moyenne|promedio"
)
_EXTREME = re.compile(r"(?i)(min|max)(imum)?")
_POSITION = re.compile(r"(?i)(pixel|px|bit|neuron|\d+x)[\W_]?\d+")
# Such as [1 or "1 (cat)": a value gone wrong, and no label.
_WRAPPED_NUMBER = re.compile(r"[^\w#]*\d+(?:[.,]\d+)?(?:[^\w:.)]*|\s.*)")


class Columns(NamedTuple):
    """The parts of a table's rows.

    Attributes:
        kept: The columns of values, from 0.
        headings: Theirs, if the table has a header.
        names: The name of each row, if a column gives them.
        left_out: A note on each other column.
    """

    kept: list[int]
    headings: list[str]
    names: list[str]
    left_out: list[str]


def find_columns(body: Table, header: list[str], width: int, options: Options) -> Columns:
    """The columns of `body`, whose longest row has `width` cells."""
    first = [*body.cells(0), *[""] * width][:width]
    # A column without numbers has none in the first row.
    texts = body.columns([column for column, cell in enumerate(first) if not is_number(cell)])
    headings = _headings(body, header, width, texts)
    # A column that the memory has is one of values, whatever is in it.
    wanted = {*map(plain_heading, options.headings or ())}
    texts = {at: cells for at, cells in texts.items() if headings[at].lower() not in wanted}
    filled = [column for column in range(width) if any(texts.get(column, [True]))]
    chosen = chosen_columns(options.label_column, filled, headings)
    set_aside = {
        column: "labels" if 2 * cells.count("") < len(cells) else "notes"
        for column, cells in texts.items()
        if _are_words({*cells} - {""})
    }
    set_aside |= dict.fromkeys(chosen, "labels")
    numeric = [column for column in filled if column not in set_aside]
    if not numeric:
        raise ReadError("it has no column of values beside its labels")
    if options.label_column != "none" and any(headings):
        set_aside |= _by_heading(body, numeric, headings, wanted)
        numeric = [column for column in numeric if column not in set_aside]
    kept = [column for column in range(numeric[0], numeric[-1] + 1) if column not in set_aside]
    # Empty columns at the sides are margins, unless they are the unknown values of probes.
    if options.gaps and len(kept) not in options.widths:
        kept = [
            at for at in range(width) if at not in set_aside and (headings[at] or not header)
        ] or kept

    labels = [at for at in set_aside.keys() - chosen if set_aside[at] in ("labels", "notes")]
    labels.sort(key=lambda at: (not LABEL_HEADING.fullmatch(headings[at]), set_aside[at], at))
    naming = chosen if len(chosen) == 1 else labels[:1]
    left_out = [
        f"{what} in column {repr(headings[at][:24]) if headings[at] else at + 1}"
        + (", kept as names" if at in naming else "")
        for at, what in sorted(set_aside.items())
    ]
    if margins := width - len(kept) - len(set_aside):
        left_out.append(f"{margins:,} empty column{'s' * (margins > 1)}")
    names = [as_name(cell) for at in naming for cell in texts.get(at) or body.columns([at])[at]]
    return Columns(kept, [headings[at] for at in kept] if any(headings) else [], names, left_out)


def chosen_columns(choice: str | None, columns: Sequence[int], headings: list[str]) -> list[int]:
    """Those of `columns`, from 0, that `label_column=` names."""
    if choice in (None, "none"):
        return []
    names = [heading.lower() for heading in headings]
    if choice in ("first", "last"):
        return [columns[0 if choice == "first" else -1]]
    if span := re.fullmatch(r"(\d{1,9})(?:[:-](\d{1,9}))?", str(choice)):
        start, stop = int(span[1]) - 1, int(span[2] or span[1])
        if columns[0] <= start < stop <= columns[-1] + 1:
            return list(range(start, stop))
    if str(choice).lower() in names:
        return [names.index(str(choice).lower())]
    raise ReadError(
        f"it has no column {choice!r}; label_column= takes first, last, none, a heading, "
        "a number from 1, or a range such as 3:5"
    )


def as_name(cell: str) -> str:
    """A label as it was written, but with 7.0 as 7."""
    is_integer = "." in cell and re.fullmatch(r"-?\d+\.0+(e\+\d\d)?", cell)
    return f"{float(cell):.0f}" if is_integer else cell


def series_numbers(headings: Sequence[str]) -> list[int] | None:
    """The numbers in headings such as pixel0, pixel1; None if they are no such series."""
    parts = [re.split(r"(\d{1,9})", heading.lower()) for heading in headings]
    if {len(part) for part in parts} != {3} or len({(part[0], part[2]) for part in parts}) > 1:
        return None
    return [int(part[1]) for part in parts]


def _headings(body: Table, header: list[str], width: int, texts: dict[int, list[str]]) -> list[str]:
    """A heading or a blank for each column. R writes none over its row names."""
    if len(header) == width - 1 and any(map(is_number, texts.get(width - 1, ["0"]))):
        index = body.columns([0])[0]
        # Two bits may well be 0 and 1.
        counts = counts_from(1, index) or (len(index) > 2 and counts_from(0, index))
        has_row_names = is_word(index[0]) or counts
        header = ["", *header] if has_row_names and len(header) > 1 else []
    return [*header, *[""] * width][:width]


def _are_words(cells: set[str]) -> bool:
    if any(map(is_number, cells)):
        return False
    return any(is_word(cell) and not _WRAPPED_NUMBER.fullmatch(cell) for cell in cells)


def _by_heading(
    body: Table, columns: list[int], headings: list[str], wanted: set[str]
) -> dict[int, str]:
    """Those of the `columns` of numbers whose heading says that they are not values."""
    names = {column: headings[column].lower() for column in columns}
    if wanted and wanted <= {*names.values()}:
        return {column: "labels" for column, name in names.items() if name not in wanted}
    indices = [column for column in columns if INDEX_HEADING.fullmatch(names[column])]
    if not names[columns[0]] and all(names[column] for column in columns[1:3]):
        indices.append(columns[0])
    set_aside = {
        column: "row numbers" if counts_from(0, cells) or counts_from(1, cells) else "labels"
        for column, cells in body.columns(indices).items()
    }
    set_aside |= {column: "labels" for column in columns if LABEL_HEADING.fullmatch(names[column])}
    rest = [column for column in columns if column not in set_aside]
    # Beside a minimum or a maximum, a mean is one more measurement.
    if not any(map(_EXTREME.fullmatch, headings)):
        while len(rest) > 2 and TOTAL.fullmatch(names[rest[-1]]):
            set_aside[rest.pop()] = "totals"
    for end in (rest[0], rest[-1]) if len(rest) > 3 else ():
        others = [names[column] for column in rest if column != end]
        is_beside_pixels = not _POSITION.fullmatch(names[end]) and all(
            map(_POSITION.fullmatch, others)
        )
        if is_beside_pixels or (names[end] == "y" and series_numbers(others)):
            set_aside[end] = "labels"
    # A file of targets has nothing but labels.
    return set_aside if rest else dict(list(set_aside.items())[:-1])
