"""Recall from a fragment, by letting activity spread one neuron at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hamtorch.maths.fields import linear_field
from hamtorch.maths.measures import exact
from hamtorch.maths.staircase import staircase
from hamtorch.nn.hebbian import HebbianLayer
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
        memory: A memory over a `HebbianLayer`.
        fragments: Shape (*, size) or (*, *shape). Only the known positions are read.
        known: Boolean, in the shape of the fragments or of one pattern. One neuron is enough.
        order: "index"; "nearest", by distance in index from the first known neuron; "confident",
            always the neuron whose field is furthest from a threshold; or a list of every neuron.

    Returns:
        The completed patterns, in the shape of `fragments`.
    """
    if not isinstance(memory.layer, HebbianLayer):
        raise ValueError(f"spreading needs a HebbianLayer, got {type(memory.layer).__name__}")
    probes = Probes(fragments, known, memory.shape, memory.threshold.stairs)
    state, size = probes.start(memory.layer.centre).double(), memory.size
    assert probes.known is not None
    is_set, rows = probes.known.clone(), torch.arange(len(state), device=state.device)
    weight = memory.layer.masked_weight.double()
    field = linear_field(
        state, weight, None if memory.layer.bias is None else memory.layer.bias.double()
    )
    levels = memory.threshold.stairs.to(field)
    turns = _turns(order, is_set)

    for _ in range(size):
        if turns is None:
            low, high = levels.intervals(torch.bucketize(field, levels.thresholds))
            urgency = torch.minimum(field - low, high - field)
        else:
            urgency = -turns
        neuron = urgency.masked_fill(is_set, -torch.inf).argmax(-1)
        before = state[rows, neuron]
        after = torch.where(is_set[rows, neuron], before, staircase(field[rows, neuron], levels))
        field += weight.T[neuron] * (after - before).unsqueeze(-1)
        state[rows, neuron], is_set[rows, neuron] = after, True
    return probes.restore(state)


def find_seeds(
    memory: AssociativeMemory, patterns: Values | None = None, order: str | Sequence[int] = "index"
) -> Tensor:
    """Which single neurons recall each pattern by `spread`, as booleans (count, size).

    `patterns` are `memory.patterns` by default.
    """
    stored = memory.pattern_rows(patterns)
    seeds = torch.eye(memory.size, dtype=torch.bool, device=stored.device)
    found = []
    for some in stored.split(max(1, _BATCH_VALUES // memory.size**2)):
        copies = some.unsqueeze(1).expand(-1, memory.size, -1)
        found.append(exact(spread(memory, copies, seeds.expand_as(copies), order), copies))
    return torch.cat(found)


def _turns(order: str | Sequence[int], known: Tensor) -> Tensor | None:
    """When each neuron's turn comes, or None if that depends on the fields."""
    places = torch.arange(known.shape[-1], device=known.device)
    if not isinstance(order, str):
        listed = torch.as_tensor(order, device=known.device)
        if listed.shape != places.shape or (listed.sort().values != places).any():
            raise ValueError(f"order must list each of the {len(places)} neurons once")
        return listed.argsort().double().expand_as(known)
    check_choice("order", order, ORDERS)
    if order == "confident":
        return None
    origin = known.byte().argmax(-1, keepdim=True) if order == "nearest" else 0
    return (places - origin).abs().double().expand_as(known)
