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
        fragments: Shape (*, size) or (*, *shape). Only the known positions are read.
        known: Boolean, in the shape of the fragments or of one pattern. One neuron is enough.
        order: "index"; "nearest", by distance in index from the first known neuron; "confident",
            always the neuron whose field is furthest from a threshold; or a list of every neuron.

    Returns:
        The completed patterns, in the shape of `fragments`.
    """
    _check_spreads(memory)
    layer, size = memory.layer, memory.size
    levels = memory.threshold.stairs.to(layer.centre.device)
    probes = Probes(fragments, known, memory.shape, levels, rounds=memory.rounds_probes)
    if probes.known is None:
        raise ValueError("known must mark the neurons that activity spreads from, got None")
    state = probes.start(layer.centre if layer.order == 1 else 0)
    is_set, rows = probes.known.clone(), torch.arange(len(state), device=state.device)
    field, fan_outs = layer.field(state), _fan_outs(layer, state)
    levels, turns = levels.to(field), _turns(order, is_set)

    for _ in range(size):
        if turns is None:
            low, high = levels.intervals(torch.bucketize(field, levels.thresholds))
            urgency = torch.minimum(field - low, high - field)
        else:
            urgency = -turns
        neuron = urgency.masked_fill(is_set, -torch.inf).argmax(-1)
        before = state[rows, neuron]
        if memory.threshold.is_plain:
            output = memory.threshold(field[rows, neuron])
        else:
            output = memory.threshold(field)[rows, neuron]
        after = torch.where(is_set[rows, neuron], before, output.to(before))
        state[rows, neuron], is_set[rows, neuron] = after, True
        if fan_outs is None:
            field = layer.field(state)
        else:
            field += fan_outs[neuron] * (after - before).unsqueeze(-1)
    return probes.restore(state)


def find_seeds(
    memory: AssociativeMemory, patterns: Values | None = None, order: str | Sequence[int] = "index"
) -> Tensor:
    """Which single neurons recall each pattern by `spread`, as booleans (count, size).

    `patterns` are `memory.patterns` by default.
    """
    _check_spreads(memory)
    stored = memory.pattern_rows(patterns)
    seeds = torch.eye(memory.size, dtype=torch.bool, device=stored.device)
    found = []
    for some in stored.split(max(1, _BATCH_VALUES // memory.size**2)):
        copies = some.unsqueeze(1).expand(-1, memory.size, -1)
        found.append(exact(spread(memory, copies, seeds.expand_as(copies), order), copies))
    return torch.cat(found)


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


def _fan_outs(layer: Layer, like: Tensor) -> Tensor | None:
    """How each input moves the fields, (in, out), if that is all there is to the layer."""
    if layer.order != 1 or not layer.is_plain:
        return None
    check_dense_fits(layer.in_features**2)
    return layer.connection_list().dense(layer.in_features)[0].T.to(like).contiguous()


def _turns(order: str | Sequence[int], known: Tensor) -> Tensor | None:
    """When each neuron's turn comes, or None if that depends on the fields."""
    places = torch.arange(known.shape[-1], device=known.device)
    if not isinstance(order, str):
        listed = torch.as_tensor(order, device=known.device)
        if listed.shape != places.shape or (listed.sort().values != places).any():
            raise ValueError(f"order must list each of the {len(places)} neurons once")
        return listed.argsort().float().expand_as(known)
    check_choice("order", order, ORDERS)
    if order == "confident":
        return None
    origin = known.byte().argmax(-1, keepdim=True) if order == "nearest" else 0
    return (places - origin).abs().float().expand_as(known)
