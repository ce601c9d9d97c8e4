"""When a probe counts as recalled. Each measure takes (*, size) and gives a boolean (*,)."""

from torch import Tensor

from hamtorch.maths.staircase import soft_staircase, staircase
from hamtorch.patterns.levels import Levels


def exact(states: Tensor, targets: Tensor) -> Tensor:
    """Whether every position is right. On the end of iterated recall, this is `settled`."""
    return (states == targets).all(-1)


def one_step(field: Tensor, targets: Tensor, levels: Levels) -> Tensor:
    """Whether every neuron is right after one synchronous update."""
    return exact(staircase(field, levels), targets)


def tolerance(field: Tensor, targets: Tensor, levels: Levels) -> Tensor:
    """Whether every soft output is within 5% of a step of its target: 0.1, for ±1 (thesis 3.2)."""
    miss = (soft_staircase(field, levels) - targets).abs().amax(-1)
    return miss <= 0.05 * levels.values.diff().min()
