"""What every kind of memory offers. Callers use this interface, and never ask for the kind."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from hamtorch.nn.module import ExactModule
from hamtorch.nn.probes import flatten
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.levels import Levels


class Memory(ExactModule):
    """Recalls whole patterns, or the values of keys, from damaged probes.

    Args:
        shape: The shape of one pattern. Flat probes always work too.
        output_shape: The shape of what it recalls; by default the same, and () for labels.

    Attributes:
        names: A name for each pattern, or None.
        settings: What `store` was asked for and a warm start keeps, such as `fan_in`. Its values
            are tensors, or anything that JSON can hold.

    A saved file holds these two; a `state_dict` does not.
    """

    kind: ClassVar[str]

    def __init__(self, shape: Sequence[int], output_shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = tuple(map(int, shape))
        self.output_shape = self.shape if output_shape is None else tuple(map(int, output_shape))
        self.names: tuple[str, ...] | None = None
        self.settings: dict[str, Any] = {}

    @property
    def size(self) -> int:
        """The number of positions in a pattern."""
        return math.prod(self.shape)

    @property
    def rounds_probes(self) -> bool:
        """Whether `recall` first moves probes to the nearest level. It can be set."""
        return "rounding" in self._buffers

    @rounds_probes.setter
    def rounds_probes(self, rounds: bool) -> None:
        # Absent rather than None, because torch.export miscounts buffers that follow a None.
        self._buffers.pop("rounding", None)
        if rounds:
            self.register_buffer("rounding", next(self.buffers()).new_ones((), dtype=torch.bool))

    @property
    def levels(self) -> Levels | None:
        """The values that a position of a pattern can take, or None if it can take any."""
        raise NotImplementedError

    @property
    def autoassociative(self) -> bool:
        """Whether each pattern is meant to recall itself."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        """The number of patterns that it can name; 0 if it does not know them."""
        raise NotImplementedError

    @property
    def patterns(self) -> Tensor:
        """The patterns or keys that it is meant to hold, (count, *shape); none if not known."""
        raise NotImplementedError

    @property
    def targets(self) -> Tensor | None:
        """The value of each key, (count, *output_shape); None unless it was given `targets`."""
        raise NotImplementedError

    @property
    def connections(self) -> int:
        """The number of connections kept."""
        raise NotImplementedError

    @property
    @torch.no_grad()
    def stored(self) -> Tensor | None:
        """Whether each of `patterns` really comes back, unchanged or as its target: (count,).

        It is None if the memory does not know its patterns.
        """
        patterns, targets = self.patterns, self.targets
        if len(patterns) == 0:
            return None
        wanted = patterns if targets is None else targets
        found = self.recall(patterns, 1).state
        return (found == wanted).reshape(len(wanted), math.prod(wanted.shape[1:])).all(1)

    def recall(
        self,
        probes: Values,
        max_steps: int = 50,
        known: Values | None = None,
        *,
        asynchronous: bool = False,
        temperature: float = 0,
        generator: torch.Generator | None = None,
    ) -> Recall:
        """What each of `probes` (*, *shape) recalls, and which pattern that is."""
        raise NotImplementedError

    def trajectory(
        self,
        probe: Values,
        max_steps: int = 50,
        known: Values | None = None,
        *,
        asynchronous: bool = False,
        by_step: bool = False,
        temperature: float = 0,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """The states (moments, *shape) that one `probe` passes through, from itself to its end."""
        raise NotImplementedError

    def facts(self) -> dict[str, Any]:
        """What `inspect` says of this kind: at least `layer`, `fan_in` and `bits`."""
        raise NotImplementedError

    def check_plain(self, action: str) -> None:
        """Raise if part of this memory is the user's own code, which `action` cannot carry."""
        for part in self.modules():
            if not isinstance(part, ExactModule):
                continue
            if part._hooks_change_output():
                raise ValueError(f"cannot {action} a memory whose output a forward hook changes")
            if part.overrides(*part._defining):
                raise ValueError(
                    f"cannot {action} a memory with a {type(part).__name__}, whose code would be "
                    "left behind; keep its state_dict, or compact() a linear layer first"
                )

    def pattern_rows(self, patterns: Values | None = None) -> Tensor:
        """`patterns` if given, else the memory's own, as checked rows (count, size)."""
        own, levels = self.patterns, self.levels
        if patterns is None and len(own) == 0:
            raise ValueError("this memory does not know its patterns, so pass them as patterns=")
        given = own if patterns is None else as_patterns(patterns).to(own.device)
        rows = flatten(given, self.shape, "patterns").reshape(-1, self.size)
        if patterns is None or levels is None:
            return rows
        if self.rounds_probes:
            return levels.nearest(rows)
        return levels.values[levels.indices(rows, "patterns")]

    def overlaps(self, states: Values, patterns: Values | None = None) -> Tensor:
        """How much of each pattern is in each state: (*, *shape) gives (*, count).

        For ±1 this is x·v / N. Other values are measured from the middle of their range, so that
        a pattern's overlap with itself is 1, and with its inverse -1.
        """
        rows, levels = self.pattern_rows(patterns), self.levels
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        middle = (rows.min() + rows.max()) / 2 if levels is None else levels.middle
        swings = flatten(as_tensor(states, "states"), self.shape, "states").to(rows) - middle
        rows = rows - middle
        return swings @ rows.T / rows.square().sum(1).clamp_min(torch.finfo(rows.dtype).tiny)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        own = {prefix + name: each for name, each in self.named_buffers(recurse=False)}
        if given := [key for key in own if key in state]:
            self.rounds_probes = prefix + "rounding" in state
        # Names belong to the patterns that they were given with.
        if self.names and not all(
            torch.equal(own[key], state[key].to(own[key].device)) for key in given
        ):
            self.names = None
        super()._load_from_state_dict(state, prefix, *args)
