"""Scoring a layer's connections by autograd, under any loss and optimiser."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hamtorch.models.names import optimizers_of
from hamtorch.models.replicas import Replicas
from hamtorch.models.scorer import Scorer
from hamtorch.nn.layer import Layer
from hamtorch.nn.module import input_of
from hamtorch.nn.optimizer_state import WeightState, second_moments
from hamtorch.sparse.connections import Connections, at_targets, values_from
from hamtorch.sparse.sampling import random_entries
from hamtorch.sparse.wiring import Wiring

# The connections that are tried, for each one that the layer has.
_CANDIDATES_PER_CONNECTION = 4


class GradientScorer(Scorer):
    """Scores present connections by their weights, and candidates by their gradients.

    Where the optimiser keeps second moments, a strength is |weight| × √(the usual size of its
    gradient), so that a large weight into a silent neuron does not hold its place.

    In the step before a round, the layer's output gains the field of random candidates whose
    weights are zero. That changes no value, and backward passes then sum input × error for each
    candidate, over all the batches of the step, in memory that follows their number.
    """

    def __init__(
        self,
        layer: Layer,
        wiring: Wiring,
        optimizers: Sequence[Optimizer],
        replicas: Replicas,
    ) -> None:
        super().__init__(layer, wiring)
        if wiring.symmetric:
            raise ValueError("a symmetric wiring needs store, or RecallRule(symmetric=True)")
        if layer.networks is not None:
            raise ValueError("an ensemble can be rewired only under RecallRule")
        # This refuses an optimiser whose state cannot follow.
        WeightState(layer.weight_storage()[0], optimizers)
        self._optimizers = optimizers
        self._replicas = replicas
        self._probe = _Probe(replicas)
        self._remove_probe: Any = None
        self._attach_probe()

    @property
    def has_gradients(self) -> bool:
        candidates = self._probe.candidates
        return candidates is not None and candidates.weights.grad is not None

    def connections(self) -> Connections:
        return self.layer.feature_connections()

    def strength(self, connections: Connections) -> Tensor:
        present, scale = self.connections(), at_targets(connections, connections.scale)
        squares = torch.zeros_like(present.weights, dtype=torch.float32)
        for moment, entries in self._second_moments()[:1]:
            squares += moment[entries]
        # An optimiser's state may be held by one process alone.
        squares = self._replicas.sum_(squares)
        magnitudes = connections.weights.abs() * scale
        if not squares.any():
            return magnitudes
        return magnitudes * (values_from(connections, present, squares).sqrt() / scale).sqrt()

    def replacements(self, count: int, generator: torch.Generator) -> Connections:
        drawn = self._drawn(count, generator)
        order = torch.randperm(len(drawn.sources), generator=generator, device=generator.device)
        return drawn._replace(weights=order.to(drawn.weights))

    def prepare(self, connections: int, generator: torch.Generator) -> None:
        candidates = self._drawn(connections, generator)
        candidates.weights.requires_grad_()
        self._probe.candidates = candidates
        self._attach_probe()

    def candidates(self, wanted: int, generator: torch.Generator) -> Connections:
        candidates = self._probe.candidates
        assert candidates is not None
        weights = candidates.weights
        gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
        gradient = self._replicas.sum_(gradient)
        sizes = gradient.abs().masked_fill_(self.wiring.opposes(candidates, -gradient), 0)
        # Against the neuron's others, or the few neurons with the largest errors would take all.
        typical = candidates.row_sums(sizes) / candidates.counts
        uses = sizes / at_targets(candidates, typical)
        # Neither a silent neuron nor a step that overflowed, as a scaled one may, says anything.
        return candidates._replace(weights=uses.nan_to_num_(0))

    def rewire(self, connections: Connections) -> None:
        self._probe.candidates = None
        self.layer.rewire(connections, optimizers_of(self.layer, self._optimizers))
        # From a second moment of zero, Adam's first steps would be several times too long.
        for moment, entries in self._second_moments():
            values = moment[entries].float()
            known = connections.row_sums(values.sign()).clamp_min(1)
            means = at_targets(connections, connections.row_sums(values) / known)
            moment[entries] = values.where(values > 0, means).to(moment.dtype)

    def close(self) -> None:
        self._remove_probe()

    def _drawn(self, connections: int, generator: torch.Generator) -> Connections:
        """Random candidates of zero weight, for a layer of so many `connections`."""
        device, shape = self.layer.centre.device, (self.layer.out_features, len(self.layer.centre))
        is_trained = self.layer.weight_storage()[0].requires_grad
        count = _CANDIDATES_PER_CONNECTION * connections if is_trained else 0
        if self.allowed is not None:
            # As many should remain once the forbidden ones are gone.
            count = count * self.allowed.numel() // max(1, int(self.allowed.count_nonzero()))
        counts, sources = random_entries(shape, count, generator)
        ones = torch.ones_like(counts, dtype=torch.float32)
        zeros = ones.new_zeros(len(sources))
        drawn = Connections(counts, sources, zeros, ones, 0 * ones).to(device)
        return drawn if self.allowed is None else self.permitted(drawn)

    def _second_moments(self) -> list[tuple[Tensor, Tensor | slice]]:
        """Each that the optimisers hold, flat, with the index of the connections' entries in it."""
        weight, entries = self._weight_entries()
        return [(moment.view(-1), entries) for moment in second_moments(weight, self._optimizers)]

    def _attach_probe(self) -> None:
        """It stays between rounds, as compiled code would not notice it come and go."""
        if self._remove_probe is None or not self._remove_probe.alive:
            hook = self.layer.register_forward_hook(self._probe, with_kwargs=True, prepend=True)
            self._remove_probe = weakref.finalize(self, hook.remove)


class _Probe:
    """The forward hook that adds the candidates' field. In a copy of the model it is idle."""

    def __init__(self, replicas: Replicas | None = None) -> None:
        self.candidates: Connections | None = None
        self._replicas = replicas

    def __call__(self, layer: Any, args: tuple, kwargs: dict, output: Tensor) -> Tensor | None:
        if self._replicas is None or not torch.is_grad_enabled():
            return None
        self._replicas.notice_wrapper()
        if self.candidates is None:
            return None
        field = layer._field_of(self.candidates, input_of(args, kwargs).detach(), *args[1:])
        return output + field.to(output.dtype)

    def __reduce__(self) -> tuple:
        return _Probe, ()
