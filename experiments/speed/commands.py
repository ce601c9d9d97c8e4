"""Whole commands, beside the start of a Python program that imports torch and does nothing."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import hamtorch as ham
from experiments import data
from experiments.speed.race import Race

_LINES = {
    "--help": "",
    "design --count 10 --recall 0.95": "",
    "simulate": "it also loads numba and SciPy",
    "capacity --count 5 --trials 100 --no-ceiling": "it also loads numba and SciPy",
    "store digits.npy --fan-in 39 --bits 8 --out m --overwrite": "it loads Lightning, and trains",
    "recall m probes.npy --out out.npy --overwrite": "it also loads numba, and draws a sheet",
    "inspect m": "it needs torch too",
    "export m --format verilog --out chip --overwrite": "it also simulates a test bench's answers",
}


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def races() -> Iterator[Race]:
    digits = data.digits(50, 0)
    np.save("digits.npy", digits)
    np.save("probes.npy", ham.corrupt(digits.flatten(1), 78).view_as(digits))
    for line, reason in _LINES.items():
        ours, theirs = (
            partial(_python, "-m", "hamtorch", *line.split()),
            partial(_python, "-c", "import torch"),
        )
        yield Race(f"`hamtorch {line.split()[0]}`", ours, "`import torch`", theirs, reason)
