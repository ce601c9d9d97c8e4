"""Adam over a layer's kept connections, in units that suit any data."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import (
    Connections,
    at_sources,
    at_targets,
    block_diagonal,
    symmetrized,
)
from hamtorch.training.network.unrolling import Gradients
from hamtorch.training.rule import Batch

# With more inputs than this, each weight is smaller, and so must its steps be.
_FULL_RATE_FAN_IN = 64
# The interval of an inner level spans at least this many units, so that both margins fit in it.
_UNITS_PER_LEVEL = 8
# 1 - Adam's betas. A run has hundreds of steps, so the second moment forgets faster than torch's.
_FIRST_MOMENT_RATE = 0.1
_SECOND_MOMENT_RATE = 0.01
# Added to each squared gradient, as Adam's eps² is. So only a new connection's moment is zero.
_EPS_SQUARED = 1e-18
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Units(NamedTuple):
    """The units in which a layer trains. They are fixed at the first step.

    Attributes:
        middle: An input x counts as (x - middle) / input_half_range, from -1 to 1.
        input_half_range: Half the distance from the lowest input to the highest.
        centre: The mean of each input, counted so. Weights move about it, and leave it to the bias.
        variance: Its variance.
        field_scale: The size of a field that counts as 1, for each neuron.
    """

    middle: Tensor
    input_half_range: Tensor
    centre: Tensor
    variance: Tensor
    field_scale: Tensor


class _CachedConnections(Connections):
    """Connections that work their indices out once, since each step asks for them many times."""

    def targets(self) -> Tensor:
        return self._targets

    def _transpose_indices(self) -> Tensor:
        return self._transposed

    @cached_property
    def _targets(self) -> Tensor:
        return super().targets()

    @cached_property
    def _transposed(self) -> Tensor:
        indices = super()._transpose_indices()
        if (indices < 0).any():
            raise ValueError("symmetric=True, but a connection has lost its other direction")
        return indices


class ConnectionAdam(torch.optim.Optimizer):
    """The optimiser of `RecallRule`: Adam on each network's normalised gradient.

    It moves the weights, and each neuron's field at the mean input, in `Units`. An ensemble is
    one block-diagonal network. The weights' moments are `exp_avg` and `exp_avg_sq` in
    `state[weight]`, so `Layer.rewire` carries them as it does any optimiser's. A new connection's
    second moment starts at half that of its neuron's bias.

    Args:
        layer: A linear layer that can be rewired, and whose weights are not frozen.
        levels: The neurons' levels and thresholds.
        lr: The learning rate.
        symmetric: Whether the two directions of a connection share one weight.

    Attributes:
        shape: (networks, out, in).
        statistics: What a checkpoint keeps besides `state`: the units, the moments of the fields,
            and the rule's own tensors.
        gradients: The last batch's, which `step` applies and `Rewiring` reads.
    """

    def __init__(self, layer: Layer, levels: Levels, lr: float, symmetric: bool) -> None:
        self._weight = _trainable_weight(layer)
        super().__init__(layer.parameters(), {"lr": lr})
        self.layer = layer
        self.levels = levels
        self.symmetric = symmetric
        self.shape = layer.networks or 1, layer.out_features, layer.in_features
        self.statistics: dict[str, Tensor] = {}
        self.gradients: Gradients | None = None
        # The list and its weights' positions hold for as long as the wiring equals this copy.
        self._wiring: list[Tensor] = []
        self._connections: Connections
        self._positions: Tensor | None
        self._may_have_new_connections = True

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "statistics": self.statistics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "held" in state_dict:
            state_dict = self._from_v2(state_dict)
        super().load_state_dict(state_dict)
        device = self._weight.device
        # torch casts state to the weights' dtype, but these moments are always float32.
        for saved in state_dict["state"].values():
            for name in _MOMENTS:
                self.state[self._weight][name] = saved[name].to(device, copy=True)
        self.statistics = {
            name: tensor.to(device, copy=True) for name, tensor in state_dict["statistics"].items()
        }
        self._may_have_new_connections = True

    @property
    def units(self) -> Units:
        """The units that `begin` chose."""
        return Units(*(self.statistics[name] for name in Units._fields))

    def connections(self) -> Connections:
        """The layer's present wiring, as one block-diagonal network. `read` gives its weights."""
        wiring = self.layer._wiring_tensors()
        if not self._wiring or not all(map(torch.equal, wiring, self._wiring)):
            networks, _, size = self.shape
            connections = block_diagonal(self.layer.feature_connections(), networks, size)
            self._connections = _CachedConnections(*connections)
            _, self._positions = self.layer.weight_storage()
            self._wiring = [tensor.clone() for tensor in wiring]
            self._may_have_new_connections = True
        return self._connections

    def begin(self, batch: Batch) -> None:
        """Choose the units from the first `batch`, and make the layer symmetric if it is to be."""
        networks, _, size = self.shape
        autoassociative = self.layer.autoassociative
        inputs = batch.targets if autoassociative else batch.probes
        inputs = inputs.float().reshape(networks, -1, size)
        low, high = (self.levels.values.to(inputs) if autoassociative else inputs).aminmax()
        middle = (low + high) / 2
        half_range = torch.where(high > low, (high - low) / 2, 1)
        variance, centre = torch.var_mean((inputs - middle) / half_range, 1, correction=0)
        if self._trains_bias:
            # `compact` makes up for its rounding there, as training does.
            self.layer.centre.copy_((middle + half_range * centre).view_as(self.layer.centre))
        else:
            centre = (-middle / half_range).expand_as(centre)

        connections = self.connections()
        # Each neuron's weights get the norm 2 that the learning rate is meant for.
        norms = connections.row_sums(self._layer_weights().float().square()).sqrt()
        field_scale = norms * half_range / 2
        field_scale = torch.where(field_scale > 0, field_scale, field_scale.max().clamp_min(1e-12))
        if len(self.levels) > 2:
            field_scale.clamp_(max=float(self.levels.thresholds.diff().min()) / _UNITS_PER_LEVEL)
        units = Units(middle, half_range, centre.flatten(), variance.flatten(), field_scale)
        self.statistics = units._asdict()
        for name in _MOMENTS:
            self.statistics[f"field_{name}"] = torch.zeros_like(field_scale)
        if self.symmetric:
            self._make_symmetric()

    def read(self) -> tuple[Connections, Tensor, Tensor]:
        """The `connections`, their weights, and each neuron's field at the centre, in `units`."""
        connections, units = self.connections(), self.units
        weights = self._layer_weights()
        fields = connections.row_sums(weights * self._mean_inputs(connections)) - self._zero_field()
        if self._bias is not None:
            fields += self._bias.flatten()
        weights = weights * at_targets(connections, units.input_half_range / units.field_scale)
        return connections, weights.float(), (fields / units.field_scale).float()

    def rewire(self, connections: Connections, weights: Tensor, fields: Tensor) -> None:
        """Give the layer other connections. The arguments are as `read` returns them."""
        connections = _CachedConnections(*connections)
        weights, bias = self._in_layer_units(connections, weights, fields)
        if not self._trains_bias:
            bias = self.layer.feature_connections().bias
        sources = connections.sources % self.layer.in_features
        self.layer.rewire(
            Connections(connections.counts, sources, weights, connections.scale, bias), self
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step with `gradients`."""
        loss = None if closure is None else closure()
        assert self.gradients is not None
        connections, weights, fields = self.read()
        weight_gradient, field_gradient = self._normalised(connections, self.gradients)

        state = self._weight_state()
        state["step"] += 1
        exp_avg, exp_avg_sq = self._gather(state["exp_avg"]), self._gather(state["exp_avg_sq"])
        field_exp_avg = self.statistics["field_exp_avg"]
        field_exp_avg_sq = self.statistics["field_exp_avg_sq"]
        if self._may_have_new_connections:
            initial = self._symmetrized(connections, at_targets(connections, field_exp_avg_sq)) / 2
            exp_avg_sq.copy_(exp_avg_sq.where(exp_avg_sq > 0, initial))
            self._may_have_new_connections = False

        fan_in = max(1, round(len(weights) / len(fields)))
        lr = self.param_groups[0]["lr"] * min(1, (_FULL_RATE_FAN_IN / fan_in) ** 0.5)
        _adam_step(weights, weight_gradient, exp_avg, exp_avg_sq, lr, state["step"])
        _adam_step(fields, field_gradient, field_exp_avg, field_exp_avg_sq, lr, state["step"])

        weights, bias = self._in_layer_units(
            connections, self._symmetrized(connections, weights), fields
        )
        self._scatter(self._weight, weights)
        self._scatter(state["exp_avg"], exp_avg)
        self._scatter(state["exp_avg_sq"], exp_avg_sq)
        if self._bias is not None and self._trains_bias:
            self._bias.copy_(bias.view_as(self._bias))
        return loss

    @property
    def _bias(self) -> Tensor | None:
        return getattr(self.layer, "bias", None)

    @property
    def _trains_bias(self) -> bool:
        return self._bias is not None and self._bias.requires_grad

    def _weight_state(self) -> dict[str, Any]:
        state = self.state[self._weight]
        if not state:
            state["step"] = 0
            for name in _MOMENTS:
                state[name] = torch.zeros_like(self._weight, dtype=torch.float32)
        return state

    def _gather(self, tensor: Tensor) -> Tensor:
        """The entries of a `tensor` of the weight's shape that belong to the connections."""
        return tensor if self._positions is None else tensor.take(self._positions)

    def _scatter(self, tensor: Tensor, values: Tensor) -> None:
        """The inverse of `_gather`. `put_` would raise in deterministic mode."""
        if self._positions is None:
            tensor.copy_(values)
        else:
            tensor.view(-1).scatter_(0, self._positions, values.to(tensor.dtype))

    def _layer_weights(self) -> Tensor:
        return self._gather(self._weight) * at_targets(self._connections, self._connections.scale)

    def _in_layer_units(
        self, connections: Connections, weights: Tensor, fields: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The inverse of `read`: the weights before their scale, and the bias for `fields`."""
        units = self.units
        weights = (
            weights * at_targets(connections, units.field_scale / units.input_half_range)
        ).to(self._weight.dtype)
        bias = fields * units.field_scale + self._zero_field()
        bias = bias - connections.row_sums(weights * self._mean_inputs(connections))
        return weights / at_targets(connections, connections.scale), bias

    def _normalised(self, connections: Connections, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """The gradients of the weights and of the fields at the centre, of length 1 a network.

        Only the direction counts, or one batch of bad luck would stall many steps.
        """
        at_centre = at_targets(connections, gradients.biases) * at_sources(
            connections, self.units.centre
        )
        weight_gradient = self._symmetrized(connections, gradients.weights - at_centre)
        squares = connections.row_sums(weight_gradient.square()) + gradients.biases.square()
        squares = squares.view(self.shape[0], -1)
        factor = squares.sum(1, keepdim=True).clamp_min(1e-30).rsqrt().expand_as(squares).flatten()
        return weight_gradient * at_targets(connections, factor), gradients.biases * factor

    def _symmetrized(self, connections: Connections, values: Tensor) -> Tensor:
        return symmetrized(connections, values) if self.symmetric else values

    def _mean_inputs(self, connections: Connections) -> Tensor:
        units = self.units
        return at_sources(connections, units.middle + units.input_half_range * units.centre)

    def _zero_field(self) -> float:
        return float(self.levels.thresholds[0]) if len(self.levels) == 2 else 0.0

    def _make_symmetric(self) -> None:
        connections, weights, fields = self.read()
        field_scale = self.units.field_scale
        self.statistics["field_scale"] = field_scale.median().repeat(len(field_scale))
        # A neuron of two levels does the same at any scale, so all can take one unit as they are.
        if len(self.levels) > 2:
            _, weights, fields = self.read()
        both_ways = connections._replace(weights=weights).added(
            connections.sources, connections.targets()
        )
        self.rewire(both_ways, symmetrized(both_ways, both_ways.weights), fields)

    def _from_v2(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Convert a checkpoint of format version 2. The layer must have loaded its own state.

        It held everything in one dictionary, with moments for the connections of its last step.
        Those were named by `keys`, their flat positions in a matrix (networks, out, in).
        """
        old = {name: tensor.to(self._weight.device) for name, tensor in state_dict["held"].items()}
        group = dict(state_dict["param_groups"][0])
        state = {"step": group.pop("step")}
        if not old:
            return {"state": {}, "param_groups": [group], "statistics": {}}
        connections, (_, neurons, size) = self.connections(), self.shape
        keys = old.pop("keys")
        targets = keys // size
        indices = connections.find(targets, keys % size + targets // neurons * size)
        stayed = indices >= 0
        for name, old_name in zip(_MOMENTS, ("momentum", "power"), strict=True):
            moment = torch.zeros_like(connections.weights, dtype=torch.float32)
            moment[indices[stayed]] = old.pop(old_name)[stayed]
            state[name] = torch.zeros_like(self._weight, dtype=torch.float32)
            self._scatter(state[name], moment)
            old[f"field_{name}"] = old.pop(f"bias_{old_name}")
        old["input_half_range"] = old.pop("half")
        old["field_scale"] = old.pop("unit")
        if "need" in old:
            old["difficulty"] = old.pop("need")
        index = [parameter is self._weight for parameter in self.layer.parameters()].index(True)
        return {"state": {index: state}, "param_groups": [group], "statistics": old}


def _adam_step(
    values: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, step: int
) -> None:
    """values -= lr × exp_avg / sqrt(exp_avg_sq), in place. It overwrites `gradient`."""
    exp_avg.lerp_(gradient, _FIRST_MOMENT_RATE)
    # A plain mean over the first steps stands in for Adam's bias correction.
    exp_avg_sq.lerp_(gradient.square_().add_(_EPS_SQUARED), max(_SECOND_MOMENT_RATE, 1 / step))
    values.addcdiv_(exp_avg, exp_avg_sq.sqrt(), value=-lr)


def _trainable_weight(layer: Layer) -> Tensor:
    """The parameter that holds the weights of `layer`, if whole-network training can move it."""
    needs = (
        "whole-network training needs a HebbianLayer that is not frozen, a CompactLayer from "
        "compact(trainable=True), or a linear layer of your own with set_connections()"
    )
    try:
        layer.connection_list()
        weight, _ = layer.weight_storage()
    except ValueError as error:
        raise ValueError(f"{needs}, but {error}") from error
    if not (weight.is_leaf and weight.requires_grad):
        raise ValueError(f"{needs}, but this {type(layer).__name__} is frozen")
    return weight
