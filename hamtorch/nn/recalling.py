"""Iterated recall for a layer and its threshold. Results are in rows, (rows, size)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hamtorch.maths.dynamics import Recall, anneal, settle
from hamtorch.maths.staircase import staircase
from hamtorch.nn.compact import CompactLayer, runs_compiled
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.probes import Probes
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.support.seeds import drawing_device

if TYPE_CHECKING:
    from hamtorch.nn.fast import ByteNetwork

Layer = MaskedLayer | CompactLayer
_EVERY_NEURON = slice(None)


def byte_network_for(
    layer: Layer, threshold: MultilevelThreshold, probes: Tensor
) -> "ByteNetwork | None":
    """The whole-number form of this memory, if it has one and may use it on `probes`."""
    learning = threshold.learnable and torch.is_grad_enabled()
    if not isinstance(layer, CompactLayer) or learning or not runs_compiled(probes):
        return None
    from hamtorch.nn.fast import byte_network

    return byte_network(layer, threshold)


def all_at_once(
    layer: Layer, threshold: MultilevelThreshold, probes: Probes, max_steps: int
) -> Recall:
    """Synchronous recall."""
    network = byte_network_for(layer, threshold, probes.rows)
    # Without gaps between the levels, turning the probes into bytes also checks them.
    unchecked = network is not None and network.gapless and probes.known is None
    if network and unchecked and (end := network.recall(probes.rows, None, max_steps)):
        return end
    start = _start(layer, threshold, probes)
    if network and (end := network.recall(start, probes.known, max_steps)):
        return end
    return _in_turns(layer, threshold, start, probes.known, [_EVERY_NEURON], max_steps)


def neuron_by_neuron(
    layer: Layer,
    threshold: MultilevelThreshold,
    probes: Probes,
    max_steps: int,
    generator: torch.Generator | None,
) -> Recall:
    """Asynchronous recall, by index or in an order that `generator` shuffles."""
    order: Sequence[int] = range(layer.out_features)
    if generator is not None:
        device = drawing_device(generator)
        order = torch.randperm(len(order), generator=generator, device=device).tolist()
    turns = [slice(neuron, neuron + 1) for neuron in order]
    start = _start(layer, threshold, probes)
    return _in_turns(layer, threshold, start, probes.known, turns, max_steps)


def _start(layer: Layer, threshold: MultilevelThreshold, probes: Probes) -> Tensor:
    """The checked probes, with a level at every unknown position."""
    state = probes.start(layer.centre if layer.order == 1 else 0)
    if probes.known is None:
        return state
    levels = threshold.stairs.to(state)
    by_neuron = layer.field_function()

    def field(states: Tensor) -> Tensor:
        return by_neuron(states, _EVERY_NEURON)

    soft = anneal(field, state, probes.known, levels, layer.weight_norms())
    return torch.where(probes.known, state, staircase(field(soft), levels))


def _in_turns(
    layer: Layer,
    threshold: MultilevelThreshold,
    start: Tensor,
    clamped: Tensor | None,
    turns: list[slice],
    max_steps: int,
) -> Recall:
    """Recall in which each slice of neurons takes its turn in every step."""
    field, levels = layer.field_function(), threshold.stairs

    def update(state: Tensor, rows: Tensor) -> Tensor:
        state = state.clone()
        for neurons in turns:
            output = staircase(field(state, neurons), levels)
            if clamped is not None:
                output = torch.where(clamped[rows, neurons], state[:, neurons], output)
            state[:, neurons] = output
        return state

    return settle(update, start, max_steps)
