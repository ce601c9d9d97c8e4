"""What `RecallRule` says about the connections of the network that it trains."""

from dataclasses import replace

import torch
from torch import Tensor

from hamtorch.models.scorer import Scorer
from hamtorch.sparse.connections import Connections, at_sources, at_targets, symmetrized
from hamtorch.sparse.wiring import Wiring
from hamtorch.training.network.optimizer import ConnectionAdam

# A neuron that is losing a pattern has its weights count up to this much more, or its regrown
# connections, which start at zero, would go again before they could help.
_FAILING_NEURON_BOOST = 10.0
# A round looks for new connections among this many inputs, so its time is linear in the neurons.
_MAX_CANDIDATE_INPUTS = 2048
# A neuron offers this many times its even share of the new connections, as needs are uneven.
_OFFERS_PER_SHARE = 4
# A weight counts for (its input's variance + floor) ** power, with inputs from -1 to 1. That is
# near the input's deviation, but not zero for a constant input, which noise still changes. The two
# values are tuned, not derived.
_VARIANCE_FLOOR = 0.3
_VARIANCE_POWER = 0.4
# The dense gradient is held this many values at a time: 16 MB.
_BLOCK_VALUES = 2**22


class RecallScorer(Scorer):
    """Scores from the gradients that the rule works out itself, in its optimiser's units."""

    # A memory at its limit would lose patterns if it gave up connections before it had better ones.
    regrows_past_budget = True

    def __init__(self, adam: ConnectionAdam, wiring: Wiring) -> None:
        if wiring.symmetric and not adam.symmetric:
            raise ValueError("a symmetric wiring needs RecallRule(symmetric=True)")
        super().__init__(adam.layer, replace(wiring, symmetric=adam.symmetric))
        self._adam = adam

    def connections(self) -> Connections:
        connections, weights, _ = self._adam.read()
        return connections._replace(weights=weights)

    def strength(self, connections: Connections) -> Tensor:
        adam = self._adam
        # Dropping a weight costs less where its input seldom varies, as the bias takes over.
        spread = (at_sources(connections, adam.units.variance) + _VARIANCE_FLOOR) ** _VARIANCE_POWER
        strength = connections.weights.abs() * spread
        if adam.gradients is not None:
            strength *= 1 + _FAILING_NEURON_BOOST * at_targets(
                connections, adam.gradients.neuron_errors
            )
        return symmetrized(connections, strength) if adam.symmetric else strength

    def candidates(self, wanted: int, generator: torch.Generator) -> Connections:
        present = self._adam.connections()
        empty = present.select(torch.zeros_like(present.sources, dtype=torch.bool))
        targets, sources, gradients = self._offers(wanted, generator)
        return empty._replace(weights=gradients[:0]).added(targets, sources, gradients)

    def rewire(self, connections: Connections) -> None:
        _, _, fields = self._adam.read()
        self._adam.rewire(connections, connections.weights, fields)

    def _offers(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The targets, sources and magnitudes of each neuron's largest dense gradients."""
        adam = self._adam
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
            gradient = field_gradients[:, neurons].flatten(2) @ inputs.mT
            if (signs := self.wiring.signs) is not None:
                # A weight moves against its gradient.
                gradient.masked_fill_(gradient * signs.to(device)[columns] > 0, 0)
            gradient.abs_()
            if self.allowed is not None:
                gradient *= self.allowed[neurons][:, columns]
            best = gradient.topk(per_neuron, sorted=False)
            rows = network * outputs + neurons.unsqueeze(1)
            targets.append(rows.expand_as(best.indices).flatten())
            sources.append((network * size + columns[best.indices]).flatten())
            magnitudes.append(best.values.flatten())
        return torch.cat(targets), torch.cat(sources), torch.cat(magnitudes)


def _by_network(steps: list[Tensor], networks: int) -> Tensor:
    """Each step's tiles (tiles, networks × size, lanes) as (networks, size, all tiles, lanes)."""
    return torch.cat(steps).unflatten(1, (networks, -1)).permute(1, 2, 0, 3)
