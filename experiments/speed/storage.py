"""Building, saving, loading and reading."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import hopfieldkit
import numpy as np
import torch

import hamtorch as ham
from experiments import data, reading_speed
from experiments.speed.race import Race

_CHECKS = "it checks every byte and index, and waits for the disk"


def _hebb(patterns: np.ndarray, fan_in: int) -> np.ndarray:
    weight = patterns.T @ patterns
    np.fill_diagonal(weight, 0)
    np.put_along_axis(weight, np.argpartition(np.abs(weight), -fan_in)[:, :-fan_in], 0, 1)
    return weight


def _perceptron(patterns: torch.Tensor) -> None:
    signs = 2 * patterns.flatten(1).numpy() - 1
    hopfieldkit.PerceptronHopfieldNetwork(signs.shape[1], kappa=1).fit(signs, seed=0)


def _building() -> Iterator[Race]:
    for count, size in ((10, 100), (100, 2000)):
        patterns = data.random(count, 0, size)
        yield Race(
            f"`from_patterns`, {count} of size {size:,}",
            partial(ham.AssociativeMemory.from_patterns, patterns, fan_in=size // 10),
            "NumPy",
            partial(_hebb, patterns.numpy(), size // 10),
            "it also finds the levels, spreads ties, matches thresholds and keeps the prior",
        )
    for count, fan_in in ((50, 39), (100, 78)):
        digits = data.digits(count, 0)
        ours = partial(ham.store, digits, fan_in, 0.1, hidden=False)
        yield Race(f"`store`, {count} digits", ours, "hopfieldkit", partial(_perceptron, digits))
    digits = data.digits(5000, 0).flatten(1).float()
    yield Race(
        "`store`, 5,000 digits, hidden",
        partial(ham.store, digits.bool(), 48, hidden=True),
        "all their distances, in torch",
        partial(torch.cdist, digits, digits),
        "it then picks 48 positions for each, one at a time; a lookup needs no building",
    )


def _files() -> Iterator[Race]:
    small = ham.store(data.digits(50, 0), 39)
    large = ham.AssociativeMemory(
        ham.CompactLayer.from_patterns(data.random(21, 0, 4096), fan_in=205)
    )
    hidden = ham.store(data.fashion(5000, 0), 48, hidden=True)
    for name, memory, plain in (
        ("50 digits, dense", small, small.state_dict()),
        ("4,096 neurons, compact", large, large.layer.dense().weight.detach()),
        ("5,000 images, hidden", hidden, hidden.state_dict()),
    ):
        beside = "its dense matrix" if memory is large else "its state dict"
        saves = partial(ham.save, memory, "ours"), partial(torch.save, plain, "theirs")
        yield Race(f"`save`, {name}", saves[0], f"`torch.save` of {beside}", saves[1], _CHECKS)
        loads = partial(ham.load, "ours"), partial(torch.load, "theirs")
        yield Race(
            f"`load`, {name}",
            loads[0],
            "`torch.load`",
            loads[1],
            "it checks every byte and index, and builds a module",
        )


def _reading() -> Iterator[Race]:
    reason = "it also finds the format, titles and labels, and checks every value"
    for name, path, others in reading_speed.cases(Path(), 4000):
        for peer, read in others.items():
            yield Race(
                f"`read_patterns`, {name}", partial(ham.read_patterns, path), peer, read, reason
            )


def races() -> Iterator[Race]:
    yield from _building()
    yield from _files()
    yield from _reading()
