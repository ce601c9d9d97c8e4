"""Between the pixels of a picture and the values of a memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hamtorch.io.options import Options
from hamtorch.io.source import PatternFile
from hamtorch.nn.base import Memory
from hamtorch.patterns.frames import HEADINGS
from hamtorch.patterns.levels import Levels
from hamtorch.plots.sheets import as_pictures, channel_axis

# The keys of `Memory.settings` that say how its patterns and targets were read.
PICTURES, TARGET_PICTURES = "pictures", "target_pictures"
_KEPT = ("white", "background", "deep_white")


def reading_settings(patterns: PatternFile, targets: PatternFile | None) -> dict[str, Any]:
    """What a memory keeps of the files that it was made from, so that probes are read alike."""
    styles = {PICTURES: patterns.pictures, TARGET_PICTURES: targets and targets.pictures}
    settings: dict[str, Any] = {
        key: {name: getattr(style, name) for name in _KEPT}
        for key, style in styles.items()
        if style
    }
    return settings | ({HEADINGS: list(patterns.headings)} if patterns.headings else {})


@dataclass(frozen=True)
class PictureScale:
    """The values `low` and `high` that stand for the pixels 0 and `white`."""

    shape: tuple[int, ...]
    low: float
    high: float
    white: int | None = 255
    background: int | None = None
    deep_white: int | None = None
    levels: Levels | None = None

    @classmethod
    def of(cls, memory: Memory) -> "PictureScale":
        """That of the memory's pictures. Values from elsewhere are greys if they look like them."""
        if (kept := _kept(memory, PICTURES)) is not None:
            return cls(memory.shape, 0, kept["white"] or 1, **kept)
        low, high = span_of(memory.patterns if memory.levels is None else memory.levels.values)
        if low >= 0 and 16 <= high <= 255:
            low, high = 0, 255
        elif memory.levels is None and low >= 0 and high <= 1:
            low, high = 0, 1
        return cls(memory.shape, low, high, levels=memory.levels)

    @classmethod
    def of_targets(cls, memory: Memory) -> "PictureScale | None":
        """That of the memory's targets, if they were pictures."""
        kept = _kept(memory, TARGET_PICTURES)
        return None if kept is None else cls(memory.output_shape, 0, kept["white"] or 1, **kept)

    def options(self, base: Options) -> Options:
        """`base`, but so that pictures get the size, channels and depth of the patterns."""
        axis = channel_axis(self.shape)
        sides = tuple(side for at, side in enumerate(self.shape) if at != axis)
        is_deep = (self.white or 0) > 255
        return replace(
            base,
            size=base.size or (sides if len(sides) == 2 else None),
            colour=axis is not None and self.shape[axis] == 3 if len(sides) == 2 else base.colour,
            scale_to=base.white if is_deep and base.white else self.white,
            white=base.white or self.deep_white or (self.white if is_deep else None),
            background=self.background if base.background is None else base.background,
            expected=None,
        )

    def patterns(self, source: PatternFile) -> PatternFile:
        """The pictures in `source`, in the memory's values and order of axes."""
        values = source.values
        if values.ndim == 4 and values[0].numel() == 3 * np.prod(self.shape):
            # Only now is it known that a flat memory holds one value a pixel.
            grey = (values * values.new_tensor([0.299, 0.587, 0.114], dtype=torch.float32)).sum(-1)
            values = grey.round().to(values.dtype)
            source = replace(source.changed(values, "made grey"), layout=tuple(values.shape[1:]))
        if values.ndim == 4 and channel_axis(self.shape) == 0:
            values = values.movedim(-1, 1).contiguous()
        if self.white and (self.low, self.high) != (0, self.white) and not self._on_levels(values):
            share = values.double() / self.white
            values = self.low * (1 - share) + self.high * share
        return replace(source, values=values)

    def pixels(self, values: Tensor, layout: tuple[int, ...] = ()) -> np.ndarray:
        """Patterns as (count, height, width), or with 3 channels; flat ones take the `layout`."""
        flat = len(self.shape) == 1 and layout
        pictures = as_pictures(values.cpu().reshape(-1, *(layout if flat else self.shape)))
        if self.white and (self.low, self.high) != (0, self.white):
            pictures = (pictures.double() - self.low) / (self.high - self.low or 1) * self.white
        return pictures.squeeze(-1).numpy()

    def _on_levels(self, pixels: Tensor) -> bool:
        """Whether the pixels are the levels themselves, as in a map of classes 0, 1, 2."""
        levels = self.levels
        return levels is not None and bool(
            torch.isin(pixels.double(), levels.values.cpu().double()).all()
        )


def span_of(values: Tensor) -> tuple[float, float]:
    """The least and greatest of `values`, NaN apart."""
    array = values.detach().cpu()
    array = array.float() if array.dtype == torch.bfloat16 else array
    return float(np.fmin.reduce(array.numpy(), None)), float(np.fmax.reduce(array.numpy(), None))


def _kept(memory: Memory, key: str) -> dict[str, Any] | None:
    kept = memory.settings.get(key)
    return {name: kept.get(name) for name in _KEPT} if isinstance(kept, dict) else None
