"""Adam over a layer's kept connections, whose moments follow them as they come and go."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hamtorch.patterns.levels import Levels
from hamtorch.training.network.links import Links, wires_of
from hamtorch.training.network.unrolling import Unrolled
from hamtorch.training.rule import Batch

# With more inputs than this, each weight is smaller, and so must its steps be.
_FULL_RATE_FAN_IN = 64
# The interval of an inner level spans at least this many units.
_UNITS_A_LEVEL = 8


class Frame(NamedTuple):
    """The units in which a layer trains. They are fixed at the first step.

    Attributes:
        middle: An input x counts as (x - middle) / half, from -1 to 1.
        half: See `middle`.
        centre: The mean of each input, counted so. Weights move about it, and leave it to the bias.
        variance: Its variance.
        unit: The size of a field that counts as 1, for each neuron.
    """

    middle: Tensor
    half: Tensor
    centre: Tensor
    variance: Tensor
    unit: Tensor


class ConnectionAdam(torch.optim.Optimizer):
    """The optimiser of `RecallRule`. The layer holds the weights; this holds all else that changes.

    Attributes:
        held: The tensors that a checkpoint keeps, by name.
        latest: The last batch's gradients, which `step` applies and `Rewiring` reads.
    """

    def __init__(self, layer: Any, levels: Levels, lr: float, symmetric: bool) -> None:
        self.wires = wires_of(layer)
        super().__init__(layer.parameters(), {"lr": lr, "step": 0})
        self.layer, self.levels, self.symmetric = layer, levels, symmetric
        self.shape = layer.networks or 1, layer.out_features, layer.in_features
        self._trains_bias = layer.bias is not None and layer.bias.requires_grad
        self.held: dict[str, Tensor] = {}
        self.latest: Unrolled | None = None
        self._seen: tuple[list[Tensor], Links] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "held": self.held}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.held = {
            name: each.to(self.layer.centre.device) for name, each in state_dict["held"].items()
        }

    @property
    def frame(self) -> Frame:
        """The units that `begin` chose."""
        return Frame(*(self.held[name] for name in Frame._fields))

    def links(self) -> Links:
        """The layer's connections as they are now, whoever changed them."""
        now = self.wires.structure()
        if self._seen is None or not all(map(torch.equal, now, self._seen[0])):
            self._seen = [each.clone() for each in now], Links(self.wires.keys(), self.shape)
        return self._seen[1]

    def begin(self, batch: Batch) -> None:
        """Choose the frame, and make the layer symmetric if it is to be so."""
        auto = self.layer.autoassociative
        rows = (
            (batch.targets if auto else batch.probes)
            .float()
            .reshape(self.shape[0], -1, self.shape[2])
        )
        low, high = (self.levels.values.to(rows) if auto else rows).aminmax()
        middle, half = (low + high) / 2, torch.where(high > low, (high - low) / 2, 1)
        variance, centre = torch.var_mean((rows - middle) / half, 1, correction=0)
        if not self._trains_bias:
            centre = (-middle / half).expand_as(centre)
        else:
            # `compact` makes up for its rounding there, as training does.
            self.layer.centre.copy_((middle + half * centre).view_as(self.layer.centre))
        links = self.links()
        unit = links.row_sums(self.wires.weights(links).float().square()).sqrt() * half / 2
        unit = torch.where(unit > 0, unit, unit.max().clamp_min(1e-12))
        if len(self.levels) > 2:
            unit.clamp_(max=float(self.levels.thresholds.diff().min()) / _UNITS_A_LEVEL)
        self.held = Frame(middle, half, centre.flatten(), variance.flatten(), unit)._asdict()
        self.held |= {"keys": links.keys[:0], "momentum": unit[:0], "power": unit[:0]}
        self.held |= {"bias_momentum": 0 * unit, "bias_power": 0 * unit}
        if self.symmetric:
            self._make_symmetric()

    def read(self) -> tuple[Links, Tensor, Tensor]:
        """The connections, their weights and each neuron's field at the centre, in the frame."""
        links, frame = self.links(), self.frame
        weights = self.wires.weights(links)
        fields = links.row_sums(weights * self._mean_inputs(links)) - self._zero_field()
        if self.layer.bias is not None:
            fields += self.layer.bias.flatten()
        return (
            links,
            (weights * links.of_rows(frame.half / frame.unit)).float(),
            (fields / frame.unit).float(),
        )

    def replace(self, links: Links, weights: Tensor, fields: Tensor) -> None:
        """Give the layer these connections, with values as from `read`."""
        self.wires.replace(links, self._write_bias(links, weights, fields))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step with the `latest` gradients."""
        loss = None if closure is None else closure()
        assert self.latest is not None
        (links, weights, fields), held, group = self.read(), self.held, self.param_groups[0]
        tie = links.tied if self.symmetric else lambda each: each
        if held["keys"] is not links.keys:
            fresh = tie(links.of_rows(held["bias_power"])) / 2
            held["momentum"] = links.carried(held["keys"], held["momentum"])
            held["power"] = links.carried(held["keys"], held["power"], fresh)
            held["keys"] = links.keys
        push = self.latest.biases
        gradient = tie(self.latest.weights - links.of_rows(push) * links.of_columns(held["centre"]))
        # Only a gradient's direction counts, or one batch of bad luck would stall many steps.
        lengths = (links.row_sums(gradient.square()) + push.square()).view(self.shape[0], -1)
        shrink = lengths.sum(1, keepdim=True).clamp_min(1e-30).rsqrt().expand_as(lengths).flatten()
        group["step"] += 1
        fan_in = max(1, round(len(links) / len(fields)))
        rate = group["lr"] * min(1, (_FULL_RATE_FAN_IN / fan_in) ** 0.5)
        for values, slope, name in (
            (weights, gradient * links.of_rows(shrink), ""),
            (fields, push * shrink, "bias_"),
        ):
            momentum = held[name + "momentum"].lerp_(slope, 0.1)
            power = held[name + "power"].lerp_(
                slope.square_().add_(1e-18), max(0.01, 1 / group["step"])
            )
            values.addcdiv_(momentum, power.sqrt(), value=-rate)
        self.wires.set_weights(links, self._write_bias(links, tie(weights), fields))
        return loss

    def _write_bias(self, links: Links, weights: Tensor, fields: Tensor) -> Tensor:
        """Set the bias that gives these `fields`, and return `weights` as the layer holds them."""
        frame, dtype = self.frame, next(self.layer.parameters()).dtype
        weights = (weights * links.of_rows(frame.unit / frame.half)).to(dtype)
        if self._trains_bias:
            bias = fields * frame.unit + self._zero_field()
            bias = bias - links.row_sums(weights * self._mean_inputs(links))
            self.layer.bias.copy_(bias.view_as(self.layer.bias))
        return weights

    def _mean_inputs(self, links: Links) -> Tensor:
        frame = self.frame
        return links.of_columns(frame.middle + frame.half * frame.centre)

    def _zero_field(self) -> float:
        return float(self.levels.thresholds[0]) if len(self.levels) == 2 else 0.0

    def _make_symmetric(self) -> None:
        old, weights, fields = self.read()
        unit = self.held["unit"]
        self.held["unit"] = unit.median().repeat(len(unit))
        # A neuron of two levels does the same at any scale, so all can take one unit as they are.
        if len(self.levels) > 2:
            _, weights, fields = self.read()
        links = Links(torch.cat([old.keys, old.reversed_keys]).unique(), self.shape)
        self.replace(links, links.tied(links.carried(old.keys, weights)), fields)
