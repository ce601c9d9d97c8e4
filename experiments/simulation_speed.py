"""Times `simulate` beside loops over NumPy and torchhd, and the theory's growth with size."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchhd

import hamtorch as ham
from experiments.common import best_times, report, start
from hamtorch.support.seeds import seeded

# Size, count, cutoff and flips, and the networks that a loop runs in about a tenth of a second.
_CASES = (
    ((60, 6, 4, 0), 5000),
    ((150, 10, 4, 0), 2000),
    ((175, 10, 4, 17), 1000),
    ((500, 50, 0, 0), 100),
    ((2178, 100, 12, 0), 5),
)


def numpy_loop(size: int, count: int, min_weight: int, flips: int, trials: int) -> float:
    generator, hits = np.random.default_rng(0), 0
    changes = np.where(np.arange(size) < flips, np.float32(-1), np.float32(1))
    for _ in range(trials):
        patterns = generator.integers(2, size=(count, size)).astype(np.float32) * 2 - 1
        # Positions are all alike, so flipping the first ones is as good as a random choice.
        probes = patterns * changes if flips else patterns
        weight = patterns.T @ patterns
        np.fill_diagonal(weight, 0)
        if min_weight:
            weight *= np.abs(weight) >= min_weight
        hits += ((probes @ weight > 0) == (patterns > 0)).all(1).sum()
    return hits / (trials * count)


def _torchhd_loop(size: int, count: int, min_weight: int, flips: int, trials: int) -> float:
    generator, hits = torch.Generator().manual_seed(0), 0
    changes = torch.where(torch.arange(size) < flips, -1.0, 1.0)
    for _ in range(trials):
        patterns = torch.randint(2, (count, size), generator=generator) * 2.0 - 1
        memory = torchhd.memory.Hopfield(size)
        memory.write(patterns)
        if min_weight:
            memory.memory.mul_(memory.memory.abs() >= min_weight)
        recalled = memory.read(patterns * changes if flips else patterns) > 0
        hits += int((recalled == (patterns > 0)).all(1).sum())
    return hits / (trials * count)


def _simulate(size: int, count: int, min_weight: int, flips: int, trials: int) -> float:
    return ham.simulate(size, count, min_weight, flips, trials=trials).recall


def _simulations(folder: Path, quick: bool) -> None:
    rows = []
    methods = {"`simulate`": _simulate, "NumPy loop": numpy_loop, "torchhd loop": _torchhd_loop}
    for case, most in _CASES:
        trials = max(1, most // 10) if quick else most
        calls = {name: partial(method, *case, trials) for name, method in methods.items()}
        ours, *others = best_times(calls, rounds=3, repeats=3, pause=0.15).values()
        recalls = " / ".join(f"{call():.1%}" for call in calls.values())
        ratios = (f"{seconds / ours:.0f}" for seconds in others)
        rows.append([case, f"{trials:,}", recalls, f"{trials / ours:,.0f}", *ratios])
    header = ["Size, count, cutoff, flips", "Networks", "Recall by each", "Networks a second"]
    report(folder / "results.md", [*header, "NumPy's time over ours", "torchhd's"], rows)


def _survival(count: int, flips: int) -> partial:
    patterns = ham.random_patterns(count, 10 * count, generator=seeded(0, "survival"))
    return partial(
        ham.information.survival, ham.AssociativeMemory.from_patterns(patterns), flips=flips
    )


def _growth(folder: Path, quick: bool) -> None:
    design = ham.theory.design
    jobs = {
        "`survival`, 6 in 60 to 60 in 600": (_survival(6, 0), _survival(60, 0)),
        "The same, 100 probes each, 2 to 20 flips": (_survival(6, 2), _survival(60, 20)),
        "`design`, 10 patterns and 5 flips to 100 and 50": [
            partial(design, count, 0.95, flips=count // 2) for count in (10, 100)
        ],
        "`design`, 100 patterns and 50 flips to 1,000 and 500": [
            partial(design, count, 0.95, flips=count // 2) for count in (100, 1000)
        ],
    }
    rows = []
    for name, calls in list(jobs.items())[: 3 if quick else None]:
        small, large = best_times(dict(zip("ab", calls, strict=True)), rounds=2).values()
        rows.append([name, f"{small:.3f}", f"{large:.3f}", f"{large / small:.0f}"])
    report(folder / "growth.md", ["Call", "Seconds", "At ten times the size", "Ratio"], rows)


def main() -> None:
    folder, quick = start("simulation-speed", __doc__)
    _simulations(folder, quick)
    _growth(folder, quick)


if __name__ == "__main__":
    main()
