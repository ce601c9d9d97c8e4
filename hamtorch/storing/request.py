"""What `store` hands to a kind of memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from torch import Tensor

from hamtorch.nn.base import Memory
from hamtorch.patterns.levels import Levels
from hamtorch.storing.options import StoreOptions

# Pickles of earlier releases look for this class here.
from hamtorch.support.errors import StorageError as StorageError

if TYPE_CHECKING:
    # It imports Lightning, which takes seconds.
    from hamtorch.storing.job import Stage

M = TypeVar("M", bound=Memory)

# With `has_fallback`, a memory is kept only if it recalls this share. The manual promises it.
REQUIRED_RECALL = 0.95


@dataclass(frozen=True, kw_only=True)
class StoreRequest(Generic[M]):
    """The arguments of `store`, checked, and joined with what a warm start keeps.

    Attributes:
        patterns: (count, *shape), on the training device. Those kept from a start come first.
        levels: Their levels, or None if they are continuous.
        targets: (count, *output_shape), or None.
        options: The limits, and the damage to expect.
        stages: The user's own list of stages, or None.
        seed: Fixes the result.
        start: A memory of the kind that is being built, whose weights may be used; or None. It
            still holds the patterns that are to be forgotten.
        kept: For each of the first patterns, its index in the start.
        forgotten: The start's other patterns, by their index there.
        best_effort: Whether to return a memory that loses patterns.
        has_fallback: Whether another kind will be used if this one recalls too little.
        folder: The run's own folder for TensorBoard logs, or None.
        progress: Whether to draw a bar; if None, only on a terminal.

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> request = ham.StoreRequest(patterns=torch.eye(3), levels=None)
        >>> request.options.noise, request.start
        (0.05, None)
    """

    patterns: Tensor
    levels: Levels | None
    targets: Tensor | None = None
    options: StoreOptions = field(default_factory=StoreOptions)
    stages: "tuple[Stage, ...] | None" = None
    seed: int = 0
    start: M | None = None
    kept: tuple[int, ...] = ()
    forgotten: dict[int, Tensor] = field(default_factory=dict)
    best_effort: bool = False
    has_fallback: bool = False
    folder: Path | None = None
    progress: bool | None = None


def as_stages(stages: object) -> "tuple[Stage, ...]":
    """A checked copy of a user's list of stages."""
    if not (isinstance(stages, Sequence) and stages and all(map(callable, stages))):
        raise ValueError(
            f"stages must be a list of functions (job, network) -> network, got {stages!r}"
        )
    for stage in stages:
        if isinstance(stage, type):
            raise ValueError(f"stages holds the class {stage.__name__}; give {stage.__name__}()")
    return tuple(stages)
