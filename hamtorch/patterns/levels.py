"""The values that a position can take, and the fields at which a neuron moves between them."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_ascending
from hamtorch.patterns.precision import field_dtype, holding_dtype, runs_on_numpy, survives
from hamtorch.support.checks import check_integer
from hamtorch.support.tables import describe

BINARY = (-1, 1)
# Data with more values than this is treated as continuous.
MAX_LEVELS = 4096
# Data with more values than this is taken for a grey scale, of which some values went unused.
_GREY_SCALE_ABOVE = 16
# Values sorted at a time by a search that may stop early. It bounds the temporary memory.
_CHUNK_VALUES = 2**20


def midpoints(values: Tensor) -> Tensor:
    """The points halfway between neighbouring `values`."""
    return (values[1:] + values[:-1]) / 2


@dataclass(frozen=True, eq=False)
class Levels:
    """Ascending `values`, and the `thresholds` between them, which are one fewer.

    The constructor checks nothing. `listed` and `of` check, and put the thresholds halfway.
    """

    values: Tensor
    thresholds: Tensor

    @classmethod
    def listed(cls, values: Values, thresholds: Values | None = None) -> "Levels":
        """Checked copies of `values` and `thresholds`."""
        levels = as_ascending(values, "levels", 2)
        if thresholds is None:
            return cls(levels, midpoints(levels))
        edges = as_ascending(thresholds, "thresholds", 1).to(levels.device)
        if len(edges) != len(levels) - 1:
            raise ValueError(
                f"{len(levels)} levels need {len(levels) - 1} thresholds, got {len(edges)}"
            )
        return cls(levels, edges)

    @classmethod
    def of(cls, patterns: Tensor, levels: "int | Values | None" = None) -> "Levels":
        """The levels of `patterns`: the listed `levels`, that many even ones, or their values.

        Patterns of one value throughout get its usual partner: -1 and 1, or 0 and that value.
        """
        values: Any = levels
        if levels is None:
            values = _at_least_two_values(patterns)
        elif isinstance(levels, Integral):
            count = check_integer("levels", levels, 2, MAX_LEVELS)
            values = _evenly_spaced(_at_least_two_values(patterns), count)
        return cls.listed(values).to(patterns.device)

    @classmethod
    def for_neurons(cls, patterns: Tensor, levels: "int | Values | None" = None) -> "Levels | None":
        """Like `of`, but a grey scale gets its unused values, and continuous data gets None."""
        observed = cls.of(patterns, levels)
        discrete = levels is not None or len(observed) == 2 or observed.is_integer
        if not discrete or len(observed) > MAX_LEVELS:
            return None
        values = observed.values
        if levels is None and len(values) > _GREY_SCALE_ABOVE:
            values = _full_grey_scale(values)
        return cls.listed(values.float() if survives(values, torch.float32) else values)

    def __len__(self) -> int:
        return self.values.shape[0]

    def to(self, *destination: Any) -> "Levels":
        """These levels on a device, in a dtype, or like a tensor, without gradients."""
        return Levels(self.values.to(*destination), self.thresholds.detach().to(*destination))

    def at_gain(self, gain: Tensor | float) -> "Levels":
        """These values, with thresholds that suit fields of `gain` times a value."""
        return Levels(self.values, gain * midpoints(self.values))

    @property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return torch.equal(self.values, self.values.round())

    def dtype_for(self, wanted: torch.dtype) -> torch.dtype:
        """`wanted` if it holds these levels, else their own dtype."""
        if wanted not in self._dtypes:
            near_enough = wanted == holding_dtype(self.values)
            holds = near_enough or survives(self.values, wanted)
            self._dtypes[wanted] = wanted if holds else self.values.dtype
        return self._dtypes[wanted]

    @cached_property
    def _dtypes(self) -> dict[torch.dtype, torch.dtype]:
        return {}

    def indices(self, states: Tensor, name: str) -> Tensor:
        """The level index of each value of `states`. Any other value is an error about `name`."""
        # Compare at the coarser precision, so that 0.1 is the same level in float32 and float64.
        dtype = self.values.dtype
        if states.dtype == torch.float32 and dtype == torch.float64:
            dtype = holding_dtype(self.values)
        states = states.detach().to(dtype).contiguous()
        values = self.values.to(states.device, dtype)
        if len(values) == 2:
            is_high = states == values[1]
            indices = is_high.long()
            stray = is_high == (states == values[0])
        else:
            indices = torch.bucketize(states, values[:-1])
            stray = values[indices] != states
        if stray.count_nonzero():
            position = stray.nonzero()[0].tolist()
            raise ValueError(
                f"{name} must hold only the levels {describe(values)}, "
                f"got {states[tuple(position)].item():.10g} at {position}"
            )
        return indices

    def shifted(self, indices: Tensor, shifts: Tensor) -> Tensor:
        """The values `shifts` levels above those at `indices`, wrapping round past the top."""
        return self.values[(indices + shifts) % len(self)]

    def nearest(self, states: Tensor) -> Tensor:
        """Each of `states` at its nearest level. A tie takes the lower one; NaN stays NaN."""
        dtype = field_dtype(states.device)
        values = self.values.to(states.device)
        indices = torch.bucketize(states.to(dtype).contiguous(), midpoints(values.to(dtype)))
        return values[indices].masked_fill(states.isnan(), torch.nan)

    def intervals(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The fields (low, high] that give the levels at `indices`. The outer ends are infinite."""
        infinity = self.thresholds.new_full((1,), torch.inf)
        edges = torch.cat([-infinity, self.thresholds, infinity])
        return edges[indices], edges[indices + 1]

    @property
    def middle(self) -> float:
        """The value halfway between the outer two."""
        return (float(self.values[0]) + float(self.values[-1])) / 2

    @property
    def unit(self) -> float:
        """What `balanced` divides by: two levels become -1 and 1, and more keep their spacing."""
        return float(self.values[-1]) - self.middle if len(self) == 2 else 1.0

    def balanced(self) -> "Levels":
        """The levels (value - middle) / unit, on which priors and training work."""
        values = (self.values.to(field_dtype(self.values.device)) - self.middle) / self.unit
        return Levels(values, midpoints(values))

    def balance(self, patterns: Tensor) -> Tensor:
        """`patterns`, which hold these levels, in the `balanced` ones."""
        return self.balanced().values[self.indices(patterns, "patterns")]

    def unbalance(
        self, thresholds: Tensor, bias: Tensor, weight_sums: Tensor, centre: Tensor
    ) -> tuple["Levels", Tensor, Tensor]:
        """The levels, bias and centre with which weights made for `balanced` states run on these.

        With x = middle + unit × s, the field of x becomes unit times that of s.
        """
        edges = self.unit * thresholds.to(field_dtype(thresholds.device))
        return (
            Levels(self.values, edges),
            self.unit * bias - self.middle * weight_sums,
            self.middle + self.unit * centre,
        )


def distinct_values(values: Tensor, limit: int | None = None) -> Tensor:
    """The distinct values of a tensor in ascending order, like `values.unique()` but faster.

    With a `limit`, the search may stop once it has more than that many. The result then still
    holds the lowest and the highest.
    """
    flat = values.detach().flatten()
    if flat.dtype in (torch.bool, torch.uint8):
        # Bytes need only be counted.
        return flat.byte().bincount().nonzero()[:, 0].to(flat.dtype)
    if limit is None:
        return _unique(flat)
    distinct = torch.stack(flat.aminmax())
    for chunk in flat.split(_CHUNK_VALUES):
        distinct = _unique(torch.cat([distinct, chunk]))
        if len(distinct) > limit:
            break
    return distinct


def _unique(flat: Tensor) -> Tensor:
    # NumPy sorts ten times as fast as torch.
    return torch.from_numpy(np.unique(flat.numpy())) if runs_on_numpy(flat) else flat.unique()


def _at_least_two_values(patterns: Tensor) -> Values:
    values = distinct_values(patterns)
    if len(values) > 1:
        return values
    only = float(values[0])
    if only == -1 or (only == 1 and patterns.dtype.is_signed):
        return BINARY
    return sorted((0, only or 1))


def _full_grey_scale(values: Tensor) -> Tensor:
    """Integer `values` with their gaps filled, if most of them are already one step apart."""
    gaps = values.diff().long()
    step = math.gcd(*gaps.tolist())
    steps = int(gaps.sum()) // step
    if gaps.median() != step or steps >= MAX_LEVELS:
        return values
    # Values that span over half of a byte's range are taken for 8-bit pixels.
    if step == 1 and values[0] >= 0 and values[-1] <= 255 and steps >= 128:
        return torch.arange(256, device=values.device).to(values)
    return values[0] + step * torch.arange(steps + 1, device=values.device).to(values)


def _evenly_spaced(distinct: Values, count: int) -> Values:
    """`count` even levels over the range of `distinct`, integers if those are."""
    if len(distinct) == count:
        return distinct
    values = as_ascending(distinct, "the data's values", 2).cpu().double()
    even = torch.linspace(values[0], values[-1], count, dtype=torch.float64, device="cpu")
    return (even.round() if torch.equal(values, values.round()) else even).unique()


def signed_levels(count: int) -> tuple[int, ...]:
    """Integer levels balanced about 0: ±1, ±2 and so on, with 0 only if `count` is odd.

    Args:
        count: The number of levels, from 2 to 4,096.

    Returns:
        The levels, in ascending order.

    Example:
        >>> import hamtorch as ham
        >>> ham.multilevel.signed_levels(4), ham.multilevel.signed_levels(3)
        ((-2, -1, 1, 2), (-1, 0, 1))
    """
    outer = check_integer("the number of levels", count, 2, MAX_LEVELS) // 2
    return tuple(level for level in range(-outer, outer + 1) if level != 0 or count % 2)
