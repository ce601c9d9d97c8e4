"""`MemoryLayer` and `MemoryPooling` beside the plain ways to train, write and pool."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Adam, SparseAdam

import hamtorch as ham
from experiments.common import best_times, command_line, report, timed
from experiments.data import fashion_set, idx_set
from hamtorch.support.files import new_run_folder

Split = tuple[Tensor, Tensor]
_SLOTS, _CLASSES, _BATCH, _EPOCHS, _RATE = 1000, 10, 128, 3, 1e-2
# The slots, their size and the batch of each timed step.
_SHAPES = (16_384, 128, 256), (65_536, 128, 256), (4096, 256, 2048), (256, 64, 32)


class SoftmaxMemory(nn.Module):
    """The plain memory: every query reads every slot."""

    def __init__(self, in_features: int, out_features: int, slots: int) -> None:
        super().__init__()
        self.keys = nn.Parameter(torch.randn(slots, in_features) / in_features**0.5)
        self.values = nn.Parameter(torch.randn(slots, out_features))

    def forward(self, input: Tensor) -> Tensor:
        return (input @ self.keys.T).softmax(-1) @ self.values


def spread(values: Sequence[float]) -> str:
    return f"{mean(values):.2f} ({min(values):.2f}-{max(values):.2f})"


@torch.no_grad()
def accuracy(model: Callable[[Tensor], Tensor], test: Split) -> float:
    return 100 * float((model(test[0]).argmax(1) == test[1]).double().mean())


@torch.no_grad()
def used_share(layer: ham.MemoryLayer, inputs: Tensor) -> float:
    """The percentage of slots that get over a tenth of a fair share of the reads."""
    weights, slots = layer.address(inputs)
    shares = slots.flatten().bincount(weights.flatten(), layer.slots)
    return 100 * float((shares > 0.1 * shares.mean()).double().mean())


def nearest_example(keys: Tensor, values: Tensor, inputs: Tensor) -> Tensor:
    return values[(inputs @ functional.normalize(keys).T).argmax(1)]


def fit(model: nn.Module, train: Split, *, is_rewired: bool, is_default: bool) -> None:
    """Adam at its default rate, or from `_RATE` down a cosine."""
    inputs, labels = train
    steps = _EPOCHS * math.ceil(len(inputs) / _BATCH)
    optimizer = Adam(model.parameters(), 1e-3 if is_default else _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rewirer = ham.Rewirer(model, optimizer, steps) if is_rewired else None
    epochs = (torch.randperm(len(inputs)).split(_BATCH) for _ in range(_EPOCHS))
    for rows in itertools.chain.from_iterable(epochs):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        if not is_default:
            schedule.step()
        if rewirer is not None:
            rewirer.step()


def training_rows(train: Split, test: Split, seeds: range) -> Iterator[list[str]]:
    def examples(seed: int) -> tuple[Tensor, Tensor]:
        torch.manual_seed(seed)
        rows = torch.randperm(len(train[0]))[:_SLOTS]
        return train[0][rows], functional.one_hot(train[1][rows], _CLASSES)

    def random(keys: Tensor, values: Tensor, **options: float) -> nn.Module:
        return ham.MemoryLayer(keys.shape[1], _CLASSES, _SLOTS, **options)

    lookups = [accuracy(partial(nearest_example, *examples(seed)), test) for seed in seeds]
    yield ["the nearest of the examples", spread(lookups), "", ""]
    pruned = partial(ham.MemoryLayer.from_patterns, fan_in=78)
    ways: dict[str, Callable] = {
        "from examples": ham.MemoryLayer.from_patterns,
        "from examples, fan-in 78, rewired": pruned,
        "from examples, fan-in 78": pruned,
        "random start": random,
        "random start, min_usage=0": partial(random, min_usage=0),
    }
    for way, build in ways.items():
        figures = []
        for is_default in (False, True):
            layers = []
            for seed in seeds:
                layers.append(build(*examples(seed)))
                fit(layers[-1], train, is_rewired=way.endswith("rewired"), is_default=is_default)
            figures.append(spread([accuracy(layer, test) for layer in layers]))
        yield [way, *figures, f"{mean(used_share(layer, test[0]) for layer in layers):.0f}"]


def split_rows(train: Split, test: Split, seeds: range) -> Iterator[list[str]]:
    """Five tasks of two classes, in turn. Each example is seen once."""
    inputs, labels = train

    def batches() -> Iterator[Split]:
        for task in range(_CLASSES // 2):
            rows = (labels // 2 == task).nonzero()[:, 0]
            for batch in rows[torch.randperm(len(rows))].split(_BATCH):
                yield inputs[batch], labels[batch]

    def written() -> nn.Module:
        layer = ham.MemoryLayer(inputs.shape[1], _CLASSES, _SLOTS)
        for keys, classes in batches():
            layer.write(keys, functional.one_hot(classes, _CLASSES))
        return layer

    def fine_tuned() -> nn.Module:
        model = nn.Sequential(
            nn.Linear(inputs.shape[1], _SLOTS), nn.ReLU(), nn.Linear(_SLOTS, _CLASSES)
        )
        optimizer = Adam(model.parameters())
        for rows, classes in batches():
            optimizer.zero_grad()
            functional.cross_entropy(model(rows), classes).backward()
            optimizer.step()
        return model

    for way, learn in {"write": written, "a fine-tuned MLP": fine_tuned}.items():
        runs = []
        for seed in seeds:
            torch.manual_seed(seed)
            runs.append(timed(learn))
        seconds = mean(seconds for _, seconds in runs)
        yield [way, spread([accuracy(model, test) for model, _ in runs]), f"{seconds:.1f}"]


def step_of(model: nn.Module, inputs: Tensor, *optimizers: torch.optim.Optimizer) -> Callable:
    def step() -> None:
        model.zero_grad()
        model(inputs).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    return step


def adam_steps(slots: int, size: int, batch: int) -> dict[str, Callable]:
    inputs, plain = torch.randn(batch, size), SoftmaxMemory(size, size, slots)
    steps = {
        "plain": step_of(plain, inputs, Adam(plain.parameters())),
        "plain, fused Adam": step_of(plain, inputs, Adam(plain.parameters(), fused=True)),
    }
    for keys, fan_in in (("fan-in 16", 16), ("dense keys", None)):
        dense, lazy, sparse = (
            ham.MemoryLayer(size, size, slots, fan_in=fan_in, sparse=is_sparse)
            for is_sparse in (False, True, True)
        )
        tables = sparse.sparse_parameters()
        others = [parameter for parameter in sparse.parameters() if parameter not in set(tables)]
        steps |= {
            f"{keys}, Adam": step_of(dense, inputs, Adam(dense.parameters())),
            f"{keys}, sparse, LazyAdam": step_of(lazy, inputs, ham.LazyAdam(lazy.parameters())),
            f"{keys}, sparse, SparseAdam": step_of(
                sparse, inputs, SparseAdam(tables), Adam(others)
            ),
        }
    return steps


def speed_rows(seeds: range) -> Iterator[list[str]]:
    """The plain memory's milliseconds, and how many times as fast the others are."""
    columns = []
    for shape in _SHAPES:
        runs = []
        for seed in seeds:
            torch.manual_seed(seed)
            runs.append(best_times(adam_steps(*shape), rounds=2, repeats=4))
        seconds = {name: mean(run[name] for run in runs) for name in runs[0]}
        ratios = {name: f"{seconds['plain'] / taken:.1f}" for name, taken in seconds.items()}
        columns.append(ratios | {"plain": f"{1000 * seconds['plain']:.1f} ms"})
    for name in columns[0]:
        yield [name, *(column[name] for column in columns)]


class MeanPooling(nn.Module):
    def forward(self, items: Tensor, mask: Tensor) -> Tensor:
        return items.where(mask.unsqueeze(-1), 0).sum(1) / mask.sum(1, keepdim=True)


class AttentionPooling(nn.Module):
    """That of Ilse, Tomczak and Welling: a small network scores each item."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1))

    def forward(self, items: Tensor, mask: Tensor) -> Tensor:
        scores = self.score(items).where(mask.unsqueeze(-1), -math.inf)
        return (scores.softmax(1) * items).sum(1)


class BagClassifier(nn.Module):
    def __init__(self, in_features: int, pooling: Callable[[int], nn.Module], size: int = 64):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(in_features, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU()
        )
        self.head = nn.Linear(size, 1)
        self.pooling = pooling(size)

    def forward(self, bags: Sequence[Tensor]) -> Tensor:
        sizes = torch.tensor([len(bag) for bag in bags])
        encoded = self.encoder(torch.cat(list(bags))).split(sizes.tolist())
        items = nn.utils.rnn.pad_sequence(encoded, batch_first=True)
        return self.head(self.pooling(items, torch.arange(items.shape[1]) < sizes[:, None]))[:, 0]


def read_bags(path: Path) -> tuple[list[Tensor], Tensor]:
    """The bags and labels of a table whose rows are a label, a bag's number and an item."""
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.float32))
    bags = [table[table[:, 1] == number] for number in table[:, 1].unique()]
    return [bag[:, 2:] for bag in bags], torch.stack([bag[:, 0].max() for bag in bags])


def fold_aucs(bags: list[Tensor], labels: Tensor, pooling: Callable, seed: int) -> Iterator[float]:
    folds = StratifiedKFold(10, shuffle=True, random_state=seed).split(bags, labels)
    for train, test in folds:
        torch.manual_seed(seed)
        deviation, centre = torch.std_mean(torch.cat([bags[index] for index in train]), 0)
        standard = [(bag - centre) / deviation.where(deviation > 0, 1) for bag in bags]
        model = BagClassifier(len(centre), pooling)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        generator = np.random.default_rng(seed)
        for _epoch in range(30):
            for batch in np.array_split(generator.permutation(train), len(train) // 16):
                optimizer.zero_grad()
                logits = model([standard[index] for index in batch])
                functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
                optimizer.step()
        logits = model([standard[index] for index in test]).detach()
        yield 100 * roc_auc_score(labels[test], logits)


def pooling_rows(folder: Path, seeds: range) -> Iterator[list[str]]:
    for name in ("elephant", "musk1", "musk2"):
        bags, labels = read_bags(folder / f"{name}.csv")
        row = [name]
        for pooling in (ham.MemoryPooling, AttentionPooling, lambda size: MeanPooling()):
            runs = [list(fold_aucs(bags, labels, pooling, seed)) for seed in seeds]
            error = mean(stdev(run) / len(run) ** 0.5 for run in runs)
            row.append(f"{mean(map(mean, runs)):.1f} ± {error:.1f}")
        yield row


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("case", choices=["train", "split", "speed", "bags"])
    parser.add_argument("--mnist", type=Path, help="MNIST's four .gz files; Fashion by default")
    parser.add_argument("--bags", type=Path, help="holds elephant.csv, musk1.csv and musk2.csv")
    args = parser.parse_args()
    if args.case == "bags" and args.bags is None:
        parser.error("this case needs --bags")
    path = new_run_folder(args.logdir, f"learned-{args.case}") / "results.md"
    seeds = range(1 if args.quick else 3)
    if args.case == "speed":
        header = ["Step", *("{:,} of {}, batch {:,}".format(*shape) for shape in _SHAPES)]
        report(path, header, speed_rows(seeds))
    elif args.case == "bags":
        header = ["AUC, %", "MemoryPooling", "Attention pooling", "Mean pooling"]
        report(path, header, pooling_rows(args.bags, seeds))
    else:
        read = partial(idx_set, args.mnist) if args.mnist else fashion_set
        train, test = (
            (images.flatten(1) / 255, labels) for images, labels in map(read, ("train", "t10k"))
        )
        if args.case == "train":
            header = ["Memory", "Accuracy, %", "Under default Adam", "Slots then used, %"]
            report(path, header, training_rows(train, test, seeds))
        else:
            report(path, ["Model", "Accuracy, %", "Seconds"], split_rows(train, test, seeds))


if __name__ == "__main__":
    main()
