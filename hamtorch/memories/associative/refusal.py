"""Says why patterns cannot be stored without hidden neurons, and what to change."""

import torch
from torch import Tensor

from hamtorch.maths.separability import is_unlearnable
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.storing.options import StoreOptions
from hamtorch.storing.request import StoreRequest
from hamtorch.support.checks import check_fits
from hamtorch.support.errors import StorageError
from hamtorch.support.tables import describe

# Each proof of overload costs a few linear solves, so only the most varied positions are tried.
_SAMPLED_NEURONS = 3
# Looking for a pattern's twin passes over all the others.
_MAX_TWIN_SEARCHES = 200
# What training holds at once: float64 copies of the patterns and their singular vectors; and
# each connection's lists, with Adam's state and the candidates if the whole network trains.
_BYTES_PER_VALUE, _BYTES_PER_CONNECTION, _BYTES_PER_REWIRED_CONNECTION = 80, 48, 400


def check_request(request: StoreRequest) -> None:
    """Refuse, before any training, what plainly cannot be stored."""
    if request.targets is None and request.levels is None:
        raise ValueError(
            "the patterns look continuous, which needs hidden=True; or round them with levels=4"
        )
    if request.targets is None and not request.best_effort:
        _check_load(request)
    wiring, size = request.options.wiring, request.patterns[0].numel()
    outputs = size if request.targets is None else request.targets[0].numel()
    wiring.check_fits(outputs, size)
    if wiring.symmetric and request.targets is not None:
        raise ValueError("symmetric=True needs patterns that recall themselves, not targets=")
    _check_machine(request.options, len(request.patterns), size, outputs)


def check_forgotten(memory: AssociativeMemory, forgotten: dict[int, Tensor]) -> None:
    """Raise if a forgotten pattern is still a fixed point, as the inverse of a kept one may be."""
    if not (forgotten and memory.autoassociative):
        return
    stored = memory.pattern_rows()
    rows = torch.stack(list(forgotten.values())).flatten(1).to(stored)
    fixed_points = (memory(rows) == rows).all(1).tolist()
    for index, row, is_fixed in zip(forgotten, rows, fixed_points, strict=True):
        if is_fixed and not (stored == row).all(1).any():
            raise StorageError(
                f"pattern {index} is still a fixed point after training without it; use "
                "hidden=True, or ask for best effort",
                [index],
            )


def refusal(options: StoreOptions, memory: AssociativeMemory, errors: Tensor) -> StorageError:
    """The error for a `memory` whose outputs have these `errors` (count, out) on its patterns."""
    lost = errors.any(1).nonzero()[:, 0].tolist()
    advice = (
        _advice_on_twins(memory, lost)
        or _advice_on_isolated_neurons(options, memory)
        or _advice_on_limits(options, memory, errors.any(0))
    )
    fault = "are not fixed points" if memory.autoassociative else "do not give their targets"
    return StorageError(
        f"{len(lost)} of {len(errors)} patterns {fault} ({describe(lost)}): {advice}, "
        "use hidden=True, or ask for best effort",
        lost,
    )


def _check_load(request: StoreRequest) -> None:
    """Raise if a sampled neuron could not give its part of every pattern, whatever its weights."""
    assert request.levels is not None
    rows = request.patterns.flatten(1)
    varying = (rows != rows[0]).any(0)
    size = int(varying.sum())
    # Up to Cover's limit of twice the inputs, there is seldom a proof to find.
    if len(rows) <= 2 * size or size < 2:
        return
    # Patterns that a neuron cannot learn stay so among more, so a few times the size are enough.
    sample = rows[:: max(1, len(rows) // (4 * size)), varying].cpu()
    levels = request.levels.to("cpu")
    indices = levels.indices(sample, "patterns")
    for neuron in indices.double().var(0).argsort(descending=True)[:_SAMPLED_NEURONS].tolist():
        inputs = sample.to(torch.float64, copy=True)
        inputs[:, neuron] = 0
        if is_unlearnable(inputs, *levels.intervals(indices[:, neuron])):
            raise StorageError(
                f"{len(rows):,} patterns are too many for {size:,} positions that vary: no weights "
                f"give position {int(varying.nonzero()[neuron])} in all of them. Use hidden=True, "
                "store fewer patterns, or ask for best effort"
            )


def _check_machine(options: StoreOptions, count: int, size: int, outputs: int) -> None:
    check_fits(
        f"storing {count:,} patterns of size {size:,}",
        _BYTES_PER_VALUE * count * size,
        "use fewer or smaller ones, or hidden=True",
    )
    if options.bits is None:
        check_dense_fits(outputs * size)
    connections = outputs * options.equal_fan_in(outputs, size)
    rewired = options.wiring.needs_network_training
    check_fits(
        f"a memory of {connections:,} connections",
        connections * (_BYTES_PER_REWIRED_CONNECTION if rewired else _BYTES_PER_CONNECTION),
        "give a smaller fan_in",
    )


def _advice_on_twins(memory: AssociativeMemory, lost: list[int]) -> str | None:
    """Advice if a lost pattern has a twin that no weights could tell it from."""
    rows, targets = memory.pattern_rows(), memory.targets
    for index in lost[:_MAX_TWIN_SEARCHES]:
        differences = rows != rows[index]
        if targets is None:
            twins = differences.sum(1) == 1
        else:
            other_target = (targets != targets[index]).reshape(len(rows), -1).any(1)
            twins = ~differences.any(1) & other_target
        if not twins.any():
            continue
        twin = int(twins.nonzero()[0])
        if targets is None:
            fault = f"differ in only one position ({int(differences[twin].nonzero()[0])})"
        else:
            fault = "are the same, but have different targets"
        return f"patterns {min(index, twin)} and {max(index, twin)} {fault}, so drop or change one"
    return None


def _advice_on_isolated_neurons(options: StoreOptions, memory: AssociativeMemory) -> str | None:
    """Advice if the wiring leaves a neuron that must vary with nothing to read."""
    if options.wiring.allowed is None:
        return None
    inputs = memory.pattern_rows().cpu()
    outputs = inputs if memory.targets is None else memory.targets.cpu().reshape(len(inputs), -1)
    readable = options.wiring.allowed & (inputs != inputs[0]).any(0)
    if options.wiring.symmetric:
        readable &= options.wiring.allowed.T
    if memory.autoassociative:
        readable.fill_diagonal_(False)
    isolated = ((outputs != outputs[0]).any(0) & ~readable.any(1)).nonzero()[:, 0]
    if not len(isolated):
        return None
    return (
        f"positions {describe(isolated)} vary but may read no position that does, "
        "so permit more connections in allowed="
    )


def _advice_on_limits(options: StoreOptions, memory: AssociativeMemory, failing: Tensor) -> str:
    """The limits that may bind the `failing` neurons, likeliest first."""
    fan_ins, wiring = memory.layer.fan_ins(), options.wiring
    advice = []
    if options.fan_in is not None and options.fan_in < memory.size - 1:
        advice.append(f"raise fan_in above {options.fan_in}")
    if options.connections is not None:
        advice.append(f"raise connections= above {options.connections:,}")
        if options.fan_in is not None and fan_ins[failing].max() < options.fan_in:
            advice.reverse()
    if wiring.fan_out is not None and wiring.fan_out < len(fan_ins) - 1:
        advice.append(f"raise fan_out above {wiring.fan_out}")
    if wiring.allowed is not None:
        advice.append("permit more connections in allowed=")
    if wiring.signs is not None:
        advice.append("free some of the sources in signs=")
    if wiring.symmetric:
        advice.append("leave out symmetric=True")
    if not advice:
        advice.append("store fewer patterns")
    if options.bits is not None:
        advice.append("use more bits" if options.bits < 8 else "leave out bits")
    if len(memory.threshold.levels) > 2:
        advice.append("use fewer levels")
    return ", ".join(advice)
