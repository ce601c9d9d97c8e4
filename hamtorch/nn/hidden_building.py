"""Builds and verifies the neurons of a hidden memory, on the CPU. `store` and `add` share it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths.matching import Coding, capped_costs
from hamtorch.maths.row_index import RowIndex
from hamtorch.nn.base import Memory
from hamtorch.nn.hidden_state import readout_connections
from hamtorch.patterns.damage import Damage, draw_probes
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.lookup import lookup
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.positions import (
    choose_among_nearest,
    choose_positions,
    first_equal,
    patterns_at_risk,
)
from hamtorch.support.errors import StorageError
from hamtorch.support.seeds import seeded
from hamtorch.support.tables import describe

# The entry of `settings` that holds a metric which `store` chose for the damage, unasked.
CHOSEN_METRIC = "chosen_metric"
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
# Full lookups are slow, so only this many of the lost probes get one.
_FULL_LOOKUPS = 64


def requested_metric(memory: Memory, metric: str | None) -> str | None:
    """`metric`, which is the memory's own, unless `store` chose it unasked."""
    return None if metric == memory.settings.get(CHOSEN_METRIC) else metric


class OldNeurons(NamedTuple):
    """The neurons that the first patterns already have. Each tensor is (old count, fan_in).

    Attributes:
        sources: The positions that they read.
        weight: Their weights.
        prior_weight: Their weights before training; None if the coding has not changed.
        renew: Whether the untrained ones get new positions. It needs `prior_weight`.
    """

    sources: Tensor
    weight: Tensor
    prior_weight: Tensor | None = None
    renew: bool = False

    @property
    def trained(self) -> Tensor:
        """Whether training has moved each neuron's weights, (old count,)."""
        assert self.prior_weight is not None
        return (self.weight != self.prior_weight.to(self.weight.dtype)).any(1)


@dataclass(kw_only=True)
class Builder:
    """Builds layers of any fan-in for a set of patterns, and tries them on probes.

    Attributes:
        patterns: (count, *shape).
        targets: (count, *output_shape), or None.
        levels: Their levels, or None if they are continuous.
        coding: How their values become codes.
        codes: Those codes, as uint8, (count, size).
        noise: The share of positions that probes are expected to have wrong.
        damage: The damage to expect in place of that, or None.
        metric: The metric whose lookup must recall every pattern. If None, the pruned search must.
        seed: Fixes the result.
        progress: Whether to draw a bar; if None, only on a terminal.
        shortlist: By default what the coding needs. `verify` may lengthen it.
    """

    patterns: Tensor
    targets: Tensor | None
    levels: Levels | None
    coding: Coding
    codes: Tensor
    noise: float
    damage: Damage | None
    metric: str | None
    seed: int = 0
    progress: bool | None = False
    shortlist: int = 0

    def __post_init__(self) -> None:
        self.rows = self.patterns.flatten(1)
        self.count, self.size = self.rows.shape
        self.outputs = self.rows if self.targets is None else self.targets.reshape(self.count, -1)
        self.has_two_levels = self.coding.top == 1
        # Two levels need no check, which keeps the circuit to counters and a minimum.
        self.shortlist = self.shortlist or min(1 if self.has_two_levels else _SHORTLIST, self.count)

    def fan_in_within(
        self, fan_in: int | None, connections: int | None, bits: int | None
    ) -> int | None:
        """The fan-in that these limits allow; None if they set none."""
        if bits is not None and bits < self.coding.top.bit_length():
            raise ValueError(
                "hidden neurons need 8 bits a weight for more than two levels, got "
                f"bits={bits}; use bits=8, or give levels=2"
            )
        if connections is None:
            return fan_in
        readout = readout_connections(self.outputs)
        if connections < readout + self.count:
            raise StorageError(
                f"connections={connections} is too few: the readout of these patterns "
                f"takes {readout:,}, and each of the {self.count:,} hidden neurons needs inputs too"
            )
        return min((connections - readout) // self.count, fan_in or self.size)

    def build_with_enough_inputs(self, old: OldNeurons | None) -> HiddenLayer:
        """Double the fan-in until the pruned search about equals a full one, or gains no more."""
        if old is None:
            fan_in = max((self.size - 1) // 16, _MIN_FIRST_FAN_IN)
            fan_in = min(fan_in, _MAX_FIRST_FAN_IN, self.size)
        else:
            fan_in = old.sources.shape[1]
        if fan_in >= min(self.size, _MAX_FAN_IN):
            return self.build(fan_in, old)
        probes, owners = self.draw_trial("fan-in")
        tolerated = _MAX_AVOIDABLE_SHARE * len(owners)
        best, fewest_misses = None, math.inf
        while True:
            layer = self.build(fan_in, old)
            if len(self._verify_pruned(layer)) == 0:
                missed = self.misses(layer.match(probes, None, self.shortlist), owners)
                if best is not None and len(missed) >= fewest_misses:
                    return best
                best, fewest_misses = layer, len(missed)
                if fewest_misses <= tolerated:
                    return layer
                share = self._avoidable_share(layer, probes[missed], owners[missed])
                if fewest_misses * share <= tolerated:
                    return layer
            if fan_in >= min(self.size, _MAX_FAN_IN):
                return best or layer
            fan_in = min(2 * fan_in, self.size)

    def build(self, fan_in: int, old: OldNeurons | None) -> HiddenLayer:
        """The layer of this `fan_in`, with as many of the `old` neurons as can stay."""
        layer, unset = self._extended(fan_in, old)
        shape = tuple(self.patterns.shape[1:])
        sources = choose_positions(
            self.codes.numpy(), shape, fan_in, unset.numpy(), self.seed, self.progress
        )
        self._connect(layer, unset, sources)
        return layer

    def build_onto(self, old: OldNeurons) -> tuple[HiddenLayer, Tensor]:
        """`build` and `verify` for a few new patterns, which look only at those near them."""
        fan_in = old.sources.shape[1]
        layer, unset = self._extended(fan_in, old)
        shape = tuple(self.patterns.shape[1:])
        # A copy reads what its original does, as it would after `choose_positions`.
        originals = first_equal(self.codes, unset)
        is_searched = torch.isin(originals, unset)
        sources = layer.sources[originals]
        sources[is_searched] = choose_among_nearest(
            self.codes, shape, fan_in, unset[is_searched], self.seed
        )
        self._connect(layer, unset, sources)
        if self.metric is not None:
            # No later pattern is nearer to an old one than that is to itself.
            return layer, self.verify(layer, unset)
        return layer, self.verify(layer, patterns_at_risk(self.rows, self.codes, unset, sources))

    def winners(self, layer: HiddenLayer, probes: Tensor) -> Tensor:
        """The pattern that each of `probes` gets from the search that is verified."""
        if self.metric is None:
            return layer.match(probes, None, self.shortlist)
        return lookup(probes, None, self.rows, self.metric, 1)[0][:, 0]

    def verify(self, layer: HiddenLayer, suspects: Tensor | None = None) -> Tensor:
        """Of the `suspects`, or of all patterns, those whose output `winners` misses."""
        if self.metric is None:
            return self._verify_pruned(layer, suspects)
        owners = torch.arange(self.count, device="cpu") if suspects is None else suspects
        return owners[self.misses(self.winners(layer, self.rows[owners]), owners)]

    def _verify_pruned(self, layer: HiddenLayer, suspects: Tensor | None = None) -> Tensor:
        """`verify` for the pruned search, whatever the metric.

        If some are lost and patterns share their codes, it first lengthens `shortlist`.
        """
        probes = self.rows if suspects is None else self.rows[suspects]
        owners = torch.arange(self.count, device="cpu") if suspects is None else suspects
        lost = owners[self.misses(layer.match(probes, None, self.shortlist), owners)]
        if len(lost) == 0 or self.has_two_levels:
            return lost
        most_alike = int(RowIndex(self.codes).counts.max())
        length = min(most_alike + _SHORTLIST, self.count)
        if most_alike == 1 or self.shortlist >= length:
            return lost
        self.shortlist = length
        return lost[self.misses(layer.match(self.rows[lost], None, length), lost)]

    def why_lost(self, layer: HiddenLayer, lost: Tensor, where: str = "") -> str:
        """What to tell the user of these `lost` patterns. `where` says what takes new options."""
        first = int(lost[0])
        winner = int(self.winners(layer, self.rows[first : first + 1]))
        pair = f"{winner} and {first}"
        if torch.equal(self.rows[first], self.rows[winner]):
            advice = f"keys {pair} are equal but their targets differ, so drop one"
        elif self.metric or torch.equal(self.rows[first].double(), self.rows[winner].double()):
            advice = f"patterns {pair} differ by less than float64 can tell, so drop one"
        else:
            advice = (
                f"{where}raise fan_in above {layer.sources.shape[1]}, with any budget of "
                "connections, or give metric= for a full lookup"
            )
        search = "the pruned search" if self.metric is None else f"the {self.metric} lookup"
        return (
            f"{len(lost)} of {self.count} patterns are not recalled by {search} "
            f"({describe(lost)}): {advice}"
        )

    def draw_trial(self, purpose: str) -> tuple[Tensor, Tensor]:
        """Probes with the expected damage, and the index of the pattern behind each."""
        generator = seeded(self.seed, purpose)
        count = max(min(_TRIAL_PROBES, _TRIAL_VALUES // self.size), 1)
        order = torch.randperm(self.count, generator=generator, device="cpu")
        owners = order.repeat(math.ceil(count / self.count))[:count]
        flips = math.ceil(self.noise * self.size)
        # Hidden neurons take any values, so what a damage returns is not rounded.
        levels = self.levels if self.damage is None else None
        return draw_probes(self.patterns[owners], flips, self.damage, levels, generator), owners

    def misses(self, winners: Tensor, owners: Tensor) -> Tensor:
        """The indices of the `winners` that do not give the output of their `owners`."""
        strayed = (winners != owners).nonzero()[:, 0]
        return strayed[(self.outputs[winners[strayed]] != self.outputs[owners[strayed]]).any(1)]

    def _avoidable_share(self, layer: HiddenLayer, probes: Tensor, owners: Tensor) -> float:
        """Of these missed probes, about the share that a check of every pattern would recall."""
        probes, owners = probes[:_FULL_LOOKUPS], owners[:_FULL_LOOKUPS]
        return 1 - len(self.misses(layer.match(probes, None, self.count), owners)) / len(owners)

    def _extended(self, fan_in: int, old: OldNeurons | None) -> tuple[HiddenLayer, Tensor]:
        """A new layer that starts with the `old` neurons, and those of it that need positions."""
        sources = torch.empty(self.count, fan_in, dtype=torch.int32, device="cpu")
        dtype = torch.float32 if old is None else old.weight.dtype
        weight = torch.empty_like(sources, dtype=dtype)
        unset = torch.ones(self.count, dtype=torch.bool, device="cpu")
        if old is not None and old.sources.shape[1] == fan_in and len(old.sources):
            first = slice(len(old.sources))
            sources[first] = old.sources
            weight[first] = old.weight
            if old.prior_weight is not None:
                prior = self._prior_weight(self.codes[first], old.sources)
                moved = old.weight + (prior - old.prior_weight)
                weight[first] = torch.where(old.trained.unsqueeze(1), moved, prior)
            kept = HiddenLayer(sources[first], weight[first], self.rows[first], self.coding)
            unset[first] = self._confused_by_new_patterns(kept)
            if old.renew:
                unset[first] = ~old.trained | unset[first]
        return HiddenLayer(sources, weight, self.rows, self.coding), unset.nonzero()[:, 0]

    def _connect(self, layer: HiddenLayer, neurons: Tensor, sources: Tensor) -> None:
        layer.sources[neurons] = sources
        layer.weight[neurons] = self._prior_weight(self.codes[neurons], sources).to(layer.weight)

    def _prior_weight(self, codes: Tensor, sources: Tensor) -> Tensor:
        return self.coding.weights(codes.gather(1, sources.long()))

    def _confused_by_new_patterns(self, old: HiddenLayer) -> Tensor:
        """Which neurons of the first patterns read too little of a later pattern, (old count,)."""
        old_count, fan_in = old.sources.shape
        confused = torch.zeros(old_count, dtype=torch.bool, device="cpu")
        if fan_in == self.size:
            return confused
        # Two deviations of the difference that noise makes between two neurons' scores.
        noise = self.noise
        least_score = 2 * math.sqrt(2 * fan_in * noise * (1 - noise)) / (1 - 2 * noise)
        if not self.has_two_levels:
            # One wrong input costs up to `cap`. Only part of that counts, as the shortlist settles
            # close calls and only a crowd of them matters.
            least_score *= self.coding.cap / 4
        rivals = _SHORTLIST
        fills_a_list = False
        batch_size = max(1, _TRIAL_VALUES // (rivals * self.size))
        for first in range(old_count, self.count, batch_size):
            batch = slice(first, first + batch_size)
            codes = self.codes[batch]
            nearest = old.shortlist(self.rows[batch], None, rivals).expand(len(codes), -1)
            positions = old.sources[nearest].long()
            inputs = codes.gather(1, positions.flatten(1)).view(positions.shape)
            expected = self.codes[nearest.unsqueeze(2), positions]
            costs = capped_costs(inputs, expected, self.coding.cap)
            patterns, slots = (costs.sum(-1) <= least_score).nonzero().unbind(1)
            neurons = nearest[patterns, slots]
            # No other positions would tell a copy apart.
            confused[neurons[(self.codes[neurons] != codes[patterns]).any(1)]] = True
            fills_a_list |= bool(confused[nearest].all(1).any())
        if fills_a_list:
            # Copies of a confused pattern may have found no room on that list.
            groups = RowIndex(self.codes[:old_count]).groups
            confused = torch.isin(groups, groups[confused])
        return confused
