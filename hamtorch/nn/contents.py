"""Checks new patterns, and fits them to those that a memory holds. `store` and `add` share it."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.patterns.coercion import Values, as_list, as_patterns, as_targets
from hamtorch.patterns.datasets import is_shuffled, load_all
from hamtorch.patterns.levels import MAX_LEVELS, Levels, distinct_values
from hamtorch.patterns.precision import survives
from hamtorch.patterns.quantizing import first_merged
from hamtorch.support.errors import StorageError
from hamtorch.support.tables import describe

Patterns = Values | Dataset | DataLoader

# Up to this many levels are symbols, and new patterns in other values are likely a slip.
_SYMBOL_LEVELS = 16
# The usual ways to write two levels. To add patterns in one to those in another is a slip.
_BINARY_ALPHABETS = ({-1, 1}, {0, 1}, {0, 255})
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


def new_contents(patterns: Patterns, targets: Values | None, names: object) -> Contents:
    """The arguments of `store`, checked. They may still be the user's own tensors."""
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


def aligned(
    old: Contents, new: Contents, prefer_old_dtype: bool, owner: str
) -> tuple[Contents, Contents]:
    """Both in the old shapes, in dtypes that change neither, and on the device of `new`.

    `owner` is what errors call the memory that holds `old`.
    """
    if old.targets is None and new.targets is not None:
        raise ValueError(f"{owner} recalls its own patterns, so it cannot take targets=")
    if old.targets is not None and new.targets is None:
        raise ValueError(f"{owner} maps keys to values, so the new keys need targets=")

    def align(earlier: Tensor, later: Tensor, name: str) -> tuple[Tensor, Tensor]:
        later = in_shape(later, earlier.shape[1:], name, owner)
        preferred = (earlier, later) if prefer_old_dtype else (later, earlier)
        dtype = _common_dtype(*preferred, name)
        return earlier.to(later.device, dtype), later.to(dtype)

    old_patterns, new_patterns = align(old.patterns, new.patterns, "pattern")
    old_targets = new_targets = None
    if old.targets is not None and new.targets is not None:
        old_targets, new_targets = align(old.targets, new.targets, "target")
    return Contents(old_patterns, old_targets, old.names), Contents(
        new_patterns, new_targets, new.names
    )


def joined(
    old: Contents, new: Contents, append: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Contents:
    """The `aligned` contents as one. `append` takes the place of `torch.cat`."""
    append = append or (lambda earlier, later: torch.cat([earlier, later]))
    patterns = append(old.patterns, new.patterns)
    targets = names = None
    if old.targets is not None and new.targets is not None:
        targets = append(old.targets, new.targets)
    if old.names is not None or new.names is not None:
        old_count = len(old.patterns)
        names = old.names or _default_names(range(old_count), new.names)
        names = (*names, *(new.names or _default_names(range(old_count, len(patterns)), names)))
    return Contents(patterns, targets, names)


def in_shape(values: Tensor, shape: tuple[int, ...], name: str, owner: str) -> Tensor:
    """`values` (count, ...) as (count, *shape). Either shape may be the other, flattened."""
    new_shape = values.shape[1:]
    one_is_flat = len(shape) <= 1 or len(new_shape) <= 1
    if shape != new_shape and not (one_is_flat and math.prod(shape) == new_shape.numel()):
        raise ValueError(
            f"each {name} must have {owner}'s shape, {tuple(shape)}, got {tuple(new_shape)}"
        )
    return values.reshape(-1, *shape)


def settle_levels(
    patterns: Tensor,
    levels: int | Values | None,
    start: Memory | None,
    stores_raw_patterns: bool,
    owner: str,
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
            _check_within_grid(patterns, start.levels, owner)
            return _rounded(patterns, start.levels.to(patterns.device))
        if stores_raw_patterns:
            _check_alphabet(patterns[start.count :], values, start.levels, owner)
        if _keeps_levels(start.levels, values, stores_raw_patterns):
            levels, name = start.levels.values, f"patterns added to {owner}"
    if levels is not None:
        listed = Levels.for_neurons(values, levels)
        if listed is not None:
            listed.indices(patterns.flatten(1), name)
        return PatternsOnLevels(patterns, listed, rounds_probes=False)
    # Past 2**53 every float is an integer, which does not make it a level.
    if len(values) > 2 and values.cpu().double().abs().max() >= 2**53:
        return PatternsOnLevels(patterns, None, rounds_probes=False)
    return PatternsOnLevels(patterns, Levels.for_neurons(values), rounds_probes=False)


def check_not_merged(
    contents: Contents,
    rounded: PatternsOnLevels,
    advice: str = "give more levels=, remove one, or ask for best effort",
) -> None:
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
            f"{len(rounded.levels)} levels; {advice}",
            merged[1:],
        )


def _default_names(indices: range, taken: tuple[str, ...] | None) -> tuple[str, ...]:
    """Each index as a name, with underscores after it for as long as that is `taken`."""
    taken_names = set(taken or ())
    names = []
    for name in map(str, indices):
        while name in taken_names:
            name += "_"
        names.append(name)
    return tuple(names)


def _common_dtype(first: Tensor, second: Tensor, name: str) -> torch.dtype:
    """The dtype of `first`, that of `second`, or float64: the first that changes no value."""
    for dtype in (first.dtype, second.dtype, torch.float64):
        if all(values.dtype == dtype or survives(values, dtype) for values in (first, second)):
            return dtype
    raise ValueError(
        f"no dtype holds both the old {name}s and the new ones, as integers are too large for "
        "float64; give them all as integers"
    )


def _keeps_levels(levels: Levels, values: Tensor, stores_raw_patterns: bool) -> bool:
    """Whether patterns of these distinct `values` must keep to a memory's `levels`."""
    may_grow = stores_raw_patterns or len(levels) > _SYMBOL_LEVELS
    # As `Levels.indices` compares them, but never in half precision.
    listed = levels.values.to(torch.promote_types(levels.values.dtype, torch.float32))
    return not may_grow or bool(torch.isin(values.to(listed), listed).all())


def _check_alphabet(new_patterns: Tensor, all_values: Tensor, levels: Levels, owner: str) -> None:
    """Raise if two-level patterns are joined by others that write their two levels differently."""
    if len(levels) != 2 or len(all_values) <= 2:
        return
    old_values = set(levels.values.tolist())
    new_values = set(distinct_values(new_patterns, 2).tolist())
    if old_values in _BINARY_ALPHABETS and any(map(new_values.issubset, _BINARY_ALPHABETS)):
        raise ValueError(
            f"patterns added to {owner} must hold only the levels {describe(levels.values)}, got "
            f"{describe(distinct_values(new_patterns))}; convert them, or if all these values are "
            "meant, store them with start= and list the values as levels="
        )


def _check_within_grid(patterns: Tensor, grid: Levels, owner: str) -> None:
    low, high = float(grid.values[0]), float(grid.values[-1])
    least, most = float(patterns.min()), float(patterns.max())
    # New data strays a little past the old range. Data in another unit strays far.
    slack = (high - low) / 4
    if least < low - slack or most > high + slack:
        raise ValueError(
            f"{owner} rounds to levels from {low:g} to {high:g}, which would flatten values from "
            f"{least:g} to {most:g}; scale them, or give levels= anew"
        )


def _rounded(patterns: Tensor, grid: Levels) -> PatternsOnLevels:
    if patterns.is_floating_point():
        grid = Levels.listed(grid.values.to(patterns.dtype).unique())
    dtype = patterns.dtype if survives(grid.values, patterns.dtype) else grid.values.dtype
    chunks = [grid.nearest(chunk).to(dtype) for chunk in patterns.flatten().split(_ROUNDING_CHUNK)]
    return PatternsOnLevels(torch.cat(chunks).view(patterns.shape), grid, rounds_probes=True)
