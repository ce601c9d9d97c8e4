"""Measures `store` on fresh probes, over several draws of many kinds of data."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import report, start, timed
from hamtorch.maths.measures import exact
from hamtorch.patterns.damage import random_positions
from hamtorch.support.intervals import share_across
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import format_share

_PROBES = 1000


class _Case(NamedTuple):
    name: str
    draw: Callable[[int], Tensor]
    fan_in: int | None
    noise: float
    probe: str = "changed"
    bits: int | None = None


_CASES = (
    _Case("10 random, N=100", partial(data.random, 10, size=100), 16, 0.05, "changed, one step"),
    _Case("160 random, N=256", partial(data.random, 160, size=256), None, 0.05),
    _Case("50 digits", partial(data.digits, 50), 39, 0.1),
    _Case("100 digits", partial(data.digits, 100), 78, 0.1),
    _Case("200 digits", partial(data.digits, 200), None, 0.1),
    _Case("50 digits", partial(data.digits, 50), 78, 0.1, "lower half unknown"),
    _Case("50 digits, 4 greys", partial(data.digits, 50, levels=4), 157, 0.05),
    _Case("20 digits, 16 greys", partial(data.digits, 20, levels=16), None, 0.05),
    _Case(
        "20 digits, 256 greys",
        partial(data.digits, 20, levels=256),
        None,
        0.05,
        "a quarter unknown",
    ),
    _Case("30 letters, 24×24", partial(data.letters, 30), 40, 0.05),
    _Case("40 photo patches, 32×32", partial(data.photo_patches, 40), 50, 0.1),
    _Case("20 photo patches, 4 greys", partial(data.photo_patches, 20, levels=4), 200, 0.05),
    _Case("50 sparse codes, 25 of 500 on", partial(data.sparse_codes, 50), 50, 0.02),
    _Case("10 random, N=100", partial(data.random, 10, size=100), 20, 0.05, "changed, one step", 1),
    _Case("50 digits", partial(data.digits, 50), 39, 0.1, bits=4),
    _Case("50 digits", partial(data.digits, 50), 39, 0.1, bits=1),
)


def _recall(memory: ham.AssociativeMemory, case: _Case, seed: int) -> float:
    if case.probe.startswith("changed"):
        flips, steps = round(case.noise * memory.size), 1 if "one step" in case.probe else 50
        return ham.measure_recall(
            memory, flips=flips, probes=_PROBES, max_steps=steps, seed=seed
        ).mean
    patterns = memory.patterns.flatten(1)
    if case.probe == "lower half unknown":
        known = (torch.arange(memory.size) < memory.size // 2).expand_as(patterns)
    else:
        patterns = patterns.repeat(10, 1)
        hidden = random_positions(patterns.shape, memory.size // 4, seeded(seed, "hidden"))
        known = torch.ones_like(patterns, dtype=torch.bool).scatter_(1, hidden, False)
    return float(
        exact(memory.recall(patterns * known, known=known).state, patterns).double().mean()
    )


def main() -> None:
    folder, quick = start("store-recall", __doc__)
    ham.store(data.random(2, 0, size=8))
    rows = []
    for case in _CASES:
        clean, shares, times = [], [], []
        for seed in range(1 if quick else 5):
            call = partial(ham.store, case.draw(seed), case.fan_in, case.noise, bits=case.bits)
            memory, seconds = timed(partial(call, hidden=False, best_effort=True))
            clean.append(ham.measure_recall(memory).mean)
            shares.append(_recall(memory, case, seed))
            times.append(seconds)
        probe = case.probe.replace("changed", f"{case.noise:.0%} changed")
        recall = format_share(*share_across(shares, len(memory.patterns)))
        measured = [
            f"{min(clean):.0%}",
            recall,
            f"{min(shares):.1%}",
            f"{statistics.median(times):.1f}",
        ]
        rows.append([case.name, case.fan_in or "all", case.bits or "float", probe, *measured])
    header = ["Patterns", "Fan-in", "Bits", "Probe", "Clean", "Recall", "Worst draw", "Seconds"]
    report(folder / "results.md", header, rows)


if __name__ == "__main__":
    main()
