"""The rule that trains a network through several steps of its own recall."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hamtorch.nn.layer import Layer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.damage import change_positions, flip_count
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import Connections, at_sources, at_targets, integer_codes
from hamtorch.sparse.rounding import check_bits
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import seeded
from hamtorch.training.network.optimizer import ConnectionAdam, Units
from hamtorch.training.network.unrolling import (
    CLEAN_EVERY,
    LANES,
    BinaryNeurons,
    MultilevelNeurons,
    Neurons,
    as_tiles,
    unroll,
)
from hamtorch.training.rule import Batch, Rule

# Each step of recall counts this much of the next, so that early ones may be wrong.
_STEP_DISCOUNT = 0.3
# A clean probe counts this much, or the network would merge two patterns that are near.
_CLEAN_LOSS_WEIGHT = 5.0
# This share of the probes goes to the patterns that were lately recalled worst. The rest are
# spread evenly, so that no pattern is forgotten.
_HARD_EXAMPLE_SHARE = 0.6
# A lost probe has any number of wrong neurons. Uncapped, one pattern would take all that share.
_MAX_DIFFICULTY = 10.0
# Each probe keeps this much of its pattern's difficulty, which so averages about ten probes.
_DIFFICULTY_DECAY = 0.9
# The rate rises over these first steps, while Adam's moments rest on few gradients.
_WARM_UP_STEPS = 10
# It falls to zero over this last share of the steps, so that the weights settle.
_DECAY_SHARE = 0.7
# Between these shares of the steps, weights blend into their rounded values. They are roughly
# right by then, and there are steps left to make up for the rounding.
_ROUNDING_BEGINS = 0.5
_ROUNDING_ENDS = 0.7
# Weights above this share of their neuron's largest share its gradient under weight noise, as each
# would soon take its place. The value is tuned, not derived.
_NEAR_LARGEST = 0.9


@dataclass(frozen=True)
class RecallRule(Rule):
    """Train all the neurons together, through `depth` steps of recall from damaged probes.

    A neuron may then be wrong at first, if the others put it right later. A step costs
    connections × probes × depth. Start from trained weights, such as `MarginRule`'s, and add
    `Rewiring` to prune. The loss that it reports is the neurons likely to be wrong at the end.

    Args:
        noise: The share of positions that it changes in each probe. For other damage, give 0,
            and batches of (damaged probes, patterns).
        steps: The length of training. The rate falls to zero over the last 70%.
        learning_rate: Adam's rate, for weights whose norm is 2 in each neuron.
        depth: The steps of recall. A layer from keys to values takes one.
        probes: The probes in a step, rounded up to a multiple of 64. They are drawn from the
            batch, more often from the rows that are recalled badly.
        bits: Train for the rounding of `compact(bits)`, over the second half.
        symmetric: Make the weights symmetric at the first step, and keep them so.
        weight_noise: Disturb each weight by this share of its neuron's largest, at every step.
        origin: The input through which a disturbed weight has no effect.
        seed: Fixes the probes and the disturbances, and the candidates of `Rewiring`.

    Example:
        >>> import lightning
        >>> import torch
        >>> import hamtorch as ham
        >>> from hamtorch import training
        >>> patterns = ham.random_patterns(2, 16, generator=torch.Generator().manual_seed(0))
        >>> layer = ham.HebbianLayer.from_patterns(patterns, fan_in=6, bias=True)
        >>> module = training.MemoryModule(layer, rule=training.RecallRule(noise=0.1, steps=8))
        >>> trainer = lightning.Trainer(max_epochs=1, barebones=True)
        >>> trainer.fit(module, training.PatternData(patterns, batches=8))
        >>> torch.equal(module(patterns), patterns)
        True
    """

    loss_tag: ClassVar[str] = "loss/recall"

    noise: float = 0.05
    steps: int = 1000
    learning_rate: float = 0.04
    depth: int = 6
    probes: int = 128
    bits: int | None = None
    symmetric: bool = False
    weight_noise: float = 0.0
    origin: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        # A checkpoint can hold Python's numbers, but not NumPy's.
        vars(self).update(
            steps=check_integer("steps", self.steps, 1),
            depth=check_integer("depth", self.depth, 1),
            probes=check_integer("probes", self.probes, 1),
            noise=check_number("noise", self.noise, 0, 1),
            learning_rate=check_number("learning_rate", self.learning_rate),
            bits=None if self.bits is None else check_bits(self.bits),
            symmetric=bool(self.symmetric),
            weight_noise=check_number("weight_noise", self.weight_noise, 0, 1),
            origin=check_number("origin", self.origin, -math.inf),
            seed=check_integer("seed", self.seed),
        )

    def optimizer(self, layer: Layer, threshold: MultilevelThreshold) -> ConnectionAdam:
        """Make the optimiser whose `step` follows each `learn`.

        Args:
            layer: A `HebbianLayer` or an ensemble, a trainable `CompactLayer`, or a linear layer
                of your own that defines `set_connections`.
            threshold: The neurons.

        Returns:
            Adam over the kept connections.

        Raises:
            ValueError: If this rule cannot train that layer or threshold.
        """
        if self.symmetric and not layer.autoassociative:
            raise ValueError("symmetric=True needs an auto-associative layer")
        if threshold.overrides("forward"):
            raise ValueError(
                "RecallRule needs plain neurons, but this threshold has its own forward"
            )
        return ConnectionAdam(layer, threshold.stairs, self.learning_rate, self.symmetric)

    @torch.no_grad()
    def learn(
        self, layer: Layer, threshold: MultilevelThreshold, batch: Batch, optimizer: Any, step: int
    ) -> Tensor:
        """Draw probes, recall from them, and leave the gradients with the optimiser.

        Args:
            layer: The layer in training.
            threshold: The neurons.
            batch: The examples that probes are drawn from.
            optimizer: What this rule's `optimizer` gave.
            step: The number of steps so far.

        Returns:
            The expected number of wrong neurons at the end of recall, for each network.
        """
        adam: ConnectionAdam = optimizer
        if not adam.statistics:
            adam.begin(batch)
        progress = step / self.steps
        schedule = min(1, (1 - progress) / _DECAY_SHARE, (step + 1) / _WARM_UP_STEPS)
        adam.param_groups[0]["lr"] = self.learning_rate * max(0, schedule)
        connections, weights, fields = adam.read()
        networks, units = adam.shape[0], adam.units
        generator = seeded(self.seed, "recall", step)

        inputs = batch.probes.reshape(networks, -1, layer.in_features)
        targets = batch.targets.reshape(networks, -1, layer.out_features)
        difficulty = adam.statistics.get("difficulty")
        if difficulty is None or difficulty.shape != inputs.shape[:2]:
            difficulty = adam.statistics["difficulty"] = weights.new_ones(inputs.shape[:2])
        rows = _sample_rows(difficulty, math.ceil(self.probes / LANES) * LANES, generator)
        levels = threshold.stairs.to(targets)
        probes, targets = self._examples(
            inputs, targets, rows, levels, layer.autoassociative, generator
        )

        weights = self._towards_rounded(connections, weights, progress)
        biases = fields - connections.row_sums(weights * at_sources(connections, units.centre))
        if self.weight_noise:
            noise = _WeightNoise(connections, weights, self, units, generator)
            weights = weights + noise.weights
            biases = biases + noise.biases
        tiles = as_tiles(((probes - units.middle) / units.input_half_range).float())
        gradients = unroll(
            connections,
            networks,
            weights,
            biases,
            tiles,
            _neurons(targets, levels, units),
            _loss_weights(self.depth if layer.autoassociative else 1, tiles),
        )
        if self.weight_noise:
            gradients.weights.add_(noise.weight_gradient(gradients.weights, gradients.biases))
        adam.gradients = gradients
        _update_difficulty(difficulty, rows, gradients.probe_errors)
        return gradients.probe_errors.mean(1).view(batch.probes.shape[:-2])

    def _examples(
        self,
        inputs: Tensor,
        targets: Tensor,
        rows: Tensor,
        levels: Levels,
        autoassociative: bool,
        generator: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """The probes and targets of `rows` (networks, probes). Every eighth probe is clean."""
        chosen, targets = _take_rows(inputs, rows), _take_rows(targets, rows)
        probes = chosen
        if self.noise:
            flips = flip_count(self.noise, chosen.shape[-1])
            input_levels = levels if autoassociative else Levels.of(inputs).to(inputs)
            # All networks get the same draws, so that processes can share them out.
            probes = change_positions(
                chosen, flips, input_levels, generator, same_draws=True, check=False
            )
        clean = targets if autoassociative else chosen
        probes[:, ::CLEAN_EVERY] = clean[:, ::CLEAN_EVERY]
        return probes, targets

    def _towards_rounded(
        self, connections: Connections, weights: Tensor, progress: float
    ) -> Tensor:
        """The weights that recall uses. Their gradient goes straight through to the true ones."""
        share = (progress - _ROUNDING_BEGINS) / (_ROUNDING_ENDS - _ROUNDING_BEGINS)
        if self.bits is None or share <= 0:
            return weights
        codes, scale = integer_codes(connections, weights, self.bits, shared_scale=self.symmetric)
        return weights.lerp(codes * at_targets(connections, scale), min(1, share))


class _WeightNoise:
    """One draw of Gaussian errors, in proportion to each neuron's largest weight.

    Attributes:
        weights: The error of each weight.
        biases: The errors of the biases, which cancel those of the weights at the rule's `origin`.
    """

    def __init__(
        self,
        connections: Connections,
        weights: Tensor,
        rule: RecallRule,
        units: Units,
        generator: torch.Generator,
    ) -> None:
        self._connections = connections
        self._origin = (rule.origin - units.middle) / units.input_half_range
        magnitudes = weights.abs()
        zeros = torch.zeros_like(units.field_scale)
        largest = at_targets(
            connections, zeros.scatter_reduce_(0, connections.targets(), magnitudes, "amax")
        )
        draws = torch.randn(len(weights), generator=generator, device=generator.device)
        self._draws = rule.weight_noise * draws.to(weights)
        self.weights = self._draws * largest
        self.biases = -self._origin * connections.row_sums(self.weights)
        is_near = (magnitudes >= _NEAR_LARGEST * largest).float()
        self._slope = (
            weights.sign() * is_near / at_targets(connections, connections.row_sums(is_near))
        )

    def weight_gradient(self, of_weights: Tensor, of_biases: Tensor) -> Tensor:
        """The gradient through the size of the errors, from those of the disturbed values."""
        connections = self._connections
        terms = self._draws * (of_weights - self._origin * at_targets(connections, of_biases))
        return self._slope * at_targets(connections, connections.row_sums(terms))


def _neurons(targets: Tensor, levels: Levels, units: Units) -> Neurons:
    """The neurons that aim for `targets`, with their levels moved to lie from -1 to 1."""
    low, high = levels.values[0], levels.values[-1]
    tiles = as_tiles(((2 * targets - low - high) / (high - low)).float())
    if len(levels) == 2:
        return BinaryNeurons(tiles)
    signed = Levels((2 * levels.values - low - high) / (high - low), levels.thresholds)
    return MultilevelNeurons(tiles, signed.to(tiles), units.field_scale)


def _take_rows(examples: Tensor, rows: Tensor) -> Tensor:
    """The `rows` (networks, probes) of each network's `examples` (networks, count, size)."""
    starts = examples.shape[1] * torch.arange(len(rows), device=rows.device).unsqueeze(1)
    flat = examples.flatten(0, 1).index_select(0, (starts + rows).flatten())
    return flat.unflatten(0, rows.shape)


def _sample_rows(difficulty: Tensor, probes: int, generator: torch.Generator) -> Tensor:
    """Rows (networks, probes) by systematic sampling, which has less variance than free draws."""
    networks, count = difficulty.shape
    hard_share = _HARD_EXAMPLE_SHARE * difficulty / difficulty.sum(1, keepdim=True)
    probabilities = (1 - _HARD_EXAMPLE_SHARE) / count + hard_share
    # In fixed point, because CUDA refuses a floating-point `cumsum` in deterministic mode.
    cumulative = (probabilities * 2.0**60).long().cumsum(1).to(probabilities) / 2.0**60
    order = torch.randperm(probes, generator=generator, device=generator.device)
    points = (order + torch.rand((), generator=generator, device=generator.device)) / probes
    rows = torch.searchsorted(cumulative, points.to(cumulative).repeat(networks, 1))
    return rows.clamp_max_(count - 1)


def _update_difficulty(difficulty: Tensor, rows: Tensor, errors: Tensor) -> None:
    """Move each row's `difficulty` towards the mean `errors` of its probes, in place."""
    tries = torch.zeros_like(difficulty).scatter_add_(1, rows, torch.ones_like(errors))
    # The floor keeps the sum of all difficulties from zero.
    total = torch.zeros_like(difficulty).scatter_add_(1, rows, errors.clamp(1e-6, _MAX_DIFFICULTY))
    difficulty.lerp_(total / tries.clamp_min(1), 1 - _DIFFICULTY_DECAY**tries)


def _loss_weights(depth: int, tiles: Tensor) -> Tensor:
    """How much each step of each probe counts. A clean probe must be right from the first."""
    by_step = _STEP_DISCOUNT ** torch.arange(depth - 1, -1, -1, device=tiles.device).to(tiles)
    loss_weights = by_step.view(-1, 1, 1, 1).repeat(1, len(tiles), 1, LANES)
    loss_weights[..., ::CLEAN_EVERY] = 0
    loss_weights[0, ..., ::CLEAN_EVERY] = _CLEAN_LOSS_WEIGHT
    return loss_weights
