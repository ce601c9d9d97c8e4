"""Multilevel storage beyond the paper: the solver, the normalised step, basins, and speed."""

from pathlib import Path

import numpy as np
import torch

import hamtorch as ham
from experiments.common import best_times, report, start, timed
from experiments.plain_storage import store_plainly
from hamtorch import multilevel
from hamtorch.multilevel.retry import orderings
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.plots.sweeps import Point, draw_sweep
from hamtorch.support.intervals import share_across, wilson_interval
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import format_share

_FOUR = (-2, -1, 1, 2)


def _rates(folder: Path, trials: int) -> None:
    rows = []
    for size, count, steps, spacing in (
        (7, 7, 4, 50),
        (7, 7, 8, 200),
        (7, 7, 256, 100_000),
        (100, 101, 4, 100),
    ):
        levels, thresholds = (
            multilevel.signed_levels(steps),
            multilevel.even_thresholds(steps, spacing),
        )
        sets = trials if size == 7 else trials // 10
        rows.append([f"{count} in {size}", steps, f"{spacing:,}", sets])
        for method in ("delta", "normalised"):
            found = multilevel.storage_rate(size, count, levels, thresholds, sets, method=method)
            rows[-1].append(format_share(found.rate, found.interval))
        if size > 7:
            rows[-1].append("-")
            continue
        stored = 0
        for patterns in multilevel.distinct_patterns(
            count, size, levels, networks=sets, generator=seeded(0, "sets")
        ):
            memory = multilevel.store(patterns, levels, thresholds).memory
            stored += torch.equal(memory(patterns), patterns)
        rows[-1].append(format_share(stored / sets, wilson_interval(stored / sets, sets)))
    header = [
        "Patterns in neurons",
        "Levels",
        "Spacing",
        "Sets",
        "`delta`",
        "`normalised`",
        "`solver`",
    ]
    report(folder / "rates.md", header, rows)


def _basins(folder: Path, sets: int) -> None:
    thresholds = (-100, 0, 100)
    methods = {
        "delta": lambda each: multilevel.store(each, _FOUR, thresholds, method="delta").memory,
        "solver": lambda each: multilevel.store(each, _FOUR, thresholds).memory,
        "hamtorch.store": lambda each: ham.store(each, levels=_FOUR, best_effort=True),
    }
    repaired, basins = [], []
    for count in (2, 4, 8, 12, 18, 27, 36):
        drawn = multilevel.distinct_patterns(
            count, 35, _FOUR, networks=sets, generator=seeded(0, count)
        )
        for name, method in methods.items():
            shares = np.array(
                [
                    [
                        ham.measure_recall(memory, flips=flips, probes=100).mean
                        for flips in range(1, 19)
                    ]
                    for memory in map(method, drawn)
                ]
            )
            settings = {"count": count, "by": name}
            repaired.append(Point(settings, *share_across(shares[:, 0], 100), None))
            radius = float((shares >= 0.5).cumprod(1).sum(1).mean())
            basins.append(Point(settings, radius, (radius, radius), None))
    figure, panels = new_figure(1, 2, "Basins against load: 35 neurons of 4 levels")
    draw_sweep(panels[0], repaired, "share repaired from one changed neuron", "", "count")
    draw_sweep(panels[1], basins, "most changes that half the probes survive", "", "count")
    save_figure(figure, folder / "basins.png")
    rows = [
        [*point.settings.values(), format_share(point.share, point.interval), f"{basin.share:.1f}"]
        for point, basin in zip(repaired, basins, strict=True)
    ]
    report(folder / "basins.md", ["Count", "Method", "One change repaired", "Basin"], rows)


def _speed(folder: Path, plain_sets: int) -> None:
    case, limits = (7, 7, _FOUR, (-50, 0, 50)), multilevel.Limits()
    compiled = best_times({"all": lambda: multilevel.storage_rate(*case, trials=1000)})["all"]
    sets = multilevel.distinct_patterns(
        7, 7, _FOUR, networks=plain_sets, generator=seeded(0, "sets")
    )
    rule = np.array(_FOUR), np.array(case[3]), orderings(7, limits, 0).numpy(), *limits[:2]
    _, plain = timed(lambda: [store_plainly(each, *rule) for each in sets.long().numpy()])
    plain *= 1000 / plain_sets
    rows = [
        ["compiled", f"{compiled:.2f}", 1],
        [
            f"plain NumPy, scaled from {plain_sets} sets",
            f"{plain:,.0f}",
            f"{plain / compiled:,.0f}",
        ],
    ]
    report(folder / "speed.md", ["Loop", "Seconds for 1,000 sets", "Time over compiled"], rows)


def main() -> None:
    folder, quick = start("multilevel-methods", __doc__)
    _speed(folder, plain_sets=3 if quick else 20)
    _rates(folder, trials=50 if quick else 1000)
    _basins(folder, sets=2 if quick else 8)


if __name__ == "__main__":
    main()
