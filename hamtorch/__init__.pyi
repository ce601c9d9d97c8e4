from .maths.dynamics import Recall as Recall
from .maths.patterns import corrupt as corrupt
from .maths.patterns import random_patterns as random_patterns
from .nn.hebbian import HebbianLayer as HebbianLayer
from .nn.memory import AssociativeMemory as AssociativeMemory
from .nn.threshold import MultilevelThreshold as MultilevelThreshold
from .support.processes import distributed as distributed
