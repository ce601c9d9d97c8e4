"""Recall against epoch and against flipped bits."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.support.checks import check_integer
from hamtorch.support.intervals import share_across
from hamtorch.support.processes import gather
from hamtorch.training.data import PatternData
from hamtorch.training.measures import recalled
from hamtorch.training.rule import Rule

# For each tag and step: [mean, low, high], or just [mean] for the loss and the connections.
Curves = dict[str, dict[int, list[float]]]


class MeasuredModule(Protocol):
    """What the callbacks read of a `MemoryModule`. A stream has no `examples` before it starts."""

    layer: Layer
    threshold: MultilevelThreshold
    rule: Rule
    shape: tuple[int, ...]
    examples: PatternData | None
    monitored: bool


def flip_grid(size: int, flips: int) -> list[int]:
    """About ten numbers of flips, from 0 to a fifth of `size` or past `flips`, and `flips`."""
    largest = min(size, max(size // 5, flips * 3 // 2, 1))
    stride = math.ceil(largest / 12)
    return sorted({*range(0, largest + 1, stride), flips})


def measured_module(trainer: Trainer) -> MeasuredModule:
    """The module that `trainer` is fitting, checked to be a `MemoryModule`."""
    module = trainer.lightning_module
    if not hasattr(module, "examples"):
        raise ValueError(f"this callback needs a MemoryModule, got {type(module).__name__}")
    return cast(MeasuredModule, module)


class RecallCurves(Callback):
    """Measures recall, keeps it in `curves`, and logs it as fractions.

    - `recall/one_step`, `recall/tolerance`, `connections` and the rule's loss: on the training
      data, against epoch. `EarlyStopping` and `ModelCheckpoint` can monitor these.
    - `generalization/one_step`, `/settled` and `/tolerance`: on held-out probes after training,
      against flipped bits.

    Args:
        flips: The numbers of flipped bits to test; by default a range that includes 0 and the
            training value.
        repeats: The held-out probes of each pattern, for each number of flips.

    Attributes:
        curves: `curves[tag][step]` is [mean, low, high], with a 95% interval across networks.

    Example:
        >>> import lightning
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1]]
        >>> module = ham.training.MemoryModule(ham.HebbianLayer.from_patterns(patterns))
        >>> recall = ham.training.RecallCurves(flips=[0, 1])
        >>> trainer = lightning.Trainer(max_epochs=2, callbacks=[recall], barebones=True)
        >>> trainer.fit(module, ham.training.PatternData(patterns))
        >>> {epoch: point[0] for epoch, point in recall.curves["recall/one_step"].items()}
        {0: 1.0, 1: 1.0, 2: 1.0}
    """

    def __init__(self, flips: Sequence[int] | None = None, repeats: int = 4) -> None:
        self.flips = None if flips is None else [check_integer("flips", count) for count in flips]
        self.repeats = check_integer("repeats", repeats, 1)
        self.curves: Curves = {}
        self._losses: list[Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        # Generalization belongs to the end of a run, which a resumed run has not reached.
        return {tag: curve for tag, curve in self.curves.items() if "generalization" not in tag}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curves = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.curves = {}
            self._losses = []
            self._measure_recall(trainer, epoch=0)
            return
        if "connections" not in self.curves and "loss" in self.curves:
            # The checkpoints of 0.1 keep every rule's loss under one tag.
            self.curves[measured_module(trainer).rule.loss_tag] = self.curves.pop("loss")
        for tag, curve in self.curves.items():
            for step in curve:
                self._log(trainer, tag, step)

    def on_train_batch_end(
        self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any
    ) -> None:
        self._losses.append(outputs["losses"].reshape(-1))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = measured_module(trainer)
        epoch = trainer.current_epoch + 1
        if self._losses:
            network_losses = torch.stack(self._losses).mean(0).cpu()
            self._losses.clear()
            loss = torch.cat(gather(network_losses)).mean().item()
            self._add_point(trainer, module.rule.loss_tag, epoch, [loss])
        self._measure_recall(trainer, epoch)
        if not module.monitored:
            return
        # Loggers have these already, against the epoch. Monitors see only what `log` is given.
        for tag, curve in self.curves.items():
            if epoch in curve and not tag.startswith("generalization"):
                pl_module.log(tag, curve[epoch][0], logger=False, sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = measured_module(trainer)
        data = module.examples
        if data is None:
            return
        layer = self._layer_to_measure(module.layer)
        grid = flip_grid(layer.in_features, data.flips) if self.flips is None else self.flips
        for flips in sorted(grid):
            probes, targets = data.held_out(flips, self.repeats if flips else 1)
            hits = recalled(layer, module.threshold, probes, targets, data.autoassociative)
            self._add_shares(trainer, "generalization", flips, hits, data.fixed)

    def _layer_to_measure(self, layer: Layer) -> Layer:
        """The layer that is measured. `compare` overrides this to measure a pruned copy."""
        return layer

    def _measure_recall(self, trainer: Trainer, epoch: int) -> None:
        module = measured_module(trainer)
        data = module.examples
        if data is None:
            return
        layer = self._layer_to_measure(module.layer)
        hits = recalled(layer, module.threshold, data.patterns, data.targets, iterate=False)
        self._add_shares(trainer, "recall", epoch, hits, data.fixed)
        connections, networks = zip(*gather((layer.connections, layer.networks or 1)), strict=True)
        self._add_point(trainer, "connections", epoch, [sum(connections) / sum(networks)])

    def _add_shares(
        self,
        trainer: Trainer,
        group: str,
        step: int,
        hits_by_measure: dict[str, Tensor],
        fixed: bool,
    ) -> None:
        for name, hits in hits_by_measure.items():
            shares = torch.cat(gather(hits.cpu().double().mean(-1).reshape(-1)))
            # Where the patterns are fixed, only the probes are random, and each is a trial.
            mean, interval = share_across(shares.numpy(), hits.shape[-1] if fixed else 1)
            self._add_point(trainer, f"{group}/{name}", step, [mean, *interval])

    def _add_point(self, trainer: Trainer, tag: str, step: int, point: list[float]) -> None:
        self.curves.setdefault(tag, {})[step] = point
        self._log(trainer, tag, step)

    def _log(self, trainer: Trainer, tag: str, step: int) -> None:
        for logger in trainer.loggers:
            logger.log_metrics({tag: self.curves[tag][step][0]}, step=step)
