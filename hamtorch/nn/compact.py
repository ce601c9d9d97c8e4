"""The layer that holds only its kept connections."""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.masks import other_neurons, strongest
from hamtorch.maths.priors import hebb
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import check_dense_fits, inputs_and_targets
from hamtorch.nn.module import ExactModule
from hamtorch.nn.optimizer_state import replace_data
from hamtorch.nn.record import Record, connections_record, read_connections
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.products import dense_matrix, sparse_linear, widened_sources
from hamtorch.sparse.rounding import as_codes
from hamtorch.support.checks import check_integer
from hamtorch.support.progress import progress_bar

# `from_patterns` holds this many dense weights at a time: 8 MB in float32.
_BLOCK_WEIGHTS = 2**21


class CompactLayer(Layer):
    """A sparse layer: h_i = scale_i × (sum of weight × input over i's connections) + bias_i.

    `layer.compact()`, `memory.compact()`, `store(..., bits=)` and `from_patterns` build one. The
    constructor gives a layer with no connections, which can load any state dict of its size.
    Gradients pass through to the input. Casts such as `.half()` change only its parameters.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons; by default the same, and auto-associative.
        trainable: Whether `weights` is a parameter.
        bias: Whether `bias` is one too, in a trainable layer.
        device: Where the tensors live.

    Attributes:
        offsets: (out + 1,). Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), the input that each reads.
        weights: (connections,), int8 codes, or floating-point if `bits` is None.
        scale: (out,).
        bias: (out,).

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> import torch
        >>> import hamtorch as ham
        >>> pruned = ham.HebbianLayer.from_linear(torch.nn.Linear(100, 10), fan_in=5)
        >>> small = pruned.compact(trainable=True)
        >>> [tuple(parameter.shape) for parameter in small.parameters()]
        [(50,), (10,)]
    """

    kind = "compact"
    saves_patterns = False
    offsets: Tensor
    sources: Tensor
    weights: Tensor
    scale: Tensor
    bias: Tensor
    bit_width: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        trainable: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, device)
        zeros = self.centre.new_zeros
        self.register_buffer("offsets", zeros(self.out_features + 1, dtype=torch.long))
        self.register_buffer("sources", zeros(0, dtype=torch.int32))
        self.register_buffer("weights", zeros(0, dtype=torch.int8))
        self.register_buffer("scale", self.centre.new_ones(self.out_features))
        self.register_buffer("bias", zeros(self.out_features))
        # Zero stands for floating-point weights.
        self.register_buffer("bit_width", self.offsets.new_full((), 0 if trainable else 8))
        if trainable:
            self.weights = nn.Parameter(zeros(0))
        if trainable and bias:
            self.bias = nn.Parameter(zeros(self.out_features))

    @classmethod
    def from_connections(
        cls,
        connections: Connections,
        centre: Tensor,
        bits: int | None,
        *,
        autoassociative: bool | None = None,
        trainable: bool = False,
        bias: bool = True,
    ) -> Self:
        """Build a layer from copies of a list's tensors.

        Args:
            connections: Those of one network.
            centre: The input that carries no evidence, (in,). It gives the size and the device.
            bits: 8, 4, 2 or 1 if the weights are integer codes of that many bits, or else None.
                `connections.rounded` makes such codes.
            autoassociative: Whether patterns are meant to recall themselves; by default, whether
                the layer is square and no neuron reads its own input.
            trainable: Whether `weights` is a parameter.
            bias: Whether `bias` is one too, in a trainable layer.

        Returns:
            The layer.

        Raises:
            ValueError: If the connections do not fit the size, or the weights do not fit `bits`.
        """
        size, neurons = len(centre), len(connections.counts)
        connections.check(size)
        if bits is not None and trainable:
            raise ValueError(f"bits={bits} needs frozen weights; trainable ones take bits=None")
        if autoassociative is None:
            autoassociative = not _reads_itself(connections.counts, connections.sources)
        out_features = None if autoassociative and size == neurons else neurons
        layer = cls(size, out_features, trainable=trainable, bias=bias, device=centre.device)
        layer.bit_width.fill_(bits or 0)
        layer.centre = centre.detach().to(holding_dtype(centre, centre.dtype), copy=True)
        weights, scale, biases = connections.weights, connections.scale, connections.bias
        if bits is None:
            weights = weights.to(holding_dtype(weights, weights.dtype))
        else:
            weights = as_codes(weights, bits)
        layer._store(
            connections,
            weights,
            scale.to(holding_dtype(scale, scale.dtype)),
            biases.to(holding_dtype(biases, biases.dtype)),
        )
        return layer

    @classmethod
    def from_layer(cls, layer: Layer, bits: int | None, trainable: bool) -> tuple[Self, bool]:
        """Do what `layer.compact` does, and say whether it was exact.

        Args:
            layer: One network that has a `connection_list`.
            bits: Round the weights to 8, 4, 2 or 1 bits, or keep them if None.
            trainable: Make the weights, and the bias if there is one, parameters.

        Returns:
            The compact layer, and whether rounding left every weight as it was.
        """
        layer._check_has_values()
        if layer.networks is not None:
            raise ValueError("this needs one network; pick one with layer.select(index)")
        if trainable and bits is not None:
            raise ValueError("trainable weights are floating-point, so leave out bits=")
        connections = layer.connection_list().nonzero()
        exact = True
        if bits is not None:
            connections, exact = connections.rounded(bits, layer.centre)
        elif trainable:
            dtype = torch.promote_types(connections.weights.dtype, connections.bias.dtype)
            connections = connections._replace(
                weights=connections.values().to(dtype), scale=torch.ones_like(connections.scale)
            )
        compact = cls.from_connections(
            connections,
            layer.centre,
            bits,
            autoassociative=layer.autoassociative,
            trainable=trainable,
            bias=layer._has_bias or bool(connections.bias.any()),
        )
        return compact, exact

    @classmethod
    def from_patterns(
        cls, patterns: Values, *, fan_in: int, bits: int | None = 8, progress: bool | None = None
    ) -> Self:
        """Build the untrained, pruned Hebbian layer a block of neurons at a time.

        It equals `HebbianLayer.from_patterns(patterns, fan_in=fan_in)` but never holds size².

        Args:
            patterns: Shape (count, size).
            fan_in: Keep each neuron's strongest inputs, this many.
            bits: The bits of a weight: 8, 4, 2 or 1, or None for floating-point.
            progress: Whether to show a progress bar; by default, only on a terminal.

        Returns:
            A frozen, auto-associative layer on the patterns' device.

        Raises:
            ValueError: If the weights do not fit `bits` exactly.
        """
        inputs, _ = inputs_and_targets(patterns, None, ensemble=False)
        size, device = inputs.shape[1], inputs.device
        fan_in = check_integer("fan_in", fan_in, 1, size - 1)
        largest_weight = len(inputs) * inputs.to(field_dtype(device)).abs().max().square()
        inputs = inputs.to(holding_dtype(largest_weight, inputs.dtype))
        blocks = []
        with (
            progress_bar(size, "build", "neuron", progress) as bar,
            torch.autocast(device.type, enabled=False),
        ):
            for neurons in torch.arange(size, device=device).split(max(1, _BLOCK_WEIGHTS // size)):
                weight = hebb(inputs, inputs[:, neurons])
                mask = strongest(weight, other_neurons(neurons, size), fan_in, neurons)
                block = Connections.from_rows(weight, mask)
                if bits is not None:
                    block, exact = block.rounded(bits, inputs.new_zeros(size))
                    if not exact:
                        raise ValueError(
                            f"these Hebbian weights do not fit {bits} bits; use bits=None, "
                            f"or store(..., bits={bits})"
                        )
                blocks.append(block)
                bar.update(len(neurons))
        return cls.from_connections(Connections.join(blocks), inputs.new_zeros(size), bits)

    @property
    def trainable(self) -> bool:
        """Whether the weights are a parameter."""
        return "weights" in self._parameters

    @property
    def bits(self) -> int | None:
        """The bits of a weight, or None for floating-point weights."""
        return None if self.weights.is_floating_point() else int(self.bit_width)

    @property
    def connections(self) -> int:
        """The number of connections."""
        return self.sources.shape[0]

    @property
    def weight(self) -> Tensor:
        """A sparse copy (out, in) of the weights, for code that expects an `nn.Linear`'s."""
        connections = self.connection_list()
        entries = torch.stack([connections.targets(), connections.sources.long()])
        shape = self.out_features, self.in_features
        return torch.sparse_coo_tensor(
            entries, connections.values().to(self.bias), shape, check_invariants=True
        )

    def connection_list(self) -> Connections:
        """The connections, sharing this layer's tensors."""
        if self.overrides(*self._computing_methods) or self._hooks_change_output():
            return super().connection_list()
        return self.feature_connections()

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
            connections: They fit the layer's size. A few-bit layer takes only its own codes.
        """
        bits, weights = self.bits, connections.weights
        self._store(
            connections,
            weights.to(self.weights.dtype) if bits is None else as_codes(weights, bits),
            connections.scale.to(self.scale.dtype),
            connections.bias.to(self.bias.dtype),
        )

    def weight_storage(self) -> tuple[Tensor, Tensor | None]:
        """The tensor `weights`, and None, as it is in the order of the list."""
        if "weights" not in self._parameters and "weights" not in self._buffers:
            raise ValueError(
                "torch prunes or parametrizes the weights of this CompactLayer, so its connections "
                "cannot be rewritten; first undo that, as with torch.nn.utils.prune.remove"
            )
        return self.weights, None

    def linear_weight(self) -> Tensor:
        """The weight (out, in) of the `nn.Linear` that gives the same field, with gradients."""
        weights = self.weights.to(torch.promote_types(self.weights.dtype, self.scale.dtype))
        matrix = dense_matrix(self.offsets, self.sources, weights, self.in_features)
        return (matrix * self.scale.unsqueeze(1)).to(self.bias.dtype)

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.offsets.diff()

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self.feature_connections().norms()

    def field_function(self) -> FieldFunction:
        """`field` for a slice of the neurons, which reads only their connections."""
        all_neurons = super().field_function()
        if not self.is_plain:
            return all_neurons
        dtype = field_dtype(self.offsets.device)
        # Read once, or a device would make the host wait at every neuron.
        host_offsets = cache(self.offsets.tolist)
        sources = widened_sources(self.sources)

        def field(states: Tensor, neurons: slice) -> Tensor:
            if neurons.start is None:
                return all_neurons(states, neurons)
            sums = []
            for start, stop in pairwise(host_offsets()[neurons.start : neurons.stop + 1]):
                inputs = states.index_select(-1, sources[start:stop]).to(dtype)
                sums.append(inputs @ self.weights[start:stop].to(dtype))
            scale = self.scale[neurons].to(dtype)
            return torch.stack(sums, -1) * scale + self.bias[neurons].to(dtype)

        return field

    @torch.no_grad()
    def dense(self) -> HebbianLayer:
        """A `HebbianLayer` with the same connections and field."""
        check_dense_fits(self.in_features * self.out_features)
        weight, mask = self.connection_list().dense(self.in_features)
        bias = self.bias if self._has_bias else None
        return HebbianLayer.from_weight(
            weight, mask=mask, bias=bias, centre=self.centre, autoassociative=self.autoassociative
        )

    def forward(self, input: Tensor) -> Tensor:
        """The field (*, out) of `input` (*, in)."""
        if input.is_nested:
            fields = [self.forward(sequence) for sequence in input.unbind()]
            return torch.nested.as_nested_tensor(fields, layout=input.layout)
        self._check_input(input)
        return sparse_linear(input, self.offsets, self.sources, self.weights, self.scale, self.bias)

    def to_record(self) -> Record:
        """The connections, with few-bit weights packed."""
        connections = self.connection_list()
        if self.bits is not None:
            # Packing would turn an edited weight that does not fit into another.
            as_codes(connections.weights, self.bits)
        header, tensors = connections_record(connections, self.centre, self.bits)
        tensors.update(scale=connections.scale, bias=connections.bias)
        return Record(header | {"parameters": list(self._parameters)}, tensors)

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        header, tensors = record
        connections = read_connections(record, size)._replace(
            scale=tensors["scale"], bias=tensors["bias"]
        )
        return cls.from_connections(
            connections,
            tensors["centre"],
            header["bits"],
            autoassociative=header["autoassociative"],
            trainable="weights" in header["parameters"],
            bias="bias" in header["parameters"],
        )

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        # A loader may assign the int16 sources of a state dict.
        if name == "sources" and tensor is not None:
            tensor = widened_sources(tensor)
        super().register_buffer(name, tensor, persistent)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"connections={self.connections}"
        )
        if self.trainable:
            return f"{text}, trainable=True"
        return text if self.bit_width.is_meta else f"{text}, bits={self.bits}"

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
        if name == "scale":
            self.scale.fill_(1)
        elif name == "bit_width":
            self.bit_width.fill_(0 if self.weights.is_floating_point() else 8)
        else:
            super()._reset_buffer(name)

    def _v1_is_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        offsets, sources = state.get(prefix + "offsets"), state.get(prefix + "sources")
        if offsets is None or sources is None or self.in_features != self.out_features:
            return self.autoassociative
        return not _reads_itself(offsets.diff(), sources)

    def _upgrade_v1_pickle(self) -> None:
        self.sources = widened_sources(self.sources)
        is_square = self.in_features == self.out_features
        self._autoassociative = is_square and not _reads_itself(self.offsets.diff(), self.sources)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        # Sixteen bits number these inputs, but DDP cannot broadcast a buffer that narrow.
        # They are signed, as torch cannot pickle uint16.
        if self.in_features <= 2**16 and not keep_vars:
            state[prefix + "sources"] = self.sources.short()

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
        if prefix + "sources" in state:
            state[prefix + "sources"] = widened_sources(state[prefix + "sources"])
        if self._refuses_state(state, prefix, missing_keys, errors):
            return
        self._resize_for_load(("sources", "weights", "scale", "bias", "centre"), state, prefix)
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


def _reads_itself(counts: Tensor, sources: Tensor) -> bool:
    return bool((sources == torch.repeat_interleave(counts)).any())
