"""What `store` was asked for, checked and ready for either kind of memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hamtorch.nn.base import Memory
from hamtorch.patterns.damage import Damage
from hamtorch.patterns.levels import Levels
from hamtorch.storing.wiring import Wiring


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
        kept: The indices in `start` of the first patterns. Its others are to be forgotten.
        polish: Whether an unpruned memory that is nearly good is worth some seconds more.
        folder: The run's own folder for TensorBoard logs.
    """

    patterns: Tensor
    levels: Levels | None
    targets: Tensor | None = None
    fan_in: int | None = None
    connections: int | None = None
    wiring: Wiring | None = None
    bits: int | None = None
    noise: float = 0.05
    damage: Damage | None = None
    seed: int = 0
    start: Memory | None = None
    kept: tuple[int, ...] = ()
    best_effort: bool = False
    polish: bool = False
    folder: Path | None = None
    progress: bool | None = None

    @property
    def forgets(self) -> bool:
        """Whether some of `start`'s patterns are to go, so that its weights must not be used."""
        return self.start is not None and len(self.kept) < len(self.start.patterns)
