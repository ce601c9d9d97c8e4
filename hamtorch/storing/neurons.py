"""Trains all of a task's neurons, a block at a time, shared among the processes."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import Tensor

from hamtorch.sparse.connections import Connections
from hamtorch.storing.block import Block
from hamtorch.storing.finishing import repair, to_bits
from hamtorch.storing.task import Task
from hamtorch.support.processes import alone, gather, shard
from hamtorch.support.progress import progress_bar
from hamtorch.support.seeds import seeded
from hamtorch.training import GradualPruning, MarginRule, MemoryModule, MemoryPictures, RecallCurves
from hamtorch.training.fitting import Advance, LogSettings, fit

# The values in a block's largest tensor. Blocks of this size stay in the processor's cache.
_DENSE_BLOCK, _CANDIDATE_BLOCK = 2**19, 2**22
_LEAST_CANDIDATES = 256
_STEPS_AN_EPOCH = 10


@dataclass(frozen=True)
class Recipe:
    """How to train. `run_folder` gets the TensorBoard curves of the first block."""

    fan_in: int
    bits: int | None
    epochs: int
    seed: int
    best_effort: bool
    run_folder: Path | None


def train_neurons(task: Task, recipe: Recipe, progress: bool | None) -> list[Connections]:
    """The trained blocks, in order. Unless `best_effort`, they end with the first that fails."""
    # Gathering a neuron's own inputs costs about six times as much for each weight.
    candidates = max(4 * recipe.fan_in, _LEAST_CANDIDATES)
    width, rows = None, _dense_rows(task)
    if task.size > 6 * candidates:
        width = candidates
        rows = max(1, _CANDIDATE_BLOCK // max(width * len(task.states), task.size // 2))
    groups = torch.arange(task.size, device=task.states.device).split(rows)
    mine, blocks, failed = shard(len(groups)), [], False
    with progress_bar(len(mine) * recipe.epochs, "store", "epoch", progress) as bar, alone():
        for number in mine:
            folder = recipe.run_folder if number == 0 else None
            block, failing = _train(task, groups[number], width, recipe, [Advance(bar)], folder)
            if width is not None and 0 < failing.sum() <= max(8, rows // 8):
                block, failing = _retrain(task, groups[number], recipe, block, failing)
            blocks.append(block.to("cpu"))
            if failed := bool(failing.any()) and not recipe.best_effort:
                break
    done = []
    for their_blocks, they_failed in gather((blocks, failed)):
        done += their_blocks
        if they_failed:
            break
    return done


def _dense_rows(task: Task) -> int:
    return max(16, _DENSE_BLOCK // max(task.size, len(task.states)))


def _retrain(
    task: Task, neurons: Tensor, recipe: Recipe, block: Connections, failing: Tensor
) -> tuple[Connections, Tensor]:
    """Give the neurons that their candidates failed the choice of every input."""
    again = [
        _train(task, some, None, recipe, [], None)
        for some in neurons[failing].split(_dense_rows(task))
    ]
    places = torch.arange(len(neurons), device=neurons.device)
    places[failing] = len(neurons) + places[: int(failing.sum())].clone()
    joined = Connections.join([block, *(part for part, _ in again)])
    return joined.of_neurons(places), torch.cat([still for _, still in again])


def _train(
    task: Task,
    neurons: Tensor,
    width: int | None,
    recipe: Recipe,
    callbacks: list[Callback],
    folder: Path | None,
) -> tuple[Connections, Tensor]:
    """One block's connections, and which of its neurons still lose a pattern."""
    block = Block(task, neurons, width, seeded(recipe.seed, "block", int(neurons[0])))
    layer, rule = block.layer(), MarginRule(task.noise, recipe.epochs * _STEPS_AN_EPOCH)
    if recipe.fan_in < task.size - 1:
        callbacks.append(GradualPruning(recipe.fan_in, rule.steps * 2 // 3))
    if folder is not None:
        settings = {
            "fan_in": recipe.fan_in,
            "noise": task.noise,
            "bits": recipe.bits,
            "seed": recipe.seed,
        }
        callbacks += [RecallCurves(flips=()), MemoryPictures(), LogSettings(settings)]
    module = MemoryModule(layer, copy.deepcopy(task.threshold), rule)
    fit(
        module,
        block.data(_STEPS_AN_EPOCH),
        recipe.epochs,
        callbacks,
        device=neurons.device,
        run_folder=folder,
    )

    assert layer.bias is not None
    layer.to(neurons.device)
    weight, mask = (each.detach().view(len(neurons), -1) for each in (layer.weight, layer.mask))
    bias, scale = layer.bias.detach().flatten(), torch.ones(len(neurons), device=neurons.device)
    repair(block, weight, mask, bias)
    if recipe.bits is not None:
        weight, scale, bias = to_bits(block, weight, bias, recipe.bits, recipe.fan_in)
        mask = weight != 0
    failing = block.failing(weight * scale.unsqueeze(1), bias)
    weight = weight if recipe.bits is None else weight.to(torch.int8)
    return Connections.from_rows(weight, mask, bias, scale, block.columns), failing
