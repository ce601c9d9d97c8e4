"""Times noisy training at (60, 6, 4): one batched fit, a fit for each network, and a bare loop."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

import hamtorch as ham
from experiments.common import best_times, report, start
from hamtorch.support.seeds import seeded
from hamtorch.training import MemoryModule, PatternData
from hamtorch.training.fitting import fit

_NETWORKS, _APIECE, _FLIPS = 500, 4, 3


def _fit(patterns: Tensor, epochs: int) -> LightningModule:
    layer = ham.HebbianLayer.from_patterns(patterns, min_weight=4, ensemble=patterns.ndim == 3)
    fit(module := MemoryModule(layer), PatternData(patterns, flips=_FLIPS), epochs)
    return module


def bare_loop(patterns: Tensor, epochs: int) -> Tensor:
    weight = patterns.mT @ patterns
    kept = ((weight.abs() >= 4) & ~torch.eye(weight.shape[-1], dtype=torch.bool)).float()
    weight *= kept
    for _ in range(epochs):
        places = torch.rand(patterns.shape).topk(_FLIPS).indices
        probes = patterns.scatter(-1, places, -patterns.gather(-1, places))
        for probe, target in zip(probes.split(1, 1), patterns.split(1, 1), strict=True):
            error = target - torch.tanh(probe @ weight.mT / 2)
            weight.addcmul_(kept * probe, error.mT, value=0.5)
    return weight


def main() -> None:
    folder, quick = start("training-speed", __doc__)
    patterns = ham.random_patterns(6, 60, networks=_NETWORKS, generator=seeded(0, "patterns"))
    epochs = 5 if quick else 50
    seconds = best_times(
        {
            "one batched Lightning fit": lambda: _fit(patterns, epochs),
            "a Lightning fit for each network": lambda: [
                _fit(each, epochs) for each in patterns[:_APIECE]
            ],
            "bare batched torch loop": lambda: bare_loop(patterns, epochs),
        },
        rounds=2 if quick else 7,
    )
    each = [
        total / n
        for total, n in zip(seconds.values(), (_NETWORKS, _APIECE, _NETWORKS), strict=True)
    ]
    rows = [
        [name, f"{1000 * time:.3g}", f"{time / each[0]:.3g}"]
        for name, time in zip(seconds, each, strict=True)
    ]
    report(folder / "results.md", ["Training", "ms a network", "Time over the first"], rows)


if __name__ == "__main__":
    main()
