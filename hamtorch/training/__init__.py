"""Training with Lightning: one module, one data module, the rules and their callbacks."""

from hamtorch.training.checkpoints import AtomicCheckpointIO
from hamtorch.training.curves import RecallCurves
from hamtorch.training.data import PatternData
from hamtorch.training.module import MemoryModule
from hamtorch.training.network.rewiring import Rewiring
from hamtorch.training.network.rule import RecallRule
from hamtorch.training.pictures import MemoryPictures
from hamtorch.training.pruning import GradualPruning
from hamtorch.training.rule import Batch, Rule
from hamtorch.training.rules import DeltaRule, MarginRule
from hamtorch.training.wiring_pictures import WiringPictures

__all__ = [
    "AtomicCheckpointIO",
    "Batch",
    "DeltaRule",
    "GradualPruning",
    "MarginRule",
    "MemoryModule",
    "MemoryPictures",
    "PatternData",
    "RecallCurves",
    "RecallRule",
    "Rewiring",
    "Rule",
    "WiringPictures",
]
