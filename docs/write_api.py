"""Writes docs/api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import FunctionType

import hamtorch as ham

PAGE = Path(__file__).with_name("api.md")
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Raises|Shape|Example):\n((?:    .*\n|\n(?=    ))*)", re.M
)
# What the library's own files, engines and stages call, and users neither call nor override.
_INTERNAL = re.compile(
    r"""
      \w+ \. (_.* | on_.* | .*_record | extra_repr | register_buffer)
    | \w+ \. (field_function | is_plain | overrides)
    | Connections \. cuts
    | CompactLayer \. from_layer
    | PatternData \. fixed
    | HiddenMemory \. hidden_layer
    | StoreOptions \. (?!of$) \w+
    | Recall \. of
    | MemoryLayer \. weight
    | Wiring \. needs_network_training
    | Job \. (batches_per_epoch | fit | run_once)
    | Task \. (damaged_data | data | empty_network | first_weights | masked_layer | select | shaped)
    """,
    re.VERBOSE,
)


def public_objects() -> Iterator[tuple[str, object]]:
    """Each public function and class, by its dotted name."""
    objects = {name: getattr(ham, name) for name in sorted(ham.__all__, key=str.lower)}
    modules = {name: value for name, value in objects.items() if inspect.ismodule(value)}
    yield from ((name, value) for name, value in objects.items() if name not in modules)
    for prefix, module in modules.items():
        for name in sorted(module.__all__, key=str.lower):
            yield f"{prefix}.{name}", getattr(module, name)


def public_members(public: type, objects: dict[str, object]) -> Iterator[str]:
    """The methods and properties of a class, and of its bases that have no entry of their own."""
    bases = [base for base in public.__mro__ if base.__module__.startswith("hamtorch")]
    listed_bases = [base for base in bases[1:] if base in objects.values()]
    owners = {name: base for base in reversed(bases) for name in vars(base)}
    for name, owner in sorted(owners.items()):
        member = vars(owner)[name]
        is_inherited = any(owner in base.__mro__ for base in listed_bases)
        if is_inherited or _INTERNAL.fullmatch(f"{public.__name__}.{name}"):
            continue
        is_method = isinstance(member, classmethod | FunctionType)
        # An override without a docstring of its own says nothing new.
        if isinstance(member, property | cached_property) or (is_method and member.__doc__):
            yield name


def _signature(call: object) -> str:
    if getattr(call, "_is_protocol", False):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(call).parameters.values()
        if parameter.name != "self"
    ]
    # A function as a default would show its address.
    return re.sub(r"<bound method (\S+) of .*?>>", r"\1", str(inspect.Signature(parameters)))


def _section(match: re.Match) -> str:
    title, body = match[1], inspect.cleandoc("\n" + match[2])
    if title == "Example":
        return f"```pycon\n{body}\n```\n"
    if title in ("Returns", "Shape"):
        return f"*{title}.* {' '.join(body.split())}\n"
    items = re.sub(r"^(\S[^:]*):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.M)
    return f"*{title}*\n\n{items}\n"


def _text(public: object) -> str:
    return _SECTION.sub(_section, (inspect.getdoc(public) or "") + "\n")


def reference() -> str:
    """The text of the page."""
    objects = dict(public_objects())
    index = ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in objects)
    parts = [f"# API reference\n\nFrom the docstrings, by `python docs/write_api.py`.\n\n{index}\n"]
    for name, public in objects.items():
        parts.append(f"## {name}\n\n`ham.{name}{_signature(public)}`\n\n{_text(public)}")
        for member in public_members(public, objects) if inspect.isclass(public) else ():
            value = getattr(public, member)
            signature = _signature(value) if callable(value) else ""
            parts.append(f"#### `.{member}{signature}`\n\n{_text(value)}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
