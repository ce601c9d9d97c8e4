"""Engines: what the recall loop runs on. `TorchEngine` is the reference for all the others."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import Cooling, anneal, compare_rows
from hamtorch.maths.staircase import sampled_staircase, staircase
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.dispatch import as_array
from hamtorch.sparse.threshold import threshold_with_surrogate

# Takes states (*, in) in the field dtype and a slice of neurons; gives those neurons' fields.
FieldFunction = Callable[[Tensor, slice], Tensor]
# Rows of states in an engine's own form: a tensor or an array, with one row for each probe.
States = Any
EVERY_NEURON = slice(None)


class Heat(NamedTuple):
    """The randomness of one step: the inverse temperature, and uniform draws (rows, size)."""

    cold: float
    draws: Tensor


class Engine:
    """Encodes probes, steps them, and decodes them. Every engine gives the same states."""

    levels: Levels

    def encode(self, rows: Tensor, known: Tensor | None) -> States | None:
        """`rows` as states, or None unless it is quick to see that the known values are levels."""
        return None

    def from_indices(self, indices: Tensor) -> States:
        """The states whose positions have these places among the levels."""
        raise NotImplementedError

    def free(self, known: Tensor) -> States:
        """The mask of the positions that are not `known`, in the form that `step` takes."""
        raise NotImplementedError

    def complete(self, states: States, free: States) -> States:
        """`states` with a level at each `free` position, found by soft sweeps."""
        raise NotImplementedError

    def step(
        self,
        states: States,
        free: States | None = None,
        order: np.ndarray | None = None,
        heat: Heat | None = None,
    ) -> States:
        """New states: every `free` neuron updated at once, or one at a time in `order`."""
        raise NotImplementedError

    def compare(self, following: States, state: States, earlier: States) -> np.ndarray:
        """`compare_rows`, for these states."""
        return compare_rows(following, state, earlier)

    def decode(self, states: States, dtype: torch.dtype) -> Tensor:
        """A copy of `states` as rows of levels."""
        raise NotImplementedError

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        """One step on `rows` of any values, or None if this engine has no quick way to do it."""
        return None


class TorchEngine(Engine):
    """Plain torch, on any device, for any layer and threshold. States are rows of levels.

    Args:
        field: The layer.
        levels: The neurons' levels and thresholds.
        neutral: Where an unknown position starts.
        norms: Gives the length of each neuron's weights.
        neurons: The neurons, if they are not the plain staircase.
    """

    def __init__(
        self,
        field: FieldFunction,
        levels: Levels,
        neutral: Tensor,
        norms: Callable[[], Tensor],
        neurons: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.levels, self._wide = levels, levels.to(field_dtype(levels.values.device))
        self._field, self._neutral, self._norms, self._fire = field, neutral, norms, neurons

    @staticmethod
    def of_matrix(weight: Tensor, bias: Tensor, levels: Levels, neutral: Tensor) -> "TorchEngine":
        """The engine of a dense matrix, in float64."""
        return TorchEngine(*_wide_layer(weight, bias, levels, neutral))

    def from_indices(self, indices: Tensor) -> Tensor:
        return self._wide.values[indices]

    def free(self, known: Tensor) -> Tensor:
        return ~known

    @torch.no_grad()
    def complete(self, states: Tensor, free: Tensor) -> Tensor:
        def field(soft: Tensor) -> Tensor:
            return self._field(soft, EVERY_NEURON)

        start = torch.where(free, self._neutral, states.to(self._wide.values))
        soft = anneal(field, start, ~free, self._wide, Cooling.of(self._wide, self._norms()))
        return torch.where(free, self._output(soft, EVERY_NEURON, None).to(states), states)

    def step(
        self,
        states: Tensor,
        free: Tensor | None = None,
        order: np.ndarray | None = None,
        heat: Heat | None = None,
    ) -> Tensor:
        if order is None:
            output = self._output(states, EVERY_NEURON, heat)
            return output if free is None else torch.where(free, output, states)
        states = states.clone()
        for neuron in order.tolist():
            own = slice(neuron, neuron + 1)
            output = self._output(states, own, heat)
            states[:, own] = output if free is None else output.where(free[:, own], states[:, own])
        return states

    def decode(self, states: Tensor, dtype: torch.dtype) -> Tensor:
        return states.to(dtype, copy=True)

    @torch.no_grad()
    def _output(self, states: Tensor, neurons: slice, heat: Heat | None) -> Tensor:
        if self._fire is not None:
            # A threshold of the user's own may treat each neuron in its own way.
            return self._fire(self._field(states, EVERY_NEURON))[:, neurons].to(states)
        field = self._field(states, neurons)
        if heat is None:
            return staircase(field, self._wide)
        return sampled_staircase(field, self._wide, heat.cold, heat.draws[:, neurons].to(field))


def _wide_layer(
    weight: Tensor, bias: Tensor, levels: Levels, neutral: Tensor
) -> tuple[FieldFunction, Levels, Tensor, Callable[[], Tensor]]:
    wide = cache(weight.double)

    def field(states: Tensor, neurons: slice) -> Tensor:
        return torch.addmm(bias[neurons].double(), states.double(), wide()[neurons].T)

    return field, levels, neutral, lambda: wide().norm(dim=1)


class DenseEngine(TorchEngine):
    """Synchronous steps of a float32 matrix on the CPU, in float32 wherever that is provably right.

    A sum of n products is off by at most n × 2⁻²⁴ × the sum of their sizes, and by nothing if all
    are whole and that sum is below 2²⁴. Rows with a field that near a threshold are summed again.
    """

    def __init__(self, weight: Tensor, bias: Tensor, levels: Levels, neutral: Tensor) -> None:
        super().__init__(*_wide_layer(weight, bias, levels, neutral))
        self._weight, self._bias, self._narrow = weight, bias, levels.to(torch.float32)
        self._reach = weight.abs().sum(1)
        # The thresholds' own rounding, and that of the tests below, count as four more terms.
        self._error = (weight.count_nonzero(1) + 6) * 1.01 * 2.0**-24
        self._offset = bias.abs() + self._narrow.thresholds.abs().max()
        self._level_doubt = self._doubt(levels.values)

    def from_indices(self, indices: Tensor) -> Tensor:
        return self._narrow.values[indices]

    def encode(self, rows: Tensor, known: Tensor | None) -> Tensor | None:
        if len(self.levels) > 2 or known is not None or rows.dtype != torch.float32:
            return None
        low, high = self._narrow.values.tolist()
        # Adding zero makes a copy in which -0.0 has the bits of 0.0.
        return None if (rows - low).mul_(rows - high).count_nonzero() else rows + 0.0

    def step(
        self,
        states: Tensor,
        free: Tensor | None = None,
        order: np.ndarray | None = None,
        heat: Heat | None = None,
    ) -> Tensor:
        output = self._fired(states, self._level_doubt)
        return output if free is None else torch.where(free, output, states)

    def compare(self, following: Tensor, state: Tensor, earlier: Tensor) -> np.ndarray:
        from hamtorch.sparse.kernels import codes

        return codes.compare(
            *(as_array(each).view(np.int32) for each in (following, state, earlier))
        )

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        exact = torch.promote_types(rows.dtype, torch.float32) == torch.float32
        if not (exact and rows.is_floating_point() and len(rows)):
            return None
        doubt = self._doubt(rows := rows.float())
        return (
            self._fired(rows, doubt).to(dtype) if doubt is None or doubt.isfinite().all() else None
        )

    @cached_property
    def _whole(self) -> bool:
        parts = self._weight, self._bias, 2 * self._wide.thresholds
        return not any(part.frac().count_nonzero() for part in parts)

    def _doubt(self, inputs: Tensor) -> Tensor | None:
        """How far each neuron's float32 field may be off, for such `inputs`; None if by nothing."""
        size = self._reach * inputs.abs().max() + self._offset
        if self._whole and size.max() < 2**22 and not inputs.frac().count_nonzero():
            return None
        return size * self._error + 1e-30

    @torch.no_grad()
    def _fired(self, states: Tensor, doubt: Tensor | None) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            field = torch.addmm(self._bias, states, self._weight.T)
        values, edges = self._narrow.values, self._narrow.thresholds
        if len(values) == 2:
            output = threshold_with_surrogate(field, self._narrow, None)
            clearance = field if doubt is None else field.sub_(edges).abs_()
        else:
            indices = torch.bucketize(field, edges)
            low, high = self._narrow.intervals(indices)
            output, clearance = values[indices], torch.minimum(field - low, high - field)
        if doubt is not None:
            unsure = (~(clearance.sub_(doubt).amin(1) > 0)).nonzero()[:, 0]
            if len(unsure):
                output[unsure] = self._output(states[unsure], EVERY_NEURON, None).float()
        return output
