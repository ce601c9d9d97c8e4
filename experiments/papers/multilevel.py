"""Stowe & Kak: Table 1.1, and Figs. 4.1 to 4.15, 5.1, 6.1 and 6.2."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hamtorch as ham
from experiments.common import markdown_table
from experiments.papers.claims import Claim, above, at_least, keep, near, sampled
from hamtorch import multilevel
from hamtorch.plots.figures import new_figure
from hamtorch.plots.sweeps import Point, draw_sweep
from hamtorch.support.intervals import Share, share_across
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import format_share

_PAPER_SETS = 100
_FOUR = (-2, -1, 1, 2)
# Levels, spacing, and the paper's percentages for 1 to 6 patterns.
_TABLE = (
    ((-1, 1), 1, (100, 97, 86, 76, 57, 36)),
    (_FOUR, 24, (100, 100, 100, 97, 88, 50)),
    ((-3, -1, 1, 3), 108, (100, 100, 100, 95, 81, 37)),
    ((-4, -1, 1, 4), 96, (100, 100, 100, 96, 85, 47)),
)
Levels = int | Sequence[int]


def run(folder: Path, quick: bool) -> Iterator[Claim]:
    # A chart has many points, so each gets fewer sets than a claim does.
    trials, charted = (300, 30) if quick else (2000, 200)
    yield from _table(folder, trials)
    yield from _printed_matrices(folder)
    _charts(folder, charted)
    yield from _rates(trials)
    yield from _single_neuron(folder, charted)
    yield from _capacity_by_size(folder, charted)


def _rate(
    size: int, count: int, levels: Levels, spacing: float, trials: int, **options: Any
) -> Share:
    (found,) = multilevel.sweep(
        [size], [count], [levels], [spacing], trials, ceiling=False, **options
    )
    return Share(found.rate, found.interval)


def _table(folder: Path, trials: int) -> Iterator[Claim]:
    rows = []
    for levels, spacing, printed in _TABLE:
        found = [
            _rate(7, count, levels, spacing, trials, limits=(1, 100, 1)) for count in range(1, 7)
        ]
        rows.append([levels, spacing, *(format_share(*share) for share in found)])
        for count, paper, share in list(zip(range(1, 7), printed, found, strict=True))[1:]:
            statement = f"{count} patterns, levels {levels}" + f", t={spacing}" * (spacing > 1)
            yield sampled("Table 1.1", statement, paper / 100, _PAPER_SETS, share)
    text = markdown_table(["levels", "spacing", *map(str, range(1, 7))], rows)
    (folder / "stowe-kak-table-1.1.md").write_text(text, encoding="utf-8")


def _printed_matrices(folder: Path) -> Iterator[Claim]:
    printed = json.loads(Path(__file__).with_name("printed_matrices.json").read_text("utf-8"))
    figure, panels = new_figure(1, 2, "The printed matrices")
    numbers = {}
    for panel, name in zip(panels, ("4.5", "4.12"), strict=True):
        case = printed[name]
        levels = case["levels"]
        levels = multilevel.signed_levels(levels) if isinstance(levels, int) else levels
        thresholds = multilevel.even_thresholds(len(levels), case["spacing"])
        memory = ham.AssociativeMemory(
            ham.HebbianLayer.from_weight(case["matrix"]),
            ham.MultilevelThreshold(levels, thresholds),
        )
        numbers[name] = stored = (memory.recall(case["patterns"]).steps == 0).tolist()
        reach = np.abs(case["matrix"]).max()
        figure.colorbar(panel.imshow(case["matrix"], cmap="RdBu", vmin=-reach, vmax=reach))
        panel.set(title=f"Fig. {name}: stores {sum(stored)} of {len(stored)}")
        panel.grid(False)
        statement = f"Patterns that the printed matrix stores, of {len(stored)}"
        yield near(f"Fig. {name}", statement, sum(case["stored"]), sum(stored), 0)
    keep(folder, "stowe-kak-4.5-4.12", figure, numbers)


def _charts(folder: Path, trials: int) -> None:
    def chart(name: str, along: str, **axes: Any) -> None:
        """Sweep the paper's rule. Seven patterns in seven neurons, unless `axes` say otherwise."""
        limits = axes.pop("limits", multilevel.Limits())
        axes = {"size": [7], "count": [7], **axes}
        points = []
        for values in itertools.product(*axes.values()):
            case = dict(zip(axes, values, strict=True))
            count = case["count"] or case["size"]
            levels = case.get("levels") or (-case["outer level"], -1, 1, case["outer level"])
            (found,) = multilevel.sweep(
                [case["size"]], [count], [levels], [case["spacing"]], trials, limits=limits
            )
            points.append(Point(case, found.rate, found.interval, found.ceiling))
        fixed = [f"{key} {values[0]}" for key, values in axes.items() if len(values) == 1]
        title = ", ".join(fixed).replace("count None", "count = size")
        figure, (panel,) = new_figure(title=f"Fig. {name}: {title}")
        draw_sweep(panel, points, "share of sets stored", "ceiling", along)
        keep(folder, f"stowe-kak-{name}", figure, [point._asdict() for point in points])

    for name, outer in (("4.1", 2), ("4.2", 3), ("4.3", 4)):
        levels = [(-outer, -1, 1, outer)]
        chart(name, "count", count=range(1, 7), levels=levels, spacing=(24, 50, 100, 300))
    chart(
        "4.4",
        "count",
        size=[10],
        count=range(6, 16),
        levels=[(-4, -1, 1, 4)],
        spacing=[300],
        limits=(10, 100, 10),
    )
    chart("4.6", "spacing", levels=[_FOUR], spacing=(5, 10, 15, 20, 30, 40, 50, 60, 1000, 10_000))
    outer_levels = {"outer level": (2, 4, 8, 16, 32, 48, 64, 80, 96, 109, 128)}
    chart("4.7", "outer level", **outer_levels, spacing=[100_000])
    spacings = (20, 50, 100, 200, 300, 1000, 3000, 10_000)
    chart("4.8", "spacing", levels=[(-3, -2, -1, 1, 2, 3), (-4, -2, -1, 1, 2, 4)], spacing=spacings)
    chart("4.9", "spacing", levels=[(-5, -3, -1, 1, 3, 5), (-9, -5, -1, 1, 5, 9)], spacing=spacings)
    chart("4.10", "spacing", levels=[8], spacing=(*spacings, 1_000_000))
    chart("4.11", "levels", levels=(4, 6, 8, 12, 20, 40, 80, 256), spacing=[100_000])
    for name, spacing in (("4.13", 10_000), ("4.14", 100_000), ("4.15", 1_000_000)):
        levels = (4, 8, 16, 60, 120, 200, 360, 600, 1100, 1600, 2400, 4000)
        chart(name, "levels", count=[1], levels=levels, spacing=[spacing])
    chart(
        "6.1", "levels", size=(7, 10, 15, 20), count=[None], levels=(2, 4, 6, 10), spacing=[10_000]
    )


def _rates(trials: int) -> Iterator[Claim]:
    best = {}
    for name, outer, spacing in (("4.1", 2, 50), ("4.2", 3, 300), ("4.3", 4, 100)):
        best[outer] = _rate(7, 6, (-outer, -1, 1, outer), spacing, trials)
        statement = f"6 patterns, outer level {outer}, t={spacing}"
        yield at_least(f"Fig. {name}", statement, 0.9, best[outer], _PAPER_SETS)
    yield above("Chapter IV", "Outer level 4 stores more often than 3", best[4], best[3])
    rare = _rate(10, 14, (-4, -1, 1, 4), 300, trials, limits=(10, 100, 10))
    statement = "14 patterns in 10 neurons store only rarely"
    yield Claim("Fig. 4.4", statement, "one set", format_share(*rare), rare.interval[1] < 0.05)

    for source, levels, spacing, paper in (
        ("Fig. 4.6", 4, 50, 0.41),
        ("Fig. 4.8", 6, 300, 0.3),
        ("Fig. 4.10", 8, 200, 0.2),
        ("Fig. 4.12", 256, 100_000, 0.005),
    ):
        statement = f"7 patterns in 7 neurons, {levels} levels, spacing {spacing:,}"
        claim = sampled(source, statement, paper, _PAPER_SETS, _rate(7, 7, levels, spacing, trials))
        ceiling = _rate(7, 7, levels, spacing, trials, method="solver", bias=False)
        # No weights can beat the ceiling, so a figure above it can only be a lucky sample.
        yield claim._replace(
            ours=f"{claim.ours}; ceiling {format_share(*ceiling)}",
            holds=claim.holds and paper <= ceiling.interval[1],
        )
    plateau = _rate(7, 7, 4, 1000, trials)
    statement = "With wide thresholds (t=1,000), 4 levels level off"
    holds = plateau.interval[1] >= 0.3 and plateau.interval[0] <= 0.5
    yield Claim("Fig. 4.6", statement, "30 to 50%", format_share(*plateau), holds)
    outer = _rate(7, 7, (-109, -1, 1, 109), 100_000, trials // 4)
    yield sampled("Fig. 4.7", "Outer level 109 never stores, t=100,000", 0, _PAPER_SETS, outer)
    many = _rate(7, 7, 42, 100_000, trials // 4)
    statement = "Past 40 levels, 7 patterns almost never store"
    yield Claim("Fig. 4.11", statement, "near 0", format_share(*many), many.interval[0] < 0.05)
    searched = _rate(7, 7, 4, 50, trials // 2, adjustments=6)
    yield sampled(
        "Chapter IV", "Varying the thresholds adds little to 41%", 0.42, _PAPER_SETS, searched
    )
    for name, levels, spacing in (
        ("4.13", 120, 10**4),
        ("4.14", 360, 10**5),
        ("4.15", 1100, 10**6),
    ):
        statement = f"One pattern of {levels:,} levels, spacing {spacing:,}"
        alone = _rate(7, 1, levels, spacing, trials)
        yield at_least(f"Fig. {name}", statement, 0.9, alone, _PAPER_SETS)
    yield near("Chapter VII", "Bits in that pattern", 70, multilevel.bits_stored(1, 7, 1100))

    larger, smaller = (_rate(size, size, 4, 10_000, trials // 2) for size in (10, 7))
    yield above("Fig. 6.1", "10 patterns in 10 store more often than 7 in 7", larger, smaller)
    fullest = _rate(35, 36, 4, 100, trials)
    yield at_least("Fig. 6.2", "36 patterns in 35 neurons, t=100", 0.95, fullest, _PAPER_SETS)
    yield near("Fig. 6.2", "Bits in them", 2520, multilevel.bits_stored(36, 35, 4), 0)
    lone = _rate(50, 1, 4, 100, trials)
    statement = "At N=50, even one pattern stores under 95% of the time"
    yield Claim("Fig. 6.2", statement, "yes", format_share(*lone), lone.interval[1] < 0.95)


def _single_neuron(folder: Path, trials: int) -> Iterator[Claim]:
    found = {}
    for size, count in itertools.product((7, 10, 15, 20), (2, 4, 6, 8)):
        levels, shares = multilevel.signed_levels(count), []
        thresholds = multilevel.even_thresholds(count, 10_000)
        generator = seeded(0, "seeds")
        for patterns in multilevel.distinct_patterns(
            4, size, levels, networks=trials, generator=generator
        ):
            storage = multilevel.store(patterns, levels, thresholds, method="delta")
            if storage.stored.any():
                recalled = multilevel.find_seeds(storage.memory).any(-1)
                shares.append(recalled[storage.stored].to(torch.float64).mean())
        found[size, count] = share_across(shares)
    points = [
        Point({"size": size, "levels": count}, *share, None)
        for (size, count), share in found.items()
    ]
    figure, (panel,) = new_figure(title="Fig. 5.1: recall from one neuron, 4 patterns")
    draw_sweep(panel, points, "share of stored patterns recalled", "", "levels")
    keep(folder, "stowe-kak-5.1", figure, [point._asdict() for point in points])
    statement = "From one neuron, 2 levels recall more than 4 (N=7, M=4)"
    yield above("Fig. 5.1", statement, found[7, 2], found[7, 4])


def _capacity_by_size(folder: Path, trials: int) -> Iterator[Claim]:
    def most_patterns(size: int, method: str) -> int:
        loads = (0.25, 0.5, 0.7, 0.85, 1, 1.1)
        for count in sorted({1, size + 1, *(round(load * size) for load in loads)}, reverse=True):
            # A few sets rule most counts out, and failing sets are the slow ones.
            rate = partial(_rate, size, count, 4, 100, method=method)
            if rate(6).mean > 0.5 and rate(trials).mean >= 0.95:
                return count
        return 0

    sizes = (7, 10, 15, 20, 25, 30, 35, 40, 45, 50, 60)
    lines = {
        method: [most_patterns(size, method) / size for size in sizes]
        for method in ("delta", "normalised")
    }
    figure, (panel,) = new_figure(title="Fig. 6.2: the most patterns that store 95% of the time")
    for label, line in lines.items():
        panel.plot(sizes, line, "o-", ms=3, label=label)
    panel.set(xlabel="size", ylabel="count / size")
    panel.legend()
    keep(folder, "stowe-kak-6.2", figure, {"size": sizes, **lines})
    loads = dict(zip(sizes, lines["delta"], strict=True))
    last = max(size for size, load in loads.items() if load >= 0.8)
    after = min([size for size in sizes if size > last], default=last)
    ours = (
        f"count / size falls from {loads[last]:.2f} at N={last} to {loads[after]:.2f} at N={after}"
    )
    yield Claim("Fig. 6.2", "Capacity collapses abruptly", "yes", ours, loads[after] < 0.3)
    yield near("Fig. 6.2", "The largest N before the collapse, in steps of 5", 35, last)
