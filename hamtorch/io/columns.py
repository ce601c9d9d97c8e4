"""Tells a table's columns of values from its labels, row numbers and notes."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from hamtorch.io import signs
from hamtorch.io.cells import EMPTY, NUMBER, TRUTH, WORD, Cells
from hamtorch.io.options import AmbiguityError, Options
from hamtorch.io.rows import INDEX_HEADING, LABEL_HEADING, SUMMARY_LABEL, RowLayout

# A heading with such a word may be over labels, or over one more measurement.
_LABEL_WORD = re.compile(
    r"(?i)(.*[\W_])?(label|class|classe|clase|klasse|target|category|outcome|species|cluster"
    r"|group|id)([\W_].*)?"
)
# Such as [1, 5% or "1 (cat)": a value gone wrong, and no label.
_WRAPPED_NUMBER = re.compile(r"[^\w#]*\d+(?:[.,]\d+)?(?:[^\w:.)]*|\s.*)")


@dataclass
class Columns:
    """Those `kept` as values, and the one that `names` the rows, from 0."""

    kept: list[int]
    names: int | None = None
    digit_strings: bool = False
    headings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def value_columns(cells: Cells, rows: RowLayout, options: Options) -> Columns:
    """Trim the table's end columns to its values. An unclear end raises `AmbiguityError`."""
    return _ColumnTrimmer(cells, rows, options).result()


class _ColumnTrimmer:
    def __init__(self, cells: Cells, rows: RowLayout, options: Options) -> None:
        self.cells, self.rows, self.options = cells, rows, options
        self.kinds, self.sample = cells.kinds[rows.body_index], cells.numbers[rows.sample()]
        self.kept = list(range(int(cells.lengths[rows.body_index].max())))
        self.headings = self._headings()
        self.removed: dict[int, str] = {}

    def result(self) -> Columns:
        choice = self.options.label_column
        self._peel(self._margin)
        chosen = None if choice in (None, "none") else self._chosen(str(choice))
        if chosen is not None:
            self._remove(chosen, "labels")
        self._peel(self._without_numbers)
        if choice != "none" and self.headings:
            self._peel(self._by_heading, ends=self.kept)
        strings = [column for column in self.kept[:64] if self._holds_digit_strings(column)]
        joined = bool(strings) and len(self.kept) - len(strings) <= 1
        if joined:
            self._peel(lambda column: None if column in strings else "labels")
        elif choice != "none" and len(self.kept) > 1 and not (self._fits() or self._ragged()):
            if self._counts_rows(self.kept[0]):
                self._remove(self.kept[0], "row numbers")
            if choice is None and len(self.kept) > 2 and not self._fits():
                self._settle_numeric_labels()
        labels = [column for column, what in self.removed.items() if what == "labels"]
        labels.sort(key=lambda at: (at != chosen, not self._headed(at, LABEL_HEADING), at))
        notes = [
            f"{what} in {self._called(column)}"
            + (", kept as names" if column in labels[:1] else "")
            for column, what in sorted(self.removed.items())
            if what != "blanks"
        ]
        if blanks := [*self.removed.values()].count("blanks"):
            notes.append(f"{blanks:,} empty column{'s' * (blanks > 1)}")
        headings = [self.headings[column] for column in self.kept] if self.headings else []
        return Columns(self.kept, next(iter(labels), None), joined, headings, notes)

    def _headings(self) -> list[str]:
        cells, header, width = self.cells, self.rows.header, len(self.kept)
        if header is None:
            return []
        length = int(cells.lengths[header])
        texts = cells.texts(header, length)
        # R writes no heading over its row names.
        ended = (self.kinds[:, -1] != EMPTY).any() and length == width - 1
        shifted = ended and (self.kinds[:, length] >= NUMBER).all() and self._is_index(0)
        return ([""] * int(shifted) + texts + [""] * width)[:width]

    def _is_index(self, column: int) -> bool:
        return bool((self.kinds[:, column] == WORD).all()) or self._ascends(column)

    def _peel(self, judge: Callable[[int], str | None], ends: list[int] | None = None) -> None:
        while len(self.kept) > 1:
            columns = ends or [self.kept[0], self.kept[-1]]
            verdict = next(((at, what) for at in columns if (what := judge(at))), None)
            if verdict is None:
                return
            self._remove(*verdict)

    def _remove(self, column: int, what: str) -> None:
        del self.kept[bisect_left(self.kept, column)]
        self.removed[column] = what

    def _headed(self, column: int, pattern: re.Pattern[str]) -> bool:
        return bool(self.headings and pattern.fullmatch(self.headings[column]))

    def _called(self, column: int) -> str:
        heading = self.headings[column] if self.headings else ""
        return f"column {heading[:24]!r}" if heading else f"column {column + 1}"

    def _fits(self) -> bool:
        """Whether the columns left are as many as a pattern, or a line of its grid, needs."""
        shape = self.options.pattern_shape
        return shape is not None and len(self.kept) in (math.prod(shape), *shape[-1:])

    def _ragged(self) -> bool:
        return bool((self.cells.lengths[self.rows.body_index] <= self.kept[-1]).any())

    def _chosen(self, choice: str) -> int:
        headings = [heading.lower() for heading in self.headings]
        if len(self.kept) == 1:
            raise ValueError("it has one column, so label_column= would leave no values")
        if choice in ("first", "last"):
            return self.kept[0 if choice == "first" else -1]
        headed = headings.index(choice.lower()) if choice.lower() in headings else -1
        column = int(choice) - 1 if choice.isdecimal() else headed
        if column in self.kept:
            return column
        raise ValueError(
            f"it has no column {choice!r}; label_column= takes first, last, none, "
            "a heading or a number from 1"
        )

    def _margin(self, column: int) -> str | None:
        """An empty column is no part of the patterns, unless probes leave it blank as unknown."""
        if (self.kinds[:, column] != EMPTY).any():
            return None
        if self.headings and self.headings[column]:
            return "blanks" if self._odd_heading(column) else None
        size = self.options.pattern_size
        if self.options.gaps and size is not None:
            words = (self.kinds[:, [self.kept[0], self.kept[-1]]] == WORD).any(0).sum()
            if 0 <= size - (len(self.kept) - words) < 1:
                return None
            # Trailing separators are commoner than leading ones.
            if column == self.kept[0] and (self.kinds[:, self.kept[-1]] == EMPTY).all():
                return None
        return "blanks"

    def _without_numbers(self, column: int) -> str | None:
        kinds = self.kinds[:, column]
        if not (kinds == WORD).any() or ((kinds == NUMBER) | (kinds == TRUTH)).any():
            return self._margin(column)
        texts = {self.cells.text(row, column) for row in self.rows.sample()[:50]}
        if all(map(_WRAPPED_NUMBER.fullmatch, texts)):
            return None
        sparse = (kinds == EMPTY).any() and len(self.rows.tops) == 1
        constant = len(texts) == 1 and 2 < len(kinds) <= 50
        return (
            "notes"
            if (sparse or constant) and not self._headed(column, LABEL_HEADING)
            else "labels"
        )

    def _by_heading(self, column: int) -> str | None:
        if self._headed(column, LABEL_HEADING):
            return "labels"
        unheaded = bool(self.headings) and column == self.kept[0] and not self.headings[column]
        if self._headed(column, INDEX_HEADING) or (
            unheaded and all(self.headings[column + 1 :][:2])
        ):
            return "row numbers" if self._ascends(column) else "labels"
        return None

    def _holds_digit_strings(self, column: int) -> bool:
        """Whether cells such as 0110 are digits side by side, and not one number."""
        if self.options.pattern_size == 1:
            return False
        texts = [self.cells.text(row, column) for row in self.rows.body[:1]]
        if not (texts[0].isdecimal() and len(texts[0]) > 1):
            return False
        texts = [self.cells.text(row, column) for row in self.rows.sample()[:100]]
        length, count = Counter(map(len, texts)).most_common(1)[0]
        bits, alone = set("".join(texts)) <= {"0", "1"}, len(self.kept) == 1
        padded = any(text.startswith("0") and len(text) > 1 for text in texts)
        if alone and 2 * count > len(texts):
            return bits or length > 4
        return bits and count == len(texts) and length > 2 and (padded or length > 7)

    def _ascends(self, column: int) -> bool:
        values = self.cells.numbers[self.rows.body_index, column]
        return values[0] in (0, 1) and bool((np.diff(values) == 1).all())

    def _counts_rows(self, column: int) -> bool:
        """Whether `column` runs 0, 1, 2 for longer than values of this table might by chance."""
        count, size = len(self.rows.body), self.options.pattern_size
        if count < (2 if len(self.kept) > 2 else 5) or not self._ascends(column):
            return False
        levels = len(np.unique(self.sample))
        spare = size is not None and len(self.kept) > size
        return spare or (count > 2 and (self._odd_values(column) or levels ** min(count, 20) > 1e4))

    def _settle_numeric_labels(self) -> None:
        """Two signs make an end column the labels; one alone raises `AmbiguityError`."""
        size = self.options.pattern_size
        spare = len(self.kept) - 1 == size
        if size is not None and not spare:
            return
        ends = {"first": self.kept[0], "last": self.kept[-1]}
        hints = {
            end: self._odd_heading(column) + self._odd_values(column)
            for end, column in ends.items()
        }
        end = max(hints, key=hints.__getitem__)
        if hints[end] + (spare and min(hints.values()) == 0) > 1:
            self._remove(ends[end], "totals" if self._adds_up(ends[end]) else "labels")
            if len(self.kept) > 2 and not self._fits():
                self._settle_numeric_labels()
        elif spare:
            raise AmbiguityError(
                f"its rows have {len(self.kept)} values, one more than a pattern",
                'if they hold labels, give label_column="first" or label_column="last"',
            )
        elif hints[end]:
            raise signs.end_column_error(
                {at: self._called(at) for end, at in ends.items() if hints[end]}
            )

    def _odd_heading(self, column: int) -> bool:
        """Whether it alone speaks of labels or totals, or breaks a series, as of pixel0, pixel1."""
        if not self.headings:
            return False
        for pattern in (_LABEL_WORD, SUMMARY_LABEL):
            if self._headed(column, pattern) and not self._headed(
                self.kept[len(self.kept) // 2], pattern
            ):
                return True
        stems = {at: re.sub(r"\d+", "0", self.headings[at].lower()) for at in self.kept[-40:]}
        usual, count = Counter(stems.values()).most_common(1)[0]
        template = re.sub(r"\d+", "0", self.headings[column].lower())
        return "0" in usual and count >= max(3, len(stems) - 3) and template != usual

    def _odd_values(self, column: int) -> bool:
        """Whether `column` holds totals, or integers that the rest of the table would not."""
        inner = [at for at in self.kept[1:-1] or self.kept if at != column]
        if (self.kinds[:, column] == TRUTH).all() != (self.kinds[:, inner[0]] == TRUTH).all():
            return True
        column_values, rest = self.sample[:, column], self.sample[:, inner]
        if signs.off_the_levels(column_values, rest) or self._adds_up(column):
            return True
        # Named columns are measurements, each on its own scale.
        if self.headings and not self._odd_heading(column):
            return False
        return signs.like_labels(column_values, rest, len(self.kept))

    def _adds_up(self, column: int) -> bool:
        others = [at for at in self.kept if at != column]
        return signs.adds_up(self.sample[:, column], self.sample[:, others])
