"""A memory as a communication channel (the thesis's chapter IV). Information is in bits."""

import copy
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.evaluation import recalled_states
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values, as_tensor

__all__ = ["Information", "Survival", "channel_matrix", "classify", "survival", "transfer"]

_MOST_MAGNITUDES = 16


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
    count = len(patterns)
    rows = torch.cat([patterns.to(states), states.reshape(-1, states.shape[-1])])
    kinds = rows.unique(dim=0, return_inverse=True)[1]
    places = torch.arange(count, device=kinds.device)
    first = torch.full_like(kinds, count).scatter_reduce_(0, kinds[:count], places, "amin")
    return first[kinds[count:]].reshape(states.shape[:-1])


@torch.no_grad()
def channel_matrix(
    memory: AssociativeMemory,
    patterns: Values | None = None,
    *,
    flips: int = 0,
    repeats: int = 100,
    max_steps: int = 1,
    seed: int = 0,
) -> Tensor:
    """Measure P(output | stored pattern), of shape (count, count + 1). The last output is "other".

    Args:
        memory: Any auto-associative memory.
        patterns: The stored patterns, (count, ...); by default `memory.patterns`.
        flips: The positions changed in each probe.
        repeats: The probes of each pattern, if they are noisy.
        max_steps: The steps of recall. The thesis takes one.
        seed: Fixes the probes.
    """
    stored, repeats = memory.pattern_rows(patterns), repeats if flips else 1
    counts = torch.zeros(len(stored), len(stored) + 1, dtype=torch.float64)
    for states in recalled_states(memory, stored, flips, repeats, max_steps, seed):
        outputs = classify(states, stored).T.cpu()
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
    source = channel.new_full((len(channel),), 1 / len(channel))
    if distribution is not None:
        source = as_tensor(distribution, "distribution").cpu().double()
        if source.shape != (len(channel),) or not _sums_to_one(source):
            raise ValueError(f"distribution must be {len(channel)} probabilities that sum to 1")
    joint = source.unsqueeze(1) * channel
    entropy, recall = _entropy(source), float(joint.diagonal().sum())
    unknown = max(0.0, _entropy(joint) - _entropy(joint.sum(0)))
    return Information(entropy, unknown, max(0.0, entropy - unknown), recall, recall * entropy)


def survival(
    memory: AssociativeMemory,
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
    """
    if not isinstance(memory.layer, MaskedLayer):
        raise ValueError("survival prunes a copy of the layer, so it needs a dense memory")
    sizes, mask = memory.layer.masked_weight.detach().abs(), memory.layer.mask
    cutoffs = sizes[mask].unique()
    if len(cutoffs) > _MOST_MAGNITUDES:
        ranked = sizes[mask].sort().values
        cutoffs = ranked[:: -(-len(ranked) // _MOST_MAGNITUDES)].unique()

    def carried(kept: Tensor) -> Information:
        pruned = copy.deepcopy(memory)
        pruned.layer.restrict(kept)  # type: ignore[operator]
        matrix = channel_matrix(pruned, patterns, flips=flips, repeats=repeats, seed=seed)
        return transfer(matrix, distribution)

    rows = []
    for cutoff, following in itertools.pairwise([*cutoffs.tolist(), math.inf]):
        kept = mask & (sizes >= cutoff)
        connections, information = int(kept.sum()), carried(kept)
        each = information.mutual_information / connections
        rows.append(
            Survival(cutoff, connections, information, each, carried(~kept | (sizes >= following)))
        )
    return rows


def _sums_to_one(shares: Tensor) -> bool:
    return bool((shares >= 0).all() and ((shares.sum(-1) - 1).abs() < 1e-6).all())


def _entropy(shares: Tensor) -> float:
    return float(torch.special.entr(shares).sum()) / math.log(2)
