"""One round of rewiring for one layer: what goes, and what takes its place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hamtorch.models.scorer import Scorer
from hamtorch.sparse.connections import Connections, values_from
from hamtorch.sparse.selection import strongest_connections


class Extent(NamedTuple):
    """The most connections of any one network of a layer, of a neuron and of an input."""

    connections: int
    fan_in: int | None = None
    fan_out: int | None = None


def extent(scorer: Scorer) -> Extent:
    """What its layer has at present."""
    connections = scorer.connections()
    by_network = connections.counts.view(scorer.layer.networks or 1, -1).sum(1)
    fan_outs = connections.sources.bincount(minlength=1)
    return Extent(int(by_network.max()), int(connections.counts.max()), int(fan_outs.max()))


def rewired(
    scorer: Scorer, limits: Extent, share: float, generator: torch.Generator
) -> Connections:
    """The layer's next connections: its strongest within `limits`, and that `share` of new ones."""
    networks = scorer.layer.networks or 1
    old = scorer.connections()
    permitted = scorer.permitted(old.select(~scorer.wiring.opposes(old, old.weights)))
    options: dict[str, Any] = {"networks": networks, "symmetric": scorer.wiring.symmetric}
    strength = scorer.strength(permitted)
    fits = strongest_connections(permitted, strength, **options | limits._asdict())
    new = kept = permitted.select(fits)
    if regrown := int(share * len(kept.sources) / networks):
        candidates = scorer.permitted(scorer.candidates(regrown, generator))
        if scorer.regrows_past_budget:
            new = _with_more(kept, candidates, regrown, networks, scorer.wiring.symmetric)
        else:
            new = _with_swaps(kept, strength[fits], candidates, regrown, limits)
    elif len(permitted.sources) < len(old.sources):
        total = min(limits.connections, len(old.sources))
        if (replacements := scorer.replacements(total, generator)) is not None:
            new = _filled(kept, replacements, limits._replace(connections=total))
    if new is kept:
        return kept
    # A connection that returns in the round that dropped it keeps its weight.
    return new._replace(weights=values_from(new, old, old.weights), scale=old.scale, bias=old.bias)


def _filled(kept: Connections, replacements: Connections, limits: Extent) -> Connections:
    """`kept`, and as many of the best `replacements` as fit."""
    offered = replacements.select(_is_absent(replacements, kept))
    first = offered.weights.new_full(kept.sources.shape, torch.inf)
    return _best(offered.added(kept.targets(), kept.sources, first), **limits._asdict())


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
    kept: Connections, strength: Tensor, candidates: Connections, count: int, limits: Extent
) -> Connections:
    """`kept`, with up to `count` of its weakest swapped for the best candidates that fit."""
    total = len(kept.sources)
    is_safe = strongest_connections(kept, strength, connections=total - count)
    is_useful = candidates.weights > 0
    offered = candidates.select(is_useful & _is_absent(candidates, kept.select(is_safe)))
    if limits.fan_in is None and limits.fan_out is None:
        # No cap can turn a candidate away, so the others need not be sorted into the list.
        offered = _best(offered, connections=count)
    # The safe come first, then the candidates; the weak keep any places that are left.
    priority = torch.where(is_safe, torch.inf, -1 / strength)
    return _best(
        offered.added(kept.targets(), kept.sources, priority),
        **limits._replace(connections=total)._asdict(),
    )


def _best(ranked: Connections, **limits: Any) -> Connections:
    return ranked.select(strongest_connections(ranked, ranked.weights, **limits))


def _is_absent(candidates: Connections, present: Connections) -> Tensor:
    return present.find(candidates.targets(), candidates.sources) < 0
