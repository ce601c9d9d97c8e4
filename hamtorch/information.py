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

# Each group of magnitudes costs two more recalls of every probe.
_MAX_GROUPS = 16
# The fields of this many neurons, over all groups and probes, stay in a processor's cache.
_BATCH_FIELDS = 2**19
# Smaller batches would spend their time in Python.
_MIN_BATCH = 64


class Information(NamedTuple):
    """What a channel carries.

    Attributes:
        entropy: H(X), of the input.
        conditional_entropy: H(X|Y), what the output leaves unknown.
        mutual_information: I(X;Y) = H(X) - H(X|Y), exactly.
        recall: Pc, the probability that the output is the pattern sent.
        thesis_information: The thesis's approximation of I(X;Y), Pc × H(X) (Eq. 4.14).

    Example:
        >>> import hamtorch as ham
        >>> ham.information.transfer([[1, 0, 0], [0, 1, 0]]).mutual_information
        1.0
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

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> row = ham.information.survival(memory)[-1]
        >>> row.min_weight, row.connections, row.information.recall
        (2.0, 24, 1.0)
    """

    min_weight: float
    connections: int
    information: Information
    bits_per_connection: float
    without: Information


def classify(states: Tensor, patterns: Tensor) -> Tensor:
    """Find which pattern each state equals.

    Equal patterns cannot be told apart, so a state counts as the first of them.

    Args:
        states: Flat states, such as recall ends on.
        patterns: The flat patterns to look among.

    Returns:
        The index of each state's pattern, or `count` for any other state.

    Shape:
        states (*, size) and patterns (count, size) give (*,).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> patterns = torch.tensor([[1, 1], [1, -1]])
        >>> ham.information.classify(torch.tensor([[1, -1], [-1, -1]]), patterns).tolist()
        [1, 2]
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
    """Measure P(output | stored pattern), by recalling probes of each pattern.

    Args:
        memory: Any memory. One with `targets` must have a different value for each key.
        patterns: The stored patterns, (count, ...); by default `memory.patterns`.
        flips: The positions changed in each probe.
        repeats: The probes of each pattern, if they are noisy.
        max_steps: The steps of recall. The thesis takes one.
        seed: Fixes the probes.

    Returns:
        A float64 matrix on the CPU. Row i holds the share of pattern i's probes that recalled each
        pattern, and last the share that recalled any other state.

    Shape:
        Output: (count, count + 1).

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> ham.information.channel_matrix(memory, flips=1).tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    rows, expected = _inputs_and_outputs(memory, patterns)
    repeats = check_integer("repeats", repeats, 1) if flips else 1
    index = RowIndex(expected)
    counts = torch.zeros(len(rows), len(rows) + 1, dtype=torch.float64, device="cpu")
    for probes in probe_batches(memory, rows, flips, None, repeats, seed):
        states = memory.recall(probes, max_steps).state.reshape(-1, *expected.shape)
        outputs = index.find(states).T.cpu()
        counts.scatter_add_(1, outputs, counts.new_ones(outputs.shape))
    return counts / repeats


def transfer(matrix: Values, distribution: Values | None = None) -> Information:
    """The information that a channel carries.

    Args:
        matrix: P(output | input), (count, count + 1), such as `channel_matrix` gives.
        distribution: How often each pattern is sent, (count,); equally by default.

    Returns:
        The entropies, the mutual information and the recall, as an `Information`.

    Example:
        >>> import hamtorch as ham
        >>> erasures = [[0.75, 0, 0.25], [0, 0.75, 0.25]]
        >>> round(ham.information.transfer(erasures).mutual_information, 6)
        0.75
    """
    channel = as_tensor(matrix, "matrix").cpu().double()
    if channel.ndim != 2 or channel.shape[1] < len(channel) or not _sums_to_one(channel):
        raise ValueError(
            "matrix must be (count, count + 1), with rows of probabilities that sum to 1"
        )
    sent, received = channel.nonzero().T
    shares = channel[sent, received]
    return _information(sent, received, shares, _input_distribution(len(channel), distribution))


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
    """Measure how many bits survive as each weight magnitude is removed, smallest first.

    Trained weights have many magnitudes, so they are taken in 16 equal groups. Recall takes one
    step.

    Args:
        memory: An `AssociativeMemory`, which is left as it is.
        patterns: The stored patterns, (count, ...); by default `memory.patterns`.
        distribution: How often each pattern is sent, (count,); equally by default.
        flips: The positions changed in each probe.
        repeats: The probes of each pattern, if they are noisy.
        seed: Fixes the probes.

    Returns:
        A `Survival` for each magnitude or group, in ascending order.

    Raises:
        ValueError: For a hidden memory, whose weights are values to match and not strengths.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> rows = ham.information.survival(memory)
        >>> [(row.connections, row.information.mutual_information) for row in rows]
        [(56, 1.0), (24, 1.0)]
    """
    if not isinstance(memory, AssociativeMemory):
        raise ValueError(
            f"survival removes weights by their strength, which those of a {type(memory).__name__} "
            "do not have; compare channel_matrix for memories of different fan_in instead"
        )
    rows, expected = _inputs_and_outputs(memory, patterns)
    repeats = check_integer("repeats", repeats, 1) if flips else 1
    count = len(rows)
    source = _input_distribution(count, distribution)
    groups = MagnitudeGroups(memory.layer, _MAX_GROUPS)
    if not groups.cutoffs:
        return []
    batches = probe_batches(memory, rows, flips, None, repeats, seed)
    outputs = torch.cat(list(_pruned_outputs(memory, groups, batches, expected)))
    sent = torch.arange(len(outputs), device="cpu") % count

    def information_in(received: Tensor) -> Information:
        pairs, counts = (sent * (count + 1) + received).unique(return_counts=True)
        return _information(
            pairs // (count + 1), pairs % (count + 1), counts.double() / repeats, source
        )

    results = []
    for group, cutoff in enumerate(groups.cutoffs):
        information, without = map(information_in, outputs[:, :, group].T)
        connections = sum(groups.sizes[group:])
        bits_per_connection = information.mutual_information / connections
        results.append(Survival(cutoff, connections, information, bits_per_connection, without))
    return results


def _pruned_outputs(
    memory: AssociativeMemory, groups: MagnitudeGroups, batches: Iterator[Tensor], expected: Tensor
) -> Iterator[Tensor]:
    """The pattern that each probe recalls, (probes, 2, groups), as in `MagnitudeGroups.fields`."""
    threshold = memory.threshold
    levels = threshold.stairs
    # One byte a neuron is much quicker to make and to look up than its value.
    binary = len(levels) == 2 and not threshold.overrides("forward")
    index = RowIndex(expected == levels.values[1] if binary else expected)
    batch_size = max(_MIN_BATCH, _BATCH_FIELDS // (len(groups.cutoffs) * expected.shape[1]))
    for batch in batches:
        for probes in batch.split(batch_size):
            states = (
                field > float(levels.thresholds[0]) if binary else threshold(field)
                for field in groups.fields(probes)
            )
            yield torch.stack([index.find(state).cpu() for state in states], 1)


def _inputs_and_outputs(memory: Memory, patterns: Values | None) -> tuple[Tensor, Tensor]:
    """The patterns or keys, and what each should recall, as rows."""
    rows = memory.pattern_rows(patterns)
    targets = memory.targets
    if memory.autoassociative or (targets is None and memory.output_shape == memory.shape):
        return rows, rows
    if targets is None or patterns is not None:
        raise ValueError(
            "this memory maps keys to values, so it must know both; build it with targets=, and "
            "leave out patterns="
        )
    expected = targets.reshape(len(rows), -1)
    if (distinct := len(RowIndex(expected).first)) < len(rows):
        raise ValueError(
            f"the memory's {len(rows):,} keys share {distinct:,} values, so an output does not "
            "say which key was sent; use measure_recall"
        )
    return rows, expected


def _input_distribution(count: int, distribution: Values | None) -> Tensor:
    if distribution is None:
        return torch.full((count,), 1 / count, dtype=torch.float64, device="cpu")
    source = as_tensor(distribution, "distribution").cpu().double()
    if source.shape != (count,) or not _sums_to_one(source):
        raise ValueError(f"distribution must be {count} probabilities that sum to 1")
    return source


def _information(sent: Tensor, received: Tensor, shares: Tensor, source: Tensor) -> Information:
    """From the entries of a channel that are not zero: P(`received` | `sent`) is `shares`."""
    joint = source[sent] * shares
    entropy = _entropy(source)
    recall = float(joint[sent == received].sum())
    conditional = max(0.0, _entropy(joint) - _entropy(torch.bincount(received, joint)))
    return Information(
        entropy, conditional, max(0.0, entropy - conditional), recall, recall * entropy
    )


def _sums_to_one(shares: Tensor) -> bool:
    return bool((shares >= 0).all() and ((shares.sum(-1) - 1).abs() < 1e-6).all())


def _entropy(shares: Tensor) -> float:
    return float(torch.special.entr(shares).sum()) / math.log(2)
