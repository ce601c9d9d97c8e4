"""Pruning during training."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from hamtorch.nn.masked import MaskedLayer
from hamtorch.support.checks import check_whole


class GradualPruning(Callback):
    """Prunes `module.layer` by magnitude, a little at a time, down to `fan_in` inputs a neuron.

    The weights that remain take over from those that go, which pruning at once does not allow.
    The fan-in falls fast at first and slowly at the end.

    Args:
        fan_in: The inputs that each neuron ends with.
        steps: The training step at which pruning is complete.
        every: The steps between two prunings.
    """

    def __init__(self, fan_in: int, steps: int = 200, every: int = 5) -> None:
        self.fan_in = check_whole("fan_in", fan_in, 1)
        self.steps = check_whole("steps", steps, 1)
        self.every = check_whole("every", every, 1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        if step == self.steps or (step < self.steps and step % self.every == 0):
            self._prune(pl_module, (1 - step / self.steps) ** 2)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run shorter than `steps` must still end within its budget.
        if trainer.global_step < self.steps:
            self._prune(pl_module, 0)

    def _prune(self, pl_module: LightningModule, remaining: float) -> None:
        layer = cast(MaskedLayer, pl_module.layer)
        if self.fan_in < layer.possible_inputs:
            layer.prune(
                fan_in=round(self.fan_in * (layer.possible_inputs / self.fan_in) ** remaining)
            )
