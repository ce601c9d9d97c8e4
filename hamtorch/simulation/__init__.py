"""Monte Carlo recall of untrained memories, many networks at a time."""

from hamtorch.simulation.run import Simulation, simulate, sweep

__all__ = ["Simulation", "simulate", "sweep"]
