"""Trains each neuron for its margin against noise, while pruning it."""

from dataclasses import dataclass

from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import Job
from hamtorch.support.checks import check_integer
from hamtorch.training import GradualPruning, MarginRule, MemoryModule


@dataclass(frozen=True)
class MarginTraining:
    """Train each neuron with `MarginRule`, pruning it over the first two thirds of the steps.

    As a first stage, it starts from the best linear denoiser of the patterns. It holds a dense
    matrix, so for a large memory put it inside `ByNeuron`.

    Args:
        fan_in: The inputs that each neuron ends with; by default, an equal share of the limits.
        steps: The length of training.

    Example:
        >>> import hamtorch as ham
        >>> stages = [ham.stages.MarginTraining(fan_in=2, steps=10)]
        >>> ham.store([[1, 1, 1, -1], [-1, -1, -1, 1]], stages=stages).connections
        8
    """

    fan_in: int | None = None
    steps: int = MarginRule.steps

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, 1)
        if self.fan_in is not None:
            check_integer("fan_in", self.fan_in, 1)

    def __call__(self, job: Job, network: Connections) -> Connections:
        task = job.task
        layer = task.masked_layer(network)
        fan_in = self.fan_in or max(1, job.equal_fan_in)
        callbacks = []
        if fan_in < layer.fan_ins().max():
            callbacks.append(GradualPruning(fan_in, max(1, self.steps * 2 // 3)))
        module = MemoryModule(layer, task.threshold(), MarginRule(job.options.noise, self.steps))
        data = task.data(job.batches_per_epoch(self.steps), job.seed)
        job.fit(module, data, self.steps, callbacks)
        return layer.feature_connections()
