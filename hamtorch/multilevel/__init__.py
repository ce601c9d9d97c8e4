"""Multilevel storage: Stowe & Kak's procedure, and methods that reach the true limit."""

from hamtorch.multilevel.capacity import StorageRate, storage_rate, sweep
from hamtorch.multilevel.retry import Limits
from hamtorch.multilevel.sets import bits_stored, distinct_patterns, even_thresholds
from hamtorch.multilevel.spreading import find_seeds, spread
from hamtorch.multilevel.storage import Storage, store
from hamtorch.patterns.levels import signed_levels

__all__ = [
    "Limits",
    "Storage",
    "StorageRate",
    "bits_stored",
    "distinct_patterns",
    "even_thresholds",
    "find_seeds",
    "signed_levels",
    "spread",
    "storage_rate",
    "store",
    "sweep",
]
