"""Measures hidden memories' pruned search, beside full lookups and one shared set of inputs."""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from sklearn.metrics import roc_auc_score
from torch import Tensor

import hamtorch as ham
from experiments import data
from experiments.common import report, start
from hamtorch.patterns.damage import Damage, changed, gaussian
from hamtorch.support.seeds import seeded

# The full lookups are slow, so they get only the first of the probes.
_PROBES, _LOOKUP_PROBES = 5000, 1000


def colour_patches(count: int, seed: int, least_deviation: float = 10) -> Tensor:
    """32 × 32 patches of scikit-learn's photographs, whose channels vary by at least so much."""
    photos, generator, patches = load_sample_images().images, np.random.default_rng(seed), []
    while len(patches) < count:
        photo = photos[generator.integers(2)]
        top, left = generator.integers(np.subtract(photo.shape[:2], 32))
        patch = photo[top : top + 32, left : left + 32]
        if patch.std((0, 1)).mean() >= least_deviation:
            patches.append(patch)
    return torch.from_numpy(np.stack(patches))


def embeddings(count: int, seed: int) -> Tensor:
    """Unit vectors of 384 in 50 clusters, as far apart as the vectors within each."""
    generator = seeded(seed, "embeddings")
    centres = torch.randn(50, 384, generator=generator)[torch.arange(count) % 50]
    return torch.nn.functional.normalize(centres + torch.randn(count, 384, generator=generator))


def _lower_half_black(images: Tensor, _: torch.Generator | None) -> Tensor:
    return images * (torch.arange(28) < 14).unsqueeze(1)


def _half_the_deviation(vectors: Tensor, generator: torch.Generator | None) -> Tensor:
    return vectors + vectors.std() / 2 * torch.randn(vectors.shape, generator=generator)


def _folded_noise(images: Tensor, generator: torch.Generator | None) -> Tensor:
    return (images + 0.5 * torch.randn(images.shape, generator=generator)).abs().clamp(0, 1)


class _Case(NamedTuple):
    name: str
    draw: Callable[[int], Tensor]
    options: dict[str, int]
    probes: dict[str, Damage]


_UNKNOWN = "lower half unknown"
_FLIPS = {"10% flips": changed(0.1)}
_GREY = {"30% replaced": changed(0.3), "Gaussian 0.2": gaussian(0.2)}
_HALVES = {_UNKNOWN: _lower_half_black, "lower half black": _lower_half_black}
_CASES = (
    _Case("200 digits", partial(data.digits, 200), {"connections": 26_000}, _FLIPS),
    _Case("1,000 digits", partial(data.digits, 1000), {"fan_in": 24}, _FLIPS),
    _Case("5,000 digits", partial(data.digits, 5000), {"fan_in": 48}, _FLIPS),
    _Case("10,000 Fashion", partial(data.fashion, 10_000), {"fan_in": 48}, _GREY | _HALVES),
    _Case("300 colour patches", partial(colour_patches, 300), {"fan_in": 64}, _GREY),
    _Case(
        "300 patches, flat ones too",
        partial(colour_patches, 300, least_deviation=0),
        {"fan_in": 64},
        _GREY,
    ),
    _Case(
        "5,000 embeddings",
        partial(embeddings, 5000),
        {"fan_in": 64},
        {"Gaussian, half their deviation": _half_the_deviation},
    ),
)


def _on_shared_inputs(memory: ham.HiddenMemory) -> ham.HiddenMemory:
    """`memory` with one set of positions for all, chosen greedily to part the nearest pairs."""
    codes, cap = memory.coding.encode(memory.patterns.flatten(1)).short(), memory.coding.cap
    some = codes[:500]
    margins, chosen = torch.zeros(len(some), len(codes)).fill_diagonal_(torch.inf), []
    for _ in range(memory.fan_in):
        near, rivals = margins.topk(8, largest=False)
        costs = (some.unsqueeze(1) - codes[rivals]).abs_().clamp_max_(cap).flatten(0, 1).float()
        gains = (-0.7 * near.flatten() / cap).softmax(0) @ costs
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        margins += (some[:, best, None] - codes[:, best]).abs_().clamp_max_(cap)
    shared = copy.deepcopy(memory)
    shared.sources[:] = torch.tensor(chosen)
    shared.reset_parameters()
    return shared


def _looked_up(patterns: Tensor, probes: Tensor, power: int, known: Tensor | None) -> Tensor:
    """The nearest of `patterns` to each probe, at every known position."""
    rows = (each.flatten(1).float() for each in (probes, patterns))
    pair = (each if known is None else each[:, known.flatten()] for each in rows)
    return patterns[torch.cdist(*pair, p=power).argmin(1)]


def _share_right(states: Tensor, wanted: Tensor) -> float:
    return float((states == wanted[: len(states)]).flatten(1).all(1).double().mean())


def _measure(case: _Case, seed: int) -> dict[str, list[float]]:
    """For each kind of probe: the memory's sizes, and the recall of each method."""
    patterns = case.draw(seed)
    memory = ham.store(patterns, noise=0.1, seed=seed, hidden=True, **case.options)
    sizes = [memory.fan_in, memory.connections, patterns.numel() / memory.reads]
    shared, found = _on_shared_inputs(memory), {}
    # Spread over all the patterns, so that the first probes are a fair sample too.
    order = torch.randperm(max(_PROBES, len(patterns)), generator=seeded(seed, "owners"))
    wanted = patterns[order[:_PROBES] % len(patterns)]
    for name, damage in case.probes.items():
        probes = damage(wanted, seeded(seed, name))
        known = _lower_half_black(torch.ones(28, 28), None) > 0 if name == _UNKNOWN else None
        searches = (memory, True), (memory, False), (shared, False)
        states = [each.recall(probes, known=known, widen=widen).state for each, widen in searches]
        states += [_looked_up(patterns, probes[:_LOOKUP_PROBES], power, known) for power in (2, 1)]
        found[name] = sizes + [_share_right(each, wanted) for each in states]
    return found


def _given_fan_in(seeds: range) -> list[list[str]]:
    rows = []
    for case in _CASES:
        draws = [_measure(case, seed) for seed in seeds]
        for name in case.probes:
            each = np.array([draw[name] for draw in draws])
            fan_in, connections, saving, *recalls = each.mean(0)
            sizes = f"{fan_in:.0f}", f"{connections:,.0f}", f"1/{saving:.1f}"
            shares = (f"{share:.2%}" for share in recalls)
            rows.append([case.name, *sizes, name, *shares])
    return rows


def _found_fan_in(seeds: range) -> list[list[str]]:
    rows = []
    for case in _CASES:
        memories = [ham.store(case.draw(seed), noise=0.1) for seed in seeds]
        flips = round(0.1 * memories[0].size)
        shares = [
            ham.measure_recall(each, flips=flips, probes=3000, seed=1).mean for each in memories
        ]
        kinds = sorted({f"{each.kind}, {each.facts()['fan_in']}" for each in memories})
        measured = f"{statistics.mean(shares):.2%}", f"{min(shares):.2%}"
        rows.append([case.name, "; ".join(kinds), *measured])
    return rows


def _novelty(seed: int) -> float:
    """The AUROC of `distance` between stored and never-stored images, both 10% replaced."""
    images = data.fashion(12_000, seed)
    probes = changed(0.1)(images[8000:], seeded(seed, "novelty"))
    distances = ham.store(images[:10_000], fan_in=48, hidden=True).recall(probes).distance
    return roc_auc_score(torch.arange(4000) >= 2000, distances)


def _universal_hopfield(seeds: range) -> list[list[str]]:
    """Millidge et al.'s protocol: a probe counts if its summed squared error is at most 60."""
    sets = {"MNIST": partial(data.digits, levels=256), "Fashion": data.fashion}
    damages = {"lower half zeroed": _lower_half_black, "noise of 0.5": _folded_noise}
    rows = []
    for title, draw in sets.items():
        for name, damage in damages.items():
            shares = []
            for seed in seeds:
                images = draw(1000, seed) / 255
                probes = damage(images, seeded(seed, name))
                states = [ham.store(images).recall(probes).state]
                states += [_looked_up(images, probes, power, None) for power in (2, 1)]
                errors = (torch.stack(states) - images).square().sum((2, 3))
                shares.append(torch.cat([errors <= 60, errors == 0]).double().mean(1))
            means = torch.stack(shares).mean(0).view(2, 3).T
            rows.append([title, name, *(f"{near:.1%} ({exact:.1%})" for near, exact in means)])
    return rows


def main() -> None:
    folder, quick = start("hidden-recall", __doc__)
    seeds = range(1 if quick else 3)
    header = ["Patterns", "Fan-in", "Connections", "Reads", "Probe", "Default", "`widen=False`"]
    header += ["Shared inputs", "Euclidean", "Manhattan"]
    report(folder / "given.md", header, _given_fan_in(seeds))
    header = ["Patterns", "Kind, fan-in", "Recall", "Worst draw"]
    report(folder / "found.md", header, _found_fan_in(seeds))
    report(
        folder / "novelty.md",
        ["Draw", "AUROC"],
        [[each, f"{_novelty(each):.4f}"] for each in seeds],
    )
    header = ["1,000 images", "Probe", "`store`", "Euclidean", "Manhattan"]
    report(folder / "universal-hopfield.md", header, _universal_hopfield(seeds))


if __name__ == "__main__":
    main()
