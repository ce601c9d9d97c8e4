"""What `recall` says of each probe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hamtorch.io.source import printable
from hamtorch.nn.base import Memory
from hamtorch.nn.result import Recall

# No mark, and then the marks in the order of the totals.
MARKS = (None, "doubtful", "spurious", "unsettled")


class Verdict(NamedTuple):
    """A probe's name, the index and name of the pattern that it reached, and how to take that."""

    probe: str
    pattern: int | None
    name: str | None
    distance: float | None
    mark: str | None

    @property
    def reached(self) -> str:
        """The pattern, as tables and sheets show it."""
        return "-" if self.pattern is None else printable(self.name or str(self.pattern))

    @property
    def caption(self) -> list[str]:
        """The lines under its result on a sheet."""
        if self.pattern is None:
            return [self.mark or ""]
        return [self.reached, f"{self.distance:.2f} {self.mark or ''}"]


class Verdicts:
    """What all the probes came to, as arrays. Only those that are shown become a `Verdict`.

    Attributes:
        patterns: The index of the pattern that each probe reached, or -1.
        distances: How far each was from it.
        marks: The index of each one's mark in `MARKS`.
    """

    def __init__(
        self,
        memory: Memory,
        result: Recall,
        probe_names: Sequence[str] | None,
        max_distance: float | None,
    ) -> None:
        self._pattern_names = memory.names
        self._probe_names = probe_names
        self.patterns = result.pattern.cpu().numpy()
        self.distances = result.distance.cpu().double().numpy()
        doubtful = result.doubtful if max_distance is None else result.distance > max_distance
        lost = self.patterns < 0
        # The first mark that applies is the one given.
        conditions = {
            "unsettled": lost & ~result.converged.cpu().numpy(),
            "spurious": lost & (memory.count > 0),
            "doubtful": doubtful.cpu().numpy(),
        }
        self.marks = np.select(list(conditions.values()), list(map(MARKS.index, conditions)))

    def __len__(self) -> int:
        return len(self.patterns)

    def __getitem__(self, index: int) -> Verdict:
        probe = str(index) if self._probe_names is None else self._probe_names[index]
        pattern, mark = int(self.patterns[index]), MARKS[self.marks[index]]
        if pattern < 0:
            return Verdict(probe, None, None, None, mark)
        name = None if self._pattern_names is None else self._pattern_names[pattern]
        return Verdict(probe, pattern, name, float(self.distances[index]), mark)

    def selection(self, limit: int) -> tuple[list[int], str]:
        """The indices of at most `limit` probes to show, and a title that says which they are.

        Marked probes come first, but leave up to half of the room to the others.
        """
        if len(self) <= limit:
            return list(range(len(self))), f"All {len(self):,} probes"
        marked, others = np.flatnonzero(self.marks), np.flatnonzero(self.marks == 0)
        marked = marked[: max(limit // 2, limit - len(others))]
        title = f"{limit:,} of {len(self):,} probes"
        if len(marked):
            title += f", with {len(marked):,} of the marked ones"
        return sorted(np.concatenate([marked, others])[:limit].tolist()), title

    def mark_list(self) -> list[str | None]:
        """Each probe's mark."""
        return np.array(MARKS, object)[self.marks].tolist()

    def answer_lists(self) -> dict[str, list[Any]]:
        """Each probe's pattern, its name and the distance, with None where it reached none."""
        names = None
        if self._pattern_names is not None:
            names = np.array(self._pattern_names, object)[self.patterns]
        columns: dict[str, Any] = {
            "patterns": self.patterns,
            "names": names,
            "distances": self.distances,
        }
        return {
            key: np.where(self.patterns >= 0, column, np.array(None)).tolist()
            for key, column in columns.items()
        }
