"""What `MemoryModule` asks of a learning rule."""

from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels


class Batch(NamedTuple):
    """One step's examples, flat and in the weights' dtype. An ensemble adds a leading dimension.

    Attributes:
        probes: (count, in).
        targets: (count, out), holding only the threshold's levels.
        levels: The values that the probes take, which need not be the targets'. For continuous
            probes, two values with their mean and deviation.
    """

    probes: Tensor
    targets: Tensor
    levels: Levels


class Rule(Protocol):
    """A way to change a layer's weights, one batch at a time.

    Subclass it as a frozen dataclass of plain numbers, and checkpoints rebuild it. Keep whatever
    changes during training in the optimiser, so that a run resumes. Under DDP, every process is
    given the batches of all, so a rule needs no communication of its own.

    Attributes:
        loss_tag: The name that its loss is logged under.
    """

    loss_tag: ClassVar[str] = "loss"

    def optimizer(self, layer: Any, threshold: MultilevelThreshold) -> torch.optim.Optimizer:
        """The optimiser whose `step` follows each `learn`. Refuse an unsuitable layer here."""
        ...

    def learn(
        self,
        layer: Any,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: Any,
        step: int,
    ) -> Tensor:
        """Update the layer, or leave gradients for `optimizer`. Return each network's loss."""
        ...
