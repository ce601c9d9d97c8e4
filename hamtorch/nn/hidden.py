"""A memory with one hidden neuron for each pattern."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.matching import Coding
from hamtorch.maths.metrics import check_metric
from hamtorch.maths.records import fields_of
from hamtorch.nn.base import ConnectionGraph, Memory
from hamtorch.nn.hidden_adding import add_patterns
from hamtorch.nn.hidden_state import (
    METRIC_CHOICES,
    STATE_DTYPES,
    check_state,
    derived_tensors,
    is_blank,
    readout_connections,
    upgrade,
)
from hamtorch.nn.probes import as_rows, flatten, known_rows
from hamtorch.nn.result import Recall
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.patterns.precision import field_dtype, holding_dtype, survives
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.dispatch import is_traced
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.search import Search
from hamtorch.support.checks import check_integer
from hamtorch.support.growing import release
from hamtorch.support.seeds import drawing_device

_WIDE_UNSIGNED = {"uint16": torch.uint16, "uint32": torch.uint32, "uint64": torch.uint64}


class _Options(NamedTuple):
    """How a memory searches. Pickles name this class."""

    shortlist: int = 1
    metric: str | None = None
    widen: bool = True

    def by_buffer(self) -> dict[str, int]:
        index = METRIC_CHOICES.index(self.metric)
        return {"shortlist_length": self.shortlist, "metric_index": index, "widens": self.widen}


class HiddenMemory(Memory):
    """Recalls any number of patterns, of any values, through one hidden neuron for each.

    A neuron reads `fan_in` positions of its own, and scores how far the probe is from its weights
    there. The best one answers if the probe sides with it against the next few. Otherwise the
    search widens to all patterns, and the one that describes the probe in the fewest bits wins.
    Short rows are matched as records. docs/hidden.md gives the rules.

    `store(..., hidden=True)` builds one. The constructor gives a blank memory, whose one pattern
    of zeros gives way to what you `add`, or to any state dict of its size. A state whose tensors do
    not fit one another is refused, also with `strict=False`, and the memory stays as it was.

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
    metric_index: Tensor
    widens: Tensor
    pattern_codes: Tensor
    record_fields: Tensor
    output_groups: Tensor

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
            "metric_index": torch.zeros((), dtype=torch.long, device=device),
            "widens": torch.ones((), dtype=torch.bool, device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self._derive_tensors()
        # A trace needs the options as Python's values, and a state dict needs them as tensors.
        self._traced_options = _Options()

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
            "metric_index": memory.metric_index,
            "widens": memory.widens,
        }
        check_state(state, memory.size)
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
        memory._derive_tensors()
        return memory

    def add(
        self,
        patterns: Values,
        targets: Values | float | None = None,
        names: Iterable[object] | object | None = None,
    ) -> Self:
        """Store more patterns in place, after the others, and verify that they are recalled.

        Most calls choose positions only for the new neurons and for those that they confuse, which
        start again untrained. Once the count has doubled, or the data has left its ranges, a call
        fits the memory afresh, which takes as long as `store`. Trained neurons then stay.

        `weight` stays the same parameter, with more rows, so an optimiser that has state for it
        refuses its next step: make a new one.

        Args:
            patterns: One pattern or key, or a batch of them. They are copied, and the memory's
                dtype widens if they need it. A data frame or series is matched by its headings.
            targets: What each is to recall. A memory of keys needs them; a blank one takes them.
            names: A name for each. Patterns without one go by their indices.

        Returns:
            The memory itself.

        Shape:
            `patterns`: (size,) or `shape`; or (count, size) or (count, *shape).
            `targets`: `output_shape`, or (count, *output_shape).

        Raises:
            ValueError: If the arguments do not fit the memory, a pattern would not be recalled, or
                a budget of `connections` cannot be kept. The memory then stays as it was.

        Example:
            >>> import hamtorch as ham
            >>> memory = ham.HiddenMemory(3).add([[0.5, 1.25, -3.0], [2.0, 0.0, 7.5]])
            >>> memory.add([4.0, 4.0, 1.0], names="new").count
            3
            >>> memory.names[memory.recall([4.0, 3.9, 1.0]).pattern]
            'new'
        """
        add_patterns(self, self._search(), patterns, targets, names)
        self._traced_options = self._options()
        return self

    def reset_parameters(self) -> None:
        """Put the weights back to the patterns' own values."""
        with torch.no_grad():
            self.weight.copy_(self.prior_weight)
        self._derive_tensors()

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
        buffers: Any = self._buffers
        two_levels = int(buffers["level_values"].shape[0]) == 2
        return Coding(buffers["low"], buffers["gain"], Coding.top_for(two_levels))

    @property
    def codes(self) -> Tensor:
        """The code that each input expects, (count, fan_in): `weight`, rounded."""
        return self.coding.rounded(self.weight.detach())

    @property
    def shortlist(self) -> int:
        """How many of the best neurons are checked on all positions. It can be set."""
        return self._options().shortlist

    @shortlist.setter
    def shortlist(self, length: int) -> None:
        self._set_options(shortlist=min(check_integer("shortlist", length, 1), self.count))

    @property
    def metric(self) -> str | None:
        """The measure by which the nearest pattern wins, or None for the default. It can be set."""
        return self._options().metric

    @metric.setter
    def metric(self, name: str | None) -> None:
        self._set_options(metric=None if name is None else check_metric(name))

    @property
    def widen(self) -> bool:
        """Whether the search goes past the pruned neurons, in `forward` too. It can be set."""
        return self._options().widen

    @widen.setter
    def widen(self, widen: bool) -> None:
        if widen not in (True, False):
            raise ValueError(f"widen must be True or False, got {widen!r}")
        self._set_options(widen=bool(widen))

    @property
    def hidden_layer(self) -> HiddenLayer:
        """The neurons, as plain tensors."""
        return self._search().layer

    @property
    def levels(self) -> Levels | None:
        values = self.level_values
        return Levels(values, midpoints(values)) if len(values) else None

    @property
    def autoassociative(self) -> bool:
        return self._buffers["stored_targets"] is None

    @property
    def count(self) -> int:
        return len(self.sources)

    @property
    def is_blank(self) -> bool:
        """Whether it holds only the constructor's pattern of zeros, which adding replaces."""
        return is_blank(self._buffers)

    @property
    def patterns(self) -> Tensor:
        return self.stored_patterns

    @property
    def targets(self) -> Tensor | None:
        return self.stored_targets

    @property
    def outputs(self) -> Tensor:
        """What each neuron gives when it wins, (count, *output_shape): its target or pattern."""
        buffers: Any = self._buffers
        return buffers["stored_patterns" if buffers["stored_targets"] is None else "stored_targets"]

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
        """The values that the pruned search compares for a probe, of a lookup's count × size."""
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
        probes = self._as_tensor(probes, "probes")
        flat = flatten(probes, self.shape, "probes")
        rows = flat.reshape(-1, self.size)
        search_rows = rows.detach()
        finite = None
        if rows.is_floating_point():
            finite = search_rows.isfinite().all(1, keepdim=True)
            search_rows = search_rows.nan_to_num(0, 0, 0)

        search = self._search()
        outputs = self.outputs.reshape(self.count, -1)
        winner = search.match(search_rows, None, self.widen).winner
        dtype = torch.promote_types(probes.dtype, self.level_values.dtype)
        output = outputs.index_select(0, winner).to(dtype)
        output = search.with_soft_gradient(output, rows, outputs, self.widen)
        if finite is not None:
            output = output.where(finite, torch.nan)
        return output.reshape(self._result_shape(probes, flat))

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
            widen: False gives the answer of the pruned neurons alone, as on a chip, whatever the
                `metric`. By default it is the memory's own `widen`, which starts as True.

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
        search = self._search()
        tensor = self._as_tensor(probes, "probes")
        if tensor.requires_grad or tensor.device != search.codes.device:
            tensor = tensor.detach().to(search.codes.device)
        flat = flatten(tensor, self.shape, "probes")
        mask = known_rows(self._as_mask(known, probes), flat, self.shape)
        rows = self._prepare_rows(as_rows(flat), mask)

        pattern, distance, doubtful = search.match(
            rows, mask, self.widen if widen is None else widen
        )
        state = self.outputs.index_select(0, pattern)
        converged = torch.ones_like(doubtful)
        if not self.autoassociative:
            changed = converged
        elif mask is None:
            changed = distance.bool()
        else:
            state = _clamp_known(state.flatten(1), rows, mask)
            changed = ((state != rows) & ~mask).any(1)
        if mask is not None:
            pattern = pattern.masked_fill(~mask.any(1), -1)

        batch = flat.shape[:-1]
        state = _restore_unsigned(state, probes).reshape(self._result_shape(tensor, flat))
        per_probe = [changed.long(), converged, pattern, distance, doubtful]
        if not batch:
            per_probe = [values.squeeze_(0) for values in per_probe]
        elif len(batch) > 1:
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

        With targets of the keys' size, it plays the sequence in which each value is the next key.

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
            ValueError: If the targets have another size, or `probe` is not one pattern.
        """
        if not self.autoassociative:
            return self._play_sequence(probe, max_steps, known, temperature=temperature)
        device = self.stored_patterns.device
        known = self._as_mask(known, probe)
        probe = self._as_tensor(probe, "probe").detach().to(device)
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
            "metric": self.metric,
            "rule": self._search().rule(self.widen),
        }

    def extra_repr(self) -> str:
        metric = "" if self.metric is None else f", metric={self.metric!r}"
        return f"shape={self.shape}, count={self.count}, fan_in={self.fan_in}{metric}"

    def _search(self) -> Search:
        # `nn.Module.__getattr__` is slow enough to show in the recall of one probe.
        buffers: Any = self._buffers
        patterns = buffers["stored_patterns"]
        shortlist, metric, _ = self._options()
        codes = buffers["pattern_codes"]
        fields = buffers["record_fields"]
        rows = patterns.flatten(1)
        return Search(
            layer=HiddenLayer(buffers["sources"], self.weight, rows, self.coding),
            codes=codes if codes.ndim == 2 else rows,
            groups=buffers["output_groups"],
            fields=fields if fields.ndim == 2 else None,
            shortlist=shortlist,
            metric=metric,
        )

    def _nearest(
        self, rows: Tensor, known: Tensor | None, k: int, metric: str | None
    ) -> tuple[Tensor, Tensor]:
        metric = metric or self.metric
        if metric is None:
            return self._search().nearest(rows, known, k)
        return super()._nearest(rows, known, k, metric)

    def _derive_tensors(self) -> None:
        """Bring what follows from the patterns and their ranges up to date."""
        for name, tensor in derived_tensors(self._buffers).items():
            self.register_buffer(name, tensor)

    def _options(self) -> _Options:
        """The options in the buffers, which a loader may have written; in a trace, as last set."""
        buffers: Any = self._buffers
        if is_traced() or buffers["widens"].is_meta:
            return self._traced_options
        metric = METRIC_CHOICES[buffers["metric_index"].item()]
        return _Options(buffers["shortlist_length"].item(), metric, buffers["widens"].item())

    def _set_options(self, **changes: Any) -> None:
        options = self._traced_options = self._options()._replace(**changes)
        for name, value in options.by_buffer().items():
            setattr(self, name, torch.full_like(self.get_buffer(name), value))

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
        elif name in (options := self._traced_options.by_buffer()):
            self.get_buffer(name).fill_(options[name])
        elif name == "record_fields" and len(self.record_fields):
            blank = self.record_fields.new_zeros(1, self.size)
            self.record_fields.copy_(fields_of(blank, blank.new_ones(1)))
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
        upgrade(state, prefix)
        # What `state` lacks stays, so it must fit what comes.
        merged = {name: state.get(prefix + name, getattr(self, name)) for name in STATE_DTYPES}
        try:
            check_state(merged, self.size)
        except ValueError as error:
            # torch raises these whether or not the load is strict.
            where = f" at {prefix.removesuffix('.')!r}" if prefix else ""
            errors.append(f"the hidden memory{where} cannot take this state: {error}")
            return
        # These are in a state for loaders that copy tensors straight in. Here they are not trusted.
        if any(prefix + name in state for name in STATE_DTYPES):
            state.update(
                {prefix + name: tensor for name, tensor in derived_tensors(merged).items()}
            )
        # Loading writes in place, which must not reach a state dict from before an `add`.
        self._buffers.update({name: release(buffer) for name, buffer in self._buffers.items()})
        self._resize_for_load(["weight", *self._buffers], state, prefix)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, unexpected_keys, errors
        )
        self.shape = tuple(self.stored_patterns.shape[1:])
        self.output_shape = tuple(self.outputs.shape[1:])
        self._traced_options = self._options()

    def __setstate__(self, state: dict[str, Any]) -> None:
        upgrade(state["_buffers"], "")
        super().__setstate__(state)
        if "output_groups" not in self._buffers:
            self._traced_options = _Options(vars(self).pop("_shortlist", 1))
            self._derive_tensors()


def check_device(device: torch.device) -> None:
    """Refuse a device that cannot hold a hidden memory's ranges."""
    if field_dtype(device) != torch.float64:
        raise ValueError(
            "hidden neurons need float64, which Apple's GPUs lack; keep this memory on the CPU, "
            'with device="cpu"'
        )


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
