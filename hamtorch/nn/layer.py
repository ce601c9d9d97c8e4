"""What a layer is: a field, a list of connections, and whether it is auto-associative."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.masks import prune_mask
from hamtorch.nn.module import ExactModule, check_last_size, is_sharded
from hamtorch.nn.optimizer_state import Optimizers, WeightState
from hamtorch.nn.record import Record
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import (
    Connections,
    at_sources,
    block_diagonal,
    has_duplicates,
    is_self_connection,
    padded_rows,
)
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.products import sparse_linear
from hamtorch.support.checks import check_integer


# Pickles of a layer name this function.
def _keep_forward(layer: nn.Module, inputs: tuple) -> None:
    """Does nothing. Without a hook, torch's transformer reads `weight` and skips `forward`."""


class Layer(ExactModule):
    """Sums a field for each neuron. A layer of your own subclasses this and defines `forward`.

    A memory can then recall with it. Define `connection_list` too, if the field is linear, and it
    can be compacted, and so saved and exported. Define `set_connections` as well, and it can be
    pruned and rewired, and trained by `RecallRule`.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons. If None, the layer is auto-associative: each neuron
            stands for one of the inputs, and patterns are meant to recall themselves.
        device: Where the tensors live.

    Attributes:
        centre: The input that carries no evidence. Unknown positions start from it.
        order: 1 for a field that is linear in the input, 2 for a quadratic one.

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> class Shift(ham.Layer):
        ...     def forward(self, input):
        ...         return input.roll(1, -1)
        >>> ham.AssociativeMemory(Shift(3))(torch.tensor([1.0, -1.0, -1.0])).tolist()
        [-1.0, 1.0, -1.0]
    """

    kind: ClassVar[str]
    order = 1
    # The name of the plain class that `densify` gives it, if there is one.
    dense_form: str | None = None
    # Whether a memory's file holds its patterns, which can be far larger than its connections.
    saves_patterns = True
    centre: Tensor
    is_auto: Tensor

    _computing_methods = ("forward", "features", "masked_weight", "field")
    _own_hooks = (_keep_forward,)
    # torch records this with a state dict. From 2 on, a state that lacks a buffer is partial.
    _version = 2
    # The class that declared each `kind`. A subclass cannot be imported here, so it registers.
    _classes: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls) and cls.__module__.startswith("hamtorch."):
            Layer._classes[cls.kind] = cls

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        # Sources are int32.
        self.in_features = check_integer("in_features", in_features, 1, 2**31 - 1)
        neurons = in_features if out_features is None else out_features
        self.out_features = check_integer("out_features", neurons, 1)
        self._autoassociative = out_features is None
        self.register_buffer("centre", torch.zeros(self.in_features, device=device))
        self.register_buffer("is_auto", torch.full((), self._autoassociative, device=device))
        self.register_forward_pre_hook(_keep_forward)

    @property
    def autoassociative(self) -> bool:
        """Whether patterns are meant to recall themselves. It can be set, and states keep it."""
        return self._autoassociative

    @autoassociative.setter
    def autoassociative(self, autoassociative: bool) -> None:
        if autoassociative and self.in_features != self.out_features:
            raise ValueError(
                f"an auto-associative layer must be square, but this one maps {self.in_features} "
                f"values to {self.out_features}"
            )
        self._autoassociative = bool(autoassociative)
        self.is_auto.fill_(self._autoassociative)

    @property
    def networks(self) -> int | None:
        """The number of networks in an ensemble, or None for a single network."""
        return None

    @property
    def bits(self) -> int | None:
        """The bits of a weight, or None for floating-point weights."""
        return None

    @property
    def connections(self) -> int:
        """The number of connections kept. The two directions of a pair count as two."""
        return len(self.connection_list().sources)

    @property
    def possible_inputs(self) -> int:
        """The connections of an unpruned neuron."""
        return self.in_features - 1 if self.autoassociative else self.in_features

    def connection_list(self) -> Connections:
        """The connections whose weighted sum is the field. It may share this layer's tensors.

        Raises:
            ValueError: If the field is not such a sum of the inputs.
        """
        raise ValueError(
            f"the field of this {type(self).__name__} is not a plain sum over connections, so it "
            "cannot be compacted or exported; a linear layer can define connection_list()"
        )

    def feature_connections(self) -> Connections:
        """The connections that the layer holds, from whatever its weights multiply.

        There are `centre.shape[-1]` such features. Where they are the inputs, this is
        `connection_list`; a `QuadraticLayer`'s are pairs of inputs.
        """
        return self.connection_list()

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.connection_list().counts

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,): how far single inputs move its field."""
        unit_inputs = torch.eye(self.in_features, device=self.centre.device)
        at_zero = self.field(torch.zeros_like(unit_inputs[:1]))
        return (self.field(unit_inputs) - at_zero).detach().norm(dim=0)

    def field(self, states: Tensor) -> Tensor:
        """The field, as exactly as this layer can give it, whatever autocast says.

        Args:
            states: (*, in).

        Returns:
            (*, out), in float64 where the device has it.
        """
        wide = field_dtype(states.device)
        # Only the library's own `forward` is known to take a wider dtype than its weights have.
        dtype = self.centre.dtype if self.overrides("forward") else wide
        if not torch._C._is_any_autocast_enabled():
            return self(states.to(dtype)).to(wide)
        with torch.autocast(states.device.type, enabled=False):
            return self(states.to(dtype)).to(wide)

    def field_function(self) -> FieldFunction:
        """`field` for a slice of the neurons, set up once for any number of calls."""
        return lambda states, neurons: self.field(states)[..., neurons]

    @torch.no_grad()
    def compact(self, bits: int | None = None, *, trainable: bool = False) -> Any:
        """Copy the connections whose weight is not zero.

        Args:
            bits: Round the weights to this many bits, from 1 to 8, neuron by neuron. A memory's
                own `compact` also checks that its patterns survive.
            trainable: Make the weights, and the bias if there is one, parameters.

        Returns:
            A new `CompactLayer`, or `CompactConv2d` for a convolution.

        Raises:
            ValueError: If the layer is an ensemble, or has no `connection_list`.
        """
        layer, _ = Layer._classes["compact"].from_layer(self, bits, trainable)
        return layer

    @torch.no_grad()
    def rewire(self, connections: Connections, optimizer: Optimizers = None) -> Self:
        """Drop and add connections in place, and take gradients and optimisers along.

        The weights stay the `Parameter` that the optimiser holds. A connection that stays keeps
        its gradient and its optimiser state. A new one has no gradient yet, and the state that the
        optimiser gives any weight at its first step: zero, but for Adagrad's initial sum, Rprop's
        step size and ASGD's average, which is the weight. Step counts are shared, and run on.

        Args:
            connections: All that the layer is to have, with their weights, scale and bias. Start
                from `feature_connections()`, and use its `select` and `added`.
            optimizer: The optimiser that trains this layer, or several. A trainable `CompactLayer`
                requires it, as its weights move; pass `[]` if it has none yet.

        Returns:
            This layer.

        Raises:
            ValueError: If the connections do not fit the layer, or the optimiser is missing or
                its state cannot follow them, as with LBFGS. Nothing has changed then.

        Example:
            >>> import torch
            >>> import hamtorch as ham
            >>> dense = ham.HebbianLayer.from_weight([[1.0, -3.0], [2.0, 0.0]])
            >>> layer = dense.compact(trainable=True)
            >>> optimizer = torch.optim.Adam(layer.parameters())
            >>> old = layer.feature_connections()
            >>> new = old.select(old.weights > 0).added([1], [1], 0.5)
            >>> layer.rewire(new, optimizer).linear_weight().tolist()
            [[1.0, 0.0], [2.0, 0.5]]
        """
        self._check_has_values()
        connections = connections.to(self.centre.device)
        self._check_connections(connections)
        weight, old_positions = self.weight_storage()
        state = WeightState(weight, optimizer, is_list=old_positions is None)
        # Copied, since a layer may change the tensors that its list shares.
        old = Connections(*(tensor.clone() for tensor in self.feature_connections()))
        old_positions = None if old_positions is None else old_positions.clone()

        self.set_connections(connections)
        new_weight, new_positions = self.weight_storage()
        if isinstance(weight, nn.Parameter) and new_weight is not weight:
            raise ValueError(
                f"{type(self).__name__}.set_connections replaced the Parameter that optimisers "
                "hold; assign to its .data instead"
            )

        new = self.feature_connections()
        origins = old.find(new.targets(), new.sources)
        staying = (origins >= 0).nonzero()[:, 0]
        origins = origins[staying]
        state.move(
            origins if old_positions is None else old_positions[origins],
            staying if new_positions is None else new_positions[staying],
        )
        return self

    @torch.no_grad()
    def prune(
        self,
        *,
        min_weight: float | None = None,
        fan_in: int | None = None,
        density: float | None = None,
        optimizer: Optimizers = None,
    ) -> Self:
        """Drop connections in place, by the magnitude of their weights and at most one criterion.

        The bias, if there is one, keeps the field at `centre` as it was.

        Args:
            min_weight: Keep weights of at least this magnitude.
            fan_in: Keep each neuron's strongest inputs, this many.
            density: Keep the strongest connections, this share of the possible ones.
            optimizer: The optimiser whose state follows, as in `rewire`, or several.

        Returns:
            This layer.
        """
        criteria: dict[str, Any] = {"min_weight": min_weight, "fan_in": fan_in, "density": density}
        if any(value is not None for value in criteria.values()):
            self._check_has_values()
        choose = partial(prune_mask, possible_inputs=self.possible_inputs, **criteria)
        return self._prune(choose, optimizer)

    def set_connections(self, connections: Connections) -> None:
        """Hold these connections from now on. Override this, and call `rewire`.

        Assign new weights to the parameter's `.data`, so that it stays the same object. If its size
        changes, it must be one-dimensional.

        Args:
            connections: They fit the layer's size. The layer should copy what it keeps.
        """
        raise ValueError(
            f"this {type(self).__name__} cannot drop or add connections; a layer of your own can "
            "define set_connections()"
        )

    def weight_storage(self) -> tuple[Tensor, Tensor | None]:
        """Where the weights of `feature_connections` are held, before their neuron's scale.

        By default that is the attribute `weights`, in the list's order. Override this otherwise.

        Returns:
            The contiguous tensor, and the flat position in it of each connection; or None for the
            positions, if the tensor is the list itself.
        """
        weights = getattr(self, "weights", None)
        if not isinstance(weights, Tensor):
            raise ValueError(
                f"this {type(self).__name__} cannot drop or add connections; a layer of your own "
                "can define set_connections(), and hold `weights` or define weight_storage()"
            )
        return weights, None

    def to_record(self) -> Record:
        """What a memory's file holds of this layer."""
        raise NotImplementedError

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        raise NotImplementedError

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        # Loaders such as Transformers' assign each buffer, and call no other method.
        if name == "is_auto" and type(self.is_auto) is Tensor:
            self._autoassociative = bool(self.is_auto)

    @property
    def _has_bias(self) -> bool:
        """Whether it has a bias. A compact layer without one holds a buffer of zeros."""
        bias = getattr(self, "bias", None)
        return isinstance(bias, nn.Parameter) or (isinstance(bias, Tensor) and bool(bias.any()))

    @property
    def _can_be_rewired(self) -> bool:
        return type(self).set_connections is not Layer.set_connections

    @property
    def _summary_state(self) -> str:
        """How `summary` says that it holds its connections."""
        return "own layer"

    @property
    def _weights_are_a_list(self) -> bool:
        """Whether the weights shift along their tensor as connections come and go."""
        return self.weight_storage()[1] is None

    def _prune(self, choose: Callable[[Tensor, Tensor], Tensor], optimizer: Optimizers) -> Self:
        """Keep what `choose(weights, mask)` marks. All three have a row for each neuron."""
        connections = self.feature_connections()
        values = connections.values()
        rows, is_real = padded_rows(connections, values)
        shape = self.networks or 1, self.out_features, -1
        keep = choose(rows.view(shape), is_real.view(shape)).view_as(is_real)[is_real]
        bias = connections.bias
        if self._has_bias or bias.any():
            joined = block_diagonal(connections, self.networks or 1, self.centre.shape[-1])
            dropped = values.where(~keep, 0) * at_sources(joined, self.centre.flatten())
            bias = (bias + connections.row_sums(dropped)).to(bias.dtype)
        return self.rewire(connections.select(keep)._replace(bias=bias), optimizer)

    def _check_has_values(self) -> None:
        if self.centre.is_meta:
            raise ValueError(
                f"this {type(self).__name__} is on the meta device, so it has no weights to prune, "
                "rewire or compact; load or initialise them first"
            )
        if is_sharded(self):
            raise ValueError(
                f"this {type(self).__name__} is sharded among processes, so it cannot be pruned, "
                "rewired or compacted; do that before fully_shard, or on a copy of the full state"
            )

    def _to_features(self, input: Tensor) -> Tensor:
        """What the sources of `feature_connections` index: (*, in) gives (*, features)."""
        return input

    def _to_neurons(self, output: Tensor) -> Tensor:
        """An output as (*, out), with the leading dimensions that `_to_features` gives."""
        return output

    def _field_of(self, connections: Connections, input: Tensor, *_: Any) -> Tensor:
        """What other connections, but for their scale and bias, would add to a call's output."""
        offsets, sources, weights = connections.offsets(), connections.sources, connections.weights
        return sparse_linear(self._to_features(input), offsets, sources, weights)

    def _wiring_tensors(self) -> list[Tensor]:
        """Tensors that change whenever the list does, but for its weights and bias."""
        connections = self.feature_connections()
        return [connections.counts, connections.sources, connections.scale]

    def _check_connections(self, connections: Connections) -> None:
        neurons = (self.networks or 1) * self.out_features
        if connections.counts.shape != (neurons,):
            raise ValueError(
                f"this layer needs connections for {neurons:,} neurons, "
                f"got {connections.counts.numel():,}"
            )
        connections.check(self.centre.shape[-1])
        if has_duplicates(connections):
            raise ValueError("a neuron lists one of its inputs twice")
        if self.possible_inputs < self.centre.shape[-1]:
            # A layer may have been built with self-connections, and those can stay.
            loops = connections.select(is_self_connection(connections, self.out_features))
            if (self.feature_connections().find(loops.targets(), loops.sources) < 0).any():
                raise ValueError(
                    "a neuron of an auto-associative layer cannot be given its own input; leave "
                    "that connection out, or set autoassociative = False"
                )

    def _check_input(self, input: Tensor) -> None:
        check_last_size("input", input, self.in_features)

    def _sample_input(self) -> Tensor:
        # Varied values of both signs, without drawing random numbers.
        rows = torch.arange(4 * self.in_features, device=self.centre.device).sin().view(4, -1)
        return rows.to(self.centre.dtype).expand(*self.centre.shape[:-1], -1, -1)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return cast if tensor.is_floating_point() else super()._cast(name, tensor, cast)

    def _reset_buffer(self, name: str) -> None:
        if name == "is_auto":
            self.is_auto.fill_(self.autoassociative)
        else:
            super()._reset_buffer(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "is_auto" not in self._buffers:
            self._upgrade_v1_pickle()
            is_auto = torch.tensor(self._autoassociative, device=self.centre.device)
            self.register_buffer("is_auto", is_auto)
            self.register_forward_pre_hook(_keep_forward)
        elif "autoassociative" in state:
            # Format 2 had a plain attribute, which the buffer did not follow.
            is_square = self.in_features == self.out_features
            self.autoassociative = vars(self).pop("autoassociative") and is_square

    def _upgrade_v1_pickle(self) -> None:
        """Set what a layer that was pickled with format version 1 lacks."""

    def _v1_is_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        """What a state dict of format version 1, which did not say, is taken to be."""
        return self.autoassociative

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        key = prefix + "is_auto"
        may_be_v1 = metadata.get("version", 1) < 2 and prefix + "centre" in state
        if key not in state and may_be_v1:
            state[key] = torch.tensor(self._v1_is_autoassociative(state, prefix), device="cpu")
        if key in state and not state[key].is_meta:
            self._autoassociative = bool(state[key])
        super()._load_from_state_dict(state, prefix, metadata, *args)
