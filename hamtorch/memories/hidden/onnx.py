"""The whole search of a hidden memory as ONNX operators.

The graph is traced from the plain definitions, except where those compare every probe with every
pattern value by value. The functions here give the same results for those parts, in far less time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hamtorch.circuits.onnx_graph import Graph
from hamtorch.circuits.onnx_steps import FLOAT32_INTEGERS, neuron_blocks, weighted_sums
from hamtorch.circuits.onnx_tracing import Value, in_blocks
from hamtorch.maths import doubt, metrics
from hamtorch.maths.matching import BLOCK_VALUES
from hamtorch.maths.widening import lowest
from hamtorch.sparse import search as rules
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.ranking import plain_rank
from hamtorch.sparse.search import Match, Search

# The most probes that are searched at a time: enough to hide the cost of starting each operator.
_CHUNK_ROWS = 128
# The values in one block of a comparison of all pairs, which then stays in the cache.
_PAIR_VALUES = 2**17


@torch.autocast("cpu", enabled=False)
def match(probes: Value, search: Search, widen: bool) -> tuple[Value, Value]:
    """The `winner` and `doubtful` of `search.match`, whose tables of patterns are `Value`s too."""
    search = search._replace(layer=_TracedLayer(*search.layer))
    replacements = {
        "widened search": _widened,
        "metric": partial(rules.metric_match, lookup=_lookup),
    }
    rule: Any = (rules.RULES | replacements)[search.rule(widen)]

    def match_chunk(probes: Tensor) -> tuple[Tensor, Tensor]:
        result = rule(search, probes, None)
        return result.winner, result.doubtful

    # A probe that is not finite would give indices out of range.
    probes_or_zeros = torch.where(probes.abs() < torch.inf, probes, 0)
    chunk_rows = min(max(1, BLOCK_VALUES // max(search.codes.shape)), _CHUNK_ROWS)
    winner, doubtful = in_blocks(match_chunk, [probes_or_zeros], chunk_rows)
    return winner, doubtful


def mismatch_connections(sources: Tensor, codes: Tensor) -> Connections:
    """For two levels: weights of ±1 whose sum over codes, plus the bias, is each score."""
    codes = codes.long()
    mask = torch.ones_like(codes, dtype=torch.bool)
    return Connections.from_rows(1 - 2 * codes, mask, bias=codes.sum(1), columns=sources)


class _TracedLayer(HiddenLayer):
    """Neurons whose scores are laid out for ONNX Runtime."""

    def screen(
        self, probes: Tensor, known: Tensor | None, codes: Tensor, length: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        probe_codes = self.coding.encode(probes)
        assert isinstance(probe_codes, Value)
        graph = probe_codes.graph
        scores = self._scores(graph, probe_codes)
        # Among equals, TopK takes the lower index.
        _, name = graph.node("TopK", 2, scores, graph.constant([length]), largest=0)
        listed = Value.of(graph, name, self.sources.new_zeros(len(probes), length).long())
        first = listed[:, :1]
        _, errors = self.check(probes, None, first)
        best = listed[:, 0]
        supports = doubt.support(probe_codes, None, codes, best, listed)
        is_beaten = (supports >= doubt.CLEAR_SUPPORT).all(2) | (listed == first)
        return listed, best, errors, is_beaten.all(1)

    def _scores(self, graph: Graph, codes: Value) -> str:
        """`maths.matching.scores`, (rows, count)."""
        count, fan_in = self.sources.shape
        dtype = _summing_dtype(fan_in * self.coding.cap)
        expected = self.coding.rounded(self.weight)
        if self.coding.top == 1:
            mismatches = mismatch_connections(self.sources, expected)
            sums = weighted_sums(graph, codes.onnx_name(dtype), codes.shape[1], mismatches, dtype)
            return graph("Add", sums, graph.constant(mismatches.bias, dtype))

        columns = graph("Transpose", codes.onnx_name(dtype))
        limits = graph.constant(0, dtype), graph.constant(self.coding.cap, dtype)
        ones = graph.constant([1] * fan_in, dtype)
        neurons = torch.arange(count, device="cpu")
        block_scores = []
        for block in neuron_blocks(neurons, torch.full_like(neurons, fan_in)):
            inputs = graph("Gather", columns, graph.constant(self.sources[block]))
            gaps = graph("Sub", inputs, graph.constant(expected[block, :, None], dtype))
            block_scores.append(graph("MatMul", ones, graph("Clip", graph("Abs", gaps), *limits)))
        return graph("Transpose", graph("Concat", *block_scores, axis=0))


def _widened(search: Search, probes: Tensor, known: None) -> Match:
    """`sparse.search.widened_match`. Only the probes that are not clear enter the loop."""
    listed, best, errors, is_clear = rules.screen(search, probes, known)
    stored = search.layer.patterns, search.codes, search.groups, search.layer.coding
    rank = partial(plain_rank, nominate=partial(_nominate, top=search.layer.coding.top))

    def search_all(probes: Tensor, listed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return rules.fuller_search(probes, known, listed[:, : search.shortlist], *stored, rank)

    rows = (~is_clear).nonzero()[:, 0]
    widened = in_blocks(search_all, [probes[rows], listed[rows]], len(probes))
    screened = best, errors, is_clear
    merged = [old.scatter(0, rows, new) for old, new in zip(screened, widened, strict=True)]
    return rules.as_match(search, known, *merged)


def _nominate(
    codes: Tensor, mask: Tensor, patterns: Tensor, groups: Tensor, k: int, _: int, top: int
) -> Tensor:
    """`maths.widening.nominate`, less what is the same for all patterns, which changes no order.

    As |x - y| = x + y - 2 min(x, y), the Manhattan distance takes one pass over all pairs. For two
    levels, min(x, y) = x y, and it takes none.
    """
    size = patterns.shape[1]
    dtype = _summing_dtype(2 * size * top)
    values = patterns.to(dtype)
    masked = codes.to(dtype) * mask
    if top == 1:
        distances = (mask.to(dtype) - 2 * masked) @ values.t()
    else:
        distances = mask.to(dtype) @ values.t() - 2 * _pair_sums(torch.minimum, masked, patterns)

    dtype = _summing_dtype(size * top * top)
    products = (codes.to(dtype) @ patterns.to(dtype).t()).double()
    sums = patterns.sum(1).double()
    covariances = size * products - codes.sum(1, keepdim=True) * sums
    variances = size * patterns.double().square().sum(1) - sums * sums
    correlations = covariances * (1 / variances.clamp_min(1).sqrt())
    return torch.cat([lowest(distances, k, groups), lowest(-correlations, k, groups)], 1)


def _lookup(probes: Tensor, known: None, patterns: Tensor, metric: str, k: int) -> list[Tensor]:
    """`maths.metrics.nearest`, which here measures only what a filter cannot rule out."""
    probes, patterns = metrics.comparable(probes, patterns, metric)
    estimates, slack = _estimate(probes, patterns, metric)
    upper = estimates + slack
    # An estimate that has overflowed is NaN or infinite, and rules nothing out.
    upper = torch.where(upper < torch.inf, upper, torch.inf)
    limit = upper.gather(1, lowest(upper, k)).amax(1, keepdim=True)
    is_candidate = ~(estimates - slack > limit)

    def nearest(probe: Value, is_candidate: Tensor) -> list[Tensor]:
        probe.graph.sums_in_order = True
        candidates = is_candidate[0].nonzero()[:, 0]
        pair = probe.double().unsqueeze(1), patterns[candidates].double(), known
        tie_breaks = metrics.euclidean(*pair) if metric in metrics.ANGULAR else None
        distances = metrics.METRICS[metric](*pair)
        best = metrics.ranking(distances, tie_breaks)[:, :k]
        return [candidates[best], distances.gather(1, best)]

    return in_blocks(nearest, [probes, is_candidate], 1)


def _estimate(probes: Tensor, patterns: Tensor, metric: str) -> tuple[Tensor, Tensor | float]:
    """A rising function of each pair's distance, (rows, count), and a bound on its rounding."""
    size = probes.shape[1]
    by_value = metric in ("manhattan", "mismatch")
    dtype = torch.promote_types(probes.dtype, patterns.dtype) if by_value else torch.float64
    probes = probes.to(dtype)
    # A sum of n terms is off by up to n roundings, and the operations around it add a few.
    rounding = 4 * (size + 8) * torch.finfo(dtype).eps
    underflow = size * torch.finfo(dtype).tiny
    if by_value:
        if metric == "mismatch":
            distances = size - _pair_sums(lambda x, y: (x == y).to(dtype), probes, patterns)
        else:
            distances = _pair_sums(lambda x, y: (x - y).abs(), probes, patterns)
        return distances, rounding * distances + underflow
    patterns = patterns.double()
    if metric == "euclidean":
        norms = probes.square().sum(1, keepdim=True) + patterns.square().sum(1)
        return norms - 2 * (probes @ patterns.t()), rounding * norms + underflow
    if metric == "correlation":
        probes = metrics.centred(probes, None)
        patterns = metrics.centred(patterns, None)
    cosines = metrics.unit_vectors(probes)[0] @ metrics.unit_vectors(patterns)[0].t()
    # Distances of up to 2 that tie differ by less than 3 / TIE_STEPS.
    return 1 - cosines, rounding + 3 / metrics.TIE_STEPS


def _pair_sums(term: Callable, probes: Tensor, patterns: Tensor) -> Tensor:
    """Σ term(probe, pattern) over the positions, (rows, count), a block of patterns at a time."""
    assert isinstance(probes, Value)
    block_size = (_PAIR_VALUES / probes.shape[1] / probes.length()).ceil()

    def sum_block(block: Tensor) -> list[Tensor]:
        return [term(probes, block.to(probes.dtype).unsqueeze(1)).sum(2)]

    (sums,) = in_blocks(sum_block, [patterns], block_size)
    return sums.t()


def _summing_dtype(largest: int) -> torch.dtype:
    """The narrower dtype in which sums of integers up to `largest` are exact."""
    return torch.float32 if largest < FLOAT32_INTEGERS else torch.float64
