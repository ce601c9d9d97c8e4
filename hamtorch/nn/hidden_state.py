"""The tensors of a hidden memory: what they must be, and those that follow from the others."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from hamtorch.maths.matching import BLOCK_VALUES, CODE_DTYPES, Coding
from hamtorch.maths.metrics import METRICS
from hamtorch.maths.records import are_records, fields_of
from hamtorch.maths.row_index import fingerprints, row_bytes

# A state holds a metric as its index here, so new ones go at the end.
METRIC_CHOICES = (None, *METRICS)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_VALUE_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.long,
    *_FLOATS,
)
# Each tensor of a hidden memory's state, and the dtypes that it may have.
STATE_DTYPES = {
    "weight": _FLOATS,
    "sources": (torch.int32, torch.long),
    "stored_patterns": _VALUE_DTYPES,
    "stored_targets": _VALUE_DTYPES,
    "low": _FLOATS,
    "gain": _FLOATS,
    "level_values": _FLOATS,
    "shortlist_length": (torch.int32, torch.long),
    "metric_index": (torch.int32, torch.long),
    "widens": (torch.bool,),
}
# The names that these buffers have in state dicts and pickles of earlier releases.
_RENAMED = {"held": "stored_patterns", "readout": "stored_targets", "checked": "shortlist_length"}


def derived_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """What the searches read beside the patterns of a checked `state`. Two may be empty.

    `pattern_codes` is (count, size), unless the patterns are their own codes. `record_fields` is
    `maths.records.fields_of`, for patterns that `are_records`. `output_groups` is
    a fingerprint of each pattern's output, (count,).
    """
    rows = state["stored_patterns"].flatten(1)
    low, gain = (state[name].to(rows.device) for name in ("low", "gain"))
    coding = Coding(low, gain, Coding.top_for(len(state["level_values"]) == 2))
    fields = rows.new_empty(0, dtype=torch.float64)
    if are_records(rows.shape[1], gain):
        fields = fields_of(rows, gain.double())
    if rows.dtype in CODE_DTYPES and not rows.is_meta and coding.is_identity:
        codes = rows.new_empty(0, dtype=torch.uint8)
    else:
        blocks = rows.split(max(1, BLOCK_VALUES // 16 // rows.shape[1]))
        codes = torch.cat([coding.encode(block) for block in blocks])
    targets = state["stored_targets"]
    groups = output_groups(rows if targets is None else targets.to(rows.device))
    return {"pattern_codes": codes, "record_fields": fields, "output_groups": groups}


def output_groups(outputs: Tensor) -> Tensor:
    """A number (count,) for each of `outputs` (count, ...), which only equal ones share."""
    if outputs.is_meta:
        return outputs.new_empty(len(outputs), dtype=torch.long)
    return fingerprints(row_bytes(outputs.reshape(len(outputs), -1))).to(outputs.device)


def is_blank(state: Mapping[str, Any]) -> bool:
    """Whether `state` is a constructor's. A pattern of zeros that was stored has two levels."""
    patterns = state["stored_patterns"]
    if state["sources"].shape != (1, 1) or len(state["level_values"]):
        return False
    return state["stored_targets"] is None and (patterns.is_meta or not patterns.any())


def readout_connections(outputs: Tensor) -> int:
    """How many entries of `outputs` (count, ...) differ from their position's commonest value."""
    rows = outputs.reshape(len(outputs), -1)
    # `mode` sorts a copy of its input, with int64 indices.
    blocks = rows.split(max(1, BLOCK_VALUES // len(rows)), 1)
    return sum(int((block != block.mode(0).values).sum()) for block in blocks)


def check_state(state: Mapping[str, Any], size: int) -> None:
    """Raise unless `state` is that of a memory of this `size`. Files and state dicts pass here.

    `state` has every key of `STATE_DTYPES`. Its weight and targets may be None.
    """
    for name, dtypes in STATE_DTYPES.items():
        tensor = state[name]
        if tensor is None and name in ("weight", "stored_targets"):
            continue
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} cannot have dtype {tensor.dtype}")
    _check_shapes(state, size)
    _check_values(state, size)


def _check_shapes(state: Mapping[str, Any], size: int) -> None:
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if tensor is not None}
    sources = shapes["sources"]
    if len(sources) != 2 or 0 in sources:
        raise ValueError(f"sources must have shape (count, fan_in) and not be empty, got {sources}")
    count = sources[0]

    patterns = shapes["stored_patterns"]
    if len(patterns) < 2 or math.prod(patterns[1:]) != size:
        raise ValueError(f"size mismatch: patterns must have {size} values each, got {patterns}")
    if patterns[0] != count:
        raise ValueError(f"{count} rows of sources need as many patterns, got {patterns[0]}")
    targets = shapes.get("stored_targets", patterns)
    if targets[:1] != (count,) or 0 in targets:
        raise ValueError(f"{count} patterns need as many targets, got shape {targets}")
    if shapes.get("weight", sources) != sources:
        raise ValueError(f"weights must be shaped as sources, {sources}, got {shapes['weight']}")
    if shapes["low"] != shapes["gain"] or shapes["low"] not in ((1,), (size,)):
        raise ValueError(
            f"the ranges, low and gain, must both have shape (1,) or ({size},), got "
            f"{shapes['low']} and {shapes['gain']}"
        )
    levels = shapes["level_values"]
    if len(levels) != 1 or levels == (1,):
        raise ValueError(f"levels must be a list of none, or of at least 2, got shape {levels}")
    for name in ("shortlist_length", "metric_index", "widens"):
        if shapes[name] != ():
            raise ValueError(f"{name} must be one number, got shape {shapes[name]}")


def _check_values(state: Mapping[str, Any], size: int) -> None:
    count = len(state["sources"])
    # For each tensor: what it must be, and which of its values are so.
    rules: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
        "sources": (f"positions below {size}", lambda sources: (sources >= 0) & (sources < size)),
        "stored_patterns": ("finite", torch.isfinite),
        "low": ("finite", torch.isfinite),
        "gain": ("finite and positive", lambda gain: gain.isfinite() & (gain > 0)),
        "level_values": ("finite and ascending", _is_ascending),
        "shortlist_length": (f"from 1 to {count}", lambda length: (length > 0) & (length <= count)),
        "metric_index": (f"from 0 to {len(METRICS)}", lambda at: (at >= 0) & (at <= len(METRICS))),
    }
    for name, (requirement, is_valid) in rules.items():
        if not state[name].is_meta and not is_valid(state[name]).all():
            raise ValueError(f"{name} must be {requirement}")


def _is_ascending(values: Tensor) -> Tensor:
    return values.isfinite().all() & (values[1:] > values[:-1]).all()


def upgrade(tensors: dict[str, Any], prefix: str) -> None:
    """Bring a state dict of an earlier release, or a pickle's buffers, up to date, in place."""
    if not any(prefix + old_name in tensors for old_name in _RENAMED):
        return
    for old_name, name in _RENAMED.items():
        if prefix + old_name in tensors and prefix + name not in tensors:
            tensors[prefix + name] = tensors.pop(prefix + old_name)
    if isinstance(patterns := tensors.get(prefix + "stored_patterns"), Tensor):
        tensors.setdefault(prefix + "metric_index", patterns.new_zeros((), dtype=torch.long))
        tensors.setdefault(prefix + "widens", patterns.new_ones((), dtype=torch.bool))
    # A blank memory, of one neuron with one input, had zeros for these.
    sources = tensors.get(prefix + "sources")
    if isinstance(sources, Tensor) and sources.shape == (1, 1):
        for key in (prefix + "gain", prefix + "shortlist_length"):
            if isinstance(tensors.get(key), Tensor):
                tensors[key] = tensors[key].masked_fill(tensors[key] == 0, 1)
