"""What a kind of memory provides."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Generic, TypeVar

from hamtorch.circuits.circuit import Circuit
from hamtorch.nn.base import Memory
from hamtorch.nn.record import Record
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest

M = TypeVar("M", bound=Memory)


@dataclass(frozen=True)
class MemoryKind(Generic[M]):
    """A class of memory, with the functions that save, store and export it.

    Args:
        memory_class: A subclass of `Memory`, whose attribute `kind` is the name of this kind.
        to_record: Gives what a file holds of a memory, but for its names and settings.
        from_record: Builds the memory again. It should raise ValueError for a record that does
            not fit together, before it allocates by any size there.
        store: Builds a memory for `store(..., kind=)`, from a `StoreRequest`.
        verifies: Whether that function itself refuses what it cannot honour. If not, `store`
            refuses `wiring` and `stages` for it, and checks its memory's recall, `connections`
            and `facts()` against the request.
        to_circuit: Gives the circuit that the exports write.
        options_of: The options that a warm start from a memory keeps, unless it is given others.
        stores_raw_patterns: Whether a memory holds its patterns as they came, in their own dtype.
            Its levels are then only the values seen so far, and added patterns may bring more.

    Example:
        >>> import hamtorch as ham
        >>> class Blank(ham.Memory):
        ...     kind = "blank"
        >>> ham.MemoryKind(
        ...     Blank,
        ...     to_record=lambda memory: ham.Record({"shape": memory.shape}, {}),
        ...     from_record=lambda record: Blank(record.header["shape"]),
        ... ).name
        'blank'
    """

    memory_class: type[M]
    _: KW_ONLY
    to_record: Callable[[M], Record]
    from_record: Callable[[Record], M]
    store: Callable[[StoreRequest[M]], M] | None = None
    verifies: bool = False
    to_circuit: Callable[[M], Circuit] | None = None
    options_of: Callable[[M], StoreOptions] = StoreOptions.of
    stores_raw_patterns: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.memory_class, type) and issubclass(self.memory_class, Memory)):
            raise ValueError(f"memory_class must subclass Memory, got {self.memory_class!r}")
        if not isinstance(getattr(self.memory_class, "kind", None), str):
            raise ValueError(f"{self.memory_class.__name__} needs a name, as its attribute `kind`")

    @property
    def name(self) -> str:
        """The name of this kind in files, and for `store(..., kind=)`."""
        return self.memory_class.kind
