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

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> patterns = torch.tensor([[1.0, -1.0, 1.0]])
        >>> batch = ham.training.Batch(patterns, patterns, ham.MultilevelThreshold().stairs)
        >>> batch.levels.values.tolist()
        [-1.0, 1.0]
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

    Example:
        >>> import dataclasses, lightning, torch
        >>> import hamtorch as ham
        >>> @dataclasses.dataclass(frozen=True)
        ... class HingeRule(ham.training.Rule):
        ...     rate: float = 0.5
        ...
        ...     def optimizer(self, layer, threshold):
        ...         return torch.optim.SGD(layer.parameters(), lr=self.rate)
        ...
        ...     def learn(self, layer, threshold, batch, optimizer, step):
        ...         loss = (1 - batch.targets * layer(batch.probes)).relu().sum()
        ...         loss.backward()
        ...         return loss.detach()
        >>> patterns = [[1, 1, -1, -1]]
        >>> module = ham.training.MemoryModule(ham.HebbianLayer(4), rule=HingeRule())
        >>> trainer = lightning.Trainer(max_epochs=3, barebones=True)
        >>> trainer.fit(module, ham.training.PatternData(patterns))
        >>> module(torch.tensor(patterns)).tolist() == patterns
        True
    """

    loss_tag: ClassVar[str] = "loss"

    def optimizer(self, layer: Any, threshold: MultilevelThreshold) -> torch.optim.Optimizer:
        """Make the optimiser, at the start of a fit.

        Args:
            layer: The layer to train.
            threshold: Its neurons.

        Returns:
            The optimiser whose `step` follows each `learn`.

        Raises:
            ValueError: If the rule cannot train this layer or threshold.
        """
        ...

    def learn(
        self,
        layer: Any,
        threshold: MultilevelThreshold,
        batch: Batch,
        optimizer: Any,
        step: int,
    ) -> Tensor:
        """Update the layer in place, or leave gradients for `optimizer`.

        Args:
            layer: The layer to train.
            threshold: Its neurons.
            batch: The examples of this step.
            optimizer: The optimiser that the method `optimizer` returned.
            step: The number of steps before this one.

        Returns:
            Each network's loss.

        Shape:
            Output: (), or (networks,) for an ensemble.
        """
        ...
