"""A memory as a communication channel (the thesis's chapter IV). Information is in bits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.evaluation import probe_batches
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.nn.magnitudes import MagnitudeGroups
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.support.checks import check_integer

__all__ = ["Information", "Survival", "channel_matrix", "classify", "survival", "transfer"]

_MOST_MAGNITUDES = 16
# The fields of this many neurons, over all groups and probes, stay in a processor's cache.
_BATCH_FIELDS = 2**19
_LEAST_BATCH = 64


class Information(NamedTuple):
    """What a channel carries.

    Attributes:
        entropy: H(X), of the input.
        conditional_entropy: H(X|Y), what the output leaves unknown.
        mutual_information: I(X;Y) = H(X) - H(X|Y), exactly.
        recall: Pc, the probability that the output is the pattern sent.
        thesis_information: The thesis's approximation of I(X;Y), Pc × H(X) (Eq. 4.14).
    """

    entropy: float
    conditional_entropy: float
    mutual_information: float
    recall: float
    thesis_information: float


class Survival(NamedTuple):
    """What a memory still carries once the weights below `min_weight` are removed.

    Attributes:
        min_weight: The smallest magnitude kept.
        connections: The connections that remain.
        information: What they carry.
        bits_per_connection: I(X;Y) over `connections`.
        without: What the memory carries if only the weights from `min_weight` up to the next
            magnitude are removed.
    """

    min_weight: float
    connections: int
    information: Information
    bits_per_connection: float
    without: Information


def classify(states: Tensor, patterns: Tensor) -> Tensor:
    """Which of `patterns` (count, size) each of `states` (*, size) is; `count` means "other".

    Equal patterns cannot be told apart, so a state counts as the first of them.
    """
    return RowIndex(patterns.to(states)).find(states)


@torch.no_grad()
def channel_matrix(
    memory: Memory,
    patterns: Values | None = None,
    *,
    flips: int = 0,
    repeats: int = 100,
    max_steps: int = 1,
    seed: int = 0,
) -> Tensor:
    """Measure P(output | stored pattern), of shape (count, count + 1). The last output is "other".

    Args:
        memory: Any memory. One with `targets` must have a different value for each key.
        patterns: The stored patterns, (count, ...); by default `memory.patterns`.
        flips: The positions changed in each probe.
        repeats: The probes of each pattern, if they are noisy.
        max_steps: The steps of recall. The thesis takes one.
        seed: Fixes the probes.
    """
    rows, wanted = _sent_and_wanted(memory, patterns)
    repeats, index = check_integer("repeats", repeats, 1) if flips else 1, RowIndex(wanted)
    counts = torch.zeros(len(rows), len(rows) + 1, dtype=torch.float64, device="cpu")
    for probes in probe_batches(memory, rows, flips, None, repeats, seed):
        states = memory.recall(probes, max_steps).state.reshape(-1, *wanted.shape)
        outputs = index.find(states).T.cpu()
        counts.scatter_add_(1, outputs, counts.new_ones(outputs.shape))
    return counts / repeats


def transfer(matrix: Values, distribution: Values | None = None) -> Information:
    """The information that a channel carries.

    Args:
        matrix: P(output | input), (count, count + 1), such as `channel_matrix` gives.
        distribution: How often each pattern is sent, (count,); equally by default.
    """
    channel = as_tensor(matrix, "matrix").cpu().double()
    if channel.ndim != 2 or channel.shape[1] < len(channel) or not _sums_to_one(channel):
        raise ValueError(
            "matrix must be (count, count + 1), with rows of probabilities that sum to 1"
        )
    sent, received = channel.nonzero().T
    shares = channel[sent, received]
    return _carried(sent, received, shares, _source(len(channel), distribution))


@torch.no_grad()
def survival(
    memory: Memory,
    patterns: Values | None = None,
    *,
    distribution: Values | None = None,
    flips: int = 0,
    repeats: int = 100,
    seed: int = 0,
) -> list[Survival]:
    """How many bits survive as each weight magnitude is removed, smallest first.

    Trained weights have many magnitudes, so they are taken in 16 equal groups. The arguments are
    those of `channel_matrix` and `transfer`. `memory` is left as it is.

    Raises:
        ValueError: For a hidden memory, whose weights are values to match and not strengths.
    """
    if not isinstance(memory, AssociativeMemory):
        raise ValueError(
            f"survival removes weights by their strength, which those of a {type(memory).__name__} "
            "do not have; compare channel_matrix for memories of different fan_in instead"
        )
    rows, wanted = _sent_and_wanted(memory, patterns)
    repeats, count = check_integer("repeats", repeats, 1) if flips else 1, len(rows)
    source, groups = _source(count, distribution), MagnitudeGroups(memory.layer, _MOST_MAGNITUDES)
    if not groups.cutoffs:
        return []
    batches = probe_batches(memory, rows, flips, None, repeats, seed)
    outputs = torch.cat(list(_pruned_outputs(memory, groups, batches, wanted)))
    sent = torch.arange(len(outputs), device="cpu") % count

    def carried(received: Tensor) -> Information:
        pairs, times = (sent * (count + 1) + received).unique(return_counts=True)
        return _carried(pairs // (count + 1), pairs % (count + 1), times.double() / repeats, source)

    found = []
    for group, cutoff in enumerate(groups.cutoffs):
        information, without = map(carried, outputs[:, :, group].T)
        connections = sum(groups.sizes[group:])
        each = information.mutual_information / connections
        found.append(Survival(cutoff, connections, information, each, without))
    return found


def _pruned_outputs(
    memory: AssociativeMemory, groups: MagnitudeGroups, batches: Iterator[Tensor], wanted: Tensor
) -> Iterator[Tensor]:
    """The pattern that each probe recalls, (probes, 2, groups), as in `MagnitudeGroups.fields`."""
    threshold, levels = memory.threshold, memory.threshold.stairs
    # One byte a neuron is much quicker to make and to look up than its value.
    binary = len(levels) == 2 and not threshold.overrides("forward")
    index = RowIndex(wanted == levels.values[1] if binary else wanted)
    at_once = max(_LEAST_BATCH, _BATCH_FIELDS // (len(groups.cutoffs) * wanted.shape[1]))
    for batch in batches:
        for probes in batch.split(at_once):
            states = (
                field > float(levels.thresholds[0]) if binary else threshold(field)
                for field in groups.fields(probes)
            )
            yield torch.stack([index.find(each).cpu() for each in states], 1)


def _sent_and_wanted(memory: Memory, patterns: Values | None) -> tuple[Tensor, Tensor]:
    """The patterns or keys, and what each should recall, as rows."""
    rows, targets = memory.pattern_rows(patterns), memory.targets
    if memory.autoassociative or (targets is None and memory.output_shape == memory.shape):
        return rows, rows
    if targets is None or patterns is not None:
        raise ValueError(
            "this memory maps keys to values, so it must know both; build it with targets=, and "
            "leave out patterns="
        )
    wanted = targets.reshape(len(rows), -1)
    if (distinct := len(RowIndex(wanted).first)) < len(rows):
        raise ValueError(
            f"the memory's {len(rows):,} keys share {distinct:,} values, so an output does not "
            "say which key was sent; use measure_recall"
        )
    return rows, wanted


def _source(count: int, distribution: Values | None) -> Tensor:
    if distribution is None:
        return torch.full((count,), 1 / count, dtype=torch.float64, device="cpu")
    source = as_tensor(distribution, "distribution").cpu().double()
    if source.shape != (count,) or not _sums_to_one(source):
        raise ValueError(f"distribution must be {count} probabilities that sum to 1")
    return source


def _carried(sent: Tensor, received: Tensor, shares: Tensor, source: Tensor) -> Information:
    """From the entries of a channel that are not zero: P(`received` | `sent`) is `shares`."""
    joint = source[sent] * shares
    entropy, recall = _entropy(source), float(joint[sent == received].sum())
    unknown = max(0.0, _entropy(joint) - _entropy(torch.bincount(received, joint)))
    return Information(entropy, unknown, max(0.0, entropy - unknown), recall, recall * entropy)


def _sums_to_one(shares: Tensor) -> bool:
    return bool((shares >= 0).all() and ((shares.sum(-1) - 1).abs() < 1e-6).all())


def _entropy(shares: Tensor) -> float:
    return float(torch.special.entr(shares).sum()) / math.log(2)
