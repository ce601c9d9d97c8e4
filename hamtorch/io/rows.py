"""Tells a table's rows of values from its titles, header, totals and notes."""

import re
from dataclasses import dataclass, field

import numpy as np

from hamtorch.io.cells import EMPTY, NUMBER, WORD, Cells
from hamtorch.io.options import DoubtError, Options

LABEL_HEADING = re.compile(r"(?i)label|name|class|target|category|digit|letter|file_?(name)?")
INDEX_HEADING = re.compile(r"(?i)#|id|index|row|unnamed: 0(\.\d+)?")
SUMMARY_LABEL = re.compile(r"(?i)(grand |sub)?totals?|sum|mean|average")
_SAMPLE_VALUES = 2**17


@dataclass
class Rows:
    """Which rows of `cells` are what.

    Attributes:
        body: The rows of values.
        header: The row of column names.
        tops: Where in `body` each block starts. Blank lines and titles divide blocks.
        titles: The row that names each block, or None.
    """

    cells: Cells
    body: list[int]
    header: int | None = None
    tops: list[int] = field(default_factory=list)
    titles: list[int | None] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def place(self) -> slice | list[int]:
        """`body` as an index, which copies nothing if it can."""
        first, last = self.body[0], self.body[-1]
        return slice(first, last + 1) if last - first + 1 == len(self.body) else self.body

    def sample(self) -> list[int]:
        """Enough evenly spread rows of the body to judge its values by."""
        most = max(200, _SAMPLE_VALUES // self.cells.numbers.shape[1])
        return self.body[:: len(self.body) // most + 1]

    def text(self, row: int) -> str:
        """The first cells of `row` that are not empty."""
        filled = np.flatnonzero(self.cells.kinds[row] != EMPTY)[:8]
        return " ".join(self.cells.text(row, int(column)) for column in filled)

    def note(self, what: str, row: int) -> str:
        """Describes `row` for the account of what was left out."""
        text = self.text(row)
        return f"{what} on line {self.cells.lines[row]} ({text[:24]}{'...' * (len(text) > 24)})"


def pattern_rows(cells: Cells, options: Options) -> Rows:
    """The rows of `cells`, sorted. A row that could be a pattern or not is a doubt."""
    wordy = _wordy(cells)
    lines = np.asarray(cells.lines)
    first, last = options.rows or (1, None)
    chosen = (lines >= first) & (lines <= (last or lines[-1]))
    rows = Rows(cells, np.flatnonzero(chosen & ~wordy).tolist())
    if not rows.body:
        raise ValueError("the file has no rows of numbers" + " in those rows=" * (not chosen.all()))
    summaries = []
    if options.rows is None:
        if len(rows.body) > 1 and (_gives_sizes(rows) or _is_header(rows, options)):
            rows.body.pop(0)
        while _is_summary(rows):
            summaries.append(rows.body.pop())
        if options.expected is None:
            _doubt_odd_ends(rows)
    above = list(range(rows.body[0]))
    _find_blocks(rows, above)
    usual = (cells.kinds[rows.body[0]] != EMPTY).sum()
    # Of several rows of headings, the fullest with the most distinct names is the header.
    full = [row for row in above[-3:] if usual <= 2 * (cells.kinds[row] != EMPTY).sum() + 1]
    full = [row for row in full if cells.lengths[row] >= cells.lengths[rows.body[0]] - 2]
    if full and (wordy[full].any() or _is_ramp(cells, full[-1])):
        rows.header = max(full, key=lambda row: len({cells.text(row, at) for at in range(8)}))
    kinds = {rows.header: "header"} | dict.fromkeys(summaries, "total or mean")
    outside = [*above, *range(rows.body[-1] + 1, len(lines))]
    rows.left_out += [rows.note(kinds[row], row) for row in outside if row in kinds]
    rows.left_out += [
        rows.note("title" if row < rows.body[0] else "note", row)
        for row in outside
        if row not in kinds and (wordy[row] or chosen[row])
    ]
    if skipped := int((~chosen & ~wordy).sum()):
        rows.left_out.append(f"{skipped:,} lines of numbers outside the chosen rows")
    return rows


def _wordy(cells: Cells) -> np.ndarray:
    """Which rows are words: those with no values, or with too few and words where none belong."""
    values = (cells.kinds >= NUMBER).sum(1, np.int32)
    if not values.any():
        return values == 0
    ranked = np.sort(values[values > 0])
    usual = ranked[len(ranked) * 3 // 4]
    wordy, short = values == 0, np.flatnonzero((values > 0) & (2 * values < usual))
    full = np.flatnonzero(values >= usual)
    labels = (cells.kinds[full[:100]] < NUMBER).all(0)
    for row in short:
        words = cells.kinds[row] == WORD
        wordy[row] = (words & ~labels).any() or (words.any() and row < full[0] - 1)
    # Lone numbers over several blocks name them, as those of digits do.
    lone = short[cells.lengths[short] == 1]
    if len(lone) > 1 and lone[0] < full[0] and lone[-1] < full[-1]:
        wordy[lone] = True
    return wordy


def _gives_sizes(rows: Rows) -> bool:
    """Whether the first row is such as `5 5 3`: unlike the rest, and counting their values."""
    cells, (first, second) = rows.cells, rows.body[:2]
    if cells.lengths[first] > 3 or cells.lengths[first] == cells.lengths[second]:
        return False
    counts = len(rows.body) - 1, (cells.kinds[rows.body[1:]] >= NUMBER).sum()
    return np.nanprod(cells.numbers[first], dtype=float) in counts


def _is_header(rows: Rows, options: Options) -> bool:
    """Whether a first row of numbers names the columns, as pandas' 0, 1, 2 does."""
    cells, first = rows.cells, rows.body[0]
    ends = [cells.text(first, column) for column in (0, int(cells.lengths[first]) - 1)]
    if first > 0 and 2 * (cells.kinds[first - 1] == WORD).sum() > max(4, cells.lengths[first]):
        return False
    if not _is_ramp(cells, first):
        return first == 0 and any(end.lower() == "label" for end in ends)
    ramp = cells.numbers[first][cells.kinds[first] == NUMBER]
    cornered = ends[0] == "" != cells.text(rows.body[1], 0)
    if cornered or any(
        LABEL_HEADING.fullmatch(end) or INDEX_HEADING.fullmatch(end) for end in ends
    ):
        return True
    rest = cells.numbers[rows.sample()[1:]]
    if not (rest := rest[np.isfinite(rest)]).size:
        return True
    counts = ramp[0] in (0, 1) and ramp[1] - ramp[0] == 1
    if counts and not np.isin(ramp, rest).all() and ramp[-1] != rest.max():
        return True
    if counts or not rest.min() <= np.median(ramp) <= rest.max():
        raise _end_in_doubt(rows, 0, "counts upwards, so it could be a header or a pattern")
    return False


def _is_ramp(cells: Cells, row: int) -> bool:
    steps = np.diff(cells.numbers[row][cells.kinds[row] == NUMBER])
    return len(steps) > 1 and steps[0] > 0 and bool(np.allclose(steps, steps[0]))


def _is_summary(rows: Rows) -> bool:
    """Whether the last row is the total or mean of the others, by its label and its values."""
    if len(rows.body) < 3:
        return False
    cells, last = rows.cells, rows.body[-1]
    labels = [cells.text(last, int(at)) for at in np.flatnonzero(cells.kinds[last] == WORD)[:3]]
    named = any(SUMMARY_LABEL.fullmatch(label.rstrip(":")) for label in labels)
    table, values = cells.numbers[rows.place][:-1], cells.numbers[last]
    adds_up = False
    # A mean may have a total above it, and the other way round.
    for others in (table, table[:-1]) if named else (table,):
        totals = others.sum(0, np.float64)
        compared = np.flatnonzero(np.isfinite(totals) & np.isfinite(values))
        for expected, slack in ((totals, 1e-6), (totals / len(others), 0.006)):
            agree = np.isclose(values, expected, rtol=1e-6, atol=slack)[compared]
            # Numbered labels at the ends need not add up.
            adds_up |= bool(agree[2:-1].all() and agree.sum() >= min(3, max(1, len(compared))))
    if named and adds_up:
        return True
    if named:
        raise _end_in_doubt(rows, -1, f"is called {labels[0]!r}, so it may not be a pattern")
    if adds_up:
        inner = compared[1:] if len(compared) > 3 else compared
        seen = table[:: len(table) // 2000 + 1, inner]
        spread = np.ptp(seen)
        distinct = np.isin(values[inner], seen).all() or spread < 0.1
        if not distinct:
            raise _end_in_doubt(rows, -1, "is the total or mean of the others")
    return False


def _doubt_odd_ends(rows: Rows) -> None:
    """An end row with values of its own, in a table of two levels, is probably no pattern."""
    if len(rows.body) < 4:
        return
    numbers = rows.cells.numbers
    levels = np.unique(numbers[rows.sample()[1:-1], 2:-1])
    levels = levels[np.isfinite(levels)]
    for end in (0, -1) if len(levels) == 2 and numbers.shape[1] > 7 else ():
        values = numbers[rows.body[end], 2:-1]
        if len(np.setdiff1d(values[np.isfinite(values)], levels)) > 1:
            raise _end_in_doubt(rows, end, "has other values than the rest, so may be no pattern")


def _end_in_doubt(rows: Rows, end: int, doubt: str) -> DoubtError:
    lines = [rows.cells.lines[row] for row in rows.body]
    without = lines[1:] if end == 0 else lines[:-1]
    return DoubtError(
        f"line {lines[end]} {doubt}",
        f'give rows="{without[0]}:{without[-1]}" to leave it out, '
        f'or rows="{lines[0]}:{lines[-1]}" to keep it',
    )


def _find_blocks(rows: Rows, above: list[int]) -> None:
    """Fill in `tops` and `titles`. Words amid values must head each block, or repeat the top."""
    cells, body = rows.cells, np.array(rows.body)
    after_words = np.diff(body, prepend=body[0] - 1) > 1
    tops = np.flatnonzero(after_words | np.asarray(cells.breaks)[body] | (body == body[0]))
    rows.tops, rows.titles = tops.tolist(), [None] * len(tops)
    if not after_words.any():
        return
    amid = np.setdiff1d(np.arange(body[0], body[-1]), body).tolist()
    repeated = {rows.text(row) for row in above[-3:]}
    if all(rows.text(row) in repeated for row in amid):
        rows.left_out += [rows.note("repeated header", row) for row in amid]
    elif above and after_words[tops[1:]].all() and _alike(cells, [above[-1], *amid]):
        rows.titles = (body[tops] - 1).tolist()
        rows.left_out += [rows.note("note", row) for row in sorted({*amid} - {*rows.titles})]
        above.pop()
    else:
        raise DoubtError(
            f"line {cells.lines[amid[0]]}: {rows.text(amid[0])[:20]!r} is not a row of numbers",
            "mend it, or choose the lines to read with rows=",
        )


def _alike(cells: Cells, titles: list[int]) -> bool:
    """Whether `titles` are all short, unlike a header or a row of faulty values."""
    return bool(((cells.kinds[titles] != EMPTY).sum(1) <= 4).all())
