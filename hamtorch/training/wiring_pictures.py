"""What the wiring of any model does as it trains, for TensorBoard."""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from hamtorch.plots.sheets import weight_sheet
from hamtorch.support.checks import check_integer
from hamtorch.training.pictures import writers_of
from hamtorch.training.watchers import Watcher, watcher_of

# Enough to show a trend, without the cost of a picture at every point.
_POINTS_PER_PICTURE = 10


class WiringPictures(Callback):
    """Logs the wiring of any module's sparse, linear and convolutional layers, against the step.

    - `connections/NAME`: their number.
    - `turnover/NAME`: the share of them that is new since the last point.
    - `dead_neurons/NAME`: the neurons none of whose weights has had a gradient since then, because
      they never fire, read nothing or feed nothing. Without gradients, those that read nothing.
    - `receptive_fields`: the weights of the first layer's first 64 neurons, red where positive and
      blue where negative, at every tenth point and at the end. It needs a `TensorBoardLogger`.

    A `MemoryLayer` gets these, of which the last two are logged as `receptive_fields` is:

    - `slots_used/NAME`: the share of its slots that have over a tenth of the mean `usage`.
    - `slot_usage/NAME`: a histogram of that usage.
    - `keys/NAME`: its first 64 keys, which take the place of the receptive fields if it is first.

    Args:
        shape: That of the first layer's input; by default its window, or the squarest that fits.
        every: The steps between two points.

    Example:
        >>> import os, tempfile
        >>> import lightning
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, -1, -1, -1], [1, -1, 1, -1, 1, -1]]
        >>> module = ham.training.MemoryModule(ham.HebbianLayer.from_patterns(patterns))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     logger = lightning.pytorch.loggers.TensorBoardLogger(folder)
        ...     options = {"enable_progress_bar": False, "enable_model_summary": False}
        ...     options["callbacks"] = [ham.training.WiringPictures(shape=(2, 3))]
        ...     trainer = lightning.Trainer(max_epochs=1, logger=logger, **options)
        ...     trainer.fit(module, ham.training.PatternData(patterns))
        ...     any(name.startswith("events") for name in os.listdir(trainer.log_dir))
        True
    """

    def __init__(self, shape: Sequence[int] | None = None, every: int = 100) -> None:
        self.shape = shape
        self.every = check_integer("every", every, 1)
        self._watchers: dict[str, Watcher] = {}
        self._last_point = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watchers = {name: watcher_of(module) for name, module in pl_module.named_modules()}
        self._watchers = {name: watcher for name, watcher in watchers.items() if watcher}
        if not self._watchers:
            raise ValueError(f"this {type(pl_module).__name__} holds no layer to picture")
        self._log_point(trainer)
        self._log_picture(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        for watcher in self._watchers.values():
            watcher.note_gradient()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        point = trainer.global_step // self.every
        if point > self._last_point // self.every:
            self._log_point(trainer)
            if point % _POINTS_PER_PICTURE == 0:
                self._log_picture(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._last_point:
            self._log_point(trainer)
        self._log_picture(trainer)
        self._watchers = {}

    def _log_point(self, trainer: Trainer) -> None:
        self._last_point = trainer.global_step
        metrics = {
            f"{tag}/{name}": value
            for name, watcher in self._watchers.items()
            for tag, value in watcher.measures().items()
        }
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)

    def _log_picture(self, trainer: Trainer) -> None:
        sheets: dict[str, Tensor] = {}
        histograms: dict[str, Tensor] = {}
        for index, (name, watcher) in enumerate(self._watchers.items()):
            if watcher.picture_tag or index == 0:
                tag = f"{watcher.picture_tag}/{name}" if watcher.picture_tag else "receptive_fields"
                sheets[tag] = _sheet(name, watcher, self.shape if index == 0 else None)
            for tag, values in watcher.distributions().items():
                histograms[f"{tag}/{name}"] = values
        for writer in writers_of(trainer):
            for tag, sheet in sheets.items():
                writer.add_image(tag, sheet, trainer.global_step, dataformats="HWC")
            for tag, values in histograms.items():
                writer.add_histogram(tag, values.cpu().numpy(), trainer.global_step, bins=64)


def _sheet(name: str, watcher: Watcher, shape: Sequence[int] | None) -> Tensor:
    weights = watcher.first_weights()
    window = getattr(watcher.layer, "kernel_size", None)
    shape = shape or ((weights.shape[1] // math.prod(window), *window) if window else None)
    if shape is not None and math.prod(shape) != weights.shape[1]:
        raise ValueError(
            f"shape {tuple(shape)} does not fit the {weights.shape[1]:,} inputs of {name}"
        )
    return weight_sheet(weights if shape is None else weights.view(-1, *shape))
