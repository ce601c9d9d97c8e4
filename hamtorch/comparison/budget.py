"""Curves on the common budget, for the runs that prune as they train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import normalize

from hamtorch.maths.masks import strongest
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.training import RecallCurves


class BudgetCurves(RecallCurves):
    """Measures each epoch's networks as if they were pruned to the budget then and there.

    Args:
        flips: As for `RecallCurves`.
        budget: The connections that a network may have.
        equal_shares: Whether every neuron gets as many of them as the others.
    """

    def __init__(self, flips: Sequence[int], budget: int, equal_shares: bool) -> None:
        super().__init__(flips)
        self.budget, self.equal_shares = budget, equal_shares

    @property
    def state_key(self) -> str:
        return RecallCurves.__qualname__

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._pruned(pl_module):
            super().on_train_start(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with self._pruned(pl_module):
            super().on_train_epoch_end(trainer, pl_module)

    @contextmanager
    def _pruned(self, module: Any) -> Iterator[None]:
        layer = module.layer
        if layer.connections > self.budget * layer.networks:
            module.layer = self._within_budget(layer)
        try:
            yield
        finally:
            module.layer = layer

    def _within_budget(self, layer: HebbianLayer) -> HebbianLayer:
        weight = layer.weight.detach()
        groups = layer.out_features if self.equal_shares else 1
        # The scale of a neuron's weights means nothing, so it must not decide which stay.
        strength, mask = (
            each.view(len(weight), groups, -1) for each in (normalize(weight, dim=-1), layer.mask)
        )
        kept = strongest(strength, mask, self.budget // groups).view_as(weight)
        return HebbianLayer.from_weight(weight, mask=kept, bias=layer.bias, centre=layer.centre)
