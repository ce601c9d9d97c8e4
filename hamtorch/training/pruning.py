"""Pruning during training."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from hamtorch.nn.layer import Layer
from hamtorch.support.checks import check_integer


class GradualPruning(Callback):
    """Prunes `module.layer` by magnitude, a little at a time, down to `fan_in` inputs a neuron.

    The weights that remain take over from those that go, which pruning at once does not allow.
    The fan-in falls fast at first and slowly at the end. Any layer that has `prune` will do, and
    the state of the Trainer's optimisers follows the connections that stay.

    Args:
        fan_in: The inputs that each neuron ends with.
        steps: The training step at which pruning is complete.
        every: The steps between two prunings.

    Example:
        >>> import lightning
        >>> import torch
        >>> import hamtorch as ham
        >>> from hamtorch import training
        >>> patterns = ham.random_patterns(2, 16, generator=torch.Generator().manual_seed(0))
        >>> layer = ham.HebbianLayer.from_patterns(patterns)
        >>> module = training.MemoryModule(layer, rule=training.MarginRule(steps=8))
        >>> callbacks = [training.GradualPruning(fan_in=4, steps=6, every=2)]
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, barebones=True)
        >>> trainer.fit(module, training.PatternData(patterns, batches=8))
        >>> layer.fan_ins().unique().tolist()
        [4]
    """

    def __init__(self, fan_in: int, steps: int = 200, every: int = 5) -> None:
        self.fan_in = check_integer("fan_in", fan_in, 1)
        self.steps = check_integer("steps", steps, 1)
        self.every = check_integer("every", every, 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        layer = _layer_of(pl_module)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        is_averaged = any(isinstance(callback, WeightAveraging) for callback in callbacks)
        if is_averaged and layer._weights_are_a_list:
            raise ValueError(
                f"GradualPruning shortens the weights of a {type(layer).__name__}, so weight "
                "averaging cannot run beside it; prune a HebbianLayer, or average in a second fit"
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, layer = trainer.global_step, _layer_of(pl_module)
        is_due = step == self.steps or (step < self.steps and step % self.every == 0)
        if is_due and self.fan_in < layer.possible_inputs:
            remaining = (1 - step / self.steps) ** 2
            fan_in = round(self.fan_in * (layer.possible_inputs / self.fan_in) ** remaining)
            layer.prune(fan_in=fan_in, optimizer=trainer.optimizers)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run shorter than `steps` must still end within its budget.
        layer = _layer_of(pl_module)
        if layer.fan_ins().max() > self.fan_in:
            layer.prune(fan_in=self.fan_in, optimizer=trainer.optimizers)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging may since have brought back its copy, with an earlier mask.
        self.on_train_end(trainer, pl_module)


def _layer_of(module: LightningModule) -> Layer:
    layer = getattr(module, "layer", None)
    if not isinstance(layer, Layer) or type(layer).set_connections is Layer.set_connections:
        raise ValueError(
            "GradualPruning needs a module whose `layer` is a HebbianLayer, QuadraticLayer or "
            f"CompactLayer, or a Layer that defines set_connections(), got {type(layer).__name__}"
        )
    return layer
