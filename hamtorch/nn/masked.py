"""What the trainable layers share: a weight, a mask, a bias and the prior they started from."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.fields import linear_field
from hamtorch.maths.masks import prune_mask
from hamtorch.patterns.coercion import Values, as_patterns, as_targets
from hamtorch.patterns.precision import field_dtype
from hamtorch.support.checks import check_fits, check_number
from hamtorch.support.seeds import drawing_device

# Takes states (*, in) in the field dtype and a slice of neurons; gives those neurons' fields.
FieldFunction = Callable[[Tensor, slice], Tensor]

# The weight, its prior, the mask, and the float64 copies that building and recall make.
_BYTES_PER_WEIGHT = 40


def check_dense_fits(weights: int) -> None:
    """Refuse a dense layer of this many weights if it cannot fit in memory."""
    check_fits(
        f"a dense layer of {weights:,} weights",
        weights * _BYTES_PER_WEIGHT,
        "build a compact one with store(..., fan_in=, bits=8) or CompactLayer.from_patterns",
    )


def check_input(input: Tensor, in_features: int) -> None:
    """Raise unless `input` has shape (*, in_features)."""
    if input.ndim == 0 or input.shape[-1] != in_features:
        raise ValueError(f"input must have shape (*, {in_features}), got {tuple(input.shape)}")


def inputs_and_targets(
    patterns: Values, targets: Values | None, ensemble: bool
) -> tuple[Tensor, Tensor]:
    """The checked arguments of a `from_patterns`. Without `targets`, patterns recall themselves."""
    inputs = as_patterns(patterns)
    if inputs.ndim != 2 + ensemble:
        expected = "(networks, count, size)" if ensemble else "(count, size), so flatten images"
        raise ValueError(f"patterns must have shape {expected}; got {tuple(inputs.shape)}")
    return inputs, inputs if targets is None else as_targets(targets, inputs)


class MaskedLayer(nn.Module):
    """A linear map over `features(input)` in which only the connections in `mask` count.

    Attributes:
        weight: Parameter (out, features). Use `masked_weight`: some optimisers move the rest.
        mask: Boolean buffer (out, features), True where a connection is kept.
        bias: Parameter (out,), or None.
        centre: Buffer (features,), the input that carries no evidence. Pruning holds the field
            there steady through the bias, and recall starts unknown positions from it.
        order: 1 for a field that is linear in the input, 2 for a quadratic one.

    In an ensemble, every tensor has a leading `networks` dimension, and so does the input.
    """

    order = 1
    weight: nn.Parameter
    bias: nn.Parameter | None
    mask: Tensor
    centre: Tensor
    prior_weight: Tensor
    prior_bias: Tensor | None

    def __init__(self, in_features: int, possible_inputs: int) -> None:
        super().__init__()
        self.in_features = in_features
        self.possible_inputs = possible_inputs
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        for name in ("mask", "centre", "prior_weight", "prior_bias"):
            self.register_buffer(name, None)

    @classmethod
    def _empty(cls, in_features: int, possible_inputs: int) -> Self:
        """A layer with no tensors yet, made without drawing random numbers."""
        layer = cls.__new__(cls)
        MaskedLayer.__init__(layer, in_features, possible_inputs)
        return layer

    def _start_randomly(
        self, zeros: Tensor, mask: Tensor, bias: bool, generator: torch.Generator | None
    ) -> None:
        self._start_from(zeros, mask, zeros[:, 0] if bias else None)
        self.reset_to_random(generator=generator)
        self.prior_weight.copy_(self.weight.detach())

    def _start_from(
        self, weight: Tensor, mask: Tensor, bias: Tensor | None, centre: Tensor | None = None
    ) -> Self:
        """Take copies of these tensors as both the present values and the prior."""
        self.mask = mask.expand_as(weight).clone(memory_format=torch.contiguous_format)
        self.prior_weight = torch.where(self.mask, weight.detach(), 0).contiguous()
        self.weight = nn.Parameter(self.prior_weight.clone())
        self.prior_bias = None if bias is None else bias.detach().to(weight, copy=True)
        self.bias = None if self.prior_bias is None else nn.Parameter(self.prior_bias.clone())
        self.centre = weight.new_zeros(*weight.shape[:-2], weight.shape[-1])
        if centre is not None:
            self.centre.copy_(centre.detach())
        return self

    @property
    def out_features(self) -> int:
        """The number of neurons."""
        return self.weight.shape[-2]

    @property
    def networks(self) -> int | None:
        """The number of networks in an ensemble, or None for a single network."""
        return self.weight.shape[0] if self.weight.ndim == 3 else None

    @property
    def masked_weight(self) -> Tensor:
        """The weights in use, (out, features): zero wherever a connection is pruned."""
        # With a plain 0, torch 2.11 cannot export this to ONNX.
        return torch.where(self.mask, self.weight, self.weight.new_zeros(()))

    @property
    def connections(self) -> int:
        """The number of connections kept. The two directions of a pair count as two."""
        return int(self.mask.count_nonzero())

    @property
    def density(self) -> float:
        """The share of the possible connections that is kept."""
        return self.connections / max(1, self.possible_inputs * self.mask[..., 0].numel())

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self.masked_weight.detach().to(field_dtype(self.weight.device)).norm(dim=-1)

    def features(self, input: Tensor) -> Tensor:
        """What the weights multiply: (*, in) gives (*, features)."""
        return input

    def field_function(self) -> FieldFunction:
        """The field as a function, with the mask applied once for any number of calls."""
        dtype = field_dtype(self.weight.device)
        weight = self.masked_weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)

        def field(states: Tensor, neurons: slice) -> Tensor:
            rows = None if bias is None else bias[..., neurons]
            return linear_field(self.features(states), weight[..., neurons, :], rows)

        return field

    def forward(self, input: Tensor) -> Tensor:
        """The field (*, out) of `input` (*, in)."""
        check_input(input, self.in_features)
        if self.networks is not None and (input.ndim < 2 or input.shape[0] != self.networks):
            raise ValueError(
                f"input to this ensemble must have shape ({self.networks}, *, {self.in_features}), "
                f"got {tuple(input.shape)}"
            )
        field = self.field_function()(input.to(field_dtype(input.device)), slice(None))
        return field.to(torch.promote_types(input.dtype, self.weight.dtype))

    @torch.no_grad()
    def prune(
        self,
        *,
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
    ) -> Self:
        """Drop more connections, in place, by the size of the present weights.

        Args:
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
        """
        criterion: dict[str, Any] = {"min_weight": min_weight, "fan_in": fan_in, "density": density}
        return self.restrict(prune_mask(self.weight, self.mask, self.possible_inputs, **criterion))

    @torch.no_grad()
    def restrict(self, mask: Tensor) -> Self:
        """Drop, in place, every connection where the boolean `mask` (out, features) is False."""
        dropped = self.mask & ~mask
        self.mask &= mask
        for weight, bias in ((self.weight, self.bias), (self.prior_weight, self.prior_bias)):
            if bias is not None:
                bias += linear_field(self.centre, torch.where(dropped, weight, 0))
            weight.masked_fill_(~self.mask, 0)
        return self

    @torch.no_grad()
    def reset_to_prior(self) -> Self:
        """Go back to the weights and bias that the layer was built with, on the present mask."""
        self.weight.copy_(self.prior_weight)
        if self.bias is not None and self.prior_bias is not None:
            self.bias.copy_(self.prior_bias)
        return self

    @torch.no_grad()
    def reset_to_random(
        self, bound: float = 0.1, *, generator: torch.Generator | None = None
    ) -> Self:
        """Draw the kept weights uniformly from ±`bound`, and zero the bias."""
        check_number("bound", bound)
        draws = torch.empty(self.weight.shape, device=drawing_device(generator))
        self.weight.copy_(draws.uniform_(-bound, bound, generator=generator))
        self.weight.masked_fill_(~self.mask, 0)
        if self.bias is not None:
            self.bias.zero_()
        return self

    def select(self, networks: int | slice) -> Self:
        """A copy of one network of an ensemble, or of a slice of them."""
        if self.networks is None:
            raise ValueError("select needs an ensemble, but this layer is a single network")
        chosen: dict[int, Any] = {}
        for tensor in (*self.parameters(), *self.buffers()):
            part = tensor.detach()[networks].clone()
            chosen[id(tensor)] = nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part
        return copy.deepcopy(self, chosen)

    def extra_repr(self) -> str:
        networks = "" if self.networks is None else f"networks={self.networks}, "
        connections = "" if self.mask.is_meta else f", connections={self.connections}"
        return (
            f"{networks}in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}{connections}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.weight.new_empty(0)).dtype
        narrows = dtype.is_floating_point and dtype != self.weight.dtype and not self.weight.is_meta
        for tensor in self.parameters() if narrows else ():
            if (largest := tensor.abs().max().item()) > torch.finfo(dtype).max:
                raise ValueError(f"{dtype} cannot hold this layer, whose values reach {largest:g}")
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if self.bias is None and prefix + "bias" in state:
            self.prior_bias = self.weight.new_zeros(self.weight.shape[:-1])
            self.bias = nn.Parameter(self.prior_bias.clone())
        super()._load_from_state_dict(state, prefix, *args)
