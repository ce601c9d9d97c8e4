"""Adds patterns to a hidden memory in place."""

from typing import Any

from hamtorch.nn.base import Memory
from hamtorch.sparse.search import Search


def add_patterns(memory: Memory, search: Search, patterns: Any, targets: Any, names: Any) -> None:
    """`HiddenMemory.add`."""
    raise NotImplementedError
