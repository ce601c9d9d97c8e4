"""Patterns laid out as one image, of shape (height, width, channels) and values from 0 to 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_GUTTER = (0.35, 0.5, 0.7)


def contact_sheet(rows: Sequence[Tensor], levels: Tensor, shape: Sequence[int] | None) -> Tensor:
    """A grid with one row for each of `rows`, which are (count, ...). NaN shows as the gutter."""
    height, width, channels = _picture_shape(rows[0][0].numel(), tuple(shape or ()))
    low, high = float(levels[0]), float(levels[-1])
    tiles = torch.stack([row.double().reshape(-1, height, width, channels) for row in rows])
    tiles = ((tiles - low) / (high - low)).float().expand(-1, -1, -1, -1, 3)
    framed = torch.nn.functional.pad(tiles, (0, 0, 1, 1, 1, 1), value=torch.nan)
    sheet = framed.permute(0, 2, 1, 3, 4).flatten(0, 1).flatten(1, 2)
    return enlarge(torch.where(sheet.isnan(), torch.tensor(_GUTTER), sheet))


def enlarge(image: Tensor, least: int = 600) -> Tensor:
    """Repeat pixels until the longer side is near `least`, so that viewers do not blur them."""
    times = max(1, least // max(image.shape[:2]))
    return image.repeat_interleave(times, 0).repeat_interleave(times, 1)


def _picture_shape(size: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 2:
        return (*shape, 1)
    if len(shape) == 3 and shape[-1] in (1, 3):
        return shape
    height = max(side for side in range(1, math.isqrt(size) + 1) if size % side == 0)
    return height, size // height, 1
