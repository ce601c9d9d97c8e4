"""Chooses the kind of memory for a request."""

from dataclasses import replace

import torch

from hamtorch.evaluation import measure_recall
from hamtorch.maths.separability import is_unlearnable
from hamtorch.memories.hidden.storing import store_hidden
from hamtorch.nn.base import Memory
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.patterns.levels import Levels
from hamtorch.storing.request import Request, StorageError
from hamtorch.storing.wiring import Wiring

_WANTED_RECALL = 0.95
# Past these, a memory without hidden neurons is not tried: one wrong input moves a field by many
# levels, or its dense weights take minutes and gigabytes.
_MOST_LEVELS, _MOST_POSITIONS = 32, 10_000
_SAMPLED_NEURONS = 3


def store_as(request: Request, hidden: bool | None) -> Memory:
    """The memory of the kind that `hidden` asks for, or of the kind that works.

    Where it chose hidden neurons by itself, the memory's `settings["why_hidden"]` says why.
    """
    if hidden is None and isinstance(request.start, HiddenMemory):
        hidden = True
    if hidden:
        return store_hidden(request)
    if hidden is not None or _is_wired(request):
        return _store_visible(request)
    why = _hopeless(request)
    if why is None:
        try:
            memory = _store_visible(replace(request, best_effort=False, polish=True))
        except StorageError:
            why = "visible neurons alone lose some patterns"
        else:
            recall = _recall(memory, request)
            if recall >= _WANTED_RECALL:
                return memory
            why = f"visible neurons alone recall only {recall:.1%} of damaged probes"
    memory = store_hidden(request)
    memory.settings["why_hidden"] = why
    return memory


def _is_wired(request: Request) -> bool:
    """Whether the request, or the memory that it starts from, limits the connections."""
    limits: list[object] = [request.fan_in, request.connections, request.wiring, request.bits]
    if (start := request.start) is not None:
        pruned = (start.settings.get("fan_in") or start.size) < start.size
        limits += [pruned, start.settings.get("connections"), start.facts()["bits"]]
        limits += Wiring.from_settings(start.settings).settings()
    return any(limits)


def _hopeless(request: Request) -> str | None:
    """Why a memory without hidden neurons is not worth training, if that is plain."""
    rows, levels = request.patterns.flatten(1), request.levels
    damaged = request.noise > 0 or request.damage is not None
    if request.targets is not None:
        levels = Levels.for_neurons(request.targets)
    if levels is None or request.levels is None:
        return "the values are continuous"
    if damaged and (most := max(len(levels), len(request.levels))) > _MOST_LEVELS:
        return f"the values have {most:,} levels"
    if rows.shape[1] > _MOST_POSITIONS:
        return f"each pattern has {rows.shape[1]:,} positions"
    varying = int((rows != rows[0]).any(0).sum())
    load = (varying + 2) * (1 if damaged else 2)
    if len(rows) > load and len(rows[: 2 * load].unique(dim=0)) > load:
        return f"there are {len(rows):,} patterns, and only {varying:,} positions that vary"
    return None


def _recall(memory: Memory, request: Request) -> float:
    flips = round(request.noise * memory.size) if request.damage is None else 0
    return measure_recall(memory, flips=flips, damage=request.damage, seed=request.seed).mean


def _store_visible(request: Request) -> Memory:
    if request.targets is None and request.levels is None:
        raise ValueError(
            "the patterns look continuous, which needs hidden=True; or round them with levels=4"
        )
    if request.targets is None and not request.best_effort:
        _refuse_overload(request)
    # Lightning takes seconds to import, and hidden memories do without it.
    from hamtorch.memories.associative.storing import store_recurrent

    start, kept, forgets = request.start, request.kept, request.forgets
    if isinstance(start, HiddenMemory):
        request = replace(request, start=None)
    memory = store_recurrent(request)
    if start is not None and forgets and not request.best_effort:
        _check_forgotten(memory, start, kept)
    return memory


def _refuse_overload(request: Request) -> None:
    """Raise if a sampled neuron could not give its part of every pattern, whatever its weights."""
    assert request.levels is not None
    rows = request.patterns.flatten(1)
    varying = (rows != rows[0]).any(0)
    if len(rows) <= 2 * (size := int(varying.sum())) or size < 2:
        return
    # Patterns that a neuron cannot learn stay so among more, so a few times the size are enough.
    some = rows[:: max(1, len(rows) // (4 * size)), varying].cpu()
    levels = request.levels.to("cpu")
    places = levels.indices(some, "patterns")
    for neuron in places.double().var(0).argsort(descending=True)[:_SAMPLED_NEURONS].tolist():
        inputs = some.double().index_fill(1, torch.tensor(neuron, device="cpu"), 0)
        if is_unlearnable(inputs, *levels.intervals(places[:, neuron])):
            raise StorageError(
                f"{len(rows):,} patterns are too many for {size:,} positions that vary: no weights "
                f"give position {int(varying.nonzero()[neuron])} in all of them. Use hidden=True, "
                "store fewer patterns, or ask for best effort"
            )


def _check_forgotten(memory: Memory, start: Memory, kept: tuple[int, ...]) -> None:
    """Raise if a forgotten pattern is still a fixed point, as the inverse of a kept one may be."""
    if memory.autoassociative:
        gone = sorted(set(range(len(start.patterns))) - set(kept))
        own = memory.patterns.flatten(1)
        rows = start.patterns[gone].flatten(1).to(own)
        stays = (memory(rows) == rows).all(1).tolist()
        for place, row, fixed in zip(gone, rows, stays, strict=True):
            if fixed and not (own == row).all(1).any():
                raise StorageError(
                    f"pattern {place} is still a fixed point after training without it; use "
                    "hidden=True, or ask for best effort",
                    [place],
                )
