"""Gives more inputs to the neurons whose own cannot store the patterns."""

import torch
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import Job
from hamtorch.training.network.links import Links
from hamtorch.training.network.selection import strongest_links


def widened(
    job: Job, network: Connections, neurons: Tensor, pulls: Tensor, extra: int
) -> Connections:
    """`network` with up to `extra` more inputs for each of `neurons`, within the job's limits.

    The weakest connections make room. The new ones start at zero, or at ±1 with one bit.

    Args:
        job: The task and its limits.
        network: Its connections, ascending within each neuron.
        neurons: Those that fail.
        pulls: (len(neurons), count): which way each one's field should move on each pattern.
        extra: The inputs to add.
    """
    task, limits, symmetric = job.task, job.limits, job.limits.wiring.symmetric
    shape = 1, task.neurons, task.size
    old = Links(network.targets() * task.size + network.sources, shape)
    gains = pulls @ (task.inputs - task.centre)
    gains *= task.readable(neurons) & ~network.of_neurons(neurons).dense(task.size)[1]
    best = gains.abs().topk(min(extra, task.size, max(1, (limits.fan_in or task.size) // 4)))
    keys = (task.size * neurons.unsqueeze(1) + best.indices)[best.values > 0].sort()
    new = Links(keys.values, shape)
    signs = gains.gather(1, best.indices)[best.values > 0][keys.indices].sign()

    links = Links(
        torch.cat([old.keys, new.keys, new.reversed_keys[: len(new) * symmetric]]).unique(), shape
    )
    signs = links.carried(new.keys, signs)
    norms = old.row_sums(network.weights.square()).sqrt().clamp_min(1e-30)
    # A weight is at most its neuron's norm, so these neurons give up theirs last.
    relative = network.weights.abs() / old.of_rows(norms) + torch.isin(old.rows, neurons)
    strength = links.carried(old.keys, relative, 3)
    if symmetric:
        signs, strength = torch.where(links.tied(signs) < 0, -1.0, 1.0), links.tied(strength)
    weights = links.carried(old.keys, network.weights, signs * (limits.bits == 1))
    kept = strongest_links(
        links,
        strength,
        connections=limits.connections,
        fan_in=limits.fan_in,
        fan_out=limits.wiring.fan_out,
        symmetric=symmetric,
    )
    links, weights = Links(links.keys[kept], shape), weights[kept]
    before, after = (
        each.row_sums(values * each.of_columns(task.centre))
        for each, values in ((old, network.weights), (links, weights))
    )
    bias = network.bias + network.scale * (before - after)
    return Connections(links.offsets.diff(), links.sources.int(), weights, network.scale, bias)
