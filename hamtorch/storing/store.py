"""The `store` call: its checks, and the choice of a kind of memory."""

import torch
from torch import Tensor

from hamtorch.nn.memory import AssociativeMemory
from hamtorch.patterns.coercion import Values, as_patterns
from hamtorch.patterns.levels import Levels
from hamtorch.storing.recurrent import store_recurrent
from hamtorch.storing.request import Request
from hamtorch.support.checks import check_whole
from hamtorch.support.files import StrPath, new_run_folder
from hamtorch.support.processes import local_device, on_main
from hamtorch.training import MarginRule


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
        rows = given.flatten(1)
        if start is not None:
            rows, levels, shape = _with_old_patterns(given, levels, start)
        alphabet = Levels.for_neurons(rows, levels)
        if alphabet is None:
            raise ValueError(
                "the patterns look continuous; quantise them first with "
                "hamtorch.quantize(patterns, 4) or --levels 4, or list their values as levels="
            )
        MarginRule(noise)
        request = Request(
            patterns=rows.view(-1, *shape),
            levels=alphabet,
            fan_in=None if fan_in is None else check_whole("fan_in", fan_in, 1, rows.shape[1]),
            bits=bits,
            noise=noise,
            seed=check_whole("seed", seed),
            start=start,
            best_effort=best_effort,
            folder=None if logdir is None else on_main(new_run_folder, logdir, "store"),
            progress=progress,
        )
        return store_recurrent(request)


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
