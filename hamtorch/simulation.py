"""Monte Carlo recall of Hebbian memories, many networks at a time."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field, pair_products
from hamtorch.maths.priors import hebb
from hamtorch.patterns.damage import random_positions
from hamtorch.support.case import Case
from hamtorch.support.checks import check_fits, check_whole
from hamtorch.support.intervals import interval_from_moments
from hamtorch.support.processes import gather, local_device, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# The values in a batch's largest tensor. It fits a processor's cache, and bounds the memory used.
_BATCH_VALUES = 2**21
_SIGNS_OF_BYTE = (torch.arange(256).unsqueeze(-1) >> torch.arange(8) & 1) * 2.0 - 1


@dataclass(frozen=True, kw_only=True)
class Simulation(Case):
    """A case and its measured recall.

    Attributes:
        trials: The networks simulated. Each was probed once with each of its patterns.
        recall: The share of probes that one synchronous step recalled whole.
        interval: Its 95% interval, taken across networks.
        connections: The mean number of connections in a network.
    """

    trials: int
    recall: float
    interval: tuple[float, float]
    connections: float


def simulate(
    size: int,
    count: int,
    min_weight: float = 0,
    flips: int = 0,
    order: int = 1,
    trials: int = 1000,
    seed: int = 0,
    *,
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> Simulation:
    """Measure the one-step recall of Hebbian memories of random ±1 patterns.

    Args:
        size: The number of neurons.
        count: The patterns in each network.
        min_weight: The smallest weight magnitude kept; 0 keeps all.
        flips: The positions changed in each probe.
        order: 1, or 2 for second-order memories.
        trials: The number of networks. Memory use does not grow with it.
        seed: Fixes the result, on any device and any number of processes.
        device: Where to compute.
        progress: Whether to draw a bar; by default only on a terminal, for long work.
    """
    case, where = Case(size, count, min_weight, flips, order), local_device(device)
    check_whole("trials", trials, 1)
    widest = max(size, case.possible_inputs if min_weight else count)
    check_fits(
        f"a network of {count:,} patterns and size {size:,}", 32 * count * widest, "use fewer"
    )
    batch = max(1, _BATCH_VALUES // (widest * max(count, size if min_weight else 0)))

    totals = torch.zeros(3, dtype=torch.long, device=where)
    # One tensor holds each batch's weights. Fresh pages would cost more than the products.
    room = torch.empty(0, dtype=_exact_dtype(case), device=where)
    batches = shard(math.ceil(trials / batch))
    mine = min(trials, batches.stop * batch) - min(trials, batches.start * batch)
    with (
        progress_bar(mine, "simulate", "network", progress) as bar,
        torch.autocast(where.type, enabled=False),
    ):
        for number in batches:
            networks = min(batch, trials - number * batch)
            patterns, probes = _draw(case, networks, seeded(seed, "simulate", number), where)
            field, kept = hebbian_fields(case, patterns, probes, room)
            # Fields are whole numbers, so taking a half off sends ties to the lower level.
            recalled = (field.sub_(0.5).mul_(patterns).amin(-1) > 0).sum(-1)
            totals += torch.stack([recalled.sum(), recalled.square().sum(), kept])
            bar.update(networks)

    hits, squares, connections = torch.stack(gather(totals.cpu())).sum(0).tolist()
    recall = hits / (trials * count)
    variance = (trials * squares - hits**2) / (trials * max(1, trials - 1) * count**2)
    interval = interval_from_moments(recall, variance, trials)
    return Simulation(
        **asdict(case),
        trials=trials,
        recall=recall,
        interval=interval,
        connections=connections / trials,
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
    device: str | torch.device = "cpu",
    progress: bool | None = None,
) -> list[Simulation]:
    """`simulate` every combination of the sizes, counts, cutoffs and flips given."""
    axes: Iterable[Any] = (
        axis if isinstance(axis, Iterable) else [axis] for axis in (size, count, min_weight, flips)
    )
    cases = [Case(*point) for point in itertools.product(*axes, [order])]
    return [
        simulate(**asdict(case), trials=trials, seed=seed, device=device, progress=progress)
        for case in cases
    ]


def hebbian_fields(
    case: Case, patterns: Tensor, probes: Tensor, room: Tensor
) -> tuple[Tensor, Tensor]:
    """The fields (networks, count, size) of ±1 `probes`, and the connections of all the networks.

    This gives what the layers would, but never holds a large network's weights whole. They
    are written into `room`, a tensor of any size.
    """
    if case.min_weight == 0:
        overlaps = probes @ patterns.mT
        kept = torch.tensor(len(patterns) * case.size * case.possible_inputs, device=probes.device)
        if case.order == 2:
            return overlaps.square_().sub_(case.size) @ patterns, kept
        return (overlaps @ patterns).sub_(probes, alpha=case.count), kept

    inputs, shown = patterns, probes
    if case.order == 2:
        inputs, shown = pair_products(patterns), 2 * pair_products(probes)
    rows = max(1, _BATCH_VALUES // inputs[:, 0].numel())
    fields, counts = [], []
    for first in range(0, case.size, rows):
        weight = hebb(inputs, patterns[..., first : first + rows], out=room.resize_(0))
        if case.order == 1:
            weight.diagonal(first, -2, -1).zero_()
        torch.ops.aten.hardshrink.out(weight, math.ceil(case.min_weight) - 0.5, out=weight)
        fields.append(linear_field(shown, weight))
        counts.append(weight.abs_().clamp_(max=1).sum().long())
    return fields[0] if len(fields) == 1 else torch.cat(fields, -1), torch.stack(counts).sum()


def _exact_dtype(case: Case) -> torch.dtype:
    """A dtype that holds every field exactly."""
    return torch.float32 if case.count * case.size**case.order < 2**23 else torch.float64


def _draw(
    case: Case, networks: int, generator: torch.Generator, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Random patterns and their probes."""
    values = networks * case.count * case.size
    # One draw for eight positions: drawing each would take longer than the recall.
    octets = torch.randint(256, (math.ceil(values / 8),), generator=generator).to(device)
    signs = _SIGNS_OF_BYTE.to(device, _exact_dtype(case)).index_select(0, octets)
    patterns = signs.view(-1)[:values].view(networks, case.count, case.size)
    if case.flips == 0:
        return patterns, patterns
    positions = random_positions(patterns.shape, case.flips, generator).to(device)
    return patterns, patterns.scatter(-1, positions, -patterns.gather(-1, positions))
