"""What the experiments share: their command line, their output and a fair timer."""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from hamtorch.support.files import new_run_folder


class Claim(NamedTuple):
    """A checkable statement of a paper, beside what we measure."""

    source: str  # such as "Thesis, Fig. 2.5"
    statement: str
    paper: str
    ours: str  # with its 95% interval, where it is sampled
    holds: bool  # computed from the measurement


def start(name: str, description: str | None) -> tuple[Path, bool]:
    """Parse an experiment's command line. Return its new folder, and whether to be quick."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="fewer trials and wider intervals")
    parser.add_argument("--logdir", default="logs", help="gets a new folder for this run")
    args = parser.parse_args()
    folder = new_run_folder(args.logdir, name)
    print(f"Writing to {folder}")
    return folder, args.quick


def best_times(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, repeats: int = 1
) -> dict[str, float]:
    """The least seconds that each call takes, after a warm-up.

    The calls take turns, so that a busy moment on the machine does not favour one of them. In
    its turn, a call runs `repeats` times, as it would in a loop of its own.
    """
    best = dict.fromkeys(calls, math.inf)
    for call in calls.values():
        call()
    for _, (name, call), _ in itertools.product(range(rounds), calls.items(), range(repeats)):
        began = time.perf_counter()
        call()
        best[name] = min(best[name], time.perf_counter() - began)
    return best
