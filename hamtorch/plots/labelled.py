"""Sheets of patterns with titles and captions, as the commands write them."""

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

MOST_SHOWN = 40
_WIDTH, _MARGIN, _GAP, _LINE = 1100, 76, 8, 17
_PAPER, _INK, _ALERT = (238, 240, 244), (30, 30, 30), (200, 30, 30)


class Tile(NamedTuple):
    """One pattern, the values that show as black and white, and up to two lines below it."""

    pattern: Tensor
    span: tuple[float, float]
    caption: Sequence[str] = ()
    alert: bool = False


def labelled_sheet(title: str, rows: Mapping[str, Sequence[Tile]]) -> Image.Image:
    """Each of `rows` under the last, so that their tiles pair up, in as many bands as it takes."""
    count = len(next(iter(rows.values())))
    shapes = [as_pictures(tiles[0].pattern[None]).shape[1:3] for tiles in rows.values()]
    across = min(count, 5 if max(map(max, shapes)) > 128 else 10)
    side = min(200, (_WIDTH - _MARGIN) // across - _GAP)
    pictures = [[_picture(tile, side) for tile in tiles] for tiles in rows.values()]
    heights = [max(_LINE, *(picture.height for picture in row)) for row in pictures]
    captions = [max(len(tile.caption) for tile in tiles) * _LINE for tiles in rows.values()]
    band = sum(heights) + sum(captions) + _GAP * (len(rows) + 2)
    width = max(_MARGIN + across * (side + _GAP), round(_font(15).getlength(title)) + 2 * _GAP)
    sheet = Image.new("RGB", (width, 2 * _LINE + band * math.ceil(count / across)), _PAPER)
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, _INK, _font(15))
    for first in range(0, count, across):
        top = 2 * _LINE + first // across * band + _GAP
        draw.line([(0, top - _GAP // 2), (width, top - _GAP // 2)], (200, 204, 212))
        for index, (label, tiles) in enumerate(rows.items()):
            draw.text((_GAP, top + heights[index] // 2), label, _INK, _font(13), anchor="lm")
            for column in range(first, min(first + across, count)):
                tile, picture = tiles[column], pictures[index][column]
                left, ink = (
                    _MARGIN + (column - first) * (side + _GAP),
                    _ALERT if tile.alert else _INK,
                )
                sheet.paste(picture, (left, top))
                frame = (left - 1, top - 1, left + picture.width, top + picture.height)
                draw.rectangle(frame, outline=_ALERT if tile.alert else (150, 156, 168))
                for line, text in enumerate(tile.caption):
                    place = (left, top + heights[index] + 2 + line * _LINE)
                    draw.text(place, _shortened(text, side), ink, _font(12))
            top += heights[index] + captions[index] + _GAP
    return sheet


def _picture(tile: Tile, side: int) -> Image.Image:
    """The tile's pattern, at most `side` pixels each way. NaN shows as blue."""
    (low, high), values = tile.span, as_pictures(tile.pattern.cpu()[None])[0].float()
    shades = ((values - low) / (high - low or 1)).clamp(0, 1).expand(-1, -1, 3)
    shades = torch.where(shades.isnan(), shades.new_tensor(GUTTER), shades)
    image = Image.fromarray((255 * shades).round().byte().numpy())
    times = side / max(image.size)
    # Whole multiples keep every position the same size.
    times = math.floor(times) if times >= 3 else times
    size = (max(1, round(image.width * times)), max(1, round(image.height * times)))
    return image.resize(size, Image.Resampling.NEAREST if times >= 1 else Image.Resampling.BOX)


def _shortened(text: str, width: int) -> str:
    """`text` without its middle, if that is what it takes to fit `width` pixels."""
    shown, keep = text[:200], min(len(text), 60) // 2
    while _font(12).getlength(shown) > width and keep > 1:
        keep -= 1
        shown = f"{text[:keep]}…{text[-keep:]}"
    return shown


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents, and no script but Latin.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
