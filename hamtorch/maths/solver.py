"""Exact weights for one neuron.

A neuron stores its patterns if each field lies in its own interval (low, high], which is linear in
the weights. Linear programming finds such weights, or proves that there are none.
"""

import math
from fractions import Fraction

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult, milp

# In units of the widest margin. Anything narrower is within the solver's own tolerance.
_LEAST_MARGIN = 1e-6
_SOLVED, _INFEASIBLE = 0, 2


class SolverError(ValueError):
    """HiGHS gave no answer, so it is not known whether the patterns can be stored."""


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
        self._inputs = np.column_stack([inputs, np.ones((len(inputs), int(bias)))])
        self._low, self._high, self._unit, self._bias = low, high, unit, bias
        # The solvers work on inputs of at most 1 and margins of at most 1, whatever the levels.
        sizes = np.append(np.full(self._fan_in, np.abs(inputs).max(initial=0) or 1), [1] * bias)
        self._scaled, self._to_weights = self._inputs / sizes, unit / sizes

    def comfortable(self, weights: np.ndarray) -> bool:
        """Whether every field lies inside its interval by at least 1% of the widest margin."""
        fields = self._inputs @ weights
        return bool(np.minimum(fields - self._low, self._high - fields).min() > self._unit / 100)

    def nudged(self, weights: np.ndarray | None = None) -> np.ndarray:
        """`weights` (or zeros) after the least change that aims each field well inside."""
        weights = np.zeros(self._inputs.shape[1]) if weights is None else weights
        fields, inset = self._inputs @ weights, np.minimum(self._unit, (self._high - self._low) / 2)
        shortfall = fields.clip(self._low + inset, self._high - inset) - fields
        return weights + self._to_weights * np.linalg.lstsq(self._scaled, shortfall / self._unit)[0]

    def can_store(self) -> bool:
        """Whether any weights store the patterns. Least squares often settles it sooner."""
        return self.comfortable(self.nudged()) or self.widest_margin(tidy=False) is not None

    def widest_margin(self, tidy: bool = True) -> np.ndarray | None:
        """The weights that keep every field furthest inside its interval, or None if none store.

        With `tidy`, they are those among the widest whose largest weight is least.
        """
        weights, margin = self._furthest_inside(from_above=True)
        if margin > _LEAST_MARGIN:
            smallest = self._smallest(margin * (1 - 1e-7)) if tidy and self._fan_in else None
            return self._to_weights * (weights if smallest is None else smallest[:-1])
        if self._bias or margin < -_LEAST_MARGIN:
            return None
        # A field exactly on a threshold takes the lower level, which stores a few more sets.
        weights, margin = self._furthest_inside(from_above=False)
        return self._with_exact_ties(self._to_weights * weights) if margin > _LEAST_MARGIN else None

    def _furthest_inside(self, from_above: bool) -> tuple[np.ndarray, float]:
        count, unknowns = self._scaled.shape
        ones = np.ones((count, 1))
        rows = np.block([[self._scaled, -ones], [-self._scaled, -ones * from_above]])
        least = np.concatenate([self._low, -self._high]) / self._unit
        found = _optimise_last(-1, rows, least, np.append(np.full(unknowns, np.inf), 1))
        if found.status == _SOLVED:
            return found.x[:-1], float(found.x[-1])
        # A margin on both sides may be negative, so that problem always has a solution.
        if found.status == _INFEASIBLE and not from_above:
            return np.zeros(unknowns), -math.inf
        raise SolverError(
            f"the HiGHS solver failed, so whether the patterns fit is not known: {found.message}"
        )

    def _smallest(self, margin: float) -> np.ndarray | None:
        inputs, ones = sparse.coo_array(self._scaled), sparse.coo_array(np.ones((self._fan_in, 1)))
        picks = sparse.eye_array(self._fan_in, self._scaled.shape[1])
        rows = sparse.block_array([[inputs, None], [-inputs, None], [picks, ones], [-picks, ones]])
        inside = np.concatenate([self._low, -self._high]) / self._unit + margin
        least = np.append(inside, np.zeros(2 * self._fan_in))
        found = _optimise_last(1, rows, least, np.full(rows.shape[1], np.inf))
        return found.x if found.status == _SOLVED else None

    def _with_exact_ties(self, weights: np.ndarray) -> np.ndarray | None:
        """Rounded or scaled-up `weights` whose ties hold exactly in floating point, if any do."""
        common = math.lcm(*(Fraction(each).limit_denominator(1000).denominator for each in weights))
        for exact in (np.round(weights * 2**20) / 2**20, np.round(weights * min(common, 2**30))):
            fields = self._inputs @ exact
            if ((self._low < fields) & (fields <= self._high)).all():
                return exact
        return None


def _optimise_last(sign: int, rows: object, least: np.ndarray, most: np.ndarray) -> OptimizeResult:
    """Seek the x <= `most` with rows @ x >= `least` whose last entry, times `sign`, is least."""
    cost = np.append(np.zeros(len(most) - 1), sign)
    # With no whole-number variables this is HiGHS's linear program, at half of linprog's overhead.
    return milp(cost, constraints=LinearConstraint(rows, least), bounds=Bounds(-np.inf, most))
