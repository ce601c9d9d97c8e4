"""`hamtorch simulate`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hamtorch as ham
from hamtorch.cli.common import Report, add_devices, add_logdir, add_seed
from hamtorch.cli.sweeps import SWEEP_HELP, add_axis, check_logdir, joined, sweep_report
from hamtorch.support.tables import format_share, format_table

if TYPE_CHECKING:
    from hamtorch.simulation import Simulation

_AXES = ("size", "count", "min_weight", "flips")
_OPTIONS = ("order", "trials", "seed", "settled", "max_steps", "device")


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = SWEEP_HELP
    add_axis(parser, "--size", 60, "neurons in a network")
    add_axis(parser, "--count", 6, "random patterns in each network")
    add_axis(parser, "--min-weight", 0, "keep weights of at least this size")
    add_axis(parser, "--flips", 0, "positions changed in a probe")
    parser.add_argument(
        "--prior",
        nargs="+",
        default=["hebb"],
        help="hebb (the default), covariance, storkey or projection",
    )
    parser.add_argument(
        "--settled", action="store_true", help="also measure settled recall and the final overlap"
    )
    parser.add_argument(
        "--max-steps", type=int, default=50, help="the most steps of --settled (default: 50)"
    )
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
    axes["prior"] = args.prior
    if any(len(values) > 1 for values in axes.values()):
        check_logdir(args.logdir)
    options = {name: getattr(args, name) for name in _OPTIONS}
    simulations = ham.sweep(**axes, **options)
    results = [
        {**asdict(simulation), "predicted": _predicted(simulation)} for simulation in simulations
    ]

    def plot(path: Path) -> Path:
        from hamtorch.plots.capacities import capacity
        from hamtorch.plots.figures import save_figure

        predictions = [row["predicted"] for row in results]
        return save_figure(capacity(simulations, predicted=predictions), path)

    cells = [_cells(row, with_prior=args.prior != ["hebb"]) for row in results]
    table = format_table(list(cells[0]), [list(row.values()) for row in cells])
    return sweep_report(args, results, table, plot)


def _predicted(result: "Simulation") -> float | None:
    if result.prior != "hebb" or (result.order == 2 and result.min_weight > 0):
        return None
    case = result.size, result.count, result.min_weight, result.flips, result.order
    return ham.theory.recall_probability(*case)


def _cells(row: dict[str, Any], with_prior: bool) -> dict[str, object]:
    names = ("prior", *_AXES) if with_prior else _AXES
    cells = {name: row[name] for name in names}
    cells["connections"] = f"{row['connections']:,.0f}"
    cells["recall (95% interval)"] = format_share(row["recall"], row["interval"])
    cells["predicted"] = "-" if row["predicted"] is None else format_share(row["predicted"])
    if row["settled"] is not None:
        cells["settled"] = format_share(row["settled"], row["settled_interval"])
        cells["overlap"] = f"{row['overlap']:.3f}"
    return cells
