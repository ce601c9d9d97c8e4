"""The `store` call: its checks before training, and its verification after."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from hamtorch.evaluation import measure_recall
from hamtorch.nn.compact import CompactLayer, connections_of
from hamtorch.nn.masked import check_dense_fits
from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.levels import Levels
from hamtorch.sparse.connections import Connections
from hamtorch.sparse.rounding import code_range
from hamtorch.storing.neurons import Recipe, train_neurons
from hamtorch.storing.task import Task
from hamtorch.support.checks import check_fits, check_whole
from hamtorch.support.files import StrPath, new_run_folder
from hamtorch.support.processes import is_main, local_device, on_main
from hamtorch.support.tables import describe
from hamtorch.training import MarginRule
from hamtorch.training.curves import flip_grid

_EPOCHS, _WARM_EPOCHS = 30, 15


class StorageError(ValueError):
    """Some patterns could not be made fixed points. `patterns` holds their indices."""

    def __init__(self, message: str, patterns: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.patterns = tuple(patterns)


def store(
    patterns: Values,
    fan_in: int | None = None,
    noise: float = 0.05,
    seed: int = 0,
    *,
    bits: int | None = None,
    levels: Values | None = None,
    start: AssociativeMemory | None = None,
    best_effort: bool = False,
    logdir: StrPath | None = None,
    device: str | torch.device | None = None,
    progress: bool | None = None,
) -> AssociativeMemory:
    """Train and prune a memory for `patterns`, and verify that each is a fixed point.

    Args:
        patterns: Shape (count, ...), in two values (±1, 0/1, bool) or whole grey levels.
        fan_in: The most inputs a neuron may have; by default all, or as many as in `start`.
        noise: The share of positions that probes are expected to have wrong.
        seed: Fixes the result.
        bits: Train for weights of 8, 4, 2 or 1 (±1) bits, and return a compact memory. Without
            it the memory is dense and trainable, or has the bits of a compact `start`.
        levels: The values that a position can take; by default, those of the data.
        start: A memory to add `patterns` to, whose weights give a warm start. It is not changed.
        best_effort: Return the memory even if some patterns are not fixed points.
        logdir: Gets a new folder of TensorBoard logs.
        device: Where to train and leave the memory; by default where the patterns are.
        progress: Whether to draw a bar; by default only on a terminal, for long work.

    Returns:
        A memory that takes probes, and gives states, in the data's own values and shape.

    Raises:
        StorageError: If a pattern is not a fixed point. The message says what to change.

    Example:
        >>> patterns = [[0, 0, 1, 1, 1, 0], [1, 0, 0, 1, 0, 1], [0, 1, 1, 0, 0, 1]]
        >>> store(patterns, fan_in=3).recall(patterns).steps.tolist()
        [0, 0, 0]
    """
    with torch.inference_mode(False), torch.no_grad():
        given = as_patterns(patterns)
        where = local_device(given.device if device is None else device)
        given, shape = given.to(where, copy=True), given.shape[1:]
        rows, old = given.flatten(1), None
        if start is not None:
            rows, levels, shape = _with_old_patterns(given, levels, start)
            old = connections_of(start.layer).to(where)
            fan_in = _old_fan_in(start, old) if fan_in is None else fan_in
            if bits is None and isinstance(start.layer, CompactLayer):
                bits = start.layer.bits
        alphabet, size = Levels.for_neurons(rows, levels), rows.shape[1]
        if alphabet is None:
            raise ValueError(
                "the patterns look continuous; quantise them first with "
                "hamtorch.quantize(patterns, 4), or list their values as levels="
            )
        fan_in = size if fan_in is None else check_whole("fan_in", fan_in, 1, size)
        MarginRule(noise)
        check_whole("seed", seed)
        _check_room(rows, fan_in, bits)
        folder = None if logdir is None else on_main(new_run_folder, logdir, "store")

        with torch.autocast(where.type, enabled=False):
            task = Task(rows, alphabet, noise, old)
            recipe = Recipe(
                fan_in, bits, _EPOCHS if old is None else _WARM_EPOCHS, seed, best_effort, folder
            )
            blocks = train_neurons(task, recipe, progress) if task.size > 1 else []
            layer, threshold, trained = task.assemble(blocks, bits)
        memory = AssociativeMemory(layer, threshold, shape=shape, patterns=rows)
        memory.fan_in_budget = fan_in
        if not best_effort:
            _verify(memory, trained | (task.size <= 1), fan_in, bits)
        if folder is not None and is_main():
            _log_generalization(memory, noise, folder)
        return memory


def _with_old_patterns(
    patterns: Tensor, levels: Values | None, start: AssociativeMemory
) -> tuple[Tensor, Values, torch.Size]:
    if len(start.pattern_indices) == 0:
        raise ValueError(
            "start does not know its patterns, so they would be lost; compact files leave them "
            "out. Store all the patterns anew, or start from a dense memory"
        )
    if start.layer.order != 1 or start.layer.out_features != start.size:
        raise ValueError("start must be a first-order memory with as many outputs as inputs")
    rows, shape = patterns.flatten(1), tuple(patterns.shape[1:])
    if rows.shape[1] != start.size or (
        1 not in (len(shape), len(start.shape)) and shape != start.shape
    ):
        raise ValueError(f"each pattern must have start's shape, {start.shape}, got {shape}")
    if levels is None:
        levels = start.threshold.levels.to(rows.device)
        start.threshold.stairs.indices(rows, "patterns added to start")
    old = start.patterns.flatten(1).to(rows.device)
    return torch.cat([old, rows.to(old)]), levels, torch.Size(start.shape)


def _old_fan_in(start: AssociativeMemory, old: Connections) -> int | None:
    """The fan-in that `start` was pruned to; its budget, if it uses every input that varies."""
    varying = int((start.pattern_indices != start.pattern_indices[0]).any(0).sum())
    most = int(old.counts.max())
    return most if 0 < most < varying - 1 else start.fan_in_budget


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
