"""How often random sets can be stored."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.masks import other_neurons
from hamtorch.multilevel.retry import Limits, adjusted, check_exact, checked_limits, retry
from hamtorch.multilevel.sets import (
    check_distinct_exist,
    distinct_patterns,
    even_thresholds,
    make_threshold,
)
from hamtorch.multilevel.storage import check_method, neuron_problems
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_list
from hamtorch.patterns.levels import signed_levels
from hamtorch.support.checks import check_integer
from hamtorch.support.devices import on_cpu
from hamtorch.support.intervals import wilson_interval
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# A neuron stores at most about twice as many random patterns as it has inputs.
_MAX_SIZE = 2000
_MAX_COUNT = 2 * _MAX_SIZE
# Sets in a batch: enough to keep the threads busy, few enough to answer Ctrl-C soon.
_BATCH_WORK = 2**20
_LARGEST_BATCH = 250


@dataclass(frozen=True)
class StorageRate:
    """The share of random sets that had every pattern stored.

    Attributes:
        size: The number of neurons.
        count: The patterns in a set.
        levels: The levels.
        thresholds: The thresholds.
        trials: The sets tried.
        rate: The share stored.
        interval: Its 95% interval.
        ceiling: In a sweep, the share of the same sets that any weights could store.

    Example:
        >>> import hamtorch as ham
        >>> result = ham.multilevel.storage_rate(6, 2, trials=5, method="solver")
        >>> result.levels, result.rate
        ((-2.0, -1.0, 1.0, 2.0), 1.0)
    """

    size: int
    count: int
    levels: tuple[float, ...]
    thresholds: tuple[float, ...]
    trials: int
    rate: float
    interval: tuple[float, float]
    ceiling: float | None = None


class _Study(NamedTuple):
    """The checked description of some random sets."""

    size: int
    count: int  # type: ignore[assignment]
    threshold: MultilevelThreshold
    trials: int
    seed: int


class _Procedure(NamedTuple):
    """The checked description of how to store them."""

    method: str
    bias: bool
    limits: Limits
    adjustments: int


@on_cpu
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
    that any matrix could store.

    Args:
        size: The number of neurons, up to 2,000.
        count: The patterns in a set, as `distinct_patterns` draws them.
        levels: The values that a position can take.
        thresholds: One fewer than the levels; by default evenly matched to them.
        trials: The number of sets.
        seed: Fixes the sets, which are the same for every method, and the rule's orderings.
        method: "delta" is the paper's rule, and "normalised" is that rule with a step that suits
            any size. "solver" stores whatever can be stored.
        bias: Whether the solver may use a bias; it does by default.
        limits: The rule's retries (per_pattern, per_group, orderings).
        adjustments: How many other spacings of the thresholds the rule may try after a failure.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        The share of sets that were stored, with its interval, as a `StorageRate`.

    Example:
        >>> import hamtorch as ham
        >>> ham.multilevel.storage_rate(size=6, count=3, trials=5, method="solver").rate
        1.0
    """
    procedure = _procedure(method, bias, limits, adjustments)
    study = _study(size, count, levels, thresholds, trials, seed, method)
    return _measure(study, procedure, progress)


@on_cpu
def sweep(
    size: int | Iterable[int],
    count: int | Iterable[int],
    levels: int | Iterable[int | Sequence[float]],
    thresholds: float | Iterable[float | Sequence[float] | None] | None = None,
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
    """Measure `storage_rate` for every combination of the first four arguments.

    Each of them is one value or a list of values. Every case is checked before any is run.

    Args:
        size: The numbers of neurons.
        count: The numbers of patterns in a set.
        levels: Each item is the levels, or how many `signed_levels` there are.
        thresholds: Each item is the thresholds, their even spacing, or None for the default.
        trials: The number of sets in each case.
        seed: Fixes the sets, which are the same for every method, and the rule's orderings.
        method: "delta" is the paper's rule, and "normalised" is that rule with a step that suits
            any size. "solver" stores whatever can be stored.
        bias: Whether the solver may use a bias; it does by default.
        limits: The rule's retries (per_pattern, per_group, orderings).
        adjustments: How many other spacings of the thresholds the rule may try after a failure.
        ceiling: Whether to also find the share of the same sets that any weights could store. It
            holds for those thresholds, with a bias only if the method uses one.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        A `StorageRate` for each combination. The last argument varies fastest.

    Example:
        >>> import hamtorch as ham
        >>> results = ham.multilevel.sweep(6, [2, 12], levels=4, trials=5, method="solver")
        >>> [(result.count, result.rate) for result in results]
        [(2, 1.0), (12, 0.0)]
    """
    procedure = _procedure(method, bias, limits, adjustments)
    cases = itertools.product(
        as_list(size), as_list(count), _levels_axis(levels), as_list(thresholds)
    )
    studies = []
    for case_size, case_count, case_levels, case_thresholds in cases:
        if np.ndim(case_levels) == 0:
            case_levels = signed_levels(case_levels)
        if case_thresholds is not None and np.ndim(case_thresholds) == 0:
            case_thresholds = even_thresholds(len(case_levels), case_thresholds)
        studies.append(
            _study(case_size, case_count, case_levels, case_thresholds, trials, seed, method)
        )

    results = []
    for study in studies:
        result = _measure(study, procedure, progress)
        if ceiling:
            best = result
            if method != "solver" and result.rate < 1:
                best = _measure(study, procedure._replace(method="solver"), progress)
            result = replace(result, ceiling=best.rate)
        results.append(result)
    return results


def _levels_axis(values: Any) -> list[Any]:
    axis = as_list(values)
    # -2, -1, 1, 2 cannot be numbers of levels, so it is one case.
    is_one_case = len(axis) > 1 and all(isinstance(item, Real) for item in axis) and min(axis) < 2
    return [axis] if is_one_case else axis


def _procedure(
    method: str, bias: bool | None, limits: tuple[int, int, int], adjustments: int
) -> _Procedure:
    bias = check_method(method, bias, adjustments)
    return _Procedure(method, bias, checked_limits(limits), adjustments)


def _study(
    size: int,
    count: int,
    levels: Values,
    thresholds: Values | None,
    trials: int,
    seed: int,
    method: str,
) -> _Study:
    size = check_integer("size", size, 2, _MAX_SIZE)
    count = check_integer("count", count, 1, _MAX_COUNT)
    threshold = make_threshold(size, levels, thresholds)
    check_distinct_exist(count, size, len(threshold.levels))
    if method != "solver":
        check_exact(threshold.stairs, count, size)
    return _Study(
        size, count, threshold, check_integer("trials", trials, 1), check_integer("seed", seed)
    )


def _measure(study: _Study, procedure: _Procedure, progress: bool | None) -> StorageRate:
    size, count, threshold, trials, seed = study
    batch = max(2, min(_LARGEST_BATCH, _BATCH_WORK // (size * count**2)))
    stored = 0
    with progress_bar(trials, "capacity", "set", progress) as bar:
        for done in range(0, trials, batch):
            generator = seeded(seed, "sets", done)
            sets = distinct_patterns(
                count, size, threshold.levels, networks=batch, generator=generator
            )
            sets = sets[: trials - done]
            if procedure.method == "solver":
                stored += sum(_solvable(patterns, threshold, procedure.bias) for patterns in sets)
            else:
                stored += _stored_by_rule(sets, threshold, procedure, seed)
            bar.update(len(sets))
    rate = stored / trials
    levels = tuple(threshold.levels.tolist())
    thresholds = tuple(threshold.thresholds.tolist())
    return StorageRate(size, count, levels, thresholds, trials, rate, wilson_interval(rate, trials))


def _solvable(patterns: Tensor, threshold: MultilevelThreshold, bias: bool) -> bool:
    size = patterns.shape[1]
    allowed = other_neurons(torch.arange(size), size)
    return all(neuron.can_store() for neuron in neuron_problems(patterns, threshold, allowed, bias))


def _stored_by_rule(
    sets: Tensor, threshold: MultilevelThreshold, procedure: _Procedure, seed: int
) -> int:
    normalised = procedure.method == "normalised"
    unstored = sets
    for levels in adjusted(threshold.stairs, procedure.adjustments):
        attempt = retry(
            unstored, levels, procedure.limits, seed, normalised=normalised, give_up_early=True
        )
        unstored = unstored[attempt.failed.any(-1)]
        if len(unstored) == 0:
            break
    return len(sets) - len(unstored)
