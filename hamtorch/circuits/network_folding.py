"""Folds a network's levels, scales, biases and normalisation into whole thresholds.

A neuron's field depends on its inputs only through the integer sum of weight × amount. So such
sums are scaled as a compact layer scales them and run through the model's own normalisation, and
every tie falls as it does in Python.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hamtorch.circuits.counters import Counters
from hamtorch.circuits.network import NetworkCircuit
from hamtorch.circuits.scores import Scores
from hamtorch.circuits.sequential import Block, blocks_of
from hamtorch.circuits.threshold import FLOAT64_HALVES, ThresholdCircuit, common_unit
from hamtorch.models.passes import evaluating
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import Connections, at_targets, bisect_cuts
from hamtorch.sparse.products import layer_dtypes

# Levels such as thirds lie on a grid only within their rounding. Up to this many steps are tried.
_MAX_GRID_STEPS = 2**12
# The most scores that are worked out, one for each sum of each class.
_MAX_SCORES = 2**24
# Sums this near to a threshold are on it by design, as without a bias, and not by chance.
_TIE = 1e-10


class _Grid(NamedTuple):
    """Levels as low + spacing × amount, for integer amounts from 0 up."""

    low: float
    spacing: float
    amounts: list[int]

    @classmethod
    def of(cls, threshold: MultilevelThreshold) -> "_Grid":
        """The coarsest grid on which the levels lie."""
        levels = threshold.levels.detach().cpu().double()
        low, span = float(levels[0]), float(levels[-1] - levels[0])
        unit = common_unit(levels)
        offsets = [int(level / unit) - int(low / unit) for level in levels.tolist()]
        amounts = [offset // math.gcd(*offsets) for offset in offsets]
        if amounts[-1] > _MAX_GRID_STEPS and unit < 1:
            tops = torch.arange(1, _MAX_GRID_STEPS + 1, device="cpu")[:, None]
            positions = tops * (levels - low) / span
            tolerance = tops * torch.finfo(torch.float32).eps * levels.abs().max() / span
            fits = ((positions - positions.round()).abs() <= tolerance).all(1)
            fits &= (positions.round().diff() > 0).all(1)
            if fits.any():
                amounts = positions[fits][0].round().long().tolist()
        return cls(low, span / amounts[-1], amounts)

    @property
    def values(self) -> Tensor:
        """The amounts, in the narrowest floating-point dtype that holds them."""
        return Levels.listed(self.amounts).values.cpu()

    @property
    def max_units(self) -> float:
        """The largest magnitude of a level, in the power of two of which all are multiples."""
        levels = self.low + self.spacing * self.values.double()
        return float(levels.abs().max()) / common_unit(levels)


class _Fields:
    """A block's fields, after its normalisation, as a function of each neuron's sum.

    Attributes:
        counters: The block's connections, negated where that makes a field rise with its sum.
        gain: The field is gain × sum + offset, but for rounding; (neurons,), in float64.
        offset: Likewise.
        is_integer: Whether the weights are integers.
        is_rounded: Whether the model rounds its sums, so that equal ones can differ there.
    """

    def __init__(self, block: Block, grid: _Grid, sample: Tensor) -> None:
        _check_sizes(block, sample.shape[1])
        self._block, self._grid, self._device = block, grid, sample.device
        links = self._links = block.layer.connection_list().to("cpu").nonzero()
        self._sum_dtype, _ = layer_dtypes(sample, links.bias)
        self._dtype = block.layer(sample).dtype
        weights = links.weights.double()
        self._sums_at_zero = grid.low * links.row_sums(weights)
        gain, self.offset = self._gain_and_offset()
        self._signs, self.gain = gain.sign(), gain.abs()

        l1_norm = float(links.row_sums(weights.abs()).max())
        self.is_integer = not weights.frac().any() and l1_norm * grid.amounts[-1] < FLOAT64_HALVES
        self.is_rounded = l1_norm * grid.max_units > 2 / torch.finfo(self._sum_dtype).eps
        self.counters = Counters(self._rising_connections(), grid.amounts)

    def __call__(self, sums: Tensor) -> Tensor:
        """The model's own fields at these `sums` (rows, neurons) of `counters`, on the CPU."""
        links, dtype = self._links, self._sum_dtype
        sums = (self._sums_at_zero + self._grid.spacing * self._signs * sums).to(dtype)
        fields = sums * links.scale.to(dtype) + links.bias.to(dtype)
        fields = fields.to(self._device, self._dtype).contiguous()
        for norm in self._block.norms:
            fields = norm(fields)
        return fields.cpu()

    def check_ties(self, gaps: Tensor) -> None:
        """Raise if rounding decides a tie: if one of these `gaps` between sums is an integer."""
        if self.is_rounded and ((gaps - gaps.round()).abs() < _TIE).any():
            raise ValueError(
                f"the sums of the layer {self._block.name!r} can tie, and the rounding of the "
                "levels that it reads then decides; give it a bias, or use small integer levels, "
                "such as (-3, -1, 1, 3)"
            )

    def _gain_and_offset(self) -> tuple[Tensor, Tensor]:
        scale = self._links.scale.double()
        gain = scale * self._grid.spacing
        offset = scale * self._sums_at_zero + self._links.bias.double()
        for norm in self._block.norms:
            gain, offset = _normalised(norm, gain, offset)
        if not (gain.isfinite().all() and offset.isfinite().all()):
            name = self._block.name
            raise ValueError(f"the normalisation after the layer {name!r} is not finite")
        return gain, offset

    def _rising_connections(self) -> Connections:
        links, ones = self._links, torch.ones_like(self.gain)
        weights = links.weights.double() * at_targets(links, self._signs)
        weights = weights.long() if self.is_integer else weights
        return Connections(links.counts, links.sources, weights, ones, 0 * ones).nonzero()


def network_circuit(model: nn.Sequential) -> NetworkCircuit:
    """The circuit that scores as `model` does in evaluation mode."""
    first, blocks = blocks_of(model)
    if (last := blocks[-1]).threshold is not None:
        blocks.append(Block(last.name, _identity(last)))
    probe = input_sample(blocks)
    *hidden_blocks, head = blocks
    layers, threshold = {}, first
    with evaluating(model, probe.device):
        # One row goes through the model, to show each layer's width and dtype.
        sample = first(probe)
        for block in hidden_blocks:
            fields = _Fields(block, _Grid.of(threshold), sample)
            assert block.threshold is not None
            threshold = block.threshold
            layers[block.name] = _hidden_layer(fields, threshold, sample.shape[1])
            sample = threshold(block.fields(sample))
        scores = _scores(_Fields(head, _Grid.of(threshold), sample))
        output = head.fields(sample)
    return NetworkCircuit(
        **_feed_forward_ports(probe.shape[1], output.shape[1], None),
        probe_dtype=torch.promote_types(probe.dtype, torch.float32),
        state_dtype=torch.promote_types(output.dtype, torch.float32),
        input=Levels(_Grid.of(first).values, first.thresholds.detach().cpu().double()),
        layers=layers,
        scores=scores,
        scores_name=head.name,
    )


def input_sample(blocks: list[Block]) -> Tensor:
    """One input (1, size), on the device of `blocks` and in the dtype that they compute in.

    Thresholds do not tell, as they keep their dtype through a cast.
    """
    modules = nn.ModuleList(part for block in blocks for part in (*block.norms, block.layer))
    tensors = *modules.parameters(), *modules.buffers()
    first_float = next(tensor for tensor in tensors if tensor.is_floating_point())
    return first_float.new_zeros(1, blocks[0].layer.in_features)


def _hidden_layer(fields: _Fields, threshold: MultilevelThreshold, size: int) -> ThresholdCircuit:
    counters, thresholds = fields.counters, threshold.thresholds.detach().cpu().double()
    largest = counters.max_sums().max().item()
    edges = (thresholds - fields.offset[:, None]) / fields.gain[:, None]
    # Where the gain is zero and the field on a threshold, no sum passes.
    edges = edges.nan_to_num(math.inf).clamp(-largest - 1.5, largest + 1.5)
    cuts, bits = None, None
    if fields.is_integer:
        fields.check_ties(edges)
        cuts = bisect_cuts(lambda sums: fields(sums.T).T, thresholds, len(edges), int(largest))
        edges = cuts + 0.5
        magnitudes = counters.connections.weights.abs()
        bits = 1 + (int(magnitudes.max()).bit_length() if len(magnitudes) else 0)
    inputs, outputs = Levels.listed(counters.amounts).to("cpu"), _Grid.of(threshold).values
    return ThresholdCircuit(
        **_feed_forward_ports(size, len(edges), inputs),
        probe_dtype=inputs.values.dtype,
        state_dtype=outputs.dtype,
        links=counters.connections,
        bits=bits,
        pairs=None,
        outputs=outputs.double(),
        edges=edges,
        unit=1,
        max_units=largest if fields.is_integer else math.inf,
        cuts=cuts,
    )


def _scores(fields: _Fields) -> Scores:
    counters, table = fields.counters, None
    sum_count = counters.max_sums().max().item() + 1
    if fields.is_integer and sum_count * len(fields.gain) <= _MAX_SCORES:
        fields.check_ties((fields.offset / fields.gain).remainder(1).sort().values.diff())
        table = fields(torch.arange(sum_count, device="cpu")[:, None] - counters.offsets())
    return Scores(counters, fields.gain, fields.offset, table)


def _normalised(norm: nn.BatchNorm1d, gain: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and offset of a field once `norm` has been applied to it."""

    def as_double(tensor: Tensor | None, default: float = 0) -> Tensor:
        return gain.new_tensor(default) if tensor is None else tensor.detach().cpu().double()

    factor = as_double(norm.weight, 1) / (as_double(norm.running_var) + norm.eps).sqrt()
    return gain * factor, (offset - as_double(norm.running_mean)) * factor + as_double(norm.bias)


def _identity(block: Block) -> CompactLayer:
    """A layer that gives the levels of the neurons of `block` as their scores."""
    centre = block.layer.centre.new_zeros(block.layer.out_features, dtype=torch.float32)
    ones, sources = centre + 1, torch.arange(len(centre), device=centre.device)
    return CompactLayer.from_connections(
        Connections(ones.long(), sources, ones, ones, centre), centre, 1
    )


def _check_sizes(block: Block, inputs: int) -> None:
    layer = block.layer
    if layer.in_features != inputs:
        raise ValueError(
            f"the layer {block.name!r} takes {layer.in_features:,} inputs, but gets {inputs:,}"
        )
    if any(norm.num_features != layer.out_features for norm in block.norms):
        raise ValueError(
            f"the normalisation after the layer {block.name!r} must have its "
            f"{layer.out_features:,} features"
        )


def _feed_forward_ports(size: int, output_size: int, levels: Levels | None) -> dict:
    return {
        "shape": (size,),
        "output_shape": (output_size,),
        "levels": levels,
        "rounds_probes": False,
        "feeds_back": False,
        "iterates": False,
    }
