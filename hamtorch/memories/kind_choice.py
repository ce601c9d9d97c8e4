"""The rule by which `store` chooses a kind of memory. docs/your-data.md states it for users."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from hamtorch.evaluation import measure_recall
from hamtorch.maths.row_index import RowIndex
from hamtorch.memories.associative import ASSOCIATIVE
from hamtorch.memories.hidden import HIDDEN
from hamtorch.memories.kind import MemoryKind
from hamtorch.memories.registry import kind_named, kind_of
from hamtorch.memories.verification import store_and_verify
from hamtorch.nn.base import Memory
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import REQUIRED_RECALL, StoreRequest
from hamtorch.support.errors import StorageError

# The entry of `settings` that says why the trial ended in hidden neurons.
WHY_HIDDEN = "why_hidden"
# With more levels, one wrong input moves a visible neuron's field by many of them.
_MAX_VISIBLE_LEVELS = 32
# With more positions, dense weights take minutes and gigabytes.
_MAX_VISIBLE_SIZE = 10_000
# Patterns this short are a table's rows, where any one wrong value should be put right, and either
# kind is tiny. There are so few ways to change one value that this many probes meet nearly all.
_MAX_SHORT_SIZE = 10
_SHORT_PROBES, _PROBES = 20_000, 1000
# Declaring a damage must not cost 2 points. Above this share, less its sampling error, it cannot.
_UNBEATABLE_RECALL = 0.99


def required_kind(
    name: str | None, hidden: bool | None, metric: str | None, limited: bool, start: Memory | None
) -> MemoryKind | None:
    """The kind that the arguments of `store` call for, or None if a trial is to decide.

    Args:
        name: The argument `kind`.
        hidden: The argument of that name.
        metric: The argument of that name.
        limited: Whether any limits or stages were given, which are for visible neurons by default.
        start: The memory to add to.
    """
    if not isinstance(hidden, bool | np.bool_ | None):
        raise ValueError(f"hidden must be True, False or None, got {hidden!r}")
    if name is not None and hidden is not None:
        raise ValueError("give only one of kind= and hidden=")
    if name is not None:
        return kind_named(name)
    if hidden is not None:
        return HIDDEN if hidden else ASSOCIATIVE
    if metric is not None:
        return HIDDEN
    if start is not None:
        kind = kind_of(start)
        if kind is not ASSOCIATIVE or _has_limits(cast(AssociativeMemory, start)):
            return kind
    return ASSOCIATIVE if limited else None


def store_as(kind: MemoryKind, request: StoreRequest) -> Memory:
    """The memory of this `kind`, with the options that it was stored under in its `settings`."""
    if kind.store is None:
        raise ValueError(f"the kind {kind.name!r} was registered without store=")
    metric = request.options.metric
    if metric is not None and kind is ASSOCIATIVE:
        raise ValueError(
            "metric= needs hidden neurons, as visible ones do not search their patterns; leave it "
            "out, or use hidden=True"
        )
    if request.start is not None and kind_of(request.start) is not kind:
        request = replace(request, start=None)
    memory = kind.store(request) if kind.verifies else store_and_verify(kind.store, request)
    if metric is not None and getattr(memory, "metric", None) != metric:
        raise ValueError(
            f"the kind {kind.name!r} takes no metric=, as its memory did not keep {metric!r}"
        )
    memory.settings = request.options.to_settings() | memory.settings
    return memory


def store_by_trial(request: StoreRequest) -> Memory:
    """A memory of visible neurons if that recalls enough, and otherwise one of hidden neurons."""
    reason = why_visible_neurons_would_fail(request)
    size = request.patterns[0].numel()
    if reason is None and size > _MAX_VISIBLE_SIZE:
        reason = f"each pattern has {size:,} positions"
    targets = request.targets
    if reason is None and targets is not None and targets.ndim == 1 and len(targets.unique()) > 2:
        # It can pass the trial, and still give a new probe a label between those of its neighbours.
        reason = "one visible neuron would take the labels for amounts"
    visible, recall = None, 0.0
    if reason is None:
        try:
            visible = store_as(ASSOCIATIVE, replace(request, best_effort=False, has_fallback=True))
        except StorageError:
            reason = "visible neurons alone lose some patterns"
        else:
            recall = _trial_recall(visible, request)
            if recall >= _sufficient_recall(request):
                return visible
            # Rounded down, so that a near miss does not read as 100%.
            share = math.floor(1000 * recall) / 1000
            reason = f"visible neurons alone recall only {share:.1%} of damaged probes"
    memory = store_as(HIDDEN, replace(request, options=request.options.without_limits()))
    if (
        visible is not None
        and recall >= REQUIRED_RECALL
        and recall >= _trial_recall(memory, request)
    ):
        return visible
    memory.settings[WHY_HIDDEN] = reason
    return memory


def _sufficient_recall(request: StoreRequest) -> float:
    """The recall at which visible neurons are kept without a trial of hidden ones."""
    if request.patterns[0].numel() <= _MAX_SHORT_SIZE:
        return 1
    return REQUIRED_RECALL if request.options.damage is None else _UNBEATABLE_RECALL


def _trial_recall(memory: Memory, request: StoreRequest) -> float:
    """The share that `memory` recalls from the damage that the request expects."""
    options = request.options
    probes = _SHORT_PROBES if memory.size <= _MAX_SHORT_SIZE else _PROBES
    flips = options.flips(memory.size)
    return measure_recall(
        memory, flips=flips, damage=options.damage, probes=probes, seed=request.seed
    ).mean


def _has_limits(memory: AssociativeMemory) -> bool:
    options = StoreOptions.limits_of(memory)
    return (
        (options.fan_in is not None and options.fan_in < memory.size)
        or options.connections is not None
        or options.wiring != Wiring()
        or memory.layer.bits is not None
    )


def why_visible_neurons_would_fail(request: StoreRequest) -> str | None:
    """A reason why no number of connections between them would do, if one is plain."""
    rows, input_levels = request.patterns.flatten(1), request.levels
    output_levels = input_levels if request.targets is None else Levels.for_neurons(request.targets)
    if input_levels is None or output_levels is None:
        return "the values are continuous"
    expects_damage = request.options.noise > 0 or request.options.damage is not None
    level_count = max(len(input_levels), len(output_levels))
    if expects_damage and level_count > _MAX_VISIBLE_LEVELS:
        return f"the values have {level_count:,} levels"
    varying = int((rows != rows[0]).any(0).sum())
    # A neuron separates about twice as many patterns as it has weights (Cover's limit), and
    # corrects errors for no more than half of those.
    capacity = varying + 2 if expects_damage else 2 * (varying + 2)
    if len(RowIndex(rows[: 2 * capacity]).first) > capacity:
        return f"there are {len(rows):,} patterns, and only {varying:,} positions that vary"
    return None
