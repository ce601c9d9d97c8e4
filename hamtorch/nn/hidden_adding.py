"""Adds patterns to a hidden memory in place.

Nothing that the memory holds is written to. The new tensors are built and verified first, and
then take the place of the old ones.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from hamtorch.maths.matching import Coding
from hamtorch.maths.ranges import coding_of, exceeds_range, range_ends
from hamtorch.maths.records import fields_of
from hamtorch.nn.base import Memory
from hamtorch.nn.contents import (
    Contents,
    PatternsOnLevels,
    aligned,
    check_not_merged,
    in_shape,
    joined,
    new_contents,
    settle_levels,
)
from hamtorch.nn.hidden_building import Builder, OldNeurons, requested_metric
from hamtorch.nn.hidden_state import derived_tensors, output_groups
from hamtorch.nn.optimizer_state import refuse_earlier_graphs, replace_data
from hamtorch.patterns.coercion import as_list
from hamtorch.patterns.damage import DEFAULT_NOISE, OWN, parse
from hamtorch.patterns.frames import heading_settings, is_frame, is_table
from hamtorch.patterns.levels import Levels, distinct_values
from hamtorch.patterns.precision import holding_dtype, survives
from hamtorch.sparse.matching import HiddenLayer
from hamtorch.sparse.search import Search
from hamtorch.support.errors import StorageError
from hamtorch.support.growing import appended
from hamtorch.support.processes import alone

# The entry of `settings` that holds the count at which the ranges and fan-in were last settled.
FITTED_COUNT = "fitted_count"
# Ranges are measured again for a value that is this share of its range outside it, and replaced if
# they move by half as much. So a steady drift replaces them at geometric intervals.
_STRAY_SHARE = 0.25
# Old neurons are renewed only for additions of up to this share, so that a large batch never costs
# more than `store(..., start=)`.
_SMALL_ADDITION = 1 / 8
# Deriving `record_fields` sorts every column. It is done so seldom that it sorts about this many
# values for each row added, and so a table of fewer values is always up to date.
_SORTED_PER_ROW = 2**13
# What errors call the memory.
_OWNER = "this memory"


def add_patterns(memory: Memory, search: Search, patterns: Any, targets: Any, names: Any) -> None:
    """`HiddenMemory.add`, for the `memory` whose tensors `search` holds."""
    # `torch.compile` cannot follow NumPy's sorts. Saying so imports it, which takes seconds.
    add = _add_untraced if torch.compiler.is_dynamo_compiling() else _add
    add(memory, search, patterns, targets, names)


@torch.inference_mode(False)
@torch.no_grad()
def _add(memory: Memory, search: Search, patterns: Any, targets: Any, names: Any) -> None:
    checked = _checked(memory, patterns, targets, names)
    if checked is None:
        return
    new, headings = checked
    # Each process holds a memory of its own, which the others may not be adding to.
    with alone():
        addition = _Addition(memory, search, new)
        state = addition.verified_state()

    weight, values = search.layer.weight, state.pop("weight")
    if values.shape != weight.shape:
        refuse_earlier_graphs(weight)
    # A parameter that was made in inference mode can hold only such data.
    with torch.inference_mode(weight.is_inference()):
        replace_data(weight, values.clone() if weight.is_inference() else values)
    for name, buffer in state.items():
        setattr(memory, name, buffer)
    contents = addition.contents
    outputs = contents.patterns if contents.targets is None else contents.targets
    memory.output_shape = tuple(outputs.shape[1:])
    memory.names = contents.names
    memory.settings[FITTED_COUNT] = addition.fitted_count
    memory.settings |= headings | memory.settings


_add_untraced = torch._disable_dynamo(_add)


def _checked(
    memory: Memory, patterns: Any, targets: Any, names: Any
) -> tuple[Contents, dict[str, list[str]]] | None:
    """The arguments as a batch of copies on the memory's device, and their `heading_settings`.

    It is None if the batch is empty.
    """
    device = memory.patterns.device
    if device.type == "meta":
        raise ValueError("a memory on the meta device has no values to add to; call to_empty first")
    if memory.names is not None and len(memory.names) != memory.count:
        raise ValueError(f"this memory has {len(memory.names)} names for {memory.count} patterns")
    original_patterns = patterns
    if not isinstance(patterns, Dataset | DataLoader):
        patterns = memory._as_tensor(patterns, "patterns")
        if patterns.shape in (memory.shape, (memory.size,)):
            patterns = patterns.unsqueeze(0)
            targets = None if targets is None else _as_batch_of_one(targets, memory)
        elif patterns.shape[:1] == (0,) and not any(
            values is not None and len(as_list(values)) for values in (targets, names)
        ):
            return None
        elif patterns.ndim < 2:
            raise ValueError(
                f"a pattern must have {_OWNER}'s shape, {memory.shape}, got {tuple(patterns.shape)}"
            )
    new = new_contents(patterns, memory._ordered_targets(targets), names).to(device)
    new = new._replace(patterns=in_shape(new.patterns, memory.shape, "pattern", _OWNER))
    return new, heading_settings(original_patterns, targets)


def _as_batch_of_one(target: Any, memory: Memory) -> Any:
    """One pattern's `target` with a leading axis, unless the memory shows that it has one."""
    if is_frame(target):
        # A series is one row, whose labels are its headings.
        table = target if is_table(target) else target.to_frame().T
        if len(table) == 1:
            return table
        target = memory._ordered_targets(table)
    shape = tuple(target.shape) if hasattr(target, "shape") else np.shape(target)
    if shape[:1] == (1,) and shape != memory.output_shape and not memory.is_blank:
        return target
    return target[None] if hasattr(target, "shape") else [target]


class _Addition:
    """The contents of a memory with `new` ones after them, and the search for their neurons."""

    def __init__(self, memory: Memory, search: Search, new: Contents) -> None:
        self.memory = memory
        self.search = search
        self.blank = memory.is_blank
        self.old_count = 0 if self.blank else memory.count
        self.fitted_count = min(memory.settings.get(FITTED_COUNT, math.inf), self.old_count)
        self.unrounded = new.patterns
        if self.blank:
            self.contents = new
        else:
            old = Contents(memory.patterns, memory.targets, memory.names)
            old, new = aligned(old, new, True, _OWNER)
            if memory.rounds_probes:
                rounded = settle_levels(new.patterns, None, memory, True, _OWNER).patterns
                old, new = aligned(old, new._replace(patterns=rounded), True, _OWNER)
            self.contents = joined(old, new, appended)
        self.patterns = self.contents.patterns.cpu()
        self.new_rows = self.patterns[self.old_count :].flatten(1)
        self.levels = self._levels()

    def verified_state(self) -> dict[str, Any]:
        """The tensors that change, by name, on the memory's device."""
        old = self.search.layer
        coding = Coding(old.coding.low.cpu(), old.coding.gain.cpu(), old.coding.top)
        neurons = OldNeurons(old.sources.cpu(), old.weight.detach().cpu())
        if self.blank or len(self.patterns) >= 2 * self.fitted_count or self._outgrows(coding):
            return self._refitted_state(neurons)

        builder, derived = self._builder(coding, recode=False)
        limit = self._fan_in_limit(builder)
        if limit is not None and limit < old.sources.shape[1]:
            return self._refitted_state(neurons)
        layer, lost = builder.build_onto(neurons)
        if len(self._newly_lost(builder, layer, lost)):
            return self._refitted_state(neurons)
        return self._state(builder, derived, layer)

    def _refitted_state(self, neurons: OldNeurons) -> dict[str, Any]:
        """`verified_state` with new ranges, and a new fan-in unless it is trained."""
        count = len(self.patterns)
        builder, derived = self._builder(coding_of(self.patterns, self.levels), recode=True)
        fan_in = self._fan_in_limit(builder)
        has_doubled = count >= 2 * self.fitted_count
        is_small = len(self.new_rows) <= max(1, _SMALL_ADDITION * self.old_count)
        prior_weight: Any = self.memory.prior_weight
        old = neurons._replace(prior_weight=prior_weight.cpu(), renew=has_doubled and is_small)
        if not self.blank and old.trained.any():
            if fan_in is not None and fan_in < old.sources.shape[1]:
                raise StorageError(
                    f"the limits in this memory's settings now allow {fan_in} inputs a neuron, "
                    "which would undo its training; raise them, or call reset_parameters() first"
                )
            layer = builder.build(old.sources.shape[1], old)
        elif fan_in is None:
            layer = builder.build_with_enough_inputs(None if self.blank or old.renew else old)
        else:
            layer = builder.build(fan_in, None if self.blank else old)
        lost = self._newly_lost(builder, layer, builder.verify(layer))
        if len(lost):
            reason = builder.why_lost(layer, lost, "call store(patterns, start=memory) to ")
            raise StorageError(reason, lost.tolist())
        if has_doubled:
            self.fitted_count = count
        return self._state(builder, derived, layer)

    def _levels(self) -> Levels | None:
        """The levels of all the patterns, on the CPU. Only a new value makes it read them all."""
        memory, levels = self.memory, self.memory.levels
        if levels is None and not self.blank:
            return None
        if levels is not None:
            levels = levels.to("cpu")
            values = distinct_values(self.new_rows).double()
            if memory.rounds_probes or torch.isin(values, levels.values.double()).all():
                return levels
        levels = settle_levels(self.patterns, None, memory, True, _OWNER).levels
        return None if levels is None else levels.to("cpu")

    def _outgrows(self, coding: Coding) -> bool:
        """Whether the patterns now need another coding."""
        if self.levels is not None and len(self.levels) == 2:
            ends = coding.scaled(self.levels.values.unsqueeze(1))
            return coding.top != 1 or not torch.allclose(ends[:, 0], ends.new_tensor([0, 1]))
        if coding.top == 1:
            return True
        if not exceeds_range(coding, self.new_rows, _STRAY_SHARE):
            return False
        # An outlier leaves the ranges as they are.
        ends = range_ends(coding_of(self.patterns, self.levels))
        return exceeds_range(coding, ends, _STRAY_SHARE / 2)

    def _builder(self, coding: Coding, recode: bool) -> tuple[Builder, dict[str, Tensor]]:
        """The builder for this `coding`, and the `derived_tensors` that go with it."""
        memory, search, rows = self.memory, self.search, self.patterns.flatten(1)
        targets = None if self.contents.targets is None else self.contents.targets.cpu()
        outputs = self.patterns if targets is None else targets
        old_outputs = memory.patterns if memory.targets is None else memory.targets
        if recode or (rows.dtype, outputs.dtype) != (memory.patterns.dtype, old_outputs.dtype):
            level_values = () if self.levels is None else self.levels.values
            state = {
                "stored_patterns": self.patterns,
                "stored_targets": targets,
                "level_values": level_values,
            }
            derived = derived_tensors(state | coding._asdict())
        else:
            groups = torch.cat([search.groups.cpu(), output_groups(outputs[self.old_count :])])
            derived = {
                "pattern_codes": memory.get_buffer("pattern_codes").cpu(),
                "output_groups": groups,
            }
            if derived["pattern_codes"].ndim == 2:
                new_codes = coding.encode(self.new_rows)
                derived["pattern_codes"] = appended(derived["pattern_codes"], new_codes)
            period = 1 + rows.numel() // _SORTED_PER_ROW
            if search.fields is not None and len(rows) // period > self.old_count // period:
                derived["record_fields"] = fields_of(rows, coding.gain.double())
        codes = derived["pattern_codes"]

        damage = memory.settings.get("damage", OWN)
        builder = Builder(
            patterns=self.patterns,
            targets=targets,
            levels=self.levels,
            coding=coding,
            codes=codes if codes.ndim == 2 else rows.view(torch.uint8),
            noise=memory.settings.get("noise", DEFAULT_NOISE),
            damage=None if damage == OWN else parse(damage),
            metric=requested_metric(memory, search.metric) if memory.widen else None,
        )
        # A shortlist of every neuron may have been cut short by the count.
        may_lengthen = recode or search.shortlist == self.old_count
        builder.shortlist = max(search.shortlist, builder.shortlist if may_lengthen else 1)
        return builder, derived

    def _fan_in_limit(self, builder: Builder) -> int | None:
        """Under a budget of `connections`, this counts the whole readout at every call."""
        settings = self.memory.settings
        return builder.fan_in_within(*map(settings.get, ("fan_in", "connections", "bits")))

    def _newly_lost(self, builder: Builder, layer: HiddenLayer, lost: Tensor) -> Tensor:
        """`lost`, less any that were lost before, by training or best effort.

        Raises:
            StorageError: If one equals another key, which no fan-in can put right.
        """
        earlier = lost[lost < self.old_count]
        if len(earlier):
            probes = builder.rows[earlier].to(self.search.codes.device)
            winners = self.search.match(probes, None, builder.metric is not None).winner.cpu()
            lost = lost[~torch.isin(lost, earlier[builder.misses(winners, earlier)])]
        if len(lost):
            winners = builder.winners(layer, builder.rows[lost])
            clashes = lost[(builder.rows[winners] == builder.rows[lost]).all(1)]
            if len(clashes):
                raise StorageError(builder.why_lost(layer, clashes), clashes.tolist())
        return lost

    def _check_not_merged(self, builder: Builder, layer: HiddenLayer) -> None:
        """`check_not_merged`, which reads every pattern, only if a new one has an earlier twin."""
        has_labels = self.contents.names is not None or self.contents.targets is not None
        if not (self.memory.rounds_probes and has_labels):
            return
        winners = builder.winners(layer, self.new_rows)
        if winners.tolist() == list(range(self.old_count, builder.count)):
            return
        old_patterns = self.patterns[: self.old_count].double()
        unrounded = torch.cat([old_patterns, self.unrounded.cpu().double()])
        rounded = PatternsOnLevels(self.patterns, self.levels, rounds_probes=True)
        check_not_merged(self.contents._replace(patterns=unrounded), rounded, "leave one out")

    def _state(
        self, builder: Builder, derived: dict[str, Tensor], layer: HiddenLayer
    ) -> dict[str, Any]:
        """The state with this verified `layer`."""
        self._check_not_merged(builder, layer)
        state = derived | {
            "weight": layer.weight.to(self.search.layer.weight.dtype),
            "sources": layer.sources,
            "low": layer.coding.low,
            "gain": layer.coding.gain,
            "level_values": self._level_values(builder.outputs[self.old_count :]),
            "shortlist_length": torch.tensor(builder.shortlist, device="cpu"),
        }
        device = self.contents.patterns.device
        return {name: tensor.to(device) for name, tensor in state.items()} | {
            "stored_patterns": self.contents.patterns,
            "stored_targets": self.contents.targets,
        }

    def _level_values(self, new_outputs: Tensor) -> Tensor:
        """The levels, in a dtype in which `forward` gives every output exactly."""
        values = new_outputs.new_empty(0) if self.levels is None else self.levels.values
        dtype = self.memory.get_buffer("level_values").dtype
        if self.blank or not survives(new_outputs, dtype):
            dtype = torch.promote_types(dtype, holding_dtype(new_outputs, new_outputs.dtype))
        if not survives(values, dtype):
            dtype = torch.promote_types(dtype, values.dtype)
        return values.to(dtype, copy=True)
