"""One row of the benchmark, and the plain NumPy memory that most rows are set beside."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import hamtorch as ham


class Race(NamedTuple):
    """One public call, what it is timed beside, and why it may be the slower of the two."""

    call: str
    ours: Callable[[], object]
    beside: str
    theirs: Callable[[], object]
    reason: str = ""


class Plain:
    """A memory's matrix in float32, run the obvious way."""

    def __init__(self, memory: ham.AssociativeMemory) -> None:
        connections = memory.layer.connection_list()
        self.weight = connections.dense(memory.size)[0].float().numpy()
        self.bias = connections.bias.float().numpy()
        self.levels = memory.threshold.levels.float().numpy()
        self.thresholds = memory.threshold.thresholds.float().numpy()

    def activate(self, field: np.ndarray) -> np.ndarray:
        if len(self.thresholds) == 1:
            return np.where(field > self.thresholds[0], self.levels[1], self.levels[0])
        return self.levels[np.searchsorted(self.thresholds, field)]

    def iterated(self, state: np.ndarray) -> np.ndarray:
        for _ in range(50):
            following = self.activate(state @ self.weight.T + self.bias)
            if np.array_equal(following, state):
                break
            state = following
        return state

    def neuron_by_neuron(self, probe: np.ndarray, sweeps: int = 50, noise: float = 0) -> np.ndarray:
        state = probe.copy()
        low, high = self.levels
        threshold = self.thresholds[0]
        for _ in range(sweeps):
            before = state.copy()
            bias = self.bias + np.random.logistic(0, noise, len(state)) if noise else self.bias
            for neuron, weights in enumerate(self.weight):
                state[neuron] = high if weights @ state + bias[neuron] > threshold else low
            if not noise and np.array_equal(before, state):
                break
        return state
