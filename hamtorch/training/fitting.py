"""Runs Lightning quietly, for `compare` and `store`, and leaves the caller's settings alone."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.tensorboard.summary import hparams
from tqdm import tqdm

from hamtorch.support.events import EventWriter
from hamtorch.training.checkpoints import AtomicCheckpointIO
from hamtorch.training.data import PatternData
from hamtorch.training.module import MemoryModule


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


class Advance(Callback):
    """Moves a progress bar on by one for each epoch."""

    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.update()


class LogSettings(Callback):
    """Logs hyperparameters into the run itself."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = {
            name: "none" if value is None else value for name, value in settings.items()
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.logger, RunLogger):
            for summary in hparams(self.settings, {"recall/one_step": 0, "recall/tolerance": 0}):
                trainer.logger.experiment.add_summary(summary)


def fit(
    module: MemoryModule,
    data: PatternData,
    epochs: int,
    callbacks: Sequence[Callback] = (),
    *,
    device: torch.device | None = None,
    run_folder: Path | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Train `module` on one device, logging into `run_folder` and resuming from `checkpoint`."""
    device = device or torch.device("cpu")
    # Nothing here monitors, and `log` costs as much as a small network's epoch.
    module.monitored = False
    writer = nullcontext() if run_folder is None else EventWriter(run_folder)
    with writer as events, _quiet(), _standard_exits(), torch.enable_grad():
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.index is None or device.type == "cpu" else [device.index],
            max_epochs=epochs,
            callbacks=list(callbacks),
            logger=False if events is None else RunLogger(events),
            # Networks and neurons are independent, so each process trains its share alone.
            plugins=[LightningEnvironment(), AtomicCheckpointIO()],
            enable_checkpointing=checkpoint is not None,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_autolog_hparams=False,
        )
        resume = checkpoint if checkpoint is not None and checkpoint.exists() else None
        trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
    # The trainer and its modules refer to each other, which would keep every block's tensors.
    trainer.strategy.optimizers = []
    trainer.strategy.model = None
    module.trainer = None
    module.examples = None
    data.trainer = None


@contextmanager
def _quiet() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    loggers += [logging.getLogger(f"{logger.name}.utilities.rank_zero") for logger in loggers]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def _standard_exits() -> Iterator[None]:
    """Lightning exits with 0 on SIGTERM, and turns Ctrl-C into an exit that ignores later ones."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)
