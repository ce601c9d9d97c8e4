"""Sparse models trained from scratch, beside dense ones and `torch.nn.utils.prune`."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.nn.utils import prune

import hamtorch as ham
from experiments.common import command_line, peak_gigabytes, report
from experiments.data import fashion_set, idx_set
from hamtorch.support.files import new_run_folder

Split = tuple[Tensor, Tensor]
_BATCH, _WEIGHT_DECAY, _LABEL_SMOOTHING = 128, 0.2, 0.05
_HEADER = ["Model", "Weights", "Rate", "Accuracy, %", "Range", "Seconds", "Of the dense time"]


@dataclass(frozen=True)
class Case:
    """A model and its data. Each way of training tries its `rates`, and keeps the best."""

    model: Callable[[], nn.Module]
    data: Callable[[int], tuple[Split, Split]]
    epochs: int
    budgets: Sequence[int]
    dense_rates: Sequence[float]
    sparse_rates: Sequence[float]
    # A sparse model starts with this many times its budget.
    head_start: int = 1
    seeds: int = 3
    tuning_seeds: int = 3


class Result(NamedTuple):
    accuracy: float
    seconds: float
    weights: int


def mlp(*sizes: int) -> nn.Sequential:
    layers = ((nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes))
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def cnn() -> nn.Sequential:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 64, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(64, 128, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), *mlp(128 * 7 * 7, 128, 10)),
    )


def lean_cnn() -> nn.Sequential:
    """A fifth of the weights of `cnn`, as it has no hidden linear layer."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 64, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(64, 128, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128 * 7 * 7, 10)),
    )


def images(read: Callable[[str], Split]) -> Callable[[int], tuple[Split, Split]]:
    (train, train_labels), (test, test_labels) = read("train"), read("t10k")
    deviation, centre = torch.std_mean(train.float())
    train, test = ((part.flatten(1) - centre) / deviation for part in (train, test))
    return lambda seed: ((train, train_labels), (test, test_labels))


def tumours(seed: int) -> tuple[Split, Split]:
    """The Wisconsin breast cancer table (Wolberg, Street and Mangasarian); a third is for tests."""
    rows, labels = map(torch.from_numpy, load_breast_cancer(return_X_y=True))
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    test, train = order.tensor_split([len(rows) // 3])
    rows = ((rows - rows[train].mean(0)) / rows[train].std(0)).float()
    return (rows[train], labels[train]), (rows[test], labels[test])


def train(case: Case, way: str, budget: int, rate: float, seed: int) -> Result:
    """One run, whose time includes the wiring and the rewiring."""
    (inputs, labels), (test_inputs, test_labels) = case.data(seed)
    torch.manual_seed(seed)
    model, steps = case.model(), case.epochs * math.ceil(len(inputs) / _BATCH)
    weights = [(layer, "weight") for layer in model if hasattr(layer, "weight")]
    began = time.perf_counter()
    is_rewired = way.endswith("rewired")
    if "wiring" in way:
        connections = budget * (case.head_start if is_rewired else 1)
        data = inputs if way.startswith("Hebbian") else None
        ham.sparsify(model, connections=connections, data=data, fresh=True)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rewirer = ham.Rewirer(model, optimizer, steps, connections=budget) if is_rewired else None
    epochs = (torch.randperm(len(inputs)).split(_BATCH) for _ in range(case.epochs))
    for step, rows in enumerate(itertools.chain.from_iterable(epochs)):
        if way == "torch's prune" and step == steps // 2:
            amount = sum(layer.weight.numel() for layer, _ in weights) - budget
            prune.global_unstructured(weights, prune.L1Unstructured, amount=amount)
        optimizer.zero_grad()
        outputs = model(inputs.index_select(0, rows))
        nn.functional.cross_entropy(
            outputs, labels[rows], label_smoothing=_LABEL_SMOOTHING
        ).backward()
        optimizer.step()
        schedule.step()
        if rewirer is not None:
            rewirer.step()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in test_inputs.split(500)])
    is_pruned = way == "torch's prune"
    kept = sum(int(layer.weight_mask.sum()) for layer, _ in weights) if is_pruned else None
    accuracy = 100 * float((guesses == test_labels).double().mean())
    return Result(accuracy, seconds, kept or ham.summary(model).connections)


def rows_of(case: Case, ways: Sequence[str]) -> Iterator[list[object]]:
    def best(way: str, budget: int, rates: Sequence[float]) -> tuple[float, list[Result]]:
        run = cache(partial(train, case, way, budget))
        seeds = range(case.tuning_seeds)
        means = {rate: mean(run(rate, seed).accuracy for seed in seeds) for rate in rates}
        print(way, budget or "", {rate: round(means[rate], 2) for rate in rates}, flush=True)
        rate = max(rates, key=means.__getitem__)
        return rate, [run(rate, seed) for seed in range(case.seeds)]

    def row(way: str, rate: float, runs: list[Result]) -> list[object]:
        accuracies, seconds = [run.accuracy for run in runs], mean(run.seconds for run in runs)
        share = seconds / mean(run.seconds for run in dense_runs)
        spread = f"{min(accuracies):.2f}-{max(accuracies):.2f}"
        figures = f"{mean(accuracies):.2f}", spread, f"{seconds:.1f}", f"{share:.2f}"
        return [way, f"{runs[0].weights:,}", f"{rate:g}", *figures]

    # This loads or compiles the kernels.
    first_rows = [(inputs[:3000], labels[:3000]) for inputs, labels in case.data(0)]
    warm_up = replace(case, epochs=1, data=lambda seed: first_rows)
    train(warm_up, "Hebbian wiring, rewired", case.budgets[0], 1e-3, 0)
    dense_rate, dense_runs = best("dense", 0, case.dense_rates)
    yield row("dense", dense_rate, dense_runs)
    for budget in case.budgets:
        yield row("torch's prune", *best("torch's prune", budget, [dense_rate]))
        rate, runs = best("Hebbian wiring, rewired", budget, case.sparse_rates)
        yield row("Hebbian wiring, rewired", rate, runs)
        for way in ways:
            yield row(way, *best(way, budget, [rate]))


def wide_rows(steps: int = 40) -> list[list[str]]:
    """Three layers that would take 30 GB if they were dense, with five rounds of rewiring."""
    layers = (ham.CompactLayer(50_000, 50_000, fan_in=32, trainable=True) for _ in range(3))
    model = nn.Sequential(*itertools.chain(*((layer, nn.ReLU()) for layer in layers)))[:-1]
    optimizer, inputs = torch.optim.Adam(model.parameters(), 3e-3), torch.randn(64, 50_000)
    rewirer, losses = ham.Rewirer(model, optimizer, steps, every=5), []
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        rewirer.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - began
    return [[f"{losses[0]:.2f} to {losses[-1]:.2f}", f"{seconds:.0f}", f"{peak_gigabytes():.2f}"]]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("case", choices=["fashion", "mnist", "cnn", "lean-cnn", "table", "wide"])
    parser.add_argument("--mnist", type=Path, help="the folder of MNIST's four .gz files")
    args = parser.parse_args()
    if args.case == "mnist" and args.mnist is None:
        parser.error("this case needs --mnist")
    path = new_run_folder(args.logdir, f"sparse-{args.case}") / "results.md"
    ways = ["Hebbian wiring", "random wiring, rewired", "random wiring"]
    if args.case == "wide":
        report(path, ["Loss", "Seconds", "Peak memory, GB"], wide_rows())
        return
    if args.case == "fashion":
        model = partial(mlp, 784, 512, 512, 10)
        case = Case(
            model, images(fashion_set), 10, [38_400], [5e-4, 1e-3, 2e-3], [1.5e-3, 2e-3, 3e-3]
        )
    elif args.case == "mnist":
        model, data = partial(mlp, 784, 300, 100, 10), images(partial(idx_set, args.mnist))
        case, ways = Case(model, data, 25, [13_310, 5324, 2662], [1e-3, 2e-3], [4e-3, 8e-3], 4), []
    elif args.case == "table":
        case = Case(partial(mlp, 30, 256, 256, 2), tumours, 40, [3686], [1e-3, 4e-3], [2e-3, 8e-3])
    else:
        model, budget = (cnn, 87_942) if args.case == "cnn" else (lean_cnn, 17_491)
        rates = [2e-3, 4e-3], [3e-3, 6e-3]
        case, ways = Case(model, images(fashion_set), 3, [budget], *rates, tuning_seeds=1), []
    if args.quick:
        case = replace(case, seeds=1, tuning_seeds=1)
    report(path, _HEADER, rows_of(case, ways))


if __name__ == "__main__":
    main()
