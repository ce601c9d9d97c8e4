"""The stages that train a memory without hidden neurons, for `store` and `compare`."""

from hamtorch.storing.job import Job, Stage
from hamtorch.storing.stages.by_neuron import ByNeuron
from hamtorch.storing.stages.margin import MarginTraining
from hamtorch.storing.stages.network import NetworkTraining
from hamtorch.storing.stages.network_repair import NetworkRepair
from hamtorch.storing.stages.neuron_repair import NeuronRepair
from hamtorch.storing.stages.rounding import Rounding
from hamtorch.storing.task import Task

__all__ = [
    "ByNeuron",
    "Job",
    "MarginTraining",
    "NetworkRepair",
    "NetworkTraining",
    "NeuronRepair",
    "Rounding",
    "Stage",
    "Task",
]
