"""What a memory is to hold: the new patterns, after those that it keeps from `start`."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hamtorch.maths.row_index import RowIndex
from hamtorch.memories.registry import kind_of
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values, as_list, as_patterns, as_targets
from hamtorch.patterns.datasets import is_shuffled, load_all
from hamtorch.patterns.frames import is_frame
from hamtorch.patterns.levels import MAX_LEVELS, Levels, distinct_values
from hamtorch.patterns.precision import survives
from hamtorch.patterns.quantizing import first_merged
from hamtorch.storing.request import StorageError
from hamtorch.support.checks import check_integer

Patterns = Values | Dataset | DataLoader

# Up to this many levels are symbols, and new patterns in other values are likely a slip.
_SYMBOL_LEVELS = 16
# Two such alphabets, as with 0 and 1 added to ±1, have at most this many values between them.
_MIXED_ALPHABETS = 4
# Rounding goes through float64, so it takes this many values at a time.
_ROUNDING_CHUNK = 2**22


class Contents(NamedTuple):
    """Patterns (count, *shape), with any targets and names for them."""

    patterns: Tensor
    targets: Tensor | None
    names: tuple[str, ...] | None

    def to(self, device: torch.device) -> "Contents":
        """A copy on `device`, which no later change to the user's data can reach."""
        patterns = self.patterns.to(device, copy=True).contiguous()
        targets = None if self.targets is None else self.targets.to(device, copy=True).contiguous()
        return Contents(patterns, targets, self.names)


class PatternsOnLevels(NamedTuple):
    """The patterns to store; their levels, if any; and whether probes are rounded to those too."""

    patterns: Tensor
    levels: Levels | None
    rounds_probes: bool


def kept_indices(start: Memory | None, forget: Any) -> tuple[int, ...]:
    """The indices of `start`'s patterns, less those that `forget` gives by index or by name."""
    if start is None:
        if forget is not None:
            raise ValueError("forget= needs start=, the memory that holds those patterns")
        return ()
    if not isinstance(start, Memory):
        raise ValueError(f"start must be a memory, got {type(start).__name__}")
    count = len(start.patterns)
    if count == 0:
        raise ValueError(
            "start does not know its patterns, so they would be lost; compact files leave them "
            "out. Store all the patterns anew, or start from a dense memory"
        )
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(start.names or ()):
        indices_by_name.setdefault(name, []).append(index)
    dropped = set()
    for item in [] if forget is None else as_list(forget):
        dropped.update(_indices_meant(item, indices_by_name, count))
    return tuple(index for index in range(count) if index not in dropped)


def _indices_meant(item: Any, indices_by_name: dict[str, list[int]], count: int) -> list[int]:
    """The patterns that one item of `forget` means: a name, "index:N", or a number for either."""
    if isinstance(item, str):
        if item in indices_by_name:
            return indices_by_name[item]
        if not re.fullmatch(r"index:-?\d+", item):
            raise ValueError(
                f"forget= has {item!r}, but start has no pattern of that name; give a name, or "
                'such as "index:0"'
            )
        item = int(item.removeprefix("index:"))
    elif isinstance(item, Integral) and not isinstance(item, bool):
        # Names are kept as text, so labels that were floats end in ".0".
        name = str(item) if str(item) in indices_by_name else f"{item}.0"
        named, index = indices_by_name.get(name), int(item)
        if named and (not -count <= index < count or named == [index % count]):
            return named
        if named:
            raise ValueError(
                f'forget= has {item}, which is both a name and an index; give "{name}" for the '
                f'name, or "index:{item}" for the pattern at that index'
            )
    return [check_integer("each index in forget=", item, -count, count - 1) % count]


def forgotten_patterns(start: Memory | None, kept: Sequence[int]) -> dict[int, Tensor]:
    """The patterns of `start` that are not `kept`, by their index."""
    if start is None:
        return {}
    patterns = start.patterns
    return {index: patterns[index] for index in sorted(set(range(len(patterns))) - set(kept))}


def contents_of(
    patterns: Patterns | None,
    targets: Values | None,
    names: Iterable[object] | None,
    start: Memory | None,
    kept: Sequence[int],
) -> Contents:
    """The `kept` contents of any `start`, and then the checked arguments of `store`."""
    if start is None:
        if patterns is None:
            raise ValueError("store needs patterns, or a memory as start=")
        return _new_contents(patterns, targets, names)
    if patterns is None and not (targets is None and names is None):
        raise ValueError("targets= and names= belong to new patterns, and none were given")
    old = _kept_contents(start, list(kept))
    if patterns is not None and is_frame(patterns):
        patterns = start._as_tensor(cast(Values, patterns), "patterns")
    is_empty = isinstance(patterns, list | Tensor | np.ndarray) and len(patterns) == 0
    if patterns is None or is_empty:
        if not kept:
            raise ValueError("forget= leaves no pattern to store")
        return old
    return _joined(old, _new_contents(patterns, targets, names), kind_of(start).stores_raw_patterns)


def on_levels(
    patterns: Tensor, levels: int | Values | None, start: Memory | None, forgets: bool
) -> PatternsOnLevels:
    """Settle the levels: those of the argument `levels`, of `start`, or else of the data.

    A count of levels, or a start that rounds its probes, rounds the patterns too.
    """
    values = distinct_values(patterns, MAX_LEVELS)
    if isinstance(levels, Integral):
        return _rounded(patterns, Levels.of(values, levels))
    name = "patterns"
    if levels is None and start is not None and start.levels is not None:
        if start.rounds_probes:
            _check_within_grid(patterns, start.levels)
            return _rounded(patterns, start.levels.to(patterns.device))
        if _keeps_levels(start, start.levels, values, forgets):
            levels, name = start.levels.values, "patterns added to start"
    if levels is not None:
        listed = Levels.for_neurons(values, levels)
        if listed is not None:
            listed.indices(patterns.flatten(1), name)
        return PatternsOnLevels(patterns, listed, rounds_probes=False)
    # Past 2**53 every float is an integer, which does not make it a level.
    if len(values) > 2 and values.cpu().double().abs().max() >= 2**53:
        return PatternsOnLevels(patterns, None, rounds_probes=False)
    return PatternsOnLevels(patterns, Levels.for_neurons(values), rounds_probes=False)


def check_not_merged(contents: Contents, rounded: PatternsOnLevels) -> None:
    """Raise if rounding has made one pattern of two that have different names or targets.

    Others may merge, as each still comes back as what it was rounded to.
    """
    names, targets = contents.names, contents.targets
    if not rounded.rounds_probes or rounded.levels is None or (names is None and targets is None):
        return

    def groups(values: Tensor) -> list[int]:
        return RowIndex(values.reshape(len(values), -1)).groups.tolist()

    # Patterns that were equal all along go by the first one's label: rounding did not merge those.
    labels = zip(*filter(None, [names, None if targets is None else groups(targets)]), strict=True)
    first_labels: dict[int, object] = {}
    origins = list(map(first_labels.setdefault, groups(contents.patterns), labels))
    if merged := first_merged(origins, groups(rounded.patterns)):
        first, second = (f"pattern {at}" if names is None else repr(names[at]) for at in merged)
        raise StorageError(
            f"{first} and {second} differ, but would be the same pattern once rounded to "
            f"{len(rounded.levels)} levels; give more levels=, remove one, or ask for best effort",
            merged[1:],
        )


def _new_contents(patterns: Patterns, targets: Values | None, names: Iterable | None) -> Contents:
    if isinstance(patterns, Dataset | DataLoader):
        if is_shuffled(patterns) and not (targets is None and names is None):
            raise ValueError(
                "targets= and names= go by order, which this DataLoader shuffles; pass its dataset"
            )
        loaded = load_all(patterns)
        patterns = loaded.patterns
        targets = loaded.targets if targets is None else targets
        names = loaded.names if names is None else names
    patterns = as_patterns(patterns)
    if targets is not None:
        targets = as_targets(targets, patterns, flat=False)
    if names is not None:
        names = tuple(map(str, as_list(names)))
        if len(names) != len(patterns):
            raise ValueError(
                f"names must be one for each of {len(patterns)} patterns, got {len(names)}"
            )
    return Contents(patterns, targets, names)


def _kept_contents(start: Memory, kept: list[int]) -> Contents:
    if not start.autoassociative and start.targets is None:
        raise ValueError(
            "start maps keys to values but does not know the values, so its pairs would be lost; "
            "store all the pairs anew with targets="
        )
    targets = None if start.targets is None else start.targets[kept]
    names = None if start.names is None else tuple(start.names[index] for index in kept)
    return Contents(start.patterns[kept], targets, names)


def _joined(old: Contents, new: Contents, prefer_old_dtype: bool) -> Contents:
    if old.targets is None and new.targets is not None:
        raise ValueError("start recalls its own patterns, so it cannot take targets=")
    if old.targets is not None and new.targets is None:
        raise ValueError("start maps keys to values, so the new keys need targets=")
    patterns = _concatenated(old.patterns, new.patterns, "pattern", prefer_old_dtype)
    targets = names = None
    if old.targets is not None and new.targets is not None:
        targets = _concatenated(old.targets, new.targets, "target", prefer_old_dtype)
    if old.names is not None or new.names is not None:
        # Patterns without names go by their indices.
        indices, old_count = tuple(map(str, range(len(patterns)))), len(old.patterns)
        names = (old.names or indices[:old_count]) + (new.names or indices[old_count:])
    return Contents(patterns, targets, names)


def _concatenated(old: Tensor, new: Tensor, name: str, prefer_old_dtype: bool) -> Tensor:
    """Both, in the old shape, and in a dtype that changes neither."""
    shape, new_shape = old.shape[1:], new.shape[1:]
    one_is_flat = len(shape) <= 1 or len(new_shape) <= 1
    if shape != new_shape and not (one_is_flat and shape.numel() == new_shape.numel()):
        raise ValueError(
            f"each {name} must have start's shape, {tuple(shape)}, got {tuple(new_shape)}"
        )
    dtype = old.dtype
    if new.dtype != old.dtype:
        choices = (old.dtype, new.dtype) if prefer_old_dtype else (new.dtype, old.dtype)
        exact = (choice for choice in choices if survives(old, choice) and survives(new, choice))
        dtype = next(exact, torch.float64)
    return torch.cat([old.to(new.device, dtype), new.to(dtype).reshape(-1, *shape)])


def _keeps_levels(start: Memory, levels: Levels, values: Tensor, forgets: bool) -> bool:
    """Whether patterns of these distinct `values` must keep to the `levels` of `start`."""
    stores_raw_patterns = kind_of(start).stores_raw_patterns
    if forgets and stores_raw_patterns:
        # Its levels are only the values seen, and a forgotten pattern's must not stay among them.
        return False
    may_grow = len(levels) > _SYMBOL_LEVELS or (
        stores_raw_patterns and len(values) > _MIXED_ALPHABETS
    )
    return not may_grow or bool(torch.isin(values.to(levels.values), levels.values).all())


def _check_within_grid(patterns: Tensor, grid: Levels) -> None:
    low, high = float(grid.values[0]), float(grid.values[-1])
    least, most = float(patterns.min()), float(patterns.max())
    # New data strays a little past the old range. Data in another unit strays far.
    slack = (high - low) / 4
    if least < low - slack or most > high + slack:
        raise ValueError(
            f"start rounds to levels from {low:g} to {high:g}, which would flatten values from "
            f"{least:g} to {most:g}; scale them, or give levels= anew"
        )


def _rounded(patterns: Tensor, grid: Levels) -> PatternsOnLevels:
    if patterns.is_floating_point():
        grid = Levels.listed(grid.values.to(patterns.dtype).unique())
    dtype = patterns.dtype if survives(grid.values, patterns.dtype) else grid.values.dtype
    chunks = [grid.nearest(chunk).to(dtype) for chunk in patterns.flatten().split(_ROUNDING_CHUNK)]
    return PatternsOnLevels(torch.cat(chunks).view(patterns.shape), grid, rounds_probes=True)
