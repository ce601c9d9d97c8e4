"""What the wiring of any model does as it trains, for TensorBoard."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from hamtorch.models.conversion import as_matrix, dense_form
from hamtorch.nn.layer import Layer
from hamtorch.plots.sheets import weight_sheet
from hamtorch.sparse.connections import Connections
from hamtorch.support.checks import check_integer
from hamtorch.training.pictures import writers_of

_PICTURED_NEURONS = 64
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
        self._watchers: dict[str, _Watcher] = {}
        self._last_point = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watchers = {
            name: _SparseWatcher(module) if isinstance(module, Layer) else _DenseWatcher(module)
            for name, module in pl_module.named_modules()
            if isinstance(module, Layer) or (dense_form(module) and not is_lazy(module.weight))
        }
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
        name, first = next(iter(self._watchers.items()))
        weights = first.first_weights()
        window = getattr(first.layer, "kernel_size", None)
        shape = self.shape or ((weights.shape[1] // math.prod(window), *window) if window else None)
        if shape is not None and math.prod(shape) != weights.shape[1]:
            raise ValueError(
                f"shape {tuple(shape)} does not fit the {weights.shape[1]:,} inputs of {name}"
            )
        sheet = weight_sheet(weights if shape is None else weights.view(-1, *shape))
        for writer in writers_of(trainer):
            writer.add_image("receptive_fields", sheet, trainer.global_step, dataformats="HWC")


class _Watcher(ABC):
    """What has happened to one layer since the last point."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self._is_alive: Tensor | None = None

    def note_gradient(self) -> None:
        has_gradient = self._has_gradient()
        if has_gradient is not None:
            self._is_alive = (
                has_gradient if self._is_alive is None else self._is_alive | has_gradient
            )

    def measures(self) -> dict[str, float]:
        fan_ins = self._fan_ins()
        is_alive = fan_ins > 0 if self._is_alive is None else self._is_alive
        self._is_alive = None
        return {
            "connections": int(fan_ins.sum()),
            "turnover": self._turnover(),
            "dead_neurons": int((~is_alive).sum()),
        }

    @abstractmethod
    def first_weights(self) -> Tensor:
        """Those of the neurons that are pictured, (neurons, in)."""

    @abstractmethod
    def _fan_ins(self) -> Tensor: ...

    @abstractmethod
    def _has_gradient(self) -> Tensor | None:
        """For each neuron, whether a weight has one now; None if the layer has no gradient."""

    def _turnover(self) -> float:
        return 0.0


class _DenseWatcher(_Watcher):
    def first_weights(self) -> Tensor:
        return as_matrix(self.layer, self.layer.weight)[:_PICTURED_NEURONS]

    def _fan_ins(self) -> Tensor:
        neurons, size = as_matrix(self.layer, self.layer.weight).shape
        return torch.full((neurons,), size)

    def _has_gradient(self) -> Tensor | None:
        gradient = self.layer.weight.grad if self.layer.weight.is_leaf else None
        return None if gradient is None else as_matrix(self.layer, gradient).any(1)


class _SparseWatcher(_Watcher):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._previous: Connections | None = None

    def first_weights(self) -> Tensor:
        centre = self.layer.centre
        neurons = torch.arange(
            min(_PICTURED_NEURONS, self.layer.out_features), device=centre.device
        )
        return self.layer.feature_connections().of_neurons(neurons).dense(centre.shape[-1])[0]

    def _fan_ins(self) -> Tensor:
        return self.layer.fan_ins().flatten()

    def _has_gradient(self) -> Tensor | None:
        if not self.layer._can_be_rewired:
            return None
        weight, positions = self.layer.weight_storage()
        if weight.grad is None:
            return None
        gradient = weight.grad if positions is None else weight.grad.take(positions)
        return self.layer.feature_connections().row_sums(gradient.abs()) > 0

    def _turnover(self) -> float:
        present = Connections(*(tensor.clone() for tensor in self.layer.feature_connections()))
        previous, self._previous = self._previous or present, present
        is_new = previous.find(present.targets(), present.sources) < 0
        return int(is_new.sum()) / max(1, len(is_new))
