"""`hamtorch capacity`."""

import itertools
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import asdict
from pathlib import Path

import hamtorch as ham
from hamtorch.cli.common import Report, add_logdir, add_seed, count_or_numbers, numbers
from hamtorch.cli.sweeps import SWEEP_HELP, add_axis, check_logdir, joined, sweep_report
from hamtorch.support.tables import describe, format_share, format_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = SWEEP_HELP
    add_axis(parser, "--size", 7, "neurons in a network")
    add_axis(parser, "--count", 7, "patterns in a set")
    parser.add_argument(
        "--levels",
        type=count_or_numbers,
        nargs="+",
        default=[4],
        help="the number of levels, or a list such as -4,-1,1,4 (default: 4, which is -2,-1,1,2)",
    )
    thresholds = parser.add_mutually_exclusive_group()
    add_axis(
        thresholds, "--spacing", None, "between even thresholds (default: matched to the size)"
    )
    thresholds.add_argument("--thresholds", type=numbers, nargs="+", help="a list such as -50,0,50")
    parser.add_argument(
        "--method", default="delta", help="delta (the paper's; the default), normalised or solver"
    )
    parser.add_argument(
        "--bias", action=BooleanOptionalAction, help="for the solver (default: with one)"
    )
    parser.add_argument(
        "--limits",
        type=int,
        nargs=3,
        default=[100, 100, 100],
        metavar=("PER_PATTERN", "PER_GROUP", "ORDERINGS"),
        help="the rule's retries (default: 100 100 100)",
    )
    parser.add_argument(
        "--adjustments", type=int, default=0, help="other spacings to try (default: 0)"
    )
    parser.add_argument("--trials", type=int, default=1000, help="sets to try (default: 1000)")
    parser.add_argument(
        "--no-ceiling", action="store_true", help="skip the ceiling, which is slower"
    )
    add_seed(parser)
    add_logdir(parser)


def run(args: Namespace) -> Report:
    levels = args.levels
    thresholds = args.thresholds or joined(args.spacing)
    # Lists typed with spaces: -2 -1 1 2 cannot be numbers of levels, nor -50 0 50 three lists.
    if len(levels) > 1 and all(isinstance(item, int) for item in levels) and min(levels) < 2:
        levels = [levels]
    if args.thresholds and all(len(item) == 1 for item in thresholds):
        thresholds = [joined(thresholds)]
    axes = joined(args.size), joined(args.count), levels, thresholds
    if any(len(values) > 1 for values in axes):
        check_logdir(args.logdir)
    results = ham.multilevel.sweep(
        *axes,
        trials=args.trials,
        seed=args.seed,
        method=args.method,
        bias=args.bias,
        limits=args.limits,
        adjustments=args.adjustments,
        ceiling=not args.no_ceiling,
    )
    rows = [
        [
            row.size,
            row.count,
            describe(row.levels),
            describe(row.thresholds),
            format_share(row.rate, row.interval),
            "-" if row.ceiling is None else format_share(row.ceiling),
        ]
        for row in results
    ]

    def plot(path: Path) -> Path:
        from hamtorch.plots.sweeps import Point, plot_sweep

        names = ("size", "count", "levels", "thresholds" if args.thresholds else "spacing")
        cases = itertools.product(*([_label(item) for item in values] for values in axes))
        points = [
            Point(dict(zip(names, case, strict=True)), row.rate, row.interval, row.ceiling)
            for case, row in zip(cases, results, strict=True)
        ]
        return plot_sweep(path, points, "share of sets stored", "ceiling")

    header = ["size", "count", "levels", "thresholds", "stored (95% interval)", "ceiling"]
    return sweep_report(args, [asdict(row) for row in results], format_table(header, rows), plot)


def _label(item: object) -> object:
    return ",".join(map(str, item)) if isinstance(item, list) else item
