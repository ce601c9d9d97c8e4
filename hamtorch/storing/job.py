"""What a stage is, and what it is given."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback

from hamtorch.sparse.connections import Connections, has_duplicates, is_self_connection
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.task import Task
from hamtorch.support.processes import alone, is_main, on_main
from hamtorch.support.progress import progress_bar
from hamtorch.training import MemoryModule, MemoryPictures, PatternData, RecallCurves
from hamtorch.training.fitting import Advance, LogSettings, fit

# An epoch only sets how often a run logs and moves its bar, and each costs Lightning some time.
_MIN_BATCHES, _MAX_EPOCHS = 10, 40


@dataclass(frozen=True, kw_only=True)
class Job:
    """What every stage is given: a task, the options to keep to, and a way to run Lightning.

    Attributes:
        task: The examples, as a `Task`.
        options: `fan_in`, `connections`, `bits`, `wiring`, `noise` and `damage`.
        seed: The seed of the call.
        generator: A source of randomness that follows from it.
        best_effort: Whether to go on although patterns are being lost.
        folder: The folder for TensorBoard logs, or None.
        progress: Whether to draw a bar; if None, only on a terminal.
        on_progress: If set, it is told the share of training that is done, in place of a bar.

    Example:
        >>> import hamtorch as ham
        >>> def report(job, network):
        ...     print(job.options.fan_in, job.seed)
        ...     return network
        >>> stages = [ham.stages.MarginTraining(steps=10), report]
        >>> memory = ham.store([[1, 1, 1, -1], [-1, -1, -1, 1]], fan_in=2, stages=stages)
        2 0
    """

    task: Task
    options: StoreOptions
    seed: int
    generator: torch.Generator
    best_effort: bool = False
    folder: Path | None = None
    progress: bool | None = None
    on_progress: Callable[[float], object] | None = None

    @property
    def equal_fan_in(self) -> int:
        """The most inputs that the options allow each neuron, if all get as many."""
        return self.options.equal_fan_in(self.task.neurons, self.task.size)

    @property
    def wiring(self) -> Wiring:
        """The wiring of the options, over the inputs and neurons of the task."""
        return replace(self.options.wiring, allowed=self.task.allowed, signs=self.task.signs)

    def batches_per_epoch(self, steps: int) -> int:
        """The batches in each epoch of a run of `steps`."""
        return max(_MIN_BATCHES, math.ceil(steps / _MAX_EPOCHS))

    def fit(
        self,
        module: MemoryModule,
        data: PatternData,
        steps: int,
        callbacks: Sequence[Callback],
        name: str = "",
    ) -> None:
        """Train `module` in this process for at least `steps`, logging to the run `name`."""
        epochs = math.ceil(steps / data.batches)
        callbacks = list(callbacks)
        folder = self.folder / name if self.folder is not None and is_main() else None
        if folder is not None:
            settings = {
                "fan_in": self.options.fan_in,
                "connections": self.options.connections,
                "bits": self.options.bits,
                "noise": self.options.noise,
                "seed": self.seed,
            }
            callbacks += [RecallCurves(flips=()), MemoryPictures(), LogSettings(settings)]
        on_progress = self.on_progress
        if on_progress is not None:
            callbacks.append(
                LambdaCallback(
                    on_train_epoch_end=lambda trainer, _: on_progress(trainer.global_step / steps)
                )
            )
        show_bar = self.progress if on_progress is None else False
        device = self.task.inputs.device
        with progress_bar(epochs, name or "store", "epoch", show_bar) as bar, alone():
            fit(module, data, epochs, [*callbacks, Advance(bar)], device=device, run_folder=folder)
        # Lightning leaves a module on the CPU.
        module.to(device)

    def run_once(self, train: Callable[[], Connections]) -> Connections:
        """The result of `train`, which only one of the processes that share this task calls."""
        return on_main(lambda: train().to("cpu")).to(self.task.inputs.device)


class Stage(Protocol):
    """One step from a task to its network: any function `(job, network) -> network`.

    `store(..., stages=)` and `compare(..., stages=)` run a list of them in order. The first is
    given an empty network. Networks are `Connections` over the inputs of `job.task`. A stage that
    needs autograd turns it on, with `torch.enable_grad()`.

    Example:
        >>> import hamtorch as ham
        >>> def signs_only(job, network):
        ...     return network._replace(weights=network.weights.sign())
        >>> stages = [ham.stages.MarginTraining(steps=10), signs_only]
        >>> ham.store([[1, 1, -1], [-1, -1, 1]], stages=stages).layer.weight[0].tolist()
        [0.0, 1.0, -1.0]
    """

    def __call__(self, job: Job, network: Connections) -> Connections:
        """An improved `network`."""


class TrainingAbandoned(Exception):
    """A stage found its task hopeless. `network` holds the neurons that it had trained by then."""

    def __init__(self, network: Connections) -> None:
        super().__init__()
        self.network = network


def run_stages(stages: Iterable[Stage], job: Job, network: Connections) -> Connections:
    """Take `network` through `stages`, and check what each returns."""
    task = job.task
    neurons = (task.networks or 1) * task.neurons
    for stage in stages:
        network = stage(job, network)
        name = getattr(stage, "__name__", type(stage).__name__)
        if not isinstance(network, Connections):
            raise ValueError(
                f"the stage {name} must return Connections, got {type(network).__name__}"
            )
        if len(network.counts) != neurons:
            advice = "" if len(network.counts) else "; put MarginTraining() first, to make them"
            raise ValueError(
                f"the stage {name} must return {neurons:,} neurons, got {len(network.counts):,}"
                + advice
            )
        try:
            network.check(task.size)
        except ValueError:
            raise ValueError(
                f"the stage {name} returned connections that do not fit {task.size:,} inputs, or "
                "are not finite"
            ) from None
        if has_duplicates(network):
            raise ValueError(f"the stage {name} listed a connection twice")
    return network


def refuse_self_connections(job: Job, network: Connections) -> Connections:
    """A stage to follow the user's. A neuron that reads itself holds any state, damaged or not."""
    task = job.task
    if task.autoassociative and is_self_connection(network, task.neurons).any():
        raise ValueError("these stages= connect a neuron to itself; keep to job.task.readable()")
    return network


def check_trained(network: Connections, stage: Stage) -> None:
    """Raise if a stage that improves a network is the first, and so has none."""
    if not len(network.counts):
        raise ValueError(
            f"{type(stage).__name__} needs a network to improve; put MarginTraining() before it"
        )
