"""The whole search of a hidden memory. docs/hidden.md states the rules for users.

Each rule is a function `(search, probes, known) -> Match`. `Search.match` picks one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hamtorch.maths import records
from hamtorch.maths.doubt import competes, is_far
from hamtorch.maths.matching import STEPS_PER_CODE, Coding
from hamtorch.maths.widening import NOMINEES, lowest
from hamtorch.sparse.dispatch import define_operator, is_traced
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
        outputs: What each pattern recalls, (count, ...).
        fields: Their `records.fields_of`, if they are short enough to be records; or None.
        shortlist: How many of the best neurons are checked on all positions.
        metric: The measure by which the nearest pattern wins, or None.
    """

    layer: HiddenLayer
    codes: Tensor
    outputs: Tensor
    fields: Tensor | None
    shortlist: int
    metric: str | None

    def match(self, probes: Tensor, known: Tensor | None, widen: bool) -> Match:
        """The answer for each of `probes` (rows, size), on the positions that `known` marks."""
        if not widen:
            rule = pruned_match
        elif self.metric is not None:
            rule = metric_match
        else:
            rule = widened_match if self.fields is None else record_match
        return Match(*self._in_chunks(rule, probes, known))

    def nearest(self, probes: Tensor, known: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        """The `k` patterns of shortest description, and its bits for each known position.

        Every probe gets the full search. Both results are (rows, k).
        """

        def rule(search: Search, probes: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
            nominees, lengths = search.described(probes, known, max(k, NOMINEES))
            best = lowest(lengths.masked_fill(_repeats(nominees), torch.inf), k)
            positions = probes.shape[1] if known is None else known.sum(1, keepdim=True)
            return nominees.gather(1, best), lengths.gather(1, best) / positions

        patterns, distances = self._in_chunks(rule, probes, known)
        return patterns, distances

    def described(self, probes: Tensor, known: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        """The nominees of a full search, `k` from each lookup, and their description lengths."""
        layer = self.layer
        k = min(k, int(self.codes.shape[0]))
        if self.fields is None:
            pruned = layer.match(probes, known, self.shortlist).unsqueeze(1)
            return rank(probes, known, layer.patterns, self.codes, pruned, *layer.coding, k)[:2]
        nominees = nominate_records(probes, known, layer.patterns, self.fields, k)
        return nominees, records.description_lengths(
            probes, known, layer.patterns, self.fields, nominees
        )

    def _in_chunks(
        self, rule: Callable, probes: Tensor, known: Tensor | None
    ) -> tuple[Tensor, ...]:
        if is_traced():
            return rule(self, probes, known)
        # Plain torch holds a number for each probe and pattern.
        width = probes.shape[1] if probes.is_cpu else max(self.codes.shape)
        chunk_rows = min(max(1, _CHUNK_VALUES // width), _CHUNK_ROWS)
        if probes.shape[0] <= chunk_rows:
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
    if not is_traced() and is_clear.all():
        return as_match(search, known, best, errors, is_clear)
    layer = search.layer
    screened = listed[:, : search.shortlist], errors, is_clear
    stored = layer.patterns, search.codes, search.outputs
    return as_match(search, known, *_widen(probes, known, *screened, *stored, *layer.coding))


def metric_match(search: Search, probes: Tensor, known: Tensor | None) -> Match:
    """Exactly the nearest pattern by the metric. The next nearest are its rivals."""
    layer = search.layer
    k = min(1 + NOMINEES, int(search.codes.shape[0]))
    nearest, _ = lookup(probes, known, layer.patterns, str(search.metric), k)
    winner, errors = layer.check(probes, known, nearest[:, :1])
    stored = search.codes, search.outputs, layer.coding
    sure = is_sure(layer.coding.encode(probes), known, winner, errors, nearest, *stored)
    return as_match(search, known, winner, errors, sure)


def record_match(search: Search, probes: Tensor, known: Tensor | None) -> Match:
    """The likeliest row, which is doubtful unless it is far likelier than any other output."""
    layer = search.layer
    nominees, lengths = search.described(probes, known, NOMINEES)
    shortest, best = lengths.min(1, keepdim=True)
    winner, errors = layer.check(probes, known, nominees.gather(1, best))
    is_close = competes(_as_rows(search.outputs), winner, nominees) & (
        lengths < shortest + records.MIN_LEAD
    )
    is_far_off = is_far(
        _distance(errors, known, layer.coding, probes.shape[1]), layer.coding.top == 1
    )
    return as_match(search, known, winner, errors, ~(is_close.any(1) | is_far_off))


def screen(search: Search, probes: Tensor, known: Tensor | None) -> tuple[Tensor, ...]:
    """`HiddenLayer.screen`, with as many neurons on the list as this memory can afford."""
    layer = search.layer
    count, fan_in = map(int, layer.sources.shape)
    length = max(search.shortlist, MIN_LISTED)
    if layer.coding.top > 1:
        length = max(length, min(fan_in // _INPUTS_PER_LISTED, _MAX_LISTED))
    return layer.screen(probes, known, search.codes, min(length, count))


def as_match(
    search: Search, known: Tensor | None, winner: Tensor, errors: Tensor, sure: Tensor
) -> Match:
    """The `Match` of each `winner`, given its errors and whether a rule is `sure` of it."""
    count, size = search.codes.shape
    coding = search.layer.coding
    distance = _distance(errors, known, coding, size)
    doubtful = ~sure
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


def _repeats(nominees: Tensor) -> Tensor:
    """Whether each of `nominees` (rows, length) also stands earlier in its row."""
    length = nominees.shape[1]
    keys, slots = (nominees * length + torch.arange(length, device=nominees.device)).sort(1)
    repeats = (keys // length).diff(prepend=keys.new_full((keys.shape[0], 1), -1)) == 0
    return repeats.scatter(1, slots, repeats)


def _widen_unclear(
    probes: Tensor,
    known: Tensor | None,
    listed: Tensor,
    errors: Tensor,
    is_clear: Tensor,
    patterns: Tensor,
    codes: Tensor,
    outputs: Tensor,
    low: Tensor,
    gain: Tensor,
    top: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each probe's winner, its errors and whether it is sure, given what `screen` found.

    This is an operator so that a compiled program, too, searches only the probes that need it.
    """
    stored = patterns, codes, outputs, Coding(low, gain, top)
    screened = listed[:, 0], errors, is_clear
    if is_traced():
        widened = _search_all(probes, known, listed, *stored)
        winner, errors, sure = map(torch.where, [is_clear] * 3, screened, widened)
        return winner, errors, sure
    rows = (~is_clear).nonzero()[:, 0]
    widened = _search_all(
        probes[rows], None if known is None else known[rows], listed[rows], *stored
    )
    winner, errors, sure = (
        old.index_copy(0, rows, new) for old, new in zip(screened, widened, strict=True)
    )
    return winner, errors, sure


def _search_all(
    probes: Tensor,
    known: Tensor | None,
    listed: Tensor,
    patterns: Tensor,
    codes: Tensor,
    outputs: Tensor,
    coding: Coding,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fuller search. The pruned answer is the first nominee, and so wins any tie."""
    if listed.shape[1] > 1:
        listed = check(probes, known, patterns, listed, *coding)[0].unsqueeze(1)
    k = min(NOMINEES, int(codes.shape[0]))
    nominees, lengths, probe_codes = rank(probes, known, patterns, codes, listed, *coding, k)
    best = nominees.gather(1, lengths.argmin(1, keepdim=True))
    winner, errors = check(probes, known, patterns, best, *coding)
    sure = is_sure(probe_codes, known, winner, errors, nominees, codes, outputs, coding)
    return winner, errors, sure


def is_sure(
    probe_codes: Tensor,
    known: Tensor | None,
    winner: Tensor,
    errors: Tensor,
    rivals: Tensor,
    codes: Tensor,
    outputs: Tensor,
    coding: Coding,
) -> Tensor:
    """Whether `winner` is supported against rivals of other outputs; or near, if there are none."""
    is_near = ~is_far(_distance(errors, known, coding, codes.shape[1]), coding.top == 1)
    return is_supported(probe_codes, known, codes, winner, rivals, _as_rows(outputs), is_near)


def _as_rows(outputs: Tensor) -> Tensor:
    return outputs.reshape(outputs.shape[0], -1)


def _widen_fake(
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


_widen = define_operator(
    "widen(Tensor probes, Tensor? known, Tensor listed, Tensor errors, Tensor is_clear, "
    "Tensor patterns, Tensor codes, Tensor outputs, Tensor low, Tensor gain, int top) "
    "-> (Tensor, Tensor, Tensor)",
    plain=_widen_unclear,
    cpu=_widen_unclear,
    fake=_widen_fake,
)
