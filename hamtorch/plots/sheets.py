"""Patterns laid out as one image, of shape (height, width, channels) and values from 0 to 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# The blue between tiles and at unknown positions, which no grey can be mistaken for.
GUTTER = (0.35, 0.5, 0.7)
_POSITIVE, _NEGATIVE = (0.75, 0.1, 0.1), (0.1, 0.25, 0.75)


def contact_sheet(rows: Sequence[Tensor], levels: Tensor, shape: Sequence[int] | None) -> Tensor:
    """A grid with one row for each of `rows`, which are (count, ...). NaN shows as the gutter."""
    shape = tuple(shape or (rows[0][0].numel(),))
    low, high = float(levels[0]), float(levels[-1])
    tiles = torch.stack([as_pictures(row.cpu().double().reshape(-1, *shape)) for row in rows])
    tiles = ((tiles - low) / (high - low)).float().expand(-1, -1, -1, -1, 3)
    framed = torch.nn.functional.pad(tiles, (0, 0, 1, 1, 1, 1), value=torch.nan)
    sheet = framed.permute(0, 2, 1, 3, 4).flatten(0, 1).flatten(1, 2)
    return enlarge(torch.where(sheet.isnan(), sheet.new_tensor(GUTTER), sheet))


def weight_sheet(weights: Tensor) -> Tensor:
    """A square grid of neurons' `weights` (count, ...): red above zero, blue below, white at it.

    Each has its own scale. A pixel with several channels shows the strongest.
    """
    pictures = as_pictures(weights.cpu().float())
    values = pictures.gather(-1, pictures.abs().argmax(-1, keepdim=True))
    # The root keeps weak connections visible.
    ink = (values.abs() / values.abs().amax((1, 2), keepdim=True)).nan_to_num().sqrt()
    colours = torch.where(values > 0, torch.tensor(_POSITIVE), torch.tensor(_NEGATIVE))
    tiles = 1 + ink * (colours - 1)
    columns = math.ceil(math.sqrt(len(tiles)))
    framed = torch.nn.functional.pad(
        tiles, (0, 0, 1, 1, 1, 1, 0, -len(tiles) % columns), value=0.75
    )
    return enlarge(framed.unflatten(0, (-1, columns)).transpose(1, 2).flatten(0, 1).flatten(1, 2))


def enlarge(image: Tensor, least: int = 600) -> Tensor:
    """Repeat pixels until the longer side is near `least`, so that viewers do not blur them."""
    zoom = max(1, least // max(image.shape[:2]))
    return image.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)


def channel_axis(shape: Sequence[int]) -> int | None:
    """Where a picture of `shape` has its 1 or 3 channels: 2 or 0. None if it has no such axis."""
    return next((axis for axis in (2, 0) if len(shape) == 3 and shape[axis] in (1, 3)), None)


def as_pictures(patterns: Tensor) -> Tensor:
    """Patterns (count, ...) as (count, height, width, channels), folded if they are no pictures."""
    shape = patterns.shape[1:]
    if len(shape) == 2:
        return patterns[..., None]
    if (axis := channel_axis(shape)) is not None:
        return patterns.movedim(axis + 1, -1)
    size = math.prod(shape)
    height = max(side for side in range(1, math.isqrt(size) + 1) if size % side == 0)
    return patterns.reshape(len(patterns), height, size // height, 1)
