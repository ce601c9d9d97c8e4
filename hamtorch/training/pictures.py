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

from hamtorch.models.names import named_layers
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import MaskedLayer
from hamtorch.plots.sheets import enlarge
from hamtorch.training.curves import measured_module
from hamtorch.training.fitting import RunLogger
from hamtorch.training.module import MemoryModule

# Enough to show a trend, without the cost of a histogram at every epoch.
_HISTOGRAMS = 10
# One band of a sheet.
_PICTURED_PROBES = 10
# A layer may be far too large to draw as a matrix. This is 4,096 × 4,096.
_MAX_MASK_PIXELS = 2**24


class MemoryPictures(Callback):
    """Logs pictures of training to a `TensorBoardLogger`.

    - `weights`: a histogram of the kept weights, at about ten epochs.
    - `mask`: the first network's connections, white where kept, for up to 4,096 × 4,096.
    - `probe_recalled_target`: up to ten probes, what one step recalls from each, and their
      patterns, in labelled rows. Positions that differ from the pattern are red.

    Any `LightningModule` gets the first two. If it has several layers, their names follow the tags.

    Args:
        flips: The damage to the pictured probes; by default the training value.
        shape: The shape of a pattern; by default the data's, or the squarest that fits.

    Example:
        >>> import os, tempfile
        >>> import lightning
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1]]
        >>> module = ham.training.MemoryModule(ham.HebbianLayer.from_patterns(patterns))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     trainer = lightning.Trainer(
        ...         max_epochs=1,
        ...         logger=lightning.pytorch.loggers.TensorBoardLogger(folder),
        ...         callbacks=[ham.training.MemoryPictures(flips=1, shape=(2, 3))],
        ...         enable_progress_bar=False,
        ...         enable_model_summary=False,
        ...     )
        ...     trainer.fit(module, ham.training.PatternData(patterns))
        ...     any(name.startswith("events") for name in os.listdir(trainer.log_dir))
        True
    """

    def __init__(self, flips: int | None = None, shape: Sequence[int] | None = None) -> None:
        self.flips = flips
        self.shape = shape

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._histogram(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch + 1
        last = trainer.max_epochs or 0
        if epoch == last or epoch % max(1, math.ceil(last / _HISTOGRAMS)) == 0:
            self._histogram(trainer, epoch)

    @torch.no_grad()
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (writers := writers_of(trainer)):
            return
        images = {}
        for suffix, layer in _layers_by_suffix(pl_module).items():
            if (mask := _first_mask(layer)) is not None:
                images[f"mask{suffix}"] = enlarge(mask.float().unsqueeze(-1))
        data = pl_module.examples if isinstance(pl_module, MemoryModule) else None
        if data is not None and data.autoassociative:
            module = measured_module(trainer)
            probes, targets = data.held_out(data.flips if self.flips is None else self.flips, 1)
            states = pl_module(probes.to(module.layer.centre))
            shape = (-1, *(self.shape or module.shape))
            probes, states, targets = (
                _first(batch)[:_PICTURED_PROBES].reshape(shape)
                for batch in (probes, states, targets)
            )
            sheet = _recall_sheet(probes, states, targets, module.threshold.levels)
            images["probe_recalled_target"] = sheet
        for writer, (tag, image) in itertools.product(writers, images.items()):
            writer.add_image(tag, image, trainer.current_epoch, dataformats="HWC")

    def _histogram(self, trainer: Trainer, epoch: int) -> None:
        layers = _layers_by_suffix(trainer.lightning_module)
        for writer, (suffix, layer) in itertools.product(writers_of(trainer), layers.items()):
            if layer.connections:
                writer.add_histogram(f"weights{suffix}", _kept_weights(layer), epoch, bins=64)


def _layers_by_suffix(module: LightningModule) -> dict[str, Layer]:
    """The module's layers, by what their tags end in: their names, if there are several."""
    layers = named_layers(module)
    if not layers:
        raise ValueError(
            f"this {type(module).__name__} holds no hamtorch layer to picture; WiringPictures "
            "shows dense layers and a MemoryLayer"
        )
    return {f"/{name}" if len(layers) > 1 else "": layer for name, layer in layers.items()}


def _recall_sheet(probes: Tensor, states: Tensor, targets: Tensor, levels: Tensor) -> Tensor:
    """Three labelled rows of patterns (count, *shape), as an image (height, width, 3) of 0 to 1."""
    # Imported here because its font comes with matplotlib, which training does not otherwise load.
    from hamtorch.plots.labelled import Tile, labelled_sheet

    span = float(levels[0]), float(levels[-1])
    rows: dict[str, list[Tile]] = {"probe": [], "recalled": [], "target": []}
    for index, (probe, state, target) in enumerate(zip(probes, states, targets, strict=True)):
        changed = probe != target.to(probe)
        wrong = state != target.to(state)
        rows["probe"].append(Tile(probe, span, [f"{int(changed.sum())} changed"], errors=changed))
        caption = f"{int(wrong.sum())} wrong" if wrong.any() else "right"
        rows["recalled"].append(Tile(state, span, [caption], bool(wrong.any()), wrong))
        rows["target"].append(Tile(target, span, [f"pattern {index}"]))
    sheet = labelled_sheet("One step of recall. Red positions differ from the target.", rows)
    return torch.from_numpy(np.array(sheet)) / 255


def writers_of(trainer: Trainer) -> list[Any]:
    """The TensorBoard writers of this process."""
    if not trainer.is_global_zero:
        return []
    return [
        logger.experiment
        for logger in trainer.loggers
        if isinstance(logger, TensorBoardLogger | RunLogger)
    ]


def _kept_weights(layer: Layer) -> np.ndarray:
    if isinstance(layer, MaskedLayer):
        # For an ensemble of hundreds, this is about 25 times as fast as listing the connections.
        weights = layer.weight.detach().cpu().float().numpy()
        return weights.take(np.flatnonzero(layer.mask.cpu().numpy()))
    return layer.feature_connections().values().detach().cpu().float().numpy()


def _first_mask(layer: Layer) -> Tensor | None:
    """The first network's connections (out, features), unless they are too many to draw."""
    features = layer.centre.shape[-1]
    if features * layer.out_features > _MAX_MASK_PIXELS:
        return None
    neurons = torch.arange(layer.out_features, device=layer.centre.device)
    return layer.feature_connections().of_neurons(neurons).dense(features)[1].cpu()


def _first(tensor: Tensor) -> Tensor:
    """The first network's matrix."""
    return tensor.reshape(-1, *tensor.shape[-2:])[0].cpu()
