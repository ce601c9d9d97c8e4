"""A Fashion-MNIST MLP pruned to 5%, beside dense `nn.Linear` and `torch.nn.utils.prune`."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments.common import best_times, report, start
from experiments.data import fashion_set
from experiments.small_digits import summary

Split = tuple[Tensor, Tensor]

_WIDTH, _DENSITY, _BATCH = 512, 0.05, 128
_HIDDEN = (0, 2)
_COMPACT = "`compact(trainable=True)`"
_METHODS: dict[str, Callable[[nn.Linear], nn.Module]] = {
    "`nn.Linear`, dense": lambda linear: linear,
    "`torch.nn.utils.prune`": lambda linear: prune.l1_unstructured(linear, "weight", 1 - _DENSITY),
    "`HebbianLayer`": lambda linear: ham.HebbianLayer.from_linear(linear, density=_DENSITY),
    _COMPACT: lambda linear: _METHODS["`HebbianLayer`"](linear).compact(trainable=True),
}


def _split(part: str) -> Split:
    images, labels = fashion_set(part)
    return images.flatten(1) / 255, labels


def _converted(model: nn.Sequential, convert: Callable[[nn.Module], nn.Module]) -> nn.Sequential:
    """A copy of `model` with both hidden layers converted. The small output layer stays dense."""
    model = copy.deepcopy(model)
    for place in _HIDDEN:
        model[place] = convert(model[place])
    return model


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Split) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def _train(model: nn.Module, data: Split, epochs: int, seed: int) -> None:
    order, optimizer = torch.Generator().manual_seed(seed), torch.optim.Adam(model.parameters())
    batches = [
        rows
        for _ in range(epochs)
        for rows in torch.randperm(len(data[0]), generator=order).split(_BATCH)
    ]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for rows in batches:
        _step(model, optimizer, (data[0][rows], data[1][rows]))
        schedule.step()


@torch.no_grad()
def _accuracy(model: nn.Module, data: Split) -> float:
    return float((model(data[0]).argmax(1) == data[1]).double().mean())


def _kilobytes(model: nn.Module) -> str:
    torch.save(model.state_dict(), file := io.BytesIO())
    return f"{file.tell() / 1000:,.0f}"


def _milliseconds(models: dict[str, nn.Module], data: Split) -> list[dict[str, float]]:
    """For each model: a step of default and of fused Adam, then inference on a batch and a row."""
    batch = data[0][:_BATCH], data[1][:_BATCH]
    with torch.no_grad():
        inference = [
            best_times({name: partial(model, rows) for name, model in models.items()}, 10, 20)
            for rows in (batch[0], batch[0][:1])
        ]
    steps = []
    for fused in (False, True):
        adam = {name: torch.optim.Adam(models[name].parameters(), fused=fused) for name in _METHODS}
        calls = {name: partial(_step, models[name], adam[name], batch) for name in _METHODS}
        steps.append(best_times(calls, 5, 10))
    return [{name: 1000 * each for name, each in times.items()} for times in (*steps, *inference)]


def main() -> None:
    folder, quick = start("pruned-mlp", __doc__)
    training, test = _split("train"), _split("t10k")
    if quick:
        training = training[0][:5000], training[1][:5000]
    accuracies = defaultdict(list)
    for seed in range(1 if quick else 3):
        torch.manual_seed(seed)
        first, second = nn.Linear(784, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        dense = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(_WIDTH, 10))
        _train(dense, training, 1 if quick else 5, seed)
        models = {name: _converted(dense, convert) for name, convert in _METHODS.items()}
        for model in models.values():
            _train(model, training, 1 if quick else 5, seed)
        for bits in (8, 4):
            rounded = _converted(models[_COMPACT], lambda layer, bits=bits: layer.compact(bits))
            models[f"then `compact({bits})`"] = rounded
        for name, model in models.items():
            accuracies[name].append(_accuracy(model, test))

    times = _milliseconds(models, test)
    rows = [
        [
            name,
            summary(accuracies[name]),
            *(f"{each[name]:.3f}" if name in each else "-" for each in times),
            _kilobytes(model),
        ]
        for name, model in models.items()
    ]
    header = ["Hidden layers", "Test accuracy", "Adam step, ms", "Fused Adam step, ms"]
    report(folder / "results.md", [*header, "Batch, ms", "One row, ms", "State dict, kB"], rows)


if __name__ == "__main__":
    main()
