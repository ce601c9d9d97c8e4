"""The sheets that `store` and `recall` write."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hamtorch.cli.verdicts import Verdicts
from hamtorch.io.images import read_pictures, sheet_bytes
from hamtorch.io.options import Options
from hamtorch.io.scales import PICTURES, PictureScale, span_of
from hamtorch.io.source import PatternFile, printable
from hamtorch.nn.base import Memory
from hamtorch.plots.labelled import MAX_TILES, Tile, labelled_sheet

# A larger picture is subsampled at once, so that a sheet of photographs stays small in memory.
_THUMBNAIL_VALUES = 2**18


def sheet_path(requested: str | None, out: Path, ending: str, results: Sequence[Path]) -> Path:
    """Where the sheet goes: the `requested` path, or beside `out`. It is none of the `results`."""
    named = out if out.stem.strip(".") else out.resolve()
    sheet = Path(requested) if requested else named.with_name(f"{named.stem}-{ending}.png")
    if sheet.suffix.lower() != ".png":
        raise ValueError(f"the sheet is a PNG, so {sheet} must end in .png")
    if sheet.resolve() in [path.resolve() for path in results if path.name == sheet.name]:
        raise ValueError(f"the sheet and a result would both be {sheet}")
    return sheet


def stored_sheet(memory: Memory, original: PatternFile | None, source: PatternFile | None) -> bytes:
    """The `original` patterns, over what the memory recalls from each of those in `source`."""
    patterns = memory.patterns if source is None else source.values
    names = memory.names if source is None else source.names
    count = len(patterns)
    shown = list(range(min(count, MAX_TILES)))
    keys = patterns[shown].reshape(-1, *memory.shape)
    result = memory.recall(keys)
    span = _span(memory, patterns if original is None else original.values)
    originals = (
        [Tile(key, span) for key in keys]
        if original is None
        else _original_tiles(original, shown, span)
    )
    rows = {
        "original": [
            tile._replace(caption=[printable(names[index]) if names else str(index)])
            for index, tile in enumerate(originals)
        ],
        "stored": [
            _output(memory, state, span, ["not recalled"] if pattern < 0 else [], pattern < 0)
            for state, pattern in zip(result.state, result.pattern.tolist(), strict=True)
        ],
    }
    title = f"All {count:,}" if count == len(shown) else f"The first {len(shown)} of {count:,}"
    return sheet_bytes(labelled_sheet(f"{title} patterns, and what the memory recalls", rows))


def recalled_sheet(
    memory: Memory,
    probes: PatternFile,
    known: Tensor | None,
    states: Tensor,
    verdicts: Verdicts,
) -> bytes:
    """The `probes` as given, over their results. If not all fit, the marked ones come first."""
    shown, title = verdicts.selection(MAX_TILES)
    span = _span(memory, states if memory.autoassociative else probes.values)
    rows = {
        "probe": [
            tile._replace(caption=[printable(verdicts[index].probe)])
            for index, tile in zip(shown, _original_tiles(probes, shown, span), strict=True)
        ]
    }
    masks = None if known is None else known.expand_as(probes.values)
    if masks is not None and not torch.equal(masks[shown], ~probes.values[shown].isnan()):
        hidden = [
            probes.values[index].float().masked_fill(~masks[index], torch.nan) for index in shown
        ]
        rows["known"] = [Tile(probe, span) for probe in hidden]
    rows["recalled"] = [
        _output(memory, states[index], span, verdicts[index].caption, bool(verdicts[index].mark))
        for index in shown
    ]
    return sheet_bytes(labelled_sheet(f"{title}, and what each recalled", rows))


def _span(memory: Memory, values: Tensor) -> tuple[float, float]:
    """The values that show as black and white."""
    scale = PictureScale.of(memory) if PICTURES in memory.settings else None
    # Cameras fill only part of 16 bits, so deep pictures are shown over their own range.
    if scale is not None and scale.white and scale.white <= 255:
        return scale.low, scale.high
    return span_of(values if memory.levels is None else memory.levels.values)


def _original_tiles(source: PatternFile, shown: list[int], span: tuple[float, float]) -> list[Tile]:
    """Pictures that reading changed are read again, with their own size and colour."""
    style = source.pictures
    if not (style and style.white and source.changes and len(source.files) == len(source.values)):
        return [Tile(source.values[index], span) for index in shown]
    options = Options(scale_to=255, white=style.deep_white, background=style.background)
    return [Tile(_thumbnail(source.files[index], options), (0, 255)) for index in shown]


def _thumbnail(path: Path, options: Options) -> Tensor:
    picture = read_pictures({path.stem: path}, options).values[0]
    step = int((picture.numel() / _THUMBNAIL_VALUES) ** 0.5) // 2 + 1
    return picture[::step, ::step].clone()


def _output(
    memory: Memory, state: Tensor, span: tuple[float, float], caption: Sequence[str], alert: bool
) -> Tile:
    if memory.targets is not None:
        scale = PictureScale.of_targets(memory)
        span = (scale.low, scale.high) if scale and scale.white else span_of(memory.targets)
    value = [f"{state.item():.8g}"] if state.numel() == 1 else []
    return Tile(state.reshape(state.shape or (1,)), span, [*value, *caption], alert)
