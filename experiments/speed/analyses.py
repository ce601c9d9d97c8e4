"""Measuring, comparing, simulating and designing."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from scipy.optimize import linprog

import hamtorch as ham
from experiments import data
from experiments.simulation_speed import numpy_loop
from experiments.speed.race import Plain, Race
from experiments.training_speed import bare_loop


def _flipped(patterns: np.ndarray, flips: int) -> np.ndarray:
    places = np.argpartition(np.random.default_rng(0).random(patterns.shape, np.float32), flips)
    probes = patterns.copy()
    np.put_along_axis(
        probes, places[:, :flips], -np.take_along_axis(probes, places[:, :flips], 1), 1
    )
    return probes


def _measures(count: int, size: int) -> Iterator[Race]:
    patterns = data.random(count, 0, size)
    memory = ham.AssociativeMemory.from_patterns(patterns, fan_in=size // 2)
    plain, flips, case = Plain(memory), size // 20, f"{count} of size {size:,}"
    many = patterns.repeat(1000 // count, 1)
    rows, stored = many.numpy(), patterns.numpy()

    def channel() -> np.ndarray:
        ends = plain.activate(_flipped(rows, flips) @ plain.weight.T)
        return (ends @ stored.T == size).reshape(-1, count, count).mean(0)

    def ends_by_kind() -> np.ndarray:
        ends = plain.iterated(
            np.sign(np.random.default_rng(0).standard_normal((300, size), np.float32))
        )
        return np.abs(ends @ stored.T).max(1) == size

    for call, ours, theirs in (
        ("`corrupt`", partial(ham.corrupt, many, flips), partial(_flipped, rows, flips)),
        (
            "`measure_recall`",
            partial(ham.measure_recall, memory, flips=flips),
            lambda: (plain.iterated(_flipped(rows, flips)) == rows).all(1).mean(),
        ),
        (
            "`information.channel_matrix`",
            partial(ham.information.channel_matrix, memory, flips=flips, repeats=1000 // count),
            channel,
        ),
        (
            "`attractors`",
            partial(ham.attractors, memory, 300, repeats=0, max_steps=50),
            ends_by_kind,
        ),
        (
            "`energy`",
            partial(memory.energy, many),
            lambda: -(rows @ plain.weight * rows).sum(1) / 2,
        ),
    ):
        yield Race(f"{call}, {case}", ours, "NumPy", theirs, REASONS.get(call, ""))


REASONS = {
    "`corrupt`": "it also finds the levels and checks every value",
    "`energy`": "it sums in float64, so that a fall in energy is never lost to rounding",
}


def _scan(count: int, recall: float) -> tuple[float, int, int]:
    """The cheapest design, by trying every fifth size for each cutoff."""
    plans = []
    for cutoff in range(2, count // 2 + 2, 2):
        size = count
        while ham.theory.recall_probability(size, count, cutoff) < recall:
            size += 5
        plans.append((ham.theory.connections(size, count, cutoff), size, cutoff))
    return min(plans)


def _programs(patterns: np.ndarray, edges: np.ndarray, places: np.ndarray) -> None:
    """The widest margin for each neuron, by `linprog`."""
    bounds = np.concatenate([[-1e9], edges, [1e9]])
    for neuron in range(patterns.shape[1]):
        inputs = np.column_stack([np.delete(patterns, neuron, 1), np.ones(len(patterns))])
        rows = np.column_stack([np.vstack([-inputs, inputs]), np.ones(2 * len(inputs))])
        most = np.concatenate([-bounds[places[:, neuron]], bounds[places[:, neuron] + 1]])
        linprog(-np.eye(rows.shape[1])[-1], rows, most, bounds=(None, None))


def races() -> Iterator[Race]:
    yield from _measures(10, 150)
    yield from _measures(50, 1000)
    for case, trials in (((60, 6, 4, 0), 5000), ((150, 10, 4, 0), 2000)):
        ours = partial(ham.simulate, *case, trials=trials)
        yield Race(
            f"`simulate` at {case[:3]}", ours, "NumPy loop", partial(numpy_loop, *case, trials)
        )
    yield Race(
        "`design`, 10 patterns",
        partial(ham.theory.design, 10, 0.95),
        "a scan of sizes",
        partial(_scan, 10, 0.95),
    )
    yield Race(
        "`compare`, one regime",
        partial(ham.compare, regimes=["noisy"]),
        "bare torch loop",
        partial(bare_loop, ham.random_patterns(6, 60, networks=500), 50),
        "it also measures every epoch and 13 levels of damage, logs them and draws a figure",
    )
    patterns = ham.multilevel.distinct_patterns(
        30, 30, (-2, -1, 1, 2), generator=torch.Generator().manual_seed(0)
    )
    stairs = ham.multilevel.store(patterns).memory.threshold.stairs
    places = stairs.indices(patterns, "patterns").numpy()
    yield Race(
        "`multilevel.store`, 30 of size 30",
        partial(ham.multilevel.store, patterns),
        "`linprog` for each neuron",
        partial(_programs, patterns.numpy(), stairs.thresholds.numpy(), places),
        "a second program finds the smallest weights with that margin",
    )
