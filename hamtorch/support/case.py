"""The description of a random Hebbian memory, shared by theory and simulation."""

from dataclasses import dataclass

from hamtorch.support.checks import check_choice, check_integer, check_number, plain

# Limits that turn a mistyped number into an error, not a search of hours.
MAX_SIZE = 1_000_000
# A second-order memory holds of the order of size² patterns.
MAX_COUNT = {1: 100_000, 2: 10**10}


@dataclass(frozen=True)
class Case:
    """`count` random ±1 patterns in `size` neurons, probed with `flips` positions changed.

    Weights below `min_weight` in magnitude are pruned. `order` is 1, or 2 for pairs of inputs.
    """

    size: int
    count: int
    min_weight: float = 0
    flips: int = 0
    order: int = 1

    def __post_init__(self) -> None:
        check_choice("order", self.order, (1, 2))
        order = check_integer("order", self.order)
        size = check_integer("size", self.size, 2, MAX_SIZE)
        check_number("min_weight", self.min_weight)
        # NumPy's numbers become Python's, whose products cannot overflow.
        vars(self).update(
            order=order,
            size=size,
            count=check_integer("count", self.count, 1, MAX_COUNT[order]),
            min_weight=plain(self.min_weight),
            flips=check_integer("flips", self.flips, 0, size),
        )

    @property
    def possible_inputs(self) -> int:
        """The connections of an unpruned neuron: the other neurons, or every pair of neurons."""
        return self.size - 1 if self.order == 1 else self.size * (self.size - 1) // 2

    @property
    def pruned(self) -> bool:
        """Whether the cutoff removes any weight but zeros. Weights have the parity of `count`."""
        return self.min_weight > 2 - self.count % 2
