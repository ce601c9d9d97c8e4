"""Gives more inputs to the neurons whose own cannot store the patterns."""

import torch
from torch import Tensor

from hamtorch.sparse.connections import (
    Connections,
    at_sources,
    at_targets,
    symmetrized,
    values_from,
)
from hamtorch.sparse.selection import strongest_connections
from hamtorch.storing.job import Job

# An old connection's strength is at most 1, or 2 in a failing neuron, so new ones outrank them all.
_NEW_STRENGTH = 3


def widened(
    job: Job, network: Connections, neurons: Tensor, duals: Tensor, extra: int
) -> Connections:
    """Give failing neurons more inputs, within the job's limits (column generation).

    An absent input x_j is worth |sum over patterns of dual × (x_j - centre_j)|. The weakest
    connections make room. The new ones start at zero, or at ±1 with one bit.

    Args:
        job: The task and its limits.
        network: Its connections.
        neurons: Those that fail.
        duals: (len(neurons), count): which way each one's field should move on each pattern.
        extra: The most inputs to add to each.

    Returns:
        The new connections, whose bias keeps each field at the centre as it was.
    """
    task, limits = job.task, job.options
    symmetric = limits.wiring.symmetric
    gains = duals @ (task.inputs - task.centre)
    _, is_connected = network.of_neurons(neurons).dense(task.size)
    gains *= task.readable(neurons) & ~is_connected
    if task.signs is not None:
        gains.masked_fill_(gains * task.signs < 0, 0)
    # Under a cap, new inputs displace old ones, so a neuron changes at most a quarter at once.
    count = min(extra, task.size, max(1, (limits.fan_in or task.size) // 4))
    best = gains.abs().topk(count)
    helps = best.values > 0
    targets = neurons.unsqueeze(1).expand_as(helps)[helps]
    sources = best.indices[helps]

    candidates = network.added(targets, sources)
    if symmetric:
        candidates = candidates.added(sources, targets)
    if limits.bits == 1:
        signs = torch.zeros_like(candidates.weights)
        new_signs = gains.gather(1, best.indices)[helps].sign()
        signs[candidates.find(targets, sources)] = new_signs.to(signs)
        if symmetric:
            signs = torch.where(symmetrized(candidates, signs) < 0, -1.0, 1.0)
        weights = values_from(candidates, network, network.weights, signs)
        candidates = candidates._replace(weights=weights)
        candidates = candidates.select(~job.wiring.opposes(candidates, weights))

    norms = network.row_sums(network.weights.square()).sqrt().clamp_min(1e-30)
    strength = network.weights.abs() / at_targets(network, norms)
    # A weight is at most its neuron's norm, so the failing neurons give up theirs last.
    strength[torch.isin(network.targets(), neurons)] += 1
    strength = values_from(candidates, network, strength, _NEW_STRENGTH)
    keep = strongest_connections(
        candidates,
        symmetrized(candidates, strength) if symmetric else strength,
        connections=limits.connections,
        fan_in=limits.fan_in,
        fan_out=limits.wiring.fan_out,
        symmetric=symmetric,
    )
    wider = candidates.select(keep)

    before = network.row_sums(network.weights * at_sources(network, task.centre))
    after = wider.row_sums(wider.weights * at_sources(wider, task.centre))
    return wider._replace(bias=network.bias + network.scale * (before - after))
