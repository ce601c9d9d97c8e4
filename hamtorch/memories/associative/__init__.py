"""Memories of visible neurons alone."""

from hamtorch.memories.associative import circuit, record, storing
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.memory import AssociativeMemory

ASSOCIATIVE = MemoryKind(
    AssociativeMemory,
    to_record=record.to_record,
    from_record=record.from_record,
    store=storing.store,
    verifies=True,
    options_of=storing.options_of,
    to_circuit=circuit.to_circuit,
)
