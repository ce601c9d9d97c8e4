"""Makes every pattern a fixed point again after the whole network has trained."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hamtorch.maths.solver import linear_program
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.job import Job, check_trained
from hamtorch.storing.stages.neuron_repair import MAX_UNSOLVABLE
from hamtorch.storing.stages.widening import widened

# A repaired field clears its threshold by this share of the weights' norm if it can, so that the
# pattern survives a wrong input or two.
_PREFERRED_MARGIN = 0.1
# Counts, and not a time, bound the search for integer codes, so that results repeat: the nodes of
# one program, and the entries of all the programs of a pass.
_MAX_NODES, _MAX_SEARCHED_ENTRIES = 50, 200_000
# No small change of codes puts right a neuron that is wrong on more of its patterns.
_MAX_WRONG_SHARE = 0.25
# The inputs offered to a failing neuron in each round: few at first, as others pay for them.
_EXTRA_INPUTS = (6, 12, 24)
# Two near patterns fail wherever they differ, so a share of the neurons may be unsolved before the
# load is taken to be hopeless.
_MAX_UNSOLVED_SHARE = 1 / 16


@dataclass(frozen=True)
class NetworkRepair:
    """Change the weights of each failing neuron as little as will do, within all the limits.

    Codes stay integers, and weights keep to their signs. A symmetric weight moves both ways, and
    only as far as leaves the other neuron right. So the wiring holds, and most of what the network
    learnt is kept. A neuron whose own inputs cannot do gets more, at the cost of the network's
    weakest connections.

    Example:
        >>> import hamtorch as ham
        >>> def negate(job, network):
        ...     return network._replace(weights=-network.weights)
        >>> stages = [ham.stages.MarginTraining(steps=10), negate, ham.stages.NetworkRepair()]
        >>> ham.store([[1, 1, 1, -1], [-1, -1, -1, 1]], stages=stages).stored.tolist()
        [True, True]
    """

    def __call__(self, job: Job, network: Connections) -> Connections:
        check_trained(network, self)
        if job.task.networks is not None:
            return self._repair_ensemble(job, network, job.task.networks)
        best = _repair_pass(job, network)
        for extra in _EXTRA_INPUTS:
            if not 0 < len(best.unsolved) < _max_unsolved(job):
                break
            trial = _repair_pass(job, widened(job, best.network, best.unsolved, best.duals, extra))
            if len(trial.unsolved) <= len(best.unsolved):
                best = trial
        return best.network

    def _repair_ensemble(self, job: Job, network: Connections, networks: int) -> Connections:
        neurons = torch.arange(len(network.counts), device=network.counts.device).view(networks, -1)
        repaired = [
            self(replace(job, task=job.task.select(index)), network.of_neurons(neurons[index]))
            for index in range(networks)
        ]
        return Connections.join(repaired)


class _Pass(NamedTuple):
    """A repaired network, the neurons that still fail, and the `duals` of each of those."""

    network: Connections
    unsolved: Tensor
    duals: Tensor


def _max_unsolved(job: Job) -> int:
    """The unsolved neurons that end the work."""
    return MAX_UNSOLVABLE + int(_MAX_UNSOLVED_SHARE * job.task.neurons)


def _repair_pass(job: Job, network: Connections) -> _Pass:
    repairer = _Repairer(job, network)
    unsolved = []
    for neuron in np.flatnonzero(repairer.waiting).tolist():
        repairer.waiting[neuron] = False
        if not repairer.repair(neuron):
            unsolved.append(neuron)
        if len(unsolved) == _max_unsolved(job):
            break
    duals = np.reshape([repairer.duals(neuron) for neuron in unsolved], (-1, len(job.task.inputs)))

    def as_tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).float().to(network.bias)

    repaired = network._replace(weights=as_tensor(repairer.weights), bias=as_tensor(repairer.bias))
    neurons = torch.tensor(unsolved, dtype=torch.long, device=network.bias.device)
    return _Pass(repaired.nonzero(), neurons, as_tensor(duals))


class _Repairer:
    """A network in NumPy, with the slack that each field has before it is wrong.

    Attributes:
        slack_below: How far each field (neurons, count) can fall; negative where it is too low.
        slack_above: How far it can rise.
        least: The lowest value that each weight may take; and `most`, the highest.
        waiting: The failing neurons that are yet to be repaired.
    """

    def __init__(self, job: Job, network: Connections) -> None:
        task, network = job.task, network.to("cpu")
        self.bits = job.options.bits
        self.symmetric = job.options.wiring.symmetric
        self.clearance = task.clearance
        self.level_spacing = task.level_spacing
        self.search_budget = _MAX_SEARCHED_ENTRIES
        self.inputs = task.inputs.cpu().double().numpy().T
        self.sources = network.sources.numpy()
        self.offsets = network.offsets().numpy()
        self.weights = network.weights.numpy().astype(float)
        least, most = (-np.inf, np.inf) if self.bits is None else code_range(self.bits)
        wiring, positive = job.wiring, torch.ones_like(network.weights)
        self.least = np.where(wiring.opposes(network, -positive).numpy(), 0, least)
        self.most = np.where(wiring.opposes(network, positive).numpy(), 0, most)
        self.scale = network.scale.numpy().astype(float)
        self.bias = network.bias.numpy().astype(float)
        matrix = sparse.csr_array(
            (network.values().numpy(), self.sources, self.offsets), (task.neurons, task.size)
        )
        fields = matrix @ self.inputs + self.bias[:, None]
        low, high = task.intervals
        self.slack_below = fields - low.cpu().numpy().T
        self.slack_above = high.cpu().numpy().T - fields
        self.waiting = np.minimum(self.slack_below, self.slack_above).min(1) < self.clearance

    def repair(self, neuron: int) -> bool:
        """Put `neuron` right on every pattern, and say whether that was possible."""
        slack = np.minimum(self.slack_below[neuron], self.slack_above[neuron])
        if self.bits is not None and (slack < 0).mean() > _MAX_WRONG_SHARE:
            return False
        weights = self.weights[self._span(neuron)]
        wide = _PREFERRED_MARGIN * self.scale[neuron] * np.linalg.norm(weights)
        narrow = 2 * self.clearance
        for margin in (max(min(wide, self.level_spacing / 4), narrow), narrow):
            changes = self._least_change(neuron, margin, integer=False)
            if changes is None:
                continue
            if self._apply(neuron, changes, margin):
                return True
            entries = len(slack) * len(weights)
            if self.bits is not None and self.search_budget >= entries:
                self.search_budget -= entries
                changes = self._least_change(neuron, margin, integer=True)
                if changes is not None and self._apply(neuron, changes, margin):
                    return True
        return False

    def duals(self, neuron: int) -> np.ndarray:
        """Which patterns' fields must rise (+) and fall (-) against one another, and how much.

        They are the dual solution of making the worst error least. So a new input helps exactly
        as far as it follows them, as one that tells two near patterns apart does.
        """
        slack = np.concatenate([self.slack_below[neuron], self.slack_above[neuron]])
        slack /= self.level_spacing
        effects = self._effects(neuron)
        # The unknowns are the changes of the weights, that of the bias, and the worst error.
        effects = np.column_stack([effects, np.ones(len(effects))])
        rows = np.column_stack([np.vstack([-effects, effects]), -np.ones_like(slack)])
        cost = np.append(np.zeros(effects.shape[1]), 1)
        rise, fall = self._leeway(neuron)
        bounds = np.append(-fall, [-np.inf, -1]), np.append(rise, [np.inf, np.inf])
        duals = linear_program(
            cost, rows, high=slack - _PREFERRED_MARGIN, bounds=bounds, duals=True
        ).duals
        prices = (slack < 0).astype(float) if duals is None else -duals
        too_low, too_high = prices.reshape(2, -1)
        return too_low - too_high

    def _span(self, neuron: int) -> slice:
        """Where the connections of `neuron` are in the lists."""
        return slice(self.offsets[neuron], self.offsets[neuron + 1])

    def _effects(self, neuron: int) -> np.ndarray:
        """What one unit of each weight adds to each field, in level spacings: (count, fan_in)."""
        inputs = self.inputs[self.sources[self._span(neuron)]].T
        return self.scale[neuron] / self.level_spacing * inputs

    def _leeway(self, neuron: int) -> tuple[np.ndarray, np.ndarray]:
        """How far each of the neuron's weights may rise, and how far it may fall."""
        span = self._span(neuron)
        rise, fall = self.most[span] - self.weights[span], self.weights[span] - self.least[span]
        if not self.symmetric:
            return rise, fall
        # A partner that is still waiting will be put right later, so it sets no bound.
        partners = self.sources[span]
        unbounded = np.where(self.waiting[partners], np.inf, 0)[:, None]
        above = np.maximum(self.slack_above[partners] - 2 * self.clearance, 0) + unbounded
        below = np.maximum(self.slack_below[partners] - 2 * self.clearance, 0) + unbounded
        effect = self.scale[neuron] * self.inputs[neuron]
        magnitude = np.maximum(np.abs(effect), 1e-30)
        rise = np.minimum(rise, (np.where(effect > 0, above, below) / magnitude).min(1))
        fall = np.minimum(fall, (np.where(effect > 0, below, above) / magnitude).min(1))
        return rise, fall

    def _least_change(self, neuron: int, margin: float, integer: bool) -> np.ndarray | None:
        """The changes of least L1 norm that, with some bias, give every field this `margin`.

        Changes of codes are searched for among the integers, or else rounded afterwards.
        """
        effects = self._effects(neuron)
        count, fan_in = effects.shape
        if self.bits is None:
            # Floats move in a unit that keeps the program well scaled.
            stride = 1 / max(np.abs(effects).max(initial=0), 1e-30)
        else:
            stride = 2 if self.bits == 1 else 1
        leeway = np.concatenate(self._leeway(neuron)) / stride
        # The unknowns are each weight's rise, each weight's fall, and the change of the bias.
        rows = np.hstack([stride * effects, -stride * effects, np.ones((count, 1))])
        cost = np.append(np.ones(2 * fan_in), 0)
        solution = linear_program(
            cost,
            sparse.csr_array(rows),
            (margin - self.slack_below[neuron]) / self.level_spacing,
            (self.slack_above[neuron] - margin) / self.level_spacing,
            bounds=(
                np.append(np.zeros(2 * fan_in), -np.inf),
                np.append(leeway if self.bits is None else np.floor(leeway), np.inf),
            ),
            integrality=cost if integer else None,
            node_limit=_MAX_NODES,
            # Any small change will do, so the search need not prove the smallest.
            gap=0.5,
        ).x
        if solution is None:
            return None
        changes = solution[:fan_in] - solution[fan_in:-1]
        return stride * (changes if self.bits is None else changes.round())

    def _apply(self, neuron: int, changes: np.ndarray, margin: float) -> bool:
        """Make these `changes` if a bias then puts the neuron right, by up to `margin`."""
        span = self._span(neuron)
        partners = self.sources[span]
        effect = self.scale[neuron] * changes @ self.inputs[partners]
        below = (self.slack_below[neuron] + effect).min()
        above = (self.slack_above[neuron] - effect).min()
        margin = min(margin, (below + above) / 2)
        if margin < self.clearance:
            return False
        shift = min(max(0, margin - below), above - margin)
        # The solver keeps to its bounds only within a tolerance.
        self.weights[span] = (self.weights[span] + changes).clip(self.least[span], self.most[span])
        self.bias[neuron] += shift
        self._raise_fields(neuron, effect + shift)
        if self.symmetric:
            for partner, weight, change in zip(partners, self.weights[span], changes, strict=True):
                partner_span = self._span(partner)
                mirror = partner_span.start + self.sources[partner_span].searchsorted(neuron)
                self.weights[mirror] = weight
                self._raise_fields(partner, self.scale[neuron] * change * self.inputs[neuron])
        return True

    def _raise_fields(self, neuron: int, amounts: np.ndarray) -> None:
        self.slack_below[neuron] += amounts
        self.slack_above[neuron] -= amounts
