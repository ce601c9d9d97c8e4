"""Linear programs, and with them exact weights for one neuron.

A neuron stores its patterns if each field lies in its own interval (low, high], which is linear in
the weights. Linear programming finds such weights, or proves that there are none.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

# In units of the widest margin. Anything narrower is within the solver's own tolerance.
_MIN_MARGIN = 1e-6
# SciPy's status codes.
_OPTIMAL = 0
_INFEASIBLE = 2


class SolverError(ValueError):
    """HiGHS gave no answer, so it is not known whether the patterns can be stored."""


class Solution(NamedTuple):
    """The result of `linear_program`.

    Attributes:
        x: The best point found, or None if there is none.
        status: SciPy's code: 0 if `x` is optimal, 2 if the problem is infeasible.
        message: Why the solver stopped.
        duals: If asked for and `x` is optimal, the rate at which the optimum changes with each
            row's bound: negative where `high` binds, positive where `low` does, and else 0.
    """

    x: np.ndarray | None
    status: int
    message: str
    duals: np.ndarray | None = None


def linear_program(
    cost: np.ndarray,
    rows: Any,
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    *,
    bounds: tuple[ArrayLike, ArrayLike] = (-np.inf, np.inf),
    integrality: np.ndarray | None = None,
    node_limit: int | None = None,
    gap: float | None = None,
    duals: bool = False,
) -> Solution:
    """Minimise `cost @ x` subject to `low <= rows @ x <= high`, with HiGHS.

    Args:
        cost: (unknowns,).
        rows: A dense or sparse matrix, (constraints, unknowns).
        low: The lower bound of each row, or of all. Minus infinity is no bound.
        high: Their upper bounds.
        bounds: The lower and the upper bounds of the unknowns, which are free by default.
        integrality: (unknowns,), nonzero for those that must be integers.
        node_limit: The most branch-and-bound nodes. Unlike a time limit, it gives repeatable
            results.
        gap: The relative distance from the optimum at which a search for integers may stop.
        duals: Whether to return the dual solution, which an integer program does not have.
    """
    if not duals:
        # With no integer variables this is HiGHS's linear program, at half of linprog's overhead.
        options = {"node_limit": node_limit, "mip_rel_gap": gap}
        result = milp(
            cost,
            constraints=LinearConstraint(rows, low, high),
            bounds=Bounds(*bounds),
            integrality=integrality,
            options={name: value for name, value in options.items() if value is not None},
        )
        return Solution(result.x, result.status, result.message)
    if integrality is not None:
        raise ValueError("an integer program has no duals")

    # Only linprog gives duals, and it takes only finite upper bounds.
    count = rows.shape[0]
    matrix = sparse.csr_array(rows)
    limits = np.concatenate([np.broadcast_to(high, count), -np.broadcast_to(low, count)])
    finite = np.isfinite(limits)
    one_sided = sparse.vstack([matrix, -matrix], format="csr")[finite]
    ranges = np.column_stack([np.broadcast_to(bound, len(cost)) for bound in bounds])
    result = linprog(cost, one_sided, limits[finite], bounds=ranges)
    if result.status != _OPTIMAL:
        return Solution(None, result.status, result.message)
    marginals = np.zeros(2 * count)
    marginals[finite] = result.ineqlin.marginals
    return Solution(result.x, result.status, result.message, marginals[:count] - marginals[count:])


class NeuronProblem:
    """One neuron's storage problem. Its weights are (in,), followed by the bias if it has one.

    Args:
        inputs: (count, in).
        low: The lower ends of the intervals, (count,); minus infinity for the lowest level.
        high: Their upper ends.
        unit: The widest margin worth having. Outer levels would otherwise allow any.
        bias: Whether it has a bias.
    """

    def __init__(
        self, inputs: np.ndarray, low: np.ndarray, high: np.ndarray, unit: float, bias: bool
    ) -> None:
        self._fan_in = inputs.shape[1]
        self._low, self._high = low, high
        self._unit = unit
        self._bias = bias
        # The solvers work on inputs of at most 1 and margins of at most 1, whatever the levels.
        scales = np.full(self._fan_in, np.abs(inputs).max(initial=0) or 1, dtype=float)
        if bias:
            inputs = np.column_stack([inputs, np.ones(len(inputs))])
            scales = np.append(scales, 1)
        self._inputs = inputs.astype(float)
        self._scaled = self._inputs / scales
        self._to_weights = unit / scales

    def has_margin(self, weights: np.ndarray) -> bool:
        """Whether every field lies inside its interval by at least 1% of the widest margin."""
        fields = self._inputs @ weights
        return bool(np.minimum(fields - self._low, self._high - fields).min() > self._unit / 100)

    def least_squares_fix(self, weights: np.ndarray | None = None) -> np.ndarray:
        """`weights` (or zeros) after the least change that aims each field well inside."""
        weights = np.zeros(self._inputs.shape[1]) if weights is None else weights
        fields = self._inputs @ weights
        inset = np.minimum(self._unit, (self._high - self._low) / 2)
        shortfall = fields.clip(self._low + inset, self._high - inset) - fields
        return weights + self._to_weights * np.linalg.lstsq(self._scaled, shortfall / self._unit)[0]

    def can_store(self) -> bool:
        """Whether any weights store the patterns. Least squares often settles it sooner."""
        return (
            self.has_margin(self.least_squares_fix()) or self.widest_margin(tidy=False) is not None
        )

    def widest_margin(self, tidy: bool = True) -> np.ndarray | None:
        """The weights that keep every field furthest inside its interval, or None if none store.

        With `tidy`, they are those among the widest whose largest weight is least.
        """
        weights, margin = self._max_margin(two_sided=True)
        if margin > _MIN_MARGIN:
            if tidy and self._fan_in:
                # The widest margin itself may be infeasible by a rounding error.
                smallest = self._smallest(margin * (1 - 1e-7))
                if smallest is not None:
                    weights = smallest
            return self._to_weights * weights
        if self._bias or margin < -_MIN_MARGIN:
            return None
        # A field exactly on a threshold takes the lower level, which stores a few more sets.
        weights, margin = self._max_margin(two_sided=False)
        return self._with_exact_ties(self._to_weights * weights) if margin > _MIN_MARGIN else None

    def _max_margin(self, two_sided: bool) -> tuple[np.ndarray, float]:
        """The scaled weights, and their margin up to 1 from `low`, and `high` if `two_sided`."""
        count, unknowns = self._scaled.shape
        ones = np.ones((count, 1))
        upper_margin = -ones if two_sided else np.zeros_like(ones)
        rows = np.block([[self._scaled, -ones], [-self._scaled, upper_margin]])
        solution = linear_program(
            np.append(np.zeros(unknowns), -1),
            rows,
            np.concatenate([self._low, -self._high]) / self._unit,
            bounds=(-np.inf, np.append(np.full(unknowns, np.inf), 1)),
        )
        if solution.status == _OPTIMAL and solution.x is not None:
            return solution.x[:-1], float(solution.x[-1])
        # A margin on both sides may be negative, so that problem always has a solution.
        if solution.status == _INFEASIBLE and not two_sided:
            return np.zeros(unknowns), -math.inf
        raise SolverError(
            f"the HiGHS solver failed, so whether the patterns fit is not known: {solution.message}"
        )

    def _smallest(self, margin: float) -> np.ndarray | None:
        """The scaled weights with this `margin` whose largest magnitude is least."""
        unknowns = self._scaled.shape[1]
        inputs = sparse.coo_array(self._scaled)
        ones = sparse.coo_array(np.ones((self._fan_in, 1)))
        eye = sparse.eye_array(self._fan_in, unknowns)
        rows = sparse.block_array([[inputs, None], [-inputs, None], [eye, ones], [-eye, ones]])
        inside = np.concatenate([self._low, -self._high]) / self._unit + margin
        low = np.append(inside, np.zeros(2 * self._fan_in))
        solution = linear_program(np.append(np.zeros(unknowns), 1), rows, low)
        return solution.x[:-1] if solution.status == _OPTIMAL and solution.x is not None else None

    def _with_exact_ties(self, weights: np.ndarray) -> np.ndarray | None:
        """Rounded or scaled-up `weights` whose ties hold exactly in floating point, if any do."""
        fractions = [Fraction(weight).limit_denominator(1000) for weight in weights]
        common = math.lcm(*(fraction.denominator for fraction in fractions))
        for exact in (np.round(weights * 2**20) / 2**20, np.round(weights * min(common, 2**30))):
            fields = self._inputs @ exact
            if ((self._low < fields) & (fields <= self._high)).all():
                return exact
        return None
