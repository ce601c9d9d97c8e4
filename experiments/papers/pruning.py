"""The thesis's chapter II: Figs. 2.1 to 2.9."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

import hamtorch as ham
from experiments.papers.claims import Claim, at_least, keep, near, sampled
from hamtorch import theory
from hamtorch.plots.figures import new_figure
from hamtorch.plots.sweeps import Point, draw_sweep
from hamtorch.support.intervals import Share
from hamtorch.support.seeds import seeded


def run(folder: Path, quick: bool) -> Iterator[Claim]:
    trials = 300 if quick else 3000
    yield from _weight_histograms(folder)
    yield from _signal_of_each_weight(folder, networks=trials // 15)
    yield from _connections_needed(folder, trials)
    yield from _fewest_connections(folder)
    yield from _error_correction(folder, trials)


def _hebbian(size: int, count: int, networks: int) -> tuple[torch.Tensor, ham.HebbianLayer]:
    patterns = ham.random_patterns(count, size, networks=networks, generator=seeded(0, "patterns"))
    return patterns, ham.HebbianLayer.from_patterns(patterns, ensemble=True)


def _weight_histograms(folder: Path) -> Iterator[Claim]:
    figure, panels = new_figure(1, 2, "Fig. 2.1: the weights of 100 neurons")
    numbers, worst = {}, 0.0
    for panel, count in zip(panels, (10, 11), strict=True):
        _, layer = _hebbian(100, count, 100)
        weights = layer.weight[layer.mask]
        values, gaussian = theory.weight_distribution(count, "gaussian")
        exact = theory.weight_distribution(count)[1]
        found = [float((weights == value).double().mean()) for value in values]
        panel.bar(values, found, color="lightgrey", label="simulated")
        panel.plot(values, gaussian, "o-", ms=3, label="Eq. 2.2")
        panel.plot(values, exact, "x", label="binomial")
        panel.set(title=f"{count} patterns", xlabel="weight", ylabel="share")
        panel.legend()
        numbers[count] = np.column_stack([values, found, gaussian, exact]).tolist()
        worst = max(worst, np.abs(gaussian - found).max())
    keep(folder, "thesis-2.1", figure, numbers)
    statement = "Eq. 2.2 gives each weight's share, to a point"
    yield Claim("Fig. 2.1", statement, "yes", f"{100 * worst:.2f} points at worst", worst < 0.01)


@torch.no_grad()
def _signal_of_each_weight(folder: Path, networks: int) -> Iterator[Claim]:
    patterns, layer = _hebbian(200, 20, networks)
    each, top = theory.weight_signal(200, 20), theory.largest_weight(200, 20)
    magnitudes, found = each.magnitude[:-1], []
    for magnitude in magnitudes:
        weight = torch.where(layer.weight.abs() == magnitude, layer.weight, 0)
        fields = patterns @ weight.mT * patterns
        # Eq. 2.10 is for a given number of such weights, so their chance number is left out.
        inputs = (weight != 0).sum(-1).unsqueeze(-2)
        noise = (fields - inputs * fields.sum() / inputs.expand_as(fields).sum()).std()
        found.append([float(fields.mean()), float(noise), float(fields.mean() / noise)])
    simulated = np.nan_to_num(np.array(found).T)
    predicted = np.array([each.signal, each.noise, each.ratio])[:, :-1]

    figure, panels = new_figure(1, 3, "20 patterns in 200 neurons, one weight magnitude at a time")
    titles = ("Fig. 2.2: signal", "Fig. 2.3: noise", "Fig. 2.4: C")
    for panel, title, ours, theirs in zip(panels, titles, simulated, predicted, strict=True):
        panel.plot(magnitudes, ours, "o", label="simulated")
        panel.plot(magnitudes, theirs, "--", label="Eq. 2.10")
        panel.set(title=title, xlabel="weight magnitude", xticks=magnitudes)
        panel.legend()
    numbers = {"magnitude": magnitudes, "simulated": simulated, "predicted": predicted}
    keep(folder, "thesis-2.2-2.4", figure, {name: row.tolist() for name, row in numbers.items()})

    yield near("Eq. 2.12", "D_T at (200, 20)", 13, top, within=0.05)
    worst = np.abs(predicted[2] / simulated[2] - 1)[magnitudes <= top].max()
    statement = "Up to D_T, each magnitude's C follows theory, to a tenth"
    yield Claim("Figs. 2.2-2.4", statement, "yes", f"{worst:.1%} off at worst", worst < 0.1)


def _thesis_plan(size: int, count: int, recall: float) -> theory.Plan | None:
    if theory.recall_probability(size, count, 1, method="thesis") < recall:
        return None
    return theory.design(count, recall, size, method="thesis")


def _simulated_connections(size: int, count: int, recall: float, trials: int) -> float | None:
    """The connections at the largest cutoff whose simulated recall is high enough."""
    best = None
    for cutoff in range(2 - count % 2, count + 1, 2):
        found = ham.simulate(size, count, cutoff, trials=trials)
        if found.recall < recall:
            break
        best = found.connections
    return best


def _connections_needed(folder: Path, trials: int) -> Iterator[Claim]:
    by_size = [(size, 10) for size in range(125, 501, 25)]
    charts: dict[str, tuple[Sequence[tuple[int, int]], float, int]] = {
        "Fig. 2.5: 10 patterns": (by_size, 0.94, 0),
        "Fig. 2.6: 10 patterns": (by_size, 0.98, 0),
        "Fig. 2.7: 200 neurons": ([(200, count) for count in range(5, 16)], 0.96, 1),
    }
    figure, panels = new_figure(1, 3, "The connections needed for a recall P")
    numbers = {}
    for panel, (title, (cases, recall, axis)) in zip(panels, charts.items(), strict=True):
        plans = [_thesis_plan(*case, recall) for case in cases]
        # The thesis sets simulation beside theory at a slightly higher recall.
        higher = min(recall + 0.02, 0.99)
        lines = {
            f"thesis's theory, P = {recall:.0%}": [plan and plan.connections for plan in plans],
            f"simulated, P = {higher:.0%}": [
                _simulated_connections(*case, higher, trials // 3) for case in cases
            ],
        }
        for label, line in lines.items():
            panel.plot([case[axis] for case in cases], line, "o-", ms=3, label=label)
        panel.set(title=title, xlabel=("size", "count")[axis], ylabel="connections")
        panel.legend(fontsize="small")
        numbers[title] = {"size and count": cases, **lines}
    keep(folder, "thesis-2.5-2.7", figure, numbers)

    plans = {size: theory.design(10, 0.94, size, method="thesis") for size, _ in by_size}
    for first, last, cutoff in ((125, 125, 2), (150, 250, 4), (275, 500, 6)):
        found = sorted({plans[size].min_weight for size in range(first, last + 1, 25)})
        statement = f"Cutoff for M=10, P=94%, N={first}" + f" to {last}" * (last > first)
        yield Claim(
            "Fig. 2.5", statement, str(cutoff), ", ".join(map(str, found)), found == [cutoff]
        )
    for size in (150, 275):
        yield near("Fig. 2.5", f"Connections at N={size}", 7500, plans[size].connections)
    found = ham.simulate(150, 10, 4, trials=trials)
    statement = "The 94% design at N=150 recalls two points more in simulation"
    yield sampled("Fig. 2.5", statement, 0.96, 500, Share(found.recall, found.interval))
    for count, cutoff, recall in ((5, 5, 0.96), (5, 5, 0.955), (6, 4, 0.96)):
        ours = theory.design(count, recall, 200, method="thesis").min_weight
        yield near("Fig. 2.7", f"Cutoff for N=200, M={count}, P={100 * recall:g}%", cutoff, ours, 0)


def _fewest_connections(folder: Path) -> Iterator[Claim]:
    counts = range(10, 31, 2)
    lines = {
        "(10 M)²": [100 * count**2 for count in counts],
        "thesis's theory": [
            theory.design(count, 0.95, method="thesis", size_step=25).connections
            for count in counts
        ],
        "refined theory": [theory.design(count, 0.95).connections for count in counts],
    }
    figure, (panel,) = new_figure(title="Fig. 2.8: the fewest connections for 95% recall")
    for label, line in lines.items():
        panel.plot(counts, line, "o-", ms=3, label=label)
    panel.set(xlabel="count", ylabel="connections", xticks=counts)
    panel.legend()
    keep(folder, "thesis-2.8", figure, {"count": list(counts), **lines})
    for count, fewest in list(zip(counts, lines["thesis's theory"], strict=True))[::5]:
        statement = f"M={count} needs about (10M)² connections, to 30%"
        yield near("Fig. 2.8", statement, 100 * count**2, fewest, within=0.3)
    statement = "M=10, P=94% cannot be had for much under 7,500 connections"
    plan = theory.design(10, 0.94, confirm=True)
    assert plan.simulation is not None
    ours = f"{plan.connections:,} connections recall {plan.simulation.recall:.1%}"
    yield Claim("Section 2.5", statement, "7,500", ours, plan.connections > 0.9 * 7500)


def _error_correction(folder: Path, trials: int) -> Iterator[Claim]:
    points = []
    for size, cutoff, printed in ((125, 2, 11686), (175, 4, 10461), (325, 6, 11509)):
        flips = sorted({0, 8, size // 40, size // 20, size * 3 // 40, size // 10})
        found = ham.sweep(size, 10, cutoff, flips, trials=trials)
        for row in found:
            predicted = theory.recall_probability(size, 10, cutoff, row.flips)
            settings = {"size, cutoff": (size, cutoff), "flips": row.flips}
            points.append(Point(settings, row.recall, row.interval, predicted))
        case = f"({size}, 10, {cutoff})"
        yield near("Fig. 2.9", f"Connections at {case}", printed, found[0].connections, 0.01)
        for row in (row for row in found if row.flips in (0, 8, size // 10)):
            statement = f"{case} at {row.flips} flips stays within the chart's axis"
            yield at_least("Fig. 2.9", statement, 0.88, Share(row.recall, row.interval))
    figure, (panel,) = new_figure(title="Fig. 2.9: error correction with 10 patterns")
    draw_sweep(panel, points, "one-step recall", "refined theory", along="flips")
    keep(folder, "thesis-2.9", figure, [point._asdict() for point in points])
