"""Stores patterns in a memory with no hidden neurons, and verifies it."""

from dataclasses import replace

import torch

from hamtorch.memories.associative.refusal import check_forgotten, check_request, refusal
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest


def store(request: StoreRequest[AssociativeMemory]) -> AssociativeMemory:
    """The trained and verified memory that `request` asks for."""
    check_request(request)
    # Lightning takes seconds to import, and loading or refusing a memory does without it.
    from hamtorch.memories.associative.attempts import best_attempt

    with torch.autocast(request.patterns.device.type, enabled=False):
        attempt = best_attempt(request)
    memory, options = attempt.memory, request.options
    if attempt.lost and not request.best_effort:
        raise refusal(options, memory, attempt.errors)
    if breaches := options.breaches(memory.layer.connection_list(), memory.size):
        if request.stages is not None:
            raise ValueError(f"these stages= broke the limits on {', '.join(breaches)}")
        raise RuntimeError(f"training broke the limits on {', '.join(breaches)}, which is a bug")
    if not request.best_effort:
        check_forgotten(memory, request.forgotten)
    # Rounding drops weights, so without this a warm start would take the rest for a budget.
    memory.settings = replace(options, fan_in=options.fan_in or memory.size).to_settings()
    return memory


def options_of(memory: AssociativeMemory) -> StoreOptions:
    """The options of `memory`, with its present bits and, if it had no limits, its fan-in."""
    options = replace(StoreOptions.of(memory), bits=memory.layer.bits)
    fan_ins, rows = memory.layer.fan_ins(), memory.pattern_rows()
    varying = (rows != rows[0]).any(0).sum()
    is_pruned = 0 < fan_ins.max() < varying - 1
    # `prune(fan_in=)` leaves equal counts. A limit leaves counts that say nothing of a fan-in.
    has_equal_counts = len(fan_ins[fan_ins > 0].unique()) == 1
    had_no_limits = options == replace(options.without_limits(), fan_in=memory.size)
    if is_pruned and (options.fan_in is None or (has_equal_counts and had_no_limits)):
        return replace(options, fan_in=int(fan_ins.max()))
    return options
