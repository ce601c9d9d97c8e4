import numpy as np
import pytest

from hamtorch.maths.solver import linear_program

# Maximise 2x + y, with x + y <= 3.5 and -1 <= y - x, and a third row that never binds.
COST, ROWS = np.array([-2.0, -1]), np.array([[1.0, 1], [-1, 1], [1, 0]])
LOW, HIGH = [-np.inf, -1, -9], [3.5, np.inf, 9]


@pytest.mark.parametrize("duals", [False, True])
def test_a_program_worked_by_hand(duals):
    solution = linear_program(COST, ROWS, LOW, HIGH, duals=duals)
    assert solution.x == pytest.approx([2.25, 1.25])
    assert not duals or solution.duals == pytest.approx([-1.5, 0.5, 0])
    bounded = linear_program(COST, ROWS, LOW, HIGH, bounds=(0, [1, np.inf]), duals=duals)
    assert bounded.x == pytest.approx([1, 2.5])
    assert linear_program(COST, ROWS, LOW, HIGH, bounds=(5, 6), duals=duals).x is None


def test_an_integer_program_worked_by_hand():
    solution = linear_program(COST, ROWS, LOW, HIGH, integrality=np.ones(2), node_limit=50)
    assert solution.x == pytest.approx([2, 1])
