"""What the trainable layers share: a weight, a mask, a bias and the prior they started from."""

import copy
import gc
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.fields import linear_field
from hamtorch.maths.masks import prune_mask
from hamtorch.nn.layer import Layer
from hamtorch.nn.record import Record
from hamtorch.patterns.coercion import Values, as_patterns, as_targets
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.masking import masked, masked_for_product
from hamtorch.support.checks import check_fits, check_number
from hamtorch.support.seeds import drawing_device

# The weight, its prior, the mask, and the float64 copies that building and recall make.
_BYTES_PER_WEIGHT = 40


def check_dense_fits(weights: int) -> None:
    """Refuse a dense layer of this many weights if it cannot fit in memory."""
    check_fits(
        f"a dense layer of {weights:,} weights",
        weights * _BYTES_PER_WEIGHT,
        "build a compact one with store(..., fan_in=, bits=8) or CompactLayer.from_patterns",
    )


def inputs_and_targets(
    patterns: Values, targets: Values | None, ensemble: bool
) -> tuple[Tensor, Tensor]:
    """The checked arguments of a `from_patterns`. Without `targets`, patterns recall themselves."""
    inputs = as_patterns(patterns)
    if inputs.ndim != 2 + ensemble:
        expected = "(networks, count, size)" if ensemble else "(count, size), so flatten images"
        raise ValueError(f"patterns must have shape {expected}; got {tuple(inputs.shape)}")
    return inputs, inputs if targets is None else as_targets(targets, inputs)


class MaskedLayer(Layer):
    """A linear map over `features(input)` in which only the connections in `mask` count.

    Attributes:
        weight: Parameter (out, features). Use `masked_weight`: some optimisers move the rest.
        mask: Boolean buffer (out, features), True where a connection is kept.
        bias: Parameter (out,), or None.
        centre: Buffer (features,), the input that carries no evidence. Pruning holds the field
            there steady through the bias, and recall starts unknown positions from it.

    In an ensemble, every tensor has a leading `networks` dimension, and so does the input.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    mask: Tensor
    prior_weight: Tensor
    prior_bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, out_features, device)
        shape = self.out_features, self._feature_count(self.in_features)
        if not self.centre.is_meta:
            check_dense_fits(math.prod(shape))
        zeros = torch.zeros(shape, device=device, dtype=dtype)
        self._start_from(zeros, self._possible(zeros), zeros[:, 0] if bias else None)
        self.reset_parameters(generator=generator)

    @classmethod
    def _from_tensors(
        cls,
        size: int,
        autoassociative: bool,
        weight: Tensor,
        mask: Tensor,
        bias: Tensor | None = None,
        centre: Tensor | None = None,
    ) -> Self:
        """A layer of copies of these tensors, made without drawing random numbers."""
        layer = cls.__new__(cls)
        Layer.__init__(layer, size, None if autoassociative else weight.shape[-2], weight.device)
        return layer._start_from(weight, mask, bias, centre)

    @staticmethod
    def _feature_count(size: int) -> int:
        return size

    def _possible(self, weight: Tensor) -> Tensor:
        """The mask (out, features) of an unpruned layer."""
        return torch.ones(weight.shape[-2:], dtype=torch.bool, device=weight.device)

    def _start_from(
        self, weight: Tensor, mask: Tensor, bias: Tensor | None, centre: Tensor | None = None
    ) -> Self:
        """Take copies of these tensors as both the present values and the prior."""
        kept = mask.expand_as(weight).clone(memory_format=torch.contiguous_format)
        prior = masked(weight.detach(), kept).contiguous()
        prior_bias = None if bias is None else bias.detach().to(weight, copy=True)
        self.weight = nn.Parameter(prior.clone())
        self.register_parameter(
            "bias", None if prior_bias is None else nn.Parameter(prior_bias.clone())
        )
        for name, buffer in {"mask": kept, "prior_weight": prior, "prior_bias": prior_bias}.items():
            self.register_buffer(name, buffer)
        self.centre = weight.new_zeros(*weight.shape[:-2], weight.shape[-1])
        if centre is not None:
            self.centre.copy_(centre.detach())
        return self

    @property
    def possible_inputs(self) -> int:
        """The connections of an unpruned neuron."""
        return self.mask.shape[-1]

    @property
    def networks(self) -> int | None:
        """The number of networks in an ensemble, or None for a single network."""
        return self.mask.shape[0] if self.mask.ndim == 3 else None

    @property
    def masked_weight(self) -> Tensor:
        """The weights in use, (out, features): zero wherever a connection is pruned."""
        return masked(self.weight, self.mask)

    @property
    def connections(self) -> int:
        """The number of connections kept. The two directions of a pair count as two."""
        return int(self.mask.count_nonzero())

    @property
    def density(self) -> float:
        """The share of the possible connections that is kept."""
        return self.connections / max(1, self.possible_inputs * self.mask[..., 0].numel())

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.mask.sum(-1)

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self.masked_weight.detach().to(field_dtype(self.weight.device)).norm(dim=-1)

    def features(self, input: Tensor) -> Tensor:
        """What the weights multiply: (*, in) gives (*, features)."""
        return input

    def field_function(self) -> FieldFunction:
        """The field as a function, with the mask applied once for any number of calls."""
        if not self.is_plain:
            return super().field_function()
        dtype = field_dtype(self.weight.device)
        weight = self.masked_weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)

        def field(states: Tensor, neurons: slice) -> Tensor:
            rows = None if bias is None else bias[..., neurons]
            return linear_field(self.features(states), weight[..., neurons, :], rows)

        return field

    def forward(self, input: Tensor) -> Tensor:
        """The field (*, out) of `input` (*, in)."""
        self._check_input(input)
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        mask = self.mask
        if mask.ndim == 3 and (input.ndim < 2 or input.shape[0] != mask.shape[0]):
            raise ValueError(
                f"input to this ensemble must have shape ({self.networks}, *, {self.in_features}), "
                f"got {tuple(input.shape)}"
            )
        own = "masked_weight" in self._users_attributes
        weight = self.masked_weight if own else masked_for_product(weight, mask)
        if input.dtype != weight.dtype:
            dtype = torch.promote_types(input.dtype, weight.dtype)
            input, weight = input.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if self.autoassociative and torch._C._is_any_autocast_enabled():
            # Half precision changes a quarter of a memory's fields.
            with torch.autocast(input.device.type, enabled=False):
                return linear_field(self.features(input), weight, bias)
        return linear_field(self.features(input), weight, bias)

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw the kept weights and the bias as `nn.Linear` does. They become the prior."""
        bound = 1 / math.sqrt(self.mask.shape[-1])
        for values, prior in ((self.weight, self.prior_weight), (self.bias, self.prior_bias)):
            if values is not None and prior is not None and not values.is_meta:
                draws = values.to(values.device if generator is None else generator.device)
                values.copy_(draws.uniform_(-bound, bound, generator=generator))
                prior.copy_(values.masked_fill_(~self.mask, 0) if values is self.weight else values)

    def to_record(self) -> Record:
        """The kept weights and the bias. The prior is left out."""
        record = Record.of_connections(
            Connections.from_rows(self.weight, self.mask), self.centre, None
        )
        if self.bias is not None:
            record.tensors["bias"] = self.bias
        return record

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        header, tensors = record
        listed = record.connections(features := cls._feature_count(size))
        if header["autoassociative"] and len(listed.counts) != size:
            raise ValueError(f"its shape needs {size:,} neurons, but it has {len(listed.counts):,}")
        check_dense_fits(len(listed.counts) * features)
        weight, mask = listed.dense(features)
        parts = weight.to(listed.weights.dtype), mask, tensors.get("bias"), tensors["centre"]
        return cls._from_tensors(size, header["autoassociative"], *parts)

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
        bound = check_number("bound", bound)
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
            part = (tensor.detach()[networks] if tensor.ndim else tensor).clone()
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

    def _restore_buffers(self) -> None:
        super()._restore_buffers()
        self.mask.copy_(self._possible(self.mask))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        weight, bias = (state.get(prefix + name) for name in ("weight", "bias"))
        if weight is not None and prefix + "mask" not in state:
            self._complete(state, prefix, weight)
        if self.bias is None and bias is not None:
            self._add_bias()
        if bias is not None and (prior := self.prior_bias) is not None:
            state.setdefault(prefix + "prior_bias", bias.clone() if prior.is_meta else prior)
        super()._load_from_state_dict(state, prefix, *args)

    def _complete(self, state: dict[str, Tensor], prefix: str, weight: Tensor) -> None:
        """Fill in a state of parameters alone, such as an `nn.Linear`'s. The mask stays."""
        mask, centre, prior, auto = self.mask, self.centre, self.prior_weight, self.autoassociative
        if mask.is_meta:
            mask, centre, prior = (
                self._possible(weight),
                torch.zeros_like(weight[0]),
                weight.clone(),
            )
        unpruned = torch.equal(mask, self._possible(mask)) and mask.shape == weight.shape
        if unpruned and weight[~mask.to(weight.device)].any():
            # Neurons that read their own inputs are not an auto-associative layer's.
            mask, auto = torch.ones_like(mask), False
        own = {
            "mask": mask,
            "centre": centre,
            "prior_weight": prior,
            "is_auto": mask.new_full((), auto),
        }
        for name, tensor in own.items():
            state.setdefault(prefix + name, tensor)

    def _upgrade_pickle(self) -> None:
        self.out_features, inputs = self.mask.shape[-2], vars(self).pop("inputs_each")
        square = self.out_features == self.in_features
        self.autoassociative = square and (self.order == 2 or inputs < self.in_features)

    def _add_bias(self) -> None:
        self.prior_bias = self.weight.new_zeros(self.weight.shape[:-1])
        self.bias = nn.Parameter(self.prior_bias.clone(), self.weight.requires_grad)
        # An optimiser that was made before the load would never train the new parameter.
        for each in gc.get_objects():
            if issubclass(type(each), torch.optim.Optimizer):
                for group in getattr(each, "param_groups", ()):
                    places = [at for at, held in enumerate(group["params"]) if held is self.weight]
                    for at in places:
                        group["params"].insert(at + 1, self.bias)
                        if names := group.get("param_names"):
                            names.insert(at + 1, names[at].removesuffix("weight") + "bias")
