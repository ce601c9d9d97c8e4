"""A layer and a threshold, joined into a memory."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hamtorch.maths import measures
from hamtorch.maths.dynamics import Recall
from hamtorch.maths.staircase import level_cost, matched
from hamtorch.nn import recalling
from hamtorch.nn.base import Memory
from hamtorch.nn.compact import CompactLayer, connections_of
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.loading import make_room
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.probes import Probes, flatten
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_patterns, as_tensor
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.support.checks import check_whole
from hamtorch.support.tables import describe


class AssociativeMemory(Memory):
    """Recalls whole patterns from damaged probes. One step is `threshold(layer(probes))`.

    Args:
        layer: The connections.
        threshold: The neurons; the sign by default.
        shape: The shape of one pattern, such as (28, 28). Flat probes always work too.
        patterns: The patterns that the memory is meant to hold, (count, *shape). Recall never
            reads them. They let `compact` check its rounding and `store` add to the memory.

    Attributes:
        fan_in_budget: The `fan_in` that `store` was given, which a warm start keeps; or None.

    Shape:
        Input and output: (*, size) or (*, *shape).

    Example:
        >>> patterns = [[1, 1, 1, 1, 0, 0, 0, 0], [1, 1, 0, 0, 1, 1, 0, 0]]
        >>> memory = AssociativeMemory.from_patterns(patterns)
        >>> memory.recall([0, 1, 1, 1, 0, 0, 0, 0]).state.tolist()
        [1, 1, 1, 1, 0, 0, 0, 0]
    """

    pattern_indices: Tensor

    def __init__(
        self,
        layer: MaskedLayer | CompactLayer,
        threshold: MultilevelThreshold | None = None,
        *,
        shape: Sequence[int] | None = None,
        patterns: Values | None = None,
    ) -> None:
        super().__init__((layer.in_features,) if shape is None else shape)
        if not isinstance(layer, MaskedLayer | CompactLayer):
            raise ValueError(f"layer must be one of hamtorch's layers, got {type(layer).__name__}")
        if layer.networks is not None:
            raise ValueError("a memory takes one network; pick one with layer.select(index)")
        device = layer.centre.device
        self.layer = layer
        self.threshold = MultilevelThreshold(device=device) if threshold is None else threshold
        if math.prod(self.shape) != layer.in_features:
            raise ValueError(f"shape {self.shape} does not have the layer's {self.size} positions")
        dtype = torch.uint8 if len(self.threshold.levels) <= 256 else torch.int32
        self.register_buffer(
            "pattern_indices", torch.empty(0, self.size, dtype=dtype, device=device)
        )
        if patterns is not None:
            indices = self.threshold.stairs.indices(self.pattern_rows(patterns), "patterns")
            self.pattern_indices = indices.to(dtype)

    @classmethod
    def from_patterns(
        cls,
        patterns: Values,
        *,
        levels: Values | None = None,
        prior: str = "hebb",
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        bias: bool = False,
    ) -> Self:
        """Build an untrained memory whose thresholds match the size of the prior's fields.

        Levels that are not balanced about zero, such as 0 and 1, are centred through a bias.

        Args:
            patterns: Shape (count, ...).
            levels: The values that a position can take; by default, those found in `patterns`.
            prior: "hebb", "covariance", "storkey" or "projection".
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            bias: Whether to add a bias even where none is needed.
        """
        patterns = as_patterns(patterns)
        found = Levels.of(patterns, levels)
        states = found.balance(patterns.flatten(1))
        layer = HebbianLayer.from_patterns(
            states.to(holding_dtype(states, patterns.dtype)),
            prior=prior,
            min_weight=min_weight,
            fan_in=fan_in,
            density=density,
            bias=bias or found.middle != 0,
        )
        with torch.no_grad():
            edges = matched(found.balanced(), layer(states), states).thresholds
            sums = layer.weight.to(states).sum(-1)
            own_bias = 0 * sums if layer.bias is None else layer.bias.to(states)
            stairs, offset, centre = found.unbalance(edges, own_bias, sums, layer.centre)
        if layer.bias is not None:
            weight = layer.weight.to(holding_dtype(offset, layer.weight.dtype))
            layer = HebbianLayer.from_weight(weight, mask=layer.mask, bias=offset, centre=centre)
        edges = stairs.thresholds.to(holding_dtype(stairs.thresholds, layer.weight.dtype))
        threshold = MultilevelThreshold(found.values, edges)
        return cls(layer, threshold, shape=patterns.shape[1:], patterns=patterns)

    @property
    def levels(self) -> Levels:
        """The values that a position can take."""
        return self.threshold.stairs

    @property
    def connections(self) -> int:
        """The number of connections kept."""
        return self.layer.connections

    @property
    def patterns(self) -> Tensor:
        """The patterns that the memory is meant to hold, (count, *shape); none if not known."""
        return self.threshold.levels[self.pattern_indices.long()].reshape(-1, *self.shape)

    def forward(self, probes: Tensor) -> Tensor:
        """One differentiable, synchronous step.

        Probes may take any finite values. One with a NaN or an infinity comes back as all NaN.
        The output is floating-point, even for integer probes.
        """
        probes = as_tensor(probes, "probes")
        flat, neurons = flatten(probes, self.shape, "probes"), self.layer.out_features
        shape = probes.shape if neurons == self.size else (*flat.shape[:-1], neurons)
        dtype = torch.promote_types(probes.dtype, self.threshold.levels.dtype)
        network = recalling.byte_network_for(self.layer, self.threshold, flat)
        output = None if network is None else network.forward(flat.reshape(-1, self.size), dtype)
        if output is None:
            flat = flat.to(field_dtype(probes.device))
            poison = 0 * flat.detach().sum(-1, keepdim=True)
            output = self.threshold(self.layer(flat) + poison).to(dtype)
        return output.reshape(shape)

    @torch.no_grad()
    def recall(
        self,
        probes: Values,
        max_steps: int = 50,
        known: Values | None = None,
        *,
        asynchronous: bool = False,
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
            generator: Shuffles the order of that pass, which is otherwise by index.

        Returns:
            The `state` of each probe, its `steps`, and whether it `converged`.
        """
        self._check_square("recall")
        check_whole("max_steps", max_steps, 1)
        given = Probes(probes, known, self.shape, self.threshold.stairs)
        if asynchronous:
            end = recalling.neuron_by_neuron(
                self.layer, self.threshold, given, max_steps, generator
            )
        else:
            end = recalling.all_at_once(self.layer, self.threshold, given, max_steps)
        return Recall(
            given.restore(end.state), end.steps.view(given.batch), end.converged.view(given.batch)
        )

    @torch.no_grad()
    def compact(self, bits: int | None = 8, *, patterns: Values | None = None) -> Self:
        """A copy over a frozen `CompactLayer`, which holds only the kept connections.

        With `bits=None`, or whole weights that fit, it recalls exactly as this memory does. Other
        weights are rounded neuron by neuron, and the result is checked on the stored patterns.

        Args:
            bits: 8, 4, 2 or 1 bits a weight, or None to keep the weights as they are.
            patterns: The patterns to check; by default `self.patterns`.

        Raises:
            ValueError: If rounding would lose a pattern that this memory stores.
        """
        listed, exact = connections_of(self.layer), True
        if bits is None:
            listed = listed._replace(
                weights=listed.weights.to(holding_dtype(listed.weights, listed.weights.dtype))
            )
        else:
            listed, exact = listed.rounded(bits, self.layer.centre)
        knows_patterns = patterns is not None or len(self.pattern_indices)
        held = self.pattern_rows(patterns) if knows_patterns else None
        threshold = MultilevelThreshold(
            self.threshold.levels, self.threshold.thresholds, scale=self.threshold.scale
        )
        layer = CompactLayer.from_connections(listed, self.layer.centre, bits)
        small = type(self)(layer, threshold, shape=self.shape, patterns=held)
        small.settings = dict(self.settings)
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
        layer. Training and `fan_in` make a layer asymmetric, and then it may.
        """
        self._check_square("energy")
        states = as_tensor(states, "states")
        flat = flatten(states, self.shape, "states").to(field_dtype(states.device))
        bias = 0 if self.layer.bias is None else self.layer.bias
        drive = (self.layer(flat) - bias) / (self.layer.order + 1) + bias
        cost = level_cost(flat, self.threshold.stairs.to(flat))
        dtype = torch.promote_types(states.dtype, self.layer.centre.dtype)
        return (cost - flat * drive).sum(-1).to(dtype)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    @torch.no_grad()
    def _check_rounding(self, rounded: Self, patterns: Tensor, precision: str, advice: str) -> None:
        """Raise if `rounded` loses one of the `patterns` that this memory stores."""
        before = self(patterns)
        # A hetero-associative memory has no fixed points, so all of its answers must stay.
        stored = not _is_autoassociative(self.layer) or measures.exact(before, patterns)
        lost = (stored & ~measures.exact(rounded(patterns), before)).nonzero()[:, 0]
        if len(lost):
            raise ValueError(
                f"rounding to {precision} would lose {len(lost)} stored patterns "
                f"({describe(lost)}); {advice}"
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        centre = self.layer.centre
        dtype = fn(centre.new_empty(0)).dtype
        narrows = isinstance(self.layer, MaskedLayer) and dtype.itemsize < centre.dtype.itemsize
        if narrows and len(self.pattern_indices) and not centre.is_meta:
            cast = type(self)(copy.deepcopy(self.layer).to(dtype), self.threshold)
            advice = "leave the memory as it is, since autocast does not change what it recalls"
            self._check_rounding(cast, self.patterns.flatten(1), str(dtype), advice)
        return super()._apply(fn, recurse)

    def _check_square(self, method: str) -> None:
        if self.layer.out_features != self.size:
            raise ValueError(
                f"{method} needs as many outputs as inputs, got {self.layer.out_features} and "
                f"{self.size}; call a hetero-associative memory directly, for one step"
            )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        make_room(self, "pattern_indices", state, prefix, self.pattern_indices.device)
        super()._load_from_state_dict(state, prefix, *args)


def _is_autoassociative(layer: MaskedLayer | CompactLayer) -> bool:
    """Whether `layer` is square and, if of the first order, hides each neuron's own input."""
    if layer.in_features != layer.out_features:
        return False
    if isinstance(layer, MaskedLayer):
        return layer.order == 2 or layer.possible_inputs < layer.in_features
    listed = layer.connection_list()
    return not (listed.sources == listed.targets()).any()
