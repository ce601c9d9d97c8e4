"""Stores patterns in a memory with hidden neurons, and verifies it."""

import math

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import capped_costs
from hamtorch.maths.metrics import METRICS
from hamtorch.maths.ranges import coding_of
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.hidden import HiddenMemory, check_device, readout_connections
from hamtorch.patterns.damage import draw_probes
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.positions import choose_positions, codes_of
from hamtorch.storing.request import StorageError, StoreRequest
from hamtorch.storing.wiring import Wiring
from hamtorch.support.checks import check_fits
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import describe

# The neurons that are checked on all positions. Each costs a pass over the probe, and a probe that
# needs more is better served by the fuller search.
_SHORTLIST = 8
# The fan-in starts below a sixteenth of the size, so that recall reads that much less than a full
# lookup; but with enough inputs to outvote noise, and no more than long patterns have needed.
_MIN_FIRST_FAN_IN, _MAX_FIRST_FAN_IN = 32, 256
# It doubles up to this, past which the search for positions takes too long.
_MAX_FAN_IN = 4096
# It is enough once it loses at most this share of probes that a full lookup would recall.
_MAX_AVOIDABLE_SHARE = 0.002
# A trial has enough probes to measure those shares, unless they would hold more values than this.
_TRIAL_PROBES, _TRIAL_VALUES = 3000, 2**23
# A metric is slower than the default rule and fits fewer damages, so it must gain this share.
_MIN_METRIC_GAIN = 0.005
# Full lookups are slow, so only this many of the lost probes get one.
_FULL_LOOKUPS = 64
# Beside the patterns, building holds their byte codes in a few layouts.
_WORKING_BYTES_PER_VALUE = 6


def store(request: StoreRequest[HiddenMemory]) -> HiddenMemory:
    """The verified memory that `request` asks for. It is built on the CPU, and then moved."""
    check_device(request.patterns.device)
    if request.options.wiring != Wiring() or request.stages is not None:
        argument = "wiring= limits" if request.stages is None else "stages= train"
        raise ValueError(
            f"{argument} connections between visible neurons, which a hidden memory does not "
            "have; leave it out, or use hidden=False"
        )
    builder = _Builder(request)
    fan_in = builder.fan_in_within_limits()
    memory = builder.build_with_enough_inputs() if fan_in is None else builder.build(fan_in)
    lost = builder.verify(memory)
    if len(lost) and not request.best_effort:
        raise StorageError(_why_lost(memory, lost), lost.tolist())
    memory.metric = request.options.metric
    if memory.metric is None and request.options.damage is not None:
        memory.metric = builder.best_metric(memory)
    if request.start is not None:
        memory.widen = request.start.widen
    return memory.to(request.patterns.device)


class _Builder:
    """Builds memories of any fan-in for one request, and tries them on probes."""

    def __init__(self, request: StoreRequest[HiddenMemory]) -> None:
        self.request = request
        self.patterns = request.patterns.cpu()
        self.targets = None if request.targets is None else request.targets.cpu()
        self.levels = None if request.levels is None else request.levels.to("cpu")
        self.rows = self.patterns.flatten(1)
        self.count, self.size = self.rows.shape
        check_fits(
            f"storing {self.count:,} patterns of size {self.size:,}",
            (_WORKING_BYTES_PER_VALUE + self.rows.itemsize) * self.rows.numel(),
            "use fewer or smaller ones",
        )
        self.coding = coding_of(self.patterns, self.levels)
        self.codes = codes_of(self.rows, self.coding)
        self.has_two_levels = self.coding.top == 1

    def fan_in_within_limits(self) -> int | None:
        """The fan-in that the request's limits allow; None if it has none."""
        options = self.request.options
        if options.bits is not None and options.bits < self.coding.top.bit_length():
            raise ValueError(
                "hidden neurons need 8 bits a weight for more than two levels, got "
                f"bits={options.bits}; use bits=8, or give levels=2"
            )
        if options.connections is None:
            return options.fan_in
        readout = readout_connections(self.patterns if self.targets is None else self.targets)
        if options.connections < readout + self.count:
            raise StorageError(
                f"connections={options.connections} is too few: the readout of these patterns "
                f"takes {readout:,}, and each of the {self.count:,} hidden neurons needs inputs too"
            )
        return min((options.connections - readout) // self.count, options.fan_in or self.size)

    def build_with_enough_inputs(self) -> HiddenMemory:
        """Double the fan-in until the pruned search about equals a full one, or gains no more."""
        if self.request.start is None:
            fan_in = max((self.size - 1) // 16, _MIN_FIRST_FAN_IN)
            fan_in = min(fan_in, _MAX_FIRST_FAN_IN, self.size)
        else:
            fan_in = self.request.start.fan_in
        if fan_in >= min(self.size, _MAX_FAN_IN):
            return self.build(fan_in)
        probes, owners = self._draw_trial("fan-in")
        tolerated = _MAX_AVOIDABLE_SHARE * len(owners)
        best, fewest_misses = None, math.inf
        while True:
            memory = self.build(fan_in)
            if len(self.verify(memory)) == 0:
                missed = self._pruned_misses(memory, probes, owners)
                if best is not None and len(missed) >= fewest_misses:
                    return best
                best, fewest_misses = memory, len(missed)
                if fewest_misses <= tolerated:
                    return memory
                share = self._avoidable_share(memory, probes[missed], owners[missed])
                if fewest_misses * share <= tolerated:
                    return memory
            if fan_in >= min(self.size, _MAX_FAN_IN):
                return best or memory
            fan_in = min(2 * fan_in, self.size)

    def build(self, fan_in: int) -> HiddenMemory:
        """The memory of this `fan_in`, with as many of the start's neurons as can stay."""
        request, kept = self.request, list(self.request.kept)
        start = request.start if request.start and request.start.fan_in == fan_in else None
        sources = torch.zeros(self.count, fan_in, dtype=torch.int32, device="cpu")
        reused = np.zeros(self.count, bool)
        if start is not None:
            sources[: len(kept)] = start.sources[kept].cpu()
            reused[: len(kept)] = ~self._confused_by_new_patterns(sources[: len(kept)])
        new_neurons = np.flatnonzero(~reused)
        shape = tuple(self.patterns.shape[1:])
        sources[new_neurons] = choose_positions(
            self.codes, shape, fan_in, new_neurons, request.seed, request.progress
        )
        memory = HiddenMemory.from_sources(
            self.patterns, sources, self.coding, targets=self.targets, levels=self.levels
        )
        # Two levels need no check, which keeps the circuit to counters and a minimum.
        memory.shortlist = 1 if self.has_two_levels else _SHORTLIST
        if start is not None:
            learnt = (start.weight - start.prior_weight.to(start.weight))[kept].cpu()
            memory.weight[reused] += learnt[reused[: len(kept)]]
        return memory

    def verify(self, memory: HiddenMemory) -> Tensor:
        """The indices of the patterns for which the pruned search does not give their output.

        If some are lost and patterns share their codes, it first lengthens `memory.shortlist`.
        """
        lost = self._pruned_misses(memory, self.rows, torch.arange(self.count, device="cpu"))
        if len(lost) == 0 or self.has_two_levels:
            return lost
        most_alike = int(RowIndex(torch.from_numpy(self.codes)).counts.max())
        length = min(most_alike + _SHORTLIST, self.count)
        if most_alike == 1 or memory.shortlist >= length:
            return lost
        memory.shortlist = length
        return lost[self._pruned_misses(memory, self.rows[lost], lost)]

    def best_metric(self, memory: HiddenMemory) -> str | None:
        """The metric that best recalls the expected damage; None unless one beats the default."""
        probes, owners = self._draw_trial("metric")

        def misses(metric: str | None) -> int:
            search = memory._search()._replace(metric=metric)
            return len(self._misses(memory, search.match(probes, None, True).winner, owners))

        to_beat = misses(None) - _MIN_METRIC_GAIN * len(owners)
        if to_beat <= 0:
            return None
        counts = {metric: misses(metric) for metric in METRICS}
        best = min(counts, key=counts.__getitem__)
        return best if counts[best] < to_beat else None

    def _avoidable_share(self, memory: HiddenMemory, probes: Tensor, owners: Tensor) -> float:
        """Of these missed probes, about the share that a check of every pattern would recall."""
        probes, owners = probes[:_FULL_LOOKUPS], owners[:_FULL_LOOKUPS]
        return 1 - len(self._pruned_misses(memory, probes, owners, self.count)) / len(owners)

    def _draw_trial(self, purpose: str) -> tuple[Tensor, Tensor]:
        """Probes with the expected damage, and the index of the pattern behind each."""
        options, generator = self.request.options, seeded(self.request.seed, purpose)
        count = max(min(_TRIAL_PROBES, _TRIAL_VALUES // self.size), 1)
        order = torch.randperm(self.count, generator=generator, device="cpu")
        owners = order.repeat(math.ceil(count / self.count))[:count]
        flips = math.ceil(options.noise * self.size)
        # Hidden neurons take any values, so what a damage returns is not rounded.
        levels = self.levels if options.damage is None else None
        return draw_probes(self.patterns[owners], flips, options.damage, levels, generator), owners

    def _misses(self, memory: HiddenMemory, winners: Tensor, owners: Tensor) -> Tensor:
        """The indices of the `winners` that do not give the output of their `owners`."""
        strayed = (winners != owners).nonzero()[:, 0]
        outputs = memory.outputs.reshape(self.count, -1)
        return strayed[(outputs[winners[strayed]] != outputs[owners[strayed]]).any(1)]

    def _pruned_misses(
        self, memory: HiddenMemory, probes: Tensor, owners: Tensor, shortlist: int | None = None
    ) -> Tensor:
        winners = memory.hidden_layer.match(probes, None, shortlist or memory.shortlist)
        return self._misses(memory, winners, owners)

    def _confused_by_new_patterns(self, sources: Tensor) -> np.ndarray:
        """Which of the first neurons, with these `sources`, read too little of a later pattern."""
        old_count, fan_in = sources.shape
        confused = np.zeros(old_count, bool)
        if old_count == 0:
            return confused
        codes, noise = torch.from_numpy(self.codes), self.request.options.noise
        # Two deviations of the difference that noise makes between two neurons' scores.
        least_score = 2 * math.sqrt(2 * fan_in * noise * (1 - noise)) / (1 - 2 * noise)
        if not self.has_two_levels:
            # One wrong input costs up to `cap`. Only part of that counts, as the shortlist settles
            # close calls and only a crowd of them matters.
            least_score *= self.coding.cap / 4
        expected = codes[:old_count].gather(1, sources.long())
        weight = self.coding.weights(expected)
        layer = HiddenLayer(sources, weight, self.rows[:old_count], self.coding)
        rivals = _SHORTLIST
        batch_size = max(1, _TRIAL_VALUES // max(self.size, rivals * fan_in))
        for first in range(old_count, self.count, batch_size):
            batch = slice(first, first + batch_size)
            nearest = layer.shortlist(self.rows[batch], None, rivals).expand(len(codes[batch]), -1)
            inputs = codes[batch].gather(1, sources[nearest].flatten(1).long())
            costs = capped_costs(
                inputs.view(*nearest.shape, fan_in), expected[nearest], self.coding.cap
            )
            confused[nearest[costs.sum(-1) <= least_score].numpy()] = True
        return confused


def _why_lost(memory: HiddenMemory, lost: Tensor) -> str:
    rows, first = memory.patterns.flatten(1), int(lost[0])
    winner = int(memory.hidden_layer.match(rows[first : first + 1], None, memory.shortlist))
    if torch.equal(rows[first], rows[winner]):
        advice = f"keys {winner} and {first} are equal but their targets differ, so drop one"
    elif torch.equal(rows[first].double(), rows[winner].double()):
        advice = f"patterns {winner} and {first} differ by less than float64 can tell, so drop one"
    else:
        advice = f"raise fan_in above {memory.fan_in}"
    return (
        f"{len(lost)} of {memory.count} patterns are not recalled ({describe(lost)}): {advice}, "
        "or ask for best effort"
    )
