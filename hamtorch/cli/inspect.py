"""`hamtorch inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_overwrite, add_reading, add_seed, read_input
from hamtorch.support.tables import describe, format_share, format_table

# The facts that `facts_table` has rows of its own for. Any others are shown by their keys.
_COMMON_FACTS = {
    "file",
    "format_version",
    "layer",
    "shape",
    "output_shape",
    "autoassociative",
    "size",
    "levels",
    "count",
    "fan_in",
    "connections",
    "bits",
    "bytes",
}
# Other facts whose keys do not explain themselves.
_LABELS = {
    "input_connections": "  from the probe",
    "readout_connections": "  in the readout",
    "shortlist": "patterns checked in full",
    "reads": "values read for a probe",
    "rule": "recalls by",
}
# A row of the table has room for about this many names, of this many characters.
_SHOWN_NAMES = 3
_NAME_LENGTH = 20
# Each basin radius takes about 160 recalls.
_MAX_RADII = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("memory", help="a memory file")
    parser.add_argument(
        "--attractors",
        action="store_true",
        help=f"also find where random starts end and, for up to {_MAX_RADII:,} patterns, how "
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
    if args.patterns is not None and not args.attractors:
        raise ValueError("--patterns serves only --attractors")
    memory = ham.load(args.memory)
    facts = facts_of(memory, Path(args.memory))
    hardware = _hardware_facts(memory)
    limits = _limits(memory)
    data: dict[str, Any] = facts | hardware
    data |= {"names": memory.names, "wiring": limits, "exported": []}

    attractors_text = ""
    if args.attractors:
        options: dict[str, Any] = {"repeats": 0} if memory.count > _MAX_RADII else {}
        if args.patterns is not None:
            options["patterns"] = read_input([args.patterns], args, like=memory).values
        attractors = ham.attractors(memory, seed=args.seed, **options)
        data["attractors"] = attractors.summary()
        attractors_text = f"\n\n{attractors}"
    if args.csv is not None:
        paths = ham.export_csv(memory, args.csv, overwrite=args.overwrite)
        data["exported"] = [str(path) for path in paths]

    rows = _hardware_rows(hardware) if hardware else []
    rows += _limit_rows(limits)
    if memory.names:
        rows.append(["names", _format_names(memory.names)])
    rows += [["exported", path] for path in data["exported"]]
    return Report(data, facts_table(facts, rows) + attractors_text)


def facts_of(memory: ham.Memory, path: Path) -> dict[str, Any]:
    """What is quick to say about the memory saved at `path`, with all of `memory.facts()`."""
    from hamtorch.io.archive import format_version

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
    """The result of `facts_of` as a table, with `more` rows after it."""
    rows: list[Sequence[object]] = [["format version", facts["format_version"]]]
    if "layer" in facts:
        rows.append(["layer", facts["layer"]])
    rows.append(["shape", _format_shape(facts["shape"])])
    if not facts["autoassociative"]:
        rows.append(["shape of a value", _format_shape(facts["output_shape"])])
    if facts["levels"] is None:
        rows.append(["values", "continuous"])
    else:
        rows.append([f"{len(facts['levels'])} levels", describe(facts["levels"])])
    rows.append(["patterns", facts["count"] or "not in the file"])
    if "fan_in" in facts:
        rows.append(["largest fan-in", _format_value(facts["fan_in"])])
    rows.append(["connections", _format_value(facts["connections"])])
    for key, value in facts.items():
        if key not in _COMMON_FACTS:
            rows.append([_LABELS.get(key, key.replace("_", " ")), _format_value(value)])
    if "bits" in facts:
        rows.append(["weights", _format_bits(facts["bits"] or None)])
    rows.append(["bytes", _format_value(facts["bytes"])])
    return format_table(["file", facts["file"]], [*rows, *more])


def _hardware_facts(memory: ham.Memory) -> dict[str, Any]:
    """The sizes of the memory's circuit; none, if its kind gives none."""
    from hamtorch.circuits.circuit import UnsupportedFormatError
    from hamtorch.export.hardware import hardware_facts

    try:
        return hardware_facts(memory)
    except UnsupportedFormatError:
        return {}


def _hardware_rows(hardware: dict[str, Any]) -> list[list[str]]:
    rows = [
        ["mean fan-in", f"{hardware['mean_fan_in']:,.1f}"],
        ["largest fan-out", _format_value(hardware["fan_out"])],
        ["mean fan-out", f"{hardware['mean_fan_out']:,.1f}"],
    ]
    if hardware["symmetric"] is not None:
        rows.append(["symmetric", _format_value(hardware["symmetric"])])
    rows.append(["accumulator", _format_bits(hardware["accumulator_bits"])])
    rows.append(["total bits", _format_value(hardware["total_bits"])])
    for part, bits in hardware["bits_by_part"].items():
        rows.append([f"  in {part}", _format_value(bits)])
    return rows


def _limits(memory: ham.Memory) -> dict[str, Any]:
    """The limits that `store` was given, with a mask as its share, and signs as their counts."""
    from hamtorch.storing.options import StoreOptions

    options = StoreOptions.limits_of(memory)
    limits: dict[str, Any] = {"fan_in": options.fan_in, "connections": options.connections}
    limits |= options.wiring.settings()
    if (allowed := options.wiring.allowed) is not None:
        limits["allowed"] = int(allowed.count_nonzero()) / allowed.numel()
    if (signs := options.wiring.signs) is not None:
        kinds = {"excitatory": 1, "inhibitory": -1, "free": 0}
        limits["signs"] = {kind: int((signs == sign).sum()) for kind, sign in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit is not None}


def _limit_rows(limits: dict[str, Any]) -> list[list[str]]:
    rows = []
    for name, limit in limits.items():
        if name == "signs":
            text = ", ".join(f"{count:,} {kind}" for kind, count in limit.items())
        else:
            is_share = name in ("allowed", "weight_noise")
            text = format_share(limit) if is_share else _format_value(limit)
        rows.append([f"stored with {name}", text])
    return rows


def _format_value(value: object) -> str:
    """Any JSON value as one cell."""
    from hamtorch.io.source import printable

    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.6g}"
    return printable(str(value))


def _format_bits(bits: int | None) -> str:
    return "floating-point" if bits is None else f"{bits}-bit"


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "one number"


def _format_names(names: Sequence[str]) -> str:
    shown = [_format_value(name[:_NAME_LENGTH]) for name in names[:_SHOWN_NAMES]]
    if len(names) > _SHOWN_NAMES:
        shown.append("...")
    return ", ".join(shown)
