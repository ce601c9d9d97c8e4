"""The frozen layer that holds only its kept connections."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hamtorch.maths.masks import other_neurons, strongest
from hamtorch.maths.priors import hebb
from hamtorch.nn.masked import FieldFunction, MaskedLayer, check_input, inputs_and_targets
from hamtorch.patterns.coercion import Values
from hamtorch.patterns.precision import field_dtype, holding_dtype
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.products import plain_product, sparse_product
from hamtorch.sparse.rounding import code_range
from hamtorch.support.checks import check_whole
from hamtorch.support.progress import progress_bar

_BLOCK_WEIGHTS = 2**21


def runs_compiled(input: Tensor) -> bool:
    """Whether the CPU kernels may take `input`: nothing is tracing it or needs its gradient."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(input) is not Tensor:
        return False
    needs_gradient = input.requires_grad and torch.is_grad_enabled()
    return input.is_cpu and not needs_gradient and torch.func.debug_unwrap(input) is input


class CompactLayer(nn.Module):
    """A frozen sparse layer: h_i = scale_i × (sum of weight × input over i's connections) + bias_i.

    `memory.compact()`, `store(..., bits=)` and `from_patterns` build one. The constructor gives a
    layer with no connections, which can load any state dict of its size. Gradients pass through
    to the input. Casts such as `.half()` leave it as it is.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons; by default, the same.

    Attributes:
        offsets: (out + 1,). Neuron i owns the connections offsets[i] to offsets[i + 1].
        sources: (connections,), the input that each reads. `connection_list()` gives plain indices.
        weights: (connections,), int8 codes, or floating-point if `bits` is None.
        scale: (out,).
        bias: (out,).
        centre: (in,), the input that carries no evidence.

    Shape:
        Input: (*, in_features). Output: the raw field, (*, out_features).
    """

    order = 1
    networks = None
    offsets: Tensor
    sources: Tensor
    weights: Tensor
    scale: Tensor
    bias: Tensor
    centre: Tensor
    bit_width: Tensor

    def __init__(self, in_features: int, out_features: int | None = None) -> None:
        super().__init__()
        self.in_features = check_whole("in_features", in_features, 1, 2**31 - 1)
        self.out_features = check_whole(
            "out_features", in_features if out_features is None else out_features, 1
        )
        self.register_buffer("offsets", torch.zeros(self.out_features + 1, dtype=torch.long))
        # Up to 65,536 inputs, 16 bits number them. They are signed, as torch cannot pickle uint16.
        index_dtype = torch.int16 if in_features <= 2**16 else torch.int32
        self.register_buffer("sources", torch.zeros(0, dtype=index_dtype))
        self.register_buffer("weights", torch.zeros(0, dtype=torch.int8))
        self.register_buffer("scale", torch.ones(self.out_features))
        self.register_buffer("bias", torch.zeros(self.out_features))
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("bit_width", torch.tensor(8))

    @classmethod
    def from_connections(cls, connections: Connections, centre: Tensor, bits: int | None) -> Self:
        """A layer of copies of `connections`, whose weights are `bits`-bit codes unless None."""
        if not ((connections.sources >= 0) & (connections.sources < len(centre))).all():
            raise ValueError(f"sources must be from 0 to {len(centre) - 1}")
        layer = cls(len(centre), len(connections.counts)).to(centre.device)
        layer.offsets[1:] = connections.counts.cumsum(0)
        layer.sources = connections.sources.to(layer.sources.dtype, copy=True)
        layer.bit_width.fill_(bits or 0)
        floats = {"scale": connections.scale, "bias": connections.bias, "centre": centre}
        if bits is None:
            floats["weights"] = connections.weights
        else:
            layer.weights = connections.weights.to(torch.int8, copy=True)
        for name, values in floats.items():
            setattr(layer, name, values.detach().to(holding_dtype(values, values.dtype), copy=True))
        layer.check()
        return layer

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
        size = given.shape[1]
        check_whole("fan_in", fan_in, 1, size - 1)
        inputs = given.to(holding_dtype(len(given) * given.double().square(), given.dtype))
        blocks = []
        with progress_bar(size, "build", "neuron", progress) as bar:
            for neurons in torch.arange(size, device=given.device).split(
                max(1, _BLOCK_WEIGHTS // size)
            ):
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
    def bits(self) -> int | None:
        """The bits of a weight, or None for floating-point weights."""
        return int(self.bit_width) or None

    @property
    def connections(self) -> int:
        """The number of connections."""
        return self.sources.shape[0]

    def connection_list(self) -> Connections:
        """The connections, sharing this layer's tensors."""
        return Connections(
            self.offsets.diff(), _unsigned(self.sources), self.weights, self.scale, self.bias
        )

    def weight_norms(self) -> Tensor:
        """The length of each neuron's weights, (out,)."""
        listed = self.connection_list()
        return listed.row_sums(listed.values().square()).sqrt()

    def check(self) -> None:
        """Raise unless the tensors fit together. The kernels index without checking."""
        counts, sources, total = self.offsets.diff(), _unsigned(self.sources), self.connections
        shapes = self.scale.shape, self.bias.shape, counts.shape
        sound = (
            set(shapes) == {(self.out_features,)}
            and self.centre.shape == (self.in_features,)
            and self.weights.shape == sources.shape == (total,)
            and (self.offsets[0], self.offsets[-1]) == (0, total)
            and (counts >= 0).all()
            and ((sources >= 0) & (sources < self.in_features)).all()
            and (self.scale > 0).all()
            and all(
                part.isfinite().all() for part in (self.weights, self.scale, self.bias, self.centre)
            )
        )
        if sound and self.bits is not None:
            low, high = code_range(self.bits)
            sound = ((low <= self.weights) & (self.weights <= high)).all()
        if not sound:
            raise ValueError("the layer's connections do not fit its size, or are not finite")

    def field_function(self) -> FieldFunction:
        """The field as a function of states and a slice of neurons."""
        return self._field

    def forward(self, input: Tensor) -> Tensor:
        """The field (*, out) of `input` (*, in)."""
        check_input(input, self.in_features)
        field = self._field(input.to(field_dtype(input.device)), slice(None))
        return field.to(input.dtype if input.is_floating_point() else self.bias.dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"connections={self.connections}, bits={self.bits}"
        )

    def _field(self, states: Tensor, neurons: slice) -> Tensor:
        if neurons.start is not None:
            offsets = self.offsets[neurons.start : neurons.stop + 1]
            own = slice(int(offsets[0]), int(offsets[-1]))
            sums = plain_product(
                states, offsets - own.start, _unsigned(self.sources[own]), self.weights[own]
            )
        else:
            sums = sparse_product(states, self.offsets, self.sources, self.weights)
        return sums * self.scale[neurons].to(sums.dtype) + self.bias[neurons].to(sums.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move_only, recurse)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in ("sources", "weights", "scale", "bias", "centre"):
            if (incoming := state.get(prefix + name)) is not None:
                shape = (
                    incoming.shape if name in ("sources", "weights") else getattr(self, name).shape
                )
                setattr(
                    self, name, torch.empty(shape, dtype=incoming.dtype, device=self.offsets.device)
                )
        super()._load_from_state_dict(state, prefix, *args)


def _unsigned(sources: Tensor) -> Tensor:
    return sources.int() % 2**16 if sources.dtype == torch.int16 else sources


def connections_of(layer: MaskedLayer | CompactLayer) -> Connections:
    """The kept connections of a first-order layer, dense or compact."""
    if isinstance(layer, CompactLayer):
        return layer.connection_list()
    if layer.order != 1:
        raise ValueError(f"only first-order layers have a compact form, got {type(layer).__name__}")
    return Connections.from_rows(layer.weight, layer.mask, layer.bias)
