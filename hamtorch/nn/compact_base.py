"""What the compact layers share: a list of connections, its random start, and its state dict."""

import sys
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from hamtorch.nn.layer import Layer
from hamtorch.nn.lazy_weight import READ_ONLY, LazyWeight
from hamtorch.nn.module import ExactModule
from hamtorch.nn.optimizer_state import replace_data
from hamtorch.nn.rounding import WeightRounding
from hamtorch.sparse.connections import Connections, at_targets
from hamtorch.sparse.products import dense_matrix, widened_sources
from hamtorch.sparse.rounding import as_codes
from hamtorch.sparse.sampling import even_counts, random_sources
from hamtorch.support.checks import check_fits, check_integer
from hamtorch.support.seeds import drawing_device

# The int64 keys that drawing the wiring sorts, with their copies.
_BYTES_PER_DRAWN_CONNECTION = 48


class CompactBase(Layer):
    """A layer that holds only its connections, in compressed sparse rows.

    Attributes:
        offsets: (out + 1,). Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), the input that each reads.
        weights: (connections,), int8 codes or floating-point.
        scale: (out,).
        bias: (out,).
    """

    # Whether it has taken the place of a dense layer, whose holder may read `weight`.
    replaces_dense = False
    offsets: Tensor
    sources: Tensor
    weights: Tensor
    scale: Tensor
    bias: Tensor
    bit_width: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int | None,
        fan_in: int | None,
        trainable: bool,
        bias: bool,
        device: torch.device | str | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(in_features, out_features, device)
        count = 0
        if fan_in is not None:
            count = self.out_features * check_integer("fan_in", fan_in, 1, self.possible_inputs)
            needed = count * _BYTES_PER_DRAWN_CONNECTION
            check_fits(f"a layer of {count:,} connections", needed, "lower its fan_in")
        has_codes = not (trainable or count)
        zeros = self.centre.new_zeros
        self.register_buffer("offsets", zeros(self.out_features + 1, dtype=torch.long))
        self.register_buffer("sources", zeros(count, dtype=torch.int32))
        self.register_buffer("weights", zeros(count, dtype=torch.int8 if has_codes else None))
        self.register_buffer("scale", self.centre.new_ones(self.out_features))
        self.register_buffer("bias", zeros(self.out_features))
        # Zero stands for floating-point weights.
        self.register_buffer("bit_width", self.offsets.new_full((), 8 if has_codes else 0))
        if trainable:
            self.weights = nn.Parameter(zeros(count))
        if trainable and bias:
            self.bias = nn.Parameter(zeros(self.out_features))
        if count and not self.centre.is_meta:
            self._reset_buffer("offsets")
            self._draw_sources(generator)
            self.reset_parameters(generator=generator)

    @property
    def trainable(self) -> bool:
        """Whether the weights are a parameter."""
        return "weights" in self._parameters

    @property
    def bits(self) -> int | None:
        """The bits of a weight, or None for floating-point weights."""
        if (rounding := self._rounding) is not None:
            return rounding.bits
        return None if self.weights.is_floating_point() else int(self.bit_width)

    @property
    def is_plain(self) -> bool:
        """Whether a kernel may stand in for it, and read its tensors as they are."""
        return self._rounding is None and super().is_plain

    @property
    def connections(self) -> int:
        """The number of connections."""
        return self.sources.shape[0]

    @property
    def weight(self) -> Tensor:
        """A copy of the weights, for code that expects a dense layer's.

        It is sparse, (out, in), and has no gradients. After `sparsify`, and in compiled code, it is
        the dense layer's weight instead, with gradients, and is built only if its values are used.
        """
        if torch.compiler.is_compiling():
            return self._dense_weight()
        if self.replaces_dense:
            like = self.weights if self.trainable else self.bias
            return LazyWeight.of(self._dense_weight, self._dense_shape, like)
        connections = self._connections_in_use()
        entries = torch.stack([connections.targets(), connections.sources.long()])
        shape = self.out_features, self.in_features
        return torch.sparse_coo_tensor(
            entries, connections.values().to(self._dtype), shape, check_invariants=True
        )

    @weight.setter
    def weight(self, value: Tensor) -> None:
        # `functional_call` assigns a state's placeholder, and afterwards the copy that it had read.
        if not (isinstance(value, LazyWeight) or value.is_sparse or value.ndim == 0):
            raise AttributeError(READ_ONLY)

    @torch.no_grad()
    def reset_parameters(self, *, generator: torch.Generator | None = None) -> None:
        """Draw the weights, and a trainable bias, as an `nn.Linear` of each neuron's fan-in would.

        Args:
            generator: The source of the draws; torch's default if None.

        Raises:
            ValueError: If the weights are few-bit codes.
        """
        if self.centre.is_meta or self.connections == 0:
            return
        if not self.weights.is_floating_point():
            raise ValueError(f"these weights are {self.bits}-bit codes, which cannot be drawn anew")
        bounds = self.fan_ins().clamp_min(1).rsqrt()
        weight_bounds = at_targets(self.feature_connections(), bounds / self.scale)
        self.weights.copy_(_uniform(weight_bounds, generator))
        if isinstance(self.bias, nn.Parameter):
            self.bias.copy_(_uniform(bounds, generator))

    def feature_connections(self) -> Connections:
        """The connections, sharing this layer's tensors, whatever a subclass does with them."""
        # `functional_call` puts a state's int16 sources in place without `register_buffer`.
        sources = widened_sources(self.sources)
        return Connections(
            self.offsets.diff(), sources, self.weights.detach(), self.scale, self.bias.detach()
        )

    def set_connections(self, connections: Connections) -> None:
        """Hold copies of these connections, in the present dtypes. `rewire` calls this.

        Args:
            connections: They fit the layer's size. A layer of codes takes only such codes.
        """
        weights = connections.weights
        if not self.weights.is_floating_point():
            weights = as_codes(weights, int(self.bit_width))
        self._store(
            connections,
            weights.to(self.weights.dtype),
            connections.scale.to(self.scale.dtype),
            connections.bias.to(self.bias.dtype),
        )

    def weight_storage(self) -> tuple[Tensor, Tensor | None]:
        """The tensor `weights`, and None, as it is in the order of the list."""
        if "weights" not in self._parameters and "weights" not in self._buffers:
            raise ValueError(
                "torch prunes or parametrizes the weights of this compact layer, so its "
                "connections cannot be rewritten; first undo that, as with "
                "torch.nn.utils.prune.remove"
            )
        return self.weights, None

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.offsets.diff()

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self._connections_in_use().norms()

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # A loader may assign the int16 sources of a state dict.
        if name == "sources" and tensor is not None:
            tensor = widened_sources(tensor)
        super().register_buffer(name, tensor, persistent)

    @property
    def _rounding(self) -> WeightRounding | None:
        """What `sparsify(bits=)` gave it."""
        return cast("WeightRounding | None", self._modules.get("rounding"))

    @property
    def _dtype(self) -> torch.dtype:
        """That of the dense layer that it stands for. Casts change only parameters."""
        return self.weights.dtype if self.trainable else self.bias.dtype

    @property
    def _summary_state(self) -> str:
        return "sparse" if self.bit_width.is_meta or not self.bits else f"sparse, {self.bits}-bit"

    @property
    def _dense_shape(self) -> tuple[int, ...]:
        shape = self.out_features, self.in_features
        return shape[::-1] if self.dense_form == "Conv1D" else shape

    def _weights_in_use(self) -> tuple[Tensor, Tensor]:
        """The weights and the scale from which the field is summed, with gradients."""
        rounding = self._rounding
        return (
            (self.weights, self.scale) if rounding is None else rounding(self.weights, self.scale)
        )

    def _connections_in_use(self) -> Connections:
        """`feature_connections`, but after any rounding."""
        connections = self.feature_connections()
        if self._rounding is None:
            return connections
        codes, scale = self._rounding(connections.weights, connections.scale)
        # One bit has no code for a weight of zero, which is as good as absent.
        return connections._replace(weights=codes.to(torch.int8), scale=scale).nonzero()

    def _dense_weight(self) -> Tensor:
        matrix = self._matrix()
        return matrix.T if self.dense_form == "Conv1D" else matrix.view(self._dense_shape)

    def _matrix(self) -> Tensor:
        """The scaled weights as a dense matrix (out, in), with gradients."""
        weights, scale = self._weights_in_use()
        weights = weights.to(torch.promote_types(weights.dtype, scale.dtype))
        matrix = dense_matrix(self.offsets, self.sources, weights, self.in_features)
        return (matrix * scale.unsqueeze(1)).to(self._dtype)

    def _draw_sources(self, generator: torch.Generator | None) -> None:
        counts = even_counts(self.connections, self.out_features)
        sources = random_sources(counts, self.possible_inputs, generator)
        if self.autoassociative:
            sources += sources >= torch.repeat_interleave(counts)
        self.sources.copy_(sources)

    def _store(self, wiring: Connections, weights: Tensor, scale: Tensor, bias: Tensor) -> None:
        """Hold copies of the counts and sources of `wiring`, and of these values."""
        tensors = {
            "offsets": wiring.offsets().long(),
            "sources": wiring.sources.int(),
            "weights": weights,
            "scale": scale,
            "bias": bias,
        }
        for name, tensor in tensors.items():
            copy = tensor.detach().to(self.centre.device, copy=True)
            if name in self._parameters:
                replace_data(self.get_parameter(name), copy)
            else:
                self.register_buffer(name, copy)

    def _wiring_tensors(self) -> list[Tensor]:
        return [self.offsets, self.sources, self.scale]

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return ExactModule._cast(self, name, tensor, cast)

    def _reset_buffer(self, name: str) -> None:
        if name == "offsets":
            self.offsets[0] = 0
            self.offsets[1:] = even_counts(self.connections, self.out_features).cumsum(0)
        elif name == "sources":
            self._draw_sources(None)
        elif name == "weights" and self.weights.is_floating_point():
            self._reset_parameter(name, self.weights)
        elif name == "scale":
            self.scale.fill_(1)
        elif name == "bit_width":
            self.bit_width.fill_(0 if self.weights.is_floating_point() else 8)
        else:
            super()._reset_buffer(name)

    def _reset_parameter(self, name: str, values: Tensor) -> None:
        if self.connections:
            bound = (self.out_features / self.connections) ** 0.5
            values.uniform_(-bound, bound)
        else:
            super()._reset_parameter(name, values)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if keep_vars:
            return
        # Sixteen bits number these inputs, but DDP cannot broadcast a buffer that narrow.
        # They are signed, as torch cannot pickle uint16.
        if self.in_features <= 2**16:
            state[prefix + "sources"] = self.sources.short()
        # `from_pretrained` leaves a dense layer random if its weight is missing, but raises on one
        # of the wrong shape. Programs without such models keep a state of their tensors alone.
        if "transformers.modeling_utils" in sys.modules and not self.centre.is_meta:
            state[prefix + "weight"] = self.centre.new_zeros(())

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        if prefix + "weight" in state and state[prefix + "weight"].ndim == 0:
            del state[prefix + "weight"]
        if prefix + "sources" in state:
            state[prefix + "sources"] = widened_sources(state[prefix + "sources"])
        if self._refuses_state(state, prefix, missing_keys, errors):
            return
        self._resize_for_load(("sources", "weights", "scale", "bias", "centre"), state, prefix)
        if prefix + "rounding.bit_width" in state and self._rounding is None:
            self.rounding = WeightRounding(device=self.centre.device)
        super()._load_from_state_dict(
            state, prefix, metadata, strict, missing_keys, unexpected_keys, errors
        )

    def _state_error(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        names = "offsets", "sources", "weights", "scale", "bias", "centre", "bit_width"
        try:
            self._check_tensors(
                {name: state.get(prefix + name, getattr(self, name)) for name in names}
            )
        except ValueError as error:
            return f"{prefix}offsets, sources and weights do not fit this layer: {error}"
        return None

    def _check_tensors(self, loaded: dict[str, Tensor]) -> None:
        for name in ("offsets", "scale", "bias", "centre", "bit_width"):
            shape, expected = tuple(loaded[name].shape), tuple(getattr(self, name).shape)
            if shape != expected:
                raise ValueError(f"size mismatch for {name}: {shape}, and not {expected}")
        if any(tensor.is_meta for tensor in loaded.values()):
            return
        offsets, weights = loaded["offsets"], loaded["weights"]
        sources = widened_sources(loaded["sources"])
        if sources.is_floating_point() or offsets.is_floating_point():
            raise ValueError("offsets and sources must be integers")
        if offsets[0] != 0:
            raise ValueError("the first offset is not 0")
        connections = Connections(offsets.diff(), sources, weights, loaded["scale"], loaded["bias"])
        if problem := connections._structure_error(self.in_features):
            raise ValueError(problem)
        if not (weights.is_floating_point() or self.trainable):
            as_codes(weights, int(loaded["bit_width"]))


def _uniform(bounds: Tensor, generator: torch.Generator | None) -> Tensor:
    draws = torch.empty(bounds.shape, device=drawing_device(generator))
    return draws.uniform_(-1, 1, generator=generator).to(bounds) * bounds
