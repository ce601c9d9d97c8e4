"""Chooses the positions that each hidden neuron reads. The search runs on the CPU."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import Coding
from hamtorch.support.processes import gather, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded

# Longer patterns are searched on about this many of their positions.
_POOL = 4096
# By this many inputs every rival is far off, and further ones are drawn at random.
_SEARCHED = 512
_REGIONS_A_SIDE = 4
# Noise hides small differences, so the search values them up to half the range.
_SEARCH_CAP = 128
_BLOCK_WORK = 2**31


def codes_of(rows: Tensor, coding: Coding) -> np.ndarray:
    """`coding.encode(rows)`, without a wide copy of them."""
    from hamtorch.sparse.kernels.matching import encode

    return encode(rows, coding, threaded=False)[: len(rows), : rows.shape[1]]


def distinct_rows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first place of each distinct row of bytes, and each row's index among those."""
    whole = np.ascontiguousarray(codes).view(np.dtype((np.void, codes.shape[1])))[:, 0]
    return np.unique(whole, return_index=True, return_inverse=True)[1:]


def choose_positions(
    codes: np.ndarray,
    shape: tuple[int, ...],
    fan_in: int,
    neurons: np.ndarray,
    seed: int,
    progress: bool | None,
) -> Tensor:
    """The `fan_in` ascending positions that best tell each of `neurons` from the other patterns.

    They are spread over the pattern's `shape`, so that a covered region spares most of them.
    Processes share the neurons, and the result does not depend on how many there are.
    """
    from hamtorch.sparse.kernels.positions import RIVALS, choose

    if fan_in == codes.shape[1] or len(neurons) == 0:
        return torch.arange(fan_in, dtype=torch.int32, device="cpu").repeat(len(neurons), 1)
    random = np.random.default_rng(seeded(seed, "positions").initial_seed())
    firsts, groups = distinct_rows(codes)
    varies, searched = codes.min(0) != codes.max(0), min(fan_in, _SEARCHED)
    order = random.permutation(len(varies))
    order = np.concatenate([order[varies[order]], order[~varies[order]]])
    pool = _pool(codes[firsts], order[: max(int(varies.sum()), searched)], searched, random)
    regions = _regions(pool, shape)
    pool = pool[regions.argsort(kind="stable")]
    edges = np.concatenate([[0], np.bincount(regions).cumsum()])
    rows = np.ascontiguousarray(codes.take(pool, 1)[firsts])
    appeal = random.uniform(1, 1.001, len(pool)).astype(np.float32)
    cap = min(max(int(rows.max()), 1), _SEARCH_CAP)
    arrays = rows, np.ascontiguousarray(rows.T), edges, appeal, cap

    wanted, places = np.unique(groups[neurons], return_inverse=True)
    mine, work = shard(len(wanted)), searched * (RIVALS * len(pool) + len(rows))
    own = wanted[mine.start : mine.stop]
    chosen, twins = np.empty((len(own), searched), np.int32), np.empty((len(own), 2), np.int64)
    threads = torch.get_num_threads()
    step = max(1, min(_BLOCK_WORK // work, len(own) // threads))

    def search(first: int) -> int:
        block = slice(first, first + step)
        choose(*arrays, own[block], chosen[block], twins[block])
        return len(own[block])

    # Blocks are long and free of the GIL, so plain threads do, and save compiling a parallel loop.
    bar = progress_bar(len(own), "store", "pattern", progress)
    with bar, ThreadPoolExecutor(threads) as workers:
        for done in workers.map(search, range(0, len(own), step)):
            bar.update(done)
    chosen, twins = map(np.concatenate, zip(*gather((chosen, twins)), strict=True))
    _share_with_twins(rows, wanted, chosen, twins, cap)
    sources = pool[chosen]
    if fan_in > searched:
        rest = [np.setdiff1d(order[:fan_in], each, True)[: fan_in - searched] for each in sources]
        sources = np.hstack([sources, rest])
    return torch.from_numpy(np.sort(sources, 1)[places].astype(np.int32))


def _share_with_twins(
    rows: np.ndarray, neurons: np.ndarray, chosen: np.ndarray, twins: np.ndarray, cap: int
) -> None:
    """Let nearly equal patterns read the same positions, where noise then costs both the same."""
    leaders = np.searchsorted(neurons, twins[:, 0])
    for slot in np.flatnonzero(
        (leaders < np.arange(len(neurons))) & (neurons[leaders] == twins[:, 0])
    ):
        leader = leaders[slot] = leaders[leaders[slot]]
        differences = np.flatnonzero(rows[neurons[slot]] != rows[neurons[leader]])
        safe = 3 * cap * len(differences) < twins[leader, 1]
        if safe and np.isin(differences, chosen[leader]).all():
            chosen[slot] = chosen[leader]
        else:
            leaders[slot] = slot


def _pool(
    rows: np.ndarray, useful: np.ndarray, fan_in: int, random: np.random.Generator
) -> np.ndarray:
    """Enough of the shuffled `useful` positions to choose from, on which `rows` stay distinct."""
    pool = useful[:_POOL]
    if len(useful) <= _POOL:
        return pool
    # Chance would miss the few positions that make a sparse pattern what it is.
    if each := min(2 * _POOL // len(rows), fan_in // 4):
        usual = rows.mean(0, dtype=np.float32)[useful]
        odd = [np.argpartition(abs(row[useful] - usual), -each)[-each:] for row in rows]
        pool = np.union1d(pool, useful[np.concatenate(odd)])
    while True:
        firsts, groups = distinct_rows(rows.take(pool, 1))
        if len(firsts) == len(rows):
            return pool
        for row in np.flatnonzero(firsts[groups] != np.arange(len(rows))):
            differences = np.flatnonzero(rows[row] != rows[firsts[groups[row]]])
            pool = np.union1d(pool, random.permutation(differences)[:16])


def _regions(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The region of each position: a grid on the two longest axes, or runs of a flat pattern."""
    axes = [axis for axis in np.argsort(shape)[-2:] if shape[axis] >= _REGIONS_A_SIDE]
    if len(axes) < 2:
        return positions * _REGIONS_A_SIDE**2 // math.prod(shape)
    places = np.unravel_index(positions, shape)
    down, across = (places[axis] * _REGIONS_A_SIDE // shape[axis] for axis in axes)
    return down * _REGIONS_A_SIDE + across
