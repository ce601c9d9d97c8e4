"""Stores patterns in a memory with no hidden neurons, and verifies it."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from hamtorch.evaluation import measure_recall
from hamtorch.nn.compact import CompactLayer
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.neurons import Recipe, train_neurons
from hamtorch.storing.request import Request, StorageError
from hamtorch.storing.task import Task
from hamtorch.support.checks import check_fits
from hamtorch.support.processes import is_main
from hamtorch.support.tables import describe
from hamtorch.training.curves import flip_grid

_EPOCHS, _WARM_EPOCHS = 30, 15


def store_recurrent(request: Request) -> AssociativeMemory:
    """The trained and verified memory that `request` asks for."""
    rows, start, old = request.patterns.flatten(1), request.start, None
    fan_in, bits, folder = request.fan_in, request.bits, request.folder
    assert request.levels is not None
    if start is not None:
        assert isinstance(start, AssociativeMemory)
        old = start.layer.connection_list().to(rows.device)
        fan_in = _old_fan_in(start, old) if fan_in is None else fan_in
        if bits is None and isinstance(start.layer, CompactLayer):
            bits = start.layer.bits
    fan_in = fan_in or rows.shape[1]
    _check_room(rows, fan_in, bits)
    with torch.autocast(rows.device.type, enabled=False):
        task = Task(rows, request.levels, request.noise, old)
        epochs = _EPOCHS if old is None else _WARM_EPOCHS
        recipe = Recipe(fan_in, bits, epochs, request.seed, request.best_effort, folder)
        blocks = train_neurons(task, recipe, request.progress) if task.size > 1 else []
        layer, threshold, trained = task.assemble(blocks, bits)
    memory = AssociativeMemory(layer, threshold, shape=request.patterns.shape[1:], patterns=rows)
    memory.settings["fan_in"] = fan_in
    if not request.best_effort:
        _verify(memory, trained | (task.size <= 1), fan_in, bits)
    if folder is not None and is_main():
        _log_generalization(memory, request.noise, folder)
    return memory


def _old_fan_in(start: AssociativeMemory, old: Connections) -> int | None:
    """The fan-in that `start` was pruned to; its budget, if it uses every input that varies."""
    varying = int((start.pattern_indices != start.pattern_indices[0]).any(0).sum())
    most = int(old.counts.max())
    return most if 0 < most < varying - 1 else start.settings.get("fan_in")


def _check_room(rows: Tensor, fan_in: int, bits: int | None) -> None:
    count, size = rows.shape
    check_fits(
        f"storing {count:,} patterns of size {size:,}",
        80 * count * size,
        "use fewer or smaller ones",
    )
    if bits is None:
        check_dense_fits(size * size)
    else:
        code_range(bits)
        check_fits(
            f"a memory of {size * fan_in:,} connections",
            48 * size * fan_in,
            "give a smaller fan_in",
        )


def _verify(memory: AssociativeMemory, trained: Tensor, fan_in: int, bits: int | None) -> None:
    """Raise if one of the `trained` neurons is wrong on a pattern."""
    patterns = memory.patterns.flatten(1)
    wrong = (memory(patterns) != patterns) & trained
    lost = wrong.any(1).nonzero()[:, 0].tolist()
    if not lost:
        return
    advice = "store fewer patterns" if fan_in >= memory.size - 1 else f"raise fan_in above {fan_in}"
    if bits is not None:
        advice += ", use more bits" if bits < 8 else ", leave out bits"
    if len(memory.threshold.levels) > 2:
        advice += ", use fewer levels"
    for index in lost[:200]:
        differences = patterns != patterns[index]
        if len(twins := (differences.sum(1) == 1).nonzero()):
            pair, place = sorted([index, int(twins[0])]), int(differences[twins[0]].nonzero()[0, 1])
            advice = (
                f"patterns {pair[0]} and {pair[1]} differ in only one position ({place}), "
                "so drop or change one"
            )
            break
    raise StorageError(
        f"{len(lost)} of {len(patterns)} patterns are not fixed points ({describe(lost)}): "
        f"{advice}, or ask for best effort",
        lost,
    )


def _log_generalization(memory: AssociativeMemory, noise: float, folder: Path) -> None:
    with SummaryWriter(str(folder)) as writer:
        for flips in flip_grid(memory.size, round(noise * memory.size)):
            for name, steps in (("one_step", 1), ("settled", 50)):
                share = measure_recall(memory, flips=flips, probes=200, max_steps=steps)
                writer.add_scalar(f"generalization/{name}", share.mean, flips)
