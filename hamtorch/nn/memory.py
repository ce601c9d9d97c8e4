"""A layer and a threshold, joined into a memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.dynamics import Recall, settle
from hamtorch.maths.patterns import (
    Values,
    as_patterns,
    as_tensor,
    balanced,
    centre_and_unit,
    level_indices,
    levels_of,
)
from hamtorch.maths.precision import field_dtype, holding_dtype, survives
from hamtorch.maths.seeds import drawing_device
from hamtorch.maths.staircase import level_cost, matched_thresholds, staircase
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.loading import make_room
from hamtorch.nn.masked import MaskedLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.support.checks import check_whole


class AssociativeMemory(nn.Module):
    """Recalls whole patterns from damaged probes. One step is `threshold(layer(probes))`.

    Args:
        layer: The connections.
        threshold: The neurons; the sign by default.
        shape: The shape of one pattern, such as (28, 28). Flat probes always work too.
        patterns: The patterns that the memory is meant to hold, (count, *shape). Recall never
            reads them. They let `compact` check its rounding and `store` add to the memory.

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
        layer: MaskedLayer,
        threshold: MultilevelThreshold | None = None,
        *,
        shape: Sequence[int] | None = None,
        patterns: Values | None = None,
    ) -> None:
        super().__init__()
        if layer.networks is not None:
            raise ValueError("a memory takes one network; pick one with layer.select(index)")
        device = layer.centre.device
        self.layer = layer
        self.threshold = MultilevelThreshold(device=device) if threshold is None else threshold
        self.shape = (layer.in_features,) if shape is None else tuple(shape)
        if math.prod(self.shape) != layer.in_features:
            raise ValueError(f"shape {self.shape} does not have the layer's {self.size} positions")
        indices = torch.empty(0, self.size, dtype=torch.uint8, device=device)
        if patterns is not None:
            flat = self._flatten(as_patterns(patterns).to(device), "patterns").reshape(
                -1, self.size
            )
            indices = level_indices(flat, self.threshold.levels, "patterns")
            indices = indices.to(torch.uint8 if len(self.threshold.levels) <= 256 else torch.int32)
        self.register_buffer("pattern_indices", indices)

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
        levels = levels_of(patterns, levels)
        middle, unit = centre_and_unit(levels)
        states, steps = balanced(patterns.flatten(1), levels)
        layer = HebbianLayer.from_patterns(
            states.to(holding_dtype(states, patterns.dtype)),
            prior=prior,
            min_weight=min_weight,
            fan_in=fan_in,
            density=density,
            bias=bias or middle != 0,
        )
        with torch.no_grad():
            thresholds = unit * matched_thresholds(layer(states), states, steps)
            if layer.bias is not None:
                # With x = middle + unit × s, this bias makes the field of x unit times that of s.
                offset = unit * layer.bias.to(steps) - middle * layer.weight.to(steps).sum(-1)
                weight = layer.weight.to(holding_dtype(offset, layer.weight.dtype))
                centre = middle + unit * layer.centre
                layer = HebbianLayer.from_weight(
                    weight, mask=layer.mask, bias=offset, centre=centre
                )
        thresholds = thresholds.to(holding_dtype(thresholds, layer.weight.dtype))
        threshold = MultilevelThreshold(levels, thresholds)
        return cls(layer, threshold, shape=patterns.shape[1:], patterns=patterns)

    @property
    def size(self) -> int:
        """The number of positions in a pattern."""
        return self.layer.in_features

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
        flat = self._flatten(probes, "probes").to(field_dtype(probes.device))
        poison = 0 * flat.detach().sum(-1, keepdim=True)
        output = self.threshold(self.layer(flat) + poison).to(self._output_dtype(probes))
        return output.reshape(probes.shape) if self.layer.out_features == self.size else output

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
                stay clamped; the probes' values elsewhere are ignored.
            asynchronous: Update one neuron at a time. A step is then one pass over the neurons.
            generator: Shuffles the order of that pass, which is otherwise by index.

        Returns:
            The `state` of each probe, its `steps`, and whether it `converged`.
        """
        self._check_square("recall")
        check_whole("max_steps", max_steps, 1)
        probes = as_tensor(probes, "probes").to(self.layer.centre.device)
        flat = self._flatten(probes, "probes")
        clamped = None if known is None else self._known_mask(known, flat)
        levels = self.threshold.levels
        checked = flat if clamped is None else torch.where(clamped, flat, levels[0])
        start = levels[level_indices(checked, levels, "probes")].to(field_dtype(flat.device))
        if clamped is not None:
            neutral = self.layer.centre if self.layer.order == 1 else 0
            start = torch.where(clamped, start, neutral)
            clamped = clamped.reshape(-1, self.size)

        update = self._update(clamped, self._turns(asynchronous, generator))
        state, steps, converged = settle(update, start.reshape(-1, self.size), max_steps)
        dtype = probes.dtype if survives(levels, probes.dtype) else self._output_dtype(probes)
        batch = flat.shape[:-1]
        return Recall(
            state.to(dtype).reshape(probes.shape), steps.view(batch), converged.view(batch)
        )

    def energy(self, states: Values) -> Tensor:
        """The energy (*,) of states (*, size): -½ x·Wx - bias·x, plus a term for the thresholds.

        That term is zero for the sign. Asynchronous recall never raises the energy of a symmetric
        layer. Training and `fan_in` make a layer asymmetric, and then it may.
        """
        self._check_square("energy")
        states = as_tensor(states, "states")
        flat = self._flatten(states, "states").to(field_dtype(states.device))
        bias = 0 if self.layer.bias is None else self.layer.bias
        drive = (self.layer(flat) - bias) / (self.layer.order + 1) + bias
        cost = level_cost(flat, self.threshold.levels.to(flat), self.threshold.thresholds.to(flat))
        dtype = torch.promote_types(states.dtype, self.layer.centre.dtype)
        return (cost - flat * drive).sum(-1).to(dtype)

    def extra_repr(self) -> str:
        return f"shape={self.shape}"

    def _update(
        self, clamped: Tensor | None, turns: list[slice]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """One step of recall, in which each slice of neurons takes its turn."""
        field = self.layer.field_function()
        levels, thresholds = self.threshold.levels, self.threshold.thresholds

        def update(state: Tensor, probes: Tensor) -> Tensor:
            state = state.clone()
            for neurons in turns:
                output = staircase(field(state, neurons), levels, thresholds)
                if clamped is not None:
                    output = torch.where(clamped[probes, neurons], state[:, neurons], output)
                state[:, neurons] = output
            return state

        return update

    def _turns(self, asynchronous: bool, generator: torch.Generator | None) -> list[slice]:
        if not asynchronous:
            return [slice(None)]
        order: Sequence[int] = range(self.size)
        if generator is not None:
            device = drawing_device(generator)
            order = torch.randperm(self.size, generator=generator, device=device).tolist()
        return [slice(neuron, neuron + 1) for neuron in order]

    def _flatten(self, states: Tensor, name: str) -> Tensor:
        if tuple(states.shape[-len(self.shape) :]) == self.shape:
            return states.flatten(-len(self.shape))
        if states.ndim > 0 and states.shape[-1] == self.size:
            return states
        shapes = dict.fromkeys([", ".join(map(str, self.shape)), str(self.size)])
        expected = " or ".join(f"(*, {shape})" for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, got {tuple(states.shape)}")

    def _known_mask(self, known: Values, flat_probes: Tensor) -> Tensor:
        mask = as_tensor(known, "known").to(flat_probes.device)
        if mask.dtype != torch.bool:
            raise ValueError(f"known must be boolean, got {mask.dtype}")
        try:
            return self._flatten(mask, "known").expand_as(flat_probes)
        except RuntimeError:
            raise ValueError(
                f"known must be shaped as the probes or one pattern, got {tuple(mask.shape)}"
            ) from None

    def _output_dtype(self, probes: Tensor) -> torch.dtype:
        return torch.promote_types(probes.dtype, self.threshold.levels.dtype)

    def _check_square(self, method: str) -> None:
        if self.layer.out_features != self.size:
            raise ValueError(
                f"{method} needs as many outputs as inputs, got {self.layer.out_features} and "
                f"{self.size}; call a hetero-associative memory directly, for one step"
            )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        make_room(self, "pattern_indices", state, prefix, self.pattern_indices.device)
        super()._load_from_state_dict(state, prefix, *args)
