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
# Methods for files and engines, which users neither call nor override.
_INTERNAL = re.compile(r"_.*|.*_record|extra_repr|field_(function|tensors)|matrix|of|wired")


def public_objects() -> Iterator[tuple[str, object]]:
    """Each public function and class, by its dotted name."""
    names = [(name, getattr(ham, name)) for name in sorted(ham.__all__, key=str.lower)]
    yield from ((name, each) for name, each in names if not inspect.ismodule(each))
    for prefix, module in names:
        if inspect.ismodule(module):
            for name in sorted(module.__all__, key=str.lower):
                yield f"{prefix}.{name}", getattr(module, name)


def _signature(call: object) -> str:
    given = [each for each in inspect.signature(call).parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in given]))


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


def _members(kind: type, listed: list[object]) -> Iterator[str]:
    """The methods and properties of `kind`, and of its bases that have no entry of their own."""
    owners = [each for each in kind.__mro__ if each.__module__.startswith("hamtorch")]
    found = {name: (each, own) for own in reversed(owners) for name, each in vars(own).items()}
    for name, (member, owner) in sorted(found.items()):
        inherited = owner is not kind and any(
            owner in each.__mro__ for each in owners[1:] if each in listed
        )
        if _INTERNAL.fullmatch(name) or inherited or name.startswith("on_"):
            continue
        if isinstance(member, property | cached_property):
            yield f"#### `.{name}`\n\n{_text(getattr(kind, name))}"
        elif isinstance(member, classmethod | FunctionType) and member.__doc__:
            yield f"#### `.{name}{_signature(getattr(kind, name))}`\n\n{_text(getattr(kind, name))}"


def reference() -> str:
    """The text of the page."""
    objects = dict(public_objects())
    index = ", ".join(f"[{name}](#{name.lower().replace('.', '')})" for name in objects)
    parts = [f"# API reference\n\nFrom the docstrings, by `python docs/write_api.py`.\n\n{index}\n"]
    for name, public in objects.items():
        parts.append(f"## {name}\n\n`ham.{name}{_signature(public)}`\n\n{_text(public)}")
        if inspect.isclass(public):
            parts += _members(public, list(objects.values()))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
