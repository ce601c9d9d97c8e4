"""The thesis's chapter IV: Tables 4.1 to 4.3, Fig. 4.2, and its closing question."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import hamtorch as ham
from experiments.common import markdown_table
from experiments.papers.claims import Claim, keep, near, sampled
from hamtorch import information, theory
from hamtorch.plots.figures import new_figure
from hamtorch.support.intervals import Share, share_across
from hamtorch.support.seeds import seeded


def run(folder: Path, quick: bool) -> Iterator[Claim]:
    networks = 500 if quick else 5000
    first = _channels(50, 5, 1, networks)
    _write_channel(folder, "4.1", first.mean(0))
    yield near("Eq. 4.15", "C at (50, 5)", 3.5, theory.signal_to_noise(50, 5), 0.001)
    yield sampled("Table 4.1", "Pc at (50, 5)", 0.993, 5000, _recall(first))
    q = float(first[..., :-1].sum(-1).mean()) - _recall(first).mean
    yield Claim("Table 4.1", "A probe recalls another pattern", "0", f"{q:.2%}", q < 0.0005)
    yield from _information_against_c(folder, networks // 5)
    yield from _one_flip(folder, networks)

    second = _channels(20, 12, 2, networks)
    _write_channel(folder, "4.3", second.mean(0))
    ratio = theory.signal_to_noise(20, 12, order=2)
    yield near("Eq. 4.26", "Second-order C at (20, 12)", 3.54, ratio, 0.01)
    yield sampled("Table 4.3", "Second-order Pc at (20, 12)", 0.996, 5000, _recall(second))

    carried = information.transfer(first.mean(0), [0.5, 0.25, 0.125, 0.0625, 0.0625])
    statement = "I(X;Y) = Pc H(X) for unequal inputs too, in bits"
    yield near("Eq. 4.36", statement, carried.thesis_information, carried.mutual_information, 0.01)
    _survival(folder, networks // 25)


def _memories(size: int, count: int, order: int, networks: int) -> Iterator[ham.AssociativeMemory]:
    layer = (ham.HebbianLayer, ham.QuadraticLayer)[order - 1]
    for patterns in ham.random_patterns(count, size, networks=networks, generator=seeded(0, size)):
        yield ham.AssociativeMemory(layer.from_patterns(patterns), patterns=patterns)


def _channels(size: int, count: int, order: int, networks: int) -> Tensor:
    memories = _memories(size, count, order, networks)
    return torch.stack([information.channel_matrix(memory) for memory in memories])


def _recall(channels: Tensor) -> Share:
    return share_across(channels.diagonal(dim1=1, dim2=2).mean(-1).numpy())


def _write_channel(folder: Path, table: str, matrix: Tensor, sent: list[str] | None = None) -> None:
    names = [f"V{place}" for place in range(1, matrix.shape[1])]
    rows = [
        [name, *(f"{share:.4f}" for share in row)]
        for name, row in zip(sent or names, matrix, strict=True)
    ]
    text = markdown_table(["sent", *names, "other"], rows)
    (folder / f"thesis-table-{table}.md").write_text(text, encoding="utf-8")


def _information_against_c(folder: Path, networks: int) -> Iterator[Claim]:
    sizes, entropy = range(30, 61, 5), math.log2(5)
    ratios = [theory.signal_to_noise(size, 5) for size in sizes]
    lines = {
        "H(X)": [entropy] * len(sizes),
        "thesis's theory": [
            entropy * theory.recall_probability(size, 5, method="thesis") for size in sizes
        ],
        "refined theory": [entropy * theory.recall_probability(size, 5) for size in sizes],
        "simulated": [
            information.transfer(_channels(size, 5, 1, networks).mean(0)).mutual_information
            for size in sizes
        ],
    }
    figure, (panel,) = new_figure(title="Fig. 4.2: 5 patterns in 30 to 60 neurons")
    for label, line in lines.items():
        panel.plot(ratios, line, "o-", ms=3, label=label)
    panel.set(xlabel="C", ylabel="I(X;Y), bits")
    panel.legend()
    keep(folder, "thesis-4.2", figure, {"C": ratios, **lines})
    place = sizes.index(40)
    statement = "Theory gives I(X;Y) at (40, 5), in bits, to 2%"
    predicted, found = lines["thesis's theory"][place], lines["simulated"][place]
    yield near("Fig. 4.2", statement, predicted, found, 0.02)


@torch.no_grad()
def _one_flip(folder: Path, networks: int) -> Iterator[Claim]:
    outputs = torch.stack(
        [
            information.classify(
                memory(memory.patterns[:, None] * (1 - 2 * torch.eye(30))), memory.patterns
            )
            for memory in _memories(30, 4, 1, networks)
        ]
    )
    counts = torch.nn.functional.one_hot(outputs, 5).double()
    sent = [f"V{pattern}, bit {bit} flipped" for pattern in range(1, 5) for bit in range(1, 31)]
    _write_channel(folder, "4.2", counts.mean(0).flatten(0, 1), sent)
    yield sampled("Table 4.2", "Pc at (30, 4), one flip", 0.964, 10_000, _recall(counts.mean(2)))


def _survival(folder: Path, networks: int) -> None:
    """The mean Pc H(X) as each magnitude goes, and the bits for each connection."""
    found: dict[float, list[tuple[float, float, float]]] = {}
    for memory in _memories(150, 10, 1, networks):
        for row in information.survival(memory):
            recall = row.information.recall, row.without.recall
            found.setdefault(row.min_weight, []).append((row.connections, *recall))
    cutoffs = [cutoff for cutoff, rows in found.items() if len(rows) == networks]
    connections, *shares = np.array([np.mean(found[cutoff], 0) for cutoff in cutoffs]).T
    kept, without = (share * math.log2(10) for share in shares)
    figure, (left, right) = new_figure(1, 2, "Where the bits are: 10 patterns in 150 neurons")
    left.plot(cutoffs, kept, "o-", label="all smaller magnitudes removed")
    left.plot(cutoffs, without, "s--", label="only this magnitude removed")
    left.set(xlabel="weight magnitude", ylabel="Pc H(X), bits")
    left.legend()
    right.bar(cutoffs, 1000 * kept / connections)
    right.set(xlabel="smallest magnitude kept", ylabel="bits for 1,000 connections")
    numbers = {"connections": connections, "bits": kept, "bits without": without}
    lists = {name: row.tolist() for name, row in numbers.items()}
    keep(folder, "bits-by-magnitude", figure, {"magnitude": cutoffs, **lists})
