"""Recall from a fragment, by letting activity spread one neuron at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hamtorch.maths.measures import exact
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.nn.probes import Probes
from hamtorch.patterns.coercion import Values
from hamtorch.support.checks import check_choice

ORDERS = ("index", "nearest", "confident")
# Bounds the memory of `find_seeds`, which makes `size` copies of each pattern.
_BATCH_VALUES = 2**22


@torch.no_grad()
def spread(
    memory: AssociativeMemory,
    fragments: Values,
    known: Values,
    order: str | Sequence[int] = "index",
) -> Tensor:
    """Clamp the `known` neurons, then set each of the others, once, from those already set.

    Args:
        memory: A memory with a neuron for each input.
        fragments: Patterns of which only the known positions are read.
        known: Boolean, in the shape of the fragments or of one pattern. One neuron is enough.
        order: "index"; "nearest", by distance in index from the first known neuron; "confident",
            always the neuron whose field is furthest from a threshold; or a list of every neuron.

    Returns:
        The completed patterns, in the shape of `fragments`.

    Shape:
        Input and output: (*, size) or (*, *shape).

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, -1, -1, 1]])
        >>> ham.multilevel.spread(memory, [1, 0, 0, 0], known=[True, False, False, False]).tolist()
        [1, -1, -1, 1]
    """
    _check_spreads(memory)
    layer = memory.layer
    levels = memory.threshold.stairs.to(layer.centre.device)
    probes = Probes(fragments, known, memory.shape, levels, rounds=memory.rounds_probes)
    if probes.known is None:
        raise ValueError("known must mark the neurons that activity spreads from, got None")
    state = probes.start(layer.centre if layer.order == 1 else 0)
    is_set = probes.known.clone()
    rows = torch.arange(len(state), device=state.device)
    field = layer.field(state)
    outgoing = _outgoing_weights(layer, state)
    levels = levels.to(field)
    ranks = _update_ranks(order, is_set)

    for _ in range(memory.size):
        if ranks is None:
            low, high = levels.intervals(torch.bucketize(field, levels.thresholds))
            priority = torch.minimum(field - low, high - field)
        else:
            priority = -ranks
        neuron = priority.masked_fill(is_set, -torch.inf).argmax(-1)
        before = state[rows, neuron]
        if memory.threshold.is_plain:
            output = memory.threshold(field[rows, neuron])
        else:
            output = memory.threshold(field)[rows, neuron]
        after = torch.where(is_set[rows, neuron], before, output.to(before))
        state[rows, neuron] = after
        is_set[rows, neuron] = True
        if outgoing is None:
            field = layer.field(state)
        else:
            field += outgoing[neuron] * (after - before).unsqueeze(-1)
    return probes.restore(state)


def find_seeds(
    memory: AssociativeMemory, patterns: Values | None = None, order: str | Sequence[int] = "index"
) -> Tensor:
    """Find the single neurons from which `spread` recalls each pattern.

    Args:
        memory: A memory with a neuron for each input.
        patterns: The patterns to recall; by default `memory.patterns`.
        order: The order in which activity spreads, as for `spread`.

    Returns:
        For each pattern and neuron, whether that neuron's value alone recalls the pattern.

    Shape:
        patterns (count, ...) give booleans (count, size).

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.AssociativeMemory.from_patterns([[1, -1, -1, 1]])
        >>> ham.multilevel.find_seeds(memory).tolist()
        [[True, True, True, True]]
    """
    _check_spreads(memory)
    stored = memory.pattern_rows(patterns)
    seeds = torch.eye(memory.size, dtype=torch.bool, device=stored.device)
    is_seed = []
    for block in stored.split(max(1, _BATCH_VALUES // memory.size**2)):
        copies = block.unsqueeze(1).expand(-1, memory.size, -1)
        is_seed.append(exact(spread(memory, copies, seeds.expand_as(copies), order), copies))
    return torch.cat(is_seed)


def _check_spreads(memory: AssociativeMemory) -> None:
    if not isinstance(memory, AssociativeMemory):
        raise ValueError(
            f"activity spreads only in an AssociativeMemory, got {type(memory).__name__}; use "
            "recall(fragments, known=)"
        )
    if memory.layer.out_features != memory.size:
        raise ValueError(
            "spreading needs a neuron for each input, but this memory has "
            f"{memory.layer.out_features} neurons and {memory.size} inputs"
        )


def _outgoing_weights(layer: Layer, like: Tensor) -> Tensor | None:
    """How each input moves the fields, (in, out), if that is all there is to the layer."""
    if layer.order != 1 or not layer.is_plain:
        return None
    check_dense_fits(layer.in_features**2)
    return layer.connection_list().dense(layer.in_features)[0].T.to(like).contiguous()


def _update_ranks(order: str | Sequence[int], known: Tensor) -> Tensor | None:
    """When each neuron's turn comes, or None if that depends on the fields."""
    indices = torch.arange(known.shape[-1], device=known.device)
    if not isinstance(order, str):
        listed = torch.as_tensor(order, device=known.device)
        if listed.shape != indices.shape or (listed.sort().values != indices).any():
            raise ValueError(f"order must list each of the {len(indices)} neurons once")
        return listed.argsort().float().expand_as(known)
    check_choice("order", order, ORDERS)
    if order == "confident":
        return None
    origin = known.byte().argmax(-1, keepdim=True) if order == "nearest" else 0
    return (indices - origin).abs().float().expand_as(known)
