"""What a memory is to hold: the new patterns, after those that it keeps from `start`."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, cast

import numpy as np
from torch import Tensor

from hamtorch.memories.registry import kind_of
from hamtorch.nn.base import Memory
from hamtorch.nn.contents import (
    Contents,
    Patterns,
    PatternsOnLevels,
    aligned,
    in_shape,
    joined,
    new_contents,
    settle_levels,
)
from hamtorch.patterns.coercion import Values, as_list
from hamtorch.patterns.frames import is_frame
from hamtorch.support.checks import check_integer


def kept_indices(start: Memory | None, forget: Any) -> tuple[int, ...]:
    """The indices of `start`'s patterns, less those that `forget` gives by index or by name."""
    if start is None:
        if forget is not None:
            raise ValueError("forget= needs start=, the memory that holds those patterns")
        return ()
    if not isinstance(start, Memory):
        raise ValueError(f"start must be a memory, got {type(start).__name__}")
    count = len(start.patterns)
    if start.is_blank and forget is None:
        return ()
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
    if start is None or start.is_blank:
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
        return new_contents(patterns, targets, names)
    if patterns is None and not (targets is None and names is None):
        raise ValueError("targets= and names= belong to new patterns, and none were given")
    old = _kept_contents(start, list(kept))
    if patterns is not None and is_frame(patterns):
        patterns = start._as_tensor(cast(Values, patterns), "patterns")
    is_empty = isinstance(patterns, list | Tensor | np.ndarray) and len(patterns) == 0
    if patterns is None or is_empty:
        if not kept:
            cause = "start is blank, so there is" if start.is_blank else "forget= leaves"
            raise ValueError(f"{cause} no pattern to store")
        return old
    new = new_contents(patterns, start._ordered_targets(targets), names)
    if start.is_blank:
        return new._replace(patterns=in_shape(new.patterns, start.shape, "pattern", "start"))
    old, new = aligned(old, new, kind_of(start).stores_raw_patterns, "start")
    return joined(old, new)


def on_levels(
    patterns: Tensor, levels: int | Values | None, start: Memory | None, forgets: bool
) -> PatternsOnLevels:
    """`settle_levels` for the arguments of `store`."""
    stores_raw_patterns = start is not None and kind_of(start).stores_raw_patterns
    if start is not None and forgets and stores_raw_patterns and not start.rounds_probes:
        # Its levels are only the values seen, and a forgotten pattern's must not stay among them.
        start = None
    return settle_levels(patterns, levels, start, stores_raw_patterns, "start")


def _kept_contents(start: Memory, kept: list[int]) -> Contents:
    if not start.autoassociative and start.targets is None:
        raise ValueError(
            "start maps keys to values but does not know the values, so its pairs would be lost; "
            "store all the pairs anew with targets="
        )
    targets = None if start.targets is None else start.targets[kept]
    names = None if start.names is None else tuple(start.names[index] for index in kept)
    return Contents(start.patterns[kept], targets, names)
