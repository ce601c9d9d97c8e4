"""The Lightning logger of `compare` and `store`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from hamtorch.support.events import EventWriter


class RunLogger(Logger):
    """Logs through `experiment` in whichever process holds it.

    Lightning's own loggers do nothing unless the environment says that this is rank 0.
    """

    def __init__(self, experiment: EventWriter) -> None:
        self.experiment = experiment

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for tag, value in metrics.items():
            self.experiment.add_scalar(tag, value, step or 0)

    def log_hyperparams(self, *args: Any, **options: Any) -> None:
        """`LogSettings` writes these, with the measures to list beside them."""
