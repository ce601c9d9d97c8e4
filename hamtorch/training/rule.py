"""What `MemoryModule` asks of a learning rule."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold


class Batch(NamedTuple):
    """One step's examples, flat and in the weights' dtype. An ensemble adds a leading dimension.

    Attributes:
        probes: (count, in).
        targets: (count, out), holding only the threshold's levels.
        mean: The centre of the probes' values, over all the data: 0 for ±1.
        deviation: Their standard deviation: 1 for ±1.
    """

    probes: Tensor
    targets: Tensor
    mean: float = 0
    deviation: float = 1


class Rule(Protocol):
    """A way to change a layer's weights, one batch at a time.

    Subclass it as a frozen dataclass of plain numbers, and checkpoints rebuild it. Keep whatever
    changes during training in the optimiser, so that a run resumes. Under DDP, every process is
    given the batches of all, so a rule needs no communication of its own.
    """

    def optimizer(
        self, layer: MaskedLayer, threshold: MultilevelThreshold
    ) -> torch.optim.Optimizer:
        """The optimiser whose `step` follows each `learn`."""
        ...

    def learn(
        self,
        layer: MaskedLayer,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: torch.optim.Optimizer,
        step: int,
    ) -> Tensor:
        """Update the layer, or leave gradients for `optimizer`. Return each network's loss.

        `layer.weight` is zero under the mask on entry, and must be so after the optimiser's step.
        """
        ...
