"""What a memory is to hold: the new patterns, after those that it keeps from `start`."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hamtorch.nn.base import Memory
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.datasets import is_shuffled, load_all
from hamtorch.patterns.levels import MAX_LEVELS, Levels
from hamtorch.patterns.precision import survives
from hamtorch.support.checks import check_integer

Patterns = Values | Dataset | DataLoader
# New patterns in other values than these few are more likely a slip, such as 0/1 for ±1.
_FEW_LEVELS = 16


class Contents(NamedTuple):
    """Patterns (count, *shape), with any targets and names for them."""

    patterns: Tensor
    targets: Tensor | None
    names: tuple[str, ...] | None


def new_contents(patterns: Patterns, targets: Values | None, names: Iterable | None) -> Contents:
    """The checked arguments of `store`."""
    if isinstance(patterns, Dataset | DataLoader):
        if is_shuffled(patterns) and not (targets is None and names is None):
            raise ValueError(
                "targets= and names= go by order, which this DataLoader shuffles; pass its dataset"
            )
        loaded = load_all(patterns)
        patterns, names = loaded.patterns, loaded.names if names is None else names
        targets = loaded.targets if targets is None else targets
    given = as_patterns(patterns)
    if targets is not None:
        targets = _as_targets(targets, len(given))
    if names is not None:
        names = tuple(map(str, [names] if isinstance(names, str) else _listed(names)))
        if len(names) != len(given):
            raise ValueError(
                f"names must be one for each of {len(given)} patterns, got {len(names)}"
            )
    return Contents(given, targets, names)


def _listed(values: Any) -> list:
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _as_targets(targets: Values, count: int) -> Tensor:
    if not isinstance(targets, Tensor) and np.asarray(targets).dtype.kind in "US":
        raise ValueError(
            "targets must be numbers; give text labels as names=, and read them back as "
            "memory.names[result.pattern]"
        )
    values = as_tensor(targets, "targets").detach()
    if values.shape[:1] != (count,):
        raise ValueError(
            f"targets must have one row for each of {count} patterns, got {tuple(values.shape)}"
        )
    as_patterns(values.unsqueeze(-1), "targets")
    return values


def kept_of(start: Memory, forget: Any) -> tuple[int, ...]:
    """The indices of `start`'s patterns, less those that `forget` gives by index or by name."""
    if not isinstance(start, Memory):
        raise ValueError(f"start must be a memory, got {type(start).__name__}")
    count, dropped = len(start.patterns), set()
    if count == 0:
        raise ValueError(
            "start does not know its patterns, so they would be lost; compact files leave them "
            "out. Store all the patterns anew, or start from a dense memory"
        )
    for each in [] if forget is None else _listed(forget):
        if not isinstance(each, str):
            dropped.add(check_integer("each index in forget", each, -count, count - 1) % count)
        elif each in (start.names or ()):
            dropped.update(place for place, name in enumerate(start.names or ()) if name == each)
        else:
            raise ValueError(f"forget names {each!r}, but start has no pattern of that name")
    return tuple(place for place in range(count) if place not in dropped)


def after_start(start: Memory, kept: Sequence[int], new: Contents | None) -> Contents:
    """The `kept` contents of `start`, and then the `new`."""
    if not start.autoassociative and start.targets is None:
        raise ValueError(
            "start maps keys to values but does not know the values, so its pairs would be lost; "
            "store all the pairs anew with targets="
        )
    places = list(kept)
    names = None if start.names is None else tuple(start.names[place] for place in places)
    targets = None if start.autoassociative or start.targets is None else start.targets[places]
    old = Contents(start.patterns[places], targets, names)
    if new is None:
        if not places:
            raise ValueError("forget= leaves no pattern to store")
        return old
    if (old.targets is None) != (new.targets is None):
        raise ValueError(
            "start recalls its own patterns, so it cannot take targets="
            if old.targets is None
            else "start maps keys to values, so the new keys need targets="
        )
    # Only a hidden memory remembers the dtype of its data.
    typed = isinstance(start, HiddenMemory)
    patterns = _joined(old.patterns, new.patterns, "pattern", typed)
    if old.targets is not None and new.targets is not None:
        targets = _joined(old.targets, new.targets, "target", typed)
    if names is not None or new.names is not None:
        numbers = tuple(map(str, range(len(patterns))))
        names = (names or numbers[: len(places)]) + (new.names or numbers[len(places) :])
    return Contents(patterns, targets, names)


def _joined(old: Tensor, new: Tensor, name: str, typed: bool) -> Tensor:
    """Both, in the old shape, and in a dtype that changes neither."""
    shape, given = old.shape[1:], new.shape[1:]
    if shape.numel() != given.numel() or (min(len(shape), len(given)) > 1 and shape != given):
        raise ValueError(f"each {name} must have start's shape, {tuple(shape)}, got {tuple(given)}")
    dtype = old.dtype
    if new.dtype != dtype:
        options = (old.dtype, new.dtype) if typed else (new.dtype, old.dtype)
        holding = (each for each in options if survives(old, each) and survives(new, each))
        dtype = next(holding, torch.float64)
    return torch.cat([old.to(new.device, dtype), new.to(dtype).reshape(-1, *shape)])


def on_levels(
    patterns: Tensor, given: int | Values | None, start: Memory | None, forgets: bool
) -> tuple[Tensor, Levels | None, bool]:
    """The patterns to store, their levels if any, and whether those are a grid to round to."""
    old = None if start is None or given is not None else start.levels
    if isinstance(given, Integral):
        return _rounded(patterns, Levels.of(_distinct(patterns), given))
    if start is not None and old is not None and start.rounds_probes:
        low, high = float(old.values[0]), float(old.values[-1])
        least, most, slack = float(patterns.min()), float(patterns.max()), (high - low) / 4
        if least < low - slack or most > high + slack:
            raise ValueError(
                f"start rounds to levels from {low:g} to {high:g}, which would flatten values from "
                f"{least:g} to {most:g}; scale them, or give levels= anew"
            )
        return _rounded(patterns, old.to(patterns.device))
    if forgets and isinstance(start, HiddenMemory):
        # Its levels are only the values seen, and a forgotten pattern's must not stay among them.
        old = None
    values, name = _distinct(patterns), "patterns"
    if old is not None:
        lenient = len(old) > _FEW_LEVELS or (isinstance(start, HiddenMemory) and len(values) > 4)
        if not lenient or torch.isin(values.to(old.values), old.values).all():
            given, name = old.values, "patterns added to start"
    # Past 2**53 every float is a whole number, which does not make it a level.
    if given is None and len(values) > 2 and values.cpu().double().abs().max() >= 2**53:
        return patterns, None, False
    levels = Levels.for_neurons(values, given)
    if given is not None:
        assert levels is not None
        levels.indices(patterns.flatten(1), name)
    return patterns, levels, False


def _distinct(patterns: Tensor) -> Tensor:
    """The values in `patterns`; or, if they are too many for levels, some and the two extremes."""
    flat = patterns.flatten()
    if flat.dtype in (torch.uint8, torch.bool):
        return flat.byte().bincount().nonzero()[:, 0].to(flat.dtype)
    found = torch.stack(flat.aminmax())
    for piece in flat.split(2**20):
        found = torch.cat([found, piece]).unique()
        if len(found) > MAX_LEVELS:
            break
    return found


def _rounded(patterns: Tensor, grid: Levels) -> tuple[Tensor, Levels, bool]:
    if patterns.is_floating_point():
        grid = Levels.listed(grid.values.to(patterns.dtype).unique())
    dtype = patterns.dtype if survives(grid.values, patterns.dtype) else grid.values.dtype
    pieces = [grid.nearest(each).to(dtype) for each in patterns.flatten().split(2**22)]
    return torch.cat(pieces).view(patterns.shape), grid, True
