"""The kinds of memory that `store`, `save`, `load` and the exports know."""

from hamtorch.memories.associative import ASSOCIATIVE
from hamtorch.memories.hidden import HIDDEN
from hamtorch.memories.kind import MemoryKind
from hamtorch.nn.base import Memory
from hamtorch.nn.module import ExactModule

_KINDS: dict[str, MemoryKind] = {kind.name: kind for kind in (ASSOCIATIVE, HIDDEN)}


def register_kind(kind: MemoryKind) -> None:
    """Let `store`, `save`, `load`, the exports and the commands use a kind of memory of your own.

    A file names its kind, but holds none of its code. So register the kind in every program that
    loads such a file. Registering a class again, as a notebook does, replaces the earlier one.

    Args:
        kind: The class, and the functions that belong to it.

    Raises:
        ValueError: If another class has that `kind` as its name.

    Example:
        >>> import hamtorch as ham
        >>> class Blank(ham.Memory):
        ...     kind = "blank"
        >>> ham.register_kind(
        ...     ham.MemoryKind(
        ...         Blank,
        ...         to_record=lambda memory: ham.Record({"shape": memory.shape}, {}),
        ...         from_record=lambda record: Blank(record.header["shape"]),
        ...     )
        ... )
    """
    if not isinstance(kind, MemoryKind):
        raise ValueError(f"register_kind takes a hamtorch.MemoryKind, got {kind!r}")
    taken = _KINDS.get(kind.name)
    if taken is not None and _full_name(taken.memory_class) != _full_name(kind.memory_class):
        raise ValueError(
            f"the kind {kind.name!r} belongs to {_full_name(taken.memory_class)}; give "
            f"{kind.memory_class.__name__} a `kind` of its own"
        )
    _KINDS[kind.name] = kind


def kind_named(name: str) -> MemoryKind:
    """The kind that was registered under `name`."""
    if name not in _KINDS:
        raise ValueError(
            f"the kind {name!r} is not one of {', '.join(map(repr, _KINDS))}; if it is your own, "
            "call hamtorch.register_kind first"
        )
    return _KINDS[name]


def kind_of(memory: Memory) -> MemoryKind:
    """The kind of `memory`, which a subclass shares with the class that was registered."""
    if not hasattr(memory, "kind"):
        raise ValueError(
            f"{type(memory).__name__} has no `kind`; give it one, and call hamtorch.register_kind"
        )
    return kind_named(memory.kind)


def check_code_is_known(memory: Memory, action: str) -> None:
    """Raise if `memory` runs code that its kind lacks, which `action` would leave behind."""
    registered = kind_of(memory).memory_class
    for module in memory.modules():
        if not isinstance(module, ExactModule):
            continue
        if module._hooks_change_output():
            raise ValueError(f"cannot {action} a memory whose output a forward hook changes")
        if module is memory:
            has_own_code = any(
                name in vars(memory) or getattr(type(memory), name) is not getattr(registered, name)
                for name in ("forward", "recall")
            )
        else:
            has_own_code = module.overrides(*module._computing_methods)
        if has_own_code:
            raise ValueError(
                f"cannot {action} a memory with a {type(module).__name__}, whose code would be "
                "left behind; keep its state_dict, or compact() a linear layer first"
            )


def _full_name(memory_class: type) -> str:
    return f"{memory_class.__module__}.{memory_class.__qualname__}"
