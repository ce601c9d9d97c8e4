"""Chooses the positions that each hidden neuron reads. The search runs on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import Coding
from hamtorch.maths.row_index import RowIndex
from hamtorch.sparse.lookup import lookup
from hamtorch.support.processes import gather, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# Each step of the search passes over all its positions, so longer patterns get about this many.
_POOL_SIZE = 4096
# Patterns that the pool cannot tell apart add up to this many of their differences to it, so
# that noise at one position does not decide between them.
_ADDED_DIFFERENCES = 16
# By this many inputs every rival is far off, and further ones are drawn at random.
_MAX_SEARCHED = 512
# Inputs are spread over a grid of this many regions a side, so that each half and each quarter of
# a picture is made of entire regions.
_REGIONS_PER_SIDE = 4
# Noise hides small differences, so the search values them up to half the range.
_SEARCH_CAP = 128
# Twins share their inputs only if every other rival is this many times as far off as they can be.
_TWIN_SAFETY = 3
# The operations that each thread does between updates of the progress bar, and so between
# chances to interrupt.
_BLOCK_WORK = 2**31
# A neuron that is added alone is chosen against this many patterns from each of its scans.
_NEAREST = 256
# A scan reads all positions and a neuron about a sixteenth, so with fewer patterns than this for
# each changed neuron it is quicker to try them all.
_PATTERNS_PER_SCAN = 16
# A changed neuron is checked against this many patterns, and any more that tie with its own.
_SUSPECTS = 16


def codes_of(rows: Tensor, coding: Coding) -> np.ndarray:
    """`coding.encode(rows)`, without a float64 copy of them."""
    from hamtorch.sparse.kernels.matching import encode

    return encode(rows, coding, threaded=False)[0][: len(rows), : rows.shape[1]]


def choose_positions(
    codes: np.ndarray,
    shape: tuple[int, ...],
    fan_in: int,
    neurons: np.ndarray,
    seed: int,
    progress: bool | None,
) -> Tensor:
    """The positions that best tell each of `neurons` from the other patterns.

    `sparse/kernels/positions.py` describes the search. Processes share the neurons, and the result
    does not depend on how many there are.

    Args:
        codes: Those of all patterns, (count, size).
        shape: The shape of a pattern. Positions are spread over it, so that a covered region
            spares most of them.
        fan_in: How many positions a neuron gets.
        neurons: The indices of the patterns whose neurons need positions.
        seed: Settles ties, and picks the positions that are searched in a long pattern.
        progress: Whether to show a progress bar, as for `store`.

    Returns:
        Ascending flat positions, (len(neurons), fan_in), as int32.
    """
    if fan_in == codes.shape[1] or len(neurons) == 0:
        return torch.arange(fan_in, dtype=torch.int32, device="cpu").repeat(len(neurons), 1)
    rng = np.random.default_rng(seeded(seed, "positions").initial_seed())
    row_index = RowIndex(torch.from_numpy(codes))
    distinct = row_index.first.numpy()
    searched = min(fan_in, _MAX_SEARCHED)

    # Every position in a random order, but those at which patterns differ first.
    varies = codes.min(0) != codes.max(0)
    order = rng.permutation(len(varies))
    order = np.concatenate([order[varies[order]], order[~varies[order]]])
    useful = order[: max(int(varies.sum()), searched)]

    pool = _search_pool(codes[distinct], useful, searched, rng)
    regions = _regions(pool, shape)
    pool = pool[regions.argsort(kind="stable")]
    region_starts = np.concatenate([[0], np.bincount(regions).cumsum()])
    rows = np.ascontiguousarray(codes.take(pool, 1)[distinct])
    tie_breakers = rng.uniform(1, 1.001, len(pool)).astype(np.float32)

    # Equal patterns are searched once.
    wanted_rows, row_of_neuron = np.unique(row_index.groups.numpy()[neurons], return_inverse=True)
    sources = pool[_search(rows, region_starts, tie_breakers, wanted_rows, searched, progress)]
    if fan_in > searched:
        extras = [
            np.setdiff1d(order[:fan_in], taken, assume_unique=True)[: fan_in - searched]
            for taken in sources
        ]
        sources = np.hstack([sources, extras])
    return torch.from_numpy(np.sort(sources, 1)[row_of_neuron].astype(np.int32))


def choose_among_nearest(
    codes: Tensor, shape: tuple[int, ...], fan_in: int, neurons: Tensor, seed: int
) -> Tensor:
    """`choose_positions` against only the patterns that matter, if the `neurons` are few.

    This is constraint generation, in two rounds. The first takes the patterns that are nearest on
    all positions, and the second adds those that are nearest on the positions just chosen.
    """
    count, size = codes.shape
    if fan_in == size or not 0 < _NEAREST * len(neurons) < count:
        return choose_positions(codes.numpy(), shape, fan_in, neurons.numpy(), seed, False)
    rivals, sources = neurons, None
    for _ in range(2):
        nearest, _ = _nearest_on(codes, neurons, sources, _NEAREST)
        rivals = torch.cat([rivals, nearest.flatten()]).unique()
        indices = torch.searchsorted(rivals, neurons).numpy()
        sources = choose_positions(codes[rivals].numpy(), shape, fan_in, indices, seed, False)
    assert sources is not None
    return sources


def first_equal(codes: Tensor, neurons: Tensor) -> Tensor:
    """For each of `neurons`, the first pattern that has its codes, which may be its own."""
    return _nearest_on(codes, neurons, None, 1)[0][:, 0]


def patterns_at_risk(
    rows: Tensor, codes: Tensor, neurons: Tensor, sources: Tensor
) -> Tensor | None:
    """The `rows` that `neurons`, which now read `sources`, may win or lose; None if any."""
    if _PATTERNS_PER_SCAN * len(neurons) >= len(codes):
        return None
    nearest, distances = _nearest_on(codes, neurons, sources, _SUSPECTS)
    suspects = [neurons, nearest.flatten()]
    is_crowded = distances[:, -1] == 0
    for neuron, positions in zip(neurons[is_crowded], sources[is_crowded], strict=True):
        inputs = codes.numpy().take(positions.numpy(), 1)
        tied = torch.from_numpy(np.flatnonzero((inputs == inputs[neuron]).all(1)))
        # Copies of the neuron's own pattern fare as that does.
        suspects.append(tied[(rows[tied] != rows[neuron]).any(1)])
    return torch.cat(suspects).unique()


def _nearest_on(
    codes: Tensor, neurons: Tensor, sources: Tensor | None, k: int
) -> tuple[Tensor, Tensor]:
    """The `k` patterns nearest to those of `neurons`, on their `sources` or on all positions."""
    probes, known = codes[neurons], None
    if sources is not None:
        known = torch.zeros_like(probes, dtype=torch.bool).scatter_(1, sources.long(), True)
    return lookup(probes, known, codes, "manhattan", k)


def _search(
    rows: np.ndarray,
    region_starts: np.ndarray,
    tie_breakers: np.ndarray,
    neurons: np.ndarray,
    fan_in: int,
    progress: bool | None,
) -> np.ndarray:
    """The columns of `rows` that each of the ascending `neurons` reads, (neurons, fan_in)."""
    from hamtorch.sparse.kernels.positions import RIVALS, select_positions

    count, size = rows.shape
    columns = np.ascontiguousarray(rows.T)
    cap = min(max(int(rows.max()), 1), _SEARCH_CAP)
    share = shard(len(neurons))
    local_neurons = neurons[share.start : share.stop]
    chosen = np.empty((len(local_neurons), fan_in), np.int32)
    twins = np.empty((len(local_neurons), 2), np.int64)

    work_per_neuron = fan_in * (RIVALS * size + count)
    block_size = torch.get_num_threads() * max(1, _BLOCK_WORK // work_per_neuron)
    with progress_bar(len(local_neurons), "store", "pattern", progress) as bar:
        for start in range(0, len(local_neurons), block_size):
            block = slice(start, start + block_size)
            block_neurons = local_neurons[block]
            select_positions(
                work_per_neuron * len(block_neurons),
                rows,
                columns,
                region_starts,
                tie_breakers,
                cap,
                block_neurons,
                chosen[block],
                twins[block],
            )
            bar.update(len(block_neurons))

    results = gather((chosen, twins))
    chosen = np.concatenate([result[0] for result in results])
    twins = np.concatenate([result[1] for result in results])
    _share_with_twins(rows, neurons, chosen, twins, cap)
    return chosen


def _share_with_twins(
    rows: np.ndarray, neurons: np.ndarray, chosen: np.ndarray, twins: np.ndarray, cap: int
) -> None:
    """Let nearly equal patterns read the same positions, where noise then costs both the same.

    `chosen` is changed in place. `twins` is what `select_positions` gives.
    """
    lowest_twins = twins[:, 0]
    rival_margins = twins[:, 1]
    # For each neuron, the one whose positions it takes, as an index of `neurons`.
    leaders = np.searchsorted(neurons, lowest_twins)
    has_earlier_twin = (leaders < np.arange(len(neurons))) & (neurons[leaders] == lowest_twins)
    for follower in np.flatnonzero(has_earlier_twin):
        leader = leaders[leaders[follower]]
        differences = np.flatnonzero(rows[neurons[follower]] != rows[neurons[leader]])
        is_safe = _TWIN_SAFETY * cap * len(differences) < rival_margins[leader]
        if is_safe and np.isin(differences, chosen[leader]).all():
            chosen[follower] = chosen[leader]
            leaders[follower] = leader
        else:
            leaders[follower] = follower


def _search_pool(
    rows: np.ndarray, useful: np.ndarray, fan_in: int, rng: np.random.Generator
) -> np.ndarray:
    """Enough of the shuffled `useful` positions to choose from, on which `rows` stay distinct."""
    pool = useful[:_POOL_SIZE]
    if len(useful) <= _POOL_SIZE:
        return pool

    # Chance would miss the few positions that make a sparse pattern what it is. So each adds its
    # most unusual ones: at most a quarter of its inputs, and twice the pool between them all.
    per_pattern = min(2 * _POOL_SIZE // len(rows), fan_in // 4)
    if per_pattern > 0:
        means = rows.mean(0, dtype=np.float32)[useful]
        unusual = [
            np.argpartition(abs(row[useful] - means), -per_pattern)[-per_pattern:] for row in rows
        ]
        pool = np.union1d(pool, useful[np.concatenate(unusual)])

    while True:
        row_index = RowIndex(torch.from_numpy(rows.take(pool, 1)))
        if len(row_index.first) == len(rows):
            return pool
        first_alike = row_index.first[row_index.groups].numpy()
        for row in np.flatnonzero(first_alike != np.arange(len(rows))):
            differences = np.flatnonzero(rows[row] != rows[first_alike[row]])
            pool = np.union1d(pool, rng.permutation(differences)[:_ADDED_DIFFERENCES])


def _regions(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The region of each position: a grid on the two longest axes, or runs of a flat pattern."""
    axes = [axis for axis in np.argsort(shape)[-2:] if shape[axis] >= _REGIONS_PER_SIDE]
    if len(axes) < 2:
        return positions * _REGIONS_PER_SIDE**2 // math.prod(shape)
    coordinates = np.unravel_index(positions, shape)
    grid_row = coordinates[axes[0]] * _REGIONS_PER_SIDE // shape[axes[0]]
    grid_column = coordinates[axes[1]] * _REGIONS_PER_SIDE // shape[axes[1]]
    return grid_row * _REGIONS_PER_SIDE + grid_column
