"""Pruning during training."""

from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from hamtorch.nn.masked import MaskedLayer
from hamtorch.support.checks import check_integer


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
        self.fan_in = check_integer("fan_in", fan_in, 1)
        self.steps = check_integer("steps", steps, 1)
        self.every = check_integer("every", every, 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(layer := getattr(pl_module, "layer", None), MaskedLayer):
            raise ValueError(
                "GradualPruning needs a module whose `layer` is a HebbianLayer or QuadraticLayer, "
                f"got {type(layer).__name__}"
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, layer = trainer.global_step, cast(MaskedLayer, pl_module.layer)
        due = step == self.steps or (step < self.steps and step % self.every == 0)
        if due and self.fan_in < layer.possible_inputs:
            remaining = (1 - step / self.steps) ** 2
            layer.prune(
                fan_in=round(self.fan_in * (layer.possible_inputs / self.fan_in) ** remaining)
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run shorter than `steps` must still end within its budget.
        layer = cast(MaskedLayer, pl_module.layer)
        if layer.fan_ins().max() > self.fan_in:
            layer.prune(fan_in=self.fan_in)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging may since have brought back its copy, with an earlier mask.
        self.on_train_end(trainer, pl_module)
