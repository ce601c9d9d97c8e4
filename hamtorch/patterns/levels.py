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
MAX_LEVELS = 4096
# Data with more values than this is taken for a grey scale, of which some values went unused.
_FEW_LEVELS = 16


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
        found = as_ascending(values, "levels", 2)
        if thresholds is None:
            return cls(found, midpoints(found))
        edges = as_ascending(thresholds, "thresholds", 1).to(found.device)
        if len(edges) != len(found) - 1:
            raise ValueError(
                f"{len(found)} levels need {len(found) - 1} thresholds, got {len(edges)}"
            )
        return cls(found, edges)

    @classmethod
    def of(cls, patterns: Tensor, given: "int | Values | None" = None) -> "Levels":
        """The levels of `patterns`: those `given`, that many even ones, or the values they hold.

        Patterns of one value throughout get its usual partner: -1 and 1, or 0 and that value.
        """
        values: Any = given
        if given is None:
            values = _values_in(patterns)
        elif isinstance(given, Integral):
            values = _spread_over(
                _values_in(patterns), check_integer("levels", given, 2, MAX_LEVELS)
            )
        return cls.listed(values).to(patterns.device)

    @classmethod
    def for_neurons(cls, patterns: Tensor, given: "int | Values | None" = None) -> "Levels | None":
        """Like `of`, but a grey scale gets its unused values, and continuous data gets None."""
        levels = cls.of(patterns, given)
        values = levels.values
        if len(levels) > MAX_LEVELS or not (
            levels.is_integer or len(levels) == 2 or given is not None
        ):
            return None
        if given is None and len(levels) > _FEW_LEVELS:
            gaps = values.diff().long()
            step = math.gcd(*gaps.tolist())
            if gaps.median() == step and gaps.sum() < MAX_LEVELS * step:
                places = torch.arange(int(gaps.sum()) // step + 1, device=values.device)
                values = values[0] + step * places.to(values)
                if step == 1 and values[0] >= 0 and values[-1] <= 255 and len(values) > 128:
                    values = torch.arange(256, device=values.device).to(values)
        return cls.listed(values.float() if survives(values, torch.float32) else values)

    def __len__(self) -> int:
        return self.values.shape[0]

    def to(self, *where: Any) -> "Levels":
        """These levels on a device, in a dtype, or like a tensor, without gradients."""
        return Levels(self.values.to(*where), self.thresholds.detach().to(*where))

    def at_gain(self, gain: Tensor | float) -> "Levels":
        """These values, with thresholds that suit fields of `gain` times a value."""
        return Levels(self.values, gain * midpoints(self.values))

    @property
    def is_integer(self) -> bool:
        """Whether every value is a whole number."""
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
        """The place of each value of `states` among the levels. Any other value is an error."""
        # Compare at the coarser precision, so that 0.1 is the same level in float32 and float64.
        dtype = self.values.dtype
        if states.dtype == torch.float32 and holding_dtype(self.values) == torch.float32:
            dtype = min(states.dtype, dtype, key=lambda each: each.itemsize)
        given, values = states.detach().to(dtype).contiguous(), self.values.to(states.device, dtype)
        if len(values) == 2:
            high = given == values[1]
            indices, stray = high.long(), high == (given == values[0])
        else:
            indices = torch.bucketize(given, values[:-1])
            stray = values[indices] != given
        if stray.count_nonzero():
            place = stray.nonzero()[0].tolist()
            raise ValueError(
                f"{name} must hold only the levels {describe(values)}, "
                f"got {given[tuple(place)].item():.10g} at {place}"
            )
        return indices

    def nearest(self, states: Tensor) -> Tensor:
        """Each of `states` at its nearest level. A tie takes the lower one; NaN stays NaN."""
        wide, values = field_dtype(states.device), self.values.to(states.device)
        places = torch.bucketize(states.to(wide).contiguous(), midpoints(values.to(wide)))
        return values[places].masked_fill(states.isnan(), torch.nan)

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


def _values_in(patterns: Tensor) -> Values:
    values = patterns.detach()
    if runs_on_numpy(values):
        # NumPy sorts ten times as fast as torch, and bytes need only be counted.
        flat = values.numpy().ravel()
        if flat.dtype in (np.bool_, np.uint8):
            counts = torch.from_numpy(flat.view(np.uint8)).bincount()
            found = counts.nonzero()[:, 0].to(values.dtype)
        else:
            found = torch.from_numpy(np.unique(flat))
    else:
        found = values.unique()
    if len(found) > 1:
        return found
    only = float(found[0])
    signed = only == -1 or (only == 1 and patterns.dtype.is_signed)
    return BINARY if signed else sorted((0, only or 1))


def _spread_over(found: Values, count: int) -> Values:
    """`count` even levels over the range of `found`, whole if those are."""
    if len(found) == count:
        return found
    values = as_ascending(found, "the data's values", 2).cpu().double()
    even = torch.linspace(values[0], values[-1], count, dtype=torch.float64, device="cpu")
    return (even.round() if torch.equal(values, values.round()) else even).unique()


def signed_levels(count: int) -> tuple[int, ...]:
    """`count` whole levels, balanced about 0: ±1, ±2 and so on, with 0 only if `count` is odd."""
    outer = check_integer("the number of levels", count, 2, MAX_LEVELS) // 2
    return tuple(level for level in range(-outer, outer + 1) if level != 0 or count % 2)
