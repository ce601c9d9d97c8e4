"""The results of a search for a budget. Pickles of them name this module."""

from typing import NamedTuple

from hamtorch.nn.base import Memory
from hamtorch.support.intervals import Share


class Sized(NamedTuple):
    """The fan-in found, the memory stored with it, and that memory's measured recall."""

    fan_in: int
    memory: Memory
    recall: Share


class Budgeted(NamedTuple):
    """The budget found, the memory stored with it, and that memory's measured recall."""

    connections: int
    memory: Memory
    recall: Share
