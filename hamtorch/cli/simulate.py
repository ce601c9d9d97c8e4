"""`hamtorch simulate`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_devices, add_logdir, add_seed
from hamtorch.cli.sweeps import SWEEP_HELP, add_axis, check_logdir, joined, sweep_report
from hamtorch.support.tables import format_share, format_table

_AXES = ("size", "count", "min_weight", "flips")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = SWEEP_HELP
    add_axis(parser, "--size", 60, "neurons in a network")
    add_axis(parser, "--count", 6, "random patterns in each network")
    add_axis(parser, "--min-weight", 0, "keep weights of at least this size")
    add_axis(parser, "--flips", 0, "positions changed in a probe")
    parser.add_argument(
        "--order", type=int, default=1, help="1, or 2 for pairs of inputs (default: 1)"
    )
    parser.add_argument(
        "--trials", type=int, default=1000, help="networks to simulate (default: 1000)"
    )
    add_seed(parser)
    add_logdir(parser)
    add_devices(parser)


def run(args: Namespace) -> Report:
    axes: dict[str, Any] = {name: joined(getattr(args, name)) for name in _AXES}
    if any(len(values) > 1 for values in axes.values()):
        check_logdir(args.logdir)
    simulations = ham.sweep(
        **axes, order=args.order, trials=args.trials, seed=args.seed, device=args.device
    )
    results, rows = [], []
    for found in simulations:
        case = found.size, found.count, found.min_weight, found.flips
        has_theory = found.order == 1 or found.min_weight == 0
        predicted = ham.theory.recall_probability(*case, found.order) if has_theory else None
        results.append({**asdict(found), "predicted": predicted})
        recall, theory = (
            format_share(found.recall, found.interval),
            "-" if predicted is None else format_share(predicted),
        )
        rows.append([*case, f"{found.connections:,.0f}", recall, theory])

    def plot(path: Path) -> Path:
        from hamtorch.plots.sweeps import Point, plot_sweep

        points = [
            Point(
                {name: row[name] for name in _AXES},
                row["recall"],
                row["interval"],
                row["predicted"],
            )
            for row in results
        ]
        return plot_sweep(path, points, "one-step recall", "predicted")

    table = format_table([*_AXES, "connections", "recall (95% interval)", "predicted"], rows)
    return sweep_report(args, results, table, plot)
