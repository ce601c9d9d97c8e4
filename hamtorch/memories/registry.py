"""The kinds of memory that `store`, `save`, `load` and the exports know."""

from hamtorch.memories.associative import ASSOCIATIVE
from hamtorch.memories.hidden import HIDDEN
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.base import Memory

_KINDS: dict[str, MemoryKind] = {kind.memory_class.kind: kind for kind in (ASSOCIATIVE, HIDDEN)}


def kind_named(name: str) -> MemoryKind:
    return _KINDS[name]


def kind_of(memory: Memory) -> MemoryKind:
    return _KINDS[memory.kind]
