"""Recall against epoch and against flipped bits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from hamtorch.support.checks import check_integer
from hamtorch.support.intervals import share_across
from hamtorch.support.processes import gather
from hamtorch.training.data import PatternData
from hamtorch.training.measures import recalled

if TYPE_CHECKING:
    from hamtorch.training.module import MemoryModule

# For each tag and step: [mean, low, high], or just [mean] for the loss and the connections.
Curves = dict[str, dict[int, list[float]]]


def flip_grid(size: int, flips: int) -> list[int]:
    """About ten numbers of flips, from 0 to a fifth of `size` or past `flips`, and `flips`."""
    most = min(size, max(size // 5, flips * 3 // 2, 1))
    return sorted({*range(0, most + 1, -(-most // 12)), flips})


def module_and_data(trainer: Trainer) -> "tuple[MemoryModule, PatternData | None]":
    """What `trainer` is fitting, checked to be ours. A stream has no data before it starts."""
    module = trainer.lightning_module
    if not hasattr(module, "examples"):
        raise ValueError(f"this callback needs a MemoryModule, got {type(module).__name__}")
    module = cast("MemoryModule", module)
    return module, module.examples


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
    """

    def __init__(self, flips: Sequence[int] | None = None, repeats: int = 4) -> None:
        self.flips = None if flips is None else [check_integer("flips", each) for each in flips]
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
            self.curves, self._losses = {}, []
            self._measure_recall(trainer, epoch=0)
            return
        if "connections" not in self.curves and "loss" in self.curves:
            # The checkpoints of 0.1 keep every rule's loss under one tag.
            self.curves[module_and_data(trainer)[0].rule.loss_tag] = self.curves.pop("loss")
        for tag, curve in self.curves.items():
            for step in curve:
                self._log(trainer, tag, step)

    def on_train_batch_end(
        self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any
    ) -> None:
        self._losses.append(outputs["losses"].reshape(-1))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, (module, _) = trainer.current_epoch + 1, module_and_data(trainer)
        if self._losses:
            loss = torch.cat(gather(torch.stack(self._losses).mean(0).cpu())).mean().item()
            self._losses.clear()
            self._keep(trainer, module.rule.loss_tag, epoch, [loss])
        self._measure_recall(trainer, epoch)
        # Loggers have these already, against the epoch. Monitors see only what `log` is given.
        for tag, curve in self.curves.items() if module.monitored else ():
            if epoch in curve and not tag.startswith("generalization"):
                pl_module.log(tag, curve[epoch][0], logger=False, sync_dist=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = module_and_data(trainer)
        if data is None:
            return
        grid = flip_grid(module.layer.in_features, data.flips) if self.flips is None else self.flips
        for flips in sorted(grid):
            probes, targets = data.held_out(flips, self.repeats if flips else 1)
            found = recalled(module.layer, module.threshold, probes, targets, data.autoassociative)
            self._record(trainer, "generalization", flips, found, data.fixed)

    def _measure_recall(self, trainer: Trainer, epoch: int) -> None:
        module, data = module_and_data(trainer)
        if data is None:
            return
        layer = module.layer
        found = recalled(layer, module.threshold, data.patterns, data.targets, iterate=False)
        self._record(trainer, "recall", epoch, found, data.fixed)
        connections, networks = zip(*gather((layer.connections, layer.networks or 1)), strict=True)
        self._keep(trainer, "connections", epoch, [sum(connections) / sum(networks)])

    def _record(
        self, trainer: Trainer, group: str, step: int, found: dict[str, Tensor], fixed: bool
    ) -> None:
        for name, hits in found.items():
            shares = torch.cat(gather(hits.cpu().double().mean(-1).reshape(-1)))
            # Where the patterns are fixed, only the probes are random, and each is a trial.
            mean, interval = share_across(shares.numpy(), hits.shape[-1] if fixed else 1)
            self._keep(trainer, f"{group}/{name}", step, [mean, *interval])

    def _keep(self, trainer: Trainer, tag: str, step: int, point: list[float]) -> None:
        self.curves.setdefault(tag, {})[step] = point
        self._log(trainer, tag, step)

    def _log(self, trainer: Trainer, tag: str, step: int) -> None:
        for logger in trainer.loggers:
            logger.log_metrics({tag: self.curves[tag][step][0]}, step=step)
