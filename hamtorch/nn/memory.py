"""A layer and a threshold, joined into a memory."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.priors import Prior
from hamtorch.maths.staircase import level_cost, matched
from hamtorch.nn.base import ConnectionGraph, Memory
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.engine_choice import kernel_weights
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.probes import as_rows, flatten
from hamtorch.nn.recalling import Dynamics, RecallRun
from hamtorch.nn.result import Recall
from hamtorch.nn.stored import StoredPairs, StoredPatterns
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_patterns, as_targets
from hamtorch.patterns.frames import heading_settings
from hamtorch.patterns.levels import MAX_LEVELS, Levels
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.dispatch import needs_gradient
from hamtorch.sparse.steps import memory_step, threshold_finite_rows
from hamtorch.support.tables import describe

# The buffers that only some memories have.
OPTIONAL_BUFFERS = ("fingerprints", "keys", "key_targets", "key_levels")
# What names a result. Results that are not yet named refer to these, so they are copy-on-write:
# replaced, and never written into.
_PATTERN_BUFFERS = ("pattern_indices", *OPTIONAL_BUFFERS)
# Fractional data is taken for continuous if it has more distinct values than bytes can.
_MAX_FRACTIONAL_LEVELS = 256


class AssociativeMemory(Memory):
    """Recalls whole patterns from damaged probes. One step is `threshold(layer(probes))`.

    Args:
        layer: The connections.
        threshold: The neurons; the sign by default.
        shape: The shape of one pattern, such as (28, 28). Flat probes always work too.
        patterns: The patterns that the memory is meant to hold, (count, *shape). No state depends
            on them. They name results, let `compact` check its rounding and `store` add more.
        targets: What each should recall, (count, ...), in the threshold's levels. The patterns
            are then keys of any values, and `recall` is one step.
        key_levels: The values that a position of a key can take; by default, those of the keys.

    Shape:
        Input: (*, size) or (*, *shape). Output: the same, or (*, *output_shape) if that differs.

    Raises:
        ValueError: If the layer is an ensemble, or the shape, patterns or targets do not fit it.

    Example:
        >>> import hamtorch as ham
        >>> patterns = [[1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 1, 1, 0, 0]]
        >>> memory = ham.AssociativeMemory.from_patterns(patterns)
        >>> memory.recall([0, 1, 1, 1, 0, 0, 0, 0]).state.tolist()
        [1, 1, 1, 1, 0, 0, 0, 0]
    """

    kind = "associative"
    pattern_indices: Tensor
    # What a compact memory's file keeps in place of its patterns.
    fingerprints: Tensor | None
    keys: Tensor | None
    key_targets: Tensor | None
    key_levels: Tensor | None

    def __init__(
        self,
        layer: Layer,
        threshold: MultilevelThreshold | None = None,
        *,
        shape: Sequence[int] | None = None,
        patterns: Values | None = None,
        targets: Values | None = None,
        key_levels: Values | None = None,
    ) -> None:
        if not isinstance(layer, Layer):
            raise ValueError(
                f"layer must be a hamtorch.Layer, got {type(layer).__name__}; subclass that, or "
                "convert an nn.Linear with HebbianLayer.from_linear"
            )
        if not isinstance(threshold, MultilevelThreshold | None):
            raise ValueError(
                f"threshold must be a MultilevelThreshold, got {type(threshold).__name__}"
            )
        if layer.networks is not None:
            raise ValueError("a memory takes one network; pick one with layer.select(index)")
        size = layer.in_features
        super().__init__((size,) if shape is None else shape)
        if self.size != size or min(self.shape, default=0) < 1:
            raise ValueError(f"shape {self.shape} does not have the layer's {size} positions")
        device = layer.centre.device
        self.layer = layer
        self.threshold = MultilevelThreshold(device=device) if threshold is None else threshold
        dtype = torch.uint8 if len(self.threshold.levels) <= 256 else torch.int32
        self.register_buffer("pattern_indices", torch.empty(0, size, dtype=dtype, device=device))
        for name in OPTIONAL_BUFFERS:
            self.register_buffer(name, None)
        self.settings.update(heading_settings(patterns, targets))
        if targets is not None:
            self._set_pairs(patterns, targets, key_levels)
        elif patterns is not None:
            self._set_patterns(self.pattern_rows(patterns))
        self.output_shape = self._stored().output_shape

    @classmethod
    def from_patterns(
        cls,
        patterns: Values,
        *,
        levels: Values | None = None,
        prior: str | Prior = "hebb",
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        bias: bool = False,
    ) -> Self:
        """Build an untrained memory whose thresholds match the size of the prior's fields.

        Levels that are not balanced about zero, such as 0 and 1, are centred through a bias.
        An overloaded prior loses patterns; `stored` says which it holds.

        Args:
            patterns: Shape (count, ...).
            levels: The values that a position can take; by default, those found in `patterns`.
            prior: "hebb", "covariance", "storkey", "projection", or a function.
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            bias: Whether to add a bias even where none is needed.

        Returns:
            A memory over a `HebbianLayer`, on the patterns' device.

        Raises:
            ValueError: If no `levels` are given and the patterns look continuous.
        """
        values = as_patterns(patterns)
        pattern_levels = Levels.of(values, levels)
        if levels is None:
            _check_discrete(values, pattern_levels)
        states = pattern_levels.balance(values.flatten(1))
        balanced_layer = HebbianLayer.from_patterns(
            states.to(holding_dtype(states, values.dtype)),
            prior=prior,
            min_weight=min_weight,
            fan_in=fan_in,
            density=density,
            bias=bias or pattern_levels.middle != 0,
        )
        layer, threshold = _fit_to_levels(balanced_layer, states, pattern_levels)
        return cls(layer, threshold, shape=values.shape[1:], patterns=patterns)

    @property
    def levels(self) -> Levels | None:
        """The values that a position can take; None for continuous keys."""
        return self._stored().levels

    @property
    def autoassociative(self) -> bool:
        """Whether each pattern is meant to recall itself."""
        return self._stored().autoassociative

    @property
    def count(self) -> int:
        """The number of patterns that it can name; 0 if it does not know them."""
        return self._stored().count

    @property
    def targets(self) -> Tensor | None:
        """The value of each key, (count, *output_shape); None unless it was given `targets`."""
        return self.key_targets

    @property
    def connections(self) -> int:
        """The number of connections kept."""
        return self.layer.connections

    @property
    def patterns(self) -> Tensor:
        """The patterns that the memory is meant to hold, (count, *shape); none if not known."""
        return self._stored().patterns

    def forward(self, probes: Tensor) -> Tensor:
        """Take one differentiable, synchronous step.

        Args:
            probes: Shape (*, size) or (*, *shape), of any finite values. A probe with a NaN or an
                infinity comes back as all NaN.

        Returns:
            The neurons' levels. They are floating-point, even for integer probes.
        """
        probes = self._as_tensor(probes, "probes")
        flat = flatten(probes, self.shape, "probes")
        output = self._kernel_step(flat)
        if output is None:
            dtype = torch.promote_types(probes.dtype, self.threshold.levels.dtype)
            output = threshold_finite_rows(self.threshold, self.layer.field(flat), flat, dtype)
        if self.output_shape == self.shape:
            return output.reshape(*probes.shape)
        return output.reshape((*flat.shape[:-1], *self.output_shape))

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
        """Update each probe until it stops changing.

        Args:
            probes: Shape (*, size) or (*, *shape), holding only the memory's levels. A data frame
                is matched by its headings.
            max_steps: The most updates that a probe gets.
            known: Boolean, in the shape of the probes or of one pattern. Positions marked True
                stay clamped; the probes' values elsewhere are ignored, and are first filled in
                by soft updates, which do not count as steps.
            asynchronous: Update one neuron at a time. A step is then one pass over the neurons.
            temperature: Draw each level by its Boltzmann weight, for exactly `max_steps` steps.
                One pattern in unpruned Hebbian weights melts at 1.
            generator: Makes those draws, and shuffles the order of a pass, which is otherwise
                by index.
            widen: Changes nothing, as there is no search beyond these neurons.

        Returns:
            The `state` of each probe, its `steps`, whether it `converged`, and the `pattern`
            that it reached, with its `distance` and whether that is `doubtful`.

        Raises:
            ValueError: If a known value is not a level, or the memory cannot iterate. A memory
                with `targets` takes one step, and refuses `asynchronous` and `temperature`.
        """
        dynamics = Dynamics(max_steps, asynchronous, temperature, generator)
        if known is not None:
            known = self._as_mask(known, probes)
        probes = self._as_tensor(probes, "probes")
        if torch.compiler.is_dynamo_compiling():
            return self._recall_untraced(probes, known, dynamics)
        return self._stored().recall(probes, known, dynamics)

    @torch.no_grad()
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

        With `targets` as large as the keys it plays a sequence, as `Memory.trajectory` says.

        Args:
            probe: Shape (size,) or `shape`.
            max_steps: As for `recall`.
            known: As for `recall`. Unknown positions are already filled in at the first moment.
            asynchronous: As for `recall`. There is then a moment for each neuron that changes.
            by_step: Keep one moment for each step, even if `asynchronous`.
            temperature: As for `recall`.
            generator: As for `recall`.

        Returns:
            The states that it passes through, (moments, *shape). `overlaps` and `energy` take
            them all at once.
        """
        if self.targets is not None:
            return self._play_sequence(
                probe, max_steps, known, asynchronous=asynchronous, temperature=temperature
            )
        self._stored().check_iterates("trajectory")
        dynamics = Dynamics(max_steps, asynchronous, temperature, generator)
        run = RecallRun(
            self.layer,
            self.threshold,
            self.shape,
            self._as_tensor(probe, "probe"),
            self._as_mask(known, probe),
            dynamics,
            rounds=self.rounds_probes,
        )
        return run.trajectory(by_step).view(-1, *self.shape)

    @torch.no_grad()
    def compact(
        self, bits: int | None = 8, *, patterns: Values | None = None, trainable: bool = False
    ) -> Self:
        """A copy over a `CompactLayer`, which holds only the kept connections.

        With `bits=None`, or integer weights that fit, it recalls exactly as this memory does. Other
        weights are rounded neuron by neuron, and the result is checked on the stored patterns.

        Args:
            bits: From 1 to 8 bits a weight, or None to keep the weights as they are.
            patterns: The patterns to check; by default `self.patterns`.
            trainable: Keep the weights as they are, whatever `bits` is, and as parameters.

        Returns:
            The new memory.

        Raises:
            ValueError: If rounding would lose a pattern that this memory stores.
        """
        layer, is_exact = CompactLayer.from_layer(
            self.layer, None if trainable else bits, trainable
        )
        threshold = copy.deepcopy(self.threshold)
        if threshold.learnable and not trainable:
            thresholds = threshold.unsorted_thresholds.detach()
            del threshold.unsorted_thresholds
            threshold.register_buffer("unsorted_thresholds", thresholds)
            threshold.learnable = False
        compacted = self._with_modules(layer, threshold)
        if patterns is not None:
            compacted._set_patterns(self.pattern_rows(patterns))
            if not torch.equal(compacted.patterns, self.patterns):
                compacted.names = None
        if is_exact:
            return compacted
        if patterns is None and len(self.patterns) == 0:
            warnings.warn(
                f"the weights were rounded to {bits} bits unchecked, because this memory does not "
                "know its patterns; pass them as patterns=",
                stacklevel=3,
            )
        else:
            advice = f"use more bits, or train for them with store(..., bits={bits})"
            self._check_rounding(compacted, self.pattern_rows(patterns), f"{bits} bits", advice)
        return compacted

    def energy(self, states: Values) -> Tensor:
        """The Hopfield energy -½ x·Wx - bias·x, plus a term for the thresholds.

        That term is zero for the sign. Asynchronous recall never raises the energy of a symmetric
        layer. Training and `fan_in` make a layer asymmetric, and then it may.

        Args:
            states: Shape (*, size) or (*, *shape).

        Returns:
            Shape (*,). It has a gradient only if `states` need one.

        Raises:
            ValueError: If the memory has `targets`, or other outputs than inputs.
        """
        self._stored().check_iterates("energy")
        states = self._as_tensor(states, "states").to(self.layer.centre.device)
        flat = flatten(states, self.shape, "states").to(field_dtype(states.device))
        with torch.set_grad_enabled(needs_gradient(states)):
            bias = self.layer.field(flat.new_zeros(self.size))
            drive = (self.layer.field(flat) - bias) / (self.layer.order + 1) + bias
            energy = (level_cost(flat, self.threshold.stairs.to(flat)) - flat * drive).sum(-1)
        return energy.to(torch.promote_types(states.dtype, self.layer.centre.dtype))

    def facts(self) -> dict[str, Any]:
        """The kind of layer, its largest fan-in and the bits of its weights."""
        layer = self.layer
        return {
            "layer": type(layer).__name__,
            "fan_in": int(layer.fan_ins().max()),
            "bits": layer.bits,
        }

    def connection_graph(self) -> ConnectionGraph:
        """The layer's connections. A quadratic layer's read pairs, which have no picture."""
        layer = self.layer
        is_linear = layer.order == 1
        return ConnectionGraph(
            layer.feature_connections(),
            neuron_shape=self.output_shape,
            input_shape=self.shape if is_linear else (layer.centre.shape[-1],),
            recurrent=layer.autoassociative and is_linear,
        )

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _stored(
        self, buffers: Mapping[str, Tensor | None] | None = None
    ) -> StoredPatterns | StoredPairs:
        """What this memory stores, or would with other `buffers`. Only here is that asked."""
        buffers = self._buffers if buffers is None else buffers
        view = StoredPatterns if buffers["keys"] is None else StoredPairs
        return view(self, *self._layer_and_threshold(), buffers)

    def _layer_and_threshold(self) -> tuple[Layer, MultilevelThreshold]:
        # `nn.Module.__getattr__` is slow enough to show in the recall of one probe.
        modules: Any = self._modules
        return modules["layer"], modules["threshold"]

    # The loop's length depends on the data, so tracing it would only lose the kernels. Unlike
    # `torch.compiler.disable`, this decorator does not import the compiler until it is called.
    @torch._disable_dynamo
    def _recall_untraced(self, probes: Values, known: Values | None, dynamics: Dynamics) -> Recall:
        return self._stored().recall(probes, known, dynamics)

    def _kernel_step(self, flat: Tensor) -> Tensor | None:
        """`forward` of `flat` (*, size) as rows, in one kernel; None if the modules must run."""
        layer, threshold = self._layer_and_threshold()
        weights = kernel_weights(layer, threshold)
        if weights is None or flat.shape[-1] != layer.in_features:
            return None
        levels = threshold.stairs
        # Training is quicker through the modules, which keep their fields for the gradient. An
        # exported program is for inference, even if it was traced with gradients on.
        if needs_gradient(flat, *weights, levels.thresholds) and not torch.compiler.is_exporting():
            return None
        return memory_step(as_rows(flat), weights, layer.out_features, levels, threshold.scale)

    def _set_patterns(self, rows: Tensor) -> None:
        for name, buffer in self._stored().buffers_for(rows).items():
            setattr(self, name, buffer)

    def _set_pairs(self, keys: Values | None, targets: Values, levels: Values | None) -> None:
        if keys is None:
            raise ValueError("targets= needs the keys too, as patterns=")
        device = self.pattern_indices.device
        rows = flatten(as_patterns(keys), self.shape, "patterns").reshape(-1, self.size)
        targets = as_targets(targets, rows, flat=False, size=self.layer.out_features)
        self.threshold.stairs.indices(targets, "targets")
        self.keys = rows.to(device, copy=True)
        self.key_targets = targets.to(device, copy=True)
        key_levels = Levels.for_neurons(self.keys) if levels is None else Levels.listed(levels)
        self.key_levels = None if key_levels is None else key_levels.values.to(device)

    def _with_modules(self, layer: Layer, threshold: MultilevelThreshold) -> Self:
        """A copy of this memory, over another layer and threshold."""
        return copy.deepcopy(self, {id(self.layer): layer, id(self.threshold): threshold})

    @torch.no_grad()
    def _check_rounding(self, rounded: Self, patterns: Tensor, precision: str, advice: str) -> None:
        """Raise if `rounded` loses one of the `patterns` that this memory stores."""
        before = self(patterns).view(len(patterns), -1)
        after = rounded(patterns).view(len(patterns), -1)
        changed = ~measures.exact(after, before)
        # A hetero-associative memory has no fixed points, so all of its answers must stay.
        if self.autoassociative:
            changed &= measures.exact(before, patterns)
        lost = changed.nonzero()[:, 0]
        if len(lost):
            raise ValueError(
                f"rounding to {precision} would lose {len(lost)} stored patterns "
                f"({describe(lost)}); {advice}"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A cast such as `.half()` is tried on a copy first, and refused if it loses a pattern.
        weight = next(self.layer.parameters(), None)
        if weight is not None and not weight.is_meta and len(self.patterns):
            dtype = fn(weight.new_empty(0)).dtype
            if dtype.itemsize < weight.dtype.itemsize:
                cast = self._with_modules(copy.deepcopy(self.layer).to(dtype), self.threshold)
                advice = "leave the memory as it is, since autocast does not change what it recalls"
                self._check_rounding(cast, self.pattern_rows(), str(dtype), advice)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A memory of format 1, as `torch.save(model)` wrote it.
        if "settings" not in state:
            fan_in = state.pop("fan_in_budget")
            neurons = state["_modules"]["layer"].out_features
            is_square = neurons == math.prod(state["shape"])
            state["output_shape"] = state["shape"] if is_square else (neurons,)
            state["names"] = None
            state["settings"] = {"fan_in": fan_in} if fan_in else {}
            state["_buffers"].update(dict.fromkeys(OPTIONAL_BUFFERS))
        super().__setstate__(state)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        # Some loaders write into the tensors of a state dict.
        for name in _PATTERN_BUFFERS:
            if prefix + name in state and not keep_vars:
                state[prefix + name] = state[prefix + name].clone()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Every state has `pattern_indices`. A partial one leaves the other buffers as they are.
        is_complete = prefix + "pattern_indices" in state
        incoming = {
            name: state.get(prefix + name, None if is_complete else self._buffers[name])
            for name in _PATTERN_BUFFERS
        }
        stored = self._stored(incoming)
        try:
            for name, module in (("layer", self.layer), ("threshold", self.threshold)):
                if problem := module._state_error(state, f"{prefix}{name}."):
                    raise ValueError(problem)
            stored.check_buffers(state.get(prefix + "threshold.levels", self.threshold.levels))
        except ValueError as error:
            # Unless this raises, torch loads the other parts, and so mixes two memories.
            owner = prefix.rstrip(".") or type(self).__name__
            raise RuntimeError(f"the state does not fit {owner}: {error}") from None
        for name in _PATTERN_BUFFERS:
            buffer = self._buffers[name]
            if incoming[name] is None:
                setattr(self, name, None)
            elif buffer is not None:
                # torch loads in place.
                setattr(self, name, buffer.clone())
        self._resize_for_load(_PATTERN_BUFFERS, state, prefix)
        self.output_shape = stored.output_shape
        super()._load_from_state_dict(state, prefix, *args)


def _check_discrete(patterns: Tensor, levels: Levels) -> None:
    """Raise if the `levels` found in `patterns` are too many to be meant as levels."""
    if levels.is_integer:
        limit = MAX_LEVELS
    else:
        # In small data, a level is expected to occur twice on average.
        limit = max(2, min(_MAX_FRACTIONAL_LEVELS, patterns.numel() // 2))
    if len(levels) > limit:
        raise ValueError(
            f"the patterns look continuous, with {len(levels):,} distinct values; store(patterns) "
            "keeps those exactly, and quantize(patterns, 4) gives them levels"
        )


def _fit_to_levels(
    layer: HebbianLayer, states: Tensor, levels: Levels
) -> tuple[HebbianLayer, MultilevelThreshold]:
    """The layer and threshold that run on `levels`, given a `layer` for their balanced `states`."""
    with torch.no_grad():
        balanced_thresholds = matched(levels.balanced(), layer(states), states).thresholds
        weight_sums = layer.weight.sum(-1, dtype=states.dtype)
        bias = torch.zeros_like(weight_sums) if layer.bias is None else layer.bias.to(states)
        fitted, bias, centre = levels.unbalance(
            balanced_thresholds, bias, weight_sums, layer.centre
        )
    if layer.bias is not None:
        weight = layer.weight.to(holding_dtype(bias, layer.weight.dtype))
        layer = HebbianLayer.from_weight(weight, mask=layer.mask, bias=bias, centre=centre)
    thresholds = fitted.thresholds.to(holding_dtype(fitted.thresholds, layer.weight.dtype))
    return layer, MultilevelThreshold(levels.values, thresholds)
