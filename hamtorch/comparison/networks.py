"""The networks that every regime shares, and how each regime sets out to train them."""

import copy
import math

import torch
from lightning.pytorch import Callback
from torch import Tensor

from hamtorch.comparison.regimes import Regime
from hamtorch.comparison.settings import Settings
from hamtorch.maths.fields import linear_field
from hamtorch.maths.margin import MarginStart
from hamtorch.maths.staircase import matched
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.sampling import random_patterns
from hamtorch.support.processes import process_count, shard
from hamtorch.support.seeds import seeded
from hamtorch.training import DeltaRule, GradualPruning, MarginRule, MemoryModule, PatternData


class Networks:
    """The patterns and the pruned prior of every network. A process trains its share of them."""

    def __init__(self, settings: Settings, patterns: Tensor | None) -> None:
        if settings.networks < process_count():
            raise ValueError(
                f"{process_count()} processes need as many networks, got {settings.networks}"
            )
        self.settings = settings
        levels = torch.tensor(settings.levels, dtype=torch.float64)
        if patterns is None:
            patterns = random_patterns(
                settings.count,
                settings.size,
                levels,
                networks=settings.networks,
                generator=seeded(settings.seed, "patterns"),
            )
        else:
            patterns = patterns.flatten(1).expand(settings.networks, -1, -1)
        given = Levels.listed(levels)
        self.patterns, self.levels = (
            given.balance(patterns).float(),
            given.balanced().to(torch.float32),
        )
        self.prior = HebbianLayer.from_patterns(
            self.patterns,
            prior=settings.prior,
            min_weight=settings.min_weight,
            fan_in=settings.fan_in,
            ensemble=True,
        )
        self.mean_fan_in = self.prior.connections / (settings.networks * settings.size)
        if self.mean_fan_in < 1:
            raise ValueError(
                f"min_weight {settings.min_weight:g} leaves under one connection a neuron with "
                f"{settings.count} patterns; lower it, or give fan_in"
            )
        with torch.no_grad():
            self.levels = matched(self.levels, self.prior(self.patterns), self.patterns)
        mine = shard(settings.networks)
        self._mine = slice(mine.start, mine.stop)

    def prepare(self, regime: Regime) -> tuple[MemoryModule, PatternData, list[Callback]]:
        """What Lightning needs to train this process's networks under `regime`."""
        if regime.rule == "margin":
            return self._prepare_margin()
        layer = self.prior
        if regime.start == "random":
            generator = seeded(self.settings.seed, "random start")
            layer = copy.deepcopy(layer).reset_to_random(generator=generator)
        # A normalised step as large as the thesis's would chase each noisy probe.
        rate = DeltaRule.learning_rate if len(self.levels) == 2 else 0.15
        rule = DeltaRule(regime.rule == "derivative", 0 if regime.rule == "none" else rate)
        threshold = MultilevelThreshold.from_stairs(self.levels)
        data = self._data(flips=self.settings.flips if regime.noisy else 0, batches=1)
        return MemoryModule(layer.select(self._mine), threshold, rule), data, []

    def _prepare_margin(self) -> tuple[MemoryModule, PatternData, list[Callback]]:
        """The margin rule picks its own connections, and no more of them than the others have."""
        size, epochs = self.settings.size, self.settings.epochs
        batches = math.ceil(MarginRule.steps / epochs)
        rule = MarginRule(noise=min(self.settings.flips / size, 0.45), steps=batches * epochs)
        start = MarginStart(self.patterns[self._mine], self.levels, rule.noise)
        weight = start.weight(torch.arange(size))
        bias = start.centre - linear_field(start.centre, weight)
        # A gain of `size` puts the fields in Hebbian units, on which `tolerance` depends.
        layer = HebbianLayer.from_weight(size * weight, bias=size * bias, centre=start.centre)
        threshold = MultilevelThreshold.from_stairs(self.levels.at_gain(size))
        pruning = GradualPruning(math.floor(self.mean_fan_in), steps=rule.steps * 2 // 3)
        return MemoryModule(layer, threshold, rule), self._data(0, batches), [pruning]

    def _data(self, flips: int, batches: int) -> PatternData:
        return PatternData(
            self.patterns,
            flips=flips,
            levels=self.levels.values,
            batches=batches,
            networks=self._mine,
            seed=self.settings.seed,
        )
