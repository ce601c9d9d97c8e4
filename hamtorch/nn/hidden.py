"""A memory with one hidden neuron for each pattern."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.matching import STEPS_PER_CODE, Coding, Match
from hamtorch.nn.base import ConnectionGraph, Memory
from hamtorch.nn.probes import flatten, known_rows
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.patterns.precision import field_dtype, holding_dtype, survives
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import drawing_device

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_VALUE_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.long,
    *_FLOATS,
)
# Each tensor of a hidden memory's state, and the dtypes that it may have.
_STATE_DTYPES = {
    "weight": _FLOATS,
    "sources": (torch.int32, torch.long),
    "stored_patterns": _VALUE_DTYPES,
    "stored_targets": _VALUE_DTYPES,
    "low": _FLOATS,
    "gain": _FLOATS,
    "level_values": _FLOATS,
    "shortlist_length": (torch.int32, torch.long),
}
# The names that these buffers have in state dicts and pickles of earlier releases.
_RENAMED = {"held": "stored_patterns", "readout": "stored_targets", "checked": "shortlist_length"}
_WIDE_UNSIGNED = {"uint16": torch.uint16, "uint32": torch.uint32, "uint64": torch.uint64}
# `mode` sorts a copy of its input, with int64 indices, so it gets this many values at a time.
_MODE_BLOCK_VALUES = 2**22


class HiddenMemory(Memory):
    """Recalls any number of patterns, of any values, through one hidden neuron for each.

    A neuron reads `fan_in` positions of its own, and scores how far the probe is from its weights
    there. The best few are checked on all positions, and the winner drives the output through
    its readout, which holds its pattern or target. `maths/matching.py` gives the exact rule.

    `store(..., hidden=True)` builds one. The constructor gives a memory of one blank pattern,
    which can load any state dict of its size. A state whose tensors do not fit one another is
    refused, also with `strict=False`, and the memory stays as it was.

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
        >>> import hamtorch as ham
        >>> memory = ham.store([[0.5, 1.25, -3.0], [2.0, 0.0, 7.5]], hidden=True)
        >>> memory.recall([0.4, 1.3, -1.0]).state.tolist()
        [0.5, 1.25, -3.0]
        >>> blank = ham.HiddenMemory(3)
        >>> _ = blank.load_state_dict(memory.state_dict())
        >>> blank.count
        2
    """

    kind = "hidden"
    _computing_methods = ("forward", "recall")
    sources: Tensor
    stored_patterns: Tensor
    stored_targets: Tensor | None
    low: Tensor
    gain: Tensor
    level_values: Tensor
    shortlist_length: Tensor

    def __init__(
        self, shape: int | Sequence[int], *, device: torch.device | str | None = None
    ) -> None:
        sides: Any = [shape] if isinstance(shape, Integral) else shape
        super().__init__([check_integer("shape", side, 1) for side in sides])
        self.weight = nn.Parameter(torch.zeros(1, 1, device=device))
        buffers = {
            "stored_targets": None,
            "sources": torch.zeros(1, 1, dtype=torch.int32, device=device),
            "stored_patterns": torch.zeros(1, *self.shape, dtype=torch.float32, device=device),
            "low": torch.zeros(1, dtype=torch.float64, device=device),
            "gain": torch.ones(1, dtype=torch.float64, device=device),
            # Empty for continuous data. Its dtype is the narrowest that `forward` may give.
            "level_values": torch.zeros(0, dtype=torch.float32, device=device),
            "shortlist_length": torch.ones((), dtype=torch.long, device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        # A trace needs the length as a number, and a state dict needs it as a tensor.
        self._shortlist = 1

    @classmethod
    def from_sources(
        cls,
        patterns: Tensor,
        sources: Tensor,
        coding: Coding,
        *,
        targets: Tensor | None = None,
        levels: Levels | None = None,
        shortlist: int = 1,
        weight: Tensor | None = None,
    ) -> Self:
        """The memory whose neurons read positions that you choose.

        It shares its tensors with the arguments wherever it can, and verifies no recall.

        Args:
            patterns: The patterns or keys, (count, *shape).
            sources: The flat positions that each neuron reads, (count, fan_in), int32 or int64.
            coding: How values become codes, such as the `coding` of a memory of like data.
            targets: What each key recalls, (count, *output_shape); by default its own pattern.
            levels: The values that a position can take, or None if it can take any.
            shortlist: How many of the best neurons are checked on all positions, up to `count`.
            weight: Trained weights, (count, fan_in); by default `prior_weight`.

        Returns:
            A memory on the device of `patterns`.

        Raises:
            ValueError: If the arguments do not fit one another.
        """
        device = patterns.device
        memory = cls(patterns.shape[1:], device=device)
        level_values = memory.level_values if levels is None else levels.values.to(device)
        state = {
            "weight": weight,
            "sources": sources,
            "stored_patterns": patterns,
            "stored_targets": targets,
            "low": coding.low,
            "gain": coding.gain,
            "level_values": level_values,
            "shortlist_length": torch.tensor(
                check_integer("shortlist", shortlist, 1), device="cpu"
            ),
        }
        _check_state(state, memory.size)
        if coding.top != Coding.top_for(len(level_values) == 2):
            raise ValueError(
                f"coding.top must be 1 for two levels, and otherwise 255; got {coding.top} for "
                f"{len(level_values)} levels"
            )

        memory.stored_patterns = patterns.contiguous()
        memory.stored_targets = None if targets is None else targets.to(device)
        memory.output_shape = tuple(memory.outputs.shape[1:])
        memory.sources = sources.to(device, torch.int32)
        memory.low = coding.low.to(device, torch.float64)
        memory.gain = coding.gain.to(device, torch.float64)
        output_dtype = holding_dtype(memory.outputs.flatten(), memory.outputs.dtype)
        output_dtype = torch.promote_types(output_dtype, level_values.dtype)
        memory.level_values = level_values.to(output_dtype, copy=True)
        memory.weight = nn.Parameter(memory.prior_weight if weight is None else weight.to(device))
        memory.shortlist = shortlist
        return memory

    def reset_parameters(self) -> None:
        """Put the weights back to the patterns' own values."""
        with torch.no_grad():
            self.weight.copy_(self.prior_weight)

    @property
    def prior_weight(self) -> Tensor:
        """The weights before any training: each pattern's values at its neuron's sources."""
        positions = self.sources.long()
        values = self.stored_patterns.flatten(1).gather(1, positions)
        coding = self.coding.at(positions, self.size)
        return coding.weights(coding.encode(values))

    @property
    def coding(self) -> Coding:
        """How the values of a probe become the integer codes that neurons read."""
        two_levels = int(self.level_values.shape[0]) == 2
        return Coding(self.low, self.gain, Coding.top_for(two_levels))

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
        self.shortlist_length = torch.full_like(self.shortlist_length, self._shortlist)

    @property
    def hidden_layer(self) -> HiddenLayer:
        """The neurons, as plain tensors."""
        return HiddenLayer(self.sources, self.weight, self.stored_patterns.flatten(1), self.coding)

    @property
    def levels(self) -> Levels | None:
        values = self.level_values
        return Levels(values, midpoints(values)) if len(values) else None

    @property
    def autoassociative(self) -> bool:
        return self.stored_targets is None

    @property
    def count(self) -> int:
        return len(self.sources)

    @property
    def patterns(self) -> Tensor:
        return self.stored_patterns

    @property
    def targets(self) -> Tensor | None:
        return self.stored_targets

    @property
    def outputs(self) -> Tensor:
        """What each neuron gives when it wins, (count, *output_shape): its target or pattern."""
        targets = self.stored_targets
        return self.stored_patterns if targets is None else targets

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

        Args:
            probes: Of any finite values. One with a NaN or an infinity comes back as all NaN.

        Returns:
            What `recall` gives as its `state`, but floating-point, even for integer probes.

        Shape:
            Input: (*, size) or (*, *shape). Output: the same, or (*, *output_shape) with targets.
        """
        probes = as_tensor(probes, "probes")
        flat = flatten(probes, self.shape, "probes")
        rows = flat.reshape(-1, self.size)
        search_rows = rows.detach()
        finite = None
        if rows.is_floating_point():
            finite = search_rows.isfinite().all(1, keepdim=True)
            search_rows = search_rows.nan_to_num(0, 0, 0)

        layer = self.hidden_layer
        outputs = self.outputs.reshape(self.count, -1)
        winner = layer.match(search_rows, None, self.shortlist).winner
        dtype = torch.promote_types(probes.dtype, self.level_values.dtype)
        output = outputs.index_select(0, winner).to(dtype)
        output = layer.with_soft_gradient(output, rows, outputs)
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

        It does not call `forward`, so it runs no forward hook, whether the memory's own or a
        global one. Call the memory itself for those.

        Args:
            probes: Of any finite values.
            max_steps: At least 1; no probe needs more.
            known: Boolean, in the shape of the probes or of one pattern. Only positions marked
                True are compared, and they stay as they are.
            asynchronous: Changes nothing, as the winner is chosen before any position moves.
            temperature: Must be 0.
            generator: Not used.

        Returns:
            A `Recall`, whose `state` has the dtype of the stored patterns or targets.

        Shape:
            `probes`: (*, size) or (*, *shape). `state`: the same, or (*, *output_shape) with
            targets. The other results: (*,).

        Raises:
            ValueError: If a known position is not finite, or `temperature` is not 0.
        """
        check_integer("max_steps", max_steps, 1)
        if temperature != 0:
            raise ValueError(
                f"a hidden memory always takes the best neuron, so it has no temperature=, got "
                f"{temperature!r}; store with hidden=False to study noisy dynamics"
            )
        layer = self.hidden_layer
        tensor = as_tensor(probes, "probes").detach().to(layer.patterns.device)
        flat = flatten(tensor, self.shape, "probes")
        mask = known_rows(known, flat, self.shape)
        rows = self._prepare_rows(flat.reshape(-1, self.size), mask)

        match = layer.match(rows, mask, self.shortlist)
        state = self.outputs.index_select(0, match.winner)
        if not self.autoassociative:
            changed = torch.ones_like(match.winner, dtype=torch.bool)
        elif mask is None:
            changed = match.errors > 0
        else:
            state = _clamp_known(state.flatten(1), rows, mask)
            changed = ((state != rows) & ~mask).any(1)

        batch = flat.shape[:-1]
        state = _restore_unsigned(state, probes).reshape(self._result_shape(tensor, flat))
        pattern, distance = _identify(match, mask, layer.coding, self.size)
        per_probe = [changed.long(), torch.ones_like(changed), pattern, distance]
        if len(batch) != 1:
            per_probe = [values.view(batch) for values in per_probe]
        return Recall(state, *per_probe)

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
        """The states that one probe passes through: itself, and then its pattern.

        Args:
            probe: One pattern, of any finite values.
            max_steps: At least 1; no probe needs more.
            known: Boolean, in the shape of one pattern, as for `recall`.
            asynchronous: Show the positions that change one at a time.
            by_step: Show them all at once, even if `asynchronous`.
            temperature: Must be 0.
            generator: Shuffles the order of asynchronous changes, which is otherwise by index.

        Returns:
            The states, from the probe to its pattern; one state if it already is that pattern.

        Shape:
            `probe`: (size,) or `shape`. Output: (states, *shape).

        Raises:
            ValueError: If the memory maps keys to values, or `probe` is not one pattern.
        """
        if not self.autoassociative:
            raise ValueError("a memory of keys and values has no trajectory; call recall")
        device = self.stored_patterns.device
        probe = as_tensor(probe, "probe").detach().to(device)
        if probe.numel() != self.size:
            raise ValueError(f"probe must be one pattern of {self.shape}, got {tuple(probe.shape)}")
        end = self.recall(probe, max_steps, known, temperature=temperature).state.flatten()
        start = torch.where(probe.isfinite(), probe, self.stored_patterns.min()).flatten()

        changes = (start != end).nonzero()[:, 0]
        if by_step or not asynchronous:
            last_time = min(len(changes), 1)
            order = torch.zeros_like(changes)
        else:
            last_time = len(changes)
            if generator is None:
                order = torch.arange(last_time, device=device)
            else:
                order = torch.randperm(
                    last_time, generator=generator, device=drawing_device(generator)
                ).to(device)
        change_times = torch.zeros_like(end, dtype=torch.long).index_put_((changes,), order + 1)
        times = torch.arange(last_time + 1, device=device).unsqueeze(1)
        return torch.where(change_times <= times, end, start).view(-1, *self.shape)

    def connection_graph(self) -> ConnectionGraph:
        """The connections from the probe to the hidden neurons, each with its `weight`."""
        mask = torch.ones_like(self.sources, dtype=torch.bool)
        connections = Connections.from_rows(self.weight, mask, columns=self.sources)
        return ConnectionGraph(connections, (self.count,), self.shape, neuron_per_pattern=True)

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

    def _prepare_rows(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        """`rows`, checked to be finite where known, and rounded if the memory rounds probes."""
        # The sum is a quick first test. It can also overflow, and then nothing is found below.
        if rows.is_floating_point() and not math.isfinite(rows.sum()):
            not_finite = ~rows.isfinite()
            refused = (not_finite if mask is None else not_finite & mask).nonzero()
            if len(refused):
                raise ValueError(
                    f"probes must be finite, got NaN or infinity at {refused[0].tolist()}; "
                    "mark missing values with known="
                )
            rows = rows.masked_fill(not_finite, 0)
        levels = self.levels if self.rounds_probes else None
        return rows if levels is None else levels.nearest(rows)

    def _result_shape(self, probes: Tensor, flat: Tensor) -> Sequence[int]:
        return probes.shape if self.autoassociative else (*flat.shape[:-1], *self.output_shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_device(fn(self.sources.new_empty(0)).device)
        return super()._apply(fn, recurse)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        """A cast reaches the output of `forward` only if that stays exact."""
        if (
            name == "level_values"
            and survives(tensor, cast.dtype)
            and survives(self.outputs, cast.dtype)
        ):
            return cast
        return super()._cast(name, tensor, cast)

    def _reset_buffer(self, name: str) -> None:
        if name == "gain":
            self.gain.fill_(1)
        elif name == "shortlist_length":
            self.shortlist_length.fill_(self._shortlist)
        else:
            super()._reset_buffer(name)

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        _upgrade(state, prefix)
        # What `state` lacks stays, so it must fit what comes.
        merged = {name: state.get(prefix + name, getattr(self, name)) for name in _STATE_DTYPES}
        try:
            _check_state(merged, self.size)
        except ValueError as error:
            # torch raises these whether or not the load is strict.
            where = f" at {prefix.removesuffix('.')!r}" if prefix else ""
            errors.append(f"the hidden memory{where} cannot take this state: {error}")
            return
        self._resize_for_load(["weight", *self._buffers], state, prefix)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, unexpected_keys, errors
        )
        self.shape = tuple(self.stored_patterns.shape[1:])
        self.output_shape = tuple(self.outputs.shape[1:])
        if not self.shortlist_length.is_meta:
            self._shortlist = int(self.shortlist_length)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _upgrade(state["_buffers"], "")
        super().__setstate__(state)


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
    blocks = rows.split(max(1, _MODE_BLOCK_VALUES // len(rows)), 1)
    return sum(int((block != block.mode(0).values).sum()) for block in blocks)


def _check_state(state: Mapping[str, Any], size: int) -> None:
    """Raise unless `state` is that of a memory of this `size`. Files and state dicts pass here.

    `state` has every key of `_STATE_DTYPES`. Its weight and targets may be None.
    """
    for name, dtypes in _STATE_DTYPES.items():
        tensor = state[name]
        if tensor is None and name in ("weight", "stored_targets"):
            continue
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} cannot have dtype {tensor.dtype}")
    _check_shapes(state, size)
    _check_values(state, size)


def _check_shapes(state: Mapping[str, Any], size: int) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if tensor is not None}
    sources = shapes["sources"]
    if len(sources) != 2 or 0 in sources:
        raise ValueError(f"sources must have shape (count, fan_in) and not be empty, got {sources}")
    count = sources[0]

    patterns = shapes["stored_patterns"]
    if len(patterns) < 2 or math.prod(patterns[1:]) != size:
        raise ValueError(f"size mismatch: patterns must have {size} values each, got {patterns}")
    if patterns[0] != count:
        raise ValueError(f"{count} rows of sources need as many patterns, got {patterns[0]}")
    targets = shapes.get("stored_targets", patterns)
    if targets[:1] != (count,) or 0 in targets:
        raise ValueError(f"{count} patterns need as many targets, got shape {targets}")
    if shapes.get("weight", sources) != sources:
        raise ValueError(f"weights must be shaped as sources, {sources}, got {shapes['weight']}")
    if shapes["low"] != shapes["gain"] or shapes["low"] not in ((1,), (size,)):
        raise ValueError(
            f"the ranges, low and gain, must both have shape (1,) or ({size},), got "
            f"{shapes['low']} and {shapes['gain']}"
        )
    levels = shapes["level_values"]
    if len(levels) != 1 or levels == (1,):
        raise ValueError(f"levels must be a list of none, or of at least 2, got shape {levels}")
    if shapes["shortlist_length"] != ():
        raise ValueError(f"shortlist must be one number, got shape {shapes['shortlist_length']}")


def _check_values(state: Mapping[str, Any], size: int) -> None:
    count = len(state["sources"])
    # For each tensor: what it must be, and which of its values are so.
    rules: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
        "sources": (f"positions below {size}", lambda sources: (sources >= 0) & (sources < size)),
        "stored_patterns": ("finite", torch.isfinite),
        "low": ("finite", torch.isfinite),
        "gain": ("finite and positive", lambda gain: gain.isfinite() & (gain > 0)),
        "level_values": ("finite and ascending", _is_ascending),
        "shortlist_length": (f"from 1 to {count}", lambda length: (length > 0) & (length <= count)),
    }
    for name, (requirement, is_valid) in rules.items():
        if not state[name].is_meta and not is_valid(state[name]).all():
            raise ValueError(f"{name} must be {requirement}")


def _is_ascending(values: Tensor) -> Tensor:
    return values.isfinite().all() & (values[1:] > values[:-1]).all()


def _upgrade(tensors: dict[str, Any], prefix: str) -> None:
    """Bring a state dict of an earlier release, or a pickle's buffers, up to date, in place."""
    if not any(prefix + old_name in tensors for old_name in _RENAMED):
        return
    for old_name, name in _RENAMED.items():
        if prefix + old_name in tensors and prefix + name not in tensors:
            tensors[prefix + name] = tensors.pop(prefix + old_name)
    # A blank memory, of one neuron with one input, had zeros for these.
    sources = tensors.get(prefix + "sources")
    if isinstance(sources, Tensor) and sources.shape == (1, 1):
        for key in (prefix + "gain", prefix + "shortlist_length"):
            if isinstance(tensors.get(key), Tensor):
                tensors[key] = tensors[key].masked_fill(tensors[key] == 0, 1)


def _identify(
    match: Match, mask: Tensor | None, coding: Coding, size: int
) -> tuple[Tensor, Tensor]:
    """Each probe's pattern and distance. A probe with no known position reaches none."""
    full_error = STEPS_PER_CODE * coding.cap
    if mask is None:
        return match.winner, match.errors / (full_error * size)
    known_counts = mask.sum(1)
    distance = (match.errors / (full_error * known_counts)).nan_to_num(1)
    return match.winner.masked_fill(known_counts == 0, -1), distance


def _clamp_known(states: Tensor, probes: Tensor, known: Tensor) -> Tensor:
    """`states` with the probes' `known` values, in a wider dtype only if those need one."""
    if probes.dtype != states.dtype and survives(probes[known], states.dtype):
        probes = probes.to(states.dtype)
    return torch.where(known, probes, states)


def _restore_unsigned(states: Tensor, probes: Values) -> Tensor:
    """`states` in the probes' dtype, if that is uint16 or the like, which are stored as int64."""
    # This reads the dtypes of tensors and of arrays alike.
    dtype = _WIDE_UNSIGNED.get(str(getattr(probes, "dtype", None)).removeprefix("torch."))
    if dtype is None or states.dtype != torch.long:
        return states
    unsigned = states.to(dtype)
    return unsigned if torch.equal(unsigned.long(), states) else states
