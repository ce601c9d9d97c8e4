"""One run of recall: probes into an engine, through the loop, and out again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hamtorch import sparse
from hamtorch.maths.dynamics import FIXED, Settled, settle
from hamtorch.maths.staircase import inverse_temperature
from hamtorch.nn.engine_choice import choose_engine, kernel_weights, own_tensor
from hamtorch.nn.layer import Layer
from hamtorch.nn.probes import Probes, flatten
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.sparse.dispatch import can_call_kernel
from hamtorch.sparse.engines import SparseWeights, States, ThermalNoise
from hamtorch.sparse.steps import is_too_small_for_kernels
from hamtorch.support.checks import check_fits, check_integer, check_number
from hamtorch.support.seeds import drawing_device

# A trajectory is held four times while it is built: before, after, the choice, and the result.
_TRAJECTORY_COPIES = 4


class Dynamics(NamedTuple):
    """How states are updated. These are the arguments of `recall`, not yet checked."""

    max_steps: int
    asynchronous: bool
    temperature: float
    generator: torch.Generator | None


class Outcome(NamedTuple):
    """How a recall ended. It shares nothing with the memory or with the caller's tensors.

    Attributes:
        format: That of the states in `start` and `end`.
        start: The probes, with a level at every unknown position.
        end: Where each one ended.
        state: The same states as levels, in the shape and dtype of the probes.
        batch: The leading dimensions of the probes.
        known: Which positions were clamped, (rows, size), or None.
    """

    format: Any
    start: States
    end: Settled
    state: Tensor
    batch: tuple[int, ...]
    known: Tensor | None


def recall_probes(
    layer: Layer,
    threshold: MultilevelThreshold,
    shape: tuple[int, ...],
    probes: Values,
    known: Values | None,
    dynamics: Dynamics,
    *,
    rounds: bool,
) -> Outcome:
    """Recall `probes` (*, *shape) on a square layer. `rounds` first moves them to their levels."""
    probes = as_tensor(probes, "probes")
    if known is None and not (rounds or dynamics.asynchronous) and dynamics.temperature == 0:
        outcome = _recall_in_one_call(layer, threshold, shape, probes, dynamics.max_steps)
        if outcome is not None:
            return outcome
    run = RecallRun(layer, threshold, shape, probes, known, dynamics, rounds=rounds)
    end = run.finish()
    state_format = run.engine.format
    state = state_format.decode(end.state, run.probes.dtype, run.probes.shape)
    mask = None if run.probes.known is None else run.probes.known.clone()
    return Outcome(state_format, run.start, end, state, run.probes.batch, mask)


def _recall_in_one_call(
    layer: Layer,
    threshold: MultilevelThreshold,
    shape: tuple[int, ...],
    probes: Tensor,
    max_steps: int,
) -> Outcome | None:
    """The short way for a few probes, where `cpu_engines.recall_in_one_call` applies."""
    size = layer.in_features
    flat = flatten(probes, shape, "probes")
    if flat.shape[-1] != size or is_too_small_for_kernels((size, size), flat):
        return None
    weights = kernel_weights(layer, threshold)
    if not isinstance(weights, SparseWeights):
        return None
    levels = own_tensor(threshold, "levels")
    # The kernel turns these down if they are out of order.
    thresholds = own_tensor(threshold, "unsorted_thresholds")
    if not can_call_kernel(flat, *weights, levels, thresholds):
        return None
    max_steps = check_integer("max_steps", max_steps, 1)
    result = sparse.cpu_engines.recall_in_one_call(weights, levels, thresholds, flat, max_steps)
    if result is None:
        return None
    state_format, start, end, state = result
    if flat is not probes:
        state = state.view(*probes.shape)
    return Outcome(state_format, start, end, state, flat.shape[:-1], None)


class RecallRun:
    """Checked probes on the engine that suits them.

    Attributes:
        probes: The probes as the user gave them.
        engine: What updates them.
        start: Their states, with a level at every unknown position.
    """

    def __init__(
        self,
        layer: Layer,
        threshold: MultilevelThreshold,
        shape: tuple[int, ...],
        probes: Values,
        known: Values | None,
        dynamics: Dynamics,
        *,
        rounds: bool,
    ) -> None:
        self._size = layer.in_features
        self._generator = dynamics.generator
        self._max_steps = check_integer("max_steps", dynamics.max_steps, 1)
        levels = threshold.stairs
        device = own_tensor(layer, "centre").device
        if levels.values.device != device:
            levels = levels.to(device)
        self._inverse_temperature = 0.0
        if dynamics.temperature != 0:
            temperature = check_number("temperature", dynamics.temperature)
            _check_can_sample(threshold)
            gain = self._size**layer.order
            self._inverse_temperature = inverse_temperature(levels, gain, temperature)

        self.probes = Probes(probes, known, shape, levels, rounds=rounds)
        plain_steps = not (dynamics.asynchronous or self._inverse_temperature)
        self.engine = choose_engine(
            layer, threshold, levels, self.probes.rows, plain_steps=plain_steps
        )
        state_format = self.engine.format
        start = state_format.encode(self.probes.rows, self.probes.known)
        if start is None:
            start = state_format.from_indices(self.probes.indices())
        self._free = None
        if self.probes.known is not None:
            self._free = state_format.free_mask(self.probes.known)
            start = self.engine.complete(start, self._free)
        self.start = start
        self._order = self._draw_order() if dynamics.asynchronous else None

    def finish(self) -> Settled:
        """Update the probes until they rest; or, at a temperature, for every step."""
        if not self._inverse_temperature:
            return self.engine.settle(self.start, self._max_steps, self._free, self._order)
        state = self.start
        for following in self._noisy_states():
            state = following
        without_noise = self.engine.step(state, self._free)
        converged = self.engine.format.compare(without_noise, state, state) == FIXED
        return Settled(state, np.full(len(state), self._max_steps), converged)

    def trajectory(self, by_step: bool) -> Tensor:
        """The states (moments, size) of the only probe, from its start to its end."""
        if len(self.start) != 1:
            raise ValueError(f"a trajectory follows one probe, got {len(self.start)}")
        if self._inverse_temperature:
            path = [self.start, *self._noisy_states()]
        else:
            path = self._deterministic_path()
        states = torch.cat([self.engine.format.decode(state, self.probes.dtype) for state in path])
        if by_step or self._order is None:
            return states
        return _neuron_by_neuron(states, torch.from_numpy(self._order).to(states.device))

    def _deterministic_path(self) -> list[States]:
        compare = self.engine.format.compare
        path = [self.start]

        def update(state: States, _rows: np.ndarray) -> States:
            path.append(self.engine.step(state, self._free, self._order))
            return path[-1]

        end = settle(update, self.start, self._max_steps, compare)
        if end.converged[0] or len(path) > self._max_steps + 1:
            # The last update only showed whether the state before it was at rest.
            path.pop()
        elif compare(path[-1], end.state, end.state)[0] != FIXED:
            # A 2-cycle is shown once, and on to the half that `max_steps` ends on.
            path.append(end.state)
        return path

    def _noisy_states(self) -> Iterator[States]:
        state = self.start
        for _ in range(self._max_steps):
            draws = torch.rand(
                (len(state), self._size),
                generator=self._generator,
                device=drawing_device(self._generator),
                dtype=torch.float32,
            )
            noise = ThermalNoise(self._inverse_temperature, draws.to(self.probes.rows.device))
            state = self.engine.step(state, self._free, self._order, noise)
            yield state

    def _draw_order(self) -> np.ndarray:
        if self._generator is None:
            return np.arange(self._size)
        device = drawing_device(self._generator)
        return torch.randperm(self._size, generator=self._generator, device=device).cpu().numpy()


def _check_can_sample(threshold: MultilevelThreshold) -> None:
    """Levels are drawn without calling the threshold, so it must be the plain staircase."""
    if threshold.overrides(*threshold._computing_methods):
        raise ValueError(f"temperature= needs a plain threshold, got {type(threshold).__name__}")
    if threshold._hooks_change_output():
        raise ValueError("temperature= needs a plain threshold, but a hook changes its output")


def _neuron_by_neuron(sweeps: Tensor, order: Tensor) -> Tensor:
    """The first of `sweeps`, then the state after each change of one neuron within them."""
    changed = (sweeps[1:] != sweeps[:-1]).index_select(1, order)
    sweep, turn = changed.nonzero(as_tuple=True)
    needed = _TRAJECTORY_COPIES * sweeps.element_size() * len(turn) * len(order)
    check_fits(f"a trajectory of {len(turn):,} moments", needed, "use by_step=True")
    turns = torch.empty_like(order)
    turns[order] = torch.arange(len(order), device=order.device)
    updated = turns <= turn.unsqueeze(1)
    before, after = sweeps.index_select(0, sweep), sweeps.index_select(0, sweep + 1)
    return torch.cat([sweeps[:1], torch.where(updated, after, before)])
