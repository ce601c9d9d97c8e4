"""What a memory looks like, for TensorBoard."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.plots.sheets import contact_sheet, enlarge
from hamtorch.training.curves import measured_module
from hamtorch.training.fitting import RunLogger

_HISTOGRAMS = 10
_MOST_PIXELS = 2**24


class MemoryPictures(Callback):
    """Logs pictures of training to a `TensorBoardLogger`.

    - `weights`: a histogram of the kept weights, at about ten epochs.
    - `mask`: the first network's connections, white where kept.
    - `probe_recalled_target`: those three rows, for up to ten patterns, after one step.

    Args:
        flips: The damage to the pictured probes; by default the training value.
        shape: The shape of a pattern; by default the data's, or the squarest that fits.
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
        if not (writers := _writers(trainer)):
            return
        module = measured_module(trainer)
        data = module.examples
        images = {}
        if (mask := _first_mask(module.layer)) is not None:
            images["mask"] = enlarge(mask.float().unsqueeze(-1))
        if data is not None and data.autoassociative:
            probes, targets = data.held_out(data.flips if self.flips is None else self.flips, 1)
            rows = [probes, pl_module(probes.to(module.layer.centre)), targets]
            shape = self.shape or (module.shape if len(module.shape) > 1 else None)
            images["probe_recalled_target"] = contact_sheet(
                [_first(row)[:10] for row in rows], module.threshold.levels.cpu(), shape
            )
        for writer, (tag, image) in itertools.product(writers, images.items()):
            writer.add_image(tag, image, trainer.current_epoch, dataformats="HWC")

    def _histogram(self, trainer: Trainer, epoch: int) -> None:
        layer = measured_module(trainer).layer
        for writer in _writers(trainer) if layer.connections else ():
            writer.add_histogram("weights", _kept_weights(layer), epoch, bins=64)


def _writers(trainer: Trainer) -> list[Any]:
    drawing = [each for each in trainer.loggers if isinstance(each, TensorBoardLogger | RunLogger)]
    return [each.experiment for each in drawing if trainer.is_global_zero]


def _kept_weights(layer: Layer) -> np.ndarray:
    if isinstance(layer, MaskedLayer):
        weights, mask = layer.weight.detach().cpu().float().numpy(), layer.mask.cpu().numpy()
        return weights.take(np.flatnonzero(mask))
    return layer.connection_list().values().cpu().float().numpy()


def _first_mask(layer: Layer) -> Tensor | None:
    """The first network's connections, unless a compact layer's are too many to draw."""
    if isinstance(layer, MaskedLayer):
        return _first(layer.mask)
    if layer.in_features * layer.out_features > _MOST_PIXELS:
        return None
    return layer.connection_list().dense(layer.in_features)[1].cpu()


def _first(tensor: Tensor) -> Tensor:
    """The first network's matrix."""
    return tensor.reshape(-1, *tensor.shape[-2:])[0].cpu()
