"""Every way to recall, beside the plain NumPy or torch that a user would write instead."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

import hamtorch as ham
from experiments import data
from hamtorch.support.seeds import seeded


class Race(NamedTuple):
    """One public call, and what it is timed beside."""

    call: str
    ours: Callable[[], object]
    beside: str
    theirs: Callable[[], object]


class Plain:
    """A memory's matrix in float32, run the obvious way."""

    def __init__(self, memory: ham.AssociativeMemory) -> None:
        listed = memory.layer.connection_list()
        self.weight = listed.dense(memory.size)[0].float().numpy()
        self.bias = listed.bias.float().numpy()
        self.levels = memory.threshold.levels.float().numpy()
        self.edges = memory.threshold.thresholds.float().numpy()

    def fire(self, field: np.ndarray) -> np.ndarray:
        if len(self.edges) == 1:
            return np.where(field > self.edges[0], self.levels[1], self.levels[0])
        return self.levels[np.searchsorted(self.edges, field)]

    def iterated(self, state: np.ndarray) -> np.ndarray:
        for _ in range(50):
            following = self.fire(state @ self.weight.T + self.bias)
            if np.array_equal(following, state):
                break
            state = following
        return state

    def neuron_by_neuron(self, probe: np.ndarray, sweeps: int = 50, heat: float = 0) -> np.ndarray:
        state, (low, high), edge = probe.copy(), self.levels, self.edges[0]
        for _ in range(sweeps):
            before = state.copy()
            bias = self.bias + np.random.logistic(0, heat, len(state)) if heat else self.bias
            for neuron, weights in enumerate(self.weight):
                state[neuron] = high if weights @ state + bias[neuron] > edge else low
            if not heat and np.array_equal(before, state):
                break
        return state


def memory_races(name: str, dense: ham.AssociativeMemory, flips: int) -> Iterator[Race]:
    patterns, size = dense.pattern_rows().float(), dense.size
    clean = patterns[torch.arange(1000) % len(patterns)]
    probes = ham.corrupt(clean, flips, dense.levels.values, generator=seeded(0, name))
    masks = {"half": torch.arange(size) < size // 2, "a random half": torch.rand(1000, size) < 0.5}
    for kind, memory in (("compact", dense.compact(8)), ("dense", dense)):
        yield from _kind_races(f"{name}, {kind}", memory, probes, clean, masks)


def _kind_races(
    name: str, memory: ham.AssociativeMemory, probes: torch.Tensor, clean: torch.Tensor, masks: dict
) -> Iterator[Race]:
    plain, one, recall = Plain(memory), probes[0], memory.recall
    rows, row = probes.numpy(), one.numpy()

    def batch() -> object:
        return recall(probes)

    yield Race(f"{name}: one probe", lambda: recall(one), "NumPy", lambda: plain.iterated(row))
    yield Race(f"{name}: 1,000 probes", batch, "NumPy", lambda: plain.iterated(rows))
    if len(plain.edges) == 1:
        yield Race(
            f"{name}: one probe, asynchronous",
            lambda: recall(one, asynchronous=True),
            "NumPy",
            lambda: plain.neuron_by_neuron(row),
        )
        yield Race(
            f"{name}: one probe, 10 sweeps at a temperature",
            lambda: recall(one, 10, asynchronous=True, temperature=0.1),
            "NumPy",
            lambda: plain.neuron_by_neuron(row, 10, 0.05 * memory.size),
        )
    own = "its own plain recall"
    yield Race(
        f"{name}: 1,000, asynchronous", lambda: recall(probes, asynchronous=True), own, batch
    )
    for part, known in masks.items():
        yield Race(
            f"{name}: 1,000, {part} known",
            lambda known=known: recall(clean, known=known),
            own,
            batch,
        )


def step_races(size: int = 4096) -> Iterator[Race]:
    """One step of a large memory, as a whole public call."""
    patterns = data.random(21, 0, size)
    for fan_in, bits, count, dtype in (
        (205, 1, 256, torch.int8),
        (205, 8, 256, torch.float32),
        (41, 8, 256, torch.float32),
        (205, 8, 1, torch.float32),
    ):
        layer = ham.CompactLayer.from_patterns(patterns, fan_in=fan_in).compact(bits)
        memory, floats = ham.AssociativeMemory(layer), data.random(count, 1, size)
        weight, probes = (
            layer.dense().weight.detach().sign() if bits == 1 else layer.dense().weight.detach(),
            floats.to(dtype),
        )

        def dense(floats: torch.Tensor = floats, weight: torch.Tensor = weight) -> torch.Tensor:
            return torch.where(floats @ weight.T > 0, 1.0, -1.0)

        assert torch.equal(memory(probes), dense())
        call = f"One step of {size:,} neurons, fan-in {fan_in}, {bits}-bit: {count} as {str(dtype)[6:]}"
        yield Race(
            call, lambda memory=memory, probes=probes: memory(probes), "dense float32", dense
        )


def races(quick: bool) -> Iterator[Race]:
    yield from memory_races("50 digits", ham.store(data.digits(50, 0), 39, 0.1), 78)
    yield from step_races()
