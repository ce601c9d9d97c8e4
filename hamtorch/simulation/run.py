"""`simulate` and `sweep`."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.dynamics import settle_networks
from hamtorch.maths.measures import exact
from hamtorch.maths.priors import PRIORS
from hamtorch.simulation.bits import draw
from hamtorch.simulation.networks import BATCH_VALUES, Networks, quickest
from hamtorch.support.case import Case
from hamtorch.support.checks import check_choice, check_fits, check_integer
from hamtorch.support.intervals import Share, interval_from_moments
from hamtorch.support.processes import gather, local_device, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded


@dataclass(frozen=True, kw_only=True)
class Simulation(Case):
    """A case and its measured recall.

    Attributes:
        prior: The rule that made the weights.
        trials: The networks simulated. Each was probed once with each of its patterns.
        recall: The share of probes that one synchronous step recalled whole.
        interval: Its 95% interval, taken across networks.
        connections: The mean number of connections in a network.
        settled: The share of probes that came to rest exactly on their pattern.
        settled_interval: Its 95% interval.
        overlap: The mean of x·v / N, for each probe's last state x and its pattern v.
        overlap_interval: Its 95% interval.

    The last four are None unless `settled=True` was given.
    """

    prior: str = "hebb"
    trials: int
    recall: float
    interval: tuple[float, float]
    connections: float
    settled: float | None = None
    settled_interval: tuple[float, float] | None = None
    overlap: float | None = None
    overlap_interval: tuple[float, float] | None = None


def simulate(
    size: int,
    count: int,
    min_weight: float = 0,
    flips: int = 0,
    order: int = 1,
    trials: int = 1000,
    seed: int = 0,
    *,
    prior: str = "hebb",
    settled: bool = False,
    max_steps: int = 50,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> Simulation:
    """Measure the recall of untrained memories of random ±1 patterns.

    Args:
        size: The number of neurons.
        count: The patterns in each network.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in each probe.
        order: 1, or 2 for second-order memories.
        trials: The number of networks. Memory use does not grow with it.
        seed: Fixes the patterns and probes, on any device and any number of processes.
        prior: "hebb", "covariance", "storkey" or "projection".
        settled: Go on after the first step, and also measure where the probes end.
        max_steps: The most synchronous steps that they then get.
        device: Where to compute.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Example:
        >>> found = simulate(200, 40, trials=5, prior="projection", settled=True)
        >>> found.settled, found.overlap
        (1.0, 1.0)
    """
    case, where = Case(size, count, min_weight, flips, order), local_device(device)
    kind, trials = _checked_kind(case, prior, where), check_integer("trials", trials, 1)
    max_steps = check_integer("max_steps", max_steps, 1)
    # The draws depend on this alone, so every prior and device meets the same patterns.
    batch = max(1, BATCH_VALUES // (case.count * case.size))
    at_once = max(1, BATCH_VALUES // kind.values_each(case))

    totals: Counter[str] = Counter()
    batches = shard(-(-trials // batch))
    mine = min(trials, batches.stop * batch) - min(trials, batches.start * batch)
    with (
        progress_bar(mine, "simulate", "network", progress) as bar,
        torch.autocast(where.type, enabled=False),
        torch.no_grad(),
    ):
        for number in batches:
            drawn = draw(
                case, min(batch, trials - number * batch), seeded(seed, "simulate", number)
            )
            for patterns, probes in zip(*(bits.split(at_once) for bits in drawn), strict=True):
                networks = kind(case, prior, patterns, where)
                totals.update(_tally(networks, probes, max_steps if settled else None))
                bar.update(len(patterns))

    totals = sum(gather(totals), Counter())
    recall, interval = _share(totals, "recall", trials, case.count)
    ends: dict[str, Any] = {}
    if settled:
        ends["settled"], ends["settled_interval"] = _share(totals, "settled", trials, case.count)
        right, (low, high) = _share(totals, "right", trials, case.count * case.size, case.count)
        ends["overlap"], ends["overlap_interval"] = 2 * right - 1, (2 * low - 1, 2 * high - 1)
    return Simulation(
        **asdict(case),
        prior=prior,
        trials=trials,
        recall=recall,
        interval=interval,
        connections=totals["connections"] / trials,
        **ends,
    )


def sweep(
    size: int | Iterable[int],
    count: int | Iterable[int],
    min_weight: float | Iterable[float] = 0,
    flips: int | Iterable[int] = 0,
    order: int = 1,
    trials: int = 1000,
    seed: int = 0,
    *,
    prior: str | Iterable[str] = "hebb",
    settled: bool = False,
    max_steps: int = 50,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> list[Simulation]:
    """`simulate` every combination of the priors, sizes, counts, cutoffs and flips given.

    Every case is checked before the first one runs.
    """
    axes = map(_values, (prior, size, count, min_weight, flips))
    grid: Iterable[Any] = itertools.product(*axes, [order])
    cases = [(rule, Case(*point)) for rule, *point in grid]
    where = local_device(device)
    for rule, case in cases:
        _checked_kind(case, rule, where)
    shared: dict[str, Any] = {"trials": trials, "seed": seed, "settled": settled}
    shared |= {"max_steps": max_steps, "device": device, "progress": progress}
    return [simulate(**asdict(case), prior=rule, **shared) for rule, case in cases]


def _values(axis: Any) -> Iterable[Any]:
    axis = axis.tolist() if hasattr(axis, "tolist") else axis
    return axis if isinstance(axis, Iterable) and not isinstance(axis, str) else [axis]


def _checked_kind(case: Case, prior: str, device: torch.device) -> type[Networks]:
    check_choice("prior", prior, PRIORS)
    if case.order == 2 and prior != "hebb":
        raise ValueError(f"order=2 has only Hebb's rule, got prior={prior!r}")
    kind = quickest(case, prior, device)
    job = f"a network of {case.count:,} patterns and size {case.size:,}"
    check_fits(job, kind.bytes_needed(case), "use fewer")
    return kind


def _tally(networks: Networks, packed_probes: Tensor, max_steps: int | None) -> dict[str, int]:
    """Each measure's sum over the networks, and that of its square.

    They are whole numbers, so their totals do not depend on how the networks were divided.
    """
    patterns = networks.patterns
    probes = networks.encode(packed_probes) if networks.case.flips else patterns
    scores = {"recall": exact(networks.step(probes, slice(None)), patterns).sum(-1)}
    totals = {"connections": int(networks.connections)}
    if max_steps is not None:
        end, resting = settle_networks(networks.step, probes, max_steps)
        scores["settled"] = (exact(end, patterns) & resting).sum(-1)
        scores["right"] = (networks.decode(end) == networks.decode(patterns)).sum((1, 2))
    for name, score in scores.items():
        totals |= {name: int(score.sum()), f"{name} squared": int(score.square().sum())}
    return totals


def _share(totals: Counter[str], name: str, trials: int, most: int, worth: int = 1) -> Share:
    """A measure as a share of the `most` that a network can score.

    If all networks score the same, each counts as `worth` independent trials.
    """
    share = totals[name] / (trials * most)
    spread = trials * totals[f"{name} squared"] - totals[name] ** 2
    variance = spread / (trials * max(1, trials - 1) * most**2)
    return Share(share, interval_from_moments(share, variance, trials, worth))
