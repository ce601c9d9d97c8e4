"""`hamtorch store`."""

from __future__ import annotations

import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hamtorch as ham
from hamtorch.cli.common import (
    Report,
    add_devices,
    add_overwrite,
    add_reading,
    add_seed,
    count_or_numbers,
    read_input,
)
from hamtorch.cli.inspect import facts_of, facts_table
from hamtorch.support.files import atomic_path, check_all_writable, check_writable, write_files
from hamtorch.support.processes import local_device, on_main
from hamtorch.support.tables import format_share

if TYPE_CHECKING:
    from hamtorch.io.source import PatternFile

# Large patterns get fewer than 500 test probes, but at least one each.
_PROBES, _PROBE_VALUES = 500, 2**23
# A recall below the first gets a warning, and one below the second is called almost nothing.
_POOR_RECALL, _NEGLIGIBLE_RECALL = 0.8, 0.25


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", nargs="*", help="a file of patterns; or a folder or files, with one in each")
    add("--out", required=True, help="the memory file to write")
    add("--sheet", help="the picture of what was stored (default: OUT-stored.png)")
    add("--targets", metavar="FILE", help="a label or pattern for each pattern to recall instead")
    add(
        "--levels",
        type=count_or_numbers,
        help="round to this many even levels, or to a list of them; "
        "2 makes pictures black and white (default: the data's own)",
    )
    add(
        "--hidden",
        action=BooleanOptionalAction,
        help="use hidden neurons (default: if a memory without them would recall too little)",
    )
    add("--kind", help="in place of --hidden, the name of any registered kind of memory")
    add(
        "--metric",
        help="recall exactly the nearest pattern, through hidden neurons: euclidean, manhattan, "
        "cosine, correlation or mismatch",
    )
    add("--noise", type=float, help="share of wrong positions (default: 0.05, or that of --start)")
    add("--damage", help="expect this instead: changed:0.1, square:12 or gaussian:0.2")
    add("--start", metavar="FILE", help="a memory file to add the patterns to")
    add("--forget", nargs="+", metavar="NAME", help="patterns of --start, by name or as index:N")
    add("--best-effort", action="store_true", help="write it even if patterns are lost")
    add("--logdir", help="gets a new folder of TensorBoard logs")

    add = parser.add_argument_group("the budget and the wiring").add_argument
    add("--fan-in", type=int, help="the most inputs a neuron may have")
    add("--connections", type=int, help="the most connections in the whole memory")
    add("--recall", type=float, help="find the least budget with this recall, such as 0.99")
    add(
        "--fewest",
        choices=["fan-in", "connections"],
        help="the budget that --recall looks for (default: fan-in)",
    )
    add("--bits", type=int, help="from 1 to 8 bits a weight, for a compact memory")
    add("--fan-out", type=int, help="the most neurons that one may feed")
    add("--symmetric", action="store_true", help="give each connection an equal one back")
    add("--allowed", metavar="FILE", help="a matrix (to, from) that is 1 where they may connect")
    add("--signs", metavar="FILE", help="each input's weights: 1 positive, -1 negative, 0 either")
    add("--weight-noise", type=float, help="the weights' error, as a share of a neuron's largest")
    add_reading(parser)
    add_overwrite(parser)
    add_seed(parser)
    add_devices(parser)


def run(args: Namespace) -> Report:
    _check_together(args)
    out, sheet = on_main(_outputs, args)
    from hamtorch.cli.pictures import stored_sheet
    from hamtorch.io.companions import read_targets
    from hamtorch.io.scales import reading_settings
    from hamtorch.memories.contents import kept_indices
    from hamtorch.memories.kind_choice import WHY_HIDDEN
    from hamtorch.nn.hidden_building import CHOSEN_METRIC
    from hamtorch.patterns.frames import TARGET_HEADINGS

    start = None if args.start is None else ham.load(args.start)
    unrounded = source = levels = None
    if args.input:
        unrounded = read_input(args.input, args, like=start)
        source, levels = _on_levels(unrounded, args.levels, start)
    targets = None
    if source is not None and args.targets is not None:
        targets = _in_order(read_targets(Path(args.targets), source, args.picture_size), start)
    inputs = {role: file for role, file in (("input", source), ("targets", targets)) if file}
    files = [path for file in inputs.values() for path in file.files]
    on_main(lambda: check_all_writable([out, sheet], overwrite=True, sources=files))

    forget = None if start is None else _to_forget(args.forget, start)
    memory = _stored(args, source, targets, levels, start, forget)
    if args.levels is not None:
        memory.rounds_probes = True
    if start is None and source is not None:
        memory.settings |= reading_settings(source, targets)
    if targets is not None and len(targets.headings or ()) > 1:
        memory.settings.setdefault(TARGET_HEADINGS, list(targets.headings or ()))
    memory.cpu()
    on_main(lambda: _write(memory, out, {sheet: stored_sheet(memory, unrounded, source)}))

    measured, rows = _measured(memory, args)
    facts = facts_of(memory, out)
    data = facts | {"kind": memory.kind, "sheet": str(sheet)} | measured
    data |= {role: file.facts() for role, file in inputs.items()}
    forgotten = set(range(start.count if start else 0)) - set(kept_indices(start, forget))
    data["forgotten"] = sorted(forgotten)
    lines = [file.summary() for file in inputs.values()]
    if forgotten:
        lines.append(f"Forgot {len(forgotten):,} of the patterns in {args.start}")
    if args.hidden is None and args.kind is None and args.metric is None and start is None:
        why = data["why_hidden"] = memory.settings.get(WHY_HIDDEN)
        kind = f"with hidden neurons, because {why}" if why else "without hidden neurons"
        lines.append(f"Chose a memory {kind}")
    data[CHOSEN_METRIC] = memory.settings.get(CHOSEN_METRIC)
    if data[CHOSEN_METRIC]:
        lines.append(
            f"Chose the metric {data[CHOSEN_METRIC]}, which recalls most from {measured['damage']}"
        )
    lines += ["", facts_table(facts, [*rows, ["sheet", sheet]])]
    data["warning"] = _poor_recall_warning(memory, measured, source, args)
    if data["warning"]:
        lines += ["", f"Warning: {data['warning']}"]
    return Report(data, "\n".join(lines))


def _check_together(args: Namespace) -> None:
    if not args.input and (args.start is None or args.targets):
        raise ValueError("give a file or folder of patterns, or --start to store a memory anew")
    if args.forget and args.start is None:
        raise ValueError("--forget needs --start, the memory that holds those patterns")
    if args.start and (args.picture_size or args.levels):
        raise ValueError("--start fixes the size and the levels, so leave out --size and --levels")
    if args.recall is None:
        if args.fewest:
            raise ValueError("--fewest needs --recall, the recall to reach")
    elif args.start or args.best_effort or args.logdir:
        raise ValueError("--recall cannot go with --start, --best-effort or --logdir")
    elif args.connections is not None or (args.fan_in is not None and args.fewest != "connections"):
        raise ValueError("--recall finds the budget, so leave out --fan-in and --connections")


def _outputs(args: Namespace) -> tuple[Path, Path]:
    inputs = [*args.input, *filter(None, [args.targets, args.allowed, args.signs])]
    out = check_writable(args.out, overwrite=args.overwrite, sources=inputs)
    from hamtorch.cli.pictures import sheet_path
    from hamtorch.io.images import is_sheet

    sheet = sheet_path(args.sheet, out, "stored", [out])
    # The sheet of a memory that has since been deleted does not stand in the way of a new one.
    stale = args.sheet is None and is_sheet(sheet)
    inputs += filter(None, [args.start])
    return out, check_writable(sheet, overwrite=args.overwrite or stale, sources=inputs)


def _write(memory: ham.Memory, out: Path, sheets: dict[Path, bytes]) -> None:
    """The memory takes the place of an old one last, so that any failure leaves that one."""
    with atomic_path(out) as scratch:
        ham.save(memory, scratch)
        write_files(sheets)


def _on_levels(
    source: PatternFile, wanted: int | list[float] | None, start: ham.Memory | None
) -> tuple[PatternFile, Any]:
    """The patterns, rounded if that was asked for now or of `start`, and any levels asked for."""
    from hamtorch.io.scales import PICTURES
    from hamtorch.patterns.levels import Levels

    if start is not None:
        # Pixels are only near the levels of a memory that was not made from pictures as they are.
        foreign = source.pictures is not None and PICTURES not in start.settings
        if start.levels is not None and (start.rounds_probes or foreign):
            source = source.on_levels(start.levels)
        return source.checked_distinct(), None
    if wanted is None:
        return source, None
    grid = Levels.of(source.values, wanted)
    return source.on_levels(grid), grid.values


def _in_order(targets: PatternFile, start: ham.Memory | None) -> PatternFile:
    """`targets` with their columns in the order of `start`'s, if both have headings."""
    from hamtorch.patterns.frames import TARGET_HEADINGS, column_order

    expected = None if start is None else start.settings.get(TARGET_HEADINGS)
    if not (expected and targets.headings):
        return targets
    order = column_order(targets.headings, expected)
    if order is None:
        raise ValueError(
            f"--targets must have the headings of the memory's targets, {', '.join(expected)}; "
            f"got {', '.join(targets.headings)}"
        )
    return replace(targets, values=targets.values[:, order], headings=tuple(expected))


def _to_forget(words: list[str] | None, start: ham.Memory) -> list[str] | None:
    """`words` for `store`. A bare number is an index only in a memory without names."""
    if words is None or start.names:
        return words
    return [f"index:{word}" if word.isdecimal() else word for word in words]


def _stored(
    args: Namespace,
    source: PatternFile | None,
    targets: PatternFile | None,
    levels: Any,
    start: ham.Memory | None,
    forget: list[str] | None,
) -> ham.Memory:
    from hamtorch.patterns.damage import parse

    device = local_device(args.device)
    patterns: Any = None if source is None else source.values.to(device)
    options: dict[str, Any] = {
        "targets": None if targets is None else targets.values,
        "names": None if source is None else source.names,
        "hidden": args.hidden,
        "kind": args.kind,
        "metric": args.metric,
        "wiring": _wiring(args, source, targets, start),
        "damage": None if args.damage is None else parse(args.damage),
        **({} if args.noise is None else {"noise": args.noise}),
        "seed": args.seed,
        "bits": args.bits,
        "levels": levels,
        "progress": True,
    }
    try:
        if args.fewest == "connections":
            return ham.fewest_connections(
                patterns, args.recall, fan_in=args.fan_in, **options
            ).memory
        if args.recall is not None:
            return ham.smallest_fan_in(patterns, args.recall, **options).memory
        return ham.store(
            patterns,
            args.fan_in,
            connections=args.connections,
            start=start,
            forget=forget,
            best_effort=args.best_effort,
            logdir=args.logdir,
            device=device,
            **options,
        )
    except ham.StorageError as error:
        greys = len(source.distinct_values()) if source and source.pictures else 0
        if greys > 2 and levels is None and start is None:
            raise ValueError(
                f"{error}. These pictures have {greys} levels, which hidden=True keeps; "
                "levels=2 makes them black and white"
            ) from None
        raise


def _wiring(
    args: Namespace,
    source: PatternFile | None,
    targets: PatternFile | None,
    start: ham.Memory | None,
) -> ham.Wiring | None:
    from hamtorch.io.companions import read_allowed, read_signs
    from hamtorch.patterns.frames import HEADINGS

    limits = {
        "fan_out": args.fan_out,
        "symmetric": args.symmetric or None,
        "weight_noise": args.weight_noise,
    }
    if source is None:
        assert start is not None
        shape, headings = start.shape, start.settings.get(HEADINGS)
    else:
        shape, headings = tuple(source.values.shape[1:]), source.headings
    if args.signs is not None:
        limits["signs"] = read_signs(Path(args.signs), shape, headings)
    if args.allowed is not None:
        inputs = math.prod(shape)
        outputs = targets.values[0].numel() if targets else inputs
        limits["allowed"] = read_allowed(Path(args.allowed), outputs, inputs).values
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    if not limits:
        return None
    # A new limit joins those that `start` was stored with.
    return replace(ham.Wiring.from_settings({} if start is None else start.settings), **limits)


def _poor_recall_warning(
    memory: ham.Memory, measured: dict[str, Any], source: PatternFile | None, args: Namespace
) -> str | None:
    """What to say of a memory that recalls little, unless that is all that was asked for."""
    from hamtorch.memories.registry import kind_of
    from hamtorch.storing.options import StoreOptions

    options = StoreOptions.limits_of(memory)
    # A kind that holds its patterns is limited by its budget, and any other by its capacity.
    holds_patterns = kind_of(memory).stores_raw_patterns
    larger_budgets = []
    if holds_patterns:
        if options.fan_in not in (None, memory.size):
            larger_budgets.append("a larger --fan-in")
        if options.connections is not None:
            larger_budgets.append("a larger --connections")
    subject, recall = "this memory", measured["recall"]
    if memory.widen and recall < _POOR_RECALL:
        # The search has already made up for the pruning.
        larger_budgets = []
    elif memory.widen and larger_budgets:
        subject, recall = "the pruned search, which a chip gets,", measured["pruned_recall"]
    if recall >= _POOR_RECALL or args.recall is not None:
        return None

    remedies = []
    if source is not None and not (args.levels or args.start) and _is_black_and_white(source):
        remedies.append("--levels 2, as these pictures are nearly black and white")
    if not holds_patterns:
        without_limits = "" if options == StoreOptions() else ", with no budget or wiring"
        remedies.append(f"--hidden{without_limits}")
    if args.metric is not None and measured["recall"] < _POOR_RECALL:
        remedies.append("another --metric, or none")
    remedies += larger_budgets
    advice = (
        f"Try {'; or '.join(remedies)}"
        if remedies
        else "Store fewer patterns, or expect less damage"
    )
    verdict = "corrects almost nothing" if recall < _NEGLIGIBLE_RECALL else "often fails"
    return f"{subject} {verdict}: it recalls {format_share(recall)} of damaged probes. {advice}"


def _is_black_and_white(source: PatternFile) -> bool:
    """Whether these are pictures of two tones, but for the greys of compression or soft edges."""
    if source.pictures is None or len(source.distinct_values()) <= 2:
        return False
    low, high = float(source.values.min()), float(source.values.max())
    quarter = (high - low) / 4
    is_grey = (source.values > low + quarter) & (source.values < high - quarter)
    if is_grey.count_nonzero() > is_grey.numel() / 10:
        return False
    try:
        source.on_levels(2)
    except ValueError:
        return False
    return True


def _measured(memory: ham.Memory, args: Namespace) -> tuple[dict[str, Any], list[list[object]]]:
    """The recall of clean and of damaged probes, as data and as rows of a table."""
    from hamtorch.maths.row_index import RowIndex
    from hamtorch.patterns.damage import name_of
    from hamtorch.storing.options import StoreOptions

    options = StoreOptions.of(memory)
    flips, damage = options.flips(memory.size), options.damage
    damage_name = None if damage is None else name_of(damage)
    probes = max(1, min(_PROBES, _PROBE_VALUES // memory.size))
    clean = ham.measure_recall(memory)
    measure = partial(
        ham.measure_recall, memory, flips=flips, damage=damage, probes=probes, seed=args.seed + 1
    )
    noisy = measure()
    changed = "1 flip" if flips == 1 else f"{flips:,} flips"
    distinct = len(RowIndex(memory.pattern_rows()).first)
    data = {
        "count": len(memory.patterns),
        "distinct": distinct,
        "clean_recall": clean.mean,
        "flips": flips,
        "damage": damage_name,
        "recall": noisy.mean,
        "interval": noisy.interval,
    }
    rows: list[list[object]] = [
        ["distinct patterns", f"{distinct:,}"],
        ["clean recall", format_share(clean.mean)],
        [f"recall from {damage_name or changed}", format_share(*noisy)],
    ]
    if memory.widen:
        pruned = measure(widen=False)
        data |= {"pruned_recall": pruned.mean, "pruned_interval": pruned.interval}
        rows.append(["  by the pruned search, as on a chip", format_share(*pruned)])
    return data, rows
