"""A layer and a threshold, joined into a memory."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.priors import Prior
from hamtorch.maths.staircase import level_cost
from hamtorch.nn.base import Memory
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.engine_choice import fast_engine
from hamtorch.nn.keyed import recall_values
from hamtorch.nn.layer import Layer
from hamtorch.nn.probes import flatten
from hamtorch.nn.recalling import Run
from hamtorch.nn.result import Recall
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.nn.untrained import untrained_parts
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.dispatch import needs_gradient
from hamtorch.support.tables import describe

# The buffers that only some memories have.
OPTIONAL_BUFFERS = ("fingerprints", "keys", "key_targets", "key_levels")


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
        Input and output: (*, size) or (*, *shape).

    Example:
        >>> patterns = [[1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 1, 1, 0, 0]]
        >>> memory = AssociativeMemory.from_patterns(patterns)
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
        size, neurons, device = layer.in_features, layer.out_features, layer.centre.device
        super().__init__(
            (size,) if shape is None else shape, None if size == neurons else (neurons,)
        )
        if self.size != size or min(self.shape, default=0) < 1:
            raise ValueError(f"shape {self.shape} does not have the layer's {size} positions")
        self.layer = layer
        self.threshold = MultilevelThreshold(device=device) if threshold is None else threshold
        dtype = torch.uint8 if len(self.threshold.levels) <= 256 else torch.int32
        self.register_buffer("pattern_indices", torch.empty(0, size, dtype=dtype, device=device))
        for name in OPTIONAL_BUFFERS:
            self.register_buffer(name, None)
        if targets is not None:
            self._hold_pairs(patterns, as_tensor(targets, "targets").detach(), key_levels)
        elif patterns is not None:
            self.pattern_indices = self.threshold.stairs.indices(
                self.pattern_rows(patterns), "patterns"
            ).to(dtype)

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
        """
        patterns = as_patterns(patterns)
        pruning: dict[str, Any] = {"min_weight": min_weight, "fan_in": fan_in, "density": density}
        layer, threshold = untrained_parts(patterns, levels, prior, bias, **pruning)
        return cls(layer, threshold, shape=patterns.shape[1:], patterns=patterns)

    @property
    def levels(self) -> Levels | None:
        """The values that a position can take; None for continuous keys."""
        if self.keys is None:
            return self.threshold.stairs
        values = self.key_levels
        return None if values is None else Levels(values, midpoints(values))

    @property
    def autoassociative(self) -> bool:
        """Whether each pattern is meant to recall itself."""
        return self.layer.autoassociative and self.keys is None

    @property
    def count(self) -> int:
        """The number of patterns that it can name; 0 if it does not know them."""
        held = self.fingerprints if self.keys is None else self.keys
        return len(self.pattern_indices if held is None else held)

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
        if self.keys is not None:
            return self.keys.view(-1, *self.shape)
        levels = self.threshold.levels.to(self.pattern_indices.device)
        return levels[self.pattern_indices.long()].reshape(-1, *self.shape)

    def forward(self, probes: Tensor) -> Tensor:
        """One differentiable, synchronous step.

        Probes may take any finite values. One with a NaN or an infinity comes back as all NaN.
        The output is floating-point, even for integer probes.
        """
        probes = as_tensor(probes, "probes")
        layer, threshold = self.layer, self.threshold
        flat = flatten(probes, self.shape, "probes")
        same = self.output_shape == self.shape
        shape = probes.shape if same else (*flat.shape[:-1], *self.output_shape)
        dtype = torch.promote_types(probes.dtype, threshold.levels.dtype)
        learning = torch.is_grad_enabled() and needs_gradient(probes, *self.parameters())
        engine = None if learning else fast_engine(layer, threshold, flat)
        output = None if engine is None else engine.forward(flat.reshape(-1, self.size), dtype)
        if output is None:
            field = layer.field(flat)
            finite = flat.isfinite().all(-1, keepdim=True)
            output = threshold(field.where(finite, field.new_full((), torch.nan))).to(dtype)
        return output.reshape(shape)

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
        """Update each probe until it stops changing.

        Args:
            probes: Shape (*, size) or (*, *shape), holding only the memory's levels.
            max_steps: The most updates that a probe gets.
            known: Boolean, in the shape of the probes or of one pattern. Positions marked True
                stay clamped; the probes' values elsewhere are ignored, and are first filled in
                by soft updates, which do not count as steps.
            asynchronous: Update one neuron at a time. A step is then one pass over the neurons.
            temperature: Draw each level by its Boltzmann weight, for exactly `max_steps` steps.
                One pattern in unpruned Hebbian weights melts at 1.
            generator: Makes those draws, and shuffles the order of a pass, which is otherwise
                by index.

        Returns:
            The `state` of each probe, its `steps`, whether it `converged`, and the `pattern`
            that it reached, with its `distance`.
        """
        if self.keys is not None:
            return recall_values(self, probes, known, asynchronous or temperature != 0)
        run = self._run("recall", probes, known, asynchronous, temperature, generator)
        buffers: Any = self._buffers
        return run.result(max_steps, buffers["pattern_indices"], buffers["fingerprints"])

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
        """The states (moments, *shape) that one `probe` passes through, from itself to its end.

        There is a moment for each step; or, if `asynchronous` and not `by_step`, for each neuron
        that changes. Unknown positions are already filled in at the first. The other arguments
        are those of `recall`. `overlaps` and `energy` take the result whole.
        """
        run = self._run("trajectory", probe, known, asynchronous, temperature, generator)
        return run.moments(max_steps, by_step).view(-1, *self.shape)

    @torch.no_grad()
    def compact(
        self, bits: int | None = 8, *, patterns: Values | None = None, trainable: bool = False
    ) -> Self:
        """A copy over a `CompactLayer`, which holds only the kept connections.

        With `bits=None`, or whole weights that fit, it recalls exactly as this memory does. Other
        weights are rounded neuron by neuron, and the result is checked on the stored patterns.

        Args:
            bits: 8, 4, 2 or 1 bits a weight, or None to keep the weights as they are.
            patterns: The patterns to check; by default `self.patterns`.
            trainable: Keep the weights as they are, whatever `bits` is, and as parameters.

        Raises:
            ValueError: If rounding would lose a pattern that this memory stores.
        """
        layer, exact = CompactLayer.from_layer(self.layer, None if trainable else bits, trainable)
        threshold = copy.deepcopy(self.threshold)
        if threshold.learnable and not trainable:
            edges, threshold.learnable = threshold.unsorted_thresholds.detach(), False
            del threshold.unsorted_thresholds
            threshold.register_buffer("unsorted_thresholds", edges)
        small = self._over(layer, threshold)
        held = self.pattern_rows(patterns) if patterns is not None or len(self.patterns) else None
        if held is not None and patterns is not None and self.keys is None:
            small.pattern_indices = self.threshold.stairs.indices(held, "patterns").to(
                self.pattern_indices
            )
            small.fingerprints = None
            small.names = self.names if torch.equal(small.patterns, self.patterns) else None
        if not exact and held is None:
            warnings.warn(
                f"the weights were rounded to {bits} bits unchecked, because this memory does not "
                "know its patterns; pass them as patterns=",
                stacklevel=3,
            )
        elif not exact and held is not None:
            advice = f"use more bits, or train for them with store(..., bits={bits})"
            self._check_rounding(small, held, f"{bits} bits", advice)
        return small

    def energy(self, states: Values) -> Tensor:
        """The energy (*,) of states (*, size): -½ x·Wx - bias·x, plus a term for the thresholds.

        That term is zero for the sign. Asynchronous recall never raises the energy of a symmetric
        layer. Training and `fan_in` make a layer asymmetric, and then it may. The result has a
        gradient only if `states` need one.
        """
        self._check_iterates("energy")
        states = as_tensor(states, "states").to(self.layer.centre.device)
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

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _run(self, method: str, *arguments: Any) -> Run:
        self._check_iterates(method)
        return Run(self.layer, self.threshold, self.shape, self.rounds_probes, *arguments)

    def _hold_pairs(self, keys: Values | None, targets: Tensor, levels: Values | None) -> None:
        if keys is None:
            raise ValueError("targets= needs the keys too, as patterns=")
        device = self.pattern_indices.device
        rows = flatten(as_patterns(keys), self.shape, "patterns").reshape(-1, self.size)
        if targets.ndim == 0 or (len(targets), targets[0].numel()) != (
            len(rows),
            self.layer.out_features,
        ):
            raise ValueError(
                f"targets must have {self.layer.out_features} values for each of the {len(rows)} "
                f"patterns, got shape {tuple(targets.shape)}"
            )
        self.threshold.stairs.indices(targets, "targets")
        self.keys, self.key_targets = rows.to(device, copy=True), targets.to(device, copy=True)
        found = Levels.for_neurons(self.keys) if levels is None else Levels.listed(levels)
        self.key_levels = None if found is None else found.values.to(device)
        self.output_shape = tuple(targets.shape[1:])

    def _over(self, layer: Layer, threshold: MultilevelThreshold) -> Self:
        """A copy of this memory, over another layer and threshold."""
        return copy.deepcopy(self, {id(self.layer): layer, id(self.threshold): threshold})

    @torch.no_grad()
    def _check_rounding(self, rounded: Self, patterns: Tensor, precision: str, advice: str) -> None:
        """Raise if `rounded` loses one of the `patterns` that this memory stores."""
        before, after = (each(patterns).view(len(patterns), -1) for each in (self, rounded))
        # A hetero-associative memory has no fixed points, so all of its answers must stay.
        stored = not self.autoassociative or measures.exact(before, patterns)
        lost = (stored & ~measures.exact(after, before)).nonzero()[:, 0]
        if len(lost):
            raise ValueError(
                f"rounding to {precision} would lose {len(lost)} stored patterns "
                f"({describe(lost)}); {advice}"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weight = next(self.layer.parameters(), None)
        if weight is not None and not weight.is_meta and len(self.patterns):
            dtype = fn(weight.new_empty(0)).dtype
            if dtype.itemsize < weight.dtype.itemsize:
                cast = self._over(copy.deepcopy(self.layer).to(dtype), self.threshold)
                advice = "leave the memory as it is, since autocast does not change what it recalls"
                self._check_rounding(cast, self.pattern_rows(), str(dtype), advice)
        return super()._apply(fn, recurse)

    def _check_iterates(self, method: str) -> None:
        if self.output_shape != self.shape or self.keys is not None:
            raise ValueError(
                f"{method} needs as many outputs as inputs, and no targets=; this memory maps "
                f"{self.size} values to {self.layer.out_features}, so call it for one step"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A whole memory of format 1, as `torch.save(model)` wrote it.
        if "settings" not in state:
            budget, neurons = state.pop("fan_in_budget"), state["_modules"]["layer"].out_features
            state["output_shape"] = (
                state["shape"] if neurons == math.prod(state["shape"]) else (neurons,)
            )
            state.update(names=None, settings={"fan_in": budget} if budget else {})
            state["_buffers"].update(dict.fromkeys(OPTIONAL_BUFFERS))
        super().__setstate__(state)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "pattern_indices" in state:
            for name in OPTIONAL_BUFFERS:
                setattr(self, name, None)
        self._resize_for_load(("pattern_indices", *OPTIONAL_BUFFERS), state, prefix)
        if self.key_targets is not None:
            self.output_shape = tuple(self.key_targets.shape[1:])
        super()._load_from_state_dict(state, prefix, *args)
