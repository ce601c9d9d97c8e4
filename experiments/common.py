"""What the experiments share: their command line, their output and a fair timer."""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from hamtorch.support.files import new_run_folder

T = TypeVar("T")


def command_line(description: str | None) -> argparse.ArgumentParser:
    """The options that every experiment has."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="fewer trials and wider intervals")
    parser.add_argument("--logdir", default="logs", help="gets a new folder for this run")
    return parser


def start(name: str, description: str | None) -> tuple[Path, bool]:
    """Parse an experiment's command line. Return its new folder, and whether to be quick."""
    args = command_line(description).parse_args()
    folder = new_run_folder(args.logdir, name)
    print(f"Writing to {folder}", flush=True)
    return folder, args.quick


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """`rows` under `header`, in Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def report(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, and keep it at `path`."""
    table = markdown_table(header, rows)
    path.write_text(table, encoding="utf-8")
    print(table, flush=True)


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The result of `call`, and the seconds it took."""
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def best_times(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, repeats: int = 1, pause: float = 0
) -> dict[str, float]:
    """The least seconds that each call takes, after a warm-up.

    The calls take turns, so that a busy moment on the machine does not favour one of them. In
    its turn, a call runs `repeats` times, as it would in a loop of its own. A `pause` before
    each turn lets the last one's threads stop spinning.
    """
    best = dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        time.sleep(pause)
        best[name] = min(best[name], *(timed(call)[1] for _ in range(repeats)))
    return best


def peak_gigabytes() -> float:
    """The most memory that this process has held. Windows has no such module."""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
