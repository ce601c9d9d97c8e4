"""The layer that holds only its kept connections."""

from functools import cache
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from hamtorch.maths.masks import other_neurons, strongest
from hamtorch.maths.priors import hebb
from hamtorch.nn.compact_base import CompactBase
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import check_dense_fits, inputs_and_targets
from hamtorch.nn.module import map_nested
from hamtorch.nn.record import Record, connections_record, read_connections
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.products import sparse_linear, widened_sources
from hamtorch.sparse.rounding import as_codes, check_bits
from hamtorch.support.checks import check_integer
from hamtorch.support.progress import progress_bar

# `from_patterns` holds this many dense weights at a time: 8 MB in float32.
_BLOCK_WEIGHTS = 2**21


class CompactLayer(CompactBase):
    """A sparse layer: h_i = scale_i × (sum of weight × input over i's connections) + bias_i.

    `sparsify`, `layer.compact()`, `memory.compact()`, `store(..., bits=)` and `from_patterns` build
    one. It can load any state dict of its size. Gradients pass through to the input. Casts such as
    `.half()` change only its parameters.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons; by default the same, and auto-associative.
        fan_in: Give each neuron this many random inputs, and weights as `nn.Linear` draws them for
            so many. By default there are no connections.
        trainable: Whether `weights` is a parameter.
        bias: Whether `bias` is one too, in a trainable layer.
        device: Where the tensors live.
        generator: The source of the wiring and weights; torch's default if None.

    Attributes:
        offsets: (out + 1,). Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), the input that each reads.
        weights: (connections,), int8 codes, or floating-point. After `sparsify(bits=)` they are
            floating-point, and each forward pass rounds them; `compact(bits)` freezes the codes.
        scale: (out,).
        bias: (out,).

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).

    Example:
        >>> import hamtorch as ham
        >>> layer = ham.CompactLayer(100, 10, fan_in=5, trainable=True)
        >>> [tuple(parameter.shape) for parameter in layer.parameters()]
        [(50,), (10,)]
    """

    kind = "compact"
    dense_form = "Linear"
    saves_patterns = False

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        *,
        fan_in: int | None = None,
        trainable: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(in_features, out_features, fan_in, trainable, bias, device, generator)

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
            bits: From 1 to 8 if the weights are integer codes of that many bits, or else None.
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
            bits: Round the weights to this many bits, from 1 to 8, or keep them if None.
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
            if layer.bits is None or layer.bits > check_bits(bits):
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
        compact.dense_form = layer.dense_form or compact.dense_form
        compact.replaces_dense = getattr(layer, "replaces_dense", False)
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
            bits: The bits of a weight, from 1 to 8, or None for floating-point.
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

    def connection_list(self) -> Connections:
        """The connections, with codes if it has `bits`. They may share this layer's tensors."""
        if self.overrides(*self._computing_methods) or self._hooks_change_output():
            return super().connection_list()
        return self._connections_in_use()

    def linear_weight(self) -> Tensor:
        """The weight (out, in) of the `nn.Linear` that gives the same field, with gradients."""
        return self._matrix()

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
            return map_nested(self.forward, input)
        self._check_input(input)
        weights, scale = self._weights_in_use()
        return sparse_linear(input, self.offsets, self.sources, weights, scale, self.bias)

    def to_record(self) -> Record:
        """The connections, with few-bit weights packed."""
        connections = self.connection_list()
        if self.bits is not None:
            # Packing would turn an edited weight that does not fit into another.
            as_codes(connections.weights, self.bits)
        header, tensors = connections_record(connections, self.centre, self.bits)
        tensors.update(scale=connections.scale, bias=connections.bias)
        parameters = list(self._parameters) if self.bits is None else []
        return Record(header | {"parameters": parameters}, tensors)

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

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"connections={self.connections}"
        )
        if self.trainable:
            return f"{text}, trainable=True"
        return text if self.bit_width.is_meta else f"{text}, bits={self.bits}"

    def _v1_is_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        offsets, sources = state.get(prefix + "offsets"), state.get(prefix + "sources")
        if offsets is None or sources is None or self.in_features != self.out_features:
            return self.autoassociative
        return not _reads_itself(offsets.diff(), sources)

    def _upgrade_v1_pickle(self) -> None:
        self.sources = widened_sources(self.sources)
        is_square = self.in_features == self.out_features
        self._autoassociative = is_square and not _reads_itself(self.offsets.diff(), self.sources)


def _reads_itself(counts: Tensor, sources: Tensor) -> bool:
    return bool((sources == torch.repeat_interleave(counts)).any())
