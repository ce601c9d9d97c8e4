"""`hamtorch recall`."""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import hamtorch as ham
from hamtorch.cli.common import Report, add_device, add_overwrite, add_reading, add_seed, read_input
from hamtorch.support.files import check_all_writable, write_files
from hamtorch.support.tables import format_table

if TYPE_CHECKING:
    from torch import Tensor

    from hamtorch.cli.verdicts import Verdicts
    from hamtorch.io.results import Results
    from hamtorch.io.source import PatternFile

# The most probes that the text lists. `--json` has them all.
_MAX_LISTED = 1000


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("memory", help="a memory file")
    add("probes", nargs="+", help="a file of probes; or a folder or files, with one in each")
    add("--out", required=True, help="where to write the results; its suffix sets their format")
    add("--sheet", help="the before / after picture (default: OUT-sheet.png)")
    add("--known", metavar="FILE", help="a mask that is 1 or white where probes are known")
    add("--gaps", action="store_true", help="take blank cells, NaN and ? as unknown")
    add("--round", action="store_true", help="move the probes' values to the nearest level")
    add("--max-distance", type=float, help="mark results from farther than this as doubtful")
    add(
        "--widen",
        action=BooleanOptionalAction,
        help="search past the pruned hidden neurons, which a chip cannot (default: as saved)",
    )
    add("--max-steps", type=int, default=50, help="the most updates (default: 50)")
    add("--asynchronous", action="store_true", help="update one neuron at a time")
    add("--temperature", type=float, default=0, help="the noise in each update (default: 0)")
    add_reading(parser, pictures=False)
    add_overwrite(parser)
    add_seed(parser)
    add_device(parser)


def run(args: Namespace) -> Report:
    from hamtorch.cli.pictures import recalled_sheet
    from hamtorch.cli.verdicts import MARKS, Verdicts
    from hamtorch.io.results import Results
    from hamtorch.nn.base import widen_option
    from hamtorch.support.checks import check_integer, check_number
    from hamtorch.support.processes import local_device
    from hamtorch.support.seeds import seeded

    if args.max_distance is not None:
        check_number("max_distance", args.max_distance, 0, 1)
    memory = ham.load(args.memory)
    source = read_input(args.probes, args, like=memory, gaps=args.gaps or bool(args.known))
    probes = _rounded(source, memory, args.round)
    known = _known(source, memory, args)
    results = Results(Path(args.out), source, memory)
    sheet = _checked_outputs(results, args)

    result = memory.to(local_device(args.device)).recall(
        probes,
        args.max_steps,
        known,
        asynchronous=args.asynchronous,
        temperature=args.temperature,
        generator=seeded(check_integer("seed", args.seed), "recall"),
        **widen_option(memory, args.widen),
    )
    verdicts = Verdicts(memory, result, source.names, args.max_distance)
    states = result.state.cpu()
    memory = memory.cpu()
    contents = results.contents(states)
    contents[sheet] = recalled_sheet(memory, source, known, states, verdicts)
    _write(contents, results)

    if args.json:
        data = {
            "input": source.facts(),
            "probes": len(probes),
            "converged": result.converged.tolist(),
            "steps": result.steps.tolist(),
            "marks": verdicts.mark_list(),
            "out": args.out,
            "sheet": str(sheet),
        }
        return Report(data | verdicts.answer_lists() if memory.count else data, "")

    totals: list[list[object]] = [
        ["converged", int(result.converged.sum())],
        ["mean steps", f"{result.steps.cpu().double().mean():.1f}"],
    ]
    if memory.count:
        totals.append(["on a stored pattern", (verdicts.patterns >= 0).sum()])
    for index, mark in enumerate(MARKS):
        if mark and (marked := (verdicts.marks == index).sum()):
            totals.append([mark, marked])
    totals += [["results", args.out], ["sheet", sheet]]
    tables = [_listing(verdicts, states), format_table(["probes", str(len(probes))], totals)]
    return Report({}, "\n\n".join([source.summary(), *tables]))


def _rounded(source: PatternFile, memory: ham.Memory, asked: bool) -> Tensor:
    """Pictures always move to the nearest levels, and other probes if that was `asked`."""
    from hamtorch.io.source import nearest_levels

    if memory.levels is None or not (asked or source.pictures):
        return source.values
    return nearest_levels(source.values, memory.levels)


def _known(source: PatternFile, memory: ham.Memory, args: Namespace) -> Tensor | None:
    """Where the probes are known, (1 or count, *shape); None if everywhere."""
    from hamtorch.io.companions import read_mask
    from hamtorch.patterns.frames import HEADINGS

    gaps = source.values.isnan() if source.values.is_floating_point() else None
    gaps = gaps if gaps is not None and gaps.any() else None
    if args.known is None:
        return None if gaps is None else ~gaps
    headings = None if args.by_position else memory.settings.get(HEADINGS)
    known = read_mask(Path(args.known), source, headings).values
    if len(known) not in (1, len(source.values)):
        raise ValueError(
            f"{args.known} has {len(known):,} masks, but it needs one for all the probes, "
            f"or one for each of {len(source.values):,}"
        )
    if gaps is not None and not args.gaps and (gaps & known).any():
        probe = source.name_of(int((gaps & known).nonzero()[0, 0]))
        raise ValueError(
            f"{probe} is blank or NaN where {args.known} says it is known; "
            "gaps=True takes those as unknown too"
        )
    return known if gaps is None else known & ~gaps


def _checked_outputs(results: Results, args: Namespace) -> Path:
    """The path of the sheet, once it is certain that it and the results can be written."""
    from hamtorch.cli.pictures import sheet_path

    out = results.out
    paths = results.paths()
    sheet = sheet_path(args.sheet, out, "sheet", [out, *paths])
    if out.exists() and any(map(out.samefile, args.probes)):
        raise ValueError(f"{out} is an input, so it cannot be the output")
    if results.in_folder and out.is_file():
        raise ValueError(f"the results are a folder of pictures, and {out} is a file")
    masks = [] if args.known is None else [Path(args.known), *Path(args.known).glob("**/*")]
    new_folder = results.in_folder and not out.exists()
    # What goes into a folder that does not exist yet can replace nothing.
    paths = [out] if new_folder else [path for path in paths if path == out or path.parent.exists()]
    if not (new_folder and sheet.parent == out):
        paths.append(sheet)
    inputs = [args.memory, *results.probes.files, *masks]
    check_all_writable(paths, overwrite=args.overwrite, sources=inputs)
    return sheet


def _write(contents: dict[Path, bytes], results: Results) -> None:
    parents = {folder for path in contents for folder in path.parents} if results.in_folder else ()
    folders = sorted(folder for folder in parents if not folder.exists())
    try:
        for folder in folders:
            folder.mkdir()
        write_files(contents)
    except BaseException:
        for folder in reversed(folders):
            with suppress(OSError):
                folder.rmdir()
        raise


def _listing(verdicts: Verdicts, states: Tensor) -> str:
    from hamtorch.io.source import printable

    shown, title = verdicts.selection(_MAX_LISTED)
    header = ["probe", "pattern", "distance", ""]
    rows = [
        [
            printable(verdict.probe),
            verdict.reached,
            "-" if verdict.distance is None else f"{verdict.distance:.3f}",
            verdict.mark or "",
        ]
        for verdict in map(verdicts.__getitem__, shown)
    ]
    if states[0].numel() == 1:
        header.insert(2, "value")
        for row, value in zip(rows, states.flatten()[shown].tolist(), strict=True):
            row.insert(2, f"{value:.8g}")
    table = format_table(header, rows)
    return table if len(shown) == len(verdicts) else f"{table}\n{title}; --json lists them all"
