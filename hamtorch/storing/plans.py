"""Which stages `store` runs. It tries the quickest list first, and the next if that falls short."""

import math

from hamtorch.storing.job import Job, Stage
from hamtorch.storing.blocks import BlockStage
from hamtorch.storing.stages.by_neuron import ByNeuron
from hamtorch.storing.stages.margin import MarginTraining
from hamtorch.storing.stages.network import NetworkTraining
from hamtorch.storing.stages.network_repair import NetworkRepair
from hamtorch.storing.stages.neuron_repair import NeuronRepair
from hamtorch.storing.stages.rounding import Rounding

Plan = tuple[Stage, ...]

_WARM_STEPS = 150
# A head start in which more of the neurons fail leaves nothing to prune from.
_HEAD_START_MAY_FAIL = 0.1
# Steps grow with the root of the connections, and fall again where their product is too much work.
_STEPS_A_ROOT, _LEAST_STEPS, _MOST_STEPS, _MOST_WORK = 20, 150, 1600, 8e7
_SHORT_SHARE = 4
_HEAD_START_EXTRA, _SPARE_INPUTS = 16, 64
# With more levels, exact recall is beyond what a few steps of recall can be taught.
_MOST_LEVELS = 4


def by_neuron(job: Job) -> list[Plan]:
    """The plan in which each neuron trains alone on an equal share, if the wiring allows one."""
    task, limits = job.task, job.limits
    share = limits.equal_share(task.neurons, task.size)
    if limits.couple_neurons or share == 0:
        return []
    rounding = () if limits.bits is None else (Rounding(limits.bits, share),)
    return [(ByNeuron(share, (*_first_stages(job, share), *rounding)),)]


def worth_more(job: Job, all_stored: bool, polish: bool) -> bool:
    """Whether training the whole network may beat `by_neuron`. It does not raise the capacity."""
    task, limits = job.task, job.limits
    if not all_stored:
        # A mask can leave a neuron unable to store. It then errs less if trained with the others.
        return limits.connections is not None or (job.best_effort and task.allowed is not None)
    pruned = limits.equal_share(task.neurons, task.size) < task.size - 1 or task.allowed is not None
    steps_help = task.autoassociative and (pruned or polish)
    improvable = steps_help or limits.connections is not None or task.damage is not None
    return improvable and len(task.threshold.levels) <= _MOST_LEVELS


def whole_network(job: Job) -> list[Plan]:
    """The plans that train all the neurons together: briefly, at length, and on from there."""
    task = job.task
    share = job.limits.equal_share(task.neurons, task.size)
    # Steps cost in proportion to the connections, and more than these add little to recall.
    needed = len(task.inputs) * (0.5 if len(task.threshold.levels) == 2 else 2)
    ample = _SPARE_INPUTS + math.ceil(needed) if needed < task.size / 4 else task.size
    wide = min(2 * share + _HEAD_START_EXTRA, ample if share > ample else task.size)
    share = min(share, wide)
    start = ByNeuron(wide, _first_stages(job, wide), _HEAD_START_MAY_FAIL)
    connections = max(1, share) * task.neurons
    steps = round(
        min(_STEPS_A_ROOT * math.sqrt(connections), _MOST_STEPS, _MOST_WORK / connections)
    )
    long = start, NetworkTraining(max(_LEAST_STEPS, steps)), NetworkRepair()
    # Recall under weight noise is not measured, so nothing could show which run is best.
    if steps < _SHORT_SHARE * _LEAST_STEPS or job.limits.wiring.weight_noise:
        return [long]
    short, more = (
        (NetworkTraining(steps // _SHORT_SHARE, f"network-{name}"), NetworkRepair())
        for name in ("short", "more")
    )
    return [(start, *short), long, (*long, *more)]


def _first_stages(job: Job, fan_in: int) -> tuple[BlockStage, ...]:
    training = MarginTraining(fan_in, _WARM_STEPS) if job.task.warm else MarginTraining(fan_in)
    return training, NeuronRepair()
