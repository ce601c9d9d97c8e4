"""`hamtorch store`."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING, Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_devices, add_overwrite, add_seed, count_or_numbers
from hamtorch.cli.inspect import facts_of, facts_table
from hamtorch.support.files import check_writable
from hamtorch.support.processes import on_main
from hamtorch.support.tables import format_share

if TYPE_CHECKING:
    from torch import Tensor

    from hamtorch.io.patterns import PatternFile

# Images with more greys than this are photographs or smoothed drawings, and are binarised.
_DRAWN_GREYS = 16


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("input", help="a .npy or text file of patterns, or a folder of images")
    parser.add_argument("--out", required=True, help="the memory file to write")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--fan-in", type=int, help="the most inputs a neuron may have (default: all)"
    )
    budget.add_argument("--recall", type=float, help="find the least fan-in with this recall")
    parser.add_argument(
        "--noise",
        type=float,
        default=0.05,
        help="share of wrong positions to expect (default: 0.05)",
    )
    parser.add_argument("--bits", type=int, help="8, 4, 2 or 1 bits a weight, for a compact memory")
    parser.add_argument(
        "--levels",
        type=count_or_numbers,
        help="round to this many even levels, or to a list of them "
        "(default: the data's own; 2 for images of over 16 greys)",
    )
    parser.add_argument(
        "--size", type=_image_shape, help="resize images, to such as 32 or 48x32 (width x height)"
    )
    parser.add_argument("--start", metavar="FILE", help="a memory file to add the patterns to")
    parser.add_argument(
        "--best-effort", action="store_true", help="write it even if patterns are lost"
    )
    parser.add_argument("--logdir", help="gets a new folder of TensorBoard logs")
    add_overwrite(parser)
    add_seed(parser)
    add_devices(parser)


def run(args: Namespace) -> Report:
    out = on_main(lambda: check_writable(args.out, overwrite=args.overwrite, sources=[args.input]))
    if args.recall is not None and (args.start or args.best_effort or args.logdir):
        raise ValueError("--recall cannot go with --start, --best-effort or --logdir")
    from hamtorch.io.patterns import holds_images, read_patterns
    from hamtorch.io.probes import read_probes
    from hamtorch.support.processes import local_device

    if args.size and not holds_images(args.input):
        raise ValueError(f"--size resizes images, and {args.input} is not a folder of them")
    start = None if args.start is None else ham.load(args.start)
    if start is None:
        patterns, levels = _with_levels(read_patterns(args.input, args.size), args.levels)
    elif args.size or args.levels:
        raise ValueError("--start fixes the size and the levels, so leave out --size and --levels")
    else:
        patterns, levels = read_probes(args.input, start, rounded=False)[1], None

    patterns = patterns.to(local_device(args.device))
    options: dict[str, Any] = {
        "noise": args.noise,
        "seed": args.seed,
        "bits": args.bits,
        "levels": levels,
        "progress": True,
    }
    if args.recall is None:
        memory = ham.store(
            patterns,
            args.fan_in,
            start=start,
            best_effort=args.best_effort,
            logdir=args.logdir,
            **options,
        )
    else:
        memory = ham.smallest_fan_in(patterns, args.recall, **options).memory
    on_main(ham.save, memory, out)

    flips = round(args.noise * memory.size)
    clean, noisy = (
        ham.measure_recall(memory, flips=each, probes=500, seed=args.seed + 1)
        for each in (0, flips)
    )
    distinct = len(memory.pattern_indices.unique(dim=0))
    facts = facts_of(memory, out) | {"count": len(memory.pattern_indices), "distinct": distinct}
    measured = [
        ["distinct patterns", str(distinct)],
        ["clean recall", format_share(clean.mean)],
        [f"recall from {flips} flips", format_share(*noisy)],
    ]
    data = facts | {
        "clean_recall": clean.mean,
        "flips": flips,
        "recall": noisy.mean,
        "interval": noisy.interval,
    }
    return Report(data, facts_table(facts, measured))


def _with_levels(
    source: PatternFile, wanted: int | list[float] | None
) -> tuple[Tensor, Tensor | None]:
    """The patterns, rounded if that was asked for or they are photographs, and their levels."""
    from hamtorch.patterns.levels import Levels

    if wanted is None and source.images and len(source.values.unique()) > _DRAWN_GREYS:
        wanted = 2
    if wanted is None:
        return source.values, None
    grid = Levels.of(source.values, wanted)
    return grid.nearest(source.values), grid.values


def _image_shape(text: str) -> tuple[int, int]:
    sides = text.lower().replace("×", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise ArgumentTypeError(f"expected a size such as 32 or 48x32, got {text!r}")
    return int(sides[-1]), int(sides[0])
