"""The whole search of a hidden memory. docs/hidden.md states the rules for users.

Each rule is a function `(search, probes, known) -> Match`. `Search.rule` names the one in use.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths import matching, metrics, records
from hamtorch.maths.doubt import is_far
from hamtorch.maths.matching import STEPS_PER_CODE, Coding
from hamtorch.maths.widening import NOMINEES, detail, in_range
from hamtorch.sparse.dispatch import define_operator, is_traced, needs_gradient, runs_operator
from hamtorch.sparse.doubt import is_supported
from hamtorch.sparse.lookup import lookup
from hamtorch.sparse.matching import HiddenLayer, check
from hamtorch.sparse.ranking import nominate_records, rank

# Probes are searched in chunks of at most this many values and rows, which bounds the temporaries.
_CHUNK_VALUES = 2**22
_CHUNK_ROWS = 4096
# The best neuron must be clear of the others among at least this many. With fewer, a probe that
# was never stored often is.
MIN_LISTED = 4
# A longer list lets fewer wrong answers through, and beside the scoring of bytes it costs little.
# So it has a neuron for every so many inputs, up to a limit.
_INPUTS_PER_LISTED, _MAX_LISTED = 6, 32
# With fewer known inputs to a neuron, on average, the list misses too many close patterns.
_MIN_KNOWN_INPUTS = 16
# Gradients flow through a soft choice among this many of the best patterns. Each costs a pass over
# the output, and the softmax gives the later ones little weight.
_SOFT_CANDIDATES = 16
# Distances that differ by less than this share are a tie, whatever their rounding.
_TIE_SHARE = 1e-9


class Match(NamedTuple):
    """The outcome of a search. Each tensor is (rows,).

    Attributes:
        winner: The pattern that each probe gets.
        distance: Its mean capped error over the known positions, from 0 to 1.
        doubtful: Whether the probe fails to single it out.
    """

    winner: Tensor
    distance: Tensor
    doubtful: Tensor


class Search(NamedTuple):
    """What a hidden memory searches, as plain tensors.

    Attributes:
        layer: The pruned neurons, with the patterns and their coding.
        codes: The codes of the patterns, (count, size).
        groups: The same number for patterns that give the same output, (count,).
        fields: Their `records.fields_of`, if they are matched as records; or None.
        shortlist: How many of the best neurons are checked on all positions.
        metric: The measure by which the nearest pattern wins, or None.
    """

    layer: HiddenLayer
    codes: Tensor
    groups: Tensor
    fields: Tensor | None
    shortlist: int
    metric: str | None

    def rule(self, widen: bool) -> str:
        """The key of `RULES` under which probes are matched."""
        if not widen:
            return "pruned search"
        if self.metric is not None:
            return "metric"
        return "widened search" if self.fields is None else "record matching"

    def match(self, probes: Tensor, known: Tensor | None, widen: bool) -> Match:
        """The answer for each of `probes` (rows, size), on the positions that `known` marks."""
        return Match(*self._in_chunks(RULES[self.rule(widen)], probes, known))

    def nearest(self, probes: Tensor, known: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        """The `k` patterns of shortest description, and its bits for each known position.

        Every probe gets the full search. Both results are (rows, k).
        """

        def rule(search: Search, probes: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
            nominees, lengths = search.nominees_and_lengths(probes, known, max(k, NOMINEES))
            lengths, order = lengths.masked_fill(_repeats(nominees), torch.inf).sort(
                dim=1, stable=True
            )
            positions = probes.shape[1] if known is None else known.sum(1, keepdim=True)
            return nominees.gather(1, order[:, :k]), lengths[:, :k] / positions

        apart = self._replace(groups=torch.arange(self.codes.shape[0], device=probes.device))
        patterns, distances = apart._in_chunks(rule, probes, known)
        return patterns, distances

    def with_soft_gradient(
        self, output: Tensor, probes: Tensor, outputs: Tensor, widen: bool
    ) -> Tensor:
        """A straight-through estimator: `output`, with the gradient of a soft choice.

        The choice follows the metric where that decides, and otherwise the neurons' scores.

        Shape:
            `output`: (rows, output size), the winners' rows of `outputs`, (count, output size).
            `probes`: (rows, size).
        """
        sources, weight, patterns, coding = self.layer
        # A TorchScript trace is checked by running it again without gradients, and `torch.func`
        # does not say whether it needs them.
        if not needs_gradient(probes, weight) and runs_operator(probes, weight):
            return output
        finite = probes.detach()
        if finite.is_floating_point():
            finite = finite.nan_to_num(0, 0, 0)
        if widen and self.metric is not None:
            k = min(_SOFT_CANDIDATES, int(patterns.shape[0]))
            candidates, _ = lookup(finite, None, patterns, self.metric, k)
            # DDP expects a gradient for every parameter, though this one is zero.
            attention = (
                metrics.attention(probes, patterns[candidates], self.metric) + 0 * weight[0, 0]
            )
        else:
            candidates = self.layer.shortlist(finite, None, _SOFT_CANDIDATES)
            attention = matching.attention(probes, sources, weight, candidates, coding)
        soft = matching.soft_output(attention, outputs, candidates)
        return output - (soft.detach() - soft).to(output.dtype)

    def nominees_and_lengths(
        self, probes: Tensor, known: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        """The nominees of a full search, `k` from each lookup, and their description lengths."""
        patterns = self.layer.patterns
        k = min(k, int(self.codes.shape[0]))
        if self.fields is None:
            pruned = self.layer.match(probes, known, self.shortlist).unsqueeze(1)
            return rank(
                probes, known, patterns, self.codes, self.groups, pruned, *self.layer.coding, k
            )[:2]
        nominees = nominate_records(probes, known, patterns, self.groups, self.fields, k)
        return nominees, records.description_lengths(probes, known, patterns, self.fields, nominees)

    def _in_chunks(
        self, rule: Callable, probes: Tensor, known: Tensor | None
    ) -> tuple[Tensor, ...]:
        if is_traced() or probes.shape[0] <= (chunk_rows := _chunk_rows(self.codes)):
            return rule(self, probes, known)
        chunks = probes.split(chunk_rows)
        masks = [None] * len(chunks) if known is None else known.split(chunk_rows)
        results = [rule(self, chunk, mask) for chunk, mask in zip(chunks, masks, strict=True)]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def pruned_match(search: Search, probes: Tensor, known: Tensor | None) -> Match:
    """The pruned neurons alone. An answer is doubtful wherever `widened_match` would search on."""
    listed, best, _, is_clear = screen(search, probes, known)
    winner, errors = search.layer.check(probes, known, listed[:, : search.shortlist])
    return as_match(search, known, winner, errors, is_clear & (winner == best))


def widened_match(search: Search, probes: Tensor, known: Tensor | None) -> Match:
    """The best neuron where it is clear of the rest, and otherwise the fuller search."""
    listed, best, errors, is_clear = screen(search, probes, known)
    if _has_values(is_clear) and is_clear.all():
        return as_match(search, known, best, errors, is_clear)
    layer = search.layer
    screened = listed[:, : search.shortlist], errors, is_clear
    stored = layer.patterns, search.codes, search.groups
    return as_match(
        search, known, *_widen_unclear(probes, known, *screened, *stored, *layer.coding)
    )


def metric_match(
    search: Search, probes: Tensor, known: Tensor | None, lookup: Callable = lookup
) -> Match:
    """Exactly the nearest pattern by the metric. The next nearest are its rivals."""
    layer = search.layer
    count, size = map(int, search.codes.shape)
    k = min(1 + NOMINEES, count)
    nearest, distances = lookup(probes, known, layer.patterns, str(search.metric), k)
    winner, errors = layer.check(probes, known, nearest[:, :1])
    if_unopposed = _is_near(errors, known, layer.coding, size)
    if k < count:
        # If the whole list ties, a pattern of another output may tie too.
        if_unopposed = if_unopposed & (distances[:, -1] > distances[:, 0] * (1 + _TIE_SHARE))
    codes = layer.coding.encode(probes)
    seen = in_range(probes, known, layer.coding)
    mask = detail(codes, seen, known is not None)
    is_trusted = is_supported(
        codes, seen, mask, search.codes, winner, nearest, search.groups, if_unopposed
    )
    return as_match(search, known, winner, errors, is_trusted)


def record_match(search: Search, probes: Tensor, known: Tensor | None) -> Match:
    """The likeliest row, which is doubtful unless it is far likelier than any of another output."""
    layer = search.layer
    nominees, lengths = search.nominees_and_lengths(probes, known, NOMINEES)
    shortest, best = lengths.min(1, keepdim=True)
    likeliest = nominees.gather(1, best)
    winner, errors = layer.check(probes, known, likeliest)
    is_rival = search.groups[nominees] != search.groups[likeliest]
    is_close = is_rival & (lengths < shortest + records.MIN_LEAD)
    # With no rival there is no telling how much a field varies.
    is_near = _is_near(errors, known, layer.coding, probes.shape[1])
    is_trusted = is_rival.any(1) & ~is_close.any(1) & is_near
    return as_match(search, known, winner, errors, is_trusted)


RULES: dict[str, Callable[[Search, Tensor, Tensor | None], Match]] = {
    "pruned search": pruned_match,
    "widened search": widened_match,
    "metric": metric_match,
    "record matching": record_match,
}


def screen(search: Search, probes: Tensor, known: Tensor | None) -> tuple[Tensor, ...]:
    """`HiddenLayer.screen`, with as many neurons on the list as this memory can afford."""
    layer = search.layer
    count, fan_in = map(int, layer.sources.shape)
    length = max(search.shortlist, MIN_LISTED)
    if layer.coding.top > 1:
        length = max(length, min(fan_in // _INPUTS_PER_LISTED, _MAX_LISTED))
    *found, is_clear = layer.screen(probes, known, search.codes, min(length, count))
    if known is not None:
        is_clear = is_clear & (known.sum(1) * fan_in >= _MIN_KNOWN_INPUTS * known.shape[1])
    return *found, is_clear


def as_match(
    search: Search, known: Tensor | None, winner: Tensor, errors: Tensor, is_trusted: Tensor
) -> Match:
    """The `Match` of each `winner`, given its errors and whether it `is_trusted` by its rule."""
    count, size = search.codes.shape
    coding = search.layer.coding
    distance = _distance(errors, known, coding, size)
    doubtful = ~is_trusted
    if count < MIN_LISTED:
        # So few rivals are beaten by chance.
        doubtful = doubtful | is_far(distance, coding.top == 1)
    if known is None:
        # A probe that equals its pattern needs no support.
        doubtful = doubtful.logical_and(errors)
    return Match(winner, distance, doubtful)


def _distance(errors: Tensor, known: Tensor | None, coding: Coding, size: int) -> Tensor:
    """`errors` as a share of the most that they could be; 1 if no position is known."""
    full_error = STEPS_PER_CODE * coding.cap
    if known is None:
        return errors / (full_error * size)
    return (errors / (full_error * known.sum(1))).nan_to_num(1)


def _is_near(errors: Tensor, known: Tensor | None, coding: Coding, size: int) -> Tensor:
    return ~is_far(_distance(errors, known, coding, size), coding.top == 1)


def _has_values(tensor: Tensor) -> bool:
    return not (is_traced() or tensor.is_meta)


def _chunk_rows(codes: Tensor) -> int:
    # Plain torch holds a number for each probe and pattern.
    width = codes.shape[1] if codes.is_cpu else max(codes.shape)
    return min(max(1, _CHUNK_VALUES // width), _CHUNK_ROWS)


def _repeats(nominees: Tensor) -> Tensor:
    """Whether each of `nominees` (rows, length) also stands earlier in its row."""
    length = nominees.shape[1]
    keys, slots = (nominees * length + torch.arange(length, device=nominees.device)).sort(1)
    repeats = (keys // length).diff(prepend=keys.new_full((keys.shape[0], 1), -1)) == 0
    return repeats.scatter(1, slots, repeats)


def fuller_search(
    probes: Tensor,
    known: Tensor | None,
    listed: Tensor,
    patterns: Tensor,
    codes: Tensor,
    groups: Tensor,
    coding: Coding,
    rank: Callable = rank,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each probe's winner, its errors and whether it is trusted, by `maths/widening.py`.

    The pruned answer among `listed` (rows, length) is the first nominee, and so wins any tie.
    """
    if listed.shape[1] > 1:
        listed = check(probes, known, patterns, listed, *coding)[0].unsqueeze(1)
    count, size = map(int, codes.shape)
    k = min(NOMINEES, count)
    nominees, lengths, *compared = rank(probes, known, patterns, codes, groups, listed, *coding, k)
    best = nominees.gather(1, lengths.argmin(1, keepdim=True))
    winner, errors = check(probes, known, patterns, best, *coding)
    is_near = _is_near(errors, known, coding, size)
    return (
        winner,
        errors,
        is_supported(*compared, codes, winner, nominees, groups, is_near),
    )


def _plain_widen_unclear(
    probes: Tensor,
    known: Tensor | None,
    listed: Tensor,
    errors: Tensor,
    is_clear: Tensor,
    patterns: Tensor,
    codes: Tensor,
    groups: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, ...]:
    """What `screen` found, with the results of `fuller_search` wherever that was not clear.

    This is an operator so that a compiled program, too, searches only the probes that need it.
    """
    stored = patterns, codes, groups, Coding(low, gain, top)
    results = listed[:, 0].clone(), errors.clone(), is_clear.clone()
    if not _has_values(is_clear):
        widened = fuller_search(probes, known, listed, *stored)
        return tuple(torch.where(is_clear, *pair) for pair in zip(results, widened, strict=True))
    for rows in (~is_clear).nonzero()[:, 0].split(_chunk_rows(codes)):
        mask = None if known is None else known[rows]
        for result, values in zip(
            results, fuller_search(probes[rows], mask, listed[rows], *stored), strict=True
        ):
            result.index_copy_(0, rows, values)
    return results


def _widen_unclear_fake(
    probes: Tensor,
    known: Tensor | None,
    listed: Tensor,
    errors: Tensor,
    is_clear: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        errors.new_empty(errors.shape),
        errors.new_empty(errors.shape),
        is_clear.new_empty(errors.shape),
    )


_widen_unclear = define_operator(
    "widen(Tensor probes, Tensor? known, Tensor listed, Tensor errors, Tensor is_clear, "
    "Tensor patterns, Tensor codes, Tensor groups, Tensor low, Tensor gain, int top) "
    "-> (Tensor, Tensor, Tensor)",
    plain=_plain_widen_unclear,
    cpu=_plain_widen_unclear,
    fake=_widen_unclear_fake,
)
