"""The layer that holds only its kept connections."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.masks import other_neurons, strongest
from hamtorch.maths.priors import hebb
from hamtorch.nn.layer import Layer
from hamtorch.nn.masked import check_dense_fits, inputs_and_targets
from hamtorch.nn.module import ExactModule
from hamtorch.nn.record import Record
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.engines import FieldFunction
from hamtorch.sparse.products import plain_product, sparse_product
from hamtorch.sparse.rounding import code_range
from hamtorch.support.checks import check_integer
from hamtorch.support.progress import progress_bar

if TYPE_CHECKING:
    from hamtorch.nn.hebbian import HebbianLayer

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
        >>> from hamtorch import HebbianLayer
        >>> small = HebbianLayer.from_linear(nn.Linear(100, 10), fan_in=5).compact(trainable=True)
        >>> [tuple(each.shape) for each in small.parameters()]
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
        new = self.centre.new_zeros
        self.register_buffer("offsets", new(self.out_features + 1, dtype=torch.long))
        self.register_buffer("sources", new(0, dtype=torch.int32))
        self.register_buffer("weights", new(0, dtype=torch.int8))
        self.register_buffer("scale", new(self.out_features) + 1)
        self.register_buffer("bias", new(self.out_features))
        self.register_buffer("bit_width", new((), dtype=torch.long) + 8 * (not trainable))
        if trainable:
            self.weights = nn.Parameter(new(0))
            self.bias = nn.Parameter(self.bias) if bias else self.bias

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
        """A layer of copies of `connections`, whose weights are `bits`-bit codes unless None.

        By default it is `autoassociative` if it is square and no neuron reads its own input.
        """
        size, neurons = len(centre), len(connections.counts)
        connections.check(size)
        if bits is not None:
            (low, high), codes = code_range(bits), connections.weights
            if trainable or not ((low <= codes) & (codes <= high)).all():
                raise ValueError(f"bits={bits} needs frozen weights from {low} to {high}")
        if autoassociative is None:
            autoassociative = size == neurons and not _reads_itself(connections)
        outputs = None if autoassociative and size == neurons else neurons
        layer = cls(size, outputs, trainable=trainable, bias=bias, device=centre.device)
        layer.offsets[1:] = connections.counts.cumsum(0)
        layer.sources = connections.sources.to(layer.sources.dtype, copy=True)
        layer.bit_width.fill_(bits or 0)
        given = {"scale": connections.scale, "bias": connections.bias, "centre": centre}
        for name, values in (given | {"weights": connections.weights}).items():
            dtype = (
                torch.int8 if bits and name == "weights" else holding_dtype(values, values.dtype)
            )
            copy = values.detach().to(dtype, copy=True)
            setattr(layer, name, nn.Parameter(copy) if name in layer._parameters else copy)
        return layer

    @classmethod
    def from_layer(cls, layer: Layer, bits: int | None, trainable: bool) -> tuple[Self, bool]:
        """What `layer.compact` gives, and whether rounding left every weight as it was."""
        if trainable and bits is not None:
            raise ValueError("trainable weights are floating-point, so leave out bits=")
        listed, exact = layer.connection_list().nonzero(), True
        if bits is not None:
            listed, exact = listed.rounded(bits, layer.centre)
        elif trainable:
            dtype = torch.promote_types(listed.weights.dtype, listed.bias.dtype)
            listed = listed._replace(
                weights=listed.values().to(dtype), scale=torch.ones_like(listed.scale)
            )
        has_bias = isinstance(getattr(layer, "bias", None), nn.Parameter) or bool(listed.bias.any())
        options = {
            "autoassociative": layer.autoassociative,
            "trainable": trainable,
            "bias": has_bias,
        }
        return cls.from_connections(listed, layer.centre, bits, **options), exact

    @classmethod
    def from_patterns(
        cls, patterns: Values, *, fan_in: int, bits: int | None = 8, progress: bool | None = None
    ) -> Self:
        """The untrained Hebbian layer with `fan_in` inputs a neuron, built a block at a time.

        It equals `HebbianLayer.from_patterns(patterns, fan_in=fan_in)` but never holds size².

        Shape:
            patterns: (count, size).

        Raises:
            ValueError: If the weights do not fit `bits` exactly.
        """
        given, _ = inputs_and_targets(patterns, None, ensemble=False)
        size, device = given.shape[1], given.device
        fan_in = check_integer("fan_in", fan_in, 1, size - 1)
        largest = given.to(field_dtype(device)).abs().max()
        inputs = given.to(holding_dtype(len(given) * largest.square(), given.dtype))
        blocks = []
        with (
            progress_bar(size, "build", "neuron", progress) as bar,
            torch.autocast(device.type, enabled=False),
        ):
            for neurons in torch.arange(size, device=device).split(max(1, _BLOCK_WEIGHTS // size)):
                weight = hebb(inputs, inputs[:, neurons])
                block = Connections.from_rows(
                    weight, strongest(weight, other_neurons(neurons, size), fan_in, neurons)
                )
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
        listed = self.connection_list()
        places = torch.stack([listed.targets(), listed.sources.long()])
        shape = self.out_features, self.in_features
        return torch.sparse_coo_tensor(
            places, listed.values().to(self.bias), shape, check_invariants=True
        )

    def connection_list(self) -> Connections:
        """The connections, sharing this layer's tensors."""
        if self.overrides(*self._defining) or self._hooks_change_output():
            return super().connection_list()
        return self._listed()

    def linear_weight(self) -> Tensor:
        """The weight (out, in) of the `nn.Linear` that gives the same field, with gradients."""
        targets = self._listed().targets()
        values = (self.weights * self.scale[targets]).to(self.bias.dtype)
        zeros = values.new_zeros(self.out_features, self.in_features)
        return zeros.index_put((targets, self.sources), values)

    def fan_ins(self) -> Tensor:
        """The number of connections into each neuron, (out,)."""
        return self.offsets.diff()

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        return self._listed().norms()

    def field_tensors(self) -> list[Tensor]:
        """The connections and the centre, unless torch parametrizes one of them."""
        held: Any = self._buffers | self._parameters
        names = "weights", "sources", "offsets", "scale", "bias", "centre"
        return [] if self._modules else [held[name] for name in names]

    def field_function(self) -> FieldFunction:
        """`field` for a slice of the neurons, which reads only their connections."""
        every = super().field_function()

        def field(states: Tensor, neurons: slice) -> Tensor:
            if neurons.start is None:
                return every(states, neurons)
            offsets = self.offsets[neurons.start : neurons.stop + 1]
            own = slice(int(offsets[0]), int(offsets[-1]))
            sums = plain_product(states, offsets - own.start, self.sources[own], self.weights[own])
            return sums * self.scale[neurons].to(sums) + self.bias[neurons].to(sums)

        return field if self.is_plain else every

    @torch.no_grad()
    def dense(self) -> "HebbianLayer":
        """A `HebbianLayer` with the same connections and field."""
        from hamtorch.nn.hebbian import HebbianLayer

        check_dense_fits(self.in_features * self.out_features)
        weight, mask = self.connection_list().dense(self.in_features)
        bias = self.bias if "bias" in self._parameters or self.bias.any() else None
        return HebbianLayer.from_weight(
            weight, mask=mask, bias=bias, centre=self.centre, autoassociative=self.autoassociative
        )

    def forward(self, input: Tensor) -> Tensor:
        """The field (*, out) of `input` (*, in)."""
        if input.is_nested:
            return torch.nested.as_nested_tensor(
                [*map(self.forward, input.unbind())], layout=input.layout
            )
        self._check_input(input)
        dtype = input.dtype if input.is_floating_point() else self.bias.dtype
        states = input.to(
            torch.promote_types(torch.promote_types(dtype, self.bias.dtype), torch.float32)
        )
        sums = sparse_product(states, self.offsets, self.sources, self.weights)
        return (sums * self.scale.to(sums.dtype) + self.bias).to(dtype)

    def to_record(self) -> Record:
        """The connections, with few-bit weights packed."""
        listed = self.connection_list()
        header, tensors = Record.of_connections(listed, self.centre, self.bits)
        tensors.update(scale=listed.scale, bias=listed.bias)
        return Record(header | {"parameters": list(self._parameters)}, tensors)

    @classmethod
    def from_record(cls, record: Record, size: int) -> Self:
        """The layer of a `to_record`, which must have `size` inputs."""
        header, tensors = record
        listed = record.connections(size)._replace(scale=tensors["scale"], bias=tensors["bias"])
        return cls.from_connections(
            listed,
            tensors["centre"],
            header["bits"],
            autoassociative=header["autoassociative"],
            trainable="weights" in header["parameters"],
            bias="bias" in header["parameters"],
        )

    def extra_repr(self) -> str:
        weights = (
            "trainable=True"
            if self.trainable
            else ""
            if self.bit_width.is_meta
            else f"bits={self.bits}"
        )
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"connections={self.connections}, {weights}"
        )

    def _listed(self) -> Connections:
        parts = self.weights.detach(), self.scale, self.bias.detach()
        return Connections(self.offsets.diff(), self.sources, *parts)

    def _cast(self, name: str, tensor: Tensor, cast: Tensor) -> Tensor:
        return ExactModule._cast(self, name, tensor, cast)

    def _restore_buffers(self) -> None:
        super()._restore_buffers()
        self.scale.fill_(1)
        self.bias.zero_()
        self.bit_width.fill_(8 * (not self.weights.is_floating_point()))

    def _was_autoassociative(self, state: dict[str, Tensor], prefix: str) -> bool:
        offsets, sources = (state.get(prefix + name) for name in ("offsets", "sources"))
        if offsets is None or sources is None or self.in_features != self.out_features:
            return self.autoassociative
        return not _reads_itself(Connections(offsets.diff(), sources, *[sources] * 3))

    def _upgrade_pickle(self) -> None:
        self.sources, self.autoassociative = _widened(self.sources), False
        self.autoassociative = self._was_autoassociative(dict(self.named_buffers()), "")

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        # Sixteen bits number these inputs, but DDP cannot broadcast a buffer that narrow.
        # They are signed, as torch cannot pickle uint16.
        if self.in_features <= 2**16 and not keep_vars:
            state[prefix + "sources"] = self.sources.short()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "sources" in state:
            state[prefix + "sources"] = _widened(state[prefix + "sources"])
        self._resize_for_load(("sources", "weights"), state, prefix)
        self._resize_for_load(("scale", "bias", "centre"), state, prefix, resize=False)
        super()._load_from_state_dict(state, prefix, *args)


def _widened(sources: Tensor) -> Tensor:
    return sources.int() % 2**16 if sources.dtype == torch.int16 else sources


def _reads_itself(connections: Connections) -> bool:
    return bool((connections.sources == connections.targets()).any())
