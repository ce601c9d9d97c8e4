"""`hamtorch compare`."""

import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import hamtorch as ham
from hamtorch.cli.common import (
    Report,
    add_devices,
    add_logdir,
    add_reading,
    count_or_numbers,
    read_input,
)
from hamtorch.comparison.regimes import REGIMES

_SETTINGS: dict[str, tuple[Callable[[str], object], str]] = {
    "size": (int, "neurons in a network (default: 60)"),
    "count": (int, "random patterns in each network (default: 6)"),
    "levels": (count_or_numbers, "the number of levels, or a list such as -3,-1,1,3 (default: 2)"),
    "prior": (str, "hebb, covariance, storkey or projection (default: what suits the patterns)"),
    "min_weight": (float, "keep weights of at least this size (default: 4 for random patterns)"),
    "fan_in": (int, "keep this many inputs a neuron (the default way for all other patterns)"),
    "flips": (int, "positions changed in a noisy probe (default: 3, or 5%% of your own patterns)"),
    "epochs": (int, "passes over the patterns (default: 50)"),
    "networks": (int, "networks to average over (default: 500, or fewer for your own patterns)"),
    "seed": (int, "fixes all randomness (default: 0)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    for name, (kind, meaning) in _SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, help=meaning)
    parser.add_argument(
        "--patterns", nargs="+", help="a file, folder or files of your own, to set size and count"
    )
    parser.add_argument(
        "--regimes",
        nargs="+",
        choices=REGIMES,
        metavar="NAME",
        help=f"which to run, of {', '.join(REGIMES)} (default: the first seven)",
    )
    parser.add_argument("--resume", metavar="FOLDER", help="finish an interrupted comparison")
    add_reading(parser, pictures=False)
    add_logdir(parser)
    add_devices(parser)


def run(args: Namespace) -> Report:
    arguments = {
        name: value
        for name in (*_SETTINGS, "patterns", "regimes")
        if (value := getattr(args, name)) is not None
    }
    source = None
    if args.resume is None:
        if args.patterns is not None:
            source = read_input(args.patterns, args)
            source = source if args.levels is None else source.on_levels(args.levels)
            arguments["patterns"] = source.values
        result = ham.compare(**arguments, logdir=args.logdir, device=args.device, progress=True)
    elif arguments:
        raise ValueError(
            f"--resume keeps the run's own settings, so leave out {', '.join(arguments)}"
        )
    else:
        result = ham.resume_comparison(args.resume, device=args.device, progress=True)

    settings = result.settings
    mask = f"fan-in {settings.fan_in}" if settings.fan_in else f"min weight {settings.min_weight:g}"
    lines = [
        *([] if source is None else [source.summary()]),
        f"{settings.count} patterns of size {settings.size}, {settings.prior} prior, {mask}",
        f"After {settings.epochs} epochs; 95% intervals over {settings.networks} networks",
        f"\n{result.table()}\n",
        f"Best from {settings.flips} flips: {result.best}",
        f"Plot: {result.folder / 'curves.png'}",
        f"TensorBoard: {shlex.join([_tensorboard(), '--logdir', str(result.folder)])}",
    ]
    return Report(
        result.to_dict() | ({} if source is None else {"input": source.facts()}), "\n".join(lines)
    )


def _tensorboard() -> str:
    """The command that starts TensorBoard, even if this environment is not activated."""
    beside_python = Path(sys.executable).with_name("tensorboard")
    on_path = shutil.which("tensorboard")
    if not beside_python.exists() or (on_path and beside_python.samefile(on_path)):
        return "tensorboard"
    return str(beside_python)
