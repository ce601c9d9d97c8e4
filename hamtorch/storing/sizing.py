"""The least fan-in that real patterns need."""

from typing import NamedTuple

from hamtorch.evaluation import measure_recall
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.storing.request import StorageError
from hamtorch.storing.store import store
from hamtorch.support.checks import check_number
from hamtorch.support.intervals import Share
from hamtorch.support.search import first_that


class Sized(NamedTuple):
    """The fan-in found, the memory stored with it, and that memory's measured recall."""

    fan_in: int
    memory: AssociativeMemory
    recall: Share


def smallest_fan_in(
    patterns: Values,
    recall: float = 0.95,
    noise: float = 0.05,
    seed: int = 0,
    *,
    bits: int | None = None,
    levels: Values | None = None,
    progress: bool | None = None,
) -> Sized:
    """Search for the least fan-in with which `store` reaches `recall` at this `noise`.

    A fan-in passes only if the lower end of its 95% interval does, so that the recall holds on
    fresh probes. The search calls `store` about ten times; the other arguments are that call's.

    Shape:
        patterns: (count, ...).
    """
    check_number("recall", recall, 0, 0.9999)
    given = as_patterns(patterns)
    size = given[0].numel()
    best: list[Sized] = []

    def enough(fan_in: int) -> bool:
        try:
            memory = store(given, fan_in, noise, seed, bits=bits, levels=levels, progress=progress)
        except StorageError:
            if fan_in == size:
                raise
            return False
        probes = max(2000, round(20 / (1 - recall)))
        measured = measure_recall(memory, flips=round(noise * size), probes=probes, seed=seed)
        if passed := measured.interval[0] >= recall:
            best[:] = [Sized(fan_in, memory, measured)]
        elif fan_in == size:
            raise ValueError(
                f"recall is {measured.mean:.1%} even with every connection, short of {recall:.1%}; "
                "store fewer patterns, or expect less noise"
            )
        return passed

    # Each fan-in that passes is smaller than the last that did.
    first_that(enough, 1, size, stride=max(1, len(given) // 2))
    return best[0]
