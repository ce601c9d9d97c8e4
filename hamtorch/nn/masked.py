"""What the trainable layers share: a weight, a mask, a bias and the prior they started from."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.fields import linear_field
from hamtorch.nn.layer import Layer
from hamtorch.nn.optimizer_state import Optimizers, WeightState
from hamtorch.nn.record import Record, connections_record, read_connections
from hamtorch.patterns.coercion import Values, as_patterns, as_targets
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.masking import masked, masked_for_product
from hamtorch.support.checks import check_fits, check_number
from hamtorch.support.seeds import drawing_device

# The weight, its prior, the mask, and the float64 copies that building and recall make.
_BYTES_PER_WEIGHT = 40
_BUFFERS = ("mask", "centre", "prior_weight", "prior_bias", "is_auto")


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


def _drop_weights(
    weight: Tensor, bias: Tensor | None, old_mask: Tensor, keep: Tensor, centre: Tensor
) -> None:
    """Zero the weights outside `keep` in place, and move their field at `centre` into the bias."""
    if bias is not None:
        bias += linear_field(centre, torch.where(old_mask & ~keep, weight, 0))
    weight.masked_fill_(~(old_mask & keep), 0)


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
        biases = zeros.new_zeros(self.out_features) if bias else None
        self._start_from(zeros, self._full_mask(zeros), biases)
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

    def _full_mask(self, weight: Tensor) -> Tensor:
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
        self.register_buffer("mask", kept)
        self.register_buffer("prior_weight", prior)
        self.register_buffer("prior_bias", prior_bias)
        self.centre = weight.new_zeros(*weight.shape[:-2], weight.shape[-1])
        if centre is not None:
            self.centre.copy_(centre.detach())
        return self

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
        return int(self._kept.count_nonzero())

    @property
    def density(self) -> float:
        """The share of the possible connections that is kept."""
        possible = self.possible_inputs * self.mask[..., 0].numel()
        if self.possible_inputs < self.mask.shape[-1]:
            # A layer that was declared auto-associative may still have self-connections.
            possible += int(self._kept.diagonal(dim1=-2, dim2=-1).count_nonzero())
        return self.connections / max(1, possible)

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self._kept.sum(-1)

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self.masked_weight.detach().to(field_dtype(self.weight.device)).norm(dim=-1)

    def features(self, input: Tensor) -> Tensor:
        """What the weights multiply. A subclass may override it.

        Args:
            input: (*, in).

        Returns:
            (*, features); by default the input itself.
        """
        return input

    def feature_connections(self) -> Connections:
        """The kept connections, from `features(input)`."""
        weight = self.masked_weight if self.overrides("masked_weight") else self.weight
        return Connections.from_rows(weight, self._kept, self.bias)

    def field_function(self) -> FieldFunction:
        """The field as a function, with the mask applied once for any number of calls."""
        if not self.is_plain:
            return super().field_function()
        dtype = field_dtype(self.weight.device)
        weight = self.masked_weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)

        def field(states: Tensor, neurons: slice) -> Tensor:
            biases = None if bias is None else bias[..., neurons]
            return linear_field(self.features(states), weight[..., neurons, :], biases)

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
        if "masked_weight" in self._users_attributes:
            weight = self.masked_weight
        else:
            weight = masked_for_product(weight, mask)
        if input.dtype != weight.dtype:
            dtype = torch.promote_types(input.dtype, weight.dtype)
            input, weight = input.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if self.autoassociative and torch._C._is_any_autocast_enabled():
            # Half precision would move a memory's fields across their thresholds.
            with torch.autocast(input.device.type, enabled=False):
                return linear_field(self.features(input), weight, bias)
        return linear_field(self.features(input), weight, bias)

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw the kept weights and the bias as `nn.Linear` does. They become the prior.

        Args:
            generator: The source of the draws; torch's default if None.
        """
        if self.weight.is_meta:
            return
        bound = 1 / math.sqrt(self.mask.shape[-1])
        device = self.weight.device if generator is None else generator.device
        self.weight.copy_(self.weight.to(device).uniform_(-bound, bound, generator=generator))
        self.prior_weight.copy_(self.weight.masked_fill_(~self.mask, 0))
        if self.bias is not None and self.prior_bias is not None:
            self.bias.copy_(self.bias.to(device).uniform_(-bound, bound, generator=generator))
            self.prior_bias.copy_(self.bias)

    @torch.no_grad()
    def reset_to_prior(self) -> Self:
        """Go back to the weights and bias that the layer was built with, on the present mask."""
        self.weight.copy_(masked(self.prior_weight, self.mask))
        if self.bias is not None and self.prior_bias is not None:
            self.bias.copy_(self.prior_bias)
        return self

    @torch.no_grad()
    def reset_to_random(
        self, bound: float = 0.1, *, generator: torch.Generator | None = None
    ) -> Self:
        """Draw the kept weights uniformly, and zero the bias. The prior stays.

        Args:
            bound: The weights lie between -bound and bound.
            generator: The source of the draws; torch's default if None.

        Returns:
            This layer.
        """
        bound = check_number("bound", bound)
        draws = torch.empty(self.weight.shape, device=drawing_device(generator))
        self.weight.copy_(draws.uniform_(-bound, bound, generator=generator))
        self.weight.masked_fill_(~self.mask, 0)
        if self.bias is not None:
            self.bias.zero_()
        return self

    @torch.no_grad()
    def restrict(self, mask: Tensor, optimizer: Optimizers = None) -> Self:
        """Drop, in place, every connection outside a mask, from the weights and from the prior.

        The bias, if there is one, keeps the field at `centre` as it was. This is `rewire` for
        dropping alone, which need not list a matrix that may be nearly full.

        Args:
            mask: Boolean (out, features), False where a connection must go.
            optimizer: The optimiser whose state follows, as in `rewire`, or several.

        Returns:
            This layer.
        """
        # A weight that torch parametrizes or prunes is computed, so it has no state of its own.
        is_parameter = isinstance(self.weight, nn.Parameter)
        state = WeightState(self.weight, optimizer) if is_parameter else None
        _drop_weights(self.weight, self.bias, self.mask, mask, self.centre)
        _drop_weights(self.prior_weight, self.prior_bias, self.mask, mask, self.centre)
        self.mask &= mask
        if state is not None:
            state.restrict(self.mask)
        return self

    @torch.no_grad()
    def set_connections(self, connections: Connections) -> None:
        """Write connections into the mask, the weight and the bias. `rewire` calls this.

        Those that go leave the prior too.

        Args:
            connections: They fit the layer's size.
        """
        if self.bias is None and connections.bias.any():
            raise ValueError("these connections have a bias, so build the layer with bias=True")
        positions = connections.targets() * self.mask.shape[-1] + connections.sources
        mask = self.mask.new_zeros(self.mask.shape)
        mask.view(-1)[positions] = True
        _drop_weights(self.prior_weight, self.prior_bias, self.mask, mask, self.centre)
        self.mask.copy_(mask)
        self.weight.zero_().view(-1)[positions] = connections.values().to(self.weight.dtype)
        if self.bias is not None:
            self.bias.copy_(connections.bias.view_as(self.bias))

    def weight_storage(self) -> tuple[Tensor, Tensor | None]:
        """The parameter `weight`, and the flat position in it of each kept connection."""
        is_stored = isinstance(self.weight, nn.Parameter) and not self.overrides("masked_weight")
        if not (is_stored and self.weight.is_contiguous()):
            raise ValueError(
                f"the weights of this {type(self).__name__} are not a plain, contiguous Parameter, "
                "so its connections cannot be rewritten; first undo any pruning or normalising of "
                "torch's, as with torch.nn.utils.prune.remove"
            )
        return self.weight, self.mask.flatten().nonzero()[:, 0]

    def select(self, networks: int | slice) -> Self:
        """Copy part of an ensemble.

        Args:
            networks: The index of one network, or a slice of them.

        Returns:
            A single network for an index, and an ensemble for a slice.
        """
        if self.networks is None:
            raise ValueError("select needs an ensemble, but this layer is a single network")
        # `deepcopy` takes what its memo holds in place of a copy.
        memo: dict[int, Any] = {}
        for tensor in (*self.parameters(), *self.buffers()):
            part = (tensor.detach()[networks] if tensor.ndim else tensor).clone()
            memo[id(tensor)] = nn.Parameter(part) if isinstance(tensor, nn.Parameter) else part
        return copy.deepcopy(self, memo)

    def to_record(self) -> Record:
        """The kept weights and the bias. The prior is left out."""
        record = connections_record(self.feature_connections(), self.centre, None)
        if self.bias is not None:
            record.tensors["bias"] = self.bias
        return record

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        header, tensors = record
        features = cls._feature_count(size)
        connections = read_connections(record, features)
        if header["autoassociative"] and len(connections.counts) != size:
            raise ValueError(
                f"its shape needs {size:,} neurons, but it has {len(connections.counts):,}"
            )
        check_dense_fits(len(connections.counts) * features)
        weight, mask = connections.dense(features)
        return cls._from_tensors(
            size,
            header["autoassociative"],
            weight.to(connections.weights.dtype),
            mask,
            tensors.get("bias"),
            tensors["centre"],
        )

    def extra_repr(self) -> str:
        networks = "" if self.networks is None else f"networks={self.networks}, "
        connections = "" if self.mask.is_meta else f", connections={self.connections}"
        return (
            f"{networks}in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}{connections}"
        )

    def _to_features(self, input: Tensor) -> Tensor:
        return self.features(input)

    def _matrix(self) -> Tensor:
        return self.masked_weight

    @property
    def _summary_state(self) -> str:
        return "masked"

    def _wiring_tensors(self) -> list[Tensor]:
        return [self.mask]

    @property
    def _weights_are_a_list(self) -> bool:
        return False

    @property
    def _kept(self) -> Tensor:
        """`mask`, less what `torch.nn.utils.prune` hides at present."""
        torch_mask = self._buffers.get("weight_mask")
        return self.mask if torch_mask is None else self.mask & (torch_mask != 0)

    def _prune(self, choose: Callable[[Tensor, Tensor], Tensor], optimizer: Optimizers) -> Self:
        return self.restrict(choose(self.weight, self._kept), optimizer)

    def __delattr__(self, name: str) -> None:
        # `prune.remove` deletes the computed weight just before torch's mask, which is then final.
        if name == "weight" and "weight_mask" in self._buffers:
            self.mask = self._kept
        super().__delattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self.weight.new_empty(0)).dtype
        if dtype.is_floating_point and dtype != self.weight.dtype and not self.weight.is_meta:
            largest = max(parameter.abs().max().item() for parameter in self.parameters())
            if largest > torch.finfo(dtype).max:
                raise ValueError(f"{dtype} cannot hold this layer, whose values reach {largest:g}")
        return super()._apply(fn, recurse)

    def _reset_buffer(self, name: str) -> None:
        if name == "mask":
            self.mask.copy_(self._full_mask(self.mask))
        else:
            super()._reset_buffer(name)

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        bound = 1 / math.sqrt(self.mask.shape[-1])
        values.uniform_(-bound, bound)

    def _upgrade_v1_pickle(self) -> None:
        self.out_features = self.mask.shape[-2]
        lacks_own_input = vars(self).pop("inputs_each") < self.in_features
        is_square = self.out_features == self.in_features
        self._autoassociative = is_square and (self.order == 2 or lacks_own_input)

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if self.bias is None and prefix + "bias" in state:
            self._add_bias()
            # With `assign=True`, torch itself requires that optimisers be made afterwards.
            if not metadata.get("assign_to_params_buffers"):
                warnings.warn(
                    f"loading {prefix}bias gave this {type(self).__name__} a new parameter, which "
                    "an optimiser made earlier will not train; build the layer with bias=True",
                    stacklevel=2,
                )
        has_buffers = any(prefix + name in state for name in _BUFFERS)
        is_ours = has_buffers or metadata.get("version", 1) >= Layer._version
        if prefix + "weight" in state and not is_ours:
            self._complete_linear_state(state, prefix)
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _state_error(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        for name, tensor in (self._parameters | self._buffers).items():
            incoming = state.get(prefix + name)
            if tensor is not None and incoming is not None and incoming.shape != tensor.shape:
                return (
                    f"size mismatch for {prefix}{name}, which has shape {tuple(incoming.shape)} "
                    f"and not {tuple(tensor.shape)}"
                )
        return None

    def _add_bias(self) -> None:
        self.prior_bias = self.weight.new_zeros(self.weight.shape[:-1])
        self.bias = nn.Parameter(self.prior_bias.clone(), self.weight.requires_grad)

    def _complete_linear_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add this layer's buffers to a state of parameters alone, such as an `nn.Linear`'s."""
        weight, bias = state[prefix + "weight"], state.get(prefix + "bias")
        mask, centre, prior = self.mask, self.centre, self.prior_weight
        if mask.is_meta:
            mask = self._full_mask(weight)
            centre = torch.zeros_like(weight[0])
            prior = weight.clone()
        autoassociative = self.autoassociative
        is_unpruned = mask.shape == weight.shape and torch.equal(mask, self._full_mask(mask))
        if is_unpruned and weight[~mask.to(weight.device)].any():
            # Neurons that read their own inputs are not an auto-associative layer's.
            mask = torch.ones_like(mask)
            autoassociative = False
        state[prefix + "mask"] = mask
        state[prefix + "centre"] = centre
        state[prefix + "prior_weight"] = prior
        state[prefix + "is_auto"] = mask.new_full((), autoassociative)
        if bias is not None and self.prior_bias is not None:
            is_meta = self.prior_bias.is_meta
            state[prefix + "prior_bias"] = bias.clone() if is_meta else self.prior_bias
