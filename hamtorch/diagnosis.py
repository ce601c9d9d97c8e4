"""Where recall ends, and how far each pattern's pull reaches."""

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

_BATCH_VALUES = 2**22
_EXAMPLES = 8
_MIXED = (3, 5, 7)
# Crosstalk moves a mixture a little. It still counts if it is this many times nearer to the
# exact one than to the patterns in it.
_NEARER = 4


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
        held = self.radii[self.radii >= 0]
        text += f"\n\n{len(held):,} of {len(self.radii):,} patterns are fixed points"
        if len(held) == 0:
            return text
        return f"{text}, with basin radii of {held.min()} to {held.max()} (median {held.median()})"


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
        memory: Any memory whose patterns recall themselves.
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

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, 1, 1, -1, -1]])
        >>> found = attractors(memory, [[1, 1, 1, 1, -1], [-1, -1, 1, 1, 1]])
        >>> found.shares["stored"], found.shares["inverted"]
        (0.5, 0.5)
    """
    if not memory.autoassociative:
        raise ValueError("this memory maps keys to values in one step, so it has no attractors")
    if flips is not None and damage is not None:
        raise ValueError("give only one of flips= and damage=")
    recall, repeats = check_number("recall", recall, 1e-6, 1), check_integer("repeats", repeats)
    rows, levels = memory.pattern_rows(patterns), memory.levels
    order = seeded(seed, "order") if asynchronous else None

    def run(probes: Tensor) -> Recall:
        return memory.recall(probes, max_steps, asynchronous=asynchronous, generator=order)

    sorter, total = _Sorter(rows, levels), 0
    reached = torch.zeros(len(rows) + 1, dtype=torch.long, device=rows.device)
    ends: list[list[Tensor]] = [[rows[:0]] for _ in KINDS]
    counts = [0] * len(KINDS)
    for batch in _starts(memory, rows, starts, flips, damage, seed):
        end = run(batch.to(rows.device))
        states = end.state.to(rows)
        places, kinds = sorter.sort(states, end.converged)
        reached += torch.bincount(places[end.converged], minlength=len(reached))
        total += len(states)
        for kind, kept in enumerate(ends):
            # Examples come from a kind's first batch of ends, which bounds the memory used.
            if counts[kind] * memory.size < _BATCH_VALUES:
                kept.append(states[kinds == kind])
            counts[kind] += int((kinds == kind).sum())

    examples = (_commonest(torch.cat(kept)).view(-1, *memory.shape) for kept in ends)
    return Attractors(
        total,
        {name: count / total for name, count in zip(KINDS, counts, strict=True)},
        dict(zip(KINDS, examples, strict=True)),
        reached[:-1] / total,
        _radii(run, rows, levels, recall, repeats, seed) if repeats else None,
    )


def _starts(
    memory: Memory, rows: Tensor, starts: Any, flips: int | None, damage: Damage | None, seed: int
) -> Iterator[Tensor]:
    """Batches of flat starting states."""
    batch, damaged = max(1, _BATCH_VALUES // memory.size), flips is not None or damage is not None
    if not isinstance(starts, Number):
        if damaged:
            raise ValueError("flips= and damage= make their own starts, so starts= must be a count")
        given = flatten(as_patterns(starts, "starts"), memory.shape, "starts")
        yield from given.reshape(-1, memory.size).split(batch)
        return
    total = check_integer("starts", starts, 1)
    if damaged:
        yield from probe_batches(memory, rows, flips or 0, damage, -(-total // len(rows)), seed)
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


class _Sorter:
    """Tells the kinds of end apart. States are measured from the middle of their range."""

    def __init__(self, rows: Tensor, levels: Levels | None) -> None:
        outer = rows if levels is None else levels.values
        self.middle = (float(outer.min()) + float(outer.max())) / 2
        inverses = 2 * self.middle - (rows.float() if rows.dtype == torch.bool else rows)
        if levels is not None:
            # Rounding may leave a mirrored level, such as 1 - 0.9, a hair from the real one.
            nearest = levels.nearest(inverses).to(inverses)
            inverses = torch.where(torch.isclose(nearest, inverses), nearest, inverses)
        self.rows, self.stored, self.inverted = rows, RowIndex(rows), RowIndex(inverses)
        self._dual: Tensor | None = None

    def sort(self, states: Tensor, converged: Tensor) -> tuple[Tensor, Tensor]:
        """Each state's pattern, or the count of patterns; and its kind."""
        places, count = self.stored.find(states), len(self.rows)
        kinds = torch.full_like(places, _OTHER)
        kinds[self.inverted.find(states) < count] = _INVERTED
        kinds[places < count] = _STORED
        kinds[~converged] = _CYCLE
        rest = (kinds == _OTHER).nonzero()[:, 0]
        if len(rest) and len(self.stored.first) >= _MIXED[0]:
            kinds[rest[self._mixtures(states[rest].float() - self.middle)]] = _MIXTURE
        return places, kinds

    def _mixtures(self, swings: Tensor) -> Tensor:
        parts = self.rows[self.stored.first.to(self.rows.device)].float() - self.middle
        if self._dual is None:
            # Least squares finds the parts of a state even where the patterns overlap each other.
            self._dual = torch.linalg.pinv(parts)
        amounts = swings @ self._dual
        ranked = amounts.abs().topk(min(len(parts), _MIXED[-1])).indices
        signed = parts[ranked] * amounts.gather(1, ranked).sign().unsqueeze(-1)
        apart = (signed - swings.unsqueeze(1)).abs().sum(-1).amin(1)
        found = torch.zeros_like(apart, dtype=torch.bool)
        for mixed in (number for number in _MIXED if number <= len(parts)):
            majority = signed[:, :mixed].median(1).values
            found |= _NEARER * (majority - swings).abs().sum(1) <= apart * (1 + 1e-5)
        return found


def _commonest(states: Tensor) -> Tensor:
    if len(states) == 0:
        return states
    index = RowIndex(states)
    ranked = index.counts.argsort(descending=True, stable=True)[:_EXAMPLES]
    return states[index.first[ranked].to(states.device)]


def _radii(
    run: Callable[[Tensor], Recall],
    rows: Tensor,
    levels: Levels | None,
    recall: float,
    repeats: int,
    seed: int,
) -> Tensor:
    """Each pattern's radius, by bisection. A wider probe keeps the changes of a narrower one."""
    size, generator = rows.shape[1], seeded(seed, "basins")
    turns = _uniform((repeats, size), generator, rows).argsort(-1)
    draws = _uniform((repeats, size), generator, rows)

    def comes_back(probes: Tensor, own: Tensor) -> Tensor:
        end = run(probes)
        return exact(end.state.to(own), own) & end.converged

    radii = []
    for block in rows.split(max(1, _BATCH_VALUES // (repeats * size))):
        own = block.unsqueeze(1)
        if levels is None:
            changed = _values_at(draws, rows, None).expand(len(block), -1, -1)
        else:
            shifts = 1 + (draws * (len(levels) - 1)).long().clamp_max_(len(levels) - 2)
            changed = levels.values[(levels.indices(own, "patterns") + shifts) % len(levels)]
        # The radius is at least `low` and below `high`.
        low = comes_back(block, block).long() - 1
        high = (low + 1) * (size + 1)
        while len(open_ := (high - low > 1).nonzero()[:, 0]):
            # Probes far outside a basin take the most steps, so the radius first doubles.
            tried = torch.minimum((low + high) // 2, 2 * low + 1 + size // 16)[open_]
            probes = torch.where(turns < tried.view(-1, 1, 1), changed[open_], own[open_])
            holds = comes_back(probes, own[open_]).sum(1) >= recall * repeats - 1e-3
            low[open_[holds]], high[open_[~holds]] = tried[holds], tried[~holds]
        radii.append(low)
    return torch.cat(radii)
