"""The least fan-in, or the fewest connections, that real patterns need."""

import math
from collections.abc import Callable
from typing import Any

from hamtorch.evaluation import measure_recall
from hamtorch.memories.contents import contents_of, on_levels
from hamtorch.memories.kind_choice import WHY_HIDDEN, why_visible_neurons_would_fail
from hamtorch.memories.registry import kind_of
from hamtorch.memories.store import store
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest
from hamtorch.storing.sizing import Budgeted, Sized
from hamtorch.support.checks import check_number
from hamtorch.support.errors import StorageError
from hamtorch.support.intervals import Share
from hamtorch.support.search import first_that

# The budgets that the search tries are this far apart.
_BUDGET_RATIO = 1.05
# A memory at the wanted recall loses this many of its test probes, which makes a narrow interval.
_EXPECTED_MISSES, _MIN_PROBES = 20, 2000
_ARGUMENTS_THAT_SET_THE_KIND = (
    "hidden",
    "kind",
    "metric",
    "start",
    "fan_in",
    "connections",
    "wiring",
    "bits",
    "stages",
)


def smallest_fan_in(
    patterns: Values, recall: float = 0.95, noise: float = 0.05, seed: int = 0, **options: Any
) -> Sized:
    """Search for the least fan-in with which `store` reaches `recall`.

    A fan-in passes only if the lower end of its 95% interval does, so that the recall holds on
    fresh probes. The search calls `store` about ten times. For hidden neurons it measures the
    pruned search, `widen=False`, as that is what goes on a chip.

    Args:
        patterns: Shape (count, ...).
        recall: The share of damaged probes that must settle on their pattern.
        noise: The share of positions that probes have wrong.
        seed: Fixes the result.
        **options: Those of `store`. With `damage=`, recall is measured from that damage.

    Returns:
        The `fan_in`, the `memory` stored with it, and that memory's measured `recall`.

    Raises:
        ValueError: If no fan-in reaches `recall`.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[0] * 8, [1] * 8]
        >>> ham.smallest_fan_in(patterns, recall=0.99, noise=1 / 8, hidden=True).fan_in
        3
    """
    count, size = as_patterns(patterns).flatten(1).shape
    expected = StoreOptions(noise=noise, damage=options.get("damage"))
    store_with = _storer("fan_in", patterns, expected, seed, options)
    fan_ins = list(range(1, size + 1))
    # The search first tries about half as many inputs as there are patterns.
    return Sized(*_search(fan_ins, count // 2, store_with, recall, expected, seed))


def fewest_connections(
    patterns: Values, recall: float = 0.95, noise: float = 0.05, seed: int = 0, **options: Any
) -> Budgeted:
    """Search, to within 5%, for the least `connections=` with which `store` reaches `recall`.

    A budget passes only if the lower end of its 95% interval does, so that the recall holds on
    fresh probes. The search calls `store` about ten times. For hidden neurons it measures the
    pruned search, `widen=False`, as that is what goes on a chip.

    Args:
        patterns: Shape (count, ...).
        recall: The share of damaged probes that must settle on their pattern.
        noise: The share of positions that probes have wrong.
        seed: Fixes the result.
        **options: Those of `store`. With `damage=`, recall is measured from that damage.

    Returns:
        The budget as `connections`, the `memory` stored with it, and its measured `recall`.

    Raises:
        ValueError: If no budget reaches `recall`.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[0] * 8, [1] * 8]
        >>> ham.fewest_connections(patterns, recall=0.99, noise=1 / 8, hidden=True).connections
        14
    """
    count, size = as_patterns(patterns).flatten(1).shape
    targets = options.get("targets")
    outputs = size if targets is None else as_tensor(targets, "targets").numel() // count
    expected = StoreOptions(noise=noise, damage=options.get("damage"))
    store_with = _storer("connections", patterns, expected, seed, options)
    # Enough for every visible connection, or for hidden neurons that read and drive everything.
    most = max(size * outputs, count * (size + outputs))
    powers = range(math.ceil(math.log(most, _BUDGET_RATIO)) + 1)
    budgets = sorted({math.ceil(most / _BUDGET_RATIO**power) for power in powers})
    # The search first tries a budget of about the size that visible neurons need.
    first_guess = sum(budget < outputs * (4 + count / 4) for budget in budgets)
    return Budgeted(*_search(budgets, first_guess, store_with, recall, expected, seed))


def _storer(
    budget_name: str, patterns: Values, expected: StoreOptions, seed: int, options: dict[str, Any]
) -> Callable[[int], Memory]:
    """`store`, as a function of its argument `budget_name`.

    A budget would call for visible neurons. Since it is ours and not the user's, it gets hidden
    ones where visible ones are plainly hopeless.
    """
    reason = None
    if all(options.get(name) is None for name in _ARGUMENTS_THAT_SET_THE_KIND):
        contents = contents_of(patterns, options.get("targets"), None, None, ())
        on_grid = on_levels(contents.patterns, options.get("levels"), None, forgets=False)
        request = StoreRequest[Memory](
            patterns=on_grid.patterns,
            levels=on_grid.levels,
            targets=contents.targets,
            options=expected,
        )
        reason = why_visible_neurons_would_fail(request)
    if reason is not None:
        options = options | {"hidden": True}

    def store_with(budget: int) -> Memory:
        limit: dict[str, Any] = {budget_name: budget}
        memory = store(patterns, noise=expected.noise, seed=seed, **limit, **options)
        if reason is not None:
            memory.settings[WHY_HIDDEN] = reason
        return memory

    return store_with


def _search(
    limits: list[int],
    first_guess: int,
    store_with: Callable[[int], Memory],
    recall: float,
    expected: StoreOptions,
    seed: int,
) -> tuple[int, Memory, Share]:
    """The first of the ascending `limits` whose memory reaches `recall` from `expected` damage.

    `first_guess` is the index in `limits` to try first.
    """
    check_number("recall", recall, 0, 0.9999)
    probes = max(_MIN_PROBES, round(_EXPECTED_MISSES / (1 - recall)))
    best = None

    def is_enough(index: int) -> bool:
        nonlocal best
        is_last = index == len(limits) - 1
        try:
            memory = store_with(limits[index])
        except StorageError:
            if is_last:
                raise
            return False
        measured = measure_recall(
            memory,
            flips=expected.flips(memory.size),
            damage=expected.damage,
            probes=probes,
            seed=seed + 1,
            # The budget is for a chip, which has only the pruned neurons.
            widen=False,
        )
        if measured.interval[0] >= recall:
            # Each limit that passes is smaller than the last that did.
            best = limits[index], memory, measured
            return True
        if is_last:
            or_hidden = "" if kind_of(memory).stores_raw_patterns else ", or use hidden=True"
            raise ValueError(
                f"recall is {measured.mean:.1%} even with every connection, short of {recall:.1%}; "
                f"store fewer patterns or expect less noise{or_hidden}"
            )
        return False

    first_that(is_enough, 0, len(limits) - 1, max(1, first_guess))
    assert best is not None
    return best
