"""Random connections, drawn in time and memory that follow their number."""

import math

import torch
from torch import Tensor

from hamtorch.support.seeds import drawing_device


def even_counts(connections: int, neurons: int) -> Tensor:
    """Fan-ins (neurons,) that add up to `connections`, and differ by one at most."""
    return (torch.arange(neurons + 1, device="cpu") * connections // neurons).diff()


def random_sources(counts: Tensor, size: int, generator: torch.Generator | None) -> Tensor:
    """For each neuron in turn, its count of distinct inputs out of `size`, ascending.

    Sorted draws from 0 to size - count become distinct once each is raised by its rank. Turning a
    neuron's inputs by a random amount then makes all inputs equally likely.
    """
    device = drawing_device(generator)
    wanted = counts.to(device)
    targets = torch.repeat_interleave(wanted)
    ranks = torch.arange(len(targets), device=device) - (wanted.cumsum(0) - wanted)[targets]
    draws = torch.randint(2**62, targets.shape, generator=generator, device=device)
    keys = (targets * size + draws % (size + 1 - wanted[targets])).sort().values
    turns = torch.randint(size, wanted.shape, generator=generator, device=device)
    keys = targets * size + (keys + ranks + turns[targets]) % size
    return (keys.sort().values % size).to(counts.device, torch.int32)


def random_entries(
    shape: tuple[int, int], count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The rows' counts and the columns of about `count` entries of a matrix, or of all it has.

    Each entry is taken with the same chance, so the gaps between them are geometric.
    """
    rows, columns = shape
    total, device = rows * columns, generator.device
    if count == 0 or count >= total:
        entries = torch.arange(min(count, total), device=device)
    else:
        # Some spare gaps, so that the last rows are reached.
        size = count + 4 * math.isqrt(count)
        draws = torch.rand(size, generator=generator, device=device)
        gaps = draws.neg_().log1p_().div_(math.log1p(-count / total)).long() + 1
        entries = gaps.cumsum_(0).sub_(1)
    offsets = torch.searchsorted(entries, columns * torch.arange(rows + 1, device=device))
    return offsets.diff(), (entries[: int(offsets[-1])] % columns).int()
