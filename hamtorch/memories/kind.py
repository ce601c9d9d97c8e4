"""What a kind of memory provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from hamtorch.circuits.circuit import Circuit
from hamtorch.nn.base import Memory
from hamtorch.nn.record import Record
from hamtorch.storing.request import Request

M = TypeVar("M", bound=Memory)


@dataclass(frozen=True, kw_only=True)
class MemoryKind(Generic[M]):
    """A class of memory, with the functions that store, save and export it."""

    memory_class: type[M]
    to_record: Callable[[M], Record]
    from_record: Callable[[Record], M]
    store: Callable[[Request], M] | None = None
    to_circuit: Callable[[M], Circuit] | None = None
