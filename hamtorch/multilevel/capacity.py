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
    neurons_for,
)
from hamtorch.multilevel.storage import check_method, neuron_problems
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import signed_levels
from hamtorch.support.checks import check_integer
from hamtorch.support.devices import on_cpu
from hamtorch.support.intervals import wilson_interval
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

MAX_SIZE, MAX_COUNT = 2000, 4000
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
    that any matrix could store. A seed draws the same sets for every method. The other arguments
    are those of `store`.
    """
    procedure = _procedure(method, bias, limits, adjustments)
    return _measure(
        _study(size, count, levels, thresholds, trials, seed, method), procedure, progress
    )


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
    """`storage_rate` for every combination, with the `ceiling` of each unless that is False.

    Each of the first four arguments is one value or a list of them. Every case is checked before
    any is run. An item of `levels` is the levels or how many there are. An item of `thresholds`
    is the thresholds, their even spacing, or None for the default. The ceiling holds for those
    thresholds, with a bias only if the method uses one.
    """
    procedure = _procedure(method, bias, limits, adjustments)
    axes = {"size": size, "count": count, "levels": levels, "thresholds": thresholds}
    studies = []
    for neurons, patterns, steps, edges in itertools.product(*map(_axis, axes, axes.values())):
        values = signed_levels(steps) if np.ndim(steps) == 0 else steps
        is_spacing = edges is not None and np.ndim(edges) == 0
        stairs = even_thresholds(len(values), edges) if is_spacing else edges
        studies.append(_study(neurons, patterns, values, stairs, trials, seed, method))

    results = []
    for study in studies:
        best = found = _measure(study, procedure, progress)
        if ceiling and method != "solver" and found.rate < 1:
            best = _measure(study, procedure._replace(method="solver"), progress)
        results.append(replace(found, ceiling=best.rate) if ceiling else found)
    return results


def _axis(name: str, values: Any) -> list[Any]:
    axis = list(values) if np.iterable(values) else [values]
    if name == "levels" and len(axis) > 1 and all(isinstance(each, Real) for each in axis):
        # -2, -1, 1, 2 cannot be numbers of levels, so it is one case.
        return [axis] if min(axis) < 2 else axis
    return axis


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
    size, count = (
        check_integer("size", size, 2, MAX_SIZE),
        check_integer("count", count, 1, MAX_COUNT),
    )
    threshold = neurons_for(size, levels, thresholds)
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
    stairs = tuple(threshold.levels.tolist()), tuple(threshold.thresholds.tolist())
    return StorageRate(size, count, *stairs, trials, rate, wilson_interval(rate, trials))


def _solvable(patterns: Tensor, threshold: MultilevelThreshold, bias: bool) -> bool:
    allowed = other_neurons(torch.arange(size := patterns.shape[1]), size)
    return all(neuron.can_store() for neuron in neuron_problems(patterns, threshold, allowed, bias))


def _stored_by_rule(
    sets: Tensor, threshold: MultilevelThreshold, procedure: _Procedure, seed: int
) -> int:
    method, _, limits, adjustments = procedure
    missing = sets
    for stairs in adjusted(threshold.stairs, adjustments):
        options = {"normalised": method == "normalised", "give_up_early": True}
        missing = missing[retry(missing, stairs, limits, seed, **options).failed.any(-1)]
        if len(missing) == 0:
            break
    return len(sets) - len(missing)
