"""What `store` was asked for, checked and ready for either kind of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hamtorch.nn.base import Memory
from hamtorch.patterns.levels import Levels


class StorageError(ValueError):
    """Some patterns could not be made fixed points. `patterns` holds their indices."""

    def __init__(self, message: str, patterns: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.patterns = tuple(patterns)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `store`.

    Attributes:
        patterns: (count, *shape), on the training device, with those kept from `start`.
        levels: Their levels, or None if they are continuous.
        targets: (count, *output_shape), or None.
        start: The memory whose weights give a warm start.
        folder: The run's own folder for TensorBoard logs.
    """

    patterns: Tensor
    levels: Levels | None
    targets: Tensor | None = None
    fan_in: int | None = None
    connections: int | None = None
    wiring: Any = None
    bits: int | None = None
    noise: float = 0.05
    damage: Callable[[Tensor, torch.Generator], Tensor] | None = None
    seed: int = 0
    start: Memory | None = None
    best_effort: bool = False
    folder: Path | None = None
    progress: bool | None = None
