"""Recall as weights and neurons fail at random after storing, beside a lookup with the same faults.

A failed weight is zero. A failed neuron is stuck at the background, and its position is not scored.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import report, start
from hamtorch.plots.figures import new_figure, save_figure
from hamtorch.support.seeds import seeded

_COUNT, _FLIPS, _REPEATS, _STEPS = 50, 78, 2, 12
_SHARES = (0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)


class _Faults(NamedTuple):
    weights: float
    neurons: float
    generator: torch.Generator

    def working(self, share: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator) >= share


def _recurrent(
    memory: ham.AssociativeMemory, faults: _Faults, probes: Tensor, alive: Tensor
) -> Tensor:
    connections = memory.layer.connection_list()
    working = faults.working(faults.weights, len(connections.weights))
    broken = connections._replace(weights=connections.weights * working)
    step = ham.AssociativeMemory(
        ham.CompactLayer.from_connections(broken, memory.layer.centre, None), memory.threshold
    )
    for _ in range(_STEPS):
        probes = step(probes) * alive
    return probes


def _winner(
    patterns: Tensor, reads: Tensor, faults: _Faults, probes: Tensor, alive: Tensor
) -> Tensor:
    """A neuron for each pattern scores the positions that it `reads`. The best is read out."""
    weights = (2 * patterns - 1) * reads * faults.working(faults.weights, *patterns.shape)
    scores = ((2 * probes - 1) * alive) @ weights.T - weights.abs() @ alive.float()
    scores[:, ~faults.working(faults.neurons, len(patterns))] = -torch.inf
    # The readout has a connection only where a pattern differs from the commonest value.
    usual = patterns.mean(0).round()
    readout = torch.where(faults.working(faults.weights, *patterns.shape), patterns, usual)
    return readout[scores.argmax(1)]


def _recall(recall: Callable, patterns: Tensor, faults: _Faults) -> float:
    targets, alive = patterns.repeat(_REPEATS, 1), faults.working(faults.neurons, patterns.shape[1])
    probes = ham.corrupt(targets, _FLIPS, generator=faults.generator) * alive
    return float((recall(faults, probes, alive) == targets)[:, alive].all(1).float().mean())


@torch.no_grad()
def main() -> None:
    folder, quick = start("faults", __doc__)
    patterns = data.digits(_COUNT, 0).flatten(1).float()
    store = partial(ham.store, patterns, noise=0.1)
    reads = torch.zeros_like(patterns).scatter_(1, store(32, hidden=True).sources.long(), 1)
    methods = {
        "5,000 connections": partial(_recurrent, store(connections=5000)),
        "fan-in 39": partial(_recurrent, store(39)),
        "fan-in 39, trained for weight noise": partial(
            _recurrent, store(39, wiring=ham.Wiring(weight_noise=0.15))
        ),
        "fan-in 157": partial(_recurrent, store(157)),
        "hidden neurons, fan-in 32": partial(_winner, patterns, reads),
        "full lookup": partial(_winner, patterns, torch.ones_like(patterns)),
    }
    figure, panels = new_figure(1, 2, f"{_COUNT} digits from 10% flips, with faults after storing")
    trials, rows = 3 if quick else 20, []
    for panel, part in zip(panels, ("weights", "neurons"), strict=True):
        for name, recall in methods.items():
            means = []
            for share in _SHARES:
                rates = (share, 0.0) if part == "weights" else (0.0, share)
                draws = (_Faults(*rates, seeded(trial, "faults")) for trial in range(trials))
                means.append(sum(_recall(recall, patterns, each) for each in draws) / trials)
            panel.plot(range(len(_SHARES)), means, marker="o", label=name)
            rows.append([part, name, *(f"{mean:.1%}" for mean in means)])
        panel.set_xticks(range(len(_SHARES)), [f"{100 * share:g}%" for share in _SHARES])
        panel.set(xlabel=f"{part} that fail", ylabel="share recalled exactly", ylim=(-0.03, 1.03))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    save_figure(figure, folder / "faults.png")
    report(folder / "results.md", ["Failing", "Memory", *(f"{100 * s:g}%" for s in _SHARES)], rows)


if __name__ == "__main__":
    main()
