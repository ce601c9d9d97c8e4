"""The smallest memory that meets a requirement."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from hamtorch.support.case import MAX_COUNT, MAX_SIZE
from hamtorch.support.checks import check_choice, check_integer, check_number
from hamtorch.support.search import first_that
from hamtorch.theory.prediction import METHODS, connections, recall_probability

if TYPE_CHECKING:
    from hamtorch.simulation import Simulation

# Plans that cost up to this many times the best are offered as alternatives, a few at most.
_NEAR_OPTIMAL = 1.5
_MAX_ALTERNATIVES = 5


@dataclass(frozen=True)
class Plan:
    """A Hebbian memory that meets a requirement.

    Attributes:
        size: The number of neurons.
        min_weight: The smallest weight magnitude to keep.
        connections: The expected number of connections kept.
        recall: The predicted one-step recall.
        alternatives: Other plans that meet it with at most half as many connections again.
        simulation: The measured recall, if confirmation was asked for.

    Example:
        >>> import hamtorch as ham
        >>> plan = ham.theory.design(count=6, recall=0.9, size=100)
        >>> plan.min_weight, plan.connections
        (4, 2166)
    """

    size: int
    min_weight: int
    connections: int
    recall: float
    alternatives: tuple[Plan, ...] = ()
    simulation: Simulation | None = None


def design(
    count: int,
    recall: float,
    size: int | None = None,
    flips: int = 0,
    method: str = "refined",
    *,
    size_step: int = 1,
    confirm: bool = False,
    trials: int = 2000,
    seed: int = 0,
) -> Plan:
    """Find the pruned Hebbian memory with the fewest connections that recalls well enough.

    Args:
        count: The number of random ±1 patterns to store.
        recall: The required probability of one-step recall, such as 0.95.
        size: The number of neurons, if fixed. Then only the cutoff is chosen.
        flips: The positions changed in a probe, at which `recall` must hold.
        method: "refined" or "thesis"; see `recall_probability`.
        size_step: Consider only sizes that are multiples of this.
        confirm: Also simulate the plan, on `trials` networks drawn from `seed`.
        trials: The networks to simulate.
        seed: Fixes the simulation.

    Returns:
        The cheapest `Plan`.

    Raises:
        ValueError: If `size` is too small. The message gives the least size that would do.

    Example:
        >>> import hamtorch as ham
        >>> plan = ham.theory.design(count=6, recall=0.95)
        >>> plan.size, plan.min_weight, plan.recall >= 0.95
        (70, 4, True)
    """
    count = check_integer("count", count, 1, MAX_COUNT[1])
    flips = check_integer("flips", flips, 0, MAX_SIZE)
    check_choice("method", method, METHODS)
    search = _Search(count, check_number("recall", recall, 0, 1, strict=True), flips, method)
    step = check_integer("size_step", size_step, 1, MAX_SIZE)
    plan = search.cheapest(step) if size is None else search.at_size(size, step)
    if confirm:
        from hamtorch.simulation import simulate

        measured = simulate(plan.size, count, plan.min_weight, flips, trials=trials, seed=seed)
        plan = replace(plan, simulation=measured)
    return plan


@dataclass(frozen=True)
class _Search:
    count: int
    recall: float
    flips: int
    method: str

    @property
    def cutoffs(self) -> range:
        """The magnitudes that a weight can have, but for zero, which is free to drop."""
        return range(2 - self.count % 2, self.count + 1, 2)

    def predict(self, size: int, cutoff: int) -> float:
        return recall_probability(size, self.count, cutoff, self.flips, method=self.method)

    def plan(self, size: int, cutoff: int) -> Plan:
        cost = connections(size, self.count, cutoff, self.method)
        return Plan(size, cutoff, round(cost), self.predict(size, cutoff))

    def smallest_size(self, cutoff: int, step: int, at_least: int = 2) -> int | None:
        def enough(steps: int) -> bool:
            return self.predict(steps * step, cutoff) >= self.recall

        first = math.ceil(max(at_least, 2 * self.flips + 2, self.count) / step)
        steps = first_that(enough, first, MAX_SIZE // step, stride=max(1, first // 4))
        # Ties make odd and even sizes differ, so a slightly smaller one may do as well.
        while steps is not None and steps - 2 >= first and enough(steps - 2):
            steps -= 2
        return None if steps is None else steps * step

    def cheapest(self, step: int) -> Plan:
        plans: list[Plan] = []
        # Nearby cutoffs cost much the same when there are many, so about 8 a deviation are enough.
        for cutoff in self.cutoffs[:: max(1, math.isqrt(self.count) // 16)]:
            # A higher cutoff rarely needs fewer neurons, so start just below the last size.
            start = plans[-1].size * 9 // 10 if plans else 2
            size = self.smallest_size(cutoff, step, at_least=start)
            if size is None:
                break
            plans.append(self.plan(size, cutoff))
            if plans[-1].connections > _NEAR_OPTIMAL * min(plan.connections for plan in plans):
                break
        if not plans:
            raise self.out_of_reach()
        best, *others = sorted(plans, key=lambda plan: plan.connections)
        near = [plan for plan in others if plan.connections <= _NEAR_OPTIMAL * best.connections]
        return replace(best, alternatives=tuple(near[:_MAX_ALTERNATIVES]))

    def at_size(self, size: int, step: int) -> Plan:
        size = check_integer("size", size, 2, MAX_SIZE)
        cutoffs = self.cutoffs

        def too_sparse(index: int) -> bool:
            return self.flips > size or self.predict(size, cutoffs[index]) < self.recall

        failing = first_that(too_sparse, 0, len(cutoffs) - 1, stride=1)
        if failing != 0:
            return self.plan(size, cutoffs[-1 if failing is None else failing - 1])
        needed = self.smallest_size(cutoffs[0], step)
        if needed is None:
            raise self.out_of_reach()
        raise ValueError(
            f"size {size} cannot reach a recall of {self.recall:.10g} with {self.count} patterns "
            f"and {self.flips} flips, even unpruned; size {needed} would do"
        )

    def out_of_reach(self) -> ValueError:
        return ValueError(
            f"a recall of {self.recall:.10g} with {self.count} patterns and {self.flips} flips "
            f"needs more than the limit of {MAX_SIZE:,} neurons"
        )
