"""Reproduces Amit, Gutfreund and Sompolinsky's figures for Hopfield networks, and judges them."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import brentq, minimize_scalar
from scipy.special import erf
from torch import Tensor

import hamtorch as ham
from experiments.common import report, start
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.support.seeds import seeded

# What is checked, theory's figure, ours, and how far apart the two may be.
Check = tuple[str, float, float, float]


def pure_overlap(temperature: float) -> float:
    """The largest solution of m = tanh(m / T)."""
    return brentq(lambda m: np.tanh(m / temperature) - m, 1e-9, 1) if temperature < 1 else 0.0


def mixture_overlap(temperature: float) -> float:
    """Each overlap of a mixture of three: m = (tanh(3m / T) + tanh(m / T)) / 4."""
    return brentq(lambda m: np.tanh(np.array([3, 1]) * m / temperature).sum() / 4 - m, 1e-9, 1)


def melting_point() -> float:
    """The temperature at which a mixture of three stops being a minimum of the free energy."""

    def curvature(temperature: float) -> float:
        # Along the direction that trades one pattern for another, only the neurons at which
        # those two differ take part. Their field is ±m.
        return temperature - (1 - np.tanh(mixture_overlap(temperature) / temperature) ** 2)

    return brentq(curvature, 0.3, 0.9)


def critical_load() -> float:
    """The largest count / size with a retrieval state, in the replica-symmetric theory."""

    def minus_load(y: float) -> float:
        return -((erf(y) / y - 2 / np.sqrt(np.pi) * np.exp(-y * y)) ** 2) / 2

    return -minimize_scalar(minus_load, bounds=(0.5, 3), method="bounded").fun


def heated(memory: ham.Memory, probes: Tensor, temperature: float, passes: int) -> Tensor:
    """The overlaps (probes, count) after `passes` of random updates, one neuron at a time."""
    generator = seeded(0, "heat", str(temperature))
    end = memory.recall(
        probes, passes, asynchronous=True, temperature=temperature, generator=generator
    )
    return memory.overlaps(end.state)


def one_pattern(folder: Path, quick: bool) -> Iterator[Check]:
    size, chains = (512, 8) if quick else (4096, 16)
    pattern = ham.random_patterns(1, size, generator=seeded(0, "one"))
    memory = ham.AssociativeMemory.from_patterns(pattern)
    # At T = 1 itself, a finite network's overlap wanders by about size^-1/4, so it is left out.
    temperatures = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.5]
    measured = [
        float(heated(memory, pattern.repeat(chains, 1), t, 60).mean()) for t in temperatures
    ]

    figure, (panel,) = new_figure(title=f"One pattern in {size:,} neurons")
    fine = np.linspace(0.02, 1.5, 300)
    panel.plot(fine, [pure_overlap(t) for t in fine], "k--", lw=1, label="m = tanh(m / T)")
    panel.plot(temperatures, measured, "o", label="measured")
    panel.set(xlabel="temperature", ylabel="overlap")
    panel.legend()
    save_figure(figure, folder / "hopfield-temperature.png")
    worst, overlap = max(
        zip(temperatures, measured, strict=True), key=lambda at: abs(at[1] - pure_overlap(at[0]))
    )
    name = f"One pattern's overlap at T = {worst}, the worst of {len(temperatures)} temperatures"
    yield name, pure_overlap(worst), overlap, 0.03


def mixtures(folder: Path, quick: bool) -> Iterator[Check]:
    sizes, chains = ((256, 512), 8) if quick else ((512, 1024, 2048, 4096), 32)
    temperatures = [0.1, 0.2, *np.arange(0.26, 0.49, 0.02).round(2).tolist(), 0.6]
    figure, (course, limit) = new_figure(1, 2, "A mixture of three patterns")

    def melt(patterns: Tensor) -> tuple[float, float, Tensor]:
        """The cold overlap furthest from a half, the melting point, and the ranked overlaps."""
        memory = ham.AssociativeMemory.from_patterns(patterns)
        mixture = patterns.sum(0, keepdim=True).sign()
        cold = memory.overlaps(memory.recall(mixture, asynchronous=True).state)[0]
        ends = [heated(memory, mixture.repeat(chains, 1), t, 30) for t in temperatures]
        ranked = torch.stack(ends).sort(descending=True).values
        # A melted mixture has slid into one of its patterns.
        melted = (ranked[..., 0] - ranked[..., 2] > 0.5).double().mean(1).numpy()
        furthest = float(cold[(cold - 0.5).abs().argmax()])
        return furthest, _crossing(temperatures, melted, 0.5), ranked.mean(1)

    # The theory is for endless size, at which each combination of three signs is equally common.
    # Random patterns miss that by size^-1/2, which tilts the mixture and melts it sooner.
    bits = torch.arange(3).unsqueeze(1)
    runs = [melt((torch.arange(size) >> bits & 1) * 2.0 - 1) for size in sizes]
    cold, tilted, _ = melt(ham.random_patterns(3, sizes[-1], generator=seeded(0, "mix")))
    name = f"A mixture's overlap furthest from a half, {sizes[-1]:,} neurons, random patterns"
    yield name, 0.5, cold, 0.03
    yield "The same, orthogonal patterns", 0.5, runs[-1][0], 0.001

    # A mixture's barrier is size × (melting point - T)². It falls until noise crosses it.
    points, smallness = [point for _, point, _ in runs], np.array(sizes) ** -0.5
    slope, endless = np.polyfit(smallness, points, 1)
    yield "Melting point of a mixture, extrapolated to endless size", melting_point(), endless, 0.02
    rows = [
        ["orthogonal", f"{n:,}", f"{point:.3f}"] for n, point in zip(sizes, points, strict=True)
    ]
    rows.append(["random", f"{sizes[-1]:,}", f"{tilted:.3f}"])
    report(folder / "melting.md", ["Patterns", "Neurons", "T at which half melt"], rows)

    for line, label in zip(runs[-1][2].T, ("largest", "middle", "smallest"), strict=True):
        course.plot(temperatures, line, "o-", ms=3, label=label)
    below, above = np.linspace(0.1, melting_point()), np.linspace(melting_point(), 0.6)
    theory = [*map(mixture_overlap, below), *map(pure_overlap, above)]
    course.plot([*below, *above], theory, "k--", lw=1, label="theory, largest")
    course.set(title=f"{sizes[-1]:,} neurons", xlabel="temperature", ylabel="overlap")
    limit.plot(smallness, points, "o", label="measured")
    limit.axline((0, endless), slope=slope, lw=1, label="straight line")
    limit.plot(0, melting_point(), "k*", ms=10, label="theory, 0.46")
    limit.set(title="Half melt in 30 passes", xlabel="1 / √size", ylabel="temperature")
    for panel in (course, limit):
        panel.legend(fontsize="small")
    save_figure(figure, folder / "hopfield-mixtures.png")


def capacity(folder: Path, quick: bool) -> Iterator[Check]:
    figure, (sizes, priors) = new_figure(1, 2, "Recall from the stored patterns, until it settles")
    rows, lines = [], {}
    loads = np.arange(0.1, 0.205, 0.01)
    for size, trials in (
        ((250, 4), (500, 2)) if quick else ((500, 40), (1000, 10), (2000, 3), (4000, 1))
    ):
        lines[size] = _overlaps(size, loads, "hebb", trials)
        sizes.plot(loads, lines[size], "o-", ms=3, label=f"{size:,} neurons")
        rows.append(["hebb", f"{size:,}", *_collapse(loads, lines[size])])
    name = f"Load at which Hebbian overlap falls below theory's 0.967, {size:,} neurons"
    yield name, critical_load(), _crossing(loads, -lines[size], -0.967), 0.015

    size, loads = 100 if quick else 400, np.arange(0.05, 0.96, 0.05)
    for prior in ("hebb", "storkey", "projection"):
        line = _overlaps(size, loads, prior, 2)
        priors.plot(loads, line, "o-", ms=3, label=prior)
        rows.append([prior, size, *_collapse(loads, line)])
    for panel, title in ((sizes, "Hebb's rule"), (priors, f"{size} neurons")):
        panel.axvline(critical_load(), color="k", ls="--", lw=1, label="theory, 0.138")
        panel.set(title=title, xlabel="load (count / size)", ylabel="final overlap")
        panel.legend(fontsize="small")
    save_figure(figure, folder / "hopfield-capacity.png")
    header = ["Prior", "Neurons", "Load at an overlap of 0.967", "At 0.7"]
    report(folder / "capacity.md", header, rows)


def _overlaps(size: int, loads: np.ndarray, prior: str, trials: int) -> np.ndarray:
    counts = (loads * size).round().astype(int)
    found = ham.sweep(size, counts, trials=trials, prior=prior, settled=True, max_steps=100)
    return np.array([each.overlap for each in found])


def _collapse(loads: np.ndarray, overlaps: np.ndarray) -> list[str]:
    points = (_crossing(loads, -overlaps, -level) for level in (0.967, 0.7))
    return [f"over {loads[-1]:.2f}" if np.isnan(point) else f"{point:.3f}" for point in points]


def _crossing(places: "np.ndarray | list[float]", values: np.ndarray, level: float) -> float:
    """Where `values` first rise to `level`, along a straight line between two `places`."""
    after = int(np.argmax(values >= level))
    if after == 0:
        return np.nan
    return float(np.interp(level, values[after - 1 : after + 1], places[after - 1 : after + 1]))


def main() -> None:
    folder, quick = start("hopfield", __doc__)
    checks = [check for part in (one_pattern, mixtures, capacity) for check in part(folder, quick)]
    holds = [abs(ours - theory) <= allowed for _, theory, ours, allowed in checks]
    rows = [
        [name, f"{theory:.3f}", f"{ours:.3f}", allowed, "holds" if held else "**does not hold**"]
        for (name, theory, ours, allowed), held in zip(checks, holds, strict=True)
    ]
    report(folder / "results.md", ["Check", "Theory", "Ours", "Allowed", "Verdict"], rows)
    sys.exit(not (all(holds) or quick))


if __name__ == "__main__":
    main()
