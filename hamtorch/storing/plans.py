"""Which stages `store` runs. It tries the quickest list first, and the next if that falls short."""

import math

from hamtorch.storing.job import Job, Stage
from hamtorch.storing.stages import (
    ByNeuron,
    MarginTraining,
    NetworkRepair,
    NetworkTraining,
    NeuronRepair,
    Rounding,
)

StageList = tuple[Stage, ...]

# A head start in which more of the neurons fail leaves nothing to prune from.
_HEAD_START_FAILURES = 0.1
# It has twice the inputs that the limits allow and this many more, so that rewiring has a choice.
_HEAD_START_EXTRA_INPUTS = 16
# Steps cost in proportion to the connections, and more inputs for each pattern than these, with two
# levels and with more, add little to recall.
_BINARY_INPUTS_PER_PATTERN, _MULTILEVEL_INPUTS_PER_PATTERN = 0.5, 2
# That cap is only worth its loss of choice where it saves most of the work.
_MAX_CAPPED_SHARE = 0.25
# A neuron is given no more than this many inputs beyond those that its patterns call for.
_SPARE_INPUTS = 64
# Steps grow with the root of the connections, within these bounds.
_STEPS_PER_ROOT, _MIN_STEPS, _MAX_STEPS = 20, 150, 1600
# They fall again to keep steps × connections, and so the time, below this.
_MAX_WORK = 8e7
# A short run, which is often enough, has this many times fewer steps.
_SHORT_RUN_RATIO = 4
# Training through many steps of recall can merge two near patterns for good. Through this few it
# keeps them apart, but makes less of a tight budget.
_SHALLOW_DEPTH = 3
# With more levels, exact recall is beyond what training through a few steps can reach.
_MAX_UNROLLED_LEVELS = 4


def by_neuron(job: Job) -> list[StageList]:
    """The plan in which each neuron trains alone on an equal share, if the wiring allows one."""
    if job.options.wiring.needs_network_training or job.equal_fan_in == 0:
        return []
    stages = _margin_stages(job)
    if job.options.bits is not None:
        stages += (Rounding(),)
    return [(ByNeuron(stages),)]


def whole_network_may_help(job: Job, all_stored: bool, nearly_enough: bool) -> bool:
    """Whether training the whole network may beat `by_neuron`. It does not raise the capacity.

    Args:
        job: The task and its options.
        all_stored: Whether `by_neuron` stored every pattern.
        nearly_enough: Whether even an unpruned network is worth some seconds more.
    """
    task, options = job.task, job.options
    if not all_stored:
        # A mask can leave a neuron unable to store. It then errs less if trained with the others.
        return options.connections is not None or (job.best_effort and task.allowed is not None)
    if len(task.levels) > _MAX_UNROLLED_LEVELS:
        return False
    if options.connections is not None or options.damage is not None:
        return True
    pruned = job.equal_fan_in < task.size - 1 or task.allowed is not None
    return task.autoassociative and (pruned or nearly_enough)


def whole_network(job: Job) -> list[StageList]:
    """The plans that train all the neurons together: briefly, at length, on, and shallowly."""
    task = job.task
    is_binary = len(task.levels) == 2
    per_pattern = _BINARY_INPUTS_PER_PATTERN if is_binary else _MULTILEVEL_INPUTS_PER_PATTERN
    needed = per_pattern * len(task.inputs)
    is_capped = needed < _MAX_CAPPED_SHARE * task.size
    ample = _SPARE_INPUTS + math.ceil(needed) if is_capped else task.size
    if job.equal_fan_in > ample:
        first_fan_in = ample
    else:
        first_fan_in = min(2 * job.equal_fan_in + _HEAD_START_EXTRA_INPUTS, task.size)
    head_start = ByNeuron(_margin_stages(job), first_fan_in, _HEAD_START_FAILURES)

    connections = max(1, min(job.equal_fan_in, first_fan_in)) * task.neurons
    steps = round(
        min(_STEPS_PER_ROOT * math.sqrt(connections), _MAX_STEPS, _MAX_WORK / connections)
    )
    long = (head_start, NetworkTraining(max(_MIN_STEPS, steps)), NetworkRepair())
    short_steps = steps // _SHORT_RUN_RATIO
    # Recall under weight noise is not measured, so nothing could show which run is best.
    if short_steps < _MIN_STEPS or job.options.wiring.weight_noise:
        return [long]
    short = (head_start, NetworkTraining(short_steps, name="network-short"), NetworkRepair())
    longer = (*long, NetworkTraining(short_steps, name="network-more"), NetworkRepair())
    shallow = NetworkTraining(short_steps, depth=_SHALLOW_DEPTH, name="network-shallow")
    return [short, long, longer, (head_start, shallow, NetworkRepair())]


def _margin_stages(job: Job) -> StageList:
    # A warm start is half way there already.
    steps = MarginTraining.steps // 2 if job.task.warm else MarginTraining.steps
    return MarginTraining(steps=steps), NeuronRepair()
