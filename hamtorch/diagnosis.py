"""Where recall ends, and how wide each pattern's basin of attraction is."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from hamtorch.evaluation import probe_batches
from hamtorch.maths.measures import exact
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.nn.probes import flatten
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.damage import Damage
from hamtorch.patterns.levels import Levels
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import format_share, format_table

KINDS = ("stored", "inverted", "mixture", "other", "cycle")
_STORED, _INVERTED, _MIXTURE, _OTHER, _CYCLE = range(len(KINDS))

# The values in a batch of states. It bounds the memory used, and a seed's draws depend on it.
_BATCH_VALUES = 2**22
# One row of pictures in `plots.attractors`.
_EXAMPLES = 8
# Only odd mixtures are stable, and those of more patterns are rare.
_MIXTURE_SIZES = (3, 5, 7)
# Crosstalk moves a mixture a little. It still counts if it is this many times nearer to the
# exact one than to the patterns in it.
_MIXTURE_RATIO = 4


@dataclass(frozen=True, eq=False)
class Attractors:
    """Where recall ended, by kind. Print it for a table.

    The kinds are "stored" (exactly a pattern), "inverted" (exactly its negative), "mixture" (the
    majority of 3, 5 or 7 patterns or negatives), "other" (any other fixed point), and "cycle"
    (still moving after `max_steps`).

    Attributes:
        starts: The number of starts.
        shares: For each kind, the share of the starts that ended there.
        examples: For each kind, up to 8 different ends (examples, *shape), commonest first.
        pattern_shares: For each pattern, the share of the starts that ended on it, (count,).
        radii: For each pattern, its basin radius, (count,): the most changed positions from
            which it is still recalled. It is -1 if the pattern is not even a fixed point.
            None if `repeats` was 0.
    """

    starts: int
    shares: dict[str, float]
    examples: dict[str, Tensor]
    pattern_shares: Tensor
    radii: Tensor | None

    def summary(self) -> dict[str, Any]:
        """Everything but the examples, as values that JSON can hold."""
        return {
            "starts": self.starts,
            "shares": dict(self.shares),
            "pattern_shares": self.pattern_shares.tolist(),
            "radii": None if self.radii is None else self.radii.tolist(),
        }

    def __str__(self) -> str:
        rows = [(kind, format_share(share)) for kind, share in self.shares.items()]
        text = format_table(["end", f"of {self.starts:,} starts"], rows)
        if self.radii is None:
            return text
        radii = self.radii[self.radii >= 0]
        text += f"\n\n{len(radii):,} of {len(self.radii):,} patterns are fixed points"
        if len(radii) == 0:
            return text
        return (
            f"{text}, with basin radii of {radii.min()} to {radii.max()} (median {radii.median()})"
        )


@torch.no_grad()
def attractors(
    memory: Memory,
    starts: int | Values = 1000,
    *,
    flips: int | None = None,
    damage: Damage | None = None,
    patterns: Values | None = None,
    asynchronous: bool = False,
    max_steps: int = 100,
    recall: float = 0.9,
    repeats: int = 20,
    seed: int = 0,
) -> Attractors:
    """Sort the ends of recall by kind, and measure each pattern's basin radius.

    Args:
        memory: Any memory whose patterns recall themselves. For the basins of a hidden memory's
            pruned neurons alone, set its `widen` to False.
        starts: How many states to start from, or the states themselves, (starts, *shape).
        flips: Start from the patterns with this many positions changed, not from random states.
            Every pattern gets as many starts as the others.
        damage: The same, for a function such as `hamtorch.damage.square(12)`.
        patterns: The stored patterns, (count, ...); by default `memory.patterns`.
        asynchronous: Update one neuron at a time, in random order.
        max_steps: The most steps that a start gets.
        recall: The share of its probes that a pattern must recall at its basin radius.
        repeats: The probes of a pattern at each radius tried; 0 leaves the radii out.
        seed: Fixes the starts, the probes and the order of updates.

    Returns:
        A result that prints as a table. `shares` maps each kind of end to its share of the starts:
        "stored", "inverted", "mixture" (of 3, 5 or 7 patterns), "other" and "cycle". `examples`
        maps each kind to up to 8 ends, (examples, *shape). `pattern_shares`, (count,), is the share
        that ended on each pattern. `radii`, (count,), is the most changed positions from which each
        pattern is still recalled, or -1 if it is not a fixed point.

    Raises:
        ValueError: If the memory maps keys to values.

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, 1, -1, -1]])
        >>> result = ham.attractors(memory, [[1, 1, 1, 1, -1], [-1, -1, 1, 1, 1]])
        >>> result.shares["stored"], result.shares["inverted"]
        (0.5, 0.5)
    """
    if not memory.autoassociative:
        raise ValueError("this memory maps keys to values in one step, so it has no attractors")
    if flips is not None and damage is not None:
        raise ValueError("give only one of flips= and damage=")
    recall = check_number("recall", recall, 1e-6, 1)
    repeats = check_integer("repeats", repeats)
    rows = memory.pattern_rows(patterns)
    levels = memory.levels
    order_generator = seeded(seed, "order") if asynchronous else None

    def run(probes: Tensor) -> Recall:
        return memory.recall(
            probes, max_steps, asynchronous=asynchronous, generator=order_generator
        )

    classifier = _StateClassifier(rows, levels)
    total = 0
    pattern_counts = torch.zeros(len(rows) + 1, dtype=torch.long, device=rows.device)
    ends: list[list[Tensor]] = [[rows[:0]] for _ in KINDS]
    counts = [0] * len(KINDS)
    for batch in _start_batches(memory, rows, starts, flips, damage, seed):
        result = run(batch.to(rows.device))
        states = result.state.to(rows)
        indices, kinds = classifier.classify(states, result.converged)
        pattern_counts += torch.bincount(indices[result.converged], minlength=len(pattern_counts))
        total += len(states)
        for kind, batches in enumerate(ends):
            # Examples come from a kind's first batch of ends, which bounds the memory used.
            if counts[kind] * memory.size < _BATCH_VALUES:
                batches.append(states[kinds == kind])
            counts[kind] += int((kinds == kind).sum())

    examples = (_most_common(torch.cat(batches)).view(-1, *memory.shape) for batches in ends)
    return Attractors(
        total,
        {name: count / total for name, count in zip(KINDS, counts, strict=True)},
        dict(zip(KINDS, examples, strict=True)),
        pattern_counts[:-1] / total,
        _basin_radii(run, rows, levels, recall, repeats, seed) if repeats else None,
    )


def _start_batches(
    memory: Memory, rows: Tensor, starts: Any, flips: int | None, damage: Damage | None, seed: int
) -> Iterator[Tensor]:
    """Batches of flat starting states."""
    batch = max(1, _BATCH_VALUES // memory.size)
    damaged = flips is not None or damage is not None
    if not isinstance(starts, Number):
        if damaged:
            raise ValueError("flips= and damage= make their own starts, so starts= must be a count")
        states = as_patterns(memory._as_tensor(starts, "starts"), "starts")
        states = flatten(states, memory.shape, "starts")
        yield from states.reshape(-1, memory.size).split(batch)
        return
    total = check_integer("starts", starts, 1)
    if damaged:
        repeats = math.ceil(total / len(rows))
        yield from probe_batches(memory, rows, flips or 0, damage, repeats, seed)
        return
    for done in range(0, total, batch):
        generator = seeded(seed, "starts", done)
        draws = _uniform((min(batch, total - done), memory.size), generator, rows)
        yield _values_at(draws, rows, memory.levels)


def _uniform(shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device).to(like.device)


def _values_at(draws: Tensor, rows: Tensor, levels: Levels | None) -> Tensor:
    """Even `draws` from 0 to 1 as levels, or without levels as values in the range of `rows`."""
    if levels is None:
        return (rows.min() + draws * (rows.max().float() - rows.min())).to(rows.dtype)
    return levels.values[(draws * len(levels)).long().clamp_max_(len(levels) - 1)]


class _StateClassifier:
    """Tells the kinds of end apart. States are measured from the middle of their range."""

    def __init__(self, rows: Tensor, levels: Levels | None) -> None:
        outer = rows if levels is None else levels.values
        self.middle = (float(outer.min()) + float(outer.max())) / 2
        inverses = 2 * self.middle - (rows.float() if rows.dtype == torch.bool else rows)
        if levels is not None:
            # Rounding may leave a mirrored level, such as 1 - 0.9, a hair from the real one.
            nearest = levels.nearest(inverses).to(inverses)
            inverses = torch.where(torch.isclose(nearest, inverses), nearest, inverses)
        self.rows = rows
        self.stored = RowIndex(rows)
        self.inverted = RowIndex(inverses)
        self._dual: Tensor | None = None

    def classify(self, states: Tensor, converged: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's pattern, or the count of patterns; and its kind."""
        count = len(self.rows)
        indices = self.stored.find(states)
        kinds = torch.full_like(indices, _OTHER)
        kinds[self.inverted.find(states) < count] = _INVERTED
        kinds[indices < count] = _STORED
        kinds[~converged] = _CYCLE
        others = (kinds == _OTHER).nonzero()[:, 0]
        if len(others) and len(self.stored.first) >= _MIXTURE_SIZES[0]:
            kinds[others[self._mixtures(states[others].float() - self.middle)]] = _MIXTURE
        return indices, kinds

    def _mixtures(self, states: Tensor) -> Tensor:
        """Whether each of the centred `states` is near the majority of its strongest patterns."""
        patterns = self.rows[self.stored.first.to(self.rows.device)].float() - self.middle
        if self._dual is None:
            # Least squares finds the parts of a state even where the patterns overlap each other.
            self._dual = torch.linalg.pinv(patterns)
        coefficients = states @ self._dual
        strongest = coefficients.abs().topk(min(len(patterns), _MIXTURE_SIZES[-1])).indices
        parts = patterns[strongest] * coefficients.gather(1, strongest).sign().unsqueeze(-1)
        to_nearest_part = (parts - states.unsqueeze(1)).abs().sum(-1).amin(1)
        is_mixture = torch.zeros_like(to_nearest_part, dtype=torch.bool)
        for size in _MIXTURE_SIZES:
            if size > len(patterns):
                break
            # `median` along a dimension raises in CUDA's deterministic mode.
            majority = parts[:, :size].sort(1).values[:, size // 2]
            to_majority = (majority - states).abs().sum(1)
            is_mixture |= _MIXTURE_RATIO * to_majority <= to_nearest_part * (1 + 1e-5)
        return is_mixture


def _most_common(states: Tensor) -> Tensor:
    if len(states) == 0:
        return states
    index = RowIndex(states)
    ranked = index.counts.argsort(descending=True, stable=True)[:_EXAMPLES]
    return states[index.first[ranked].to(states.device)]


def _basin_radii(
    run: Callable[[Tensor], Recall],
    rows: Tensor,
    levels: Levels | None,
    recall: float,
    repeats: int,
    seed: int,
) -> Tensor:
    """Each pattern's radius, by bisection. A wider probe keeps the changes of a narrower one."""
    size = rows.shape[1]
    generator = seeded(seed, "basins")
    # A probe at radius r has changed the positions whose rank is below r.
    ranks = _uniform((repeats, size), generator, rows).argsort(-1)
    draws = _uniform((repeats, size), generator, rows)

    def is_recalled(probes: Tensor, patterns: Tensor) -> Tensor:
        result = run(probes)
        return exact(result.state.to(patterns), patterns) & result.converged

    radii = []
    for block in rows.split(max(1, _BATCH_VALUES // (repeats * size))):
        clean = block.unsqueeze(1)
        if levels is None:
            changed = _values_at(draws, rows, None).expand(len(block), -1, -1)
        else:
            shifts = 1 + (draws * (len(levels) - 1)).long().clamp_max_(len(levels) - 2)
            changed = levels.shifted(levels.indices(clean, "patterns"), shifts)
        # The radius is at least `low` and below `high`.
        is_fixed_point = is_recalled(block, block)
        low = torch.where(is_fixed_point, 0, -1)
        high = torch.where(is_fixed_point, size + 1, 0)
        while len(active := (high - low > 1).nonzero()[:, 0]):
            # Probes far outside a basin take the most steps, so the radius first doubles.
            radius = torch.minimum((low + high) // 2, 2 * low + 1 + size // 16)[active]
            probes = torch.where(ranks < radius.view(-1, 1, 1), changed[active], clean[active])
            inside = is_recalled(probes, clean[active]).sum(1) >= recall * repeats - 1e-3
            low[active[inside]] = radius[inside]
            high[active[~inside]] = radius[~inside]
        radii.append(low)
    return torch.cat(radii)
