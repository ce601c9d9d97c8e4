"""Makes every pattern a fixed point again after the whole network has trained."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.job import Job
from hamtorch.storing.stages.neuron_repair import PATIENCE
from hamtorch.storing.stages.widening import widened

# A mended field clears its threshold by this share of the weights' norm, if it can.
_COMFORT = 0.1
# Counts, and not a time, bound the search for whole codes, so that results repeat: the nodes of
# one program, and the entries of all the programs of a pass.
_MOST_NODES, _MOST_SEARCH = 50, 200_000
_MOST_WRONG_SHARE = 0.25
_EXTRA_INPUTS = (6, 12, 24)


@dataclass(frozen=True)
class NetworkRepair:
    """Changes the weights of each failing neuron as little as will do.

    Codes stay whole. A symmetric weight moves both ways, and only as far as leaves the other
    neuron right. So the wiring holds, and most of what the network learnt is kept. A neuron
    whose own inputs cannot do gets more, at the cost of the network's weakest connections.
    """

    def __call__(self, job: Job, network: Connections) -> Connections:
        network, neurons, pulls = _mended(job, network)
        for extra in _EXTRA_INPUTS:
            if not 0 < len(neurons) < _patience(job):
                break
            again = _mended(job, widened(job, network, neurons, pulls, extra))
            if len(again[1]) <= len(neurons):
                network, neurons, pulls = again
        return network


def _patience(job: Job) -> int:
    """The hopeless neurons that end the work. Two near patterns fail wherever they differ."""
    return PATIENCE + job.task.neurons // 16


def _mended(job: Job, network: Connections) -> tuple[Connections, Tensor, Tensor]:
    """The network, the neurons that still fail, and which way each one's fields should move."""
    state, hopeless = _Network(job, network), []
    for neuron in np.flatnonzero(state.waiting).tolist():
        state.waiting[neuron] = False
        if not state.mend(neuron):
            hopeless.append(neuron)
        if len(hopeless) == _patience(job):
            break
    wishes = np.reshape([*map(state.pulls, hopeless)], (-1, len(job.task.inputs)))
    weights, bias, pulls = (
        torch.from_numpy(each).float().to(network.bias)
        for each in (state.weights, state.bias, wishes)
    )
    mended = network._replace(weights=weights, bias=bias).nonzero()
    return mended, torch.tensor(hopeless, dtype=torch.long, device=bias.device), pulls


class _Network:
    """A network in NumPy, with the room that each field has before it is wrong.

    Attributes:
        below: How far each field (neurons, count) can fall; negative where it is too low.
        above: How far it can rise.
        waiting: The failing neurons that are yet to be mended.
    """

    def __init__(self, job: Job, network: Connections) -> None:
        task, network = job.task, network.to("cpu")
        self.bits, self.symmetric = job.limits.bits, job.limits.wiring.symmetric
        self.clearance, self.step, self.search_left = task.clearance, task.step, _MOST_SEARCH
        self.inputs, self.sources = task.inputs.cpu().double().numpy().T, network.sources.numpy()
        self.offsets = np.append(0, network.counts.numpy().cumsum())
        self.weights, self.scale, self.bias = (each.numpy().astype(float) for each in network[2:])
        lists = network.values().numpy(), self.sources, self.offsets
        fields = sparse.csr_array(lists, (task.neurons, task.size)) @ self.inputs
        fields += self.bias[:, None]
        neurons = torch.arange(task.neurons, device=task.inputs.device)
        low, high = (edges.cpu().numpy().T for edges in task.intervals(neurons))
        self.below, self.above = fields - low, high - fields
        self.waiting = np.minimum(self.below, self.above).min(1) < self.clearance

    def mend(self, neuron: int) -> bool:
        """Put `neuron` right on every pattern, and say whether that was possible."""
        own = slice(*self.offsets[neuron : neuron + 2])
        below, above, scale = self.below[neuron], self.above[neuron], self.scale[neuron]
        if self.bits is not None and (np.minimum(below, above) < 0).mean() > _MOST_WRONG_SHARE:
            return False
        # What one unit of each weight adds to each pattern's field, in steps between levels.
        effects = scale / self.step * self.inputs[self.sources[own]].T
        comfort = min(_COMFORT * scale * np.linalg.norm(self.weights[own]), self.step / 4)
        for margin in (max(comfort, 2 * self.clearance), 2 * self.clearance):
            wanted = (margin - below) / self.step, (above - margin) / self.step
            solve = partial(_least_change, effects, *wanted, *self._leeway(neuron, own), self.bits)
            if (changes := solve(whole=False)) is None:
                continue
            if self._move(neuron, own, changes, margin):
                return True
            if self.bits is not None and self.search_left >= effects.size:
                self.search_left -= effects.size
                changes = solve(whole=True)
                if changes is not None and self._move(neuron, own, changes, margin):
                    return True
        return False

    def pulls(self, neuron: int) -> np.ndarray:
        """Which patterns' fields must rise (+) and fall (-) against one another, and how much.

        They are the dual solution of making the worst error least. So a new input helps exactly
        as far as it follows them, as one that tells two near patterns apart does.
        """
        own = slice(*self.offsets[neuron : neuron + 2])
        room = np.concatenate([self.below[neuron], self.above[neuron]]) / self.step
        effects = self.scale[neuron] / self.step * self.inputs[self.sources[own]].T
        moves = np.column_stack([effects, np.ones(len(effects))])
        rows, finite = (
            np.column_stack([np.vstack([-moves, moves]), -np.ones_like(room)]),
            np.isfinite(room),
        )
        rise, fall = self._leeway(neuron, own)
        found = linprog(
            np.eye(rows.shape[1])[-1],
            rows[finite],
            room[finite] - _COMFORT,
            bounds=[*zip(-fall, rise, strict=True), (None, None), (-1, None)],
        )
        prices = np.zeros_like(room)
        prices[finite] = -found.ineqlin.marginals if found.success else room[finite] < 0
        return np.subtract(*prices.reshape(2, -1))

    def _leeway(self, neuron: int, own: slice) -> tuple[np.ndarray, np.ndarray]:
        """How far each of the neuron's weights may rise, and how far it may fall."""
        weights = self.weights[own]
        least, most = (-np.inf, np.inf) if self.bits is None else code_range(self.bits)
        rise, fall = most - weights, weights - least
        if self.symmetric:
            partners, effect = self.sources[own], self.scale[neuron] * self.inputs[neuron]
            above, below = (
                np.maximum(room[partners] - 2 * self.clearance, 0)
                + np.where(self.waiting[partners], np.inf, 0)[:, None]
                for room in (self.above, self.below)
            )
            size = np.maximum(np.abs(effect), 1e-30)
            rise = np.minimum(rise, (np.where(effect > 0, above, below) / size).min(1))
            fall = np.minimum(fall, (np.where(effect > 0, below, above) / size).min(1))
        return rise, fall

    def _move(self, neuron: int, own: slice, changes: np.ndarray, margin: float) -> bool:
        """Make these `changes` if a bias then puts the neuron right, by up to `margin`."""
        partners = self.sources[own]
        effect = self.scale[neuron] * changes @ self.inputs[partners]
        fall, rise = (self.below[neuron] + effect).min(), (self.above[neuron] - effect).min()
        margin = min(margin, (fall + rise) / 2)
        if margin < self.clearance:
            return False
        shift = min(max(0, margin - fall), rise - margin)
        self.weights[own] += changes
        self.bias[neuron] += shift
        self._raise(neuron, effect + shift)
        if self.symmetric:
            for partner, weight, change in zip(partners, self.weights[own], changes, strict=True):
                first, last = self.offsets[partner : partner + 2]
                self.weights[first + self.sources[first:last].searchsorted(neuron)] = weight
                self._raise(partner, self.scale[neuron] * change * self.inputs[neuron])
        return True

    def _raise(self, neuron: int, by: np.ndarray) -> None:
        self.below[neuron] += by
        self.above[neuron] -= by


def _least_change(
    effects: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    rise: np.ndarray,
    fall: np.ndarray,
    bits: int | None,
    whole: bool,
) -> np.ndarray | None:
    """The smallest changes with least <= effects @ changes + some shift <= most, or None.

    Changes of codes are searched for among `whole` numbers, or else rounded afterwards.
    """
    count, width = effects.shape
    # One bit moves between -1 and 1. Floats move in a unit that keeps the program well scaled.
    stride = 1 / max(np.abs(effects).max(initial=0), 1e-30) if bits is None else 1 + (bits == 1)
    reach = np.concatenate([rise, fall]) / stride
    moves = sparse.csr_array(np.hstack([stride * effects, -stride * effects, np.ones((count, 1))]))
    costs = np.append(np.ones(2 * width), 0)
    found = milp(
        costs,
        constraints=LinearConstraint(moves, least, most),
        bounds=Bounds(
            np.append(np.zeros(2 * width), -np.inf),
            np.append(reach if bits is None else np.floor(reach), np.inf),
        ),
        integrality=costs * whole,
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 0.5},
    ).x
    if found is None:
        return None
    changes = found[:width] - found[width:-1]
    return stride * (changes if bits is None else changes.round())
