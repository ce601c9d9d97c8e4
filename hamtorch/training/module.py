"""The Lightning module."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor

from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.training.data import PatternData
from hamtorch.training.rule import Batch, Rule
from hamtorch.training.rules import DeltaRule


class MemoryModule(LightningModule):
    """Trains a layer, or an ensemble of hundreds at once, in place.

    The layer brings the start (a prior or random weights) and the data brings the noise.

    Args:
        layer: A `HebbianLayer` or `QuadraticLayer`, single or an ensemble.
        threshold: The neurons; the sign by default. The rules leave it as it is.
        rule: A `DeltaRule` (the default), a `MarginRule` or any other `Rule`.

    Shape:
        A batch is (probes, targets): (count, in) and (count, out), or both with a leading
        `networks` dimension for an ensemble.
    """

    def __init__(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold | None = None,
        rule: Rule | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, MaskedLayer):
            raise ValueError(
                f"layer must be a HebbianLayer or QuadraticLayer, got {type(layer).__name__}"
            )
        self.layer = layer
        self.threshold = MultilevelThreshold() if threshold is None else threshold
        self.rule = DeltaRule() if rule is None else rule
        # The rules make several updates in a step: a step costs Lightning more than an update.
        self.automatic_optimization = False

    def forward(self, probes: Tensor) -> Tensor:
        """One step of recall: (*, in) gives (*, out)."""
        return self.threshold(self.layer(probes))

    def setup(self, stage: str) -> None:
        # The rules work at the weights' own precision, so a gradient scaler has nothing to scale.
        if isinstance(plugin := self.trainer.precision_plugin, MixedPrecision):
            plugin.scaler = None
        if isinstance(data := getattr(self.trainer, "datamodule", None), PatternData):
            self._check_shapes(data.patterns, data.targets)
            self.threshold.stairs.indices(data.targets, "for this threshold, targets")

    def on_train_start(self) -> None:
        # The rules read the raw weight, so clear whatever another optimiser left under the mask.
        with torch.no_grad():
            self.layer.weight.masked_fill_(~self.layer.mask, 0)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.rule.optimizer(self.layer, self.threshold)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        probes, targets = (part.to(self.layer.weight.dtype) for part in batch)
        self._check_shapes(probes, targets)
        optimizer: Any = self.optimizers()
        self.layer.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            losses = self.rule.learn(
                self.layer, self.threshold, Batch(probes, targets), optimizer, self.global_step
            )
            optimizer.step()
        return {"losses": losses}

    def on_train_end(self) -> None:
        self.layer.zero_grad()

    def _check_shapes(self, probes: Tensor, targets: Tensor) -> None:
        ensemble = self.layer.weight.shape[:-2]
        for name, rows, size in (
            ("probes", probes, self.layer.in_features),
            ("targets", targets, self.layer.out_features),
        ):
            if rows.ndim < 2 or (rows.shape[:-2], rows.shape[-1]) != (ensemble, size):
                expected = ", ".join(map(str, (*ensemble, "count", size)))
                raise ValueError(
                    f"this layer needs flat {name} of shape ({expected}), got {tuple(rows.shape)}"
                )
