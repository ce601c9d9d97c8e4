"""The networks that every regime shares, and how each regime sets out to train them."""

import copy
import math
from typing import NamedTuple

import torch
from lightning.pytorch import Callback
from torch import Tensor

from hamtorch.comparison.budget import BudgetCurves
from hamtorch.comparison.regimes import Regime
from hamtorch.comparison.settings import Settings
from hamtorch.maths.fields import linear_field
from hamtorch.maths.margin import MarginStart
from hamtorch.maths.staircase import matched
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.sampling import random_patterns
from hamtorch.storing.limits import Limits
from hamtorch.storing.stages.margin import MarginTraining
from hamtorch.storing.stages.network import NetworkTraining
from hamtorch.support.processes import process_count, shard
from hamtorch.support.seeds import seeded
from hamtorch.training import DeltaRule, MemoryModule, PatternData, RecallCurves
from hamtorch.training.curves import flip_grid
from hamtorch.training.fitting import fit

# Hundreds of networks train at once, so the network run is shorter and shallower than in `store`.
_HEAD_START, _HEAD_START_STEPS, _DEPTH, _PROBES = 1.25, 60, 3, 64
_LEAST_STEPS, _MOST_STEPS, _WORK = 50, 300, 20_000_000


class Training(NamedTuple):
    """One regime, ready to fit. `curves` is to follow the other `callbacks`."""

    module: MemoryModule
    data: PatternData
    callbacks: list[Callback]
    curves: RecallCurves


class Networks:
    """The patterns and the pruned prior of every network. A process trains its share of them."""

    def __init__(self, settings: Settings, patterns: Tensor | None) -> None:
        if settings.networks < process_count():
            raise ValueError(
                f"{process_count()} processes need as many networks, got {settings.networks}"
            )
        self.settings = settings
        levels = torch.tensor(settings.levels, dtype=torch.float64, device="cpu")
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

    def prepare(self, regime: Regime, device: torch.device) -> Training:
        """What Lightning needs to train this process's networks under `regime`."""
        flips = flip_grid(self.settings.size, self.settings.flips)
        if regime.rule == "margin":
            return self._margin_run(flips)
        if regime.rule == "network":
            return self._network_run(flips, device)
        layer = self.prior
        if regime.start == "random":
            generator = seeded(self.settings.seed, "random start")
            layer = copy.deepcopy(layer).reset_to_random(generator=generator)
        # A normalised step as large as the thesis's would chase each noisy probe.
        rate = DeltaRule.learning_rate if len(self.levels) == 2 else 0.15
        rule = DeltaRule(regime.rule == "derivative", 0 if regime.rule == "none" else rate)
        threshold = MultilevelThreshold.from_stairs(self.levels)
        data = self._data(flips=self.settings.flips if regime.noisy else 0, batches=1)
        module = MemoryModule(layer.select(self._mine), threshold, rule)
        return Training(module, data, [], RecallCurves(flips))

    @property
    def _noise(self) -> float:
        return min(self.settings.flips / self.settings.size, 0.45)

    def _margin_run(self, flips: list[int]) -> Training:
        """The first stage of `store`. It picks its own connections, and no more than the others."""
        fan_in, epochs = math.floor(self.mean_fan_in), self.settings.epochs
        batches = math.ceil(MarginTraining.steps / epochs)
        module, callbacks = self._margin_module(MarginTraining(fan_in, batches * epochs))
        return Training(
            module,
            self._data(0, batches),
            callbacks,
            BudgetCurves(flips, fan_in * self.settings.size, equal_shares=True),
        )

    def _network_run(self, flips: list[int], device: torch.device) -> Training:
        """The whole-network stage of `store`, after a head start from the first."""
        settings = self.settings
        first = MarginTraining(math.ceil(_HEAD_START * self.mean_fan_in), _HEAD_START_STEPS)
        module, callbacks = self._margin_module(first)
        fit(module, self._data(0, first.steps), 1, callbacks, device=device)

        steps = min(_MOST_STEPS, max(_LEAST_STEPS, _WORK // self.prior.connections))
        batches = math.ceil(steps / settings.epochs)
        budget = self.prior.connections // settings.networks
        rule, callbacks = NetworkTraining(batches * settings.epochs).method(
            Limits(connections=budget), self._noise, settings.seed, depth=_DEPTH, probes=_PROBES
        )
        curves = BudgetCurves(flips, budget, equal_shares=False)
        module = MemoryModule(module.layer, module.threshold, rule)
        return Training(module, self._data(0, batches), callbacks, curves)

    def _margin_module(self, stage: MarginTraining) -> tuple[MemoryModule, list[Callback]]:
        size = self.settings.size
        rule, callbacks = stage.method(self._noise, size - 1)
        start = MarginStart(self.patterns[self._mine], self.levels, rule.noise)
        weight = start.weight(torch.arange(size, device=self.patterns.device))
        bias = start.centre - linear_field(start.centre, weight)
        # A gain of `size` puts the fields in Hebbian units, on which `tolerance` depends.
        layer = HebbianLayer.from_weight(size * weight, bias=size * bias, centre=start.centre)
        threshold = MultilevelThreshold.from_stairs(self.levels.at_gain(size))
        return MemoryModule(layer, threshold, rule), callbacks

    def _data(self, flips: int, batches: int) -> PatternData:
        return PatternData(
            self.patterns,
            flips=flips,
            levels=self.levels.values,
            batches=batches,
            networks=self._mine,
            seed=self.settings.seed,
        )
