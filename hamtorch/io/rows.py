"""Tells a table's rows of values from its titles, header, totals and notes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hamtorch.io.cells import EMPTY, NUMBER, WORD, Cells
from hamtorch.io.options import AmbiguityError, Options
from hamtorch.io.signs import adds_up, sampling_step

LABEL_HEADING = re.compile(r"(?i)(label|name|target|file_?(name)?)s?|class|category|digit|letter")
INDEX_HEADING = re.compile(r"(?i)#|id|index|row|unnamed: 0(\.\d+)?")
SUMMARY_LABEL = re.compile(
    r"(?i)(grand |sub|row[ _]?)?(total[se]?|sum)|mean|average|avg"
    r"|summe|gesamt|somme|somma|suma|totaal|итого|合计|合計|mittelwert|moyenne|promedio"
)
# These are also names, as Max is, so they count only if their values agree.
_STATISTICS: dict[str, Callable[..., Any]] = {
    "all": np.sum,
    "min": np.min,
    "max": np.max,
    "median": np.median,
    **dict.fromkeys(["std", "sd", "stdev"], partial(np.std, ddof=1)),
}


@dataclass
class RowLayout:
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
    def body_index(self) -> slice | list[int]:
        """`body` as an index, which copies nothing if it can."""
        first, last = self.body[0], self.body[-1]
        return slice(first, last + 1) if last - first + 1 == len(self.body) else self.body

    def sample(self) -> list[int]:
        """Enough evenly spread rows of the body to judge its values by."""
        return self.body[:: sampling_step(len(self.body), self.cells.numbers.shape[1])]

    def text(self, row: int) -> str:
        """The first cells of `row` that are not empty."""
        filled = np.flatnonzero(self.cells.kinds[row] != EMPTY)[:8]
        return " ".join(self.cells.text(row, int(column)) for column in filled)

    def note(self, what: str, row: int) -> str:
        """Describes `row` for the account of what was left out."""
        text = self.text(row)
        return f"{what} on line {self.cells.lines[row]} ({text[:24]}{'...' * (len(text) > 24)})"


def pattern_rows(cells: Cells, options: Options) -> RowLayout:
    """Classify the rows of `cells`. Raises `AmbiguityError` if a row's role is unclear."""
    wordy = _wordy(cells)
    lines = np.asarray(cells.lines)
    first, last = options.rows or (1, None)
    chosen = (lines >= first) & (lines <= (last or lines[-1]))
    rows = RowLayout(cells, np.flatnonzero(chosen & ~wordy).tolist())
    if not rows.body:
        where = "" if chosen.all() else " in those rows="
        raise ValueError(f"the file has no rows of numbers{where}")
    summaries, numbered = [], None
    if options.rows is None:
        if len(rows.body) > 1 and _gives_sizes(rows):
            rows.body.pop(0)
        elif len(rows.body) > 1 and _is_header(rows):
            numbered = rows.body.pop(0)
        while _is_statistic(rows) or _is_summary(rows):
            summaries.append(rows.body.pop())
        if options.expected is None:
            _refuse_odd_end_rows(rows)
    above = list(range(rows.body[0]))
    _find_blocks(rows, above)
    usual = (cells.kinds[rows.body[0]] != EMPTY).sum()
    # Of several rows of headings, the fullest with the most distinct names is the header.
    full = [row for row in above[-3:] if usual <= 2 * (cells.kinds[row] != EMPTY).sum() + 1]
    full = [row for row in full if cells.lengths[row] >= cells.lengths[rows.body[0]] - 2]
    if full and (wordy[full].any() or numbered in full or _is_ramp(cells, full[-1])):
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


def _gives_sizes(rows: RowLayout) -> bool:
    """Whether the first row is such as `5 5 3`: unlike the rest, and counting their values."""
    cells, (first, second) = rows.cells, rows.body[:2]
    if cells.lengths[first] > 3 or cells.lengths[first] == cells.lengths[second]:
        return False
    counts = len(rows.body) - 1, (cells.kinds[rows.body[1:]] >= NUMBER).sum()
    return np.nanprod(cells.numbers[first], dtype=float) in counts


def _is_header(rows: RowLayout) -> bool:
    """Whether a first row of numbers names the columns, as pandas' 0, 1, 2 does."""
    cells, first = rows.cells, rows.body[0]
    ends = [cells.text(first, column) for column in (0, int(cells.lengths[first]) - 1)]
    if first > 0 and 2 * (cells.kinds[first - 1] == WORD).sum() > max(4, cells.lengths[first]):
        return False
    cornered = ends[0] == "" != cells.text(rows.body[1], 0)
    if not _is_ramp(cells, first):
        # pandas heads a series, or a frame of two, with too few numbers to show a ramp.
        series = cornered and (cells.lengths[first] == 2 or cells.texts(first, 3) == ["", "0", "1"])
        return first == 0 and (series or any(end.lower() == "label" for end in ends))
    ramp = cells.numbers[first][cells.kinds[first] == NUMBER]
    if cornered or any(
        LABEL_HEADING.fullmatch(end) or INDEX_HEADING.fullmatch(end) for end in ends
    ):
        return True
    rest = cells.numbers[rows.sample()[1:]]
    if not (rest := rest[np.isfinite(rest)]).size:
        return True
    counts = ramp[0] in (0, 1) and (np.diff(ramp) == 1).all()
    if counts and not np.isin(ramp, rest).all() and ramp[-1] != rest.max():
        return True
    if counts or not rest.min() <= np.median(ramp) <= rest.max():
        raise _end_row_error(rows, 0, "counts upwards, so it could be a header or a pattern")
    return False


def _is_ramp(cells: Cells, row: int) -> bool:
    steps = np.diff(cells.numbers[row][cells.kinds[row] == NUMBER])
    # Times and wavelengths are often rounded or uneven.
    rising = len(steps) > 1 and (steps > 0).all()
    return bool(rising and (len(steps) > 7 or np.allclose(steps, steps[0])))


def _labels(cells: Cells, row: int) -> list[str]:
    words = np.flatnonzero(cells.kinds[row] == WORD)[:3]
    return [cells.text(row, int(at)).rstrip(":") for at in words]


def _without_summaries(rows: RowLayout) -> np.ndarray:
    """The values of the body, less the rows at its end whose labels speak of statistics."""
    count = len(rows.body) - 1
    while count > 2 and any(
        SUMMARY_LABEL.fullmatch(label) or label.lower() in _STATISTICS
        for label in _labels(rows.cells, rows.body[count - 1])
    ):
        count -= 1
    return rows.cells.numbers[rows.body_index][:count]


def _is_statistic(rows: RowLayout) -> bool:
    """Whether the last row is such as the maximum of the others, by its label and its values."""
    cells, last = rows.cells, rows.body[-1]
    for label in _labels(cells, last) if len(rows.body) > 2 else ():
        if statistic := _STATISTICS.get(label.lower()):
            expected, values = statistic(_without_summaries(rows), axis=0), cells.numbers[last]
            compared = np.isfinite(expected) & np.isfinite(values)
            return compared.sum() > 2 and np.allclose(
                values[compared], expected[compared], 1e-5, 0.006
            )
    return False


def _is_summary(rows: RowLayout) -> bool:
    """Whether the last row is the total or mean of the others, by its label and its values."""
    if len(rows.body) < 3:
        return False
    cells, last = rows.cells, rows.body[-1]
    labels = _labels(cells, last)
    named = any(map(SUMMARY_LABEL.fullmatch, labels))
    table, values = cells.numbers[rows.body_index][:-1], cells.numbers[last]
    agrees = False
    # A mean may have a total above it, and the other way round.
    for others in (table, _without_summaries(rows)) if named else (table,):
        totals = others.sum(0, np.float64)
        compared = np.flatnonzero(np.isfinite(totals) & np.isfinite(values))
        for expected, slack in ((totals, 1e-6), (totals / len(others), 0.006)):
            agree = np.isclose(values, expected, rtol=1e-6, atol=slack)[compared]
            # Numbered labels at the ends need not add up.
            agrees |= bool(agree[2:-1].all() and agree.sum() >= min(3, max(1, len(compared))))
    if named and agrees:
        return True
    if named:
        raise _end_row_error(rows, -1, f"is called {labels[0]!r}, so it may not be a pattern")
    # One or two numbers often agree by chance.
    if agrees and len(compared) > 2:
        inner = compared[1:] if len(compared) > 3 else compared
        seen = table[:: len(table) // 2000 + 1, inner]
        spread = np.ptp(seen)
        distinct = np.isin(values[inner], seen).all() or spread < 0.1
        if not distinct:
            raise _end_row_error(rows, -1, "is the total or mean of the others")
    return False


def _refuse_odd_end_rows(rows: RowLayout) -> None:
    """A total on top, or an end row off the two levels of the rest, is probably no pattern."""
    if len(rows.body) < 4:
        return
    numbers = rows.cells.numbers
    few = numbers[rows.body_index, 1:64]
    few = few[:, np.isfinite(few).all(0)]
    if adds_up(few[0], few[1:].T):
        raise _end_row_error(rows, 0, "is the total or mean of the others")
    levels = np.unique(numbers[rows.sample()[1:-1], 2:-1])
    levels = levels[np.isfinite(levels)]
    for end in (0, -1) if len(levels) == 2 and numbers.shape[1] > 7 else ():
        values = numbers[rows.body[end], 2:-1]
        if len(np.setdiff1d(values[np.isfinite(values)], levels)) > 1:
            raise _end_row_error(rows, end, "has other values than the rest, so may be no pattern")


def _end_row_error(rows: RowLayout, end: int, reason: str) -> AmbiguityError:
    lines = [rows.cells.lines[row] for row in rows.body]
    if lines[0] == lines[-1]:
        return AmbiguityError(
            f"a list on line {lines[0]} {reason}", "save the patterns alone, as rows"
        )
    without = lines[1:] if end == 0 else lines[:-1]
    return AmbiguityError(
        f"line {lines[end]} {reason}",
        f'give rows="{without[0]}:{without[-1]}" to leave it out, '
        f'or rows="{lines[0]}:{lines[-1]}" to keep it',
    )


def _find_blocks(rows: RowLayout, above: list[int]) -> None:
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
        raise AmbiguityError(
            f"line {cells.lines[amid[0]]}: {rows.text(amid[0])[:20]!r} is not a row of numbers",
            "mend it, or choose the lines to read with rows=",
        )


def _alike(cells: Cells, titles: list[int]) -> bool:
    """Whether `titles` are all short, unlike a header or a row of faulty values."""
    return bool(((cells.kinds[titles] != EMPTY).sum(1) <= 4).all())
