"""How often random sets can be stored."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hamtorch.maths.masks import other_neurons
from hamtorch.multilevel.retry import Limits, adjusted, retry
from hamtorch.multilevel.sets import distinct_patterns, even_thresholds, neurons_for
from hamtorch.multilevel.storage import check_method, neuron_problems
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import signed_levels
from hamtorch.support.checks import check_whole
from hamtorch.support.intervals import wilson_interval
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

MAX_SIZE = 2000
# Sets in a batch: enough to keep the threads busy, few enough to answer Ctrl-C soon.
_BATCH_WORK, _LARGEST_BATCH = 2**20, 250


@dataclass(frozen=True)
class StorageRate:
    """The share of random sets that were stored whole.

    Attributes:
        size: The number of neurons.
        count: The patterns in a set.
        levels: The levels.
        thresholds: The thresholds.
        trials: The sets tried.
        rate: The share stored.
        interval: Its 95% interval.
        ceiling: In a sweep, the share of the same sets that any weights could store.
    """

    size: int
    count: int
    levels: tuple[float, ...]
    thresholds: tuple[float, ...]
    trials: int
    rate: float
    interval: tuple[float, float]
    ceiling: float | None = None


def storage_rate(
    size: int,
    count: int,
    levels: Values = (-2, -1, 1, 2),
    thresholds: Values | None = None,
    trials: int = 1000,
    seed: int = 0,
    *,
    method: str = "delta",
    bias: bool | None = None,
    limits: tuple[int, int, int] = Limits(),
    adjustments: int = 0,
    progress: bool | None = None,
) -> StorageRate:
    """Measure how often `count` random patterns are all stored in `size` neurons.

    The default method is the paper's. `method="solver", bias=False` gives its ceiling: the share
    that any matrix could store. A seed draws the same sets for every method. The other arguments
    are those of `store`.
    """
    bias = check_method(method, bias, adjustments)
    check_whole("size", size, 2, MAX_SIZE)
    check_whole("count", count, 1, 2 * MAX_SIZE)
    check_whole("trials", trials, 1)
    threshold = neurons_for(size, levels, thresholds)
    batch = max(2, min(_LARGEST_BATCH, _BATCH_WORK // (size * count**2)))

    stored = 0
    with progress_bar(trials, "capacity", "set", progress) as bar:
        for done in range(0, trials, batch):
            generator = seeded(seed, "sets", done)
            sets = distinct_patterns(
                count, size, threshold.levels, networks=batch, generator=generator
            )
            sets = sets[: trials - done]
            if method == "solver":
                stored += sum(_solvable(patterns, threshold, bias) for patterns in sets)
            else:
                stored += _stored_by_rule(
                    sets, threshold, method, Limits(*limits), adjustments, seed
                )
            bar.update(len(sets))
    rate = stored / trials
    stairs = tuple(threshold.levels.tolist()), tuple(threshold.thresholds.tolist())
    return StorageRate(size, count, *stairs, trials, rate, wilson_interval(rate, trials))


def sweep(
    size: Iterable[int],
    count: Iterable[int],
    levels: Iterable[int | Sequence[float]],
    thresholds: Iterable[float | Sequence[float] | None] = (None,),
    trials: int = 1000,
    seed: int = 0,
    *,
    method: str = "delta",
    bias: bool | None = None,
    limits: tuple[int, int, int] = Limits(),
    adjustments: int = 0,
    ceiling: bool = True,
    progress: bool | None = None,
) -> list[StorageRate]:
    """`storage_rate` for every combination, with the `ceiling` of each unless that is False.

    An item of `levels` is the levels or how many there are. An item of `thresholds` is the
    thresholds, their even spacing, or None for the default. The ceiling holds for those
    thresholds, with a bias only if the method uses one.
    """
    results = []
    for neurons, patterns, steps, edges in itertools.product(size, count, levels, thresholds):
        values = signed_levels(steps) if isinstance(steps, int) else steps
        stairs = even_thresholds(len(values), edges) if isinstance(edges, int | float) else edges
        case = neurons, patterns, values, stairs, trials, seed
        found = storage_rate(
            *case,
            method=method,
            bias=bias,
            limits=limits,
            adjustments=adjustments,
            progress=progress,
        )
        if ceiling:
            best = found
            if method != "solver" and found.rate < 1:
                best = storage_rate(*case, method="solver", bias=False, progress=progress)
            found = replace(found, ceiling=best.rate)
        results.append(found)
    return results


def _solvable(patterns: Tensor, threshold: MultilevelThreshold, bias: bool) -> bool:
    allowed = other_neurons(torch.arange(size := patterns.shape[1]), size)
    return all(neuron.can_store() for neuron in neuron_problems(patterns, threshold, allowed, bias))


def _stored_by_rule(
    sets: Tensor,
    threshold: MultilevelThreshold,
    method: str,
    limits: Limits,
    adjustments: int,
    seed: int,
) -> int:
    missing = sets
    for stairs in adjusted(threshold.stairs, adjustments):
        options = {"normalised": method == "normalised", "give_up_early": True}
        missing = missing[retry(missing, stairs, limits, seed, **options).failed.any(-1)]
        if len(missing) == 0:
            break
    return len(sets) - len(missing)
