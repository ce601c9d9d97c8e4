"""Predicts and sizes Hebbian memories of random ±1 patterns, without building them."""

from hamtorch.theory.planning import Plan, design
from hamtorch.theory.prediction import connections, neuron_error, recall_probability
from hamtorch.theory.thesis import largest_weight, signal_to_noise, weight_signal
from hamtorch.theory.weights import weight_distribution

__all__ = [
    "Plan",
    "connections",
    "design",
    "largest_weight",
    "neuron_error",
    "recall_probability",
    "signal_to_noise",
    "weight_distribution",
    "weight_signal",
]
