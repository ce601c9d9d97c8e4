"""Stores patterns in a memory with hidden neurons, and verifies it."""

import math

import numpy as np
import torch
from torch import Tensor

from hamtorch.maths.matching import capped_costs
from hamtorch.memories.hidden.positions import choose_positions, codes_of, distinct_rows
from hamtorch.memories.hidden.ranges import coding_of
from hamtorch.nn.hidden import HiddenMemory, check_device, readout_connections
from hamtorch.patterns.damage import change_positions, damaged
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.storing.request import Request, StorageError
from hamtorch.support.checks import check_fits
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import describe

# The shortlist is the first of these that holds the right neuron for nearly every noisy probe.
_SHORTLISTS, _UNLISTED = (8, 12, 16, 24, 32, 48, 64), 0.003
# The fan-in starts below a sixteenth of the size, within these bounds, and doubles up to the last.
_FEWEST, _AMPLE, _MOST = 32, 256, 4096
# It is enough once it loses at most this share of probes that a full lookup would recall.
_AVOIDABLE = 0.002
_TRIAL_PROBES, _TRIAL_VALUES, _LOOKUPS = 3000, 2**23, 64


def store_hidden(request: Request) -> HiddenMemory:
    """The verified memory that `request` asks for. It is built on the CPU, and then moved."""
    check_device(request.patterns.device)
    builder = _Builder(request)
    budget = _budget(request, builder)
    memory = _with_enough_inputs(builder) if budget is None else builder.build(budget)
    lost = builder.lost(memory)
    if len(lost) and not request.best_effort:
        raise StorageError(_why_lost(memory, lost), lost.tolist())
    for name in ("fan_in", "connections", "bits"):
        if (value := _asked(request, name)) is not None:
            memory.settings[name] = value
    return memory.to(request.patterns.device)


class _Builder:
    """What the memories of every fan-in share."""

    def __init__(self, request: Request) -> None:
        self.request, self.patterns = request, request.patterns.cpu()
        self.targets = None if request.targets is None else request.targets.cpu()
        self.levels = None if request.levels is None else request.levels.to("cpu")
        self.rows = self.patterns.flatten(1)
        self.count, self.size = self.rows.shape
        job = f"storing {self.count:,} patterns of size {self.size:,}"
        check_fits(job, (6 + self.rows.itemsize) * self.rows.numel(), "use fewer or smaller ones")
        self.coding = coding_of(self.patterns, self.levels)
        self.codes = codes_of(self.rows, self.coding)
        self.start = request.start if isinstance(request.start, HiddenMemory) else None

    def build(self, fan_in: int) -> HiddenMemory:
        """The memory of this `fan_in`, with as much of `start` as can stay."""
        request, kept = self.request, list(self.request.kept)
        sources = torch.zeros(self.count, fan_in, dtype=torch.int32, device="cpu")
        stays = np.zeros(self.count, bool)
        start = self.start if self.start is not None and self.start.fan_in == fan_in else None
        if start is not None:
            sources[: len(kept)] = start.sources[kept].cpu()
            stays[: len(kept)] = ~self._confused(sources[: len(kept)])
        new = np.flatnonzero(~stays)
        shape = tuple(self.patterns.shape[1:])
        sources[new] = choose_positions(
            self.codes, shape, fan_in, new, request.seed, request.progress
        )
        memory = HiddenMemory.wired(
            self.patterns,
            sources,
            self.coding,
            targets=self.targets,
            levels=self.levels,
        )
        # Two levels need no check, which keeps the circuit to counters and a minimum.
        memory.shortlist = 1 if self.coding.top == 1 else self._shortlist(memory)
        if start is not None:
            learnt = (start.weight - start.prior_weight.to(start.weight))[kept].cpu()
            memory.weight[stays] += learnt[stays[: len(kept)]]
        return memory

    def lost(self, memory: HiddenMemory) -> Tensor:
        """The patterns that do not recall their output, with a longer shortlist if that helps.

        It does where many patterns are so close that they have the same codes.
        """
        lost = self._misses(memory, self.rows, torch.arange(self.count, device="cpu"))
        if len(lost) and self.coding.top > 1:
            crowd = int(np.bincount(distinct_rows(self.codes)[1]).max())
            if crowd > 1 and memory.shortlist < (length := min(crowd + _SHORTLISTS[0], self.count)):
                memory.shortlist = length
                lost = lost[self._misses(memory, self.rows[lost], lost)]
        return lost

    def is_enough(self, memory: HiddenMemory) -> bool:
        """Whether `memory` recalls damaged probes about as well as a full lookup would."""
        request, generator = self.request, seeded(self.request.seed, "fan-in")
        owners = self._owners(generator)
        if request.damage is not None:
            probes = damaged(self.patterns[owners], request.damage, None, generator).flatten(1)
        else:
            clean, flips = self.rows[owners], math.ceil(request.noise * self.size)
            probes = change_positions(clean, flips, self.levels or Levels.of(clean), generator)
        misses = self._misses(memory, probes, owners)
        if len(misses) <= _AVOIDABLE * len(owners):
            return True
        some = misses[:_LOOKUPS]
        hopeless = self._misses(memory, probes[some], owners[some], self.count)
        return len(misses) * (1 - len(hopeless) / len(some)) <= _AVOIDABLE * len(owners)

    def _owners(self, generator: torch.Generator) -> Tensor:
        """The patterns that a trial's probes come from."""
        trials = max(min(_TRIAL_PROBES, _TRIAL_VALUES // self.size), 1)
        order = torch.randperm(self.count, generator=generator, device="cpu")
        return order.repeat(-(-trials // self.count))[:trials]

    def _shortlist(self, memory: HiddenMemory) -> int:
        """Longer where patterns crowd, as patches of sky do, and noise shuffles their scores."""
        lengths = [each for each in _SHORTLISTS if 4 * each <= self.count]
        if len(lengths) < 2:
            return _SHORTLISTS[0]
        generator = seeded(self.request.seed, "shortlist")
        owners = self._owners(generator)
        deviation = min(0.7 * float(self.codes[owners[:256]].std()), self.coding.top / 5)
        noise = torch.randn(len(owners), self.size, generator=generator, device="cpu")
        probes = self.rows[owners] + noise * deviation / self.coding.gain
        listed = memory.hidden_layer.shortlist(probes, None, lengths[-1])
        missing = ((listed == owners.unsqueeze(1)).cumsum(1) == 0).float().mean(0)
        return next((each for each in lengths if missing[each - 1] <= _UNLISTED), lengths[-1])

    def _misses(
        self, memory: HiddenMemory, probes: Tensor, owners: Tensor, shortlist: int | None = None
    ) -> Tensor:
        """The places of the `probes` that do not give the output of their `owners`."""
        winners = memory.hidden_layer.match(probes, None, shortlist or memory.shortlist).winner
        others = (winners != owners).nonzero()[:, 0]
        outputs = memory.outputs.reshape(self.count, -1)
        return others[(outputs[winners[others]] != outputs[owners[others]]).any(1)]

    def _confused(self, sources: Tensor) -> np.ndarray:
        """Which of the first neurons, with these `sources`, read too little of a later pattern."""
        old, fan_in = sources.shape
        codes, noise = torch.from_numpy(self.codes), self.request.noise
        # Two deviations of the difference that noise makes between two neurons' scores.
        needed = 2 * math.sqrt(2 * fan_in * noise * (1 - noise)) / (1 - 2 * noise)
        # With more levels the shortlist settles close calls, so only a crowd of them matters.
        bar = needed if self.coding.top == 1 else needed * self.coding.cap / 4
        expected = codes[:old].gather(1, sources.long())
        layer = HiddenLayer(sources, self.coding.weights(expected), self.rows[:old], self.coding)
        confused, step = np.zeros(old, bool), max(1, _TRIAL_VALUES // max(self.size, 8 * fan_in))
        for first in range(old, self.count if old else 0, step):
            later = slice(first, first + step)
            near = layer.shortlist(self.rows[later], None, 8).expand(len(codes[later]), -1)
            seen = codes[later].gather(1, sources[near].flatten(1).long()).view(*near.shape, fan_in)
            margins = capped_costs(seen, expected[near], self.coding.cap).sum(-1)
            confused[near[margins <= bar].numpy()] = True
        return confused


def _asked(request: Request, name: str) -> int | None:
    """A budget as given, or else as a hidden `start` was given it."""
    old = request.start.settings if isinstance(request.start, HiddenMemory) else {}
    return getattr(request, name) or old.get(name)


def _budget(request: Request, builder: _Builder) -> int | None:
    """The fan-in that the request's limits allow; None if it has none."""
    if request.wiring is not None:
        raise ValueError(
            "wiring= limits connections between visible neurons, which a hidden memory does not "
            "have; leave it out, or use hidden=False"
        )
    if (bits := _asked(request, "bits")) is not None and bits < builder.coding.top.bit_length():
        raise ValueError(
            f"hidden neurons need 8 bits a weight for more than two levels, got bits={bits}"
            "; use bits=8, or give levels=2"
        )
    fan_in, connections = _asked(request, "fan_in"), _asked(request, "connections")
    if connections is None:
        return fan_in
    readout = readout_connections(builder.patterns if builder.targets is None else builder.targets)
    if connections < readout + builder.count:
        raise StorageError(
            f"connections={connections} is too few: the readout of these patterns takes "
            f"{readout:,}, and each of the {builder.count:,} hidden neurons needs inputs too"
        )
    return min((connections - readout) // builder.count, fan_in or builder.size)


def _with_enough_inputs(builder: _Builder) -> HiddenMemory:
    size, start = builder.size, builder.start
    fan_in = min(max((size - 1) // 16, _FEWEST), _AMPLE, size) if start is None else start.fan_in
    while True:
        memory = builder.build(fan_in)
        if fan_in >= min(size, _MOST) or (
            not len(builder.lost(memory)) and builder.is_enough(memory)
        ):
            return memory
        fan_in = min(2 * fan_in, size)


def _why_lost(memory: HiddenMemory, lost: Tensor) -> str:
    rows, first = memory.patterns.flatten(1), int(lost[0])
    winner = int(memory.hidden_layer.match(rows[first : first + 1], None, memory.shortlist).winner)
    advice = f"raise fan_in above {memory.fan_in}"
    if torch.equal(rows[first], rows[winner]):
        advice = f"keys {winner} and {first} are equal but their targets differ, so drop one"
    elif torch.equal(rows[first].double(), rows[winner].double()):
        advice = f"patterns {winner} and {first} differ by less than float64 can tell, so drop one"
    return (
        f"{len(lost)} of {memory.count} patterns are not recalled ({describe(lost)}): {advice}, "
        "or ask for best effort"
    )
