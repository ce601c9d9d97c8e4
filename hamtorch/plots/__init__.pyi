from .capacities import capacity as capacity
from .connections import weights as weights
from .connections import wiring as wiring
from .dynamics import animation as animation
from .dynamics import attractors as attractors
from .dynamics import trajectory as trajectory
from .pictures import before_and_after as before_and_after
from .pictures import patterns as patterns
