"""The networks that every regime shares, and how each regime trains them."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from hamtorch.comparison.recording import BudgetCurves, Recorder
from hamtorch.comparison.regimes import Regime
from hamtorch.comparison.settings import Settings
from hamtorch.maths.staircase import matched
from hamtorch.nn.hebbian import HebbianLayer
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.levels import Levels
from hamtorch.patterns.sampling import random_patterns
from hamtorch.sparse.connections import Connections
from hamtorch.storing.job import Job, Stage, refuse_self_connections, run_stages
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.stages import MarginTraining, NetworkTraining
from hamtorch.storing.task import Task
from hamtorch.support.processes import process_count, shard
from hamtorch.support.seeds import seeded
from hamtorch.training import DeltaRule, MemoryModule, PatternData, RecallCurves
from hamtorch.training.curves import flip_grid

# Hundreds of networks train at once, so the network run is shorter and shallower than in `store`:
# a brief head start on a quarter more inputs, and then few probes through few steps of recall.
_HEAD_START_RATIO, _HEAD_START_STEPS = 1.25, 60
_DEPTH, _PROBES = 3, 64
# The network run takes `_WORK` / connections steps, within these bounds, to keep its time even.
_MIN_STEPS, _MAX_STEPS, _WORK = 50, 300, 20_000_000
# With more than two levels the delta rule's step is normalised, and the thesis's rate would chase
# each noisy probe.
_MULTILEVEL_RATE = 0.15
# The margin is not defined from half the positions wrong on.
_MAX_NOISE = 0.45


class Ensemble:
    """The patterns and the pruned prior of every network. A process trains its share of them."""

    def __init__(self, settings: Settings, patterns: Tensor | None) -> None:
        if settings.networks < process_count():
            raise ValueError(
                f"{process_count()} processes need as many networks, got {settings.networks}"
            )
        self.settings = settings
        values = torch.tensor(settings.levels, dtype=torch.float64, device="cpu")
        if patterns is None:
            patterns = random_patterns(
                settings.count,
                settings.size,
                values,
                networks=settings.networks,
                generator=seeded(settings.seed, "patterns"),
            )
        else:
            patterns = patterns.flatten(1).expand(settings.networks, -1, -1)
        levels = Levels.listed(values)
        self.patterns = levels.balance(patterns).float()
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
            balanced = levels.balanced().to(torch.float32)
            self.levels = matched(balanced, self.prior(self.patterns), self.patterns)
        self.noise = min(settings.flips / settings.size, _MAX_NOISE)
        self.budget = self.prior.connections // settings.networks
        self.test_flips = flip_grid(settings.size, settings.flips)
        own_networks = shard(settings.networks)
        self.own_networks = slice(own_networks.start, own_networks.stop)

    def train(self, regime: Regime, recorder: Recorder) -> None:
        """Train this process's networks under one of the built-in regimes."""
        if regime.rule == "margin":
            self._train_margin(recorder)
        elif regime.rule == "network":
            self._train_network(recorder)
        else:
            recorder.fit(*self.delta_training(regime), [], RecallCurves(self.test_flips))

    def train_with_stages(self, stages: Sequence[Stage], recorder: Recorder) -> None:
        """Run any `stages`, and then measure their networks in a run that changes no weight."""
        job = _EnsembleJob(**self._job_fields(recorder.device))
        network = run_stages((*stages, refuse_self_connections), job, job.task.empty_network())
        connections = int(network.counts.view(-1, self.settings.size).sum(1).max())
        if connections > self.budget:
            raise ValueError(
                f"these stages= left a network with {connections:,} connections, but the runs are "
                f"compared at {self.budget:,}; keep to job.options.connections"
            )
        layer = job.task.masked_layer(network)
        module = MemoryModule(layer, job.task.threshold(), DeltaRule(learning_rate=0))
        recorder.fit(module, self.data(), [], RecallCurves(self.test_flips))

    def delta_training(self, regime: Regime) -> tuple[MemoryModule, PatternData]:
        """The module and the data of one of the thesis's regimes."""
        layer = self.prior
        if regime.start == "random":
            generator = seeded(self.settings.seed, "random start")
            layer = copy.deepcopy(layer).reset_to_random(generator=generator)
        rate = DeltaRule.learning_rate if len(self.levels) == 2 else _MULTILEVEL_RATE
        rule = DeltaRule(regime.rule == "derivative", 0 if regime.rule == "none" else rate)
        threshold = MultilevelThreshold.from_stairs(self.levels)
        module = MemoryModule(layer.select(self.own_networks), threshold, rule)
        return module, self.data(flips=self.settings.flips if regime.noisy else 0)

    def data(self, batches: int = 1, flips: int = 0) -> PatternData:
        """This process's patterns, with the noise that they have in the whole ensemble."""
        return PatternData(
            self.patterns,
            flips=flips,
            levels=self.levels.values,
            batches=batches,
            networks=self.own_networks,
            seed=self.settings.seed,
        )

    def _train_margin(self, recorder: Recorder) -> None:
        fan_in = math.floor(self.mean_fan_in)
        stage = MarginTraining(fan_in, self._in_whole_epochs(MarginTraining.steps))
        curves = BudgetCurves(self.test_flips, fan_in * self.settings.size, equal_fan_in=True)
        job = _RecordedJob(**self._job_fields(recorder.device), recorder=recorder, curves=curves)
        run_stages([stage], job, job.task.empty_network())

    def _train_network(self, recorder: Recorder) -> None:
        fields = self._job_fields(recorder.device)
        head_start = MarginTraining(
            math.ceil(_HEAD_START_RATIO * self.mean_fan_in), _HEAD_START_STEPS
        )
        job = _EnsembleJob(**fields)
        network = run_stages([head_start], job, job.task.empty_network())

        steps = min(_MAX_STEPS, max(_MIN_STEPS, _WORK // self.prior.connections))
        stage = NetworkTraining(self._in_whole_epochs(steps), depth=_DEPTH, probes=_PROBES)
        curves = BudgetCurves(self.test_flips, self.budget, equal_fan_in=False)
        run_stages([stage], _RecordedJob(**fields, recorder=recorder, curves=curves), network)

    def _in_whole_epochs(self, steps: int) -> int:
        return math.ceil(steps / self.settings.epochs) * self.settings.epochs

    def _job_fields(self, device: torch.device) -> dict[str, Any]:
        """What a stage is given here. Its budget is the mean of the prior's connections."""
        return {
            "task": _EnsembleTask(self, device),
            "options": StoreOptions(connections=self.budget, noise=self.noise),
            "seed": self.settings.seed,
            "generator": seeded(self.settings.seed, "stages"),
            "best_effort": True,
            "progress": False,
        }


class _EnsembleTask(Task):
    """This process's networks, at the gain of Hebbian units, on which `tolerance` depends."""

    def __init__(self, ensemble: Ensemble, device: torch.device) -> None:
        patterns = ensemble.patterns[ensemble.own_networks].to(device)
        levels = ensemble.levels.to(device)
        super().__init__(patterns, None, levels, ensemble.settings.size, ensemble.noise)
        self._ensemble = ensemble

    def data(self, batches: int, seed: int) -> PatternData:
        return self._ensemble.data(batches)


class _EnsembleJob(Job):
    """Every process has networks of its own, and trains them itself."""

    def run_once(self, train: Callable[[], Connections]) -> Connections:
        return train()


@dataclass(frozen=True, kw_only=True)
class _RecordedJob(_EnsembleJob):
    """The job of a regime's last stage, whose training is the run that the curves follow."""

    recorder: Recorder
    curves: RecallCurves

    def batches_per_epoch(self, steps: int) -> int:
        return math.ceil(steps / self.recorder.settings.epochs)

    def fit(
        self,
        module: MemoryModule,
        data: PatternData,
        steps: int,
        callbacks: Sequence[Callback],
        name: str = "",
    ) -> None:
        self.recorder.fit(module, data, callbacks, self.curves)
