"""What a layer is: a field, a list of connections, and whether it is auto-associative."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from hamtorch.nn.attention import serve_attention
from hamtorch.nn.module import ExactModule
from hamtorch.nn.record import Record
from hamtorch.patterns.precision import field_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.support.checks import check_integer

if TYPE_CHECKING:
    from hamtorch.nn.compact import CompactLayer


class Layer(ExactModule):
    """Sums a field for each neuron. A layer of your own subclasses this and defines `forward`.

    A memory can then recall with it. Define `connection_list` too, if the field is linear, and it
    can be compacted, and so saved and exported.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons. If None, the layer is auto-associative: each neuron
            stands for one of the inputs, and patterns are meant to recall themselves.
        device: Where the tensors live.

    Attributes:
        autoassociative: That fact, which a `state_dict` and a saved file both keep.
        centre: The input that carries no evidence. Unknown positions start from it.
        order: 1 for a field that is linear in the input, 2 for a quadratic one.
    """

    kind: ClassVar[str]
    order = 1
    # Whether a memory's file holds its patterns, which can be far larger than its connections.
    saves_patterns = True
    _defining = ("forward", "features", "masked_weight", "field")
    centre: Tensor
    is_auto: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.in_features = check_integer("in_features", in_features, 1, 2**31 - 1)
        self.autoassociative = out_features is None
        neurons = in_features if out_features is None else out_features
        self.out_features = check_integer("out_features", neurons, 1)
        self.register_buffer("centre", torch.zeros(self.in_features, device=device))
        self.register_buffer("is_auto", torch.full((), self.autoassociative, device=device))
        self.register_forward_pre_hook(_keep_forward)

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

    def connection_list(self) -> Connections:
        """The connections whose weighted sum is the field. It may share this layer's tensors."""
        raise ValueError(
            f"the field of this {type(self).__name__} is not a plain sum over connections, so it "
            "cannot be compacted or exported; a linear layer can define connection_list()"
        )

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.connection_list().counts

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,): how far single inputs move its field."""
        units = torch.eye(self.in_features, device=self.centre.device)
        return (self.field(units) - self.field(0 * units[:1])).detach().norm(dim=0)

    def field(self, states: Tensor) -> Tensor:
        """The field of `states` (*, in), as exactly as this layer can give it."""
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

    def field_tensors(self) -> list[Tensor]:
        """The weights, then all else that the field depends on, if kernels may stand in for it."""
        return []

    def matrix(self) -> tuple[Tensor, Tensor] | None:
        """The weight (out, in) and bias, if one dense product is the quickest way to the field."""
        return None

    @torch.no_grad()
    def compact(self, bits: int | None = None, *, trainable: bool = False) -> "CompactLayer":
        """A copy that holds only the connections whose weight is not zero.

        Args:
            bits: Round the weights to 8, 4, 2 or 1 bits, neuron by neuron. A memory's own
                `compact` also checks that its patterns survive.
            trainable: Make the weights, and the bias if there is one, parameters.
        """
        from hamtorch.nn.compact import CompactLayer

        return CompactLayer.from_layer(self, bits, trainable)[0]

    def to_record(self) -> Record:
        """What a memory's file holds of this layer."""
        raise NotImplementedError

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        raise NotImplementedError

    def _check_input(self, input: Tensor) -> None:
        if not torch.jit.is_tracing() and (input.ndim == 0 or input.size(-1) != self.in_features):
            raise ValueError(
                f"input must have shape (*, {self.in_features}), got {tuple(input.shape)}"
            )

    def _sample_input(self) -> Tensor:
        rows = torch.arange(4 * self.in_features, device=self.centre.device).sin().view(4, -1)
        return rows.to(self.centre.dtype).expand(*self.centre.shape[:-1], -1, -1)

    def _own_hooks(self) -> tuple[Callable, ...]:
        return (_keep_forward,)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return cast if tensor.is_floating_point() else super()._cast(name, tensor, cast)

    def _restore_buffers(self) -> None:
        self.is_auto.fill_(self.autoassociative)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "is_auto" not in self._buffers:
            self._upgrade_pickle()
            self.register_buffer(
                "is_auto", torch.tensor(self.autoassociative, device=self.centre.device)
            )
            self.register_forward_pre_hook(_keep_forward)

    def _upgrade_pickle(self) -> None:
        """Set what a whole layer of format 1, as `torch.save(model)` wrote it, did not have."""

    def _was_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        """What a state dict of format 1, which did not say, is taken to be."""
        return self.autoassociative

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "is_auto" not in state:
            state[prefix + "is_auto"] = torch.tensor(
                self._was_autoassociative(state, prefix), device="cpu"
            )
        if not state[prefix + "is_auto"].is_meta:
            self.autoassociative = bool(state[prefix + "is_auto"])
        super()._load_from_state_dict(state, prefix, *args)


def _keep_forward(layer: Layer, inputs: tuple) -> None:
    """Does nothing. Without a hook, torch's transformer reads `weight` and skips `forward`."""


torch.nn.modules.module.register_module_module_registration_hook(serve_attention)
