"""Recall against epoch and against flipped bits."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.dynamics import settle_networks
from hamtorch.maths.fields import linear_field
from hamtorch.maths.staircase import staircase
from hamtorch.support.checks import check_whole
from hamtorch.support.intervals import share_across
from hamtorch.support.processes import gather
from hamtorch.training.data import PatternData
from hamtorch.training.module import MemoryModule

# For each tag and step: [mean, low, high], or just [mean] for the loss.
Curves = dict[str, dict[int, list[float]]]


def flip_grid(size: int, flips: int) -> list[int]:
    """About ten numbers of flips, from 0 to a fifth of `size` or past `flips`, and `flips`."""
    most = min(size, max(size // 5, flips * 3 // 2, 1))
    return sorted({*range(0, most + 1, -(-most // 12)), flips})


def module_and_data(trainer: Trainer) -> tuple[MemoryModule, PatternData]:
    """What `trainer` is fitting, checked to be ours."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, PatternData):
        raise ValueError("this callback needs trainer.fit(module, datamodule=PatternData(...))")
    return cast(MemoryModule, trainer.lightning_module), data


class RecallCurves(Callback):
    """Measures recall, keeps it in `curves`, and logs it as fractions.

    - `recall/one_step`, `recall/tolerance` and `loss`: on the clean patterns, against epoch.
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
        self.flips = flips
        self.repeats = check_whole("repeats", repeats, 1)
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
            self._measure_recall(trainer, epoch=0)
            return
        for tag, curve in self.curves.items():
            for step in curve:
                self._log(trainer, tag, step)

    def on_train_batch_end(
        self, trainer: Trainer, _: LightningModule, outputs: Any, *__: Any
    ) -> None:
        self._losses.append(outputs["losses"].reshape(-1))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        if self._losses:
            loss = torch.cat(gather(torch.stack(self._losses).mean(0).cpu())).mean().item()
            self._losses.clear()
            self.curves.setdefault("loss", {})[epoch] = [loss]
            self._log(trainer, "loss", epoch)
        self._measure_recall(trainer, epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = module_and_data(trainer)
        grid = flip_grid(module.layer.in_features, data.flips) if self.flips is None else self.flips
        for flips in sorted(grid):
            probes, targets = data.held_out(flips, self.repeats if flips else 1)
            for name, hits in recalled(module, probes, targets, data.autoassociative).items():
                self._record(trainer, f"generalization/{name}", flips, hits)

    def _measure_recall(self, trainer: Trainer, epoch: int) -> None:
        module, data = module_and_data(trainer)
        for name, hits in recalled(module, data.patterns, data.targets, iterate=False).items():
            self._record(trainer, f"recall/{name}", epoch, hits)

    def _record(self, trainer: Trainer, tag: str, step: int, hits: Tensor) -> None:
        shares = torch.cat(gather(hits.cpu().double().mean(-1)))
        # Where the patterns are given, only the probes are random, and each is a trial.
        _, data = module_and_data(trainer)
        mean, interval = share_across(shares.numpy(), hits.shape[-1] if data.fixed else 1)
        self.curves.setdefault(tag, {})[step] = [mean, *interval]
        self._log(trainer, tag, step)

    def _log(self, trainer: Trainer, tag: str, step: int) -> None:
        for logger in trainer.loggers:
            logger.log_metrics({tag: self.curves[tag][step][0]}, step=step)


@torch.no_grad()
def recalled(
    module: MemoryModule, probes: Tensor, targets: Tensor, iterate: bool
) -> dict[str, Tensor]:
    """Whether each probe counts under each measure, as booleans (networks, probes)."""
    layer = module.layer
    weight = layer.weight.reshape(-1, *layer.weight.shape[-2:])
    bias = None if layer.bias is None else layer.bias.reshape(len(weight), -1)
    probes, targets = (
        rows.to(weight).reshape(len(weight), *rows.shape[-2:]) for rows in (probes, targets)
    )
    stairs = module.threshold.stairs.to(weight)

    def field(states: Tensor, networks: Tensor | None = None) -> Tensor:
        # Indexing copies the weights, so do it only once some networks have finished.
        rest = slice(None) if networks is None or len(networks) == len(weight) else networks
        return linear_field(
            layer.features(states), weight[rest], None if bias is None else bias[rest]
        )

    first = field(probes)
    hits = {
        "one_step": measures.one_step(first, targets, stairs),
        "tolerance": measures.tolerance(first, targets, stairs),
    }
    if iterate:
        end, resting = settle_networks(lambda *state: staircase(field(*state), stairs), probes, 50)
        hits["settled"] = measures.exact(end, targets) & resting
    return hits
