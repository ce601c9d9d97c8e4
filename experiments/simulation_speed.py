"""Times `simulate` beside loops over NumPy and torchhd's Hopfield memory, and profiles it."""

from functools import partial

import numpy as np
import torch
import torchhd

import hamtorch as ham
from experiments.common import best_times, report, start


def _numpy_loop(size: int, count: int, min_weight: int, trials: int) -> float:
    generator, hits = np.random.default_rng(0), 0
    for _ in range(trials):
        patterns = generator.integers(2, size=(count, size)).astype(np.float32) * 2 - 1
        weight = patterns.T @ patterns
        np.fill_diagonal(weight, 0)
        weight *= np.abs(weight) >= min_weight
        hits += ((patterns @ weight > 0) == (patterns > 0)).all(1).sum()
    return hits / (trials * count)


def _torchhd_loop(size: int, count: int, min_weight: int, trials: int) -> float:
    generator, hits = torch.Generator().manual_seed(0), 0
    for _ in range(trials):
        patterns = torch.randint(2, (count, size), generator=generator) * 2.0 - 1
        memory = torchhd.memory.Hopfield(size)
        memory.write(patterns)
        memory.memory.mul_(memory.memory.abs() >= min_weight)
        hits += int(((memory.read(patterns) > 0) == (patterns > 0)).all(1).sum())
    return hits / (trials * count)


def _simulate(size: int, count: int, min_weight: int, trials: int) -> float:
    return ham.simulate(size, count, min_weight, trials=trials).recall


def main() -> None:
    folder, quick = start("simulation-speed", __doc__)
    trials, rows = 500 if quick else 10_000, []
    methods = {"`simulate`": _simulate, "NumPy loop": _numpy_loop, "torchhd loop": _torchhd_loop}
    for case in ((60, 6, 4), (150, 10, 4)):
        calls = {name: partial(method, *case, trials) for name, method in methods.items()}
        seconds = best_times(calls)
        for name, time in seconds.items():
            ratio = time / seconds["`simulate`"]
            rows.append(
                [case, name, f"{calls[name]():.1%}", f"{trials / time:,.0f}", f"{ratio:.1f}"]
            )
    header = ["Case", "Method", "Recall", "Networks a second", "Time over `simulate`"]
    report(folder / "results.md", header, rows)

    with torch.profiler.profile() as profile:
        _simulate(60, 6, 4, trials)
    times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    slowest = sorted(times, key=times.__getitem__, reverse=True)[:6]
    shares = [[name, f"{times[name] / sum(times.values()):.0%}"] for name in slowest]
    report(folder / "profile.md", ["Operation", "Share of the time"], shares)


if __name__ == "__main__":
    main()
