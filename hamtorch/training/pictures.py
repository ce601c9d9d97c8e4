"""What a memory looks like, for TensorBoard."""

import math
from collections.abc import Sequence

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from hamtorch.plots.sheets import contact_sheet, enlarge
from hamtorch.training.curves import module_and_data
from hamtorch.training.logger import RunLogger

_HISTOGRAMS = 10


class MemoryPictures(Callback):
    """Logs pictures of training to a `TensorBoardLogger`.

    - `weights`: a histogram of the kept weights, at about ten epochs.
    - `mask`: the first network's connections, white where kept.
    - `probe_recalled_target`: those three rows, for up to ten patterns, after one step.

    Args:
        flips: The damage to the pictured probes; by default the training value.
        shape: The shape of a pattern; by default the squarest that fits.
    """

    def __init__(self, flips: int | None = None, shape: Sequence[int] | None = None) -> None:
        self.flips, self.shape = flips, shape

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._histogram(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch, last = trainer.current_epoch + 1, trainer.max_epochs or 0
        if epoch == last or epoch % max(1, math.ceil(last / _HISTOGRAMS)) == 0:
            self._histogram(trainer, epoch)

    @torch.no_grad()
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(trainer.logger, TensorBoardLogger | RunLogger):
            return
        module, data = module_and_data(trainer)
        images = {"mask": enlarge(_first(module.layer.mask).float().unsqueeze(-1))}
        if data.autoassociative:
            probes, targets = data.held_out(data.flips if self.flips is None else self.flips, 1)
            rows = [probes, module(probes.to(module.layer.weight)), targets]
            images["probe_recalled_target"] = contact_sheet(
                [_first(row)[:10] for row in rows], module.threshold.levels.cpu(), self.shape
            )
        for tag, image in images.items():
            trainer.logger.experiment.add_image(
                tag, image, trainer.current_epoch, dataformats="HWC"
            )

    def _histogram(self, trainer: Trainer, epoch: int) -> None:
        layer = module_and_data(trainer)[0].layer
        if isinstance(trainer.logger, TensorBoardLogger | RunLogger) and layer.mask.any():
            kept = layer.weight.detach()[layer.mask].cpu().float().numpy()
            trainer.logger.experiment.add_histogram("weights", kept, epoch, bins=64)


def _first(tensor: Tensor) -> Tensor:
    """The first network's matrix."""
    return tensor.reshape(-1, *tensor.shape[-2:])[0].cpu()
