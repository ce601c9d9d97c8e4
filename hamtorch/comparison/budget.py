"""Curves on the common budget, for the runs that prune as they train."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from hamtorch.training import MarginRule, RecallCurves


class BudgetCurves(RecallCurves):
    """Measures each epoch's networks as if they were pruned to the budget then and there.

    Args:
        flips: As for `RecallCurves`.
        budget: The connections that a network may have.
        criterion: What `layer.prune` needs to bring it within that.
    """

    def __init__(self, flips: Sequence[int], budget: int, **criterion: float) -> None:
        super().__init__(flips)
        self.budget, self.criterion = budget, criterion

    @property
    def state_key(self) -> str:
        return RecallCurves.__qualname__

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Checkpoints of version 0.1 hold the margin rule's loss under the delta rule's tag.
        super().load_state_dict(
            {
                MarginRule.loss_tag if tag == "loss" else tag: curve
                for tag, curve in state_dict.items()
            }
        )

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
            module.layer = copy.deepcopy(layer).prune(**self.criterion)
        try:
            yield
        finally:
            module.layer = layer
