"""One round of rewiring for one layer: what goes, and what takes its place."""

from typing import Any

import torch
from torch import Tensor

from hamtorch.models.scorer import Scorer
from hamtorch.sparse.connections import Connections, values_from
from hamtorch.sparse.selection import strongest_connections

# The most "connections" of a network, and any "fan_in" and "fan_out".
Limits = dict[str, int]


def extent(scorer: Scorer) -> Limits:
    """The most connections of any one of its layer's networks, neurons and inputs."""
    connections = scorer.connections()
    return {
        "connections": int(connections.counts.view(scorer.layer.networks or 1, -1).sum(1).max()),
        "fan_in": int(connections.counts.max()),
        "fan_out": int(connections.sources.bincount(minlength=1).max()),
    }


def rewired(
    scorer: Scorer, limits: Limits, share: float, generator: torch.Generator
) -> Connections:
    """The layer's next connections: its strongest within `limits`, and that `share` of new ones."""
    networks = scorer.layer.networks or 1
    old = scorer.connections()
    kept = scorer.permitted(old)
    options: dict[str, Any] = {"networks": networks, "symmetric": scorer.symmetric, **limits}
    kept = kept.select(strongest_connections(kept, scorer.strength(kept), **options))
    regrown = int(share * len(kept.sources) / networks)
    if not regrown:
        return kept
    candidates = scorer.permitted(scorer.candidates(regrown, generator))
    if scorer.regrows_past_budget:
        new = _with_more(kept, candidates, regrown, networks, scorer.symmetric)
    else:
        new = _with_swaps(kept, scorer.strength(kept), candidates, regrown, limits)
    # A connection that returns in the round that dropped it keeps its weight.
    return new._replace(weights=values_from(new, old, old.weights), scale=old.scale, bias=old.bias)


def _with_more(
    kept: Connections, candidates: Connections, count: int, networks: int, symmetric: bool
) -> Connections:
    """`kept`, and the best `count` absent candidates of each network."""
    offered = candidates.select(_is_absent(candidates, kept))
    # Each connection of a symmetric network brings its mirror.
    chosen = _best(offered, networks=networks, connections=count // 2 if symmetric else count)
    new = kept.added(chosen.targets(), chosen.sources)
    return new.added(chosen.sources, chosen.targets()) if symmetric else new


def _with_swaps(
    kept: Connections, strength: Tensor, candidates: Connections, count: int, limits: Limits
) -> Connections:
    """`kept`, with up to `count` of its weakest swapped for the best candidates that fit."""
    total = len(kept.sources)
    is_safe = strongest_connections(kept, strength, connections=total - count)
    is_useful = candidates.weights > 0
    offered = candidates.select(is_useful & _is_absent(candidates, kept.select(is_safe)))
    if limits.keys() == {"connections"}:
        # No cap can turn a candidate away, so the others need not be sorted into the list.
        offered = _best(offered, connections=count)
    # The safe come first, then the candidates; the weak keep any places that are left.
    priority = torch.where(is_safe, torch.inf, -1 / strength)
    return _best(
        offered.added(kept.targets(), kept.sources, priority), **limits | {"connections": total}
    )


def _best(ranked: Connections, **limits: Any) -> Connections:
    return ranked.select(strongest_connections(ranked, ranked.weights, **limits))


def _is_absent(candidates: Connections, present: Connections) -> Tensor:
    return present.find(candidates.targets(), candidates.sources) < 0
