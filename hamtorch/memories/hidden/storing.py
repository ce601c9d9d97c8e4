"""Stores patterns in a memory with hidden neurons, and verifies it."""

import torch

from hamtorch.maths.metrics import METRICS
from hamtorch.maths.ranges import coding_of
from hamtorch.nn.hidden import HiddenMemory, check_device
from hamtorch.nn.hidden_building import Builder, OldNeurons
from hamtorch.sparse.positions import codes_of
from hamtorch.sparse.wiring import Wiring
from hamtorch.storing.request import StoreRequest
from hamtorch.support.checks import check_fits
from hamtorch.support.errors import StorageError

# A metric is slower than the default rule and fits fewer damages, so it must gain this share.
_MIN_METRIC_GAIN = 0.005
# Beside the patterns, building holds their byte codes in a few layouts.
_WORKING_BYTES_PER_VALUE = 6


def store(request: StoreRequest[HiddenMemory]) -> HiddenMemory:
    """The verified memory that `request` asks for. It is built on the CPU, and then moved."""
    check_device(request.patterns.device)
    if request.options.wiring != Wiring() or request.stages is not None:
        argument = "wiring= limits" if request.stages is None else "stages= train"
        raise ValueError(
            f"{argument} connections between visible neurons, which a hidden memory does not "
            "have; leave it out, or use hidden=False"
        )
    builder, old, options = _builder(request), _kept_neurons(request), request.options
    fan_in = builder.fan_in_within(options.fan_in, options.connections, options.bits)
    layer = builder.build_with_enough_inputs(old) if fan_in is None else builder.build(fan_in, old)
    lost = builder.verify(layer)
    if len(lost) and not request.best_effort:
        reason = builder.why_lost(layer, lost)
        raise StorageError(f"{reason}, or ask for best effort", lost.tolist())

    memory = HiddenMemory.from_sources(
        builder.patterns,
        layer.sources,
        layer.coding,
        targets=builder.targets,
        levels=builder.levels,
        shortlist=builder.shortlist,
        weight=layer.weight,
    )
    memory.metric = options.metric
    if memory.metric is None and options.damage is not None:
        memory.metric = _best_metric(builder, memory)
    if request.start is not None:
        memory.widen = request.start.widen
    return memory.to(request.patterns.device)


def _builder(request: StoreRequest[HiddenMemory]) -> Builder:
    patterns = request.patterns.cpu()
    levels = None if request.levels is None else request.levels.to("cpu")
    check_fits(
        f"storing {len(patterns):,} patterns of size {patterns[0].numel():,}",
        (_WORKING_BYTES_PER_VALUE + patterns.itemsize) * patterns.numel(),
        "use fewer or smaller ones",
    )
    coding = coding_of(patterns, levels)
    start = request.start
    builder = Builder(
        patterns=patterns,
        targets=None if request.targets is None else request.targets.cpu(),
        levels=levels,
        coding=coding,
        codes=torch.from_numpy(codes_of(patterns.flatten(1), coding)),
        noise=request.options.noise,
        damage=request.options.damage,
        metric=request.options.metric if start is None or start.widen else None,
        seed=request.seed,
        progress=request.progress,
    )
    if start is not None and start.coding.top == coding.top:
        builder.shortlist = min(max(builder.shortlist, start.shortlist), builder.count)
    return builder


def _kept_neurons(request: StoreRequest[HiddenMemory]) -> OldNeurons | None:
    start, kept = request.start, list(request.kept)
    if start is None or start.is_blank:
        return None
    # The result is float32, whatever `start` was cast to.
    prior = start.prior_weight.to(start.weight.dtype).float()
    return OldNeurons(
        start.sources[kept].cpu(), start.weight.float()[kept].cpu(), prior[kept].cpu()
    )


def _best_metric(builder: Builder, memory: HiddenMemory) -> str | None:
    """The metric that best recalls the expected damage; None unless one beats the default."""
    probes, owners = builder.draw_trial("metric")

    def misses(metric: str | None) -> int:
        search = memory._search()._replace(metric=metric)
        return len(builder.misses(search.match(probes, None, True).winner, owners))

    to_beat = misses(None) - _MIN_METRIC_GAIN * len(owners)
    if to_beat <= 0:
        return None
    counts = {metric: misses(metric) for metric in METRICS}
    best = min(counts, key=counts.__getitem__)
    return best if counts[best] < to_beat else None
