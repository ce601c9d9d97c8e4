"""The two things that an `AssociativeMemory` can store.

`StoredPatterns` are states that recall settles into. `StoredPairs` are keys that give their values
in one step. Each is a view of the memory's buffers, made for one use.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hamtorch.maths.matching import FULL_ERROR
from hamtorch.maths.row_index import RowIndex, fingerprints
from hamtorch.nn.base import Memory
from hamtorch.nn.engine_choice import own_tensor
from hamtorch.nn.layer import Layer
from hamtorch.nn.probes import flatten, known_rows
from hamtorch.nn.recalling import Dynamics, recall_probes
from hamtorch.nn.result import Recall
from hamtorch.nn.threshold import MultilevelThreshold
from hamtorch.patterns.coercion import Values, as_tensor
from hamtorch.patterns.levels import Levels, midpoints
from hamtorch.sparse.doubt import doubtful

# Probes are compared with keys so many values at a time, which bounds each temporary at 16 MiB.
_MAX_COMPARED_VALUES = 2**22


class _View:
    """The parts of a memory that both classes below read. Their properties are those of `Memory`.

    Args:
        memory: Its owner.
        layer: The memory's layer.
        threshold: The memory's threshold.
        buffers: The memory's own buffers by name, or those of a state that it is about to load.
    """

    def __init__(
        self,
        memory: Memory,
        layer: Layer,
        threshold: MultilevelThreshold,
        buffers: Mapping[str, Tensor | None],
    ) -> None:
        self._memory = memory
        self._layer = layer
        self._threshold = threshold
        self._buffers = buffers

    def _buffer(self, name: str) -> Tensor:
        buffer = self._buffers[name]
        if buffer is None:
            raise ValueError(f"{name} is missing")
        return buffer


class StoredPatterns(_View):
    """Patterns in the threshold's levels: their `pattern_indices`, or only their `fingerprints`."""

    @property
    def levels(self) -> Levels:
        return self._threshold.stairs

    @property
    def autoassociative(self) -> bool:
        return self._layer.autoassociative

    @property
    def count(self) -> int:
        stored_fingerprints = self._buffers["fingerprints"]
        return len(
            self._buffer("pattern_indices") if stored_fingerprints is None else stored_fingerprints
        )

    @property
    def patterns(self) -> Tensor:
        indices = self._buffer("pattern_indices")
        levels = self._threshold.levels.to(indices.device)
        return levels[indices.long()].reshape(-1, *self._memory.shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        neurons = self._layer.out_features
        return self._memory.shape if neurons == self._layer.in_features else (neurons,)

    def recall(self, probes: Values, known: Values | None, dynamics: Dynamics) -> Recall:
        self.check_iterates("recall")
        memory = self._memory
        state_format, start, end, state, batch, mask = recall_probes(
            self._layer,
            self._threshold,
            memory.shape,
            probes,
            known,
            dynamics,
            rounds=memory.rounds_probes,
        )

        # Naming costs more than a quick recall does, so it waits until it is asked for. The result
        # may have been edited by then. The buffer has not: a memory only ever replaces it.
        at_rest = end.converged.copy()
        level_dtype = own_tensor(self._threshold, "levels").dtype
        indices = self._buffer("pattern_indices")
        saved_fingerprints = self._buffers["fingerprints"]

        def identify() -> tuple[Tensor, Tensor]:
            stored_fingerprints = (
                fingerprints(indices) if saved_fingerprints is None else saved_fingerprints
            )
            level_values = state_format.values.to(level_dtype)
            before = state_format.decode(start, level_dtype)
            after = state_format.decode(end.state, level_dtype)
            pattern = _find_patterns(after, level_values, stored_fingerprints)
            if dynamics.temperature == 0:
                pattern = pattern.where(torch.from_numpy(at_rest).to(pattern.device), -1)
            span = float(level_values[-1]) - float(level_values[0])
            distance = _distances(before, after, mask, span)
            if len(stored_fingerprints):
                distance = distance.where(pattern >= 0, 1)
            return pattern.view(batch), distance.view(batch)

        def judge(pattern: Tensor, distance: Tensor) -> Tensor:
            level_values = state_format.values.to(indices.device, level_dtype)
            reached = pattern.flatten()
            marks = doubtful(
                state_format.decode(start, level_dtype),
                mask,
                level_values[indices.long()],
                indices,
                reached,
                distance.flatten(),
                Levels(level_values, midpoints(level_values)),
            )
            # Reaching no pattern shows in the distance, if the memory knows any.
            unsettled = ~torch.from_numpy(at_rest).to(reached.device) & (reached < 0)
            return (marks | unsettled).view(batch)

        steps = torch.from_numpy(end.steps.reshape(batch))
        converged = torch.from_numpy(end.converged.reshape(batch))
        if not state.is_cpu:
            steps = steps.to(state.device)
            converged = converged.to(state.device)
        return Recall.of(state, steps, converged, identify, judge)

    def check_iterates(self, method: str) -> None:
        """Raise unless the output of a step can be the input of the next, as `method` needs."""
        inputs, neurons = self._layer.in_features, self._layer.out_features
        if inputs != neurons:
            raise ValueError(
                f"{method} needs as many outputs as inputs; this memory maps {inputs} values to "
                f"{neurons}, so call it for one step"
            )

    def buffers_for(self, patterns: Tensor) -> dict[str, Tensor | None]:
        """The buffers that change if the memory is told that it holds `patterns` (count, size)."""
        indices = self.levels.indices(patterns, "patterns").to(self._buffer("pattern_indices"))
        return {"pattern_indices": indices, "fingerprints": None}

    def check_buffers(self, levels: Tensor) -> None:
        """Raise a ValueError unless the buffers fit one another, and neurons of these `levels`."""
        indices = self._buffer("pattern_indices")
        stored_fingerprints = self._buffers["fingerprints"]
        size = self._memory.size
        if indices.shape[1:] != (size,) or indices.is_floating_point():
            raise ValueError(
                f"pattern_indices must be integers of shape (count, {size}), got {indices.dtype} "
                f"of shape {tuple(indices.shape)}"
            )
        has_values = len(indices) > 0 and not indices.is_meta
        if has_values and not (int(indices.min()) >= 0 and int(indices.max()) < len(levels)):
            raise ValueError(f"pattern_indices must count among the {len(levels)} levels")
        if stored_fingerprints is not None:
            if stored_fingerprints.ndim != 1 or stored_fingerprints.dtype != torch.int64:
                raise ValueError("fingerprints must be int64, of shape (count,)")
            if len(indices) not in (0, len(stored_fingerprints)):
                raise ValueError(
                    f"there are {len(stored_fingerprints)} fingerprints of {len(indices)} patterns"
                )
        if self._buffers["key_targets"] is not None or self._buffers["key_levels"] is not None:
            raise ValueError("key_targets and key_levels need keys")


class StoredPairs(_View):
    """`keys` of any values, or of `key_levels`, and their `key_targets` in the neurons' levels."""

    @property
    def levels(self) -> Levels | None:
        values = self._buffers["key_levels"]
        return None if values is None else Levels(values, midpoints(values))

    @property
    def autoassociative(self) -> bool:
        return False

    @property
    def count(self) -> int:
        return len(self._buffer("keys"))

    @property
    def patterns(self) -> Tensor:
        return self._buffer("keys").view(-1, *self._memory.shape)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(self._buffer("key_targets").shape[1:])

    @torch.no_grad()
    def recall(self, probes: Values, known: Values | None, dynamics: Dynamics) -> Recall:
        if dynamics.asynchronous or dynamics.temperature != 0:
            raise ValueError(
                "keys recall their values in one step, without asynchronous= or temperature="
            )
        memory = self._memory
        keys = self._buffer("keys")
        targets = self._buffer("key_targets")
        flat = flatten(as_tensor(probes, "probes").to(keys.device), memory.shape, "probes")
        # `identify` may run after the caller has edited the probes, the mask or the result.
        rows = flat.reshape(-1, memory.size).clone()
        mask = known_rows(known, flat, memory.shape)
        if memory.rounds_probes and (levels := self.levels) is not None:
            rows = levels.nearest(rows)
        if mask is not None:
            mask = mask.clone()
            rows = torch.where(mask, rows, self._layer.centre)
        if not rows.isfinite().all():
            raise ValueError("probes must be finite wherever they are known, got NaN or infinity")
        values = memory(rows).to(targets.dtype).view(len(rows), self._layer.out_features)
        batch = flat.shape[:-1]

        def identify() -> tuple[Tensor, Tensor]:
            pattern, distance = _find_keys(rows, mask, values, keys, targets.reshape(len(keys), -1))
            return pattern.view(batch), distance.view(batch)

        key_levels = self.levels

        def judge(pattern: Tensor, distance: Tensor) -> Tensor:
            marks = doubtful(
                rows,
                mask,
                keys,
                targets,
                pattern.flatten(),
                distance.flatten(),
                key_levels,
            )
            return marks.view(batch)

        state = values.view((*batch, *memory.output_shape)).clone()
        steps = torch.ones(batch, dtype=torch.long, device=keys.device)
        return Recall.of(state, steps, steps.bool(), identify, judge)

    def check_iterates(self, method: str) -> None:
        raise ValueError(
            f"{method} needs a memory that settles on its patterns; this one has targets=, and "
            "gives a key's value in one step"
        )

    def buffers_for(self, patterns: Tensor) -> dict[str, Tensor | None]:
        # Other keys would have no targets.
        return {}

    def check_buffers(self, levels: Tensor) -> None:
        """Raise a ValueError unless the buffers fit one another, and neurons of these `levels`."""
        keys, targets = self._buffer("keys"), self._buffer("key_targets")
        size, neurons = self._memory.size, self._layer.out_features
        if keys.shape[1:] != (size,) or len(keys) == 0:
            raise ValueError(f"keys must have shape (count, {size}), got {tuple(keys.shape)}")
        if targets.shape[:1] != keys.shape[:1] or targets[0].numel() != neurons:
            raise ValueError(
                f"key_targets must have {neurons} values for each of {len(keys)} keys, got shape "
                f"{tuple(targets.shape)}"
            )
        if self._buffers["fingerprints"] is not None:
            raise ValueError("a memory with keys has no fingerprints")
        if keys.is_meta or targets.is_meta or levels.is_meta:
            return
        Levels(levels, midpoints(levels)).indices(targets, "key_targets")
        if (key_levels := self._buffers["key_levels"]) is not None:
            Levels.listed(key_levels)


def _find_patterns(states: Tensor, level_values: Tensor, stored_fingerprints: Tensor) -> Tensor:
    """For each of `states` (rows, size), the first pattern that has its fingerprint, or -1."""
    # A threshold of the user's own may give other values than its levels.
    if len(level_values) == 2:
        indices = states == level_values[1]
        on_levels = (indices | (states == level_values[0])).all(1)
    else:
        indices = torch.bucketize(states.contiguous(), level_values[:-1])
        on_levels = (level_values[indices] == states).all(1)
    pattern = RowIndex(stored_fingerprints.unsqueeze(1)).find(
        fingerprints(indices).unsqueeze(1), missing=-1
    )
    return pattern.where(on_levels, -1)


def _find_keys(
    probes: Tensor, known: Tensor | None, values: Tensor, keys: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """For each probe, the nearest key whose target is its row of `values`, and its distance."""
    span = float(keys.max()) - float(keys.min()) or 1
    pattern = torch.full((len(probes),), -1, device=probes.device)
    distance = torch.ones(len(probes), dtype=torch.float32, device=probes.device)
    # Keys and probes are grouped by the first key that has their value.
    index = RowIndex(targets)
    key_groups = index.find(targets)
    probe_groups = index.find(values, missing=-1)
    for group in probe_groups[probe_groups >= 0].unique().tolist():
        candidates = (key_groups == group).nonzero()[:, 0]
        candidate_keys = keys[candidates]
        rows = (probe_groups == group).nonzero()[:, 0]
        for chunk in rows.split(max(1, _MAX_COMPARED_VALUES // candidate_keys.numel())):
            mask = None if known is None else known[chunk, None]
            nearest = _distances(probes[chunk, None], candidate_keys, mask, span).min(1)
            pattern[chunk] = candidates[nearest.indices]
            distance[chunk] = nearest.values
    return pattern, distance


def _distances(probes: Tensor, patterns: Tensor, known: Tensor | None, span: float) -> Tensor:
    """The mean capped error (*,) over the known positions of rows whose values cover `span`."""
    errors = (probes.float() - patterns.float()).abs_().div_(FULL_ERROR * span).clamp_max_(1)
    if known is None:
        return errors.mean(-1)
    return errors.where(known, 0).sum(-1) / known.sum(-1).clamp_min(1)
