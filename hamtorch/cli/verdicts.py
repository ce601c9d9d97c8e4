"""What `recall` says of each probe."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hamtorch.io.source import printable
from hamtorch.nn.base import Memory
from hamtorch.nn.result import Recall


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


def verdicts_of(
    memory: Memory,
    probes: Tensor,
    known: Tensor | None,
    result: Recall,
    names: Sequence[str] | None,
    max_distance: float | None,
) -> list[Verdict]:
    """One for each of `probes`, marked "unsettled", "spurious" or "doubtful" if it is."""
    reached, distances = result.pattern.cpu(), result.distance.cpu()
    doubtful = distances > (max_distance or 0.3)
    verdicts = []
    columns = (reached, distances, result.converged, doubtful)
    for index, (pattern, distance, settled, doubt) in enumerate(
        zip(*(column.tolist() for column in columns), strict=True)
    ):
        probe = str(index) if names is None else names[index]
        if pattern >= 0:
            name = None if memory.names is None else memory.names[pattern]
            verdicts.append(Verdict(probe, pattern, name, distance, "doubtful" if doubt else None))
        else:
            mark = "unsettled" if not settled else "spurious" if memory.count else None
            verdicts.append(Verdict(probe, None, None, None, mark))
    return verdicts
