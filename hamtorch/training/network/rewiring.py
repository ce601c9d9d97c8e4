"""Pruning a whole network under one budget, while letting connections return."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor

from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.support.checks import check_integer
from hamtorch.support.seeds import seeded
from hamtorch.training.network.links import Links
from hamtorch.training.network.optimizer import ConnectionAdam
from hamtorch.training.network.selection import strongest_links

# At first, connections on trial add this share to those kept.
_ON_TRIAL = 0.3
# The weights of a neuron that is losing a pattern count this much more, to keep those on trial.
_SHELTER = 10.0
# The limits are reached at this share of `steps`; the rest only swaps connections.
_PRUNING_SHARE = 0.8
# A round of a larger network looks for new connections among this many of its inputs.
_MOST_CANDIDATES = 2048
_BLOCK_VALUES = 2**22


class Rewiring(Callback):
    """Prunes the layer that a `RecallRule` trains, and moves connections to where they are needed.

    Each round drops the weakest connections of the whole network, and puts on trial those absent
    ones whose gradient is largest. The limits tighten fast at first and slowly at the end.

    Args:
        connections: The most that a network ends with; by default, as many as it starts with.
        fan_in: The most inputs that a neuron ends with.
        fan_out: The most neurons that an input ends up feeding.
        allowed: Boolean (out, in). Other connections go at the first step, and never return.
        steps: The training step at which the wiring is final; by default 75% of the rule's.
        every: The steps between two rounds; by default 25, or fewer in a short run.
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
        given = {"connections": connections, "fan_in": fan_in, "fan_out": fan_out}
        self.limits = {
            name: check_integer(name, limit, 1)
            for name, limit in given.items()
            if limit is not None
        }
        self.allowed = None if allowed is None else as_tensor(allowed, "allowed").bool()
        self.steps = None if steps is None else check_integer("steps", steps, 1)
        self.every = None if every is None else check_integer("every", every, 1)
        self._first: dict[str, int] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._first

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if any(isinstance(each, WeightAveraging) for each in trainer.callbacks):  # type: ignore[attr-defined]
            raise ValueError(
                "Rewiring cannot run beside weight averaging, whose copy would keep connections "
                "that have since moved; average in a second fit, without Rewiring"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        adam = trainer.optimizers[0]
        if not isinstance(adam, ConnectionAdam):
            raise ValueError("Rewiring needs MemoryModule(..., rule=RecallRule(...))")
        if self.allowed is not None:
            if self.allowed.shape != adam.shape[1:]:
                raise ValueError(
                    f"allowed must have shape {adam.shape[1:]}, got {tuple(self.allowed.shape)}"
                )
            self.allowed = self.allowed.to(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, last = trainer.global_step, self._last_step(pl_module)
        if step == 1:
            self._first = _extent(_adam(trainer).links())
        every = self.every or min(25, max(8, last // 12))
        if step in (1, last) or (step < last and step % every == 0):
            self._rewire(_adam(trainer), step / last, step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run shorter than `steps` must still end within its budget.
        if 0 < trainer.global_step < self._last_step(pl_module):
            self._rewire(_adam(trainer), 1, trainer.global_step)

    def _last_step(self, pl_module: Any) -> int:
        return self.steps or max(1, pl_module.rule.steps * 3 // 4)

    @torch.no_grad()
    def _rewire(self, adam: ConnectionAdam, progress: float, step: int) -> None:
        old, weights, fields = adam.read()
        links = Links(old.keys[self._permitted(old, adam)], old.shape)
        # Dropping a weight costs less where its input seldom varies, as the bias takes over.
        swing = (links.of_columns(adam.frame.variance) + 0.3) ** 0.4
        strength = links.carried(old.keys, weights).abs() * swing
        if adam.latest is not None:
            strength *= 1 + _SHELTER * links.of_rows(adam.latest.unsettled)
        remaining = max(0, 1 - progress / _PRUNING_SHARE) ** 3
        limits = {
            name: round(limit * max(1, self._first[name] / limit) ** remaining)
            for name, limit in ({"connections": self._first["connections"]} | self.limits).items()
        }
        if adam.symmetric:
            strength = links.tied(strength)
        keys = links.keys[strongest_links(links, strength, **limits, symmetric=adam.symmetric)]
        wanted = int(_ON_TRIAL * (1 - progress) * len(keys) / links.shape[0])
        if wanted and step > 1:
            keys = torch.cat([keys, self._promising(adam, keys, wanted, step)]).unique()
        kept = Links(keys, old.shape)
        returning = kept.carried(old.keys, weights)
        adam.replace(kept, returning, fields)

    def _permitted(self, links: Links, adam: ConnectionAdam) -> Tensor:
        neurons = links.rows % links.shape[1]
        permitted = (neurons != links.sources) | (not adam.layer.autoassociative)
        if self.allowed is not None:
            permitted &= self.allowed[neurons, links.sources]
            if adam.symmetric:
                permitted &= self.allowed[links.sources, neurons]
        return permitted

    def _promising(self, adam: ConnectionAdam, kept: Tensor, wanted: int, step: int) -> Tensor:
        """The keys of about `wanted` absent connections a network, with the largest gradients."""
        networks, outputs, size = adam.shape
        assert adam.latest is not None
        generator = seeded(0, "candidates", step)
        columns = torch.randperm(size, generator=generator, device=generator.device)
        columns = columns[:_MOST_CANDIDATES].to(kept)
        inputs, pushes = (
            torch.cat(tiles).unflatten(1, (networks, -1)).permute(1, 2, 0, 3)
            for tiles in (adam.latest.inputs, adam.latest.pushes)
        )
        centre = adam.frame.centre.view(networks, size, 1)
        inputs = inputs[:, columns].flatten(2) - centre[:, columns]
        each = min(len(columns), 4 * wanted // outputs + 1)
        keys, gradients = [], []
        every_neuron = torch.arange(outputs, device=kept.device)
        for neurons in every_neuron.split(max(1, _BLOCK_VALUES // (networks * len(columns)))):
            gradient = (pushes[:, neurons].flatten(2) @ inputs.mT).abs_()
            if self.allowed is not None:
                gradient *= self.allowed[neurons][:, columns]
            best = gradient.topk(each, sorted=False)
            rows = outputs * torch.arange(networks, device=kept.device).unsqueeze(1) + neurons
            keys.append((size * rows.unsqueeze(2) + columns[best.indices]).flatten())
            gradients.append(best.values.flatten())
        ascending, order = torch.cat(keys).sort()
        offered = Links(ascending, adam.shape)
        absent = offered.carried(kept, torch.ones_like(kept)) == 0
        usable = absent & self._permitted(offered, adam)
        offered = Links(ascending[usable], adam.shape)
        wanted //= 1 + adam.symmetric
        chosen = strongest_links(offered, torch.cat(gradients)[order][usable], connections=wanted)
        pairs = [offered.keys, offered.reversed_keys] if adam.symmetric else [offered.keys]
        return torch.cat([each[chosen] for each in pairs])


def _adam(trainer: Trainer) -> Any:
    return trainer.optimizers[0]


def _extent(links: Links) -> dict[str, int]:
    """The most connections of any one network, neuron and input."""
    groups = {"connections": links.networks, "fan_in": links.rows, "fan_out": links.columns}
    return {name: int(each.bincount(minlength=1).max()) for name, each in groups.items()}
