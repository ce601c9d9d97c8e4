"""What every kind of memory offers. Callers use this interface, and never ask for the kind."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hamtorch.maths.metrics import check_metric
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.module import ExactModule
from hamtorch.nn.probes import as_rows, flatten, known_rows
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.frames import HEADINGS, TARGET_HEADINGS, frame_order, headings_of, is_table
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.lookup import lookup
from hamtorch.support.checks import check_integer, quoted


class ConnectionGraph(NamedTuple):
    """The connections into a memory's neurons, and how to lay them out in a picture.

    Attributes:
        connections: Their sources are flat indices into `input_shape`.
        neuron_shape: The layout of the neurons.
        input_shape: The layout of what they read.
        recurrent: Whether neuron i is position i of the input.
        neuron_per_pattern: Whether neuron i stands for pattern i, and so has its name.
    """

    connections: Connections
    neuron_shape: tuple[int, ...]
    input_shape: tuple[int, ...]
    recurrent: bool = False
    neuron_per_pattern: bool = False


class Memory(ExactModule):
    """The base class of memories, which recall whole patterns, or the values of keys, from probes.

    A subclass defines `patterns`, `connections` and `recall`, and can then be measured. With a
    `kind` and `register_kind`, it can be stored, saved and inspected too.

    Args:
        shape: The shape of one pattern. Flat probes always work too.
        output_shape: The shape of what it recalls; by default the same, and () for labels.

    Attributes:
        kind: The name of the class in files, and for `store(..., kind=)`.
        names: A name for each pattern, or None. A saved file holds them; a `state_dict` does not.
        settings: What `store` was asked for and a warm start keeps, such as `fan_in`, with any
            entries of your own. Its values are tensors, or anything that JSON can hold. A saved
            file holds them; a `state_dict` does not.
        widen: Whether `recall` searches past the pruned neurons. Of the built-in kinds, only a
            hidden memory can.

    Example:
        >>> import hamtorch as ham
        >>> memory = ham.store([[0, 0, 1, 1], [1, 1, 0, 0]], hidden=True)
        >>> isinstance(memory, ham.Memory), memory.count, memory.size
        (True, 2, 4)
    """

    kind: ClassVar[str]
    widen: bool = False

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
            like = next(iter([*self.buffers(), *self.parameters()]))
            self.register_buffer("rounding", like.new_ones((), dtype=torch.bool))

    @property
    def patterns(self) -> Tensor:
        """The patterns or keys that it is meant to hold, (count, *shape); none if not known."""
        raise NotImplementedError(f"{type(self).__name__} must define patterns")

    @property
    def connections(self) -> int:
        """The number of connections kept."""
        raise NotImplementedError(f"{type(self).__name__} must define connections")

    @property
    def targets(self) -> Tensor | None:
        """The value of each key, (count, *output_shape); None unless it was given `targets`."""
        return None

    @property
    def levels(self) -> Levels | None:
        """The values that a position of a pattern can take, or None if it can take any."""
        return None

    @property
    def autoassociative(self) -> bool:
        """Whether each pattern is meant to recall itself."""
        return self.targets is None

    @property
    def count(self) -> int:
        """The number of patterns that it can name; 0 if it does not know them."""
        return len(self.patterns)

    @property
    def is_blank(self) -> bool:
        """Whether its patterns are only placeholders, which the first real ones replace."""
        return False

    @property
    @torch.no_grad()
    def stored(self) -> Tensor | None:
        """Whether each of `patterns` really comes back, unchanged or as its target: (count,).

        It asks `recall`, and so follows `widen`. It is None if the memory does not know its
        patterns.
        """
        patterns, targets = self.patterns, self.targets
        if len(patterns) == 0:
            return None
        expected = patterns if targets is None else targets
        matches = self.recall(patterns, 1).state == expected
        return matches.reshape(len(expected), math.prod(expected.shape[1:])).all(1)

    def recall(
        self,
        probes: Values,
        max_steps: int = 50,
        known: Values | None = None,
        *,
        asynchronous: bool = False,
        temperature: float = 0,
        generator: torch.Generator | None = None,
        widen: bool | None = None,
    ) -> Recall:
        """Restore each probe, and say which pattern it reached.

        Args:
            probes: Shape (*, size) or (*, *shape). A data frame is matched by its headings.
            max_steps: The most updates that a probe gets.
            known: Boolean, in the shape of the probes or of one pattern. Positions marked True
                stay as they are, and the probes' values elsewhere are ignored.
            asynchronous: Whether to update one neuron at a time.
            temperature: How random the updates are.
            generator: The source of that randomness; torch's default if None.
            widen: Whether a kind that searches its patterns may look past its pruned neurons; by
                default the memory's own `widen`.

        Returns:
            A `Recall`, with an entry for each probe.
        """
        raise NotImplementedError(f"{type(self).__name__} must define recall")

    def nearest(
        self, probes: Values, k: int = 1, known: Values | None = None, *, metric: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """Find the `k` patterns that are nearest to each probe, best first.

        Under a metric the answer is exact, however the memory is pruned. Ties go to the lower
        index; under "cosine" and "correlation", first to the lower Euclidean distance. A memory
        stored with a count of `levels` first rounds the probes to them, under a metric too.

        Under a hidden memory's default rule, the distance is the length of the probe's description
        given the pattern, in bits per known position, and 0 for an equal pattern. Every probe gets
        the full search, whatever `widen` is.

        Args:
            probes: Of any finite values. A data frame is matched by its headings.
            k: How many patterns to give, up to `count`.
            known: Boolean, in the shape of the probes or of one pattern. Only positions marked
                True are compared, and the others may hold NaN.
            metric: "euclidean", "manhattan", "cosine" or "correlation" (1 less the similarity),
                or "mismatch" (the share of positions that differ). By default a hidden memory
                uses its own metric or rule, and other kinds use "manhattan".

        Returns:
            The patterns' indices, and their distances: float64 for float64 probes, and otherwise
            float32. A probe with no known position gets -1 and infinity.

        Shape:
            `probes`: (*, size) or (*, *shape). Both results: (*, k).

        Raises:
            ValueError: If `k` is more than `count`, a known position is not finite, or the memory
                does not know its patterns.

        Example:
            >>> import hamtorch as ham
            >>> memory = ham.store([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], hidden=True)
            >>> pattern, distance = memory.nearest([9.0, 12.0], k=2, metric="euclidean")
            >>> pattern.tolist(), distance.tolist()
            ([2, 1], [5.0, 10.0])
        """
        patterns = self.patterns
        count = patterns.shape[0]
        if count == 0:
            raise ValueError("this memory does not know its patterns, so none is nearest")
        k = check_integer("k", k, 1)
        if k > count:
            raise ValueError(f"k must be at most the number of patterns, {count}, got {k}")
        if metric is not None:
            check_metric(metric)
        tensor = self._as_tensor(probes, "probes").detach().to(patterns.device)
        flat = flatten(tensor, self.shape, "probes")
        mask = known_rows(self._as_mask(known, probes), flat, self.shape)
        pattern, distance = self._nearest(self._prepare_rows(as_rows(flat), mask), mask, k, metric)
        distance = distance.to(torch.promote_types(tensor.dtype, torch.float32))
        if mask is not None:
            is_blank = ~mask.any(1, keepdim=True)
            pattern = pattern.masked_fill(is_blank, -1)
            distance = distance.masked_fill(is_blank, torch.inf)
        shape = (*flat.shape[:-1], k)
        return pattern.reshape(shape), distance.reshape(shape)

    def add(
        self,
        patterns: Values,
        targets: Values | float | None = None,
        names: Iterable[object] | object | None = None,
    ) -> Self:
        """Add patterns in place. Of the built-in kinds, only a hidden memory can.

        Args:
            patterns: Shape (count, size) or (count, *shape).
            targets: What each is to recall, if the memory has `targets`.
            names: A name for each.

        Returns:
            The memory itself.

        Raises:
            ValueError: If this kind has to be stored anew to take more patterns.
        """
        raise ValueError(
            f"{type(self).__name__} cannot add patterns in place; call "
            "store(patterns, start=memory) for a new memory, or store with hidden=True"
        )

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
        """Follow the recall of one probe, from itself to its end.

        A memory whose `targets` are as large as its keys plays a sequence: each state's value is
        the next key. It ends at a target that is no key, at a state that recalls itself, or after
        `max_steps`.

        Args:
            probe: Shape (size,) or `shape`.
            max_steps: As for `recall`.
            known: As for `recall`.
            asynchronous: As for `recall`. There is then a moment for each neuron that changes.
            by_step: Whether to keep one moment for each step, even if `asynchronous`.
            temperature: As for `recall`.
            generator: As for `recall`.

        Returns:
            The states that it passes through, (moments, *shape).
        """
        if self.targets is None:
            raise ValueError(f"a {type(self).__name__} has no trajectory; call recall")
        return self._play_sequence(
            probe, max_steps, known, asynchronous=asynchronous, temperature=temperature
        )

    def facts(self) -> dict[str, Any]:
        """What `hamtorch inspect` says of this kind, as JSON values.

        Returns:
            At least `layer`, a name; `fan_in`, the most inputs of a neuron; and `bits`, those of
            a weight, or None if weights are floating-point.
        """
        return {"layer": type(self).__name__, "fan_in": self.size, "bits": None}

    def connection_graph(self) -> ConnectionGraph:
        """The connections that `plots.weights` and `plots.wiring` draw."""
        raise ValueError(f"a {type(self).__name__} has no connections to draw")

    def pattern_rows(self, patterns: Values | None = None) -> Tensor:
        """Patterns as checked, flat rows in the memory's levels.

        Args:
            patterns: Shape (count, size) or (count, *shape); by default the memory's own.

        Returns:
            Shape (count, size), on the memory's device.
        """
        stored = self.patterns
        if patterns is None:
            if len(stored) == 0:
                raise ValueError(
                    "this memory does not know its patterns, so pass them as patterns="
                )
            return stored.reshape(-1, self.size)
        rows = as_patterns(self._as_tensor(patterns, "patterns")).to(stored.device)
        rows = flatten(rows, self.shape, "patterns")
        rows = rows.reshape(-1, self.size)
        levels = self.levels
        if levels is None:
            return rows
        if self.rounds_probes:
            return levels.nearest(rows)
        return levels.values[levels.indices(rows, "patterns")]

    def overlaps(self, states: Values, patterns: Values | None = None) -> Tensor:
        """Measure how much of each pattern is in each state.

        It is x·v / max(x·x, v·v), with values measured from the middle of their range. For ±1
        that is x·v / N. It is 1 only for the pattern itself, and -1 only for its inverse.

        Args:
            states: Shape (*, size) or (*, *shape).
            patterns: Shape (count, ...); by default the memory's own.

        Returns:
            Shape (*, count).
        """
        rows = self.pattern_rows(patterns)
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        levels = self.levels
        middle = (rows.min() + rows.max()) / 2 if levels is None else levels.middle
        centred = flatten(self._as_tensor(states, "states"), self.shape, "states").to(rows) - middle
        rows = rows - middle
        squares = torch.maximum(centred.square().sum(-1, keepdim=True), rows.square().sum(1))
        overlaps = centred @ rows.T / squares.clamp_min(torch.finfo(rows.dtype).tiny)
        # The product and the sums round differently.
        return overlaps.clamp(-1, 1)

    def _as_tensor(self, values: Values, name: str) -> Tensor:
        """A user's `values` as a tensor. A data frame's columns come in the memory's order."""
        if isinstance(values, Tensor):
            return as_tensor(values, name)
        return as_tensor(values, name, self.settings.get(HEADINGS))

    def _as_mask(self, known: Values | None, probes: Values) -> Tensor | None:
        """A user's `known` in the memory's order. Without headings, it is in that of `probes`."""
        if known is None or (isinstance(known, Tensor) and isinstance(probes, Tensor)):
            return known
        if headings_of(known, "known"):
            return self._as_tensor(known, "known")
        try:
            mask = as_tensor(known, "known")
        except ValueError as error:
            raise ValueError(
                "known must be boolean, with True at each known position, such as "
                f"frame.notna() or frame.columns.isin(headings), got {quoted(known)}"
            ) from error
        order = frame_order(probes, "probes", self.settings.get(HEADINGS))
        return mask if order is None else flatten(mask, self.shape, "known")[..., order]

    def _ordered_targets(self, targets: Any) -> Any:
        """A user's `targets`, with a data frame's columns in the memory's order."""
        if not is_table(targets):
            return targets
        return as_tensor(targets, "targets", self.settings.get(TARGET_HEADINGS))

    def _prepare_rows(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        """`rows`, checked to be finite where known, and rounded if the memory rounds probes."""
        # The sum is a quick first test. It can also overflow, and then nothing is found below.
        if rows.is_floating_point() and not math.isfinite(rows.sum()):
            not_finite = ~rows.isfinite()
            refused = (not_finite if mask is None else not_finite & mask).nonzero()
            if len(refused):
                row, column = refused[0].tolist()
                where = f"at {[row, column]}"
                if headings := self.settings.get(HEADINGS):
                    where = f"in row {row}, column {headings[column]!r}"
                advice = "mark missing values with known="
                if mask is not None:
                    advice = "known= is True there, so make it False, or give a value"
                raise ValueError(f"probes must be finite, got NaN or infinity {where}; {advice}")
            rows = rows.masked_fill(not_finite, 0)
        levels = self.levels if self.rounds_probes else None
        return rows if levels is None else levels.nearest(rows)

    def _nearest(
        self, rows: Tensor, known: Tensor | None, k: int, metric: str | None
    ) -> tuple[Tensor, Tensor]:
        """`nearest` for checked `rows` and `known` (rows, size). Both results are (rows, k)."""
        return lookup(rows, known, self.patterns.flatten(1), metric or "manhattan", k)

    @torch.no_grad()
    def _play_sequence(
        self, probe: Values, max_steps: int, known: Values | None, **dynamics: Any
    ) -> Tensor:
        """The `trajectory` of a memory with targets. `known` holds for the probe alone."""
        keys, targets = self.pattern_rows(), self.targets
        if targets is None or targets[0].numel() != self.size:
            raise ValueError(
                f"trajectory needs as many outputs as inputs; this memory maps {self.size} values "
                f"to {math.prod(self.output_shape)}, so call recall for one step"
            )
        state = self._as_tensor(probe, "probe").detach().to(keys.device)
        if state.numel() != self.size:
            raise ValueError(f"probe must be one pattern of {self.shape}, got {tuple(state.shape)}")
        state = flatten(state, self.shape, "probe")
        mask = known_rows(self._as_mask(known, probe), state, self.shape)
        known = None if mask is None else mask[0]
        state = state.flatten()
        targets = targets.reshape(len(keys), self.size)
        levels = self.levels if self.rounds_probes else None
        next_keys = RowIndex(keys).find(targets if levels is None else levels.nearest(targets), -1)
        endings = RowIndex(targets[next_keys < 0])

        states = [torch.where(state.isfinite(), state, keys.min())]
        for _ in range(check_integer("max_steps", max_steps, 1)):
            value = self.recall(state, 1, known, **dynamics).state.flatten()
            if (value == state).all():
                break
            states.append(value)
            if endings.find(value, -1) >= 0:
                break
            state, known = value, None
        return torch.stack(states).view(-1, *self.shape)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        buffers = {
            prefix + name: buffer
            for name, buffer in self.named_buffers(recurse=False)
            if prefix + name in state
        }
        if buffers:
            self.rounds_probes = prefix + "rounding" in state
        # Names belong to the patterns that they were given with.
        if self.names and not all(
            torch.equal(buffer, state[key].to(buffer.device)) for key, buffer in buffers.items()
        ):
            self.names = None
        super()._load_from_state_dict(state, prefix, *args)


def widen_option(memory: Memory, widen: bool | None) -> dict[str, Any]:
    """The keyword `widen` for `recall`, only if it changes something: a user's kind may lack it."""
    return {} if widen in (None, memory.widen) else {"widen": widen}
