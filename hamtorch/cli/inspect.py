"""`hamtorch inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_overwrite, add_reading, add_seed, read_input
from hamtorch.support.tables import describe, format_share, format_table

# Facts that only some kinds of memory have.
_EXTRA_COUNTS = {
    "input_connections": "  from the probe",
    "readout_connections": "  in the readout",
    "shortlist": "patterns checked in full",
    "reads": "values read for a probe",
}
_SHOWN_NAMES, _NAME_LENGTH = 3, 20
# Each basin radius takes about 160 recalls.
_MOST_RADII = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("memory", help="a memory file")
    parser.add_argument(
        "--attractors",
        action="store_true",
        help=f"also find where random starts end and, for up to {_MOST_RADII:,} patterns, how "
        "much damage each survives",
    )
    parser.add_argument(
        "--patterns",
        metavar="PATH",
        help="the stored patterns, for --attractors on a few-bit memory, whose file lacks them",
    )
    parser.add_argument(
        "--csv", metavar="FOLDER", help="also export its connections and thresholds"
    )
    add_reading(parser, pictures=False)
    add_overwrite(parser)
    add_seed(parser)


def run(args: Namespace) -> Report:
    from hamtorch.export.hardware import hardware_facts

    if args.patterns is not None and not args.attractors:
        raise ValueError("--patterns serves only --attractors")
    memory = ham.load(args.memory)
    facts = facts_of(memory, Path(args.memory)) | hardware_facts(memory)
    facts |= {"names": memory.names, "wiring": _wiring(memory), "exported": []}
    ends = ""
    if args.attractors:
        options: dict[str, Any] = {"repeats": 0} if memory.count > _MOST_RADII else {}
        if args.patterns is not None:
            options["patterns"] = read_input(args.patterns, args, like=memory).values
        found = ham.attractors(memory, seed=args.seed, **options)
        facts["attractors"], ends = found.summary(), f"\n\n{found}"
    if args.csv is not None:
        paths = ham.export_csv(memory, args.csv, overwrite=args.overwrite)
        facts["exported"] = [str(path) for path in paths]
    more = [*_hardware_rows(facts), *_stored_rows(facts)]
    more += [["exported", path] for path in facts["exported"]]
    return Report(facts, facts_table(facts, more) + ends)


def facts_of(memory: ham.Memory, path: Path) -> dict[str, Any]:
    """What is quick to say about the memory saved at `path`."""
    from hamtorch.io.memories import format_version

    levels = memory.levels
    return {
        "file": str(path),
        "format_version": format_version(path),
        "shape": list(memory.shape),
        "output_shape": list(memory.output_shape),
        "autoassociative": memory.autoassociative,
        "size": memory.size,
        "levels": None if levels is None else levels.values.tolist(),
        "count": memory.count or None,
        "connections": memory.connections,
        **memory.facts(),
        "bytes": path.stat().st_size,
    }


def facts_table(facts: dict[str, Any], more: Sequence[Sequence[object]]) -> str:
    """Those facts as a table, with `more` rows after them."""
    levels, outputs = facts["levels"], _sides(facts["output_shape"])
    rows = [
        ["format version", facts["format_version"]],
        ["layer", facts["layer"]],
        ["shape", _sides(facts["shape"])],
        *([] if facts["autoassociative"] else [["shape of a value", outputs]]),
        ["values", "continuous"] if levels is None else [f"{len(levels)} levels", describe(levels)],
        ["patterns", facts["count"] or "not in the file"],
        ["largest fan-in", f"{facts['fan_in']:,}"],
        ["connections", f"{facts['connections']:,}"],
        *([label, f"{facts[key]:,}"] for key, label in _EXTRA_COUNTS.items() if key in facts),
        ["weights", f"{facts['bits']}-bit" if facts["bits"] else "floating-point"],
        ["bytes", f"{facts['bytes']:,}"],
    ]
    return format_table(["file", facts["file"]], [*rows, *more])


def _sides(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "one number"


def _hardware_rows(facts: dict[str, Any]) -> list[list[str]]:
    symmetric, accumulator = facts["symmetric"], facts["accumulator_bits"]
    return [
        ["mean fan-in", f"{facts['mean_fan_in']:,.1f}"],
        ["largest fan-out", f"{facts['fan_out']:,}"],
        ["mean fan-out", f"{facts['mean_fan_out']:,.1f}"],
        *([] if symmetric is None else [["symmetric", "yes" if symmetric else "no"]]),
        ["accumulator", "floating-point" if accumulator is None else f"{accumulator}-bit"],
        ["total bits", f"{facts['total_bits']:,}"],
        *([f"  in {part}", f"{bits:,}"] for part, bits in facts["bits_by_part"].items()),
    ]


def _wiring(memory: ham.Memory) -> dict[str, Any]:
    """The limits that `store` was given, with a mask as the share of connections it allows."""
    settings = memory.settings
    limits = {name: settings[name] for name in ("fan_in", "connections") if settings.get(name)}
    limits |= ham.Wiring.from_settings(settings).settings()
    if "allowed" in limits:
        limits["allowed"] = int(limits["allowed"].count_nonzero()) / limits["allowed"].numel()
    return limits


def _stored_rows(facts: dict[str, Any]) -> list[list[str]]:
    rows = []
    for name, limit in facts["wiring"].items():
        share = name in ("allowed", "weight_noise")
        shown = "yes" if limit is True else format_share(limit) if share else f"{limit:,}"
        rows.append([f"stored with {name}", shown])
    if names := facts["names"]:
        from hamtorch.io.source import printable

        some = [printable(name[:_NAME_LENGTH]) for name in names[:_SHOWN_NAMES]]
        rows.append(["names", ", ".join(some) + (", ..." if names[_SHOWN_NAMES:] else "")])
    return rows
