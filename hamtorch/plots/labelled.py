"""Sheets of patterns with titles and captions, for the commands and for TensorBoard."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from hamtorch.plots.sheets import GUTTER, as_pictures

# The patterns on a command's sheet: four bands of ten.
MAX_TILES = 40
# The layout, in pixels.
_WIDTH = 1100
_MARGIN = 76
_GAP = 8
_LINE = 17
_BACKGROUND = (238, 240, 244)
_TEXT = (30, 30, 30)
_ALERT = (200, 30, 30)


class Tile(NamedTuple):
    """One picture on a sheet.

    Attributes:
        pattern: Its values.
        span: The values that show as black and white.
        caption: Up to two lines below it.
        alert: Whether its frame and caption are red.
        errors: The positions to tint red, as booleans in the pattern's shape; or None.
    """

    pattern: Tensor
    span: tuple[float, float]
    caption: Sequence[str] = ()
    alert: bool = False
    errors: Tensor | None = None


def labelled_sheet(title: str, rows: Mapping[str, Sequence[Tile]]) -> Image.Image:
    """Each of `rows` under the last, so that their tiles pair up, in as many bands as it takes."""
    count = len(next(iter(rows.values())))
    shapes = [as_pictures(tiles[0].pattern[None]).shape[1:3] for tiles in rows.values()]
    columns = min(count, 5 if max(map(max, shapes)) > 128 else 10)
    side = min(200, (_WIDTH - _MARGIN) // columns - _GAP)
    pictures = [[_picture(tile, side) for tile in tiles] for tiles in rows.values()]
    heights = [max(_LINE, *(picture.height for picture in row)) for row in pictures]
    caption_heights = [max(len(tile.caption) for tile in tiles) * _LINE for tiles in rows.values()]
    band_height = sum(heights) + sum(caption_heights) + _GAP * (len(rows) + 2)
    width = max(_MARGIN + columns * (side + _GAP), round(_font(15).getlength(title)) + 2 * _GAP)
    sheet = Image.new(
        "RGB", (width, 2 * _LINE + band_height * math.ceil(count / columns)), _BACKGROUND
    )
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, _TEXT, _font(15))
    for first in range(0, count, columns):
        top = 2 * _LINE + first // columns * band_height + _GAP
        draw.line([(0, top - _GAP // 2), (width, top - _GAP // 2)], (200, 204, 212))
        for index, (label, tiles) in enumerate(rows.items()):
            draw.text((_GAP, top + heights[index] // 2), label, _TEXT, _font(13), anchor="lm")
            for column in range(first, min(first + columns, count)):
                tile, picture = tiles[column], pictures[index][column]
                left = _MARGIN + (column - first) * (side + _GAP)
                colour = _ALERT if tile.alert else _TEXT
                sheet.paste(picture, (left, top))
                frame = (left - 1, top - 1, left + picture.width, top + picture.height)
                draw.rectangle(frame, outline=_ALERT if tile.alert else (150, 156, 168))
                for line, text in enumerate(tile.caption):
                    corner = (left, top + heights[index] + 2 + line * _LINE)
                    draw.text(corner, _shortened(text, side), colour, _font(12))
            top += heights[index] + caption_heights[index] + _GAP
    return sheet


def _picture(tile: Tile, side: int) -> Image.Image:
    """The tile's pattern, at most `side` pixels each way. NaN shows as blue."""
    low, high = tile.span
    values = as_pictures(tile.pattern.cpu()[None])[0].float()
    shades = ((values - low) / (high - low or 1)).clamp(0, 1).expand(-1, -1, 3)
    shades = torch.where(shades.isnan(), shades.new_tensor(GUTTER), shades)
    if tile.errors is not None:
        # A tint leaves the wrong value readable, as light or dark red.
        wrong = as_pictures(tile.errors.cpu()[None])[0].any(-1, keepdim=True)
        shades = torch.where(wrong, shades.lerp(shades.new_tensor([1, 0, 0]), 0.65), shades)
    image = Image.fromarray((255 * shades).round().byte().numpy())
    zoom = side / max(image.size)
    # Integer multiples keep every position the same size.
    zoom = math.floor(zoom) if zoom >= 3 else zoom
    size = (max(1, round(image.width * zoom)), max(1, round(image.height * zoom)))
    return image.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)


def _shortened(text: str, width: int) -> str:
    """`text` without its middle, if that is what it takes to fit `width` pixels."""
    shown = text[:200]
    keep = min(len(text), 60) // 2
    while _font(12).getlength(shown) > width and keep > 1:
        keep -= 1
        shown = f"{text[:keep]}…{text[-keep:]}"
    return shown


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents, and no script but Latin.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
