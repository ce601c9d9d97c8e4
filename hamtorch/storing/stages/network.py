"""Trains all the neurons together, through their recall and under all the limits."""

import copy
import math
from dataclasses import dataclass

import torch
from lightning.pytorch import Callback
from torch import Tensor

from hamtorch.nn.compact import CompactLayer
from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import Job
from hamtorch.storing.limits import Limits
from hamtorch.storing.stages.margin import STEPS_AN_EPOCH
from hamtorch.storing.task import Task
from hamtorch.support.processes import alone, on_main
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded
from hamtorch.training import MemoryModule, PatternData, RecallCurves, RecallRule, Rewiring
from hamtorch.training.fitting import Advance, LogSettings, fit
from hamtorch.training.network.links import Links

# Probes with somewhat more noise than expected show the rare failures often enough to learn from.
_EXTRA_NOISE = 1.2
_DAMAGED_ROWS = 192
_MOST_EPOCHS = 40


@dataclass(frozen=True)
class NetworkTraining:
    """`steps` of `RecallRule` with `Rewiring`. It logs to the run `name`, inside the job's."""

    steps: int
    name: str = "network"

    def method(
        self, limits: Limits, noise: float, seed: int, allowed: Tensor | None = None, **rule: float
    ) -> tuple[RecallRule, list[Callback]]:
        """The rule, with any other `rule` options, and the callbacks."""
        wiring = limits.wiring
        rewiring = Rewiring(
            limits.connections, fan_in=limits.fan_in, fan_out=wiring.fan_out, allowed=allowed
        )
        return RecallRule(
            min(1, _EXTRA_NOISE * noise),
            self.steps,
            bits=limits.bits,
            symmetric=wiring.symmetric,
            weight_noise=wiring.weight_noise,
            seed=seed,
            **rule,  # type: ignore[arg-type]
        ), [rewiring]

    def __call__(self, job: Job, network: Connections) -> Connections:
        return on_main(self._train, job, network).to(network.bias.device)

    def _train(self, job: Job, network: Connections) -> Connections:
        task, limits, device = job.task, job.limits, network.bias.device
        noise = task.noise if task.damage is None else 0
        rule, callbacks = self.method(limits, noise, job.seed, task.allowed, origin=task.origin)
        plain = network.values().float()
        network = network._replace(weights=plain, scale=torch.ones_like(network.scale))
        layer = CompactLayer.from_connections(
            network, task.centre, None, autoassociative=task.autoassociative, trainable=True
        )
        batches = max(STEPS_AN_EPOCH, math.ceil(self.steps / _MOST_EPOCHS))
        epochs, folder = math.ceil(self.steps / batches), job.folder and job.folder / self.name
        if folder is not None:
            settings = {"noise": task.noise, "bits": limits.bits, "seed": job.seed}
            settings |= {"fan_in": limits.fan_in, "connections": limits.connections}
            callbacks += [RecallCurves(flips=()), LogSettings(settings)]
        module = MemoryModule(layer, copy.deepcopy(task.threshold), rule)
        data = _Examples(task, batches, job.seed)
        with progress_bar(epochs, self.name, "epoch", job.progress) as bar, alone():
            fit(module, data, epochs, [*callbacks, Advance(bar)], device=device, run_folder=folder)
        trained = Connections(*(part.detach() for part in layer.to(device).connection_list()))
        return _rounded(trained, task, limits).to("cpu")


class _Examples(PatternData):
    """The task's examples, with the user's own damage if there is any."""

    def __init__(self, task: Task, batches: int, seed: int) -> None:
        targets = None if task.autoassociative else task.targets
        super().__init__(task.inputs, targets, batches=batches, seed=seed)
        self._task = task

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        if self._task.damage is None:
            return super().batch(step)
        repeats = math.ceil(_DAMAGED_ROWS / len(self.targets))
        probes = self._task.damaged_inputs(repeats, seeded(self.seed, "damage", step))
        return probes, self.targets.repeat(repeats, 1)


def _rounded(network: Connections, task: Task, limits: Limits) -> Connections:
    """`network` with the codes that it trained for. The bias makes up for them at the centre."""
    if limits.bits is None or not len(network.sources):
        return network
    links = Links(network.targets() * task.size + network.sources, (1, task.neurons, task.size))
    codes, scale = links.rounded(network.weights, limits.bits, limits.wiring.symmetric)
    error = network.weights - codes * links.of_rows(scale)
    bias = network.bias + links.row_sums(error * links.of_columns(task.centre))
    return network._replace(weights=codes.to(torch.float32), scale=scale, bias=bias)
