"""Trains all the neurons together, through their recall and under all the limits."""

from dataclasses import KW_ONLY, dataclass, replace

import torch

from hamtorch.nn.compact import CompactLayer
from hamtorch.sparse.connections import Connections, at_sources, at_targets, integer_codes
from hamtorch.storing.job import Job, check_trained
from hamtorch.support.checks import check_integer
from hamtorch.training import MemoryModule, RecallRule, Rewiring

# Probes with somewhat more noise than expected show the rare failures often enough to learn from.
_EXTRA_NOISE = 1.2


@dataclass(frozen=True)
class NetworkTraining:
    """Train the whole network with `RecallRule`, while `Rewiring` brings it within the limits.

    It keeps to the job's `fan_in`, `connections`, `bits` and `wiring`, and trains for its `damage`.
    Patterns may be lost on the way, so follow it with `NetworkRepair`.

    Args:
        steps: The length of training.
        depth: The steps of recall that it trains through.
        probes: The probes in a step.
        name: The run that it logs to, inside the job's folder.

    Example:
        >>> import hamtorch as ham
        >>> stages = [ham.stages.MarginTraining(3, steps=10), ham.stages.NetworkTraining(10)]
        >>> patterns = [[1, 1, 1, -1], [-1, -1, -1, 1]]
        >>> ham.store(patterns, connections=9, stages=stages, best_effort=True).connections
        9
    """

    steps: int = RecallRule.steps
    _: KW_ONLY
    depth: int = RecallRule.depth
    probes: int = RecallRule.probes
    name: str = "network"

    def __post_init__(self) -> None:
        for argument in ("steps", "depth", "probes"):
            check_integer(argument, getattr(self, argument), 1)

    def __call__(self, job: Job, network: Connections) -> Connections:
        check_trained(network, self)
        return job.run_once(lambda: self._train(job, network))

    def _train(self, job: Job, network: Connections) -> Connections:
        task, options, wiring = job.task, job.options, job.wiring
        rule = RecallRule(
            min(1, _EXTRA_NOISE * options.noise) if options.damage is None else 0,
            self.steps,
            depth=self.depth,
            probes=self.probes,
            bits=options.bits,
            symmetric=wiring.symmetric,
            weight_noise=wiring.weight_noise,
            origin=task.origin,
            seed=job.seed,
        )
        rewiring = Rewiring(
            options.connections, fan_in=options.fan_in, wiring=replace(wiring, weight_noise=0)
        )
        # A compact layer never holds N × N, but only a masked one can be an ensemble.
        layer = (
            _compact_layer(job, network) if task.networks is None else task.masked_layer(network)
        )
        module = MemoryModule(layer, task.threshold(), rule)
        data = task.damaged_data(job.batches_per_epoch(self.steps), job.seed)
        job.fit(module, data, self.steps, [rewiring], self.name)
        return _rounded(job, layer.feature_connections())


def _compact_layer(job: Job, network: Connections) -> CompactLayer:
    unscaled = network._replace(
        weights=network.values().float(), scale=torch.ones_like(network.scale)
    )
    return CompactLayer.from_connections(
        unscaled, job.task.centre, None, autoassociative=job.task.autoassociative, trainable=True
    )


def _rounded(job: Job, network: Connections) -> Connections:
    """`network` with the codes that it trained for. The bias makes up for them at the centre."""
    bits = job.options.bits
    if bits is None or not len(network.sources):
        return network
    codes, scale = integer_codes(
        network, network.weights, bits, shared_scale=job.options.wiring.symmetric
    )
    errors = network.weights - codes * at_targets(network, scale)
    bias = network.bias + network.row_sums(errors * at_sources(network, job.task.centre))
    return network._replace(weights=codes.float(), scale=scale, bias=bias)
