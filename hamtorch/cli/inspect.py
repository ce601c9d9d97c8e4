"""`hamtorch inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_overwrite
from hamtorch.support.tables import describe, format_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("memory", help="a memory file")
    parser.add_argument(
        "--csv", metavar="FOLDER", help="also export its connections and thresholds"
    )
    add_overwrite(parser)


def run(args: Namespace) -> Report:
    memory = ham.load(args.memory)
    facts, exported = facts_of(memory, Path(args.memory)), []
    if args.csv is not None:
        exported = [
            str(path) for path in ham.export_csv(memory, args.csv, overwrite=args.overwrite)
        ]
    return Report(
        facts | {"exported": exported},
        facts_table(facts, [["exported", path] for path in exported]),
    )


def facts_of(memory: ham.AssociativeMemory, path: Path) -> dict[str, Any]:
    """What there is to know about the memory saved at `path`."""
    from hamtorch.io.memories import format_version

    layer = memory.layer
    compact = isinstance(layer, ham.CompactLayer)
    counts = layer.offsets.diff() if isinstance(layer, ham.CompactLayer) else layer.mask.sum(-1)
    return {
        "file": str(path),
        "format_version": format_version(path),
        "layer": type(layer).__name__,
        "shape": list(memory.shape),
        "size": memory.size,
        "levels": memory.threshold.levels.tolist(),
        "count": len(memory.pattern_indices) or None,
        "fan_in": int(counts.max()),
        "connections": memory.connections,
        "bits": layer.bits if compact else None,
        "bytes": path.stat().st_size,
    }


def facts_table(facts: dict[str, Any], more: Sequence[Sequence[object]]) -> str:
    """Those facts as a table, with `more` rows after them."""
    rows = [
        ["format version", facts["format_version"]],
        ["layer", facts["layer"]],
        ["shape", " x ".join(map(str, facts["shape"]))],
        [f"{len(facts['levels'])} levels", describe(facts["levels"])],
        ["patterns", facts["count"] or "not in the file"],
        ["largest fan-in", f"{facts['fan_in']:,}"],
        ["connections", f"{facts['connections']:,}"],
        ["weights", f"{facts['bits']}-bit" if facts["bits"] else "floating-point"],
        ["bytes", f"{facts['bytes']:,}"],
    ]
    return format_table(["file", facts["file"]], [*rows, *more])
