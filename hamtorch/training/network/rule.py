"""The rule that trains a network through several steps of its own recall."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.damage import random_positions
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.rounding import code_range
from hamtorch.support.checks import check_integer, check_number
from hamtorch.support.seeds import seeded
from hamtorch.training.network.links import Links
from hamtorch.training.network.optimizer import ConnectionAdam, Frame
from hamtorch.training.network.unrolling import CLEAN_EVERY, LANES, Signs, Stairs, as_tiles, unroll
from hamtorch.training.rule import Batch, Rule

# Each step of recall counts this much of the next, so that early ones may be wrong.
_EARLIER_STEP = 0.3
# A clean probe counts this much, or the network would merge two patterns that are near.
_CLEAN_SHARE = 5.0
# This share of the probes goes to the patterns that were lately recalled worst.
_TO_THE_NEEDY = 0.6
_MOST_NEED = 10.0
_WARM_UP_STEPS, _FALLING_SHARE = 10, 0.7
_ROUNDING_BEGINS, _ROUNDING_ENDS = 0.5, 0.7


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
        seed: Fixes the probes and the disturbances.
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
        if self.bits is not None:
            code_range(self.bits)
        # A checkpoint can hold Python's numbers, but not NumPy's.
        vars(self).update(
            {
                name: check_integer(name, getattr(self, name), 1)
                for name in ("steps", "depth", "probes")
            },
            noise=check_number("noise", self.noise, 0, 1),
            learning_rate=check_number("learning_rate", self.learning_rate),
            bits=None if self.bits is None else int(self.bits),
            symmetric=bool(self.symmetric),
            weight_noise=check_number("weight_noise", self.weight_noise, 0, 1),
            origin=check_number("origin", self.origin, -math.inf),
            seed=check_integer("seed", self.seed),
        )

    def optimizer(self, layer: Any, threshold: MultilevelThreshold) -> ConnectionAdam:
        """Adam over the kept connections."""
        if self.symmetric and not layer.autoassociative:
            raise ValueError("symmetric=True needs an auto-associative layer")
        if threshold.overrides("forward"):
            raise ValueError(
                "RecallRule needs plain neurons, but this threshold has its own forward"
            )
        return ConnectionAdam(layer, threshold.stairs, self.learning_rate, self.symmetric)

    @torch.no_grad()
    def learn(
        self, layer: Any, threshold: MultilevelThreshold, batch: Batch, optimizer: Any, step: int
    ) -> Tensor:
        """Leave the gradients of one draw of probes for `optimizer`. Return each network's loss."""
        adam: ConnectionAdam = optimizer
        if not adam.held:
            adam.begin(batch)
        progress, generator = step / self.steps, seeded(self.seed, "recall", step)
        pace = min(1, (1 - progress) / _FALLING_SHARE, (step + 1) / _WARM_UP_STEPS)
        adam.param_groups[0]["lr"] = self.learning_rate * max(0, pace)
        (links, weights, fields), frame = adam.read(), adam.frame

        given = [each.reshape(links.shape[0], *each.shape[-2:]) for each in batch[:2]]
        need = adam.held.get("need")
        if need is None or need.shape != given[0].shape[:2]:
            need = adam.held["need"] = weights.new_ones(given[0].shape[:2])
        picks = _draw(need, -(-self.probes // LANES) * LANES, generator)
        levels = threshold.stairs.to(given[1])
        probes, targets = self._examples(given, picks, levels, layer.autoassociative, generator)

        used = self._rounded(links, weights, progress)
        biases = fields - links.row_sums(used * links.of_columns(frame.centre))
        if self.weight_noise:
            errors = _WeightErrors(links, used, self, frame, generator)
            used, biases = used + errors.weights, biases + errors.biases
        low, high = levels.values[0], levels.values[-1]
        signed = Levels((2 * levels.values - low - high) / (high - low), levels.thresholds)
        wanted = as_tiles(((2 * targets - low - high) / (high - low)).float())
        taught = unroll(
            links,
            used,
            biases,
            as_tiles(((probes - frame.middle) / frame.half).float()),
            Signs(wanted) if len(levels) == 2 else Stairs(wanted, signed.to(wanted), frame.unit),
            _shares(self.depth if layer.autoassociative else 1, wanted),
        )
        if self.weight_noise:
            taught.weights.add_(errors.through_largest(taught.weights, taught.biases))
        adam.latest = taught
        _update_need(need, picks, taught.doubts)
        return taught.doubts.mean(1).view(batch.probes.shape[:-2])

    def _examples(
        self,
        given: list[Tensor],
        picks: Tensor,
        levels: Levels,
        autoassociative: bool,
        generator: torch.Generator,
    ) -> tuple[Tensor, Tensor]:
        """The probes and targets of the rows `picks`. Every eighth probe is clean."""
        networks = torch.arange(len(picks), device=picks.device).unsqueeze(1)
        rows = (picks + given[0].shape[1] * networks).flatten()
        inputs, targets = (
            each.flatten(0, 1).index_select(0, rows).unflatten(0, picks.shape) for each in given
        )
        probes = inputs
        if self.noise:
            flips = max(1, round(self.noise * inputs.shape[-1]))
            values = levels if autoassociative else Levels.of(given[0]).to(inputs)
            probes = _changed(inputs, flips, values, generator)
        probes[:, ::CLEAN_EVERY] = (targets if autoassociative else inputs)[:, ::CLEAN_EVERY]
        return probes, targets

    def _rounded(self, links: Links, weights: Tensor, progress: float) -> Tensor:
        share = (progress - _ROUNDING_BEGINS) / (_ROUNDING_ENDS - _ROUNDING_BEGINS)
        if self.bits is None or share <= 0 or not len(links):
            return weights
        codes, scale = links.rounded(weights, self.bits, self.symmetric)
        return weights.lerp(codes * links.of_rows(scale), min(1, share))


class _WeightErrors:
    """One draw of errors, in proportion to each neuron's largest weight."""

    def __init__(
        self,
        links: Links,
        weights: Tensor,
        rule: RecallRule,
        frame: Frame,
        generator: torch.Generator,
    ) -> None:
        self._links, self._origin = links, (rule.origin - frame.middle) / frame.half
        sizes = weights.abs()
        largest = links.of_rows(
            torch.zeros_like(frame.unit).scatter_reduce_(0, links.rows, sizes, "amax")
        )
        self._draws = rule.weight_noise * torch.randn(
            len(links), generator=generator, device=generator.device
        ).to(weights)
        self.weights = self._draws * largest
        self.biases = -self._origin * links.row_sums(self.weights)
        # The weights near the largest share the blame, as each would soon take its place.
        near = (sizes >= 0.9 * largest).float()
        self._blame = weights.sign() * near / links.of_rows(links.row_sums(near))

    def through_largest(self, weights: Tensor, biases: Tensor) -> Tensor:
        """What the gradients of the disturbed `weights` and `biases` say of the errors' size."""
        links = self._links
        each = self._draws * (weights - self._origin * links.of_rows(biases))
        return self._blame * links.of_rows(links.row_sums(each))


def _changed(inputs: Tensor, flips: int, levels: Levels, generator: torch.Generator) -> Tensor:
    """Like `corrupt`. All networks get the same draws, so that processes can share them out."""
    positions = random_positions(inputs.shape[1:], flips, generator)
    shifts = torch.randint(
        1, len(levels), positions.shape, generator=generator, device=positions.device
    )
    positions = positions.to(inputs.device).expand(len(inputs), -1, -1)
    indices = torch.bucketize(inputs.gather(2, positions), midpoints(levels.values))
    changed = levels.values.take((indices + shifts.to(indices)) % len(levels))
    return inputs.scatter(2, positions, changed)


def _draw(need: Tensor, probes: int, generator: torch.Generator) -> Tensor:
    """Rows (networks, probes), evenly spread over their chances, and so with little variance."""
    chances = (1 - _TO_THE_NEEDY) / need.shape[1] + _TO_THE_NEEDY * need / need.sum(1, keepdim=True)
    order = torch.randperm(probes, generator=generator, device=generator.device)
    points = (order + torch.rand((), generator=generator, device=generator.device)) / probes
    rows = torch.searchsorted(chances.cumsum(1), points.to(need).repeat(len(need), 1))
    return rows.clamp_max_(need.shape[1] - 1)


def _update_need(need: Tensor, picks: Tensor, doubts: Tensor) -> None:
    """Move each row's `need` towards the `doubts` of its probes."""
    tries = torch.zeros_like(need).scatter_add_(1, picks, torch.ones_like(doubts))
    total = torch.zeros_like(need).scatter_add_(1, picks, doubts.clamp(1e-6, _MOST_NEED))
    need.lerp_(total / tries.clamp_min(1), 1 - 0.9**tries)


def _shares(depth: int, tiles: Tensor) -> Tensor:
    """How much each step counts. A clean probe must be right from the first."""
    by_step = _EARLIER_STEP ** torch.arange(depth - 1, -1, -1, device=tiles.device).to(tiles)
    shares = by_step.view(-1, 1, 1, 1).repeat(1, len(tiles), 1, LANES)
    shares[..., ::CLEAN_EVERY] = 0
    shares[0, ..., ::CLEAN_EVERY] = _CLEAN_SHARE
    return shares
