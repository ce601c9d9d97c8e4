"""Engines: what the recall loop runs on. `TorchEngine` is the reference for all the others.

An engine lasts for one call. It reads the module's own tensors when it is made, so no edit to them
can leave anything stale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.dynamics import AnnealingSchedule, Settled, anneal, compare_rows, settle
from hamtorch.maths.staircase import sampled_staircase, staircase
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype

# Takes states (*, in) in the field dtype and a slice of neurons; gives those neurons' fields.
FieldFunction = Callable[[Tensor, slice], Tensor]
# Rows of states in an engine's own form: a tensor or an array, with one row for each probe.
States = Any
EVERY_NEURON = slice(None)


class SparseWeights(NamedTuple):
    """A `CompactLayer`'s tensors: h_i = scale_i × (sum of weight × input) + bias_i."""

    offsets: Tensor
    sources: Tensor
    weights: Tensor
    scale: Tensor
    bias: Tensor


class MaskedWeights(NamedTuple):
    """A `HebbianLayer`'s tensors: h = (weight × mask) x + bias."""

    weight: Tensor
    mask: Tensor
    bias: Tensor | None


class ThermalNoise(NamedTuple):
    """The randomness of one step at a temperature. `draws` (rows, size) are uniform in [0, 1)."""

    inverse_temperature: float
    draws: Tensor


class StateFormat:
    """How an engine holds its states. This one holds them as tensors of the level `values`.

    A format refers to no tensor of a module, so a result may keep it to decode states later.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def encode(self, rows: Tensor, known: Tensor | None) -> States | None:
        """`rows` as states, or None unless it is quick to see that the known values are levels."""
        return None

    def from_indices(self, indices: Tensor) -> States:
        """The states whose positions have these indices among the levels."""
        return self.values[indices]

    def free_mask(self, known: Tensor) -> States:
        """The positions that are not `known`, in the form that `Engine.step` takes."""
        return ~known

    def compare(self, following: States, state: States, earlier: States) -> np.ndarray:
        """`compare_rows`, for states in this format."""
        return compare_rows(following, state, earlier)

    def decode(
        self, states: States, dtype: torch.dtype, shape: tuple[int, ...] | None = None
    ) -> Tensor:
        """A copy of `states` as levels: in rows, or in another `shape`."""
        rows = states.to(dtype, copy=True)
        return rows if shape is None else rows.reshape(shape)


class Engine:
    """Updates states, which it holds in its `format`. Every engine gives the same states."""

    format: Any

    def step(
        self,
        states: States,
        free: States | None = None,
        order: np.ndarray | None = None,
        noise: ThermalNoise | None = None,
    ) -> States:
        """New states: every `free` neuron updated at once, or one at a time in `order`."""
        raise NotImplementedError

    def complete(self, states: States, free: States) -> States:
        """`states` with a level at each `free` position, found by `anneal` and one step."""
        raise NotImplementedError

    def settle(
        self, start: States, max_steps: int, free: States | None, order: np.ndarray | None
    ) -> Settled:
        """`step` until each row stops changing, at most `max_steps` times."""

        def update(states: States, rows: np.ndarray) -> States:
            if free is None or len(rows) == len(free):
                return self.step(states, free, order)
            return self.step(states, free[rows], order)

        return settle(update, start, max_steps, self.format.compare)

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor | None:
        """One step on `rows` of any values, or None if this engine has no quick way to do it."""
        return None


class TorchEngine(Engine):
    """Plain torch, on any device, for any layer and threshold.

    Args:
        field: The layer.
        levels: The neurons' levels and thresholds.
        neutral: Where an unknown position starts.
        weight_norms: Gives the length of each neuron's weights.
        activation: The neurons, if they must be called in place of the plain staircase. A step
            at a temperature draws its levels without them.
    """

    def __init__(
        self,
        field: FieldFunction,
        levels: Levels,
        neutral: Tensor,
        weight_norms: Callable[[], Tensor],
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._field = field
        self._levels = levels.to(field_dtype(levels.values.device))
        self._neutral = neutral
        self._weight_norms = weight_norms
        self._activation = activation
        self.format = StateFormat(self._levels.values.clone())

    def step(
        self,
        states: Tensor,
        free: Tensor | None = None,
        order: np.ndarray | None = None,
        noise: ThermalNoise | None = None,
    ) -> Tensor:
        if order is None:
            output = self._output(states, EVERY_NEURON, noise)
            return output if free is None else torch.where(free, output, states)
        states = states.clone()
        for neuron in order.tolist():
            column = slice(neuron, neuron + 1)
            output = self._output(states, column, noise)
            if free is not None:
                output = torch.where(free[:, column], output, states[:, column])
            states[:, column] = output
        return states

    @torch.no_grad()
    def complete(self, states: Tensor, free: Tensor) -> Tensor:
        def field(soft_states: Tensor) -> Tensor:
            return self._field(soft_states, EVERY_NEURON)

        start = torch.where(free, self._neutral, states.to(self._levels.values))
        schedule = AnnealingSchedule.of(self._levels, self._weight_norms())
        soft_states = anneal(field, start, ~free, self._levels, schedule)
        output = self._output(soft_states, EVERY_NEURON, None)
        return torch.where(free, output.to(states), states)

    @torch.no_grad()
    def _output(self, states: Tensor, neurons: slice, noise: ThermalNoise | None) -> Tensor:
        if noise is not None:
            field = self._field(states, neurons)
            draws = noise.draws[:, neurons].to(field)
            return sampled_staircase(field, self._levels, noise.inverse_temperature, draws)
        if self._activation is None:
            return staircase(self._field(states, neurons), self._levels)
        # A threshold of the user's own may treat each neuron in its own way.
        return self._activation(self._field(states, EVERY_NEURON))[:, neurons].to(states)
