"""Probe files, in the values and shape of the memory that they are for."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hamtorch.io.patterns import PatternFile, holds_images, read_patterns
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.levels import midpoints
from hamtorch.support.files import StrPath


def read_like(path: StrPath, memory: AssociativeMemory, gaps: bool = False) -> PatternFile:
    """Read `path`, with images resized to the memory's shape if it has two dimensions."""
    resizes = holds_images(path) and len(memory.shape) == 2
    return read_patterns(path, memory.shape if resizes else None, gaps)


def read_probes(
    path: StrPath, memory: AssociativeMemory, *, rounded: bool, gaps: bool = False
) -> tuple[PatternFile, Tensor]:
    """The file at `path`, and its probes as rows (count, size).

    Images always move to the nearest levels. Other values do only if `rounded`. With `gaps`, a
    value may be NaN.
    """
    source, levels = read_like(path, memory, gaps), memory.threshold.levels
    if source.values.shape == memory.shape:
        source = replace(source, values=source.values[None])
    given = tuple(source.values.shape[1:])
    if math.prod(given) != memory.size or (
        len(given) == len(memory.shape) and given != memory.shape
    ):
        raise ValueError(f"{path}: the memory takes patterns of shape {memory.shape}, got {given}")
    rows = source.values.flatten(1)
    if source.images and not torch.isin(rows.to(levels), levels).all():
        return source, levels[torch.bucketize(rows.double(), midpoints(greys_of(levels)))]
    return source, memory.threshold.stairs.nearest(rows) if rounded else rows


def greys_of(levels: Tensor) -> Tensor:
    """The grey, 0 to 255, that stands for each level: the level itself, if it looks like one."""
    levels = levels.double()
    low, high = float(levels[0]), float(levels[-1])
    return levels if low >= 0 and 16 <= high <= 255 else (levels - low) / (high - low) * 255
