"""Pruning a whole network under one budget, while letting connections return."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.sparse.connections import (
    Connections,
    at_sources,
    at_targets,
    symmetrized,
    values_from,
)
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import seeded
from hamtorch.training.network.optimizer import ConnectionAdam
from hamtorch.training.network.selection import strongest_connections

# The first rounds regrow this share of the kept connections, and the last none. It is RigL's.
_REGROWN_SHARE = 0.3
# A neuron that is losing a pattern has its weights count up to this much more, or its regrown
# connections, which start at zero, would go again before they could help.
_FAILING_NEURON_BOOST = 10.0
# The limits are reached at this share of `steps`; the rest only swaps connections.
_PRUNING_SHARE = 0.8
# A round looks for new connections among this many inputs, so its time is linear in the neurons.
_MAX_CANDIDATE_INPUTS = 2048
# A neuron offers this many times its even share of the new connections, as needs are uneven.
_OFFERS_PER_SHARE = 4
# A weight counts for (its input's variance + floor) ** power, with inputs from -1 to 1. That is
# near the input's deviation, but not zero for a constant input, which noise still changes. The two
# values are tuned, not derived.
_VARIANCE_FLOOR = 0.3
_VARIANCE_POWER = 0.4
# A round lasts 1 / `_ROUNDS` of the rewiring, within the bounds below: new weights need some steps
# to grow, and a long run gets more rounds.
_ROUNDS = 12
_MIN_STEPS_PER_ROUND = 8
_MAX_STEPS_PER_ROUND = 25
# The dense gradient is held this many values at a time: 16 MB.
_BLOCK_VALUES = 2**22


class Rewiring(Callback):
    """Prunes the layer that a `RecallRule` trains, and moves connections to where they are needed.

    Each round drops the weakest connections of the whole network, and regrows those absent ones
    whose gradient is largest, as RigL does. The limits tighten fast at first and slowly at the
    end. The rule's `seed` fixes the inputs among which a large network looks for new ones.

    Args:
        connections: The most that a network ends with; by default, as many as it starts with.
        fan_in: The most inputs that a neuron ends with.
        fan_out: The most neurons that an input ends up feeding.
        allowed: Boolean (out, in). Other connections go at the first step, and never return.
        steps: The training step at which the wiring is final; by default 75% of the rule's.
        every: The steps between two rounds; by default 25, or fewer in a short run.

    Example:
        >>> import lightning
        >>> import torch
        >>> import hamtorch as ham
        >>> from hamtorch import training
        >>> patterns = ham.random_patterns(2, 16, generator=torch.Generator().manual_seed(0))
        >>> layer = ham.HebbianLayer.from_patterns(patterns, bias=True)
        >>> module = training.MemoryModule(layer, rule=training.RecallRule(steps=8))
        >>> callbacks = [training.Rewiring(64)]
        >>> trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, barebones=True)
        >>> trainer.fit(module, training.PatternData(patterns, batches=8))
        >>> layer.connections
        64
    """

    def __init__(
        self,
        connections: int | None = None,
        *,
        fan_in: int | None = None,
        fan_out: int | None = None,
        allowed: Values | None = None,
        steps: int | None = None,
        every: int | None = None,
    ) -> None:
        limits = {"connections": connections, "fan_in": fan_in, "fan_out": fan_out}
        self.limits = {
            name: check_integer(name, limit, 1)
            for name, limit in limits.items()
            if limit is not None
        }
        self.allowed = None if allowed is None else as_tensor(allowed, "allowed").bool()
        self.steps = None if steps is None else check_integer("steps", steps, 1)
        self.every = None if every is None else check_integer("every", every, 1)
        # The layer's connections, fan-in and fan-out at the first step, from which the limits fall.
        # Pickles hold it under this name.
        self._first: dict[str, int] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._first

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, WeightAveraging) for callback in callbacks):
            raise ValueError(
                "Rewiring cannot run beside weight averaging, whose copy would keep connections "
                "that have since moved; average in a second fit, without Rewiring"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        adam = _adam_of(trainer)
        if self.allowed is not None:
            if self.allowed.shape != adam.shape[1:]:
                raise ValueError(
                    f"allowed must have shape {adam.shape[1:]}, got {tuple(self.allowed.shape)}"
                )
            self.allowed = self.allowed.to(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        adam, step, last = _adam_of(trainer), trainer.global_step, self._last_step(pl_module)
        if step == 1:
            self._first = _extent(adam.connections(), adam.shape[0])
        round_steps = min(_MAX_STEPS_PER_ROUND, max(_MIN_STEPS_PER_ROUND, last // _ROUNDS))
        every = self.every or round_steps
        if step in (1, last) or (step < last and step % every == 0):
            self._rewire(adam, step / last, step, pl_module.rule.seed)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        # A run shorter than `steps` must still end within its budget.
        if 0 < trainer.global_step < self._last_step(pl_module):
            self._rewire(_adam_of(trainer), 1, trainer.global_step, pl_module.rule.seed)

    def _last_step(self, pl_module: Any) -> int:
        return self.steps or max(1, pl_module.rule.steps * 3 // 4)

    @torch.no_grad()
    def _rewire(self, adam: ConnectionAdam, progress: float, step: int, seed: int) -> None:
        networks = adam.shape[0]
        old, weights, fields = adam.read()
        permitted = old._replace(weights=weights).select(self._is_permitted(old, adam))
        keep = strongest_connections(
            permitted,
            _strength(permitted, adam),
            networks=networks,
            symmetric=adam.symmetric,
            **self._limits_at(progress),
        )
        new = permitted.select(keep)

        regrown = int(_REGROWN_SHARE * (1 - progress) * len(new.sources) / networks)
        if regrown and step > 1:
            chosen = self._steepest_absent(adam, new, regrown, seeded(seed, "candidates", step))
            new = new.added(chosen.targets(), chosen.sources)
            if adam.symmetric:
                new = new.added(chosen.sources, chosen.targets())
        # A connection that returns in the round that dropped it keeps its weight.
        adam.rewire(new, values_from(new, old, weights), fields)

    def _limits_at(self, progress: float) -> dict[str, int]:
        """Each limit, falling from its initial value on a cubic schedule in its logarithm."""
        remaining = max(0, 1 - progress / _PRUNING_SHARE) ** 3
        final = {"connections": self._first["connections"]} | self.limits
        return {
            name: round(limit * max(1, self._first[name] / limit) ** remaining)
            for name, limit in final.items()
        }

    def _is_permitted(self, connections: Connections, adam: ConnectionAdam) -> Tensor:
        _, outputs, size = adam.shape
        neurons, sources = connections.targets() % outputs, connections.sources % size
        permitted = torch.ones_like(neurons, dtype=torch.bool)
        if adam.layer.autoassociative:
            permitted &= neurons != sources
        if self.allowed is not None:
            permitted &= self.allowed[neurons, sources]
            if adam.symmetric:
                permitted &= self.allowed[sources, neurons]
        return permitted

    def _steepest_absent(
        self, adam: ConnectionAdam, kept: Connections, count: int, generator: torch.Generator
    ) -> Connections:
        """About `count` connections a network, not in `kept`, whose gradients are largest."""
        targets, sources, gradients = self._offers(adam, count, generator)
        empty = kept.select(torch.zeros_like(kept.sources, dtype=torch.bool))
        offered = empty.added(targets, sources, gradients)
        is_absent = kept.find(offered.targets(), offered.sources) < 0
        offered = offered.select(is_absent & self._is_permitted(offered, adam))
        # Each connection of a symmetric network brings its mirror.
        budget = count // 2 if adam.symmetric else count
        return offered.select(
            strongest_connections(
                offered, offered.weights, networks=adam.shape[0], connections=budget
            )
        )

    def _offers(
        self, adam: ConnectionAdam, count: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The targets, sources and magnitudes of each neuron's largest dense gradients."""
        assert adam.gradients is not None
        networks, outputs, size = adam.shape
        device = adam.units.centre.device
        columns = torch.randperm(size, generator=generator, device=generator.device)
        columns = columns[:_MAX_CANDIDATE_INPUTS].to(device)
        inputs = _by_network(adam.gradients.inputs, networks)[:, columns].flatten(2)
        inputs = inputs - adam.units.centre.view(networks, size, 1)[:, columns]
        field_gradients = _by_network(adam.gradients.fields, networks)

        per_neuron = min(len(columns), _OFFERS_PER_SHARE * count // outputs + 1)
        block_size = max(1, _BLOCK_VALUES // (networks * len(columns)))
        network = torch.arange(networks, device=device).view(-1, 1, 1)
        targets, sources, magnitudes = [], [], []
        for neurons in torch.arange(outputs, device=device).split(block_size):
            gradient = (field_gradients[:, neurons].flatten(2) @ inputs.mT).abs_()
            if self.allowed is not None:
                gradient *= self.allowed[neurons][:, columns]
            best = gradient.topk(per_neuron, sorted=False)
            rows = network * outputs + neurons.unsqueeze(1)
            targets.append(rows.expand_as(best.indices).flatten())
            sources.append((network * size + columns[best.indices]).flatten())
            magnitudes.append(best.values.flatten())
        return torch.cat(targets), torch.cat(sources), torch.cat(magnitudes)


def _adam_of(trainer: Trainer) -> ConnectionAdam:
    adam = trainer.optimizers[0]
    if not isinstance(adam, ConnectionAdam):
        raise ValueError("Rewiring needs MemoryModule(..., rule=RecallRule(...))")
    return adam


def _strength(connections: Connections, adam: ConnectionAdam) -> Tensor:
    """How much each connection would be missed."""
    # Dropping a weight costs less where its input seldom varies, as the bias takes over.
    spread = (at_sources(connections, adam.units.variance) + _VARIANCE_FLOOR) ** _VARIANCE_POWER
    strength = connections.weights.abs() * spread
    if adam.gradients is not None:
        strength *= 1 + _FAILING_NEURON_BOOST * at_targets(
            connections, adam.gradients.neuron_errors
        )
    return symmetrized(connections, strength) if adam.symmetric else strength


def _by_network(steps: list[Tensor], networks: int) -> Tensor:
    """Each step's tiles (tiles, networks × size, lanes) as (networks, size, all tiles, lanes)."""
    return torch.cat(steps).unflatten(1, (networks, -1)).permute(1, 2, 0, 3)


def _extent(connections: Connections, networks: int) -> dict[str, int]:
    """The most connections of any one network, neuron and input."""
    return {
        "connections": int(connections.counts.view(networks, -1).sum(1).max()),
        "fan_in": int(connections.counts.max()),
        "fan_out": int(connections.sources.bincount(minlength=1).max()),
    }
