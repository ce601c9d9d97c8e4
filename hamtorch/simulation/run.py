"""`simulate` and `sweep`."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from hamtorch.maths.dynamics import settle_networks
from hamtorch.maths.measures import exact
from hamtorch.maths.priors import PRIORS
from hamtorch.patterns.coercion import as_list
from hamtorch.simulation.bits import draw
from hamtorch.simulation.networks import BATCH_VALUES, NetworkBatch, fastest_class
from hamtorch.support.case import Case
from hamtorch.support.checks import check_choice, check_fits, check_integer
from hamtorch.support.intervals import Share, interval_from_moments
from hamtorch.support.processes import gather, local_device, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded


@dataclass(frozen=True, kw_only=True)
class Simulation(Case):
    """A case and its measured recall.

    The last four attributes are None unless `settled=True` was given.

    Attributes:
        size: The number of neurons.
        count: The patterns in each network.
        min_weight: The smallest weight magnitude kept.
        flips: The positions changed in each probe.
        order: 1, or 2 for second-order memories.
        prior: The rule that made the weights.
        trials: The networks simulated. Each was probed once with each of its patterns.
        recall: The share of probes that one synchronous step recalled exactly.
        interval: Its 95% interval, taken across networks.
        connections: The mean number of connections in a network.
        settled: The share of probes that came to rest exactly on their pattern.
        settled_interval: Its 95% interval.
        overlap: The mean of x·v / N, for each probe's last state x and its pattern v.
        overlap_interval: Its 95% interval.

    Example:
        >>> import hamtorch as ham
        >>> result = ham.simulate(100, 3, trials=10)
        >>> result.size, result.recall, result.connections, result.settled
        (100, 1.0, 9900.0, None)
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

    Returns:
        The case, with its measures and their 95% intervals.

    Raises:
        ValueError: If an argument is out of range, or one network would not fit in memory.

    Example:
        >>> import hamtorch as ham
        >>> result = ham.simulate(200, 40, trials=5, prior="projection", settled=True)
        >>> result.settled, result.overlap
        (1.0, 1.0)
    """
    case = Case(size, count, min_weight, flips, order)
    device = local_device(device)
    batch_class = _checked_class(case, prior, device)
    trials = check_integer("trials", trials, 1)
    max_steps = check_integer("max_steps", max_steps, 1)
    # The draws depend on this alone, so every prior and device meets the same patterns.
    networks_per_draw = max(1, BATCH_VALUES // (case.count * case.size))
    networks_per_batch = max(1, BATCH_VALUES // batch_class.values_per_network(case))

    local_draws = shard(math.ceil(trials / networks_per_draw))
    start_trial = min(trials, local_draws.start * networks_per_draw)
    stop_trial = min(trials, local_draws.stop * networks_per_draw)
    totals: Counter[str] = Counter()
    with (
        progress_bar(stop_trial - start_trial, "simulate", "network", progress) as bar,
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        for number in local_draws:
            networks = min(networks_per_draw, trials - number * networks_per_draw)
            patterns, probes = draw(case, networks, seeded(seed, "simulate", number))
            for first in range(0, networks, networks_per_batch):
                rows = slice(first, first + networks_per_batch)
                batch = batch_class(case, prior, patterns[rows], device)
                totals.update(_score_totals(batch, probes[rows], max_steps if settled else None))
                bar.update(len(batch.patterns))

    totals = sum(gather(totals), Counter())
    recall = _share(totals, "recall", trials, case.count)
    result = Simulation(
        **asdict(case),
        prior=prior,
        trials=trials,
        recall=recall.mean,
        interval=recall.interval,
        connections=totals["connections"] / trials,
    )
    if not settled:
        return result
    at_rest = _share(totals, "settled", trials, case.count)
    correct = _share(totals, "correct", trials, case.count * case.size, case.count)
    low, high = correct.interval
    return replace(
        result,
        settled=at_rest.mean,
        settled_interval=at_rest.interval,
        overlap=2 * correct.mean - 1,
        overlap_interval=(2 * low - 1, 2 * high - 1),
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

    Args:
        size: The number of neurons, or several such numbers.
        count: The patterns in each network, or several such numbers.
        min_weight: The smallest weight magnitude kept, or several; 0 keeps all.
        flips: The positions changed in each probe, or several such numbers.
        order: 1, or 2 for second-order memories.
        trials: The number of networks for each case.
        seed: Fixes the patterns and probes. Cases of one size and count get the same patterns.
        prior: "hebb", "covariance", "storkey" or "projection", or several of them.
        settled: Go on after the first step, and also measure where the probes end.
        max_steps: The most synchronous steps that they then get.
        device: Where to compute.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        One result for each combination. `prior` varies most slowly, then `size`, `count`,
        `min_weight` and `flips`.

    Raises:
        ValueError: If `simulate` would refuse any of the cases.

    Example:
        >>> import hamtorch as ham
        >>> results = ham.sweep(100, [3, 60], trials=10)
        >>> [(result.count, result.recall) for result in results]
        [(3, 1.0), (60, 0.0)]
    """
    axes = [as_list(values) for values in (prior, size, count, min_weight, flips)]
    cases = []
    for case_prior, case_size, case_count, cutoff, case_flips in itertools.product(*axes):
        case = Case(case_size, case_count, cutoff, case_flips, order)
        _checked_class(case, case_prior, local_device(device))
        cases.append((case_prior, case))
    return [
        simulate(
            **asdict(case),
            trials=trials,
            seed=seed,
            prior=case_prior,
            settled=settled,
            max_steps=max_steps,
            device=device,
            progress=progress,
        )
        for case_prior, case in cases
    ]


def _checked_class(case: Case, prior: str, device: torch.device) -> type[NetworkBatch]:
    check_choice("prior", prior, PRIORS)
    if case.order == 2 and prior != "hebb":
        raise ValueError(f"order=2 has only Hebb's rule, got prior={prior!r}")
    batch_class = fastest_class(case, prior, device)
    description = f"a network of {case.count:,} patterns and size {case.size:,}"
    check_fits(description, batch_class.bytes_per_network(case), "use fewer")
    return batch_class


def _score_totals(
    batch: NetworkBatch, packed_probes: Tensor, max_steps: int | None
) -> dict[str, int]:
    """Each measure's sum over the networks, and that of its square.

    They are integers, so their totals do not depend on how the networks were divided.
    """
    patterns = batch.patterns
    probes = batch.encode(packed_probes) if batch.case.flips else patterns
    scores = {"recall": exact(batch.step(probes, slice(None)), patterns).sum(-1)}
    totals = {"connections": int(batch.connections)}
    if max_steps is not None:
        states, converged = settle_networks(batch.step, probes, max_steps)
        scores["settled"] = (exact(states, patterns) & converged).sum(-1)
        scores["correct"] = (batch.decode(states) == batch.decode(patterns)).sum((1, 2))
    for name, score in scores.items():
        totals[name] = int(score.sum())
        totals[f"{name} squared"] = int(score.square().sum())
    return totals


def _share(
    totals: Counter[str], name: str, trials: int, max_score: int, trials_per_network: int = 1
) -> Share:
    """A measure as a share of a network's `max_score`, with its interval across networks."""
    share = totals[name] / (trials * max_score)
    spread = trials * totals[f"{name} squared"] - totals[name] ** 2
    variance = spread / (trials * max(1, trials - 1) * max_score**2)
    return Share(share, interval_from_moments(share, variance, trials, trials_per_network))
