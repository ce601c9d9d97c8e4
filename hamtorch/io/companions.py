"""Files that go with patterns or probes: masks, targets, allowed connections and signs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from torch import Tensor

from hamtorch.io.folders import list_files
from hamtorch.io.images import picture_suffixes
from hamtorch.io.options import Options, ReadError
from hamtorch.io.patterns import picture_size, read_with
from hamtorch.io.source import PatternFile
from hamtorch.plots.sheets import channel_axis


def read_mask(path: Path, probes: PatternFile, headings: tuple[str, ...] | None) -> PatternFile:
    """Boolean masks (count, *shape), true where `path` is 1 or white. One serves all channels.

    Its columns go by the probes' headings or the memory's `headings`, or else as the probes' did.
    """
    shape = tuple(probes.values.shape[1:])
    axis = channel_axis(shape)
    plane = tuple(side for at, side in enumerate(shape) if at != axis)
    with _without_options():
        if list_files(path).pictures:
            size = (plane[0], plane[1]) if len(plane) == 2 else None
            source = read_with(path, Options(size=size, colour=False, expected=plane))
        else:
            try:
                source = read_with(
                    path, Options(expected=shape, headings=probes.headings or headings)
                )
            except ValueError:
                if axis is None:
                    raise
                source = read_with(path, Options(expected=plane))
    if probes.order and not source.headings:
        source = replace(source, values=source.values.flatten(1)[:, probes.order].view(-1, *shape))
    masks = _white_parts(source.values, path) if source.pictures else _ones(source.values, path)
    if axis is not None and masks.shape[1:] == plane:
        masks = masks.unsqueeze(axis + 1).expand(-1, *shape)
    return replace(source, values=masks)


def read_targets(path: Path, keys: PatternFile, size: int | str | None = None) -> PatternFile:
    """One target for each of the `keys`: a label, a pattern, or a picture of `size`."""
    count = len(keys.values)
    with _without_options():
        source = read_with(path, Options(count=count, size=picture_size(size))).checked_distinct()
    source = replace(source, hints=())
    if len(source.values) != count:
        headed = source.text and len(source.values) == count + 1 and not source.values[0].any()
        hint = "; if its first 0 is pandas' heading, save it with header=False" if headed else ""
        raise ValueError(f"{path} has {len(source.values):,} targets, for {count:,} patterns{hint}")
    # Targets of the keys' own kind may well be those patterns in another order, as in a sequence.
    alike = source.values.shape == keys.values.shape
    return source if alike else _matched(source, keys, path)


def _matched(targets: PatternFile, keys: PatternFile, path: Path) -> PatternFile:
    """`targets` in the order of the `keys` whose names they bear, if they bear any."""
    if keys.names is None or targets.names is None:
        return targets
    key_names, target_names = _plain(keys.names), _plain(targets.names)
    if not set(key_names) & set(target_names):
        key_names, target_names = (
            [name.rpartition("/")[2] for name in names] for names in (key_names, target_names)
        )
    indices = {name: index for index, name in enumerate(target_names)}
    if (
        key_names == target_names
        or len(indices) < len(target_names)
        or not indices.keys() & set(key_names)
    ):
        return targets
    for name, plain in zip(keys.names, key_names, strict=True):
        if plain not in indices:
            raise ValueError(f"{path} names other patterns, but has no target for {name!r}")
    order = [indices[name] for name in key_names]
    changes = (*targets.changes, "put in the order of the patterns' names")
    names = tuple(targets.names[index] for index in order)
    return replace(
        targets, values=targets.values[order], names=names, changes=changes, origins=None
    )


def _plain(names: tuple[str, ...]) -> list[str]:
    """Names as a folder of pictures gives them: with forward slashes, and no suffix."""
    paths = (PurePosixPath(name.replace("\\", "/")) for name in names)
    return [
        str(path.with_suffix("") if path.suffix.lower() in picture_suffixes() else path)
        for path in paths
    ]


def read_allowed(path: Path, outputs: int, inputs: int) -> PatternFile:
    """The boolean matrix (outputs, inputs) of the connections that may exist."""
    with _without_options():
        source = read_with(path, Options(expected=(inputs,), count=outputs, colour=False))
    if source.values.numel() != math.prod((outputs, inputs)):
        raise ValueError(f"{path} must have {outputs:,} rows of {inputs:,}, one for each neuron")
    return replace(source, values=_ones(source.values, path))


def read_signs(path: Path, shape: tuple[int, ...], headings: Sequence[str] | None) -> Tensor:
    """One pattern of this `shape`, flat, whose columns go by `headings` if it has any."""
    names = None if headings is None else tuple(headings)
    with _without_options():
        signs = read_with(path, Options(expected=shape, count=1, headings=names)).values.flatten()
    if len(signs) != math.prod(shape) or not signs.equal(signs.sign()):
        raise ValueError(f"{path} must hold {math.prod(shape):,} signs, each 1, -1 or 0")
    return signs


@contextmanager
def _without_options() -> Iterator[None]:
    """A command's reading options are for its main input, so they cannot settle these cases."""
    try:
        yield
    except ReadError as error:
        if not error.remedy:
            raise
        raise ValueError(f"{error.reason}; mend it, or save its values alone as .npy") from None


def _ones(values: Tensor, path: Path) -> Tensor:
    ones = values != 0
    if not any((values[ones].double() == one).all() for one in (1, 255)):
        raise ValueError(f"{path} must be a mask of 0 and 1, but it has other values")
    return ones


def _white_parts(pixels: Tensor, path: Path) -> Tensor:
    shades = pixels.float() / pixels.max().clamp_min(1)
    if ((shades - 0.5).abs() < 0.25).float().mean() > 1 / 3:
        raise ValueError(f"{path} must be a black and white mask, but much of it is grey")
    return shades > 0.5
