"""The least fan-in, or the fewest connections, that real patterns need."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from hamtorch.evaluation import measure_recall
from hamtorch.memories.store import store
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.storing.request import StorageError
from hamtorch.support.checks import check_number
from hamtorch.support.intervals import Share
from hamtorch.support.search import first_that

# The budgets that the search tries are this far apart.
_BUDGET_RATIO = 1.05


class Sized(NamedTuple):
    """The fan-in found, the memory stored with it, and that memory's measured recall."""

    fan_in: int
    memory: Memory
    recall: Share


class Budgeted(NamedTuple):
    """The budget found, the memory stored with it, and that memory's measured recall."""

    connections: int
    memory: Memory
    recall: Share


def smallest_fan_in(
    patterns: Values, recall: float = 0.95, noise: float = 0.05, seed: int = 0, **options: Any
) -> Sized:
    """Search for the least fan-in with which `store` reaches `recall` at this `noise`.

    A fan-in passes only if the lower end of its 95% interval does, so that the recall holds on
    fresh probes. The search calls `store` about ten times; the other arguments are that call's.
    With `damage=`, recall is measured from that damage.

    Shape:
        patterns: (count, ...).
    """
    given = as_patterns(patterns)
    size = given[0].numel()

    def stored(fan_in: int) -> Memory:
        return store(given, fan_in, noise, seed, **options)

    fan_ins, stride = list(range(1, size + 1)), max(1, len(given) // 2)
    return Sized(*_search(fan_ins, stride, stored, recall, noise, seed, options))


def fewest_connections(
    patterns: Values, recall: float = 0.95, noise: float = 0.05, seed: int = 0, **options: Any
) -> Budgeted:
    """Like `smallest_fan_in`, but for the least `connections=`, to within 5%."""
    given, targets = as_patterns(patterns), options.get("targets")
    size = given[0].numel()
    outputs = size if targets is None else as_tensor(targets, "targets").numel() // len(given)
    # Hidden neurons each read and drive at most every position.
    most = max(size * outputs, len(given) * (size + outputs) if options.get("hidden") else 1)

    def stored(connections: int) -> Memory:
        return store(given, noise=noise, seed=seed, connections=connections, **options)

    ladder = range(math.ceil(math.log(most, _BUDGET_RATIO)) + 1)
    budgets = sorted({math.ceil(most / _BUDGET_RATIO**rung) for rung in ladder})
    stride = sum(budget < outputs * (4 + len(given) / 4) for budget in budgets)
    return Budgeted(*_search(budgets, stride, stored, recall, noise, seed, options))


def _search(
    choices: list[int],
    stride: int,
    stored: Callable[[int], Memory],
    recall: float,
    noise: float,
    seed: int,
    options: dict[str, Any],
) -> tuple[int, Memory, Share]:
    """The first of the ascending `choices` whose memory reaches `recall`."""
    check_number("recall", recall, 0, 0.9999)
    damage, probes = options.get("damage"), max(2000, round(20 / (1 - recall)))
    best: list[tuple[int, Memory, Share]] = []

    def enough(place: int) -> bool:
        last = place == len(choices) - 1
        try:
            memory = stored(choices[place])
        except StorageError:
            if last:
                raise
            return False
        flips = round(noise * memory.size) if damage is None else 0
        measured = measure_recall(memory, flips=flips, damage=damage, probes=probes, seed=seed + 1)
        if passed := measured.interval[0] >= recall:
            best[:] = [(choices[place], memory, measured)]
        elif last:
            raise ValueError(
                f"recall is {measured.mean:.1%} even with every connection, short of {recall:.1%}; "
                "store fewer patterns, expect less noise, or use hidden=True"
            )
        return passed

    # Each choice that passes is smaller than the last that did.
    first_that(enough, 0, len(choices) - 1, max(1, stride))
    return best[0]
