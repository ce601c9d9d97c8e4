"""Pruning during training."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from hamtorch.models.names import named_layers, optimizers_of, prunable_layers
from hamtorch.models.replicas import Replicas
from hamtorch.support.checks import check_integer


class GradualPruning(Callback):
    """Prunes a module's layers by magnitude, a little at a time, down to `fan_in` inputs a neuron.

    The weights that remain take over from those that go, which pruning at once does not allow.
    The fan-in falls fast at first and slowly at the end. It serves every layer of ours but a
    frozen memory's, and the optimisers' state follows the connections that stay.

    Args:
        fan_in: The inputs that each neuron ends with.
        steps: The training step at which pruning is complete.
        every: The steps between two prunings.
        skip: The names of modules to leave as they are.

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

    # An instance that format 2 pickled does not have it.
    skip: str | Sequence[str] = ()

    def __init__(
        self, fan_in: int, steps: int = 200, every: int = 5, *, skip: str | Sequence[str] = ()
    ) -> None:
        self.skip = skip
        self.fan_in = check_integer("fan_in", fan_in, 1)
        self.steps = check_integer("steps", steps, 1)
        self.every = check_integer("every", every, 1)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for layer in named_layers(pl_module).values() if averages_weights(trainer) else ():
            if layer._can_be_rewired and layer._weights_are_a_list:
                raise ValueError(
                    f"GradualPruning shortens the weights of a {type(layer).__name__}, so weight "
                    "averaging cannot run beside it; prune a HebbianLayer, or average in a second "
                    "fit"
                )

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        if step == self.steps or (step < self.steps and step % self.every == 0):
            self._prune(trainer, remaining=(1 - step / self.steps) ** 2)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run shorter than `steps` must still end within its budget.
        self._prune(trainer, remaining=0)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Weight averaging may since have brought back its copy, with an earlier mask.
        self._prune(trainer, remaining=0)

    def _prune(self, trainer: Trainer, remaining: float) -> None:
        layers = prunable_layers(trainer.lightning_module, trainer.optimizers, self.skip)
        replicas = Replicas(trainer.model)
        for layer in layers.values():
            fan_in = round(self.fan_in * max(1, layer.possible_inputs / self.fan_in) ** remaining)
            if layer.fan_ins().max() > fan_in:
                layer.prune(fan_in=fan_in, optimizer=optimizers_of(layer, trainer.optimizers))
        replicas.follow_sizes()


def averages_weights(trainer: Trainer) -> bool:
    """Whether a callback keeps an averaged copy of the model."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    kinds = WeightAveraging, StochasticWeightAveraging
    return any(isinstance(callback, kinds) for callback in callbacks)
