"""Memories with one hidden neuron for each pattern."""

from dataclasses import replace

from hamtorch.memories.hidden import circuit, record, storing
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.hidden import HiddenMemory
from hamtorch.nn.hidden_building import CHOSEN_METRIC, requested_metric
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest


def _store(request: StoreRequest[HiddenMemory]) -> HiddenMemory:
    memory = storing.store(request)
    if memory.metric != request.options.metric:
        memory.settings[CHOSEN_METRIC] = memory.metric
    return memory


def _options_of(memory: HiddenMemory) -> StoreOptions:
    """The options of `memory`, with its present metric, unless that is to be chosen afresh."""
    return replace(StoreOptions.of(memory), metric=requested_metric(memory, memory.metric))


HIDDEN = MemoryKind(
    HiddenMemory,
    to_record=record.to_record,
    from_record=record.from_record,
    store=_store,
    options_of=_options_of,
    verifies=True,
    stores_raw_patterns=True,
    to_circuit=circuit.to_circuit,
)
