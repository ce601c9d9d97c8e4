"""A memory with one hidden neuron for each pattern."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.matching import FINE, Coding, Match, soft_output
from hamtorch.nn.base import Memory
from hamtorch.nn.probes import flatten, known_rows
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.patterns.precision import field_dtype, holding_dtype, survives
from hamtorch.sparse.dispatch import is_traced, needs_gradient
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import drawing_device

# Gradients flow through a soft choice among this many of the best neurons.
_CONTENDERS = 16
_WIDE_UNSIGNED = {
    **{name: getattr(torch, name) for name in ("uint16", "uint32", "uint64")},
    **{f"torch.{name}": getattr(torch, name) for name in ("uint16", "uint32", "uint64")},
}


class HiddenMemory(Memory):
    """Recalls any number of patterns, of any values, through one hidden neuron for each.

    A neuron reads `fan_in` positions of its own, and scores how far the probe is from its weights
    there. The best few are checked on all positions, and the winner drives the output through
    its readout, which holds its pattern or target. `maths/matching.py` gives the exact rule.

    `store(..., hidden=True)` builds one. The constructor gives a memory of one blank pattern,
    which can load any state dict of its size.

    Args:
        shape: The shape of one pattern, or its size.
        device: Where to keep it.

    Attributes:
        sources: (count, fan_in), the flat positions that each neuron reads.
        weight: (count, fan_in), the value that it expects at each, from -1 to 1 over the data's
            range. This is the one parameter: the readout stays exact.

    Shape:
        Input: (*, size) or (*, *shape). Output: the same, or (*, *output_shape) with targets.

    Example:
        >>> from hamtorch import store
        >>> memory = store([[0.5, 1.25, -3.0], [2.0, 0.0, 7.5]], hidden=True)
        >>> memory.recall([0.4, 1.3, -1.0]).state.tolist()
        [0.5, 1.25, -3.0]
    """

    kind = "hidden"
    _defining = ("forward", "recall")
    sources: Tensor
    held: Tensor
    readout: Tensor | None
    low: Tensor
    gain: Tensor
    level_values: Tensor
    checked: Tensor

    def __init__(
        self, shape: int | Sequence[int], *, device: torch.device | str | None = None
    ) -> None:
        sides: Any = [shape] if isinstance(shape, Integral) else shape
        super().__init__([check_integer("shape", side, 1) for side in sides])
        self.weight = nn.Parameter(torch.zeros(1, 1, device=device))
        self.register_buffer("readout", None)
        for name, dtype, form in (
            ("sources", torch.int32, (1, 1)),
            ("held", torch.float32, (1, *self.shape)),
            ("low", torch.float64, (1,)),
            ("gain", torch.float64, (1,)),
            ("level_values", torch.float32, (0,)),
            ("checked", torch.long, ()),
        ):
            self.register_buffer(name, torch.zeros(form, dtype=dtype, device=device))
        # A trace needs this as a number, and a state dict needs it as the tensor `checked`.
        self._shortlist = 1

    @classmethod
    def wired(
        cls,
        patterns: Tensor,
        sources: Tensor,
        coding: Coding,
        *,
        targets: Tensor | None = None,
        levels: Levels | None = None,
        shortlist: int = 1,
    ) -> Self:
        """The memory whose neurons expect their `patterns` (count, *shape) at these `sources`."""
        memory = cls(patterns.shape[1:], device=patterns.device)
        memory.held, memory.readout = patterns.contiguous(), targets
        memory.sources = sources.to(patterns.device, torch.int32)
        memory.low, memory.gain = coding.low.to(patterns.device), coding.gain.to(patterns.device)
        # The dtype of the levels is also the narrowest that `forward` may give.
        dtype = holding_dtype(memory.outputs.flatten(), memory.outputs.dtype)
        values = memory.level_values if levels is None else levels.values.to(patterns.device)
        memory.level_values = values.to(torch.promote_types(dtype, values.dtype), copy=True)
        memory.weight = nn.Parameter(memory.prior_weight)
        memory.shortlist, memory.output_shape = shortlist, tuple(memory.outputs.shape[1:])
        return memory

    def reset_parameters(self) -> None:
        """Put the weights back to the patterns' own values."""
        with torch.no_grad():
            self.weight.copy_(self.prior_weight)

    @property
    def prior_weight(self) -> Tensor:
        """The weights before any training: each pattern's values at its neuron's sources."""
        coding, places = self.coding, self.sources.long()
        low, gain = (each.expand(self.size)[places] for each in coding[:2])
        values = self.held.flatten(1).gather(1, places)
        return coding.weights(Coding(low, gain, coding.top).encode(values))

    @property
    def coding(self) -> Coding:
        """How the values of a probe become the whole codes that neurons read."""
        return Coding(self.low, self.gain, Coding.top_for(int(self.level_values.shape[0]) == 2))

    @property
    def codes(self) -> Tensor:
        """The code that each input expects, (count, fan_in): `weight`, rounded."""
        return self.coding.rounded(self.weight.detach())

    @property
    def shortlist(self) -> int:
        """How many of the best neurons are checked on all positions. It can be set."""
        return self._shortlist

    @shortlist.setter
    def shortlist(self, length: int) -> None:
        self._shortlist = min(check_integer("shortlist", length, 1), self.count)
        self.checked = torch.full_like(self.checked, self._shortlist)

    @property
    def hidden_layer(self) -> HiddenLayer:
        """The neurons, as plain tensors."""
        return HiddenLayer(self.sources, self.weight, self.held.flatten(1), self.coding)

    @property
    def levels(self) -> Levels | None:
        values = self.level_values
        return Levels(values, midpoints(values)) if len(values) else None

    @property
    def autoassociative(self) -> bool:
        return self.readout is None

    @property
    def count(self) -> int:
        return len(self.sources)

    @property
    def patterns(self) -> Tensor:
        return self.held

    @property
    def targets(self) -> Tensor | None:
        return self.readout

    @property
    def outputs(self) -> Tensor:
        """What each neuron gives when it wins, (count, *output_shape): its target or pattern."""
        return self.held if self.readout is None else self.readout

    @property
    def fan_in(self) -> int:
        """The number of positions that each hidden neuron reads."""
        return self.sources.shape[1]

    @property
    def input_connections(self) -> int:
        """The connections from the probe to the hidden neurons."""
        return self.sources.numel()

    @property
    def readout_connections(self) -> int:
        """The connections to the output. A position's commonest value needs none: it is a bias."""
        return readout_connections(self.outputs)

    @property
    def connections(self) -> int:
        return self.input_connections + self.readout_connections

    @property
    def reads(self) -> int:
        """The values compared for one probe. A full lookup compares count × size."""
        scored = self.input_connections if self.shortlist < self.count else 0
        return scored + self.shortlist * self.size

    def forward(self, probes: Tensor) -> Tensor:
        """The winner's pattern or target, exactly, with the gradient of a soft choice.

        Probes may take any finite values. One with a NaN or an infinity comes back as all NaN.
        The output is floating-point, even for integer probes.
        """
        probes = as_tensor(probes, "probes")
        flat = flatten(probes, self.shape, "probes")
        rows, layer = flat.reshape(-1, self.size), self.hidden_layer
        given = rows.detach()
        dtype = torch.promote_types(probes.dtype, self.level_values.dtype)
        finite = None
        if given.is_floating_point():
            finite, given = given.isfinite().all(1, keepdim=True), given.nan_to_num(0, 0, 0)
        outputs = self.outputs.reshape(self.count, -1)
        output = outputs.index_select(0, layer.match(given, None, self.shortlist).winner).to(dtype)
        # A trace is checked by running it again without gradients, so it always has this part.
        if is_traced() or needs_gradient(rows, self.weight):
            few = layer.shortlist(given, None, _CONTENDERS)
            soft = soft_output(rows, self.sources, self.weight, outputs, few, layer.coding)
            output = output - (soft.detach() - soft).to(dtype)
        if finite is not None:
            output = output.where(finite, torch.nan)
        return output.reshape(self._result_shape(probes, flat))

    @torch.no_grad()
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
        """The pattern or target of the neuron that wins each probe. That takes one step.

        Args:
            probes: Shape (*, size) or (*, *shape), of any finite values.
            max_steps: At least 1; no probe needs more.
            known: Boolean, in the shape of the probes or of one pattern. Only positions marked
                True are compared, and they stay as they are.
            asynchronous: Changes nothing, as the winner is chosen before any position moves.
            temperature: Must be 0.
            generator: Not used.

        Returns:
            A `Recall`, whose `state` has the dtype of the stored patterns or targets.
        """
        check_integer("max_steps", max_steps, 1)
        if temperature != 0:
            raise ValueError(
                f"a hidden memory always takes the best neuron, so it has no temperature=, got "
                f"{temperature!r}; store with hidden=False to study noisy dynamics"
            )
        given = as_tensor(probes, "probes").detach().to(self.held.device)
        flat = flatten(given, self.shape, "probes")
        batch, mask = flat.shape[:-1], known_rows(known, flat, self.shape)
        rows = self._checked(flat.reshape(-1, self.size), mask)
        found = self.hidden_layer.match(rows, mask, self.shortlist)
        state, moved = self.outputs.index_select(0, found.winner), found.errors > 0
        if not self.autoassociative:
            moved = torch.ones_like(moved)
        elif mask is not None:
            state = _clamped(state.flatten(1), rows, mask)
            moved = ((state != rows) & ~mask).any(1)
        state = _as_unsigned(state, probes).reshape(self._result_shape(given, flat))
        identity = self._identity(found, mask)
        return Recall.of(
            state,
            moved.long().view(batch),
            torch.ones_like(moved).view(batch),
            lambda: (identity[0].view(batch), identity[1].view(batch)),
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
        """The `probe` and then its pattern, (moments, *shape).

        With `asynchronous`, and unless `by_step`, the positions that change do so one at a time,
        by index or in an order that `generator` shuffles.
        """
        if not self.autoassociative:
            raise ValueError("a memory of keys and values has no trajectory; call recall")
        given = as_tensor(probe, "probe").detach().to(self.held.device)
        if given.numel() != self.size:
            raise ValueError(f"probe must be one pattern of {self.shape}, got {tuple(given.shape)}")
        end = self.recall(given, max_steps, known, temperature=temperature).state.flatten()
        start = torch.where(given.flatten().isfinite(), given.flatten(), self.held.min())
        changes = (start != end).nonzero()[:, 0]
        if not asynchronous or by_step:
            moments = min(len(changes), 1)
            turns = torch.ones_like(changes)
        else:
            moments = len(changes)
            turns = torch.arange(moments, device=changes.device) + 1
            if generator is not None:
                device = drawing_device(generator)
                turns = torch.randperm(moments, generator=generator, device=device).to(turns) + 1
        due = torch.zeros_like(end, dtype=torch.long).index_put_((changes,), turns)
        done = due <= torch.arange(moments + 1, device=due.device).unsqueeze(1)
        return torch.where(done, end, start).view(-1, *self.shape)

    def facts(self) -> dict[str, Any]:
        return {
            "layer": "hidden",
            "fan_in": self.fan_in,
            "bits": self.coding.top.bit_length(),
            "input_connections": self.input_connections,
            "readout_connections": self.readout_connections,
            "shortlist": self.shortlist,
            "reads": self.reads,
        }

    def extra_repr(self) -> str:
        return f"shape={self.shape}, count={self.count}, fan_in={self.fan_in}"

    def _checked(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        """`rows`, finite wherever they are known, and rounded if the memory rounds probes."""
        if rows.is_floating_point() and not rows.sum().isfinite():
            bad = ~rows.isfinite()
            if (stray := (bad if mask is None else bad & mask).nonzero()).numel():
                raise ValueError(
                    f"probes must be finite, got NaN or infinity at {stray[0].tolist()}; "
                    "mark missing values with known="
                )
            rows = rows.masked_fill(bad, 0)
        levels = self.levels if self.rounds_probes else None
        return rows if levels is None else levels.nearest(rows)

    def _identity(self, found: Match, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each probe's pattern and distance. A probe with no known position reaches none."""
        whole = FINE * self.coding.cap
        if mask is None:
            return found.winner, found.errors / (whole * self.size)
        seen = mask.sum(1)
        distance = (found.errors / (whole * seen)).nan_to_num(1)
        return found.winner.masked_fill(seen == 0, -1), distance

    def _result_shape(self, probes: Tensor, flat: Tensor) -> Sequence[int]:
        return probes.shape if self.autoassociative else (*flat.shape[:-1], *self.output_shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_device(fn(self.sources.new_empty(0)).device)
        return super()._apply(fn, recurse)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        """A cast reaches the output of `forward` only if that stays exact."""
        if name == "level_values" and all(
            survives(each, cast.dtype) for each in (tensor, self.outputs)
        ):
            return cast
        return super()._cast(name, tensor, cast)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = state.get(prefix + "held", self.held)
        if stored.shape[1:].numel() == self.size:
            self._resize_for_load(["weight", *self._buffers], state, prefix)
        super()._load_from_state_dict(state, prefix, *args)
        self.shape, self.output_shape = tuple(self.held.shape[1:]), tuple(self.outputs.shape[1:])
        if not self.checked.is_meta:
            self._shortlist = max(int(self.checked), 1)


def check_device(device: torch.device) -> None:
    """Refuse a device that cannot hold a hidden memory's ranges."""
    if field_dtype(device) != torch.float64:
        raise ValueError(
            "hidden neurons need float64, which Apple's GPUs lack; keep this memory on the CPU, "
            'with device="cpu"'
        )


def readout_connections(outputs: Tensor) -> int:
    """How many entries of `outputs` (count, ...) differ from their position's commonest value."""
    rows = outputs.reshape(len(outputs), -1)
    blocks = rows.split(max(1, 2**22 // len(rows)), 1)
    return sum(int((block != block.mode(0).values).sum()) for block in blocks)


def _clamped(states: Tensor, probes: Tensor, known: Tensor) -> Tensor:
    """`states` with the probes' `known` values, in a wider dtype only if those need one."""
    if probes.dtype != states.dtype and survives(probes[known], states.dtype):
        probes = probes.to(states.dtype)
    return torch.where(known, probes, states)


def _as_unsigned(states: Tensor, probes: Values) -> Tensor:
    """uint16 and the like are held as int64, since torch can do little with them."""
    dtype = _WIDE_UNSIGNED.get(str(getattr(probes, "dtype", None)))
    if dtype is None or states.dtype != torch.long:
        return states
    return narrow if torch.equal((narrow := states.to(dtype)).long(), states) else states
