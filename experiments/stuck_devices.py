"""Capacity with devices stuck at zero, in the setting of He et al. (arXiv:2505.12960).

Patterns are 8 × 8 MNIST digits, probes have 5% flips, and the stuck devices are known beforehand.
"""

from collections.abc import Callable
from statistics import mean

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

import hamtorch as ham
from experiments import data
from experiments.common import report, start
from hamtorch.support.seeds import seeded

_FLIPS, _PROBES = 3, 1000
_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80)
_CRITERIA = {"mean cosine of 0.99": 0.99, "90% exact": 0.9}


def _small_digits(count: int, seed: int) -> Tensor:
    """The central 24 × 24 of each digit, averaged in threes and cut at a third of white."""
    grey = avg_pool2d(data.digits(count, seed, levels=256)[:, 2:26, 2:26].float(), 3)
    return torch.where(grey > 85, 1.0, -1.0).flatten(1)


def _stored(patterns: Tensor, working: Tensor) -> ham.Memory:
    return ham.store(patterns, wiring=ham.Wiring(allowed=working), best_effort=True)


def _pseudo_inverse(patterns: Tensor, working: Tensor) -> ham.Memory:
    weight = ham.HebbianLayer.from_patterns(patterns, prior="projection").masked_weight
    return ham.AssociativeMemory(ham.HebbianLayer.from_weight(weight.detach() * working))


def _scores(build: Callable, count: int, stuck: float, seed: int) -> tuple[float, float]:
    patterns = _small_digits(count, seed)
    memory = build(patterns, torch.rand(64, 64, generator=seeded(seed, "stuck")) >= stuck)
    targets = patterns.repeat(_PROBES // count, 1)
    ends = memory.recall(ham.corrupt(targets, _FLIPS, generator=seeded(seed, "probes"))).state
    return float((ends * targets).mean()), float((ends == targets).all(1).float().mean())


def _capacities(build: Callable, stuck: float, draws: int) -> list[int]:
    """For each criterion, the last count before the mean over the draws first falls short."""
    capacities, holding = [0] * len(_CRITERIA), [True] * len(_CRITERIA)
    for count in _COUNTS:
        scores = zip(*(_scores(build, count, stuck, seed) for seed in range(draws)), strict=True)
        for place, (found, least) in enumerate(zip(scores, _CRITERIA.values(), strict=True)):
            holding[place] &= mean(found) >= least
            capacities[place] = count if holding[place] else capacities[place]
        if not any(holding):
            break
    return capacities


def main() -> None:
    folder, quick = start("stuck-devices", __doc__)
    rows = [
        [f"{stuck:.0%}", name, *_capacities(build, stuck, 1 if quick else 3)]
        for stuck in (0, 0.5)
        for name, build in (("`store`", _stored), ("pseudo-inverse", _pseudo_inverse))
    ]
    report(folder / "results.md", ["Stuck", "Method", *_CRITERIA], rows)


if __name__ == "__main__":
    main()
