"""`hamtorch recall`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import hamtorch as ham
from hamtorch.cli.common import Report, add_device, add_overwrite
from hamtorch.support.files import check_writable
from hamtorch.support.tables import describe, format_table

if TYPE_CHECKING:
    from torch import Tensor

_SHEET_COLUMNS = 12


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("memory", help="a memory file")
    parser.add_argument(
        "probes", help="a .npy or text file of probes, an image, or a folder of images"
    )
    parser.add_argument(
        "--out", required=True, help="where to write the results, in the probes' format"
    )
    parser.add_argument("--sheet", help="the before / after picture (default: OUT-sheet.png)")
    parser.add_argument(
        "--known", metavar="FILE", help="a mask that is 1 or white where probes are known"
    )
    parser.add_argument(
        "--round", action="store_true", help="move the probes' values to the nearest level"
    )
    parser.add_argument("--max-steps", type=int, default=50, help="the most updates (default: 50)")
    add_overwrite(parser)
    add_device(parser)


def run(args: Namespace) -> Report:
    from hamtorch.information import classify
    from hamtorch.io.images import write_image
    from hamtorch.io.probes import greys_of, read_probes
    from hamtorch.plots.sheets import contact_sheet
    from hamtorch.support.processes import local_device

    memory, out = ham.load(args.memory), Path(args.out)
    levels = memory.threshold.levels
    source, probes = read_probes(args.probes, memory, rounded=args.round, gaps=bool(args.known))
    known = None if args.known is None else _read_known(args.known, memory)
    sheet = Path(args.sheet or out.resolve().with_name(f"{out.resolve().stem}-sheet.png"))
    outputs = source.outputs(out)
    if sheet.resolve() in [path.resolve() for path in outputs]:
        raise ValueError(f"the sheet and a result would both be {sheet}")
    inputs = [args.memory, args.probes, *filter(None, [args.known])]
    if out.exists() and out.samefile(args.probes):
        raise ValueError(f"{out} is an input, so it cannot be the output")
    for path in [sheet, *(outputs if out.exists() else [out])]:
        check_writable(path, overwrite=args.overwrite, sources=inputs)

    patterns = memory.patterns.flatten(1)
    recalled = memory.to(local_device(args.device)).recall(probes, args.max_steps, known)
    state, steps, converged = (part.cpu() for part in recalled)
    if source.folder:
        out.mkdir(exist_ok=True)
    values = (
        greys_of(levels)[memory.threshold.stairs.indices(state, "states")]
        if source.images
        else state
    )
    source.write(out, values.reshape(source.values.shape))
    before = probes.double() if known is None else probes.double().masked_fill(~known, float("nan"))
    picture = contact_sheet([before[:_SHEET_COLUMNS], state[:_SHEET_COLUMNS]], levels, memory.shape)
    write_image(sheet, 255 * picture.numpy())

    unsettled = (~converged).nonzero()[:, 0].tolist()
    rows: list[list[object]] = [
        ["converged", int(converged.sum())],
        ["mean steps", f"{steps.double().mean():.1f}"],
    ]
    data = {"probes": len(probes), "converged": converged.tolist(), "steps": steps.tolist()}
    if len(patterns):
        found = [
            place if place < len(patterns) else None
            for place in classify(state.to(patterns), patterns).tolist()
        ]
        rows.append(["on a stored pattern", sum(place is not None for place in found)])
        data["patterns"] = found
    if unsettled:
        rows.append(["not converged", describe(unsettled)])
    rows += [["results", out], ["sheet", sheet]]
    return Report(
        data | {"out": str(out), "sheet": str(sheet)},
        format_table(["probes", str(len(probes))], rows),
    )


def _read_known(path: str, memory: ham.AssociativeMemory) -> Tensor:
    from hamtorch.io.probes import read_like

    source = read_like(path, memory)
    values = source.values.double()
    if values.numel() % memory.size or not (
        source.images or set(values.unique().tolist()) <= {0, 1, 255}
    ):
        raise ValueError(f"{path} must be a mask of 0 and 1, shaped as the probes or one pattern")
    return values.reshape(-1, memory.size) > (values.max() / 2 if source.images else 0)
