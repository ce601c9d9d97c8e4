"""Memories with one hidden neuron for each pattern."""
