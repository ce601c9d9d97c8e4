"""`hamtorch design`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

import hamtorch as ham
from hamtorch.cli.common import Report, add_seed
from hamtorch.support.tables import format_share, format_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--count", type=int, required=True, help="random patterns to store")
    parser.add_argument(
        "--recall", type=float, default=0.95, help="one-step recall (default: 0.95)"
    )
    parser.add_argument("--size", type=int, help="neurons, if fixed (default: the cheapest)")
    parser.add_argument(
        "--flips", type=int, default=0, help="wrong positions to tolerate (default: 0)"
    )
    parser.add_argument("--method", default="refined", help="refined (the default) or thesis")
    parser.add_argument("--size-step", type=int, default=1, help="consider only multiples of this")
    parser.add_argument("--confirm", action="store_true", help="check the plan by simulation")
    parser.add_argument(
        "--trials", type=int, default=2000, help="networks to simulate (default: 2000)"
    )
    add_seed(parser)


def run(args: Namespace) -> Report:
    plan = ham.theory.design(
        args.count,
        args.recall,
        args.size,
        args.flips,
        args.method,
        size_step=args.size_step,
        confirm=args.confirm,
        trials=args.trials,
        seed=args.seed,
    )
    # Enough digits to show that a recall such as 0.999999 is met.
    digits = max(2, len(f"{args.recall:.12f}".rstrip("0")) - 3)
    rows = [
        [
            "best" if row is plan else "alternative",
            row.size,
            row.min_weight,
            f"{row.connections:,}",
            f"{row.recall:.{digits}%}",
        ]
        for row in (plan, *plan.alternatives)
    ]
    text = format_table(["plan", "size", "min_weight", "connections", "predicted recall"], rows)
    if measured := plan.simulation:
        recall = format_share(measured.recall, measured.interval)
        text += f"\n\nSimulated recall of the best, over {measured.trials:,} networks: {recall}"
    return Report(asdict(plan), text)
