"""What every stage of `store` is given, and what a stage is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hamtorch.sparse.connections import Connections
from hamtorch.storing.limits import Limits
from hamtorch.storing.task import Task


@dataclass(frozen=True)
class Job:
    """A task, the limits to keep to, and how to go about it.

    Attributes:
        best_effort: Whether to go on although patterns are being lost.
        folder: The run's own folder for TensorBoard logs.
    """

    task: Task
    limits: Limits
    seed: int
    best_effort: bool
    folder: Path | None
    progress: bool | None


class Stage(Protocol):
    """One step from a task to its network. As a frozen dataclass, it runs once for all plans."""

    def __call__(self, job: Job, network: Connections) -> Connections:
        """An improved `network`, over the task's inputs. The first stage is given an empty one."""


class GaveUp(Exception):
    """A stage found its plan hopeless. `network` holds the neurons trained until then."""

    def __init__(self, network: Connections) -> None:
        super().__init__()
        self.network = network
